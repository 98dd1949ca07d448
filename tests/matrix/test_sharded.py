"""Every entry point on a tiny Llama that two gloo ranks share, in each way that it can be."""

from contextlib import nullcontext
from functools import cache, partial
from itertools import product

import pytest
import torch.distributed as dist

import lenstap as lt
from tests.matrix.entry_points import ENTRY_POINTS
from tests.matrix.inputs import INPUTS
from tests.matrix.models import Model
from tests.matrix.oracle import Cell
from tests.matrix.refusals import REFUSALS
from tests.sharding import SHARDINGS, launch, llama

CELLS = list(product(SHARDINGS, ENTRY_POINTS))
LLAMA = Model(llama)


@cache
def sharded(how):
    return SHARDINGS[how](llama())


def check(how, entry_point, folder):
    causes = [r.says for r in REFUSALS if entry_point in r.entry_points and how in r.kinds]
    replicas = 1 if how == "tensor parallelism" else 2
    if entry_point == "watch" and replicas > 1:
        folder /= str(dist.get_rank())  # Each rank stores its own batch.
    cell = Cell(LLAMA, sharded(how), INPUTS["text"], folder, replicas)
    with pytest.raises(lt.InputError, match="|".join(causes)) if causes else nullcontext():
        ENTRY_POINTS[entry_point].check(cell)


@pytest.fixture(scope="module")
def judge(request, tmp_path_factory):
    for name in lt.__all__:  # Imported once, and not on each rank.
        getattr(lt, name)
    chosen = (item for item in request.session.items if item.module is request.module)
    cells = [tuple(item.callspec.params.values()) for item in chosen]
    checks = {cell: partial(check, *cell) for cell in cells}
    return launch(checks, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("how", "entry_point"), CELLS)
def test_a_sharded_cell_is_equal_or_refused(judge, how, entry_point):
    judge((how, entry_point))
