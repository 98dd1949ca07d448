"""Rounding differs from device to device, so it must not decide a result."""

from types import SimpleNamespace

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from lenstap.interventions.causal.estimates import pair_means
from lenstap.interventions.causal.subspaces import probe_subspaces
from lenstap.interventions.engine.metrics import Divergence


def test_a_small_divergence_keeps_its_digits():
    torch.manual_seed(0)
    reference = 3 * torch.randn(8, 5000)
    logits = reference + 0.01 * torch.randn(8, 5000)
    log_p, log_q = (each.double().log_softmax(-1) for each in (reference, logits))
    expected = (log_p.exp() * (log_p - log_q)).sum(-1)
    found = Divergence(reference)(logits, torch.arange(8))
    np.testing.assert_allclose(found, expected, rtol=0, atol=5e-8)


def test_an_effect_of_rounding_is_not_significant_and_moves_no_other_p():
    torch.manual_seed(0)
    pairs = torch.arange(20)
    kept = torch.arange(-1, 5)[:, None] != pairs % 5
    design = SimpleNamespace(kept=kept, recipient=pairs, unit=pairs, n_units=20)
    real, rounding = 0.6 + torch.randn(20).double(), 1e-7 * torch.rand(20).double()
    alone = pair_means(real[None], design, 0).p[0]
    assert pair_means(torch.stack([real, rounding]), design, 0).p.tolist() == [alone, 1]
    assert pair_means(rounding[None], design, 0).p[0] == 1
    assert pair_means(1e4 * rounding[None], design, 0).p[0] < 0.01


def test_a_probe_is_fitted_to_the_end_so_that_no_early_stop_decides_it():
    torch.manual_seed(0)
    states, labels = torch.randn(12, 768).double(), torch.arange(12) % 2
    scaled = (states - states.mean(0)) / states.var(0, correction=0).mean().sqrt()
    best = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(scaled, labels).coef_[0]
    found = probe_subspaces(states, labels[None], 2)[0, 0].double().numpy()
    np.testing.assert_allclose(found * (found @ best), best, rtol=0, atol=1e-5 * abs(best).max())
