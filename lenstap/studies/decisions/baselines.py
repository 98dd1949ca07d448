"""What an accuracy is worth: beside a constant answer, and without the model's taste in labels."""

import math
from typing import Any

import numpy as np
import pandas as pd

from lenstap.core import statistics
from lenstap.studies.decisions.systems import CHOICE, CONSTANT, CORRECTED


def with_priors(label_scores: pd.DataFrame, *, per_token: bool) -> pd.DataFrame:
    """Adds `corrected`: each score less that label's mean over all messages.

    A model prefers some labels whatever it is asked. The mean measures that without a look at the
    reference labels, and takes the messages to be about evenly spread over them.
    """
    scores = label_scores["log_probability"] / (label_scores["n_tokens"] if per_token else 1)
    scores = scores.where(np.isfinite(scores))
    prior = scores.groupby(label_scores["label"]).transform("mean")
    return label_scores.assign(corrected=scores - prior)


def summary(predictions: pd.DataFrame, label_scores: pd.DataFrame | None = None) -> pd.DataFrame:
    """Each system's normalised accuracy, tested against always giving the commonest label."""
    answers = {
        str(system): rows.set_index("id")[["label", "normalised"]]
        for system, rows in predictions.groupby("system", sort=False)
    }
    if label_scores is not None and len(answers[CHOICE]) > 1:
        known = label_scores.dropna(subset="corrected")
        best = known.loc[known.groupby("id")["corrected"].idxmax()].set_index("id")["label"]
        answers[CORRECTED] = answers[CHOICE].assign(normalised=best)
    rows = [_row(system, own) | _against_constant(own) for system, own in answers.items()]
    for row, p in zip(rows, statistics.holm([row["p"] for row in rows]), strict=True):
        row["p"] = p
    most = max(answers.values(), key=len)
    rows.append(_row(CONSTANT, most.assign(normalised=most["label"].mode()[0])))
    table = pd.DataFrame(rows)
    if label_scores is not None:
        each = np.exp(label_scores["log_probability"]).groupby(label_scores["id"])
        on_labels = each.sum(min_count=1)  # Logits that are not finite give no probability, not 0.
        table["label_probability"] = np.where(table["system"] == CHOICE, on_labels.mean(), math.nan)
    return table


def _row(system: str, answers: pd.DataFrame) -> dict[str, Any]:
    n, right = len(answers), int((answers["normalised"] == answers["label"]).sum())
    low, high = statistics.wilson_interval(right, n)
    counts = answers["normalised"].value_counts()
    return {
        **{"system": system, "n": n, "accuracy": right / n, "low": low, "high": high},
        "commonest": counts.index[0] if len(counts) else "",
        "commonest_share": counts.iloc[0] / n if len(counts) else math.nan,
    }


def _against_constant(answers: pd.DataFrame) -> dict[str, Any]:
    """Test the answers against always giving the commonest label, or each label that ties."""
    right, counts = answers["normalised"] == answers["label"], answers["label"].value_counts()
    constants = (answers["label"] == label for label in counts.index[counts == counts.max()])
    tests = (statistics.mcnemar_p((right & ~c).sum(), (c & ~right).sum()) for c in constants)
    return {"over_constant": (right.sum() - counts.max()) / len(answers), "p": max(tests)}
