"""Scores for recorded predictions. Strict and normalised scores are never mixed."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from lenstap.core import statistics
from lenstap.core.errors import InputError
from lenstap.core.result import Result
from lenstap.instrument.model.provenance import make_manifest
from lenstap.readers.table import Columns
from lenstap.studies.decisions import baselines
from lenstap.studies.decisions.predictions import Prediction, read_predictions
from lenstap.studies.decisions.task import read_labels

_BINS = 10
NORMALISATION = "ignore case, and punctuation and spaces at either end"
# So many words are prose, even where they name no label.
_SENTENCE_WORDS = 4


def normalise(text: str) -> str:
    return _trimmed(text).casefold()


class Vocabulary:
    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = set(labels)
        self._by_form: dict[str, list[str]] = {}
        for label in self._labels:
            self._by_form.setdefault(normalise(label), []).append(label)
        forms = "|".join(re.escape(form) for form in self._by_form if form)
        self._mention = re.compile(rf"(?<!\w)({forms})(?!\w)")

    def judge(self, output: str) -> tuple[str | None, str | None]:
        """The output's label after normalising, and its kind of failure. Either may be None."""
        if output in self._labels:
            return output, None
        if not output:
            return None, "empty"
        form = normalise(output)
        candidates = self._by_form.get(form, []) if form else []
        if len(candidates) > 1:
            return None, "ambiguous"
        for label in candidates:
            if output.casefold() == label.casefold():
                return label, "case"
            same_case = _trimmed(output) == _trimmed(label)
            return label, "punctuation" if same_case else "case and punctuation"
        words = len(output.split())
        prose = words >= _SENTENCE_WORDS or (words > 1 and self._mention.search(form))
        return None, "explanation" if prose else "unknown label"


def _trimmed(text: str) -> str:
    outer = (c for c in text if c.isspace() or c == "`" or unicodedata.category(c)[0] == "P")
    return text.strip("".join(set(outer)))


#: For each system, the price of a million input tokens and of a million output tokens.
Prices = Mapping[str, tuple[float, float]]

_MEASURES = {"accuracy": "correct", "normalised_accuracy": "normalised_correct"}
_AMOUNTS = ("latency", "cost", "input_tokens", "output_tokens", "confidence")
_FEW_MESSAGES = 50


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Decisions(Result):
    kind = "decisions"
    #: system, n, accuracy (normalised), low, high, its commonest answer, and the test against a
    #: constant answer. From `decide`, also the corrected choice and `label_probability`.
    summary: pd.DataFrame
    #: system, n, accuracy, validity, normalised_accuracy, their intervals, latency and cost
    scores: pd.DataFrame
    #: Each answer and how it was judged. `score_decisions` reads this table too.
    predictions: pd.DataFrame
    #: system, kind, count, example
    invalid: pd.DataFrame
    #: system, label, prediction (empty where invalid), count
    confusion: pd.DataFrame
    #: system_a, system_b, measure, n, only_a, only_b, difference, low, high, p
    paired: pd.DataFrame
    #: system, n, confidence, accuracy
    calibration: pd.DataFrame
    #: From `decide` alone: id, label, log_probability, n_tokens, corrected
    label_scores: pd.DataFrame | None = None
    #: From `decide` alone: state, site, separation, accuracy, and their intervals
    readout: pd.DataFrame | None = None


def score_decisions(
    predictions: Any,
    *,
    task: str | None = None,
    labels: Any = None,
    prices: Prices | None = None,
    columns: Columns | None = None,
    skip_bad_rows: bool = False,
) -> Decisions:
    """Score a file, DataFrame or list of dicts with `system`, `label` and `prediction`.

        lt.score_decisions("answers.csv", prices={"hosted": (1.0, 5.0)}).scores

    Args:
        task: "four-way" or "eight-way", for the labels of the article's tasks.
        labels: The allowed labels, as a list or a file. By default, the reference labels.
        prices: For each system, of a million input and of a million output tokens.
    """
    allowed = read_labels(labels, task)
    rows, caveats = read_predictions(predictions, allowed, columns, skip_bad_rows=skip_bad_rows)
    names = list(allowed) or sorted({row.label for row in rows})
    prices = checked_prices(prices, [row.system for row in rows])
    tables, notes = score(rows, names, prices)
    settings = {"labels": names, "normalisation": NORMALISATION, "prices": prices}
    manifest = make_manifest(None, [astuple(row) for row in rows], **settings)
    summary = baselines.summary(tables["predictions"])
    return Decisions(**tables, summary=summary, manifest=manifest, caveats=(*caveats, *notes))


def checked_prices(prices: Prices | None, systems: Sequence[str]) -> Prices:
    for system, price in (prices or {}).items():
        if system not in systems:
            known = ", ".join(dict.fromkeys(systems))
            raise InputError(f"there is a price for {system!r}, but the systems are {known}")
        pair = isinstance(price, Sequence) and len(price) == 2
        if not pair or not all(isinstance(p, Real) and 0 <= float(p) < math.inf for p in price):
            raise InputError(
                f"the price of {system!r} must be two numbers, 0 or more, for a million input "
                f"and a million output tokens; got {price!r}"
            )
    return dict(prices or {})


