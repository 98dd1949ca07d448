"""The report of a drift study."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Page, Table
from lenstap.report.pages import drift_geometry as geometry
from lenstap.report.pages import drift_mechanism as mechanism
from lenstap.report.pages.drift_findings import findings

_SUMMARY = ["id", "sense", "half_life", "context_dominance", "final_identity", "lowest_context"]
_MOST_CONTEXTS = 20


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    n_layers, threshold = manifest["n_layers"], manifest["threshold"]
    words = tables["summary"]["word"].unique()
    subject = " and ".join(f"“{w}”" for w in words) if len(words) < 3 else f"{len(words)} words"
    charts = [
        geometry.trajectory_chart(tables, n_layers),
        mechanism.scores_chart(tables, n_layers),
        geometry.separation_chart(tables, n_layers),
        geometry.identity_chart(tables, n_layers, threshold),
        geometry.adjusted_chart(tables, manifest, n_layers),
        mechanism.last_step_chart(tables, n_layers),
        mechanism.attribution_chart(tables),
        mechanism.sources_chart(tables),
        mechanism.lens_chart(tables, n_layers),
    ]
    return Page(
        f"Drift of {subject} in {manifest['model']}",
        findings(tables, n_layers, threshold),
        [chart for chart in charts if chart is not None],
        list(_tables(tables)),
    )


def _tables(tables: Mapping[str, pd.DataFrame]) -> Iterator[Table]:
    summary = tables["summary"]
    by_state = tables["identity"].groupby("state")[["identity", "context", "norm"]].mean()
    cosine = tables["separation"].query("metric == 'cosine'")
    columns = (
        ["separation", "low", "high", "p"] if cosine["word"].nunique() == 1 else ["separation"]
    )
    by_state = by_state.join(cosine.groupby("state")[columns].mean())
    for name, column, table in mechanism.score_curves(tables):
        by_state[name if column in by_state else column] = table[column]
    both = [
        Table("Each context", summary[_SUMMARY], "An empty cell is a state that is never reached."),
        Table("Means by state", by_state.dropna(axis=1, how="all").reset_index()),
    ]
    yield from both if len(summary) <= _MOST_CONTEXTS else both[::-1]
    if "next_tokens" in tables:
        yield _next_tokens(tables["next_tokens"], summary)
    if not tables["last_step"].empty:
        yield Table("The last step", tables["last_step"])


def _next_tokens(top: pd.DataFrame, summary: pd.DataFrame) -> Table:
    shown = mechanism.few_contexts(top, _MOST_CONTEXTS)
    top = top[top["id"].isin(shown)]
    cells = [
        f"“{t}” {p:.1%}" for t, p in zip(top["token"].fillna(""), top["probability"], strict=True)
    ]
    grid = top.assign(cell=cells).pivot(index="id", columns="rank", values="cell").loc[shown]
    table = summary.set_index("id").loc[shown, ["text", "sense"]].join(grid.rename(columns=str))
    note = "The tokens that the model expects right after the word, out of its whole vocabulary."
    if len(shown) < len(summary):
        note += f" {len(shown)} of the {len(summary)} contexts are shown."
    return Table("Top five next tokens", table.reset_index(drop=True), note)
