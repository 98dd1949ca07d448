"""Training under `every=10`, step by step beside a twin that is not watched.

Whole loops vary by more than the 1% in question, so the twins take turns. Halfway they swap
roles, which cancels whatever makes one copy of the weights faster than the other.
"""

import statistics
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

import lenstap as lt
from benchmarks.capture.setting import SLOTS, Setting
from benchmarks.timing import timed

EVERY = 10


def report(setting: Setting) -> None:
    rows, half = (8, 10 * EVERY) if setting.on_gpu else (2, 2 * EVERY)
    twins = [setting.model().train() for _ in range(2)]
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-5, fused=True) for model in twins]
    batches = setting.batches(2 * half, rows)

    def train(twin: int, step: int) -> None:
        torch.manual_seed(step)
        twins[twin](batches[step], labels=batches[step], use_cache=False).loss.backward()
        optimizers[twin].step()
        optimizers[twin].zero_grad()

    def open_watch(stack: ExitStack, model: Any) -> None:
        observers = lt.Capture(setting.new_path()), lt.Identity()
        stack.enter_context(lt.watch(model, *observers, every=EVERY))

    with ExitStack() as stack:
        open_watch(stack, twins[0])
        train(0, 0), train(1, 0)
    pairs, opening_and_closing = [], 0.0
    for watched in (0, 1):
        with ExitStack() as stack:
            opening_and_closing += timed(partial(open_watch, stack, twins[watched]))[0]
            for step in range(watched * half, (watched + 1) * half):
                # Neither twin always goes first, on the watched steps or on the others.
                order = (0, 1) if (step + step // EVERY) % 2 else (1, 0)
                seconds = {twin: timed(partial(train, twin, step))[0] for twin in order}
                pairs.append((seconds[1 - watched], seconds[watched]))
            opening_and_closing += timed(stack.close)[0]

    plain, with_watch = map(sum, zip(*pairs, strict=True))
    error = statistics.stdev(b - a for a, b in pairs) * len(pairs) ** 0.5 / plain
    ratio = (with_watch + opening_and_closing) / plain
    equal = all(map(torch.equal, *(model.parameters() for model in twins)))
    print(f"{len(pairs)} AdamW steps of {rows} × {SLOTS} tokens, {plain:.1f} s unwatched")
    print(
        f"lt.Capture + lt.Identity, every={EVERY}: {ratio:.3f}× "
        f"(standard error {error:.3f}), with {opening_and_closing:.3f} s of opening and closing"
    )
    print(f"The twins' weights are bit-equal: {equal}")
