"""A run among others: other nodes, file systems without locks, and folders that are replaced."""

import errno
import fcntl
import io
import json
import os
import resource
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import h5py
import pytest
import torch

import lenstap as lt
from lenstap.core import ranks
from lenstap.instrument.store import folder, lease, shelf
from lenstap.instrument.store.folder import discard_shards
from tests.instrument.store.runs import (
    SOURCE,
    assert_planted,
    begun,
    exit_code,
    fork,
    seal,
    show,
    store,
)


def refusing(code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.fixture(params=[lambda *_: None, refusing(errno.ENOSYS), refusing(errno.ENOLCK)])
def no_locks(request, monkeypatch):
    """Locks that hold within another node only, or none at all. Leases last half a second."""
    monkeypatch.setattr(fcntl, "flock", request.param)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)


def on_node(name, work):
    def elsewhere():
        socket.gethostname = lambda: name
        work()

    return fork(elsewhere)


def preempted(path):
    seal(begun(path), path, 0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_job_that_died_on_another_node_resumes_after_a_wait_that_is_told(no_locks, tmp_path):
    exit_code(on_node("node-17", lambda: preempted(tmp_path)))
    with pytest.warns(lt.LenstapWarning, match="on node-17; waiting up to"):
        assert_planted(store(tmp_path, [1], resume=True), range(2))


@pytest.mark.filterwarnings("error::lenstap.LenstapWarning")
def test_nobody_waits_for_a_job_that_died_here_or_long_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    exit_code(fork(lambda: preempted(tmp_path / "a")))
    exit_code(on_node("node-17", lambda: preempted(tmp_path / "b")))
    record = json.loads((tmp_path / "b" / ".rank-0.lock").read_text())
    record["renewed_ns"] -= 3600 * 10**9
    (tmp_path / "b" / ".rank-0.lock").write_text(json.dumps(record))
    for name in "ab":
        assert_planted(store(tmp_path / name, [1], resume=True), range(2))


def test_a_dead_rank_of_a_larger_job_does_not_keep_the_index_from_being_written(tmp_path):
    exit_code(on_node("node-17", lambda: preempted(tmp_path)))
    record = json.loads((tmp_path / ".rank-0.lock").read_text())
    record["renewed_ns"] -= 30 * 10**9
    (tmp_path / ".rank-0.lock").rename(tmp_path / ".rank-5.lock").write_text(json.dumps(record))
    assert store(tmp_path, [1], resume=True).index_is_current


def test_a_live_writer_on_another_node_keeps_its_run(no_locks, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 20)
    first = begun(tmp_path)
    seal(first, tmp_path, 0)

    def intrude():
        for attempt in (
            lambda: store(tmp_path, [9], append=True),
            lambda: discard_shards(tmp_path),
        ):
            with pytest.warns(lt.LenstapWarning), pytest.raises(lt.InputError, match="is writing"):
                attempt()

    assert exit_code(on_node("node-17", intrude)) == 0
    show(first, 1)
    first.close()
    assert_planted(lt.load(tmp_path), range(2))


def test_ranks_share_a_run_where_a_locked_file_cannot_be_opened_again(tmp_path, monkeypatch):
    locked, flock, plain_open = set(), fcntl.flock, io.open

    def lock(descriptor, operation):
        flock(descriptor, operation)
        locked.add(os.fstat(descriptor).st_ino)

    def open_unless_locked(file, *arguments, **options):
        if isinstance(file, Path) and file.exists() and file.stat().st_ino in locked:
            refusing(errno.EACCES)()
        return plain_open(file, *arguments, **options)

    monkeypatch.setattr(fcntl, "flock", lock)
    monkeypatch.setattr(io, "open", open_unless_locked)
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    seal(first := begun(tmp_path), tmp_path, 0)
    with pytest.raises(lt.InputError, match=f"process {os.getpid()}"):
        begun(tmp_path, append=True)
    monkeypatch.setattr(ranks, "rank", lambda: 1)
    store(tmp_path, [1])
    first.close()
    assert_planted(lt.load(tmp_path), range(2))
    assert len(locked) == 2 and lt.load(tmp_path).index_is_current


@pytest.mark.parametrize("begins_meanwhile", [False, True])
def test_reindexing_beside_a_writer_is_refused(begins_meanwhile, tmp_path, monkeypatch):
    run, writers, listing = store(tmp_path, [0]), [], folder.list_folder

    def begin(*_):
        monkeypatch.setattr(folder, "list_folder", listing)
        writers.append(begun(tmp_path, resume=True))
        seal(writers[0], tmp_path, 1)
        return listing(tmp_path)

    monkeypatch.setattr(folder, "list_folder", begin) if begins_meanwhile else begin()
    with pytest.raises(lt.InputError, match=f"is writing.*process {os.getpid()}"):
        run.reindex()
    assert "A capture is writing" in lt.load(tmp_path).h5py_warning
    writers[0].close()
    run.reindex()
    assert_planted(lt.load(tmp_path), range(2))


def test_a_writer_that_was_taken_for_dead_stops_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1e3)
    stalled = begun(tmp_path)
    seal(stalled, tmp_path, 0)

    def take_over():
        lease.EXPIRY_SECONDS = 0
        with pytest.warns(lt.LenstapWarning):
            store(tmp_path, [1, 2], resume=True)

    assert exit_code(on_node("node-17", take_over)) == 0
    show(stalled, 7)
    with pytest.raises(lt.LenstapError, match="taken over"):
        stalled.close()
    assert_planted(lt.load(tmp_path), range(3))


