"""A study gives what the user's own `model(**inputs)` gives, or refuses and names the cause.

Every pair of an entry point, a kind of input and a kind of model meets in some cell. With
LENSTAP_MATRIX=all in the environment, every triple does.
"""

import inspect
import os
from contextlib import nullcontext
from functools import cache
from itertools import combinations, product
from pathlib import Path

import pytest

import lenstap as lt
from tests.matrix.entry_points import ENTRY_POINTS, WITHOUT_A_FORWARD
from tests.matrix.inputs import INPUTS
from tests.matrix.models import MODELS
from tests.matrix.oracle import Cell
from tests.matrix.refusals import REFUSALS, as_table
from tests.sharding import SHARDINGS


def refusals_of(entry_point, *kinds):
    return [r for r in REFUSALS if entry_point in r.entry_points and set(kinds) & set(r.kinds)]


def is_possible(entry_point, model, input_):
    takes, kind = ENTRY_POINTS[entry_point].takes, INPUTS[input_]
    if takes == "nothing":
        return input_ == "text"
    return kind.suits(MODELS[model]) and (takes == "calls" or not kind.is_call)


def pairs_shown_by(cell):
    """A refusal shows nothing about the factors that are not its cause."""
    entry_point, *kinds = cell
    refused = [kind for kind in kinds if refusals_of(entry_point, kind)]
    if refused:
        return {(entry_point, *refused)} if len(refused) == 1 else set()
    return set(combinations(cell, 2))


def choose_cells():
    possible = [cell for cell in product(ENTRY_POINTS, MODELS, INPUTS) if is_possible(*cell)]
    if os.environ.get("LENSTAP_MATRIX") == "all":
        return possible
    shown = {cell: pairs_shown_by(cell) for cell in possible}
    missing, chosen = set().union(*shown.values()), set()
    for least in (3, 2, 1):
        for cell, pairs in shown.items():
            if len(pairs & missing) >= least:
                chosen.add(cell)
                missing -= pairs
    return [cell for cell in possible if cell in chosen]


@cache
def built_once(kind):
    return kind.build()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("entry_point", "model", "input_"), choose_cells())
def test_a_cell_is_equal_or_refused(entry_point, model, input_, tmp_path):
    kind, causes = MODELS[model], [r.says for r in refusals_of(entry_point, model, input_)]
    with kind.needs():
        built = built_once(kind) if kind.needs is nullcontext else kind.build()
        with pytest.raises(lt.InputError, match="|".join(causes)) if causes else nullcontext():
            ENTRY_POINTS[entry_point].check(Cell(kind, built, INPUTS[input_], tmp_path / "run"))


def test_every_public_function_has_a_row():
    functions = {name for name in lt.__all__ if not inspect.isclass(getattr(lt, name))}
    assert functions - set(ENTRY_POINTS) == WITHOUT_A_FORWARD


def test_the_manual_lists_the_refused_cells():
    for refusal in REFUSALS:
        assert set(refusal.entry_points) <= set(ENTRY_POINTS)
        assert set(refusal.kinds) <= {*MODELS, *INPUTS, *SHARDINGS}
    manual = Path(__file__).parents[2] / "docs" / "models.md"
    assert f"\n\n{as_table()}\n\n" in manual.read_text(), "run python -m tests.matrix.refusals"
