"""Effects, intervals and p from the measurements of each pair."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lenstap.core.statistics import ALPHA, Array, jackknife_interval, permutation_p, sign_flip_p
from lenstap.interventions.causal.design import Design
from lenstap.interventions.causal.nudges import SENSE
from lenstap.interventions.causal.patcher import PairEffects

# Each fold is both fitted on the others and part of their fits. Where labels mean nothing, every
# pair of folds so enters the total twice, which at most doubles its variance.
_CROSS_FITTING_VARIANCE = 2.0
#: Fewer independent sets than this cannot reach significance across states.
FEWEST_UNITS = 8
# Float32 leaves this much in a readout, in logits or nats, and as a share of a larger effect.
ROUNDING, _ROUNDING_SHARE = 1e-5, 1e-4


@dataclass(frozen=True, eq=False)
class Estimates:
    #: One row for each state, variant and readout.
    effects: pd.DataFrame
    #: One row for each readout.
    gaps: pd.DataFrame
    #: One row for each state and each part that the jackknife leaves out, for the `sense` patch.
    replicates: pd.DataFrame
    #: [states]. NaN where there is nothing to permute.
    specificity_p: Array


def estimate(design: Design, measured: PairEffects, seed: int) -> Estimates:
    corrected_p = partial(_corrected_p, design=design, seed=seed)
    counts = design.kept[:, design.recipient].sum(1)
    effect, gap = (measured.effect_totals / counts).numpy(), (measured.gap_totals / counts).numpy()
    gap_p = np.array([corrected_p(values[None])[0] for values in measured.gaps.T])
    # With too few sets no p can be small, so the most that can be asked is that they all agree.
    by_unit = _by_unit(measured.gaps.T, design)
    agree = (by_unit > 0).all(1) | (by_unit < 0).all(1)
    clear = agree if design.n_units < FEWEST_UNITS else gap_p < ALPHA
    # Under a gap of the wrong sign, an effect of the wrong sign would pass for a recovery.
    with np.errstate(divide="ignore", invalid="ignore"):
        recovery = effect / np.where((clear & (gap[:, 0] > 0))[:, None], gap, np.nan)

    by_test = measured.effects.permute(1, 3, 0, 2)
    p = np.array([[corrected_p(states) for states in variant] for variant in by_test])
    columns = {"effect": effect[..., 0], "recovery": recovery[..., 0]}
    columns["low"], columns["high"] = _interval(effect)
    columns["p"] = p.transpose(2, 0, 1)
    columns["recovery_low"], columns["recovery_high"] = _interval(recovery)
    names = [
        (s, *v, r) for s in measured.states for v in measured.variants for r in measured.readouts
    ]
    effects = pd.DataFrame(names, columns=["state", "intervention", "strength", "readout"])

    low, high = _interval(gap)
    gaps = {"readout": measured.readouts, "gap": gap[:, 0], "low": low, "high": high, "p": gap_p}
    sense, n_parts = measured.variants.index(SENSE), len(counts) - 1
    replicates = {
        "state": np.repeat(measured.states, n_parts),
        "left_out": np.tile(np.arange(n_parts), len(effect)),
        "effect": effect[:, sense, 0, 1:].ravel(),
        "gap": np.tile(gap[0, 1:], len(effect)),
        "recovery": recovery[:, sense, 0, 1:].ravel(),
    }
    return Estimates(
        effects.assign(**{name: values.ravel() for name, values in columns.items()}),
        pd.DataFrame(gaps | {"clear": clear}),
        pd.DataFrame(replicates),
        _specificity_p(measured.effect_totals[:, sense, 0, 0], measured.permuted),
    )


def pair_means(values: Tensor, design: Design, seed: int) -> pd.DataFrame:
    """Means of [tests, pairs], with p corrected across the tests. The intervals refit nothing."""
    kept = design.kept[:, design.recipient].double()
    means = (values @ kept.T / kept.sum(1)).numpy()
    low, high = _interval(means)
    p = _corrected_p(values, design, seed)
    return pd.DataFrame({"effect": means[:, 0], "low": low, "high": high, "p": p})


def _corrected_p(values: Tensor, design: Design, seed: int) -> Array:
    """From [tests, pairs]. Whole independent sets are flipped.

    A test that moves no pair by more than rounding has no effect. A t knows no scale, so that
    noise would otherwise decide its p, and enter the correction of the others'.
    """
    largest = values.abs().amax(-1, keepdim=True)
    floor = max(ROUNDING, _ROUNDING_SHARE * float(largest.nan_to_num(0, 0).max()))
    values = values.masked_fill(largest < floor, 0)
    return sign_flip_p(_by_unit(values, design), seed, variance_factor=_CROSS_FITTING_VARIANCE)


def _interval(values: Array) -> tuple[Array, Array]:
    return jackknife_interval(values[..., 0], values[..., 1:])


def _by_unit(values: Tensor, design: Design) -> Array:
    """Sums the last axis, of pairs, within each independent set."""
    totals = values.new_zeros(*values.shape[:-1], design.n_units)
    return totals.index_add_(-1, design.unit[design.recipient], values).numpy()


def _specificity_p(observed: Tensor, permuted: Tensor | None) -> Array:
    """One-sided, and corrected across states by the largest studentised value."""
    if permuted is None:
        return np.full(len(observed), np.nan)
    return np.nan_to_num(permutation_p(torch.cat([observed[:, None], permuted], 1).numpy()), nan=1)
