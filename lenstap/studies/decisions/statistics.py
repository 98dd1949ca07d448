"""Intervals, the paired test and calibration, for answers that are right or wrong."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import binomtest, norm

_BINS = 10


def wilson_interval(right: int, n: int) -> tuple[float, float]:
    low, high = binomtest(right, n).proportion_ci(method="wilson")
    return float(low), float(high)


def mcnemar_p(only_a: int, only_b: int) -> float:
    """Exact and two-sided, from the messages that just one of two systems got right."""
    return float(binomtest(int(only_a), int(only_a + only_b)).pvalue) if only_a + only_b else 1.0


def difference_interval(only_a: int, only_b: int, n: int) -> tuple[float, float]:
    """95%, for a difference of paired accuracies: Wald's, after adding one to each count."""
    a, b = (only_a + 1) / (n + 2), (only_b + 1) / (n + 2)
    margin = float(norm.ppf(0.975)) * math.sqrt((a + b - (a - b) ** 2) / (n + 2))
    return max(-1.0, a - b - margin), min(1.0, a - b + margin)


def holm(p: Sequence[float]) -> list[float]:
    """Corrected for making all of these tests."""
    order = np.argsort(p)
    rising = np.maximum.accumulate(np.asarray(p)[order] * np.arange(len(p), 0, -1))
    return [min(1.0, float(value)) for value in rising[np.argsort(order)]]


def calibration_bins(confidence: pd.Series, correct: pd.Series) -> pd.DataFrame:
    """Mean confidence and accuracy in each tenth of the range that holds an answer."""
    answers = pd.DataFrame({"confidence": confidence, "correct": correct})
    bins = answers.groupby((confidence * _BINS).astype(int).clip(upper=_BINS - 1).to_numpy())
    columns = {"confidence": bins["confidence"].mean(), "accuracy": bins["correct"].mean()}
    return pd.DataFrame({"n": bins.size(), **columns}).reset_index(drop=True)


def expected_calibration_error(bins: pd.DataFrame) -> float:
    return float(np.average((bins["confidence"] - bins["accuracy"]).abs(), weights=bins["n"]))