@pytest.mark.parametrize("links", [True, False])
def test_a_shard_is_never_replaced(links, tmp_path, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    capture = begun(tmp_path)
    seal(capture, tmp_path, 0)
    (tmp_path / "shard-000-000001.h5").write_text("another writer's")
    show(capture, 1)
    with pytest.raises(lt.LenstapError, match="File exists"), pytest.warns(lt.LenstapWarning):
        capture.close()
    assert (tmp_path / "shard-000-000001.h5").read_text() == "another writer's"


@pytest.mark.parametrize("after_an_empty_run", [False, True])
def test_ranks_on_several_nodes_begin_one_run_at_once(after_an_empty_run, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    if after_an_empty_run:
        store(tmp_path, [], dtype="float16")
    reader, writer = os.pipe()

    def work(rank):
        ranks.rank, ranks.world_size = lambda: rank, lambda: 4
        os.read(reader, 1)
        store(tmp_path, range(rank, 8, 4))

    pids = [on_node(f"node-{rank}", lambda rank=rank: work(rank)) for rank in range(4)]
    os.write(writer, b"....")
    assert list(map(exit_code, pids)) == [0] * 4
    run = lt.load(tmp_path)
    assert_planted(run, range(8))
    assert run.verify() == {} and run.index_is_current


def test_a_slow_rank_joins_the_run_that_replaced_the_empty_one(tmp_path, monkeypatch):
    store(tmp_path, [])
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    holders = folder.other_holders

    def after_rank_0_has_run(*arguments):
        monkeypatch.setattr(folder, "other_holders", holders)
        with monkeypatch.context() as patch:
            patch.setattr(ranks, "rank", lambda: 0)
            store(tmp_path, [0])
        return holders(*arguments)

    monkeypatch.setattr(folder, "other_holders", after_rank_0_has_run)
    monkeypatch.setattr(ranks, "rank", lambda: 1)
    assert_planted(store(tmp_path, [1], resume=True), [0, 1])


@pytest.mark.parametrize("while_writing", [False, True])
def test_a_writer_follows_its_folder_and_spares_the_new_run(while_writing, tmp_path, monkeypatch):
    path, moved, write = tmp_path / "run", tmp_path / "old", shelf.write_arrays

    def move():
        monkeypatch.setattr(shelf, "write_arrays", write)
        path.rename(moved)
        store(path, [10, 11, 12])

    capture = begun(path)
    seal(capture, path, 0)
    if while_writing:
        monkeypatch.setattr(shelf, "write_arrays", lambda *a, **k: move() or write(*a, **k))
    else:
        move()
    with pytest.warns(lt.LenstapWarning, match="was moved, and the capture goes on in .*old"):
        show(capture, 1)
        capture.close()
    assert_planted(lt.load(moved), range(2))
    assert_planted(lt.load(path), [10, 11, 12])
    assert lt.load(moved).index_is_current and lt.load(path).index_is_current


def test_a_writer_whose_folder_was_removed_stops_and_spares_the_new_run(tmp_path):
    capture = begun(path := tmp_path / "run")
    seal(capture, path, 0)
    shutil.rmtree(path)
    store(path, [10, 11])
    show(capture, 1)
    with pytest.raises(lt.LenstapError, match="was removed"):
        capture.close()
    assert_planted(lt.load(path), [10, 11])


def cut_short(path):
    (path / "shard-000-000001.h5").unlink()
    lt.load(path).reindex()


@pytest.mark.parametrize("clear", [shutil.rmtree, discard_shards, cut_short])
def test_an_open_run_never_reads_the_one_that_replaced_it(clear, tmp_path):
    old = store(path := tmp_path / "run", range(2))
    assert len(old.tokens) == len(old.states(0))
    clear(path)
    capture = begun(path, resume=True)
    for step in range(clear is cut_short, 2):
        show(capture, step, scale=2.0)
    capture.close()
    for read in (lambda: old.states(0), lambda: old.feed(lt.Observer()), old.verify):
        with pytest.raises(lt.LenstapError, match="load it again") as caught:
            read()
        assert not isinstance(caught.value, lt.DamagedRunError)


def test_an_open_packed_run_never_reads_the_one_that_replaced_it(tmp_path):
    old = lt.load(store(tmp_path / "a", [0]).pack(tmp_path / "run.h5"))
    old.path.unlink()
    store(tmp_path / "b", [11]).pack(old.path)
    with pytest.raises(lt.LenstapError, match="load it again"):
        old.states(0)


def test_a_shortage_of_open_files_is_not_called_damage(tmp_path):
    run = store(tmp_path, range(2))

    def work():
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        for read in (
            run.verify,
            lambda: run.states(0),
            lambda: lt.load(tmp_path, skip_damaged=True),
        ):
            with pytest.raises(lt.LenstapError, match=r"Too many open files.*no damage") as caught:
                read()
            assert not isinstance(caught.value, lt.DamagedRunError)

    assert exit_code(fork(work)) == 0


def test_a_run_that_h5py_holds_open_is_sound_and_its_losses_show(tmp_path):
    store(tmp_path, range(3))
    with h5py.File(tmp_path / "index.h5") as index:
        states = index["states/1"]
        assert torch.equal(torch.from_numpy(states[:]), lt.load(tmp_path).states(1))
        assert lt.load(tmp_path).verify() == {}
        for name in ("shard-000-000002.h5", "ledger-000.h5"):
            (tmp_path / name).unlink()
        assert list(lt.load(tmp_path).verify()) == ["shard-000-000002.h5"]


def test_an_interrupt_while_closing_still_seals_the_tail_and_frees_the_run(tmp_path, monkeypatch):
    capture, free, sync = lt.Capture(tmp_path), threading.Event(), os.fsync
    capture.start(SOURCE)
    show(capture, 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: free.wait() and sync(descriptor))
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as kept_as_in_a_notebook:
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        capture.close()
        time.sleep(20)
    signal.signal(signal.SIGUSR1, handler)
    threading.Timer(0.3, free.set).start()
    with pytest.warns(lt.LenstapWarning, match="for an interrupted capture to close"):
        assert_planted(store(tmp_path, [1], append=True), range(2))
    assert kept_as_in_a_notebook.tb
