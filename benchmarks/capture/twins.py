"""A watched loop, step by step beside a twin that is not watched.

Whole loops vary by more than the few per cent in question, so the twins take turns. Halfway they
swap roles, which cancels whatever makes one copy of the weights faster than the other.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

import lenstap as lt
from benchmarks.capture.setting import ROWS, SLOTS, Setting
from benchmarks.timing import synchronize


class Stopwatch(lt.Observer):
    """The time that the loop spends inside lenstap's hooks on watched steps."""

    seconds, depth = 0.0, 0

    def observing(self, active: bool) -> None:
        self.depth += 1 if active else -1
        if self.depth == int(active):
            self.seconds += -time.perf_counter() if active else time.perf_counter()


def report_forward(setting: Setting) -> None:
    twins, half = [setting.model() for _ in range(2)], 50 if setting.on_gpu else 12
    batches = setting.batches(2 * half)

    def forward(twin: int, step: int) -> None:
        with torch.no_grad():
            twins[twin](batches[step], use_cache=False)

    print(f"{2 * half} forward calls of {ROWS} × {SLOTS} tokens")
    _take_turns(setting, twins, forward, half, every=1)


def report_training(setting: Setting) -> None:
    rows, half = (ROWS, 100) if setting.on_gpu else (2, 20)
    twins = [setting.model().train() for _ in range(2)]
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-5, fused=True) for model in twins]
    batches = setting.batches(2 * half, rows)

    def train(twin: int, step: int) -> None:
        torch.manual_seed(step)
        twins[twin](batches[step], labels=batches[step], use_cache=False).loss.backward()
        optimizers[twin].step()
        optimizers[twin].zero_grad()

    print(f"{2 * half} AdamW steps of {rows} × {SLOTS} tokens")
    _take_turns(setting, twins, train, half, every=10)
    equal = all(map(torch.equal, *(model.parameters() for model in twins)))
    print(f"The twins' weights are bit-equal: {equal}")


def _take_turns(
    setting: Setting, twins: list[Any], work: Callable[[int, int], None], half: int, *, every: int
) -> None:
    def open_watch(stack: ExitStack, twin: int, stopwatch: Stopwatch) -> None:
        observers = lt.Capture(setting.new_path()), lt.Identity(), stopwatch
        stack.enter_context(lt.watch(twins[twin], *observers, every=every))

    with ExitStack() as stack:
        open_watch(stack, 0, Stopwatch())
        work(0, 0), work(1, 0)
    pairs, ends, in_hooks = [], 0.0, Stopwatch()
    for watched in (0, 1):
        with ExitStack() as stack:
            ends += _seconds(partial(open_watch, stack, watched, in_hooks))
            for step in range(watched * half, (watched + 1) * half):
                # Neither twin always goes first, on the watched steps or on the others.
                order = (0, 1) if (step + step // 10) % 2 else (1, 0)
                seconds = {twin: _seconds(partial(work, twin, step)) for twin in order}
                pairs.append((seconds[1 - watched], seconds[watched]))
            ends += _seconds(stack.close)

    plain, with_watch = map(sum, zip(*pairs, strict=True))
    error = statistics.stdev(b - a for a, b in pairs) * len(pairs) ** 0.5 / plain
    print(
        f"lt.Capture + lt.Identity, every={every}: {(with_watch + ends) / plain:.3f}× the twin's "
        f"{plain:.1f} s (standard error {error:.3f}), opening and closing included\n"
        f"Timed directly: {in_hooks.seconds / plain:.2%} in hooks, {ends / plain:.2%} in opening "
        "and closing"
    )


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start
