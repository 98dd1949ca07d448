import errno
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import lenstap as lt
from lenstap.instrument.store import direct, shelf
from tests.instrument.store.runs import (
    SOURCE,
    assert_planted,
    exit_code,
    fork,
    planted,
    show,
    store,
    wait_until,
)
from tests.models import random_tokens, tiny_model

ROOT = Path(__file__).parents[3]


@pytest.fixture
def full_disk(monkeypatch):
    """Set it, and nothing more can be synced."""
    full, sync = threading.Event(), os.fsync

    def refuse(descriptor):
        if full.is_set():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", refuse)
    return full


def test_the_tail_is_sealed_while_the_loop_is_idle(tmp_path):
    capture = lt.Capture(tmp_path, tail_seconds=0.1)
    capture.start(SOURCE)
    for count in (1, 2):
        show(capture, count - 1)
        wait_until(lambda count=count: len(lt.load(tmp_path).steps) == count)
    assert_planted(lt.load(tmp_path), range(2))
    capture.close()


def test_a_stalled_disk_stalls_the_loop_at_the_tail(tmp_path, monkeypatch):
    free, write, finished = threading.Event(), shelf.write_arrays, []
    monkeypatch.setattr(shelf, "write_arrays", lambda *a, **k: free.wait() and write(*a, **k))
    capture = lt.Capture(tmp_path, tail_bytes=200_000)
    capture.start(SOURCE)
    loop = threading.Thread(
        target=lambda: [finished.append(show(capture, step)) for step in range(40)], daemon=True
    )
    loop.start()
    wait_until(lambda: capture._session.writer._waiting_bytes and len(finished) > 5)
    loop.join(0.3)
    held = sum(3 * planted(step).nbytes for step in range(len(finished)))
    free.set()
    loop.join()
    capture.close()
    assert 100_000 < held <= 200_000
    assert_planted(lt.load(tmp_path), range(40))


@pytest.mark.parametrize(("limit", "stage"), [(28_000, 2**20), (28_000, 16384), (8 * 4096, 8192)])
def test_a_file_size_limit_is_a_clean_error_everywhere(limit, stage, tmp_path, monkeypatch):
    monkeypatch.setattr(direct, "_STAGE_BYTES", stage)

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(lt.LenstapError, match=r"shard-000-00000.\.h5: File too large"):
            store(tmp_path / "run", range(9))
        with pytest.raises(lt.LenstapError, match="File too large"):
            lt.load(tmp_path / "run").pack(tmp_path / "packed.h5")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(lt.LenstapError, match=r"index\.h5: File too large"):
            lt.load(tmp_path / "run").reindex()

    assert exit_code(fork(work)) == 0
    run = lt.load(tmp_path / "run")
    assert len(run.steps) >= 3 and run.verify() == {} and run.index_is_current
    assert_planted(run, range(len(run.steps)))
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.glob("*.h5")]


@pytest.mark.parametrize("on_error", ["raise", "warn"])
def test_a_full_disk_stops_the_loop_or_warns_as_the_user_chose(on_error, full_disk, tmp_path):
    model, done = tiny_model(), 0
    told = pytest.raises if on_error == "raise" else pytest.warns
    kind = lt.LenstapError if on_error == "raise" else lt.LenstapWarning
    capture = lt.Capture(tmp_path, tail_bytes=1)
    with told(kind, match="No space left"), lt.watch(model, capture, on_error=on_error):
        model(random_tokens())
        wait_until(lambda: any(tmp_path.glob("shard-*")))
        full_disk.set()
        for _ in range(6):
            model(random_tokens())
            done += 1
    assert (done == 6) == (on_error == "warn")
    assert lt.load(tmp_path).steps.step.tolist() == [0]
    assert not [thread for thread in threading.enumerate() if thread.name == "lenstap-writer"]


def test_a_failure_of_the_last_shard_is_raised_on_closing(full_disk, tmp_path):
    capture = lt.Capture(tmp_path)
    capture.start(SOURCE)
    show(capture, 0)
    full_disk.set()
    with pytest.raises(lt.LenstapError, match=r"shard-000-000000\.h5: No space left"):
        capture.close()
    full_disk.clear()
    assert_planted(store(tmp_path, [0]), [0])


def test_a_second_writer_is_refused_in_this_process_and_in_another(tmp_path):
    def intrude():
        with pytest.raises(lt.InputError, match="another capture is writing"):
            store(tmp_path, [9], append=True)

    first = lt.Capture(tmp_path)
    first.start(SOURCE)
    show(first, 0)
    assert exit_code(fork(intrude)) == 0
    intrude()
    show(first, 1)
    first.close()
    assert_planted(lt.load(tmp_path), range(2))


def test_forked_workers_neither_write_nor_hang_nor_hold_the_lock(tmp_path):
    model = tiny_model()

    def collate(rows):
        for _ in range(3):
            model(torch.stack(rows))
        return torch.stack(rows)

    tokens = random_tokens(rows=6)
    loader = torch.utils.data.DataLoader(
        tokens, 2, num_workers=1, collate_fn=collate, persistent_workers=True, timeout=20
    )
    for _ in range(2):
        with lt.watch(model, lt.Capture(tmp_path, tail_bytes=1, append=True)):
            for batch in loader:
                model(batch)
    assert lt.load(tmp_path).tokens.token_id.tolist() == tokens.flatten().tolist() * 2


def test_removing_old_shards_during_a_run_costs_a_warning_and_no_new_step(tmp_path):
    capture = lt.Capture(tmp_path, tail_bytes=1)
    capture.start(SOURCE)
    show(capture, 0)
    show(capture, 1)
    (tmp_path / "shard-000-000000.h5").unlink()
    with pytest.warns(lt.LenstapWarning, match="000000.h5 is missing"):
        capture.close()
    with pytest.warns(lt.LenstapWarning):
        assert_planted(lt.load(tmp_path, skip_damaged=True), [1])


def test_a_script_that_ends_without_closing_keeps_its_tail(tmp_path):
    script = (
        "import sys, lenstap; from tests.instrument.store.runs import SOURCE, show\n"
        "capture = lenstap.Capture(sys.argv[1]); capture.start(SOURCE)\n"
        "for step in range(400): show(capture, step)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=ROOT, timeout=120)
    assert_planted(lt.load(tmp_path), range(400))


@pytest.mark.parametrize("allowed", [True, False])
def test_shards_larger_than_the_stage_with_and_without_direct_writes(
    allowed, tmp_path, monkeypatch
):
    monkeypatch.setattr(direct, "_STAGE_BYTES", 8192)
    if not allowed:
        monkeypatch.setattr(direct, "_set_direct", lambda *_: False)
    assert_planted(store(tmp_path, range(12), tail_bytes=64e6), range(12))
