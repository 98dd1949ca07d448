"""A loop of forward calls: plain, watched, and as each alternative would keep its states."""

import shutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import torch
from torch import Tensor

import lenstap as lt
from benchmarks.capture.setting import SLOTS, Setting
from benchmarks.timing import interleave

Loop = Callable[[Tensor], Any]
PLAIN, CAPTURE = "plain forward", "lt.Capture + lt.Identity"


def report(setting: Setting) -> None:
    model, tokenizer = setting.model(), setting.tokenizer()
    batches = setting.batches(setting.steps, rows := setting.rows())
    texts = tokenizer.batch_decode(setting.batches(setting.steps + 1).flatten(0, 1).tolist())

    def plain(batches: Tensor) -> None:
        for tokens in batches:
            model(tokens, use_cache=False)

    def probe(batches: Tensor) -> None:
        with lt.watch(model, identity := lt.Identity()):
            plain(batches)
        identity.compute()

    def capture(batches: Tensor) -> Path:
        with lt.watch(model, lt.Capture(path := setting.new_path()), identity := lt.Identity()):
            plain(batches)
        identity.compute()
        return path

    def corpus(batches: Tensor) -> None:
        shape = {"length": SLOTS, "batch_tokens": rows * SLOTS, "max_tokens": batches.numel()}
        result = lt.capture_corpus(
            model, texts, setting.new_path(), tokenizer=tokenizer, concatenate=True, **shape
        )
        assert result.manifest["n_tokens"] == batches.numel()

    ours: dict[str, Loop] = {PLAIN: plain, CAPTURE: capture, "lt.capture_corpus": corpus}
    if setting.on_gpu:
        ours["lt.Identity alone"] = probe
    peers = _peers(setting, model, tokenizer)
    with torch.no_grad():
        for loop in (ours | peers).values():
            loop(batches[:1])
        for path in setting.folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        rivals = {name: partial(loop, batches) for name, loop in (ours | peers).items()}
        timings = interleave(rivals, repeats=setting.repeats, warmups=0)

    print(f"{setting.steps} calls of {rows} × {SLOTS} tokens, {setting.repeats} rounds\n")
    print(timings.table(PLAIN), end="\n\n")
    stored = lt.load(timings.values[CAPTURE]).states(1, step=setting.steps - 1)
    for name in peers:
        gap = (timings.values[name].cpu().flatten(0, 1) - stored).abs().max() / stored.abs().max()
        print(f"State 1 from {name} differs from the stored one by {gap:.1e} of its largest value")


def _peers(setting: Setting, model: Any, tokenizer: Any) -> dict[str, Loop]:
    """Each returns state 1 of the last batch. The last two keep one batch and write nothing."""
    peers: dict[str, Loop] = {
        "transformers + h5py": partial(_with_h5py, model, setting),
        "TransformerLens cache": _with_transformer_lens(setting, tokenizer),
    }
    if find_spec("nnsight") is None:
        print("nnsight is left out: install lenstap[benchmarks] to compare with it\n")
    else:
        peers["nnsight"] = _with_nnsight(setting)
    return peers


def _with_h5py(model: Any, setting: Setting, batches: Tensor) -> Tensor:
    width = model.config.n_embd
    with h5py.File(setting.new_path(), "w") as file:
        datasets = [
            file.create_dataset(
                str(i), (0, width), "f4", maxshape=(None, width), chunks=(256, width)
            )
            for i in range(setting.layers + 1)
        ]
        for tokens in batches:
            states = model(tokens, use_cache=False, output_hidden_states=True).hidden_states
            for dataset, state in zip(datasets, states, strict=True):
                dataset.resize(len(dataset) + tokens.numel(), 0)
                dataset[-tokens.numel() :] = state.flatten(0, 1).cpu().numpy()
            file.flush()
    return states[1]


def _with_transformer_lens(setting: Setting, tokenizer: Any) -> Loop:
    from transformer_lens.model_bridge import TransformerBridge

    # Booting a bridge rewrites the model, so it gets a copy of its own.
    saved = setting.new_path()
    setting.model().save_pretrained(saved)
    tokenizer.save_pretrained(saved)
    bridge = TransformerBridge.boot_transformers(str(saved), device=setting.device).eval()
    leaving = [f"blocks.{layer}.hook_out" for layer in range(setting.layers)]
    names = ["blocks.0.hook_in", *leaving, "ln_final.hook_out"]

    def loop(batches: Tensor) -> Tensor:
        for tokens in batches:
            cache = bridge.run_with_cache(tokens, names_filter=names)[1]
        return cache[leaving[0]]

    return loop


def _with_nnsight(setting: Setting) -> Loop:
    import nnsight

    traced = nnsight.NNsight(setting.model())

    def loop(batches: Tensor) -> Tensor:
        for tokens in batches:
            with traced.trace(tokens, use_cache=False):
                states = nnsight.save([traced.transformer.h[0].input])
                for block in traced.transformer.h:
                    states.append(block.output)
                states.append(traced.transformer.ln_f.output)
        return states[1]

    return loop
