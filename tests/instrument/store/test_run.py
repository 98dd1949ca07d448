import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch

import lenstap as lt
from benchmarks.capture import synthetic
from lenstap.core import ranks
from lenstap.instrument.store import token_table
from lenstap.instrument.store.array_file import ArrayFile
from tests.instrument.store.runs import SOURCE, assert_planted, begun, flip, planted, show, store
from tests.instrument.store.test_capture import Transcript

FORMAT_1, FORMAT_2 = (Path(__file__).parent / f"format-{number}" for number in (1, 2))


@pytest.fixture
def run(tmp_path):
    return store(tmp_path / "run", range(4))


def shard(run, number):
    return run.path / f"shard-000-{number:06d}.h5"


def test_selections_are_rows_of_the_whole(run):
    whole, table = run.states(1), run.tokens
    mask = (table.position % 3 == 0).to_numpy().copy()
    for rows in (slice(3, 40, 2), slice(None, None, -1), [30, 2, 2, -1], [], mask, np.arange(4)):
        assert torch.equal(run.states(1, rows), whole[np.arange(len(whole))[rows].copy()])
    for rows in (table.position % 3 == 0, table[mask], torch.from_numpy(mask)):
        assert torch.equal(run.states(1, rows), whole[mask])
    assert torch.equal(run.states(1, step=2), planted(2, 1))
    assert torch.equal(run.states(-2, mask, at=[2, 99], token_id=3), planted(2, 1)[[3]])
    assert run.states(1, token_id=999).shape == (0, SOURCE.d_model)


def test_a_selection_builds_no_table_and_tokens_share_a_text(tmp_path, monkeypatch):
    capture, zero = begun(tmp_path), torch.zeros(5, dtype=torch.long)
    for step in range(3):
        batch = lt.Batch(step, False, 1, zero, zero, zero, zero, tags={"prompt": (f"text {step}",)})
        capture.begin_step(batch)
        for state in SOURCE.states:
            capture.update(state, planted(0) + step, batch)
        capture.end_step(batch, True)
    capture.close()
    monkeypatch.setattr(token_table, "_TOKENS_AT_ONCE", 6)
    run = lt.load(tmp_path)
    for conditions in ({"step": 2}, {"prompt": "text 2"}, {"step": slice(2, None), "row": 0}):
        assert torch.equal(run.states(0, **conditions), planted(0) + 2)
    assert "tokens" not in vars(run) and run.tokens.prompt[0] is run.tokens.prompt[4]
    run.tokens["mine"] = range(15)
    assert torch.equal(run.states(0, mine=5), planted(0)[:1] + 1)


def test_a_table_that_was_numbered_afresh_is_refused(run):
    part = run.tokens[run.tokens.position == 3][::-1]
    expected = torch.stack([planted(step, 1)[3] for step in (3, 2, 1, 0)])
    assert torch.equal(run.states(1, part), expected)
    assert torch.equal(run.states(1, part.reset_index()["index"]), expected)
    assert len(run.states(1, part[:0])) == 0
    for afresh in (part.reset_index(drop=True), part.merge(run.steps)):
        with pytest.raises(lt.InputError, match="index is no longer"):
            run.states(1, afresh)


@pytest.mark.parametrize(
    ("arguments", "columns", "message"),
    [
        ((3,), {}, r"no state 3; it has \[0, 1, 2\]"),
        ((0, [62]), {}, "no row 62"),
        ((0, [True]), {}, "62 tokens"),
        ((0, [0.5]), {}, "rows must be"),
        ((0,), {"word": 1}, "no column 'word'"),
    ],
)
def test_bad_selections_are_named(run, arguments, columns, message):
    with pytest.raises(lt.InputError, match=message):
        run.states(*arguments, **columns)


def test_only_the_blocks_that_are_wanted_are_read(tmp_path, monkeypatch):
    store(tmp_path, range(300), tail_bytes=64e6)
    read, read_blocks = [], ArrayFile._read_blocks

    def spy(file, spec, first, end):
        read.append((spec.name, end - first))
        return read_blocks(file, spec, first, end)

    monkeypatch.setattr(ArrayFile, "_read_blocks", spy)
    run = lt.load(tmp_path)
    assert len(run.tokens) > 8192 and not [name for name, _ in read if "states" in name]
    read.clear()
    assert torch.equal(run.states(2, step=299), planted(299, 2))
    assert read == [("states/2", 2)]  # Its rows lie across two blocks.
    assert_planted(run, range(300))


