import json
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import lenstap as lt
from lenstap.core import ranks
from lenstap.instrument.store import batches as batches_module
from lenstap.instrument.store import format
from lenstap.instrument.store.catalog import Catalog
from tests.instrument.store.runs import SOURCE, begun, flip, planted, store

SMALL = {"batch_size": 32, "buffer_bytes": 200_000}  # Two fills of 218 rows of one state.


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return store(tmp_path_factory.mktemp("run"), range(30), tail_bytes=400_000)


def indices(batches):
    return [columns["index"].tolist() for _, columns in batches]


def flat(batches):
    return [index for batch in indices(batches) for index in batch]


def test_an_epoch_has_each_row_once_with_its_own_states_and_columns(run):
    batches = run.batches([0, "ln_final.hook_out"], columns=["at", "position", "training"], **SMALL)
    whole = {key: torch.cat([planted(step, state) for step in range(30)])
             for key, state in ((0, 0), ("ln_final.hook_out", 2))}  # fmt: skip
    taken = list(batches)
    for states, columns in taken:
        rows = columns["index"]
        assert states.keys() == whole.keys()
        assert all(torch.equal(states[key], whole[key][rows]) for key in whole)
        for name in ("at", "position", "training"):
            assert columns[name].tolist() == run.tokens[name][rows.numpy()].tolist()
    assert isinstance(batches, IterableDataset) and len(taken) == len(batches)
    assert sorted(flat(taken)) == list(range(len(run)))
    assert set(map(len, indices(taken)[:-1])) == {32}


def test_batches_are_mixed_from_all_over_the_run_through_a_bounded_buffer(run, monkeypatch):
    read, load = [], Catalog.load
    monkeypatch.setattr(Catalog, "load", lambda *a: read.append(a[3].nbytes) or load(*a))
    order = flat(run.batches(1, **SMALL))
    assert 2 * max(read) <= 200_000
    assert abs(np.corrcoef(order, range(len(run)))[0, 1]) < 0.1
    assert np.mean(np.abs(np.diff(order)) == 1) < 0.02
    assert flat(run.batches(1, shuffle=False, **SMALL)) == list(range(len(run)))


def test_the_order_follows_from_the_seed_and_the_epoch(run):
    batches = run.batches(1, **SMALL)
    first = indices(batches)
    assert first == indices(pickle.loads(pickle.dumps(batches))) == indices(run.batches(1, **SMALL))
    assert first != indices(run.batches(1, seed=1, **SMALL))
    assert first != indices(batches.set_epoch(1))


