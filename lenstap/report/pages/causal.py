"""The causal test: does separation drive the logits?"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import pandas as pd

from lenstap.report.page import Page, Table
from lenstap.report.pages import causal_figures as figures

_DRIVES = "drives the logits"
_PHRASES = {
    _DRIVES: "the separation drives the logits",
    "separated but not used": "the senses are separated but not used (under a tenth of {whole})",
    "not separated": "the senses are not separated",
    "too little data": "there is too little data to say",
}
_WORDS_IN_DETAIL = 20


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    verdicts, n_layers = tables["verdicts"], manifest["n_layers"]
    words = list(verdicts.word.unique())
    several = len(words) > 1
    findings = list(_overall(verdicts, tables.get("across_words"))) if several else []
    charts = figures.across_words(verdicts) if several else []
    for number, word in enumerate(words[:_WORDS_IN_DETAIL], 1):
        own, effects, dose = (
            t[t.word == word] for t in (verdicts, tables["effects"], tables["dose"])
        )
        tag = f"_{number}" if several else ""
        charts.append(figures.key_figure(f"causal{tag}", own, effects, n_layers))
        if len(words) <= 3:
            findings += _of_word(own, effects)
            charts.append(
                figures.all_interventions(f"causal_interventions{tag}", effects, n_layers)
            )
            charts.append(figures.dose_curves(f"causal_dose{tag}", dose, n_layers))
    after = f"after {manifest['suffix']!r}" if manifest["suffix"] else "at the word itself"
    origin = "learned on the other folds" if manifest["contrast"] is None else "given in advance"
    if (verdicts.separation[verdicts.separation_p < 0.05] < 0).any():
        findings.append(
            "Matched contexts of different senses are alike, which lowers separation for any "
            "labels. So a separation below zero can still be above chance, the dotted line."
        )
    findings.append(f"Verdicts rest on a contrast between tokens {origin}, read {after}.")
    return Page("Does separation drive the logits?", findings, charts, _tables(tables, several))


def _of_word(verdicts: pd.DataFrame, effects: pd.DataFrame) -> Iterator[str]:
    word, free = verdicts.word.iloc[0], verdicts[~verdicts.by_construction]
    whole = "the gap" if verdicts.recovery.notna().any() else "a logit"
    clauses = [
        f"at {_states(rows.state)} {phrase.format(whole=whole)}"
        for said, phrase in _PHRASES.items()
        if len(rows := free[free.verdict == said])
    ]
    if (verdicts.verdict == "too little data").all():
        yield f"There is no verdict on {word!r}: {verdicts.reason.iloc[0]}."
        return
    yield f"For {word!r}, {'; '.join(clauses) or 'every state is fixed by construction'}."
    driving = free[free.verdict == _DRIVES].dropna(subset="recovery")
    if len(driving):
        best, widest = (
            t.loc[t[c].idxmax()] for t, c in ((driving, "recovery"), (free, "separation"))
        )
        here = effects[(effects.state == best.state) & (effects.readout == "contrast")]
        share = here.set_index("intervention").recovery
        yield (
            f"The effect is largest at state {best.state}, where {best.reason}. The whole state "
            f"recovers {share['full']:.0%}, and a random direction {share['random']:z.0%}."
        )
        if widest.state != best.state:
            yield (
                f"Separation is largest at state {widest.state} instead ({widest.separation:.3g} "
                f"against {best.separation:.3g}), where the sense patch recovers "
                f"{widest.recovery:z.0%}."
            )
    if len(fixed := verdicts[verdicts.by_construction]):
        yield f"At {_states(fixed.state)} the effect is {fixed.note.iloc[0].split(';')[0]}."


def _overall(verdicts: pd.DataFrame, across: pd.DataFrame | None) -> Iterator[str]:
    free = verdicts[~verdicts.by_construction]
    if (verdicts.verdict == "too little data").all():
        yield f"There is too little data to judge any of the {verdicts.word.nunique()} words."
        return
    yield (
        f"For {free[free.verdict == _DRIVES].word.nunique()} of {verdicts.word.nunique()} words, "
        "the separation between senses drives the logits at some state where that is not so by "
        "construction."
    )
    counts = free.verdict.value_counts()
    tally = "; ".join(f"{said}, {counts.get(said, 0)}" for said in _PHRASES)
    yield f"Over those {len(free)} pairs of word and state: {tally}."
    if across is not None:
        rows = across[
            (across.readout == "contrast") & across.state.isin(free.state[free.state > 0])
        ]
        if len(rows):
            yield (
                "Across words, the rank correlation between separation and recovery has a median "
                f"of {rows.spearman.median():.2f} over states ({rows.spearman.min():.2f} to "
                f"{rows.spearman.max():.2f})."
            )


def _tables(tables: Mapping[str, pd.DataFrame], several: bool) -> list[Table]:
    verdicts = tables["verdicts"]
    numbers = ["state", "verdict", "separation", "separation_p", "recovery", "p", "kl_recovery"]
    note = "recovery and p are those of the sense patch. Each p is corrected across states."
    shown = [Table("Verdicts", verdicts[["word"] * several + numbers], note)]
    if several:
        free = verdicts[~verdicts.by_construction]
        states = free.groupby(["word", "verdict"], sort=False).state.agg(_ranges).unstack()
        present = [said for said in _PHRASES if said in states]
        shown.insert(0, Table("States by verdict", states[present].fillna("").reset_index()))
    if "across_words" in tables:
        note = "Spearman's correlation over words at each state; p is not corrected."
        shown.append(Table("Does separation predict effect?", tables["across_words"], note))
    tokens = tables["contrast_tokens"]
    first = tokens[tokens.fold.isna() | (tokens.fold == 0)].groupby(["word", "sense"], sort=False)
    listed = first.token.agg(lambda found: " ".join(map(repr, found))).reset_index()
    return [
        *shown,
        Table("Gaps between donor and recipient", tables["gaps"], "In logits, and in nats for KL."),
        Table("Contrast tokens", listed, "Where they are learned, these are the first fold's."),
    ]


def _states(states: pd.Series) -> str:
    return f"state{'s' * (len(states) > 1)} {_ranges(states)}"


def _ranges(numbers: Iterable[int]) -> str:
    """Such as "1–4, 7"."""
    runs = groupby(enumerate(numbers), key=lambda item: item[1] - item[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{span[0]}–{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