def test_ranks_read_as_one_run_in_lenstap_in_h5py_and_packed(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    captures = [lt.Capture(tmp_path / "run", tail_bytes=200_000) for _ in range(2)]
    for rank, capture in enumerate(captures):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        capture.start(SOURCE)
    owners = [0, 1, 1, 0, 0, 0, 1, 0, 1, 1] * 2
    for step, rank in enumerate(owners):
        show(captures[rank], step)
    for capture in captures:
        assert not (tmp_path / "run" / "index.h5").exists()
        capture.close()
    # The folder is moved, since the index must find its shards from anywhere.
    run = lt.load(shutil.move(tmp_path / "run", tmp_path / "100% moved"))
    packed = run.pack(tmp_path / "packed.h5")
    assert run.steps["rank"].tolist() == owners
    for path in (run.path / "index.h5", packed):
        assert_planted(lt.load(path), range(20))
        with h5py.File(path) as file:
            np.testing.assert_array_equal(file["states/1"][:], run.states(1))
            np.testing.assert_array_equal(file["tokens"]["rank"], run.tokens["rank"])


def test_the_index_interleaves_many_steps_of_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        store(tmp_path, range(rank, 300, 2), tail_bytes=64e6)
    with h5py.File(tmp_path / "index.h5") as index:
        expected = torch.cat([planted(step, 1) for step in range(300)])
        np.testing.assert_array_equal(index["states/1"][:], expected)
        np.testing.assert_array_equal(index["steps"]["step"], range(300))


def test_the_index_and_the_description_can_be_lost(run):
    (run.path / "index.h5").write_bytes(b"rubbish")
    (run.path / "run.json").unlink()
    run = lt.load(run.path)
    assert_planted(run, range(4))
    assert not run.index_is_current
    run.reindex()
    assert run.index_is_current
    with h5py.File(run.path / "index.h5") as index:
        np.testing.assert_array_equal(index["states/2"][:], run.states(2))


@pytest.mark.parametrize(
    ("number", "damage", "message"),
    [
        (2, lambda path: flip(path, path.stat().st_size // 2), "fail their checksum"),
        (2, lambda path: path.write_bytes(path.read_bytes()[:-100]), "is damaged"),
        (2, lambda path: path.write_bytes(b""), "is damaged"),
        (3, Path.unlink, "is missing"),
        (1, lambda path: (path.unlink(), path.with_name("index.h5").unlink()), "is missing"),
        (1, lambda path: shutil.copy(shard(store(path.parent / "b", [1]), 0), path), "another run"),
        (1, lambda path: shutil.copy(path.with_name("shard-000-000000.h5"), path), "repeats"),
    ],
)
def test_damage_is_named_never_read_and_can_be_skipped(run, number, damage, message, tmp_path):
    name = shard(run, number).name
    damage(shard(run, number))
    run = lt.load(run.path)
    assert list(run.verify()) == [name] and message in run.verify()[name]
    for read in (
        lambda: [run.states(state) for state in SOURCE.states],
        lambda: run.feed(lt.Observer()),
        lambda: run.pack(tmp_path / "packed.h5"),
    ):
        with pytest.raises(lt.DamagedRunError, match=name):
            read()
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    with pytest.warns(lt.LenstapWarning, match=name):
        rest = lt.load(run.path, skip_damaged=True)
    assert_planted(rest, [step for step in range(4) if step != number])


def test_no_flipped_bit_changes_what_is_read_without_an_error(tmp_path):
    path = shard(store(tmp_path, [0]), 0)
    offsets = random.Random(0).sample(range(path.stat().st_size), 200)
    caught = 0
    for offset in offsets:
        flip(path, offset)
        if lt.load(tmp_path).verify():
            caught += 1
        else:
            assert_planted(lt.load(tmp_path), [0])
        flip(path, offset)
    assert caught > 0.9 * len(offsets)


def test_plain_h5py_sees_a_lost_shard_as_nan_until_the_loss_is_accepted(run):
    shard(run, 0).unlink()
    with h5py.File(run.path / "index.h5") as index:
        assert np.isnan(index["states/0"][:5]).all() and not np.isnan(index["states/0"][5:]).any()
        assert index["tokens"]["step"][:6].tolist() == [-1] * 5 + [1]
    lt.load(run.path).reindex()
    assert_planted(store(run.path, [0], resume=True), range(4))


def test_what_is_no_run_is_refused(run, tmp_path):
    (tmp_path / "text.h5").write_text("hello")
    for path, message in [("gone", "does not exist"), (".", "no lenstap run"), ("text.h5", "not")]:
        with pytest.raises(lt.InputError, match=message):
            lt.load(tmp_path / path)
    with pytest.raises(lt.InputError, match="exists already"):
        run.pack(tmp_path / "text.h5")
    description = json.loads((run.path / "run.json").read_text())
    (run.path / "run.json").write_text(json.dumps(description | {"version": 3}))
    with pytest.raises(lt.InputError, match="lenstap-run 3"):
        lt.load(run.path)


def test_tokens_and_verification_need_no_torch(run):
    code = "import sys, lenstap; r = lenstap.load(sys.argv[1]); r.verify()\n"
    code += "print(len(r.tokens), 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, run.path], text=True)
    assert printed.split() == ["62", "False"]


@pytest.mark.parametrize(
    ("name", "for_h5py"), [("run", "run/index.h5"), ("packed.h5", "packed.h5")]
)
def test_a_run_of_format_1_opens_whole(name, for_h5py):
    """These files stand for what users have on disk, so they are never written again."""
    run, stored, counting = lt.load(FORMAT_1 / name), Transcript(), torch.arange(36.0).view(9, 4)
    assert run.verify() == {} and run.index_is_current and run.recipe == {"data": "counting"}
    assert run.tokens.drop(columns="sense").to_dict("list") == {
        "step": [0, 0, 0, 1, 1, 1, 2, 2, 2],
        "row": [0, 0, 1] * 3,
        "position": [0, 1, 0] * 3,
        "token_id": [5, 3, 5] * 3,
        "sequence": [0, 0, 1] * 3,
        "training": [False] * 3 + [True] * 3 + [False] * 3,
        "rank": [0, 0, 0, 1, 1, 1, 0, 0, 0],
    }
    assert run.tokens.sense.dropna().tolist() == ["a", "a", "b"] * 2
    torch.testing.assert_close(run.states(0), counting, rtol=0, atol=0)
    torch.testing.assert_close(run.states(2), (counting + 100).bfloat16(), rtol=0, atol=0)
    run.feed(stored)
    head, embedding = stored.source.head, stored.calls[-1][1][-1]
    assert embedding.tolist() == [[5, 6, 7, 8], [3, 4, 5, 6], [5, 6, 7, 8]]
    assert torch.equal(head.weight, counting[:6])
    assert (head.bias.tolist(), head.scale, head.soft_cap) == ([1] * 6, 0.5, 30)
    with h5py.File(FORMAT_1 / for_h5py, locking=False) as file:
        np.testing.assert_array_equal(file["states/2"][:], counting + 100)


def test_a_run_of_format_1_can_be_added_to(tmp_path):
    shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    old = lt.load(FORMAT_1 / "packed.h5")
    old.feed(lt.Capture(tmp_path / "run", append=True, recipe=old.recipe))
    assert torch.equal(lt.load(tmp_path / "run").states(2), old.states(2).repeat(2, 1))


def test_negative_positions_in_format_1_count_from_the_last_stored_token_and_say_so():
    with pytest.warns(lt.LenstapWarning, match="last token of each that was stored"):
        last = lt.load(FORMAT_1 / "run").states(0, position=-1, step=1)
    assert torch.equal(last, torch.arange(36.0).view(9, 4)[4:6])


@pytest.mark.parametrize("name", ["run", "packed.h5"])
def test_a_run_of_format_2_opens_whole(name):
    """As for format 1. Rank 0 has a merged shard and a plain one, and rank 1 a plain one."""
    run, stored = lt.load(FORMAT_2 / name), Transcript()
    counting = torch.arange(60.0).view(15, 4)
    assert run.verify() == {} and run.index_is_current and run.recipe == {"data": "counting"}
    assert run.steps[["step", "rank"]].to_numpy().tolist() == [[s, s == 1] for s in range(5)]
    assert run.tokens.sense.tolist() == ["a", "a", "b"] * 5
    assert run.tokens.token_id.tolist() == [5, 3, 5] * 5
    assert torch.equal(run.states(2), counting.bfloat16())
    assert torch.equal(run.states(2, position=-1), counting[2::3].bfloat16())
    heads = (counting + 100)[:, None, :].repeat(1, 2, 1)[..., :3]
    assert torch.equal(run.states("blocks.0.attn.hook_z"), heads)
    run.feed(stored)
    assert stored.source.named == (("blocks.0.attn.hook_z", (2, 3), (1, 3)),)
    assert torch.equal(stored.source.head.weight, counting[:6])
    assert stored.calls[-1][1][-1].tolist() == [[5, 6, 7, 8], [3, 4, 5, 6], [5, 6, 7, 8]]
    with h5py.File(FORMAT_2 / name.replace("run", "run/index.h5"), locking=False) as file:
        np.testing.assert_array_equal(file["sites/blocks.0.attn.hook_z"][:], heads)


def test_one_row_of_a_wide_run_costs_less_than_64_kib_of_reading(tmp_path):
    synthetic.store(tmp_path, range(3), tokens=500, width=768)
    run, process = lt.load(tmp_path), psutil.Process()
    if not hasattr(process, "io_counters"):
        pytest.skip("this system does not count a process's reads")
    expected = lt.load(tmp_path).states(0)[[777]]
    before = process.io_counters().read_chars
    assert torch.equal(run.states(0, [777]), expected)
    assert 3072 < process.io_counters().read_chars - before <= 65536