def score(
    rows: Sequence[Prediction], labels: Sequence[str], prices: Prices
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The tables that every `Decisions` has, and their caveats."""
    judged = _judged(rows, Vocabulary(labels))
    systems = dict(list(judged.groupby("system", sort=False)))
    bins = {
        system: calibration_bins(known["confidence"], known["correct"])
        for system, answers in systems.items()
        if len(known := answers[answers["error"].isna()]) and known["confidence"].notna().all()
    }
    scores = [
        _scores(answers, len(labels), bins.get(system)) | _cost(answers, prices.get(system))
        for system, answers in systems.items()
    ]
    by_kind = judged.groupby(["system", "kind"], sort=False)["prediction"]
    cells = judged.assign(prediction=judged["prediction"].where(judged["valid"], ""))
    confusion = cells.groupby(["system", "label", "prediction"], sort=False).size()
    paired, caveats = _paired(systems)
    tables = {
        "scores": pd.DataFrame(scores),
        "predictions": judged,
        "invalid": by_kind.agg(count="size", example="first").reset_index(),
        "confusion": confusion.reset_index(name="count"),
        "paired": paired,
        "calibration": pd.DataFrame(
            [(system, *row) for system in bins for row in bins[system].itertuples(index=False)],
            columns=["system", "n", "confidence", "accuracy"],
        ),
    }
    if (fewest := min(map(len, systems.values()))) < _FEW_MESSAGES:
        caveats.append(f"With as few as {fewest} messages, only large differences can show.")
    return tables, caveats


def _judged(rows: Sequence[Prediction], vocabulary: Vocabulary) -> pd.DataFrame:
    verdicts = [(None, "failed") if r.error else vocabulary.judge(r.prediction) for r in rows]
    frame = pd.DataFrame(map(vars, rows)).astype(dict.fromkeys(_AMOUNTS, float))
    frame[["normalised", "kind"]] = pd.DataFrame(verdicts)
    frame["valid"] = frame["kind"].isna()
    frame["normalised_correct"] = frame["normalised"] == frame["label"]
    frame["correct"] = frame["valid"] & frame["normalised_correct"]
    return frame


def _scores(answers: pd.DataFrame, n_labels: int, bins: pd.DataFrame | None) -> dict[str, Any]:
    n = len(answers)
    shares = {
        "accuracy": answers["correct"],
        "validity": answers["valid"],
        "normalised_accuracy": answers["normalised_correct"],
    }
    row = {"system": answers["system"].iloc[0], "n": n} | {k: v.mean() for k, v in shares.items()}
    for name, right in shares.items():
        row[f"{name}_low"], row[f"{name}_high"] = statistics.wilson_interval(int(right.sum()), n)
    latency = answers["latency"].dropna()
    return row | {
        "normalised_validity": answers["normalised"].notna().mean(),
        "chance": 1 / n_labels,
        "majority": answers["label"].value_counts().max() / n,
        "calibration_error": (math.nan if bins is None else expected_calibration_error(bins)),
        "latency_n": len(latency),
        "latency_mean": latency.mean(),
        "latency_median": latency.median(),
        "latency_p95": latency.quantile(0.95),
    }


def _cost(answers: pd.DataFrame, price: tuple[float, float] | None) -> dict[str, Any]:
    """The total, only where every message has a known cost."""
    costs, basis = answers["cost"], "as recorded"
    if price is not None:
        costs = (answers["input_tokens"] * price[0] + answers["output_tokens"] * price[1]) / 1e6
        basis = f"at {price[0]:g} and {price[1]:g} for a million input and output tokens"
    if missing := int(costs.isna().sum()):
        lacking = "cost" if price is None else "usage"
        basis = f"unavailable: no {lacking} for {missing} of {len(answers)} messages"
        if price is None and missing == len(answers):
            basis = "unavailable: no price was stated"
    return {"cost": costs.sum(skipna=False), "cost_basis": basis}


def _paired(systems: Mapping[str, pd.DataFrame]) -> tuple[pd.DataFrame, list[str]]:
    rows, caveats = [], []
    for a, b in combinations(systems, 2):
        both = systems[a].merge(systems[b], on="id", suffixes=("_a", "_b"))
        if both.empty or (both["label_a"] != both["label_b"]).any():
            caveats.append(f"{a} and {b} have no messages that can be paired, and so no test.")
            continue
        if (n := len(both)) < max(len(systems[a]), len(systems[b])):
            caveats.append(f"{a} and {b} answered different messages; their test uses {n} shared.")
        for measure, column in _MEASURES.items():
            first, second = both[f"{column}_a"], both[f"{column}_b"]
            only = int((first & ~second).sum()), int((second & ~first).sum())
            interval, p = statistics.difference_interval(*only, n), statistics.mcnemar_p(*only)
            rows.append((a, b, measure, n, *only, (only[0] - only[1]) / n, *interval, p))
    names = ["system_a", "system_b", "measure", "n", "only_a", "only_b", "difference"]
    paired = pd.DataFrame(rows, columns=[*names, "low", "high", "p"])
    if rows:
        paired["p"] = paired.groupby("measure")["p"].transform(lambda p: statistics.holm(list(p)))
    return paired, caveats


def calibration_bins(confidence: pd.Series, correct: pd.Series) -> pd.DataFrame:
    """Mean confidence and accuracy in each tenth of the range that holds an answer."""
    answers = pd.DataFrame({"confidence": confidence, "correct": correct})
    bins = answers.groupby((confidence * _BINS).astype(int).clip(upper=_BINS - 1).to_numpy())
    columns = {"confidence": bins["confidence"].mean(), "accuracy": bins["correct"].mean()}
    return pd.DataFrame({"n": bins.size(), **columns}).reset_index(drop=True)


def expected_calibration_error(bins: pd.DataFrame) -> float:
    return float(np.average((bins["confidence"] - bins["accuracy"]).abs(), weights=bins["n"]))
