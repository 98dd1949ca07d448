"""Kill captures, check what is left, and resume them: `python -m tests.instrument.store.kills`.

Each capture runs in a forked child, which tells its parent of every step that it has finished or
sealed. Shards are merged three at a time, so that a short run merges at several levels.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import torch

import lenstap as lt
from lenstap.instrument.store import shelf
from lenstap.instrument.store.format import Span
from lenstap.instrument.store.shards import spans_of
from tests.instrument.store.runs import (
    SOURCE,
    assert_planted,
    begun,
    exit_code,
    fork,
    planted,
    show,
    store,
)

TAIL_BYTES = 150_000
AUDITED = {"open", "os.link", "os.remove", "os.rename", "os.truncate", "os.mkdir", "os.listdir"}


class Outcome(NamedTuple):
    lost_bytes: int
    was_writing: bool
    was_merging: bool


def kill_at_random(path, seed):
    reader, writer = os.pipe()

    def capture_for_ever():
        add, capture = shelf.Shelf.add, begun(path, tail_bytes=TAIL_BYTES)
        shelf.FAN_IN, shelf.UNLISTED_SHARDS = 3, 4
        shelf.Shelf.add = lambda s, steps, c: (
            add(s, steps, c),
            os.write(writer, b"s" * len(steps)),
        )
        os.write(writer, b"!")
        for step in itertools.count():
            show(capture, step)
            os.write(writer, b".")

    pid = fork(capture_for_ever)
    os.close(writer)
    with os.fdopen(reader, "rb") as progress:
        # By progress first, so that a busy machine does not make every run a short one.
        chance = random.Random(seed)
        told = progress.read(chance.randrange(1, 40))
        time.sleep(chance.uniform(0, 0.01))
        os.kill(pid, signal.SIGKILL)
        assert exit_code(pid) == -signal.SIGKILL
        told += progress.read()
    names = os.listdir(path)  # noqa: PTH208
    writing = [name for name in names if name.startswith(".shard")]
    has_parts = len(spans_of(names)) < len(list(filter(Span.parse, names)))
    was_merging = has_parts or any(name.count("-") == 3 for name in writing)
    kept = check_and_resume(path, sealed=told.count(b"s"))
    lost = sum(len(SOURCE.states) * planted(step).nbytes for step in range(kept, told.count(b".")))
    assert lost <= TAIL_BYTES
    return Outcome(lost, bool(writing), was_merging)


def kill_at_operation(path, number):
    """Kill just before this file operation. Returns its kind, or None if there are fewer."""
    reader, writer = os.pipe()

    def two_captures_and_a_new_index():
        count, write, sync, link = itertools.count(), os.write, os.fsync, os.link

        def operation(kind, last_act=lambda: None):
            if next(count) == number:
                last_act()
                write(writer, kind.encode().upper())
                os.kill(os.getpid(), signal.SIGKILL)

        def torn_write(descriptor, data):
            operation("write", lambda: write(descriptor, data[: len(data) // 8192 * 4096]))
            return write(descriptor, data)

        def told_link(partial, name):
            link(partial, name)
            if (span := Span.parse(name.name)) and span.first == span.last:
                write(writer, b"s")

        def audit(event, arguments):
            if event in AUDITED and str(path) in str(arguments[0]):
                operation(event.removeprefix("os."))

        shelf.FAN_IN, shelf.UNLISTED_SHARDS = 3, 2
        os.write, os.link = torn_write, told_link
        os.fsync = lambda descriptor: (operation("sync"), sync(descriptor))
        sys.addaudithook(audit)
        store(path, range(2))
        store(path, range(2, 10), resume=True).reindex()

    pid = fork(two_captures_and_a_new_index)
    os.close(writer)
    with os.fdopen(reader, "rb") as progress:
        told = progress.read().decode()
    kind = told.replace("s", "").lower() or None
    assert exit_code(pid) == (-signal.SIGKILL if kind else 0)
    check_and_resume(path, sealed=told.count("s"))
    return kind


def check_and_resume(path, *, sealed):
    """Returns the number of steps that were left."""
    kept = 0
    if (path / "run.json").exists():
        run = lt.load(path)
        kept = len(run.steps)
        assert run.verify() == {}
        assert_planted(run, range(kept))
        if (path / "index.h5").exists():
            with h5py.File(path / "index.h5") as index:
                seen = index["states/1"][:]
            np.testing.assert_array_equal(seen, run.states(1)[: len(seen)])
    assert kept >= sealed
    run = store(path, range(kept, kept + 2), resume=True)
    assert_planted(run, range(kept + 2))
    assert run.index_is_current and not any(path.glob(".*.partial"))
    assert len(spans_of(p.name for p in path.iterdir())) == len(list(path.glob("shard-*")))
    return kept


def at_each_operation():
    kinds = Counter()
    for number in itertools.count():
        with tempfile.TemporaryDirectory() as folder:
            if (kind := kill_at_operation(Path(folder, "run"), number)) is None:
                break
        kinds[kind] += 1
    print(f"A kill at each of {kinds.total()} file operations lost no sealed row: {dict(kinds)}")


def at_random(count):
    outcomes = []
    for seed in range(count):
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(kill_at_random(Path(folder), seed))
        if len(outcomes) % 100 == 0:
            print(f"{len(outcomes)} random kills so far", flush=True)
    lost, writing, merging = zip(*outcomes, strict=True)
    print(f"All {count} runs that were killed at random kept every sealed row, and resumed.")
    print(f"{sum(writing)} kills came while a shard was written, and {sum(merging)} in a merge.")
    print(f"The most lost was {max(lost):,} bytes of states, with a tail of {TAIL_BYTES:,}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("operations", "random"))
    parser.add_argument("--random", type=int, default=1000, help="kills at random moments")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.only != "random":
        at_each_operation()
    if options.only != "operations":
        at_random(options.random)


if __name__ == "__main__":
    main()
