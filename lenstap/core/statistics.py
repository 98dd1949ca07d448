"""Every interval and test. Independent units lie along an array's last axis."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit
from scipy.stats import binomtest

Array = NDArray[np.float64]

ALPHA = 0.05
_RESAMPLES = 2000
# Resampled values held at a time.
_BLOCK = 2**21
# A gap this small beside the metric itself is rounding.
_NO_GAP = 1e-6
# Permuted values that spread less than this differ by rounding, as do scores within _TIE.
_NO_SPREAD, _TIE = 1e-14, 1e-4


def recovery(patched: Array, clean: Array, corrupt: Array) -> Array:
    """(patched − corrupt) / (clean − corrupt), or NaN where there is no gap to recover."""
    gap = clean - corrupt
    usable = np.abs(gap) > _NO_GAP * np.maximum(1, np.abs(clean))
    return (patched - corrupt) / np.where(usable, gap, np.nan)


def ratio_interval(top: Array, bottom: Array, seed: int) -> tuple[Array, Array]:
    """The 95% bootstrap interval of sum(top) / sum(bottom). NaN from fewer than two units."""
    top, bottom = np.broadcast_arrays(top, bottom)
    shape, n = top.shape[:-1], top.shape[-1]
    top, bottom = top.reshape(-1, n), bottom.reshape(-1, n)
    rng, step = np.random.default_rng(seed), max(1, _BLOCK // n)
    # How often each resample draws each unit: a byte each, since there may be thousands.
    counts = [
        rng.multinomial(n, np.full(n, 1 / n), min(step, _RESAMPLES - at)).astype(np.uint8).T
        for at in range(0, _RESAMPLES, step)
    ]
    bounds = np.full((2, len(top)), np.nan)
    known = np.isfinite(top).all(1) & np.isfinite(bottom).all(1)
    usable = np.flatnonzero(known & (np.count_nonzero(bottom, axis=1) > 1))
    for at in range(0, len(usable), _BLOCK // _RESAMPLES):
        rows = usable[at : at + _BLOCK // _RESAMPLES]
        with np.errstate(divide="ignore", invalid="ignore"):
            weights = (part * 1.0 for part in counts)
            draws = np.hstack([(top[rows] @ w) / (bottom[rows] @ w) for w in weights])
        finite = np.isfinite(draws)
        quantile = np.quantile if finite.all() else np.nanquantile
        bounds[:, rows] = quantile(np.where(finite, draws, np.nan), [ALPHA / 2, 1 - ALPHA / 2], 1)
    return bounds[0].reshape(shape), bounds[1].reshape(shape)


def student_margin(squares: Array, n: int) -> Array:
    """Half of the 95% t interval of a mean of n units, from their summed squared deviations."""
    if n < 2:
        return np.full_like(squares, np.nan)
    margin: Array = stdtrit(n - 1, 1 - ALPHA / 2) * np.sqrt(squares.clip(0) / (n * (n - 1)))
    return margin


def jackknife_error(replicates: Array) -> Array:
    """The standard error, from estimates [..., parts] that each leave out one part of the data."""
    with np.errstate(invalid="ignore"):
        error: Array = np.sqrt(replicates.var(-1) * (replicates.shape[-1] - 1))
    return error


def jackknife_interval(
    estimate: Array, replicates: Array, level: float = 1 - ALPHA
) -> tuple[Array, Array]:
    """The t interval around `estimate`, with the jackknife's standard error."""
    margin = jackknife_error(replicates) * stdtrit(replicates.shape[-1] - 1, (1 + level) / 2)
    return estimate - margin, estimate + margin


def max_statistic_p(observed: Array, null: Array) -> Array:
    """The p of each test, corrected across tests (Westfall and Young's max-T).

    Each of `observed` [tests] is compared with the largest of each draw in `null` [tests, draws].
    """
    p: Array = (1 + (null.max(0) >= observed[:, None]).sum(1)) / (1 + null.shape[1])
    return p


def permutation_p(values: Array) -> Array:
    """One-sided p for each row of [tests, 1 + permutations], whose first value is the observed.

    Rows are standardised, so that a noisy one does not drown the others, and p is corrected across
    them. A row that never varies gets 1, and one whose observed value is not finite gets NaN.
    """
    known = np.isfinite(values)
    count = known.sum(1, keepdims=True).clip(min=1)
    values = np.where(known, values, 0)
    centred = known * (values - values.sum(1, keepdims=True) / count)
    spread = np.sqrt((centred**2).sum(1, keepdims=True) / count)
    scores = np.where(known & (spread > _NO_SPREAD), centred / spread.clip(_NO_SPREAD), -np.inf)
    return np.where(known[:, 0], max_statistic_p(scores[:, 0] - _TIE, scores[:, 1:]), np.nan)


def sign_flip_p(values: Array, seed: int, *, variance_factor: float = 1.0) -> Array:
    """Two-sided p that each row of [tests, units] has mean zero, corrected across the rows.

    The null flips the units' signs at random. `variance_factor` allows for dependence between
    units. A row that is not finite gets NaN, and has no say in the others' p.
    """
    n, known = values.shape[-1], np.asarray(np.isfinite(values).all(-1))
    values = np.where(known[:, None], values, 0)
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (n, _RESAMPLES))
    squares = (values**2).sum(-1, keepdims=True)

    def t(totals: Array) -> Array:
        spread = np.maximum(squares - totals**2 / n, 1e-12 * squares + 1e-300)
        statistic: Array = np.abs(totals) / np.sqrt(spread)
        return statistic

    observed = t(values.sum(-1, keepdims=True))[:, 0] / np.sqrt(variance_factor)
    return np.where(known, max_statistic_p(observed * (1 - 1e-9), t(values @ signs)), np.nan)


def wilson_interval(right: int, n: int) -> tuple[float, float]:
    low, high = binomtest(right, n).proportion_ci(method="wilson")
    return float(low), float(high)


def mcnemar_p(only_a: int, only_b: int) -> float:
    """Exact and two-sided, from the messages that just one of two systems got right."""
    return float(binomtest(int(only_a), int(only_a + only_b)).pvalue) if only_a + only_b else 1.0


def difference_interval(only_a: int, only_b: int, n: int) -> tuple[float, float]:
    """95%, for a difference of paired accuracies: Wald's, after adding one to each count."""
    a, b = (only_a + 1) / (n + 2), (only_b + 1) / (n + 2)
    margin = float(ndtri(1 - ALPHA / 2)) * math.sqrt((a + b - (a - b) ** 2) / (n + 2))
    return max(-1.0, a - b - margin), min(1.0, a - b + margin)


def holm(p: Sequence[float]) -> list[float]:
    """Corrected for making all of these tests."""
    order = np.argsort(p)
    rising = np.maximum.accumulate(np.asarray(p)[order] * np.arange(len(p), 0, -1))
    return [min(1.0, float(value)) for value in rising[np.argsort(order)]]
