"""A run of many sealed tails, as a slow loop leaves after days, and a run of many tokens."""

import os
import shutil
import tempfile
from pathlib import Path

import psutil

import lenstap as lt
from benchmarks.capture import synthetic
from benchmarks.capture.setting import Setting
from benchmarks.resident import peak_resident
from benchmarks.timing import timed

_MEMORY = "/dev/shm"


def report(setting: Setting) -> None:
    _many_tokens(setting)
    path, tails, shape = setting.new_path(), max(20, round(20_000 * setting.scale)), (16, 8, 2)
    # Sealed in memory where that can be, to spare two syncs a tail. The rest is timed on the disk.
    with tempfile.TemporaryDirectory(dir=_MEMORY if os.access(_MEMORY, os.W_OK) else None) as made:
        synthetic.store(Path(made), range(tails), *shape, tail_bytes=1)
        shutil.copytree(made, path)
    print(f"{tails:,} sealed tails lie in {len([*path.glob('shard-*')])} shards", flush=True)
    seconds, states = timed(lambda: lt.load(path).states(1, step=tails // 2))
    print(f"Opening the run and reading one step of {len(states)} tokens: {seconds:.3f} s")
    seconds = timed(lambda: synthetic.store(path, range(1), *shape, append=True))[0]
    assert len(lt.load(path).steps) == tails + 1
    print(f"Appending a step, from opening to the new index: {seconds:.3f} s")


def _many_tokens(setting: Setting) -> None:
    path, steps = setting.new_path(), max(4, round(2500 * setting.scale))
    synthetic.store(path, range(steps), 4000, width=2, tail_bytes=8e6)
    for column in ("step", "label"):
        before = psutil.Process().memory_info().rss
        peak = peak_resident(lambda column=column: lt.load(path).states(0, **{column: 3}))
        print(
            f"Selecting one step of {len(lt.load(path)):,} tokens by `{column}`: "
            f"{(peak - before) / 1e6:+.0f} MB"
        )
