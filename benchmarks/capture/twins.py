"""A watched loop, step by step beside a twin that is not watched.

Whole loops vary by more than the few per cent in question, so the twins take turns. Halfway they
swap roles, which cancels whatever makes one copy of the weights faster than the other.
"""

import shutil
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import stats

import lenstap as lt
from benchmarks.capture.setting import SLOTS, Setting
from benchmarks.timing import synchronize

TURN = 4


class Stopwatch(lt.Observer):
    """The time that the loop spends inside lenstap's hooks on watched steps."""

    seconds, depth = 0.0, 0

    def observing(self, active: bool) -> None:
        self.depth += 1 if active else -1
        if self.depth == int(active):
            self.seconds += -time.perf_counter() if active else time.perf_counter()


def report_forward(setting: Setting) -> None:
    """In turns of several steps, since the writer thread works on a step during the next one.

    The first step of a turn bears the work of the turn before, and is not timed. Steps are
    short, so that a change in the machine's load meets both twins; that makes hooks weigh more.
    """
    twins, rows = [setting.model() for _ in range(2)], setting.rows(1)
    batches, pairs, ends = setting.batches(1 + TURN, rows), list[tuple[float, float]](), 0.0

    def turn(twin: int) -> float:
        with torch.no_grad():
            calls = [partial(twins[twin], tokens, use_cache=False) for tokens in batches]
            return sum([_seconds(call) for call in calls][1:])

    turn(0), turn(1)
    in_writer = 0.0
    seconds, in_hooks = (20 if setting.on_gpu else 420) * setting.scale, Stopwatch()
    for watched in (0, 1):
        with ExitStack() as stack:
            observers = lt.Capture(path := setting.new_path()), lt.Identity(), in_hooks
            ends += _seconds(partial(stack.enter_context, lt.watch(twins[watched], *observers)))
            deadline, done = time.monotonic() + seconds / 2, len(pairs)
            while len(pairs) < done + 2 or time.monotonic() < deadline:
                order = (0, 1) if len(pairs) % 2 else (1, 0)
                times = {twin: turn(twin) for twin in order}
                pairs.append((times[1 - watched], times[watched]))
            in_writer += _background_seconds()
            ends += _seconds(stack.close)
        shutil.rmtree(path)

    plain, with_watch = np.array(pairs).T
    whole = plain.sum() * (1 + TURN) / TURN
    ratio, ratios = with_watch.sum() / plain.sum(), with_watch / plain
    error = stats.sem(with_watch - ratio * plain) / plain.mean()
    print(
        f"{len(pairs)} pairs of turns, each of {TURN} timed calls of {rows} × {SLOTS} tokens\n"
        f"lt.Capture + lt.Identity, writer thread, opening and closing included: "
        f"{ratio + ends / whole:.3f}× the twin's {plain.sum():.1f} s (standard error {error:.3f})\n"
        "Without the fifth of the pairs at either extreme: "
        f"{stats.trim_mean(ratios, 0.2) + ends / whole:.3f}× "
        f"(standard error {stats.mstats.trimmed_stde(ratios, (0.2, 0.2)):.3f})\n"
        f"Timed directly: {in_hooks.seconds / whole:.2%} in hooks, {ends / whole:.2%} in opening "
        f"and closing, and {in_writer / whole:.2%} of one core in the writer thread"
    )


def report_training(setting: Setting) -> None:
    rows, half = setting.rows(2), max(2, round((100 if setting.on_gpu else 20) * setting.scale))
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


def _background_seconds() -> float:
    """The processor time of Python's other threads, which no turn-taking can hide."""
    others = (t.ident for t in threading.enumerate() if t is not threading.main_thread())
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in others if ident)
