"""Whole grids on eight indirect-object prompts. Times include the clean and corrupt runs."""

from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from transformer_lens import patching

import lenstap as lt
from benchmarks.patching.setting import IOI_FRAMES, Setting
from benchmarks.timing import interleave

Task = tuple[Tensor, Tensor, Tensor]
#: A layer, and a position or a head.
Cell = tuple[int, int]

_HOOKS = {"resid_pre": "resid_pre", "head": "z", "q": "q", "k": "k", "v": "v"}


def residual(setting: Setting) -> None:
    _compare(setting, ioi(setting), "resid_pre")


def heads(setting: Setting) -> None:
    _compare(setting, ioi(setting), "head")


def qkv(setting: Setting) -> None:
    for site in "qkv":
        print(f"\n### {site}\n")
        _compare(setting, ioi(setting), site)


def first_token(setting: Setting) -> None:
    """No position is shared, so no cell can be skipped for being equal after layer 0."""
    clean, corrupt, answers = ioi(setting)
    corrupt[:, 0] = corrupt[:, -1]
    _compare(setting, (clean, corrupt, answers), "resid_pre")


def ioi(setting: Setting) -> Task:
    texts, names = [], []
    for frame, first, second in IOI_FRAMES:
        for giver, taker in ((first, second), (second, first)):
            texts.append(frame.format(first, second, giver).replace(" ,", ","))
            names.append(f" {taker} {giver}")
    clean = setting.ids([setting.tokenizer.bos_token + text for text in texts])
    return clean, clean[torch.arange(len(clean)) ^ 1], setting.ids(names)


def _compare(setting: Setting, task: Task, site: str) -> None:
    """A peer's every cell is one whole forward, so a sample of cells gives its grid's time."""
    config = setting.plain.config
    columns = task[0].shape[1] if site == "resid_pre" else config.n_head
    every = list(product(range(config.n_layer), range(columns)))
    chosen = torch.linspace(0, len(every) - 1, min(setting.cells, len(every))).long()
    cells = [every[number] for number in chosen]
    peers = {"TransformerLens": partial(_transformer_lens, setting.bridge, task, site)}
    if site in ("resid_pre", "head") and setting.nnsight is not None:
        peers["nnsight"] = partial(_nnsight, setting.nnsight, task, site)
    rivals = {"lenstap": partial(_lenstap, setting.plain, task, site), "matmul": _matmul(setting)}
    with FlopCounterMode(display=False) as counter:  # This is the warm-up too.
        rivals["lenstap"]()
    for name, prepare in peers.items():
        rivals[f"{name}, setting up"] = prepare
        rivals[name] = partial(prepare(), cells)
    timings = interleave(rivals, repeats=setting.repeats, warmups=0)
    ours = timings.median("lenstap")
    print(f"| | {len(every)} cells | ratio to lenstap | largest difference |\n|---|---|---|---|")
    print(f"| lenstap | {ours:.2f} s | | |")
    for name in peers:
        patching_time = timings.median(name) * len(every) / len(cells)
        whole = timings.median(f"{name}, setting up") + patching_time
        error = (timings.values[name].cpu() - timings.values["lenstap"][chosen]).abs().max()
        print(f"| {name}, from {len(cells)} | {whole:.1f} s | {whole / ours:.1f}× | {error:.1e} |")
    peak = timings.values["matmul"] / timings.median("matmul")
    share = counter.get_total_flops() / ours / peak
    print(f"\nlenstap runs at {share:.0%} of this machine's {peak / 1e9:.0f} GFLOP/s.")
    print(
        "That counts the products with weights that the call really did, in its checks and on "
        "padding too, over its whole time. Skipped cells count for nothing."
    )


def _matmul(setting: Setting) -> Any:
    """Large products of an MLP's shape. Returns their number of operations."""
    left, right = (torch.randn(*s, device=setting.device) for s in ((2048, 768), (768, 3072)))
    product = left @ right

    def multiply() -> int:
        for _ in range(4):
            torch.mm(left, right, out=product)
        return 4 * 2 * product.numel() * len(right)

    return multiply


def _difference(logits: Tensor, answers: Tensor) -> Tensor:
    chosen = logits[:, -1].gather(1, answers)
    return (chosen[:, 0] - chosen[:, 1]).mean()


def _lenstap(model: Any, task: Task, site: str) -> Tensor:
    clean, corrupt, answers = task
    return torch.tensor(lt.sweep(model, clean, corrupt, answers=answers, site=site).recovery)


def _transformer_lens(bridge: Any, task: Task, site: str) -> Any:
    """Runs both prompts, and returns what patches some cells, as its own grids do."""
    clean, corrupt, answers = task
    logits, cache = bridge.run_with_cache(clean)
    high, low = _difference(logits, answers), _difference(bridge(corrupt), answers)
    setter, axis = patching.layer_head_vector_patch_setter, "head"
    if site == "resid_pre":
        setter, axis = patching.layer_pos_patch_setter, "pos"

    def patch(cells: list[Cell]) -> Tensor:
        values = patching.generic_activation_patch(
            bridge,
            corrupt,
            cache,
            partial(_difference, answers=answers),
            setter,
            _HOOKS[site],
            index_df=pd.DataFrame(cells, columns=["layer", axis]),
        )
        return (values - low) / (high - low)

    return patch


def _tapped(block: Any, site: str) -> Any:
    return block.attn.c_proj if site == "head" else block


def _nnsight_clean(model: Any, task: Task, site: str) -> tuple[list[Tensor], Tensor]:
    from nnsight import save

    with model.trace(task[0], logits_to_keep=1, use_cache=False):
        inputs = save([])
        for block in model.transformer.h:
            inputs.append(_tapped(block, site).input)
        high = _difference(model.output.logits, task[2]).save()
    return inputs, high


def _nnsight(model: Any, task: Task, site: str) -> Any:
    """One trace for each cell, with the unembedding limited to the last token."""
    _, corrupt, answers = task
    inputs, high = _nnsight_clean(model, task, site)
    with model.trace(corrupt, logits_to_keep=1, use_cache=False):
        low = _difference(model.output.logits, answers).save()

    def patch(cells: list[Cell]) -> Tensor:
        values = []
        for layer, at in cells:
            cell = (..., slice(64 * at, 64 * at + 64)) if site == "head" else (slice(None), at)
            with model.trace(corrupt, logits_to_keep=1, use_cache=False):
                _tapped(model.transformer.h[layer], site).input[cell] = inputs[layer][cell]
                value = _difference(model.output.logits, answers).save()
            values.append(value)
        return (torch.stack(values) - low) / (high - low)

    return patch
