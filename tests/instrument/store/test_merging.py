"""Runs that last days: shards follow the bytes, ledgers answer for them, and kills lose nothing."""

import itertools
import os
import shutil
import threading

import h5py
import numpy as np
import pytest
import torch

import lenstap as lt
from lenstap.instrument.store import index, shelf
from lenstap.instrument.store.array_file import ArrayFile
from lenstap.instrument.store.shards import Shard
from tests.instrument.store import kills
from tests.instrument.store.runs import (
    assert_planted,
    begun,
    flip,
    planted,
    seal,
    shard_names,
    show,
    store,
)
from tests.instrument.store.test_run import FORMAT_1


@pytest.fixture
def in_threes(monkeypatch):
    monkeypatch.setattr(shelf, "FAN_IN", 3)


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_at_a_random_moment_loses_at_most_the_tail(seed, tmp_path):
    kills.kill_at_random(tmp_path, seed)


@pytest.mark.parametrize("number", range(9, 330, 61))
def test_a_kill_at_a_file_operation_loses_no_sealed_row(number, tmp_path):
    assert kills.kill_at_operation(tmp_path / "run", number) is not None


def test_small_shards_merge_level_by_level_and_across_captures(in_threes, tmp_path):
    store(tmp_path, range(5))
    assert shard_names(tmp_path) == ["000000-000002", "000003", "000004"]
    run = store(tmp_path, range(5, 13), resume=True)
    assert shard_names(tmp_path) == ["000000-000008", "000009-000011", "000012"]
    assert_planted(run, range(13))
    with h5py.File(tmp_path / "index.h5") as file:
        np.testing.assert_array_equal(file["states/1"][:], run.states(1))


def test_the_number_of_shards_follows_the_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "SHARD_BYTES", 200_000)
    run = store(tmp_path, range(44))
    assert len(shard_names(tmp_path)) <= run.describe()["bytes"].sum() / 200_000 + 4
    assert max(path.stat().st_size for path in tmp_path.glob("shard-*")) < 1.6 * 200_000
    assert_planted(run, range(44))


def test_no_merge_crosses_a_dtype_a_step_that_goes_back_or_an_accepted_loss(in_threes, tmp_path):
    capture = begun(tmp_path / "a")
    for step, dtype in enumerate([torch.float32] * 2 + [torch.bfloat16] * 2):
        show(capture, step, dtype=dtype)
    capture.close()
    assert shard_names(tmp_path / "a") == ["000000-000001", "000002", "000003"]
    store(tmp_path / "b", [5, 6])
    assert_planted(store(tmp_path / "b", [0], resume=True), [0, 5, 6])
    assert shard_names(tmp_path / "b") == ["000000-000001", "000002"]
    (tmp_path / "a" / "shard-000-000002.h5").unlink()
    lt.load(tmp_path / "a").reindex()
    assert store(tmp_path / "a", [4, 5, 6], resume=True).steps.step.tolist() == [0, 1, 3, 4, 5, 6]
    assert shard_names(tmp_path / "a") == ["000000-000001", "000003", "000004-000006"]


def test_an_open_run_reads_its_own_rows_after_they_are_merged(in_threes, tmp_path):
    before = store(tmp_path, range(5))
    store(tmp_path, range(5, 10), resume=True)
    assert shard_names(tmp_path) == ["000000-000008", "000009"]
    assert_planted(before, range(5))
    assert before.verify() == {}
    assert torch.equal(before.states(2, step=4), planted(4, 2))


def test_a_shard_that_is_merged_again_as_it_is_opened_gives_its_own_rows(
    in_threes, tmp_path, monkeypatch
):
    before, read = store(tmp_path, range(5)), Shard.read
    store(tmp_path, [5], resume=True)

    def read_and_merge(*arguments):
        monkeypatch.setattr(Shard, "read", read)
        shard = read(*arguments)
        store(tmp_path, range(6, 9), resume=True)
        return shard

    monkeypatch.setattr(Shard, "read", read_and_merge)
    assert torch.equal(before.states(2, step=4), planted(4, 2))
    assert shard_names(tmp_path) == ["000000-000008"]


def test_a_reader_beside_a_merging_writer_sees_every_sealed_step(in_threes, tmp_path):
    capture, lengths = begun(tmp_path), [0]

    def write():
        for step in itertools.takewhile(lambda s: s < 30 or len(lengths) < 5, range(300)):
            show(capture, step)

    loop = threading.Thread(target=write)
    loop.start()
    while loop.is_alive():
        run = lt.load(tmp_path)
        assert_planted(run, range(len(run.steps)))
        lengths.append(len(run.steps))
    capture.close()
    assert lengths == sorted(lengths) and lengths[-1] > 3


