"""The main job gives the CPU's tables on a device, whatever the user has set there."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.main_job import TOLERANCE, difference, differences, random_pythia


@pytest.mark.cuda
def test_the_main_job_gives_the_cpus_tables(tmp_path):
    gaps = differences(*random_pythia(1, 32, 512), tmp_path, per_sense=8)
    assert {"Identity", "Memory", "states", "sweep", "drift.summary", "causal.effects"} < set(gaps)
    assert not {table: gap for table, gap in gaps.items() if gap > TOLERANCE}


def test_any_difference_between_tables_is_found():
    table = pd.DataFrame({"word": ["a", "b"], "value": [3.0, np.nan]})
    assert difference(table, table) == 0
    assert difference(table.assign(value=[3.4, np.nan]), table) == pytest.approx(0.1)
    assert difference(table.assign(p=0.99), table.assign(p=1.0)) > TOLERANCE
    for other in (
        table.assign(value=[3.0, 0.0]),
        table.assign(value=np.nan),
        table.assign(word="a"),
        table[:1],
    ):
        assert difference(other, table) == np.inf
