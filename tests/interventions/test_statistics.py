import numpy as np
import pytest
import torch
from scipy import stats
from transformer_lens.utilities.statistics import sign_flip_permutation_pvalue

from lenstap.core.statistics import ratio_interval, sign_flip_p
from lenstap.interventions.causal.design import shuffled_labels


def test_the_interval_is_scipys_paired_bootstrap():
    top, bottom = np.random.default_rng(1).normal([[1], [3]], 1, (2, 40))
    expected = stats.bootstrap(
        (top, bottom),
        lambda a, b: a.sum() / b.sum(),
        paired=True,
        method="percentile",
        random_state=0,
    ).confidence_interval
    np.testing.assert_allclose(ratio_interval(top, bottom, 0), expected, atol=0.01)


def test_one_test_is_transformer_lens_sign_flip():
    values = np.random.default_rng(2).normal(0.4, 1, 12)
    expected = float(sign_flip_permutation_pvalue(torch.tensor(values)))
    assert sign_flip_p(values[None], 0)[0] == pytest.approx(expected, abs=0.03)


def test_the_correction_holds_the_error_over_all_states():
    rng, runs = np.random.default_rng(3), 400
    scales = np.logspace(-3, 3, 14)[:, None]
    false = sum(
        sign_flip_p(rng.normal(size=(14, 15)) * scales, s).min() < 0.05 for s in range(runs)
    )
    fewest, most = stats.binom.interval(0.99, runs, 0.05)
    assert fewest <= false <= most


def test_shuffled_labels_are_a_permutation_that_says_nothing_of_the_sense():
    sense = torch.tensor([0] * 16 + [1] * 8 + [2] * 8)
    shuffled = shuffled_labels(sense, torch.Generator().manual_seed(0))
    joint = (sense * 3 + shuffled).bincount().view(3, 3)
    assert joint.tolist() == [[8, 4, 4], [4, 2, 2], [4, 2, 2]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_has_no_p_and_changes_no_other(bad):
    values = np.random.default_rng(0).normal(size=(4, 12))
    values[0, 0] = bad
    np.testing.assert_allclose(sign_flip_p(values, 0), [np.nan, *sign_flip_p(values[1:], 0)])
    assert np.isnan(ratio_interval(values, np.ones(12), 0)[0]).tolist() == [True] + [False] * 3
