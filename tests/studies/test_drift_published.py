"""Real models against the figures that others obtained."""

import numpy as np
import pandas as pd
import pytest

import lenstap as lt
from benchmarks.encoders import BERT, distance_errors
from tests.models import shared_data

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_token_identity_drift_is_reproduced(name):
    folder = shared_data("token-identity-drift")
    published = folder / name.partition("/")[2]
    result = lt.drift(lt.load_model(name), folder / "experiments.yaml", detail=0)
    # The paper has no state L: its last layer is our L + 1.
    kept = f"state != {result.manifest['n_layers']}"
    for label, rows in result.identity.query(kept).groupby("id"):
        expected = pd.read_csv(published / f"{label}.csv")["identity_similarity"]
        np.testing.assert_allclose(rows["identity"], expected, atol=1e-5, rtol=0)
    for word in ("lead", "bank"):
        expected = pd.read_csv(published / f"{word}_context.csv")["context_similarity"]
        rows = result.context.query(f"{kept} and word == '{word}'")
        np.testing.assert_allclose(rows["context"], expected, atol=1e-5, rtol=0)
    expected = pd.read_csv(published / "summary.csv")
    assert list(result.summary["id"]) == list(expected["label"])
    assert list(result.summary["half_life"]) == list(expected["half_life_layer"])
    assert result.summary["context_dominance"].isna().all()


@pytest.mark.parametrize(
    ("name", "separations", "culprit"),
    [
        ("EleutherAI/pythia-160m", [0.0140, 0.0015, 0.0015, 0.0014, 0.0007], "block"),
        ("openai-community/gpt2", [0.0220, 0.0139, 0.0139, 0.0016, 0.0015], "gain"),
    ],
)
def test_the_last_step_of_light(name, separations, culprit):
    steps = lt.drift(lt.load_model(name), "builtin:light", detail=0).last_step
    np.testing.assert_allclose(steps["separation"], separations, atol=1e-4)
    assert list(steps.query("culprit")["step"]) == [culprit]


def test_berts_distances_on_raw_c(tmp_path):
    """Of the first two words. `python -m benchmarks.encoders` takes them all."""
    rows = pd.read_csv(shared_data("raw-c") / "raw-c.csv")
    rows[:12].to_csv(tmp_path / "raw-c.csv", index=False)
    published = shared_data("raw-c-by-layer") / "bert-base-uncased.csv"
    errors = distance_errors(lt.load_model(BERT), tmp_path / "raw-c.csv", published)[0]
    assert len(errors) == 12 * 13 and errors.max() < 1e-4
