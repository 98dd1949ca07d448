"""Peak memory beside the model, each case in a fresh process."""

import multiprocessing
from collections.abc import Callable

import psutil
import torch

import lenstap as lt
from benchmarks.patching import causal, grids
from benchmarks.patching.setting import Setting
from benchmarks.resident import peak_resident

BUDGET_MB = 256


def report(setting: Setting) -> None:
    print(f"| budget {BUDGET_MB} MiB | peak beside the model |\n|---|---|")
    for kind, count in (("sweep", 8), ("sweep", 80), ("causal", 8), ("causal", 80)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(_measure, (setting.name, setting.device, kind, count))
        print(f"| {kind}, {count} pairs | {peak / 2**20:.0f} MiB |", flush=True)


def _measure(name: str, device: str, kind: str, count: int) -> int:
    setting = Setting(name, device, 1)
    clean, corrupt, answers = (part.repeat(count // 8, 1) for part in grids.ioi(setting))
    sweep, test, model, tokenizer = lt.sweep, lt.causal, setting.plain, setting.tokenizer
    with torch.no_grad():
        # Weights are mapped from the file, and count as resident only once they are read.
        for parameter in model.parameters():
            parameter.sum()
        model(clean[:1, :2])
    if kind == "sweep":
        return _peak(lambda: sweep(model, clean, corrupt, answers=answers, memory_mb=BUDGET_MB))
    options = {"tokenizer": tokenizer, "placebos": False, "memory_mb": BUDGET_MB}
    return _peak(lambda: test(model, causal.contexts(count), **options))


def _peak(work: Callable[[], object]) -> int:
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    before = psutil.Process().memory_info().rss
    return peak_resident(work) - before
