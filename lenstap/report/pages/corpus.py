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
        for finding in _findings(own, models[model]["n_tokens"])
    ]
    columns = ["state", "anisotropy", "without_first", "without_sinks", "n_sinks"]
    shown = [Table("Anisotropy", tables["anisotropy"][["model"] * (len(models) > 1) + columns])]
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


def _findings(tables: Mapping[str, pd.DataFrame], n_tokens: int) -> Iterator[str]:
    anisotropy = tables["anisotropy"].set_index("state")["without_sinks"].dropna()
    if anisotropy.empty:
        yield "the states hold NaN, so nothing could be measured."
        return
    peak = anisotropy.idxmax()
    rogue = tables["rogue_dimensions"].query("sinks == 'excluded' and state == @peak").iloc[0]
    cause = (
        f"dimension {rogue['dimension']} alone supplies {rogue['share']:.0%} of it"
        if rogue["share"] > _ROGUE_SHARE
        else f"no dimension supplies more than {rogue['share']:.1%} of it"
    )
    yield (
        f"over {n_tokens:,} tokens, the mean cosine between unrelated ones ranges from "
        f"{anisotropy.min():.2f} at state {anisotropy.idxmin()} to {anisotropy.max():.2f} at state "
        f"{peak}, where {cause}."
    )
    norms = tables["norms"].eval("ratio = sink_norm / without_sinks").dropna(subset="ratio")
    if len(norms):
        worst = norms.loc[norms["ratio"].idxmax()]
        yield (
            f"attention sinks reach {worst['ratio']:.1f} times the norm of other tokens, at state "
            f"{worst['state']}; there are {worst['n_sinks']:,} there, "
            f"{worst['n_later_sinks']:,} of them after position 0."
        )
    if len(tables.get("half_life", ())):
        yield _half_life_finding(_medians(tables["half_life"]))
    if len(words := tables.get("words", pd.DataFrame())):
        raw, adjusted, z_scored = (
            words[f"context_dominance{form}"].notna().mean()
            for form in ("", "_adjusted", "_z_scored")
        )
        yield (
            f"context falls below identity for {raw:.0%} of {len(words):,} sampled words on raw "
            f"cosines, {adjusted:.0%} after adjusting for anisotropy and {z_scored:.0%} z-scored."
        )
        if at_once := int(words["context_dominance_adjusted"].eq(0).sum()):
            yield (
                f"for {at_once / len(words):.0%} of the words the adjusted crossing is at state 0, "
                "before any block has run, so it reflects position and not context."
            )


def _half_life_finding(medians: pd.DataFrame) -> str:
    def when(median: Any) -> str:
        return "never reached" if pd.isna(median) else f"state {median}"

    overall, pieces = medians.iloc[0], medians.query("by == 'piece' and group != 'other'")
    parts = ", ".join(f"{row.group}s: {when(row.median)}" for row in pieces.itertuples())
    return (
        f"the median half-life is {when(overall['median'])}{f' ({parts})' if parts else ''}, and "
        f"{overall['never']:.1%} of tokens never fall below the threshold."
    )


def _medians(half_lives: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (model, by, group), counts in half_lives.groupby(["model", "by", "group"], sort=False):
        n, never = counts["n"].sum(), counts["share"][counts["state"].isna()].sum()
        median = counts["state"][2 * counts["n"].cumsum() >= n].iloc[0]
        rows.append((model, by, group_name(str(by), str(group)), n, median, never))
    table = pd.DataFrame(rows, columns=["model", "by", "group", "n", "median", "never"])
    return table.astype({"median": "Int64"})
