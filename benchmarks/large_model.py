"""Capture and a sweep beside TransformerLens, on a GPU, at Llama 3 8B's size with random weights.

    python -m benchmarks.large_model [--tiny]

It holds two copies of the model in bfloat16, which take 32 GB, and writes 9 GB to the disk.
"""

import argparse
import copy
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, LlamaConfig

import lenstap as lt
from benchmarks.capture.setting import Setting
from benchmarks.timing import hardware, interleave

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
TINY = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}


def report_capture(model: Any, bridge: Any, batches: Tensor, folder: Path, repeats: int) -> None:
    """Every state. Capture writes them all to disk; the cache keeps one batch's on the GPU."""
    leaving = [f"blocks.{layer}.hook_out" for layer in range(model.config.num_hidden_layers)]

    def plain() -> None:
        for tokens in batches:
            model(tokens, use_cache=False)

    def capture() -> str:
        with lt.watch(model, lt.Capture(path := tempfile.mkdtemp(dir=folder))):
            plain()
        return path

    def cache() -> Tensor:
        names = ["blocks.0.hook_in", *leaving, "ln_final.hook_out"]
        for tokens in batches:
            states = bridge.run_with_cache(tokens, names_filter=names)[1]
        return states[leaving[0]].flatten(0, 1).cpu()

    print("\n{} calls of {} × {} tokens\n".format(*batches.shape))
    values = _race({"plain": plain, "lt.Capture": capture, "TransformerLens": cache}, repeats, 1)
    stored = lt.load(values["lt.Capture"]).states(1, step=len(batches) - 1)
    _print_gap("State 1", stored, values["TransformerLens"])


def report_sweep(model: Any, bridge: Any, clean: Tensor) -> None:
    """The whole grid of the residual stream, for prompts that differ in their third token."""
    corrupt, answers = clean.clone(), clean[:, :2].clone()
    corrupt[:, 2] = clean[:, 2].roll(1)

    def logit_difference(logits: Tensor) -> Tensor:
        right, wrong = logits[:, -1].gather(1, answers).float().T
        return (right - wrong).mean()

    def sweep() -> Tensor:
        return torch.tensor(lt.sweep(model, clean, corrupt, answers=answers).effect)

    def grid() -> Tensor:
        states = bridge.run_with_cache(clean)[1]
        patched = patching.get_act_patch_resid_pre(bridge, corrupt, states, logit_difference)
        return (patched - logit_difference(bridge(corrupt))).flatten().cpu()

    print("\nA sweep of every layer and position, on {} pairs of {} tokens\n".format(*clean.shape))
    values = _race({"lt.sweep": sweep, "TransformerLens": grid}, 1, 0)
    _print_gap("The effects", values["lt.sweep"], values["TransformerLens"])


def _race(rivals: dict[str, Callable[[], Any]], repeats: int, warmups: int) -> dict[str, Any]:
    """Print the times beside the first rival's, and each one's memory. Returns their values."""
    peaks = {}

    def measured(name: str) -> Any:
        torch.cuda.reset_peak_memory_stats()
        before, value = torch.cuda.memory_allocated(), rivals[name]()
        peaks[name] = torch.cuda.max_memory_allocated() - before
        return value

    timings = interleave(
        {name: partial(measured, name) for name in rivals}, repeats=repeats, warmups=warmups
    )
    print(timings.table(next(iter(rivals))), end="\n\n")
    print("GPU memory beside the weights:", *(f"{n} {peaks[n] / 1e6:,.0f} MB;" for n in rivals))
    return timings.values


def _print_gap(what: str, ours: Tensor, theirs: Tensor) -> None:
    gap = (ours.double() - theirs.double()).abs().max() / theirs.abs().max()
    print(f"{what}: TransformerLens differs by {gap:.1e} of the largest value.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, in float32")
    parser.add_argument("--random-weights", action="store_true", help="they always are")
    tiny = parser.parse_args().tiny
    warnings.filterwarnings("ignore", "Intervals from only")
    print(hardware("cuda"))
    config = LlamaConfig(vocab_size=512 if tiny else 128256, **HEADS, **TINY if tiny else LARGE)
    dtype = torch.float32 if tiny else torch.bfloat16
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    tokens = partial(torch.randint, config.vocab_size, device="cuda")
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        config.architectures = [type(model).__name__]
        config.save_pretrained(name)
        tokenizer = Setting("cuda", True, Path(name), 0, 0, 0).tokenizer()
        tokenizer.save_pretrained(name)
        # Booting a bridge rewrites the model, so it gets a copy of its own.
        bridge = TransformerBridge.boot_transformers(
            name, hf_model=copy.deepcopy(model), device="cuda", dtype=dtype
        ).eval()
        batches = tokens((2, 2, 8) if tiny else (4, 4, 512))
        report_capture(model, bridge, batches, Path(name), repeats=1 if tiny else 3)
        report_sweep(model, bridge, tokens((2, 4) if tiny else (8, 16)))


if __name__ == "__main__":
    main()
