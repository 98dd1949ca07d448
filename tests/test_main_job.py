"""The main job gives the CPU's tables on a device, and the comparison can fail."""

import copy

import numpy as np
import pandas as pd
import pytest

from benchmarks.main_job import TOLERANCE, MainJob, compare, random_model

TABLE = pd.DataFrame(
    {"verdict": ["a", "b"], "value": [3.0, np.nan], "small": [0.009, 0.0], "p": [0.04, 0.5]}
)


def gap(table, **options):
    return compare({"t": table}, {"t": TABLE}, **options).gap["t"]


@pytest.mark.cuda
@pytest.mark.parametrize("chats", [False, True])
def test_the_main_job_gives_the_cpus_tables(chats, tmp_path):
    model, tokenizer = random_model(chats, tiny=True)
    job = MainJob(tokenizer, chats, per_sense=8, n_states=1 if chats else None)
    found, expected = (job.run(copy.deepcopy(model).to(d), tmp_path / d) for d in ("cuda", "cpu"))
    assert {"Identity", "Memory", "states", "sweep", "drift.summary", "causal.effects"} < set(found)
    assert ("assistant\n" in tokenizer.decode(found["tokens"].token_id.tolist())) == chats
    assert not compare(found, expected).query(f"gap > {TOLERANCE}").to_dict("index")


def test_each_column_is_held_to_its_own_scale():
    assert gap(TABLE) == 0
    assert gap(TABLE.assign(value=[3.3, np.nan])) == pytest.approx(0.1, rel=1e-3)
    assert gap(TABLE.assign(small=[0.009, 0.0005])) == pytest.approx(0.05)
    for other in (
        TABLE.assign(value=[3.0, 0.0]),
        TABLE.assign(value=np.nan),
        TABLE.assign(verdict="a"),
        TABLE.assign(p=[0.04, np.nan]),
        TABLE.drop(columns="p"),
        TABLE[:1],
    ):
        assert gap(other) == np.inf
    assert compare({}, {"t": TABLE}).gap["t"] == np.inf


def test_a_p_value_that_moved_is_told_and_excuses_only_its_own_verdict():
    moved = TABLE.assign(p=[0.06, 0.55], verdict=["c", "b"])
    assert compare({"t": moved}, {"t": TABLE}).p_moved["t"] == pytest.approx(0.05)
    assert gap(moved) == 0 and gap(moved, exact=True) == np.inf
    assert gap(moved.assign(verdict="c")) == np.inf
    assert gap(moved.assign(value=[3.3, np.nan])) > TOLERANCE
