"""Peak memory of a run and of one ten times longer, and what opening the longer one reads.

The model is small and fast, so that states come faster than the slow disk takes them.
"""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import lenstap as lt
from benchmarks.capture.setting import Setting
from benchmarks.resident import peak_resident
from benchmarks.timing import timed

STEPS, SLOW_BYTES_PER_SECOND = 30, 20e6


def report(setting: Setting) -> None:
    config = GPT2Config(
        vocab_size=256, n_embd=256, n_layer=1, n_head=4, n_inner=64, bos_token_id=0, eos_token_id=0
    )
    model, tokens = GPT2LMHeadModel(config).to(setting.device).eval(), setting.batches(1, 8, 256)[0]
    path = setting.new_path()

    def capture(steps: int) -> None:
        shutil.rmtree(path, ignore_errors=True)
        with lt.watch(model, lt.Capture(path), lt.Identity()), torch.no_grad():
            for _ in range(steps):
                model(tokens, use_cache=False)

    print("| disk | steps | stored | time | peak memory | ratio |\n|---|---|---|---|---|---|")
    for name, disk in (("as it is", nullcontext), ("slowed to 20 MB/s", _slow_disk)):
        peaks = []
        for steps in (STEPS, 10 * STEPS):
            with disk():
                seconds, peak = timed(partial(peak_resident, partial(capture, steps)))
            peaks.append(peak)
            print(
                f"| {name} | {steps} | {_size(path) / 1e6:.0f} MB | {seconds:.1f} s "
                f"| {peak / 1e6:.0f} MB | {peak / peaks[0]:.3f}× |"
            )

    process = psutil.Process()
    len(lt.load(path).tokens)  # The first call reads Python's own modules.
    for name, read in (
        ("lt.load", lambda: lt.load(path)),
        ("and .tokens", lambda: lt.load(path).tokens),
    ):
        before = process.io_counters().read_chars
        seconds = timed(read)[0]
        share = (process.io_counters().read_chars - before) / _size(path)
        print(f"\n{name}: {seconds:.3f} s, reading {share:.4%} of the run's bytes", end="")
    print()


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


@contextmanager
def _slow_disk() -> Iterator[None]:
    sync = os.fsync

    def slowly(descriptor: int) -> None:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            time.sleep(status.st_size / SLOW_BYTES_PER_SECOND)
        sync(descriptor)

    with mock.patch.object(os, "fsync", slowly):
        yield
