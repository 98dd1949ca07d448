"""What probes do past their caps, and the tables beside `compute`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import lenstap as lt
from lenstap.probes.significance import separation_with_interval
from tests.probes import oracles
from tests.probes.streams import STATES, fed, stream


def test_sampled_words_have_their_exact_values_and_the_seed_chooses_them():
    data, chosen = stream(), []
    baseline = fed(lt.Moments(), data).baseline()
    wanted = oracles.context_by_token(data).set_index(["state", "token_id"])
    for seed in range(3):
        table = fed(lt.Context(baseline=baseline, max_words=5, seed=seed), data).by_token()
        table = table.set_index(["state", "token_id"])[list(wanted)]
        assert len(table) == 5 * len(STATES)
        pd.testing.assert_frame_equal(table, wanted.loc[table.index], atol=1e-6)
        chosen.append(frozenset(table.index))
    assert len(set(chosen)) == 3


def test_the_summary_follows_each_words_trajectory():
    data = stream()
    summary = fed(lt.Context(baseline=fed(lt.Moments(), data).baseline()), data).summary(
        threshold=0.3
    )
    summary = summary.set_index("token_id").astype(float)
    assert summary.context_dominance_adjusted.notna().any()
    for word, rows in oracles.context_by_token(data).groupby("token_id"):
        wanted = {
            "half_life": rows.state[rows.identity < 0.3].min(),
            "lowest_state": rows.state[rows.context.idxmin()],
            "lowest": rows.context.min(),
            "recovery": rows.context.iloc[-1] - rows.context.min(),
        }
        for form in ("", "_adjusted", "_z_scored"):
            below = rows[f"context{form}"] < rows.identity
            wanted[f"context_dominance{form}"] = rows.state[below].min()
        assert summary.loc[word].to_dict() == pytest.approx(wanted, nan_ok=True)


def test_the_baseline_of_explainable_variance_is_that_of_random_tokens():
    data, rng = stream(), np.random.default_rng(0)
    table = fed(lt.ExplainableVariance(max_occurrences=5), data).compute().iloc[-1]
    draws = (rng.choice(data.hidden[-1], 5, replace=False) for _ in range(500))
    baseline = np.mean([oracles.first_share(draw) for draw in draws])
    assert table.explainable_variance - table.minus_baseline == pytest.approx(baseline, abs=0.04)


def test_streamed_samples_are_fair_and_say_that_they_are_samples():
    data = stream()
    truth = oracles.gap(data.hidden[-1].astype(float), data.tokens.sense, "euclidean")[2]
    tables = [
        fed(lt.Separation(by="sense", exact_size=12, seed=s), data).compute() for s in range(30)
    ]
    rows = pd.concat(tables).query("state == 3 and metric == 'euclidean'")
    assert not rows.exact.any()
    assert abs(rows.separation.mean() - truth) < 3 * rows.separation.sem()
    assert 0.6 < rows.standard_error.mean() / rows.separation.std() < 1.6


def test_a_streamed_interval_equals_the_one_shot_one():
    data = stream()
    ours = fed(lt.Separation(by="sense"), data).with_interval()
    wanted = separation_with_interval(torch.tensor(data.hidden), data.tokens.sense)
    columns = ["state", "separation", "low", "high", "exact"]
    pd.testing.assert_frame_equal(ours[columns], wanted[columns])


def test_token_ids_past_the_cap_are_pooled():
    data = stream()
    counts = fed(lt.HalfLife(by="token_id", max_vocabulary=4), data).compute().groupby("token_id").n
    pooled = data.tokens.token_id.where(data.tokens.token_id < 4, -1)
    assert counts.sum().to_dict() == pooled.value_counts().to_dict()


def test_zero_vectors_have_no_direction_and_are_left_out_of_cosines():
    data = stream()
    zero = (data.tokens.index % 9 == 4) & (data.tokens.position > 0)
    table = fed(
        lt.Anisotropy(), replace(data, hidden=data.hidden * ~zero.to_numpy()[:, None])
    ).compute()
    np.testing.assert_allclose(table.anisotropy, oracles.anisotropy(data.subset(~zero)).anisotropy)