@pytest.mark.parametrize(("n_rows", "world", "size"), [(1115, 4, 32), (65, 2, 32), (97, 3, 2)])
def test_ranks_share_the_rows_and_take_equally_many_batches(n_rows, world, size, run, monkeypatch):
    monkeypatch.setattr(ranks, "world_size", lambda: world)
    shares, options = [], SMALL | {"batch_size": size}
    for rank in range(world):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        shares.append(indices(run.batches(0, slice(n_rows), **options)))
        full = indices(run.batches(0, slice(n_rows), drop_last=True, **options))
        assert list(map(len, full)) == [size] * (n_rows // world // size)
    assert sorted(i for share in shares for batch in share for i in batch) == list(range(n_rows))
    assert len(set(map(len, shares))) == 1
    assert all(0 < len(batch) <= size for share in shares for batch in share)
    assert indices(run.batches(0, slice(n_rows), share=(0, world), **options)) == shares[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_give_each_row_once_and_an_epoch_resumes_where_it_stopped(workers, run):
    batches = run.batches(0, columns="at", **SMALL)
    loader = DataLoader(
        batches, batch_size=None, num_workers=workers, persistent_workers=workers > 0
    )
    first = indices(loader)
    batches.set_epoch(3)
    whole = indices(loader)
    assert whole != first and sorted(sum(whole, [])) == list(range(len(run)))  # noqa: RUF017
    marks = [json.loads(json.dumps(batches.bookmark(n))) for n in (1, 16, len(batches))]
    for mark in marks:
        batches.set_epoch(0).resume(mark).set_epoch(3)
        assert indices(loader) == whole[mark["taken"] :]
    batches.resume(marks[1])
    assert indices(islice(loader, 7)) == whole[16:23]
    batches.resume(batches.bookmark(7))
    assert indices(loader) == whole[23:]
    batches.set_epoch(0)
    assert indices(loader) == first


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_only_the_first_pass_after_a_resume_starts_at_the_bookmark(workers, persistent, run):
    batches = run.batches(0, slice(200), **SMALL)
    loader = DataLoader(batches, None, num_workers=workers, persistent_workers=persistent)
    whole = indices(loader)
    for mark in [batches.bookmark(taken) for taken in (3, len(whole))]:
        batches.resume(mark)
        assert [indices(loader), indices(loader)] == [whole[mark["taken"] :], whole]
        assert batches.bookmark(1)["taken"] == 1
    indices(batches.resume(mark))
    assert indices(loader) == whole


def test_a_bookmark_without_a_stretch_goes_on_in_the_order_that_it_was_made_in(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(batches_module.Batches, "_stretch", len(run) // 256)
        batches = run.batches(0, batch_size=32, share=(1, 2))
    whole, mark = indices(batches), batches.bookmark(5)
    del mark["stretch"]
    later = run.batches(0, batch_size=32, share=(1, 2))
    assert indices(later) != whole and indices(later.resume(mark)) == whole[5:]


@pytest.mark.parametrize("buffer_bytes", [256e6, 20e6])
def test_many_readers_shuffle_as_well_as_one(buffer_bytes, tmp_path):
    capture, zero = lt.Capture(tmp_path), torch.zeros(2**16, dtype=torch.long)
    batch = lt.Batch(0, False, 1, zero, zero, zero, zero)
    capture.start(lt.Source("planted", 1, 1, (0,)))
    capture.begin_step(batch)
    capture.update(0, zero[:, None].float(), batch)
    capture.end_step(batch, True)
    capture.close()
    run, options = lt.load(tmp_path), {"batch_size": 256, "buffer_bytes": buffer_bytes}
    shares = [indices(run.batches(0, share=(i, 32), **options)) for i in range(32)]
    in_first_half = (np.array(shares) < 2**15).mean(-1)
    assert in_first_half.std() == pytest.approx(0.5 / 256**0.5, rel=0.15)  # The binomial's.


def test_a_bookmark_is_refused_where_rows_would_be_repeated_or_skipped(run, tmp_path):
    batches = run.batches(0, slice(1, None), **SMALL)
    with pytest.raises(lt.InputError, match="at most 0"):
        batches.bookmark(1)
    next(iter(DataLoader(batches, batch_size=None, num_workers=2)))
    mark = batches.bookmark(1)
    with pytest.raises(lt.InputError, match="workers was 2 and is now 1"):
        iter(batches.resume(mark))
    changes = {
        "ranks": {"share": (0, 2)},
        "rows": {"rows": slice(-1)},
        "seed": {"seed": 1},
        "batch_size": {"batch_size": 8},
        "rows in the buffer": {"buffer_bytes": 1e9},
    }
    for name, change in changes.items():
        with pytest.raises(lt.InputError, match=f"{name} was"):
            run.batches(0, **SMALL | {"rows": slice(1, None)} | change).resume(mark)
    with pytest.raises(lt.InputError, match="run was"):
        store(tmp_path, [0]).batches(0).resume(mark)
    with pytest.raises(lt.InputError, match="bookmark gave"):
        batches.resume(3)
    other = run.batches(0, batch_size=500).resume(batches.set_epoch(1).bookmark(0))
    assert indices(other) == indices(run.batches(0, batch_size=500).set_epoch(1))


def test_rows_are_chosen_as_for_states(run):
    table = run.tokens
    chosen = table[(table.position % 3 == 0) & table.step.isin([4, 20, 21])]
    batches = run.batches(2, table.position % 3 == 0, step=[4, 20, 21], batch_size=7)
    assert sorted(flat(batches)) == chosen.index.tolist()
    assert all(torch.equal(states, run.states(2, c["index"])) for states, c in batches)


@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_stretches_that_are_read_straight_into_the_buffer(block_bytes, tmp_path, monkeypatch):
    monkeypatch.setitem(format._BLOCK_BYTES, 2, block_bytes)
    monkeypatch.setattr(batches_module, "_STRETCHES_IN_A_FILL", 4)
    run, whole = store(tmp_path, range(12)), torch.cat([planted(step) for step in range(12)])
    for rows in (None, run.tokens.position != 20, [3, 3, 4, 9]):
        taken = list(run.batches(0, rows, **SMALL))
        assert all(torch.equal(states, whole[columns["index"]]) for states, columns in taken)
    assert sorted(flat(taken)) == [3, 3, 4, 9] and run.verify() == {}


def test_a_tag_has_one_type_in_every_batch_and_states_keep_theirs(tmp_path):
    capture, zero = begun(tmp_path), torch.zeros(2, dtype=torch.long)
    for step, weight in enumerate([1, 0.5]):
        tags = {"word": ("a", "b"), "weight": (weight,) * 2} | ({"late": (7, 8)} if step else {})
        batch = lt.Batch(step, False, 2, torch.arange(2), zero, zero, zero, tags=tags)
        capture.begin_step(batch)
        for state in SOURCE.states:
            capture.update(state, planted(step)[:2].bfloat16(), batch)
        capture.end_step(batch, True)
    capture.close()
    options = {"batch_size": 2, "shuffle": False, "columns": ["word", "weight", "late"]}
    (states, first), (_, second) = lt.load(tmp_path).batches(0, **options)
    assert torch.equal(states, planted(0)[:2].bfloat16()) and first["word"] == ["a", "b"]
    assert first["weight"].dtype == second["weight"].dtype == torch.float64
    assert (first["late"], second["late"]) == ([None, None], [7, 8])


def test_a_damaged_row_is_never_handed_out(tmp_path):
    run = store(tmp_path, range(4))
    flip(tmp_path / "shard-000-000003.h5")
    with pytest.raises(lt.DamagedRunError, match="000003"):
        list(run.batches(SOURCE.states))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"buffer_bytes": "1GB"}, "buffer_bytes"),
        ({"share": (2, 2)}, "share"),
        ({"columns": ["label"]}, "no column 'label'"),
        ({"batchsize": 8}, "no column 'batchsize'"),
        ({"step": 99}, "no token"),
    ],
)
def test_bad_options_are_named_at_once(run, options, message):
    with pytest.raises(lt.InputError, match=message):
        run.batches(0, **options)


@pytest.mark.cuda
def test_batches_stay_on_the_cpu_whatever_the_default_device(run):
    with torch.device("cuda"):
        states, columns = next(iter(run.batches(0, columns=["at"])))
    assert {states.device.type, columns["at"].device.type, columns["index"].device.type} == {"cpu"}
