"""The page of a corpus study."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Page, Table
from lenstap.report.pages.corpus_charts import Charts, group_name
from lenstap.report.text import is_flat

# One dimension with more of the anisotropy than this is called rogue.
_ROGUE_SHARE = 0.1
# Shares of a smaller anisotropy are ratios of noise.
_SOME_LIKENESS = 0.01
_ROTATION_NOTE = (
    "Shares of held-out tokens: with no map, the best rotation, a linear map, that map on ids it "
    "never met, and one fitted to random tokens."
)


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    models = manifest["models"]
    columns = ["state", "anisotropy", "without_first", "without_sinks", "n_sinks"]
    anisotropy = tables["anisotropy"].reset_index(drop=True)
    known = anisotropy.dropna(subset="without_sinks").groupby("model")["without_sinks"]
    listed = anisotropy[["model"] * (len(models) > 1) + columns]
    shown = [Table("Anisotropy", listed, named=(*known.idxmax(), *known.idxmin()))]
    if "half_life" in tables:
        shown.append(Table("Half-lives", _medians(tables["half_life"]), "Empty means never."))
    caveats = [
        "Measures by word use a seeded sample of the vocabulary, and a word is one token id."
    ]
    if "rotation" in tables:
        rotation = tables["rotation"].drop(columns=["site", "depth"])
        shown.append(Table("Tokens found from their states", rotation, _ROTATION_NOTE))
        caveats.append(
            "The residual stream of an untrained model keeps its tokens too, so finding them says "
            "nothing of what training taught."
        )
    return Page(
        f"Corpus study of {', '.join(models)}",
        findings(tables, manifest),
        list(Charts(tables, models)),
        shown,
        caveats,
    )


def findings(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> list[str]:
    models, said = manifest["models"], []
    for model, about in models.items():
        own = {name: table[table["model"] == model] for name, table in tables.items()}
        said += [
            f"{model}: {finding}" if len(models) > 1 else finding[0].upper() + finding[1:]
            for finding in _of_model(own, about["n_tokens"], manifest.get("threshold"))
        ]
    return said


def _of_model(
    tables: Mapping[str, pd.DataFrame], n_tokens: int, threshold: float | None
) -> Iterator[str]:
    anisotropy = tables["anisotropy"].set_index("state")["without_sinks"].dropna()
    if anisotropy.empty:
        yield "nothing could be measured, because the states hold NaN."
        return
    peak = anisotropy.idxmax()
    if is_flat(anisotropy):
        yield (
            f"the mean cosine of unrelated tokens (the anisotropy) is {anisotropy.max():.2f} at "
            f"every state, over {n_tokens:,} tokens."
        )
    else:
        yield (
            f"unrelated tokens are most alike at state {peak}, where their mean cosine (the "
            f"anisotropy) is {anisotropy.max():.2f}, and least alike at state "
            f"{anisotropy.idxmin()}, where it is {anisotropy.min():.2f}, over {n_tokens:,} tokens."
        )
    if anisotropy.max() >= _SOME_LIKENESS:
        yield from _rogue_findings(tables["rogue_dimensions"], int(peak))
    yield from _sink_findings(tables["norms"])
    if len(tables.get("half_life", ())):
        yield from _half_life_findings(_medians(tables["half_life"]), threshold)
    if "rotation" in tables:
        yield from _rotation_findings(tables["rotation"].dropna(subset="rotated"), threshold or 0)
    if len(words := tables.get("words", pd.DataFrame())):
        yield from _context_findings(words)


def _rogue_findings(rogues: pd.DataFrame, peak: int) -> Iterator[str]:
    rogues = rogues[(rogues["sinks"] == "excluded") & (rogues["state"] == peak)]
    for rogue in rogues.dropna(subset="share").head(1).itertuples():
        if rogue.share > _ROGUE_SHARE:
            yield (
                f"one dimension, number {rogue.dimension}, supplies {rogue.share:.0%} of that "
                f"likeness at state {peak}."
            )
        else:
            yield (
                f"no single dimension causes that likeness: at state {peak} the largest supplies "
                f"{rogue.share:.1%} of it."
            )


def _rotation_findings(rotation: pd.DataFrame, threshold: float) -> Iterator[str]:
    """Of the states where the cosine says that the token is gone."""
    faded = rotation[rotation["cosine"] < threshold]
    if faded.empty:
        for row in rotation.nsmallest(1, "rotated").itertuples():
            yield f"a rotation finds at least {row.rotated:.0%} of held-out tokens at every state."
        return
    controls = faded[["unmapped", "shuffled"]].max(axis=1, skipna=False)
    found = faded["rotated"] > 0.5
    if (turned := found & (faded["rotated"] > 2 * controls)).any():
        yield (
            f"identity is turned, and not lost, at {turned.sum()} of the {len(faded)} states whose "
            f"mean cosine is below {threshold:g}: one rotation for each finds at least "
            f"{faded['rotated'][turned].min():.0%} of held-out tokens, against at most "
            f"{controls[turned].max():.0%} with no map or one fitted to random tokens."
        )
    for row in faded[found & ~turned].nlargest(1, "rotated").itertuples():
        yield (
            f"at state {row.state} a rotation finds {row.rotated:.0%} of held-out tokens, but that "
            "shows no turn: it is under twice what a control finds."
        )
    for row in faded[~found].nsmallest(1, "rotated").itertuples():
        yield (
            f"a rotation finds no more than half of the held-out tokens at {(~found).sum()} of the "
            f"states, and {row.rotated:.0%} at state {row.state}, where a linear map finds "
            f"{row.linear:.0%}."
        )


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
            f"most tokens resemble themselves to the last state: for only "
            f"{1 - overall['never']:.0%} is there a state, the half-life, at which {rule}."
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
