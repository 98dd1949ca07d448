"""What the memory profile costs beside torch's MemTracker, and how right its figures are.

python -m benchmarks.memory [--device cuda --random-weights] [--only cost agreement 7b]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.distributed._tools.mem_tracker import MemTracker
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import lenstap as lt
from benchmarks.timing import hardware, interleave
from lenstap.instrument.memory.workload import enable_checkpointing

MIB = 2**20
Step = Callable[[], None]


def independent_peak(model: Any, optimizer: torch.optim.Optimizer, step: Step) -> int:
    """The highest total of one step without lenstap, which must start without gradients."""
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(model.device)
        step()
        return torch.cuda.max_memory_allocated(model.device)
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    before = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *state))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return before + max(accumulate(event.nbytes() for event in events))


def train_step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> None:
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def tracked(model: Any, optimizer: torch.optim.Optimizer, step: Step) -> int:
    tracker = MemTracker()  # A new one for each step, since a second step raises.
    tracker.track_external(model, optimizer)
    with tracker:
        step()
    peaks = tracker.get_tracker_snapshot("peak")
    return next(peak["Total"] for device, peak in peaks.items() if device == model.device)


def watched(model: Any, optimizer: torch.optim.Optimizer, step: Step) -> int:
    memory = lt.Memory(optimizer)
    with lt.watch(model, memory):
        step()
    return int(memory.result().totals["peak_bytes"].max())


def cost(model: Any, optimizer: torch.optim.Optimizer, step: Step, repeats: int) -> None:
    """Each rival is set up, runs one step and gives its figures, all inside the timing."""

    warnings.filterwarnings("ignore", "none of the 1 forward calls")

    def skipped() -> None:
        with lt.watch(model, lt.Memory(optimizer), every=2, first_step=1):
            step()

    rivals = {
        "plain": step,
        "lt.Memory": partial(watched, model, optimizer, step),
        "lt.Memory, skipped step": skipped,
        "MemTracker": partial(tracked, model, optimizer, step),
    }
    print(interleave(rivals, repeats=repeats).table("plain"), end="\n\n")


def agreement(model: Any, optimizer: torch.optim.Optimizer, shapes: list[tuple[int, int]]) -> None:
    oracle = "allocator" if model.device.type == "cuda" else "torch.profiler"
    print(f"| tokens | {oracle} | lt.Memory | MemTracker | estimate |\n|---|---|---|---|---|")
    for (batch, length), checkpointing in [(s, False) for s in shapes] + [(shapes[-1], True)]:
        if checkpointing:
            enable_checkpointing(model)
        step = partial(train_step, model, optimizer, random_tokens(model, batch, length))
        truth = independent_peak(model, optimizer, step)
        settings = {"batch": batch, "length": length, "checkpointing": checkpointing}
        peaks = (
            watched(model, optimizer, step),
            tracked(model, optimizer, step),
            lt.estimate_memory(model.config, device=model.device.type, **settings).peak_bytes,
        )
        cells = " | ".join(f"{peak / MIB:.0f} MiB ({peak / truth - 1:+.1%})" for peak in peaks)
        name = f"{batch} × {length}" + (", checkpointing" if checkpointing else "")
        print(f"| {name} | {truth / MIB:.0f} MiB | {cells} |", flush=True)
    print()


def seven_billion() -> None:
    """The whole command in a process of its own: imports, the search and the report included."""
    print("| Llama 7B config, 2048 tokens, bfloat16 | time | peak RSS |\n|---|---|---|")
    for flags in ("", "--card 80GiB", "--card 80GiB --checkpointing"):
        with tempfile.TemporaryDirectory() as folder:
            LlamaConfig().save_pretrained(folder)
            command = [sys.executable, "-m", "lenstap", "profile", "--estimate"]
            command += ["--model", folder, "--out", f"{folder}/out", *flags.split()]
            command += ["--length", "2048", "--dtype", "bfloat16"]
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        if status:
            raise SystemExit(f"{' '.join(command)} failed")
        gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        print(f"| --estimate {flags} | {seconds:.1f} s | {gigabytes:.2f} GB |", flush=True)
    print()


def random_tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length)).to(model.device)


def main() -> None:
    parts = ("7b", "cost", "agreement")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--random-weights", action="store_true", help="GPT-2's shape, offline")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, on random weights")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    print(hardware(given.device), end="\n\n")
    # First, since a child's peak RSS starts from its parent's.
    if "7b" in given.only:
        seven_billion()
    if set(given.only) == {"7b"}:
        return

    torch.manual_seed(0)
    if given.random_weights or given.tiny:
        small = {"n_layer": 2, "n_embd": 48, "vocab_size": 256} if given.tiny else {}
        model = AutoModelForCausalLM.from_config(GPT2Config(**small)).to(given.device)
    else:
        model = lt.load_model(given.model, device=given.device)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    is_large = model.device.type == "cuda" and not given.tiny
    shapes = [(1, 128), (8, 1024)] if is_large else [(1, 32), (4, 128)]
    step = partial(train_step, model, optimizer, random_tokens(model, *shapes[-1]))
    step()
    if "cost" in given.only:
        print("One training step with AdamW, on {} × {} tokens".format(*shapes[-1]))
        cost(model, optimizer, step, given.repeats)
    if "agreement" in given.only:
        agreement(model, optimizer, shapes)


if __name__ == "__main__":
    main()
