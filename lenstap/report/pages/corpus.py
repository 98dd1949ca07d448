"""The page of a corpus study."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Page, Table
from lenstap.report.pages.corpus_charts import Charts, group_name

# One dimension with more of the anisotropy than this is called rogue.
_ROGUE_SHARE = 0.1


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    models = manifest["models"]
    by_model = {
        model: {name: table[table["model"] == model] for name, table in tables.items()}
        for model in models
    }
    findings = [
        f"{model}: {finding}" if len(models) > 1 else finding[0].upper() + finding[1:]
        for model, own in by_model.items()
        for finding in _findings(own, models[model]["n_tokens"], manifest.get("threshold"))
    ]
    columns = ["state", "anisotropy", "without_first", "without_sinks", "n_sinks"]
    anisotropy = tables["anisotropy"].reset_index(drop=True)
    known = anisotropy.dropna(subset="without_sinks").groupby("model")["without_sinks"]
    listed = anisotropy[["model"] * (len(models) > 1) + columns]
    shown = [Table("Anisotropy", listed, named=(*known.idxmax(), *known.idxmin()))]
    if "half_life" in tables:
        shown.append(Table("Half-lives", _medians(tables["half_life"]), "Empty means never."))
    caveat = "Measures by word use a seeded sample of the vocabulary, and a word is one token id."
    return Page(
        f"Corpus study of {', '.join(models)}",
        findings,
        list(Charts(tables, models)),
        shown,
        [caveat],
    )


def _findings(
    tables: Mapping[str, pd.DataFrame], n_tokens: int, threshold: float | None
) -> Iterator[str]:
    anisotropy = tables["anisotropy"].set_index("state")["without_sinks"].dropna()
    if anisotropy.empty:
        yield "nothing could be measured, because the states hold NaN."
        return
    peak = anisotropy.idxmax()
    yield (
        f"unrelated tokens are most alike at state {peak}, where their mean cosine (the "
        f"anisotropy) is {anisotropy.max():.2f}, and least alike at state {anisotropy.idxmin()}, "
        f"where it is {anisotropy.min():.2f}, over {n_tokens:,} tokens."
    )
    rogue = tables["rogue_dimensions"].query("sinks == 'excluded' and state == @peak").iloc[0]
    if rogue["share"] > _ROGUE_SHARE:
        yield (
            f"one dimension, number {rogue['dimension']}, supplies {rogue['share']:.0%} of that "
            f"likeness at state {peak}."
        )
    else:
        yield (
            f"no single dimension causes that likeness: at state {peak} the largest supplies "
            f"{rogue['share']:.1%} of it."
        )
    yield from _sink_findings(tables["norms"])
    if len(tables.get("half_life", ())):
        yield from _half_life_findings(_medians(tables["half_life"]), threshold)
    if len(words := tables.get("words", pd.DataFrame())):
        yield from _context_findings(words)


def _sink_findings(norms: pd.DataFrame) -> Iterator[str]:
    norms = norms.eval("ratio = sink_norm / without_sinks").dropna(subset="ratio")
    if len(norms):
        worst = norms.loc[norms["ratio"].idxmax()]
        yield (
            f"attention sinks (each text's first token, and any whose state is unusually long) "
            f"have states up to {worst['ratio']:.1f} times as long as other tokens', at state "
            f"{worst['state']}, where {worst['n_later_sinks']:,} of the {worst['n_sinks']:,} are "
            "not first tokens."
        )


def _half_life_findings(medians: pd.DataFrame, threshold: float | None) -> Iterator[str]:
    overall, pieces = medians.iloc[0], medians.query("by == 'piece' and group != 'other'")
    limit = "the threshold" if threshold is None else f"{threshold:g}"
    rule = f"their cosine with their own embedding falls below {limit}"
    if pd.isna(overall["median"]):
        yield (
            f"most tokens stay recognisable to the last state: for only {1 - overall['never']:.0%} "
            f"is there a state, the half-life, at which {rule}."
        )
    else:
        yield (
            f"half of the tokens no longer resemble themselves by state {overall['median']} (the "
            f"median half-life: {rule}), while {overall['never']:.1%} always do."
        )
    if pieces["median"].nunique(dropna=False) > 1:
        each = (
            f"{row.group}s {'mostly never' if pd.isna(row.median) else f'by state {row.median}'}"
            for row in pieces.itertuples()
        )
        yield f"kinds of token fade at different depths: {', '.join(each)}."


def _context_findings(words: pd.DataFrame) -> Iterator[str]:
    raw, adjusted, z_scored = (
        words[f"context_dominance{form}"].notna().mean() for form in ("", "_adjusted", "_z_scored")
    )
    yield (
        f"context takes over for {raw:.0%} of {len(words):,} sampled words: at some state, the "
        "word is less like itself in another text than like its own embedding."
    )
    yield (
        f"that share is {adjusted:.0%} once the likeness of all tokens is discounted, and "
        f"{z_scored:.0%} once every dimension is put on the same scale."
    )
    if at_once := int(words["context_dominance_adjusted"].eq(0).sum()):
        yield (
            f"position, and not context, explains the discounted result for "
            f"{at_once / len(words):.0%} of the words, since it holds before any block has run."
        )


def _medians(half_lives: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (model, by, group), counts in half_lives.groupby(["model", "by", "group"], sort=False):
        n, never = counts["n"].sum(), counts["share"][counts["state"].isna()].sum()
        median = counts["state"][2 * counts["n"].cumsum() >= n].iloc[0]
        rows.append((model, by, group_name(str(by), str(group)), n, median, never))
    table = pd.DataFrame(rows, columns=["model", "by", "group", "n", "median", "never"])
    return table.astype({"median": "Int64"})
