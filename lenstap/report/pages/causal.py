"""The causal test: does separation drive the logits?"""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lenstap.interventions.causal.verdicts import DRIVES
from lenstap.report.page import Page, Table
from lenstap.report.pages import causal_figures as figures
from lenstap.report.pages import causal_findings as say
from lenstap.report.text import component_name

_TITLE = "Does separation drive the logits?"
_WORDS_DRAWN, _WORDS_IN_DETAIL = 20, 3
_COMPONENTS_SHOWN = 8
_OUTDATED = (
    "These verdicts are unsupported: they come from an earlier form of the test, which untrained "
    "models pass too, so run it again."
)


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    verdicts, n_layers = tables["verdicts"], manifest["n_layers"]
    if "readout_source" not in verdicts:
        shown = verdicts[["word", "state", "verdict", "separation", "recovery", "p"]]
        return Page(_TITLE, [_OUTDATED], figures.across_words(verdicts), [Table("Verdicts", shown)])
    words = list(verdicts.word.unique())
    several = len(words) > 1
    findings = list(say.overall(tables, manifest)) if several else []
    charts = figures.across_words(verdicts) if several else []
    for number, word in enumerate(words[:_WORDS_DRAWN], 1):
        own = {name: table[table.word == word] for name, table in tables.items() if "word" in table}
        tag, subject = f"_{number}" if several else "", say.subject(own, manifest)
        effects = own["effects"]
        charts.append(
            figures.key_figure(f"causal{tag}", subject, own["verdicts"], effects, n_layers)
        )
        if len(words) <= _WORDS_IN_DETAIL:
            findings += say.of_word(own, manifest)
            if manifest["detail"] and effects.effect.notna().any():
                charts.append(
                    figures.interventions(f"causal_interventions{tag}", effects, n_layers)
                )
                charts.append(figures.dose_curves(f"causal_dose{tag}", own["dose"]))
    return Page(_TITLE, list(dict.fromkeys(findings)), charts, _tables(tables, several))


def _tables(tables: Mapping[str, pd.DataFrame], several: bool) -> list[Table]:
    verdicts, word = tables["verdicts"], ["word"] * several
    numbers = ["accuracy", "separation_p", "effect", "recovery", "p", "specificity_p"]
    numbers += ["placebo_rank"] * ("placebos" in tables)
    marked = verdicts.verdict.where(~verdicts.by_construction, verdicts.verdict + " *")
    note = (
        "accuracy is a probe's on held-out contexts. effect is what the sense patch does, in "
        "logits, and recovery is its share of the gap. Each p is corrected across states. "
        "* is so by construction."
    )
    columns = verdicts.assign(verdict=marked)[[*word, "state", "verdict", *numbers]]
    rows = (say.named_row(own) for _, own in verdicts.reset_index(drop=True).groupby("word"))
    named = tuple(int(row) for row in rows if row is not None)
    shown = [Table("Verdicts", columns.dropna(axis=1, how="all"), note, named)]
    if several and len(free := verdicts[~verdicts.by_construction]):
        states = free.groupby(["word", "verdict"], sort=False).state.agg(say.ranges).unstack()
        order = sorted(states, key=lambda said: said != DRIVES)
        shown.insert(0, Table("States by verdict", states[order].fillna("").reset_index()))
    if "components" in tables:
        shown.append(_components(tables["components"], word))
    tokens, gaps = tables["contrast_tokens"], tables["gaps"].drop(columns="advice", errors="ignore")
    first = tokens[tokens.fold.isna() | (tokens.fold == 0)].groupby(["word", "sense"], sort=False)
    listed = first.token.agg(lambda found: " ".join(map(repr, found[:40]))).reset_index()
    return [
        *shown,
        Table("Gaps between donor and recipient", gaps, "In logits, and in nats for KL."),
        Table("Contrast tokens", listed, "Where they are fitted, these are the first fold's."),
    ]


def _components(table: pd.DataFrame, word: list[str]) -> Table:
    largest = table.loc[table.effect.abs().sort_values(ascending=False).index]
    top = largest.groupby(["word", "role"], sort=False).head(_COMPONENTS_SHOWN)
    top = top.sort_values(["word", "role"], ascending=[True, False], kind="stable")
    top = top.assign(component=top.component.map(component_name))
    columns = [*word, "state", "role", "component", "effect", "low", "high", "p", "share"]
    note = (
        "A writer's effect is that of its own part of the sense patch, and share is the size of "
        "that part. A reader's is that of the whole patch, seen by it alone. In logits."
    )
    return Table("Who writes the subspace, and who reads it", top[columns], note)
