"""Whole grids on eight indirect-object prompts. Times include the clean and corrupt runs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformer_lens import patching

import lenstap as lt
from benchmarks.patching.setting import IOI_FRAMES, Setting
from benchmarks.timing import interleave

Task = tuple[Tensor, Tensor, Tensor]


def residual(setting: Setting) -> None:
    _compare(setting, ioi(setting), "resid_pre")


def heads(setting: Setting) -> None:
    _compare(setting, ioi(setting), "head")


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
    rivals = {
        "lenstap": partial(_lenstap, setting.plain, task, site),
        "TransformerLens": partial(_transformer_lens, setting.bridge, task, site),
    }
    if setting.nnsight is not None:
        rivals["nnsight"] = partial(_nnsight, setting.nnsight, task, site)
    # A whole peer grid is too long for a warm-up, so every library warms up on a few runs.
    rivals["lenstap"]()
    setting.bridge(task[0])
    if setting.nnsight is not None:
        _nnsight_clean(setting.nnsight, task, site)
    timings = interleave(rivals, repeats=setting.repeats, warmups=0)
    print(timings.table("lenstap"))
    for name in list(rivals)[1:]:
        difference = (timings.values[name].cpu().flatten() - timings.values["lenstap"]).abs().max()
        print(f"Largest difference in recovery from {name}: {difference:.1e}")


def _difference(logits: Tensor, answers: Tensor) -> Tensor:
    chosen = logits[:, -1].gather(1, answers)
    return (chosen[:, 0] - chosen[:, 1]).mean()


def _lenstap(model: Any, task: Task, site: str) -> Tensor:
    clean, corrupt, answers = task
    return torch.tensor(lt.sweep(model, clean, corrupt, answers=answers, site=site).recovery)


def _transformer_lens(bridge: Any, task: Task, site: str) -> Tensor:
    clean, corrupt, answers = task
    logits, cache = bridge.run_with_cache(clean)
    high, low = _difference(logits, answers), _difference(bridge(corrupt), answers)
    grid = {
        "resid_pre": patching.get_act_patch_resid_pre,
        "head": patching.get_act_patch_attn_head_out_all_pos,
    }[site]
    return (grid(bridge, corrupt, cache, partial(_difference, answers=answers)) - low) / (
        high - low
    )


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


def _nnsight(model: Any, task: Task, site: str) -> Tensor:
    """One trace for each cell, with the unembedding limited to the last token."""
    _, corrupt, answers = task
    inputs, high = _nnsight_clean(model, task, site)
    with model.trace(corrupt, logits_to_keep=1, use_cache=False):
        low = _difference(model.output.logits, answers).save()
    cells = [(..., slice(at, at + 64)) for at in range(0, 768, 64)]
    if site != "head":
        cells = [(slice(None), position) for position in range(corrupt.shape[1])]
    values = []
    for block, clean_input in zip(model.transformer.h, inputs, strict=True):
        for cell in cells:
            with model.trace(corrupt, logits_to_keep=1, use_cache=False):
                _tapped(block, site).input[cell] = clean_input[cell]
                value = _difference(model.output.logits, answers).save()
            values.append(value)
    return (torch.stack(values) - low) / (high - low)