def test_a_listing_that_misses_a_merge_altogether_is_made_up_for(in_threes, tmp_path, monkeypatch):
    store(tmp_path, range(3))
    for name in ("index.h5", "ledger-000.h5"):
        (tmp_path / name).unlink()
    listings, listdir = [["run.json"]], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listings.pop() if listings else listdir(path))
    assert_planted(lt.load(tmp_path), range(3))


def test_h5py_never_meets_an_index_whose_shards_were_merged_away(in_threes, tmp_path):
    store(tmp_path, range(2))
    capture = begun(tmp_path, resume=True)
    for step in (2, 3):
        seal(capture, tmp_path, step)
    assert not (tmp_path / "index.h5").exists()
    capture.close()
    assert lt.load(tmp_path).index_is_current


def test_a_damaged_shard_is_not_merged_and_the_capture_goes_on(in_threes, tmp_path):
    store(tmp_path, range(2))
    flip(tmp_path / "shard-000-000001.h5")
    with pytest.warns(lt.LenstapWarning, match="not merged.*000001.h5 is damaged"):
        run = store(tmp_path, range(2, 6), resume=True)
    assert shard_names(tmp_path) == ["000000", "000001", "000002", "000003-000005"]
    assert list(run.verify()) == ["shard-000-000001.h5"]


def test_parts_that_a_kill_left_stay_while_their_merged_shard_is_damaged(in_threes, tmp_path):
    store(tmp_path / "run", range(2))
    shutil.copytree(tmp_path / "run", tmp_path / "parts")
    store(tmp_path / "run", [2], resume=True)
    for part in (tmp_path / "parts").glob("shard-*"):
        shutil.copy(part, tmp_path / "run")
    assert_planted(lt.load(tmp_path / "run"), range(3))
    flip(tmp_path / "run" / "shard-000-000000-000002.h5")
    with pytest.raises(lt.DamagedRunError, match="000000-000002"):
        store(tmp_path / "run", [3], resume=True)
    assert len(shard_names(tmp_path / "run")) == 3


@pytest.mark.parametrize("closed", [True, False])
def test_opening_reads_the_ledger_and_only_the_shards_after_it(closed, tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "SHARD_BYTES", 1)
    monkeypatch.setattr(shelf, "UNLISTED_SHARDS", 4)
    capture, opened, init = begun(tmp_path), [], ArrayFile.__init__
    for step in range(9):
        seal(capture, tmp_path, step)
    if closed:
        capture.close()
    monkeypatch.setattr(ArrayFile, "__init__", lambda *a: opened.append(a[1].name) or init(*a))
    assert torch.equal(lt.load(tmp_path).states(0, step=2), planted(2))
    assert opened == ["ledger-000.h5", *["shard-000-000008.h5"][closed:], "shard-000-000002.h5"]
    capture.close()


def test_a_ledger_that_is_damaged_or_another_runs_is_passed_over(tmp_path):
    ledger = store(tmp_path / "a", range(3)).path / "ledger-000.h5"
    shutil.copy(store(tmp_path / "b", [7]).path / "ledger-000.h5", ledger)
    assert_planted(lt.load(tmp_path / "a"), range(3))
    ledger.write_bytes(b"rubbish")
    assert_planted(lt.load(tmp_path / "a"), range(3))


def test_closing_says_when_plain_h5py_may_not_see_every_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_USUAL_OPEN_FILES", 2)
    with pytest.warns(lt.LenstapWarning, match="3 shards.*NaN"):
        assert "NaN" in store(tmp_path, range(3)).h5py_warning


def test_a_run_of_format_1_stays_in_it_and_is_never_merged(in_threes, tmp_path):
    folder, old = shutil.copytree(FORMAT_1 / "run", tmp_path / "run"), lt.load(FORMAT_1 / "run")
    for _ in range(2):
        old.feed(lt.Capture(folder, append=True, recipe=old.recipe, tail_bytes=1))
    for path in folder.glob("shard-*"):
        with h5py.File(path) as file:
            assert b'"version": 1' in file.attrs["description"] and path.name.count("-") == 2
            assert b"sites" not in file.attrs["description"]
            assert len(file["checksums"]) == 6 and "length" not in file["tokens"].dtype.names
    assert torch.equal(lt.load(folder).states(0), old.states(0).repeat(3, 1))
