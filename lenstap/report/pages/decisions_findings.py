"""What the tables of `decide` say, in sentences."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lenstap.core.statistics import ALPHA
from lenstap.report.text import in_words, is_flat
from lenstap.studies.decisions.systems import CHOICE, CORRECTED, GENERATION

_NAMES = {
    CHOICE: "fixed choice",
    GENERATION: "generation",
    CORRECTED: "choice corrected for the model's favourite labels",
}
_MEANINGS = {CHOICE: " (taking the likeliest label)", GENERATION: " (letting the model write)"}
_KINDS = {
    "case": "in the wrong case",
    "punctuation": "with other punctuation",
    "case and punctuation": "with other case and punctuation",
    "explanation": "in prose",
    "unknown label": "labels that are not on the list",
    "failed": "errors",
}


def findings(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Iterator[str]:
    summary, scores = tables["summary"], tables["scores"]
    tested, constant = summary.iloc[:-1], summary.iloc[-1]
    if "model" in manifest:
        yield from _comparison(scores, tables["paired"], manifest)
    yield _against_constant(tested, constant["accuracy"])
    if "model" not in manifest:
        yield from _comparison(scores, tables["paired"], manifest)
    if "label_probability" in summary:
        yield from _about_choice(tested.set_index("system"))
    yield from _failures(scores, tables["invalid"])
    yield from _confidence(scores, tables["calibration"])
    if "readout" in tables:
        yield from _readout(tables["readout"], manifest["n_layers"])


def _name(system: str) -> str:
    return _NAMES.get(system, system)


def _opening(system: str) -> str:
    """A user's own name for a system keeps its case."""
    return _NAMES[system].capitalize() if system in _NAMES else system


def _comparison(
    scores: pd.DataFrame, paired: pd.DataFrame, manifest: Mapping[str, Any]
) -> Iterator[str]:
    """Of the model's two interfaces, or else of the two best systems."""
    by_system = scores.set_index("system")
    two = list(by_system["normalised_accuracy"].nlargest(2).index)
    if "model" in manifest and GENERATION in by_system.index:
        two = [CHOICE, GENERATION]
        if (valid := by_system["normalised_validity"][GENERATION]) < 0.5:
            remedy = "show it examples (--examples)"
            if manifest.get("n_examples"):
                remedy = "begin its answer (--answer-prefix)"
            if manifest.get("n_examples") and manifest.get("answer_prefix"):
                remedy = "try a larger model"
            share = f"only {valid:.0%}" if valid else "none"
            yield (
                f"Fixed choice{_MEANINGS[CHOICE]} and generation{_MEANINGS[GENERATION]} cannot be "
                f"compared here, because {share} of what it writes is a label: {remedy}."
            )
            return
    for row in paired[paired["measure"] == "normalised_accuracy"].itertuples():
        if {row.system_a, row.system_b} == set(two):
            ahead, behind = (row.system_a, row.system_b)[:: 1 if row.difference >= 0 else -1]
            shares = by_system["normalised_accuracy"]
            meaning = _MEANINGS if "model" in manifest else {}
            verdict = "beats" if row.p < ALPHA else "is not clearly better than"
            yield (
                f"{_opening(ahead)}{meaning.get(ahead, '')} {verdict} {_name(behind)}"
                f"{meaning.get(behind, '')}: they get {shares[ahead]:.1%} and {shares[behind]:.1%} "
                f"of the messages right, ignoring case and punctuation (p = {row.p:.2g}, paired "
                f"over {row.n})."
            )


def _against_constant(tested: pd.DataFrame, constant: float) -> str:
    better = tested[(tested["p"] < ALPHA) & (tested["over_constant"] > 0)]
    baseline = f"always giving the commonest label ({constant:.1%})"
    if better.empty:
        best = tested.loc[tested["accuracy"].idxmax()]
        return (
            f"Nothing here is clearly better than {baseline}; the best is {_name(best['system'])}, "
            f"with {best['accuracy']:.1%}."
        )
    ranked = better.sort_values("accuracy", ascending=False).itertuples()
    winners = in_words([f"{_name(r.system)} ({r.accuracy:.1%}, p = {r.p:.2g})" for r in ranked])
    verb = "beats" if len(better) == 1 else "beat"
    if len(better) < len(tested):
        return f"Only {winners} clearly {verb} {baseline}."
    return f"Here {winners} clearly {verb} {baseline}."


def _about_choice(rows: pd.DataFrame) -> Iterator[str]:
    choice = rows.loc[CHOICE]
    if pd.notna(choice["commonest_share"]) and CORRECTED in rows.index:
        before, after = choice["accuracy"], rows["accuracy"][CORRECTED]
        change = f"takes its accuracy from {before:.1%} to {after:.1%}"
        yield (
            f"Fixed choice answers {choice['commonest']!r} for {choice['commonest_share']:.0%} of "
            f"the messages; correcting this by subtracting the model's average liking for each "
            f"label {change if after != before else 'leaves its accuracy as it is'}."
        )
    if pd.isna(share := choice["label_probability"]):
        return
    amount = f"{share:.1%}" if share >= 0.001 else "less than 0.1%"
    but = ", so fixed choice mostly picks among answers it would not give" if share < 0.5 else ""
    yield f"The model puts {amount} of its probability on the allowed labels{but}."


def _failures(scores: pd.DataFrame, invalid: pd.DataFrame) -> Iterator[str]:
    if invalid.empty:
        yield "Every answer is exactly an allowed label."
    for row in scores[scores["validity"] < 1].itertuples():
        kinds = invalid[invalid["system"] == row.system].sort_values("count", ascending=False)
        pairs = zip(kinds["kind"], kinds["count"], strict=True)
        yield (
            f"{_opening(row.system)} misses the exact format in {kinds['count'].sum()} of {row.n} "
            f"answers ({', '.join(f'{n} {_KINDS.get(kind, kind)}' for kind, n in pairs)}), so a "
            f"program that needs the exact label gets {row.accuracy:.1%} right."
        )


def _confidence(scores: pd.DataFrame, bins: pd.DataFrame) -> Iterator[str]:
    for row in scores.dropna(subset="calibration_error").itertuples():
        own = bins[bins["system"] == row.system]
        sure, right = (np.average(own[c], weights=own["n"]) for c in ("confidence", "accuracy"))
        yield (
            f"{_opening(row.system)} is on average {sure:.0%} sure of its answer, and is right "
            f"{right:.0%} of the time."
        )


def _readout(readout: pd.DataFrame, n_layers: int) -> Iterator[str]:
    separated = readout[readout["separation_p"] < ALPHA]
    if len(accuracy := readout.set_index("state")["accuracy"].dropna()):
        where = "every state" if is_flat(accuracy) else f"its best (state {accuracy.idxmax()})"
        yield (
            f"A simple classifier that reads the model's states gets {accuracy.max():.1%} of "
            f"held-out messages right at {where}, and {accuracy.iloc[-1]:.1%} at state "
            f"{accuracy.index[-1]} of {n_layers + 1}."
        )
    if readout["separation_p"].isna().all():
        return
    if separated.empty:
        yield "At no state are messages of one label clearly more alike than messages of two."
    else:
        yield (
            f"Messages of one label are first clearly more alike than others at state "
            f"{separated['state'].iloc[0]}, and most so at state "
            f"{separated.loc[separated['separation'].idxmax(), 'state']}."
        )
