"""Probes and a corpus study on two ranks, which are forked."""

import multiprocessing
import pickle
import tracemalloc
from datetime import timedelta
from functools import partial

import pandas as pd
import pytest
import torch.distributed as dist

import lenstap as lt
from lenstap.core import ranks
from lenstap.studies.corpus import tally
from tests.models import tiny_model, tiny_tokenizer
from tests.probes.streams import fed, stream

TEXTS = [f"the light {'of the bank ' * (n % 4)}day {n}" for n in range(40)]


def make_probe():
    return lt.Windowed(lt.Context(max_words=4000), steps=2)


def study(model, **options):
    options |= {"tokenizer": tiny_tokenizer(), "batch_tokens": 24, "rotation": True}
    return lt.corpus(model, TEXTS, **options)


def in_another_group(collective, *arguments):
    assert arguments[-1] not in (None, dist.group.WORLD)
    return collective(*arguments)


def on_rank(rank, folder):
    dist.init_process_group(
        "gloo", f"file://{folder}/group", timedelta(seconds=120), world_size=2, rank=rank
    )
    # As if the user's group were NCCL's: whatever goes through it fails.
    dist.get_backend = lambda: "nccl"
    for name in ("all_gather_object", "broadcast_object_list"):
        setattr(dist, name, partial(in_another_group, getattr(dist, name)))

    data, ranks._BYTES_AT_ONCE = stream(), 2**20
    own = fed(make_probe(), data.subset(data.tokens.step % 2 == rank))
    before = own.compute()
    tracemalloc.start()  # It sees the pickles and the arrays that carry totals, but no tensor.
    whole = own.merged_across_ranks()
    in_transit = tracemalloc.get_traced_memory()[1] / own.n_bytes
    tracemalloc.stop()
    pd.testing.assert_frame_equal(own.compute(), before)

    tally.SAVE_EVERY, tally._UNITS_BETWEEN_MEETINGS = 0, 4
    model, calls = tiny_model(num_hidden_layers=1), []
    model.transformer.register_forward_hook(lambda *_: calls.append(1))
    tables = study(model, split_ranks=True, checkpoint=folder / "work").tables
    found = whole.compute(), in_transit, tables, len(calls)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))
    dist.destroy_process_group()


def test_two_ranks_share_the_work_and_give_the_tables_of_one(tmp_path):
    model, calls = tiny_model(num_hidden_layers=1), []
    model.transformer.register_forward_hook(lambda *_: calls.append(1))
    wanted, n_calls = study(model).tables, len(calls)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=on_rank, args=(rank, tmp_path)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]

    for rank in range(2):
        merged, in_transit, tables, own = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        pd.testing.assert_frame_equal(merged, fed(make_probe(), stream()).compute())
        assert in_transit < 0.5
        assert own == pytest.approx(n_calls / 2, abs=2)  # Half a batch in each of four passes.
        for name, table in wanted.items():
            pd.testing.assert_frame_equal(tables[name], table, obj=name)

    alone = study(model, checkpoint=tmp_path / "work")
    assert len(calls) == n_calls
    pd.testing.assert_frame_equal(alone.context, wanted["context"])
