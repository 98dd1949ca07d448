"""A metric function that has no gradient, wherever one is needed."""

from functools import partial

import pytest
import torch

import lenstap as lt
from tests.interventions.test_sweep import CLEAN, CORRUPT
from tests.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")

STUDIES = {
    "attribution": partial(lt.sweep, method="attribution"),
    "edges": partial(lt.edges, method="eap-ig", steps=1),
    "circuit": partial(lt.circuit, sizes=[5], method="exact"),
}
WEIGHT = torch.ones((), requires_grad=True)
METRICS = {
    "comparison": lambda logits, _: (logits[:, 1] > logits[:, 2]).float(),
    "numpy": lambda logits, _: torch.from_numpy(logits.numpy()[:, 1]),
    "only its own weights": lambda logits, _: logits.detach()[:, 1] * WEIGHT,
}


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_hidden_layers=1)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("study", STUDIES)
def test_it_is_refused_by_name(model, study, metric):
    with pytest.raises(lt.InputError, match="needs the metric's gradient"):
        STUDIES[study](model, CLEAN, CORRUPT, metric=METRICS[metric])


@pytest.mark.parametrize("metric", METRICS)
def test_exact_patches_take_it(model, metric):
    assert lt.sweep(model, CLEAN, CORRUPT, metric=METRICS[metric]).effect.notna().all()


def test_a_flat_metric_is_warned_of(model):
    with pytest.warns(lt.LenstapWarning, match="gradient is zero"):
        STUDIES["attribution"](model, CLEAN, CORRUPT, metric=lambda x, _: x[:, 1].sign())
