"""A shuffled epoch of `run.batches`, beside random rows of a memory map of the same states."""

import mmap
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import lenstap as lt
from benchmarks.capture import synthetic
from benchmarks.capture.setting import Setting
from benchmarks.resident import peak_resident
from benchmarks.timing import interleave

WIDTH, STEP_TOKENS, BATCH = 768, 1024, 4096
OURS, MAP = "run.batches", "memory map"


def report(setting: Setting) -> None:
    steps = max(10, round(setting.scale * 1000))
    paths = {count: setting.new_path() for count in (steps // 10, steps)}
    for count, path in paths.items():
        synthetic.store(path, range(count), STEP_TOKENS, WIDTH)
    _memory(list(paths.values()), setting)
    run, plain = lt.load(paths[steps]), setting.new_path()
    with plain.open("wb") as file:
        for states, _ in run.batches(0, shuffle=False):
            file.write(states.numpy().data)
        os.fsync(file.fileno())
    print(f"\n{len(run):,} rows of width {WIDTH}, {plain.stat().st_size / 1e6:,.0f} MB\n")
    _cached(run, plain, setting)
    _uncached(run, plain)
    _single_rows(run.path)


def _epoch(run: Any, **options: Any) -> int:
    return sum(len(states) for states, _ in run.batches(0, batch_size=BATCH, **options))


def _random_rows(rows: np.ndarray) -> Iterator[torch.Tensor]:
    order = np.random.default_rng(0).permutation(len(rows))
    for start in range(0, len(order), BATCH):
        yield torch.from_numpy(rows[order[start : start + BATCH]])


def _mapped(path: Path, advice: int = mmap.MADV_NORMAL) -> np.ndarray:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(advice)
    return np.frombuffer(memory, np.float32).reshape(-1, WIDTH)


def _cached(run: Any, plain: Path, setting: Setting) -> None:
    rows = _mapped(plain)  # Once, so that the rounds pay for no page faults.
    rivals: dict[str, Callable[[], int]] = {
        MAP: lambda: sum(map(len, _random_rows(rows))),
        OURS: partial(_epoch, run),
        f"{OURS}, with a tag": partial(_epoch, run, columns=["label"]),
    }
    timings = interleave(rivals, repeats=setting.repeats)
    assert set(timings.values.values()) == {len(run)}
    for name in rivals:
        print(
            f"In the page cache, {name}: {len(run) / timings.median(name):,.0f} rows/s, "
            f"{timings.ratio(MAP, name):.2f}× the map's speed"
        )


def _uncached(run: Any, plain: Path) -> None:
    """The map's cache is emptied before each batch, as a file far larger than memory would be."""
    _forget(*run.path.glob("shard-*"))
    start = time.perf_counter()
    ours = _epoch(run) / (time.perf_counter() - start)
    print(f"Not in the page cache, {OURS}: {ours:,.0f} rows/s")
    generator = np.random.default_rng(0)
    for name, advice in ((MAP, mmap.MADV_NORMAL), (f"{MAP} without read-ahead", mmap.MADV_RANDOM)):
        seconds, count = 0.0, 0
        while seconds < 3 and count < len(run):
            _forget(plain)
            rows, chosen = _mapped(plain, advice), generator.choice(len(run), BATCH, replace=False)
            start = time.perf_counter()
            count += len(rows[chosen])
            seconds += time.perf_counter() - start
            del rows
        print(
            f"Not in the page cache, {name}: {count / seconds:,.0f} rows/s; "
            f"{OURS} has {ours * seconds / count:.1f}× its speed"
        )


def _forget(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _memory(paths: list[Path], setting: Setting) -> None:
    buffer_bytes, peaks = 256e6 * min(1, setting.scale), []
    for path in paths:
        before = psutil.Process().memory_info().rss
        peak = peak_resident(lambda path=path: _epoch(lt.load(path), buffer_bytes=buffer_bytes))
        peaks.append(peak)
        print(
            f"An epoch of {len(lt.load(path)):,} rows peaks at {peak / 1e6:.0f} MB "
            f"({(peak - before) / 1e6:+.0f} MB), {peak / peaks[0]:.2f}× the shorter run's"
        )


def _single_rows(path: Path) -> None:
    process, costs = psutil.Process(), []
    for row in np.random.default_rng(0).integers(len(lt.load(path)), size=20):
        run = lt.load(path)  # Afresh, so that it has seen no shard.
        before = process.io_counters().read_chars
        run.states(0, [row])
        costs.append(process.io_counters().read_chars - before)
    print(f"One random row reads at most {max(costs) / 1024:.1f} KiB, its shard's header included")
