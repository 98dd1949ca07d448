"""How fast capture stores states that cost nothing to compute, beside the disk and the bus."""

import os
import time
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import lenstap as lt
from benchmarks.capture.setting import Setting
from benchmarks.timing import interleave
from lenstap.instrument.store import direct

STEPS = 12


class OneStep(lt.Observer):
    def start(self, source: Any) -> None:
        self.source, self.states = source, dict[int, Tensor]()

    def update(self, state: int, hidden: Tensor, batch: lt.Batch) -> None:
        self.states[state], self.batch = hidden.clone(), batch


def report(setting: Setting) -> None:
    model, step = setting.model(), OneStep()
    with lt.watch(model, step), torch.no_grad():
        model.transformer(setting.batches(1)[0])
    payload = torch.stack([*step.states.values(), step.batch.embedding])
    on_host = payload.cpu().pin_memory() if setting.on_gpu else payload

    def capture() -> None:
        observer = lt.Capture(setting.new_path())
        observer.start(step.source)
        for _ in range(STEPS):
            observer.begin_step(step.batch)
            for state, hidden in step.states.items():
                observer.update(state, hidden, step.batch)
            observer.end_step(step.batch, True)
        observer.close()

    def buffered() -> None:
        with mock.patch.object(direct, "_set_direct", lambda *_: False):
            capture()

    def disk() -> None:
        with setting.new_path().open("wb") as file:
            for _ in range(STEPS):
                file.write(on_host.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    def bus() -> None:
        for _ in range(STEPS):
            on_host.copy_(payload, non_blocking=True)

    limits = {"one file, written and synced": disk} | ({"the bus": bus} if setting.on_gpu else {})
    timings = interleave({"lt.Capture": capture, **limits}, repeats=min(setting.repeats, 5))
    for name in timings.seconds:
        print(f"{name}: {STEPS * payload.nbytes / timings.median(name) / 1e6:.0f} MB/s")
    slowest = max(limits, key=timings.median)
    print(f"Capture runs at {timings.ratio(slowest, 'lt.Capture'):.0%} of the speed of {slowest}")
    for name, work in (("direct I/O", capture), ("the page cache", buffered)) * 2:
        start = time.process_time()
        work()
        seconds = (time.process_time() - start) / (STEPS * payload.nbytes / 1e9)
        print(f"Through {name}, capture takes {seconds:.2f} s of processor time for each GB")
