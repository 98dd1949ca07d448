"""Intervals and tests over independent units, which lie along the last axis."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

ALPHA = 0.05
_RESAMPLES = 2000
# Resampled values held at a time.
_BLOCK = 2**21
# A gap this small beside the metric itself is rounding.
_NO_GAP = 1e-6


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
    weights = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), _RESAMPLES).T * 1.0
    bounds = np.full((2, len(top)), np.nan)
    known = np.isfinite(top).all(1) & np.isfinite(bottom).all(1)
    usable = np.flatnonzero(known & (np.count_nonzero(bottom, axis=1) > 1))
    for at in range(0, len(usable), _BLOCK // _RESAMPLES):
        rows = usable[at : at + _BLOCK // _RESAMPLES]
        with np.errstate(divide="ignore", invalid="ignore"):
            draws = (top[rows] @ weights) / (bottom[rows] @ weights)
        finite = np.isfinite(draws)
        quantile = np.quantile if finite.all() else np.nanquantile
        bounds[:, rows] = quantile(np.where(finite, draws, np.nan), [ALPHA / 2, 1 - ALPHA / 2], 1)
    return bounds[0].reshape(shape), bounds[1].reshape(shape)


def sign_flip_p(values: Array, seed: int, *, variance_factor: float = 1.0) -> Array:
    """Two-sided p that each row of [tests, units] has mean zero, corrected across the rows.

    Each row's t is compared with the largest t of any row when the units' signs are flipped at
    random (Westfall and Young's max-T). `variance_factor` allows for dependence between units.
    A row that is not finite gets NaN, and has no say in the others' p.
    """
    n, known = values.shape[-1], np.asarray(np.isfinite(values).all(-1))
    values = np.where(known[:, None], values, 0)
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (n, _RESAMPLES))
    squares = (values**2).sum(-1, keepdims=True)

    def t(totals: Array) -> Array:
        spread = np.maximum(squares - totals**2 / n, 1e-12 * squares + 1e-300)
        statistic: Array = np.abs(totals) / np.sqrt(spread)
        return statistic

    observed = t(values.sum(-1, keepdims=True)) / np.sqrt(variance_factor)
    as_large = (t(values @ signs).max(0) >= observed * (1 - 1e-9)).sum(-1)
    p: Array = np.where(known, (1 + as_large) / (1 + _RESAMPLES), np.nan)
    return p
