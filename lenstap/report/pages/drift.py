"""The report of a drift study."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Page, Table
from lenstap.report.pages import drift_geometry as geometry
from lenstap.report.pages import drift_mechanism as mechanism
from lenstap.report.pages.drift_findings import findings
from lenstap.report.pages.drift_view import DriftView

_MOST_CONTEXTS = 20
_CHARTS = (
    mechanism.scores_chart,
    geometry.separation_chart,
    geometry.trajectory_chart,
    geometry.identity_chart,
    geometry.adjusted_chart,
    mechanism.last_step_chart,
    mechanism.attribution_chart,
    mechanism.sources_chart,
    mechanism.lens_chart,
)


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    view, words = DriftView(tables, manifest), tables["summary"]["word"].unique()
    subject = " and ".join(f"“{w}”" for w in words) if len(words) < 3 else f"{len(words)} words"
    charts = (draw(view) for draw in _CHARTS)
    return Page(
        f"Drift of {subject if view.marked else 'labelled texts'} in {manifest['model']}",
        findings(view),
        [chart for chart in charts if chart is not None],
        list(_tables(view)),
    )


def _tables(view: DriftView) -> Iterator[Table]:
    both = [_each_context(view), _by_depth(view)]
    yield from both if len(view.tables["summary"]) <= _MOST_CONTEXTS else both[::-1]
    if "next_tokens" in view.tables:
        yield _next_tokens(view)
    if not view.tables["last_step"].empty:
        yield Table("The last step", view.tables["last_step"])


def _each_context(view: DriftView) -> Table:
    summary = view.tables["summary"]

    def at(column: str) -> list[str]:
        return ["never" if pd.isna(state) else f"state {state:.0f}" for state in summary[column]]

    table = pd.DataFrame(
        {
            view.sense: summary["sense"],
            "id": summary["id"],
            "half-life": at("half_life"),
            "context takes over": at("context_dominance"),
            "final identity": summary["final_identity"],
            "lowest context": summary["lowest_context"],
        }
    )
    note = (
        "State 0 is the embedding, state N follows N blocks, and the last is after the final norm."
    )
    return Table("Each text", table, note)


def _by_depth(view: DriftView) -> Table:
    means = view.tables["identity"].groupby("state")[["identity", "context", "norm"]].mean()
    one_word = view.cosine["word"].nunique() == 1
    columns = ["separation", "low", "high", "p"] if one_word else ["separation"]
    means = means.join(view.cosine.groupby("state")[columns].mean())
    for name, column, table in mechanism.score_curves(view):
        means[name if column in means else column] = table[column]
    means = means.dropna(axis=1, how="all")
    # The findings name states from first to last, so the terminal cuts none.
    return Table("Means by state", means.reset_index(), named=tuple(range(len(means))))


def _next_tokens(view: DriftView) -> Table:
    top, summary = view.tables["next_tokens"], view.tables["summary"]
    shown = mechanism.few_contexts(top, _MOST_CONTEXTS)
    top = top[top["id"].isin(shown)]
    cells = [
        f"“{t}” {p:.1%}" for t, p in zip(top["token"].fillna(""), top["probability"], strict=True)
    ]
    grid = top.assign(cell=cells).pivot(index="id", columns="rank", values="cell").loc[shown]
    texts = summary.set_index("id").loc[shown, ["text", "sense"]]
    table = texts.rename(columns={"sense": view.sense}).join(grid.rename(columns=str))
    note = f"The tokens that the model expects right after {view.word}, out of all that it knows."
    if len(shown) < len(summary):
        note += f" {len(shown)} of the {len(summary)} texts are shown."
    return Table("Top five next tokens", table.reset_index(drop=True), note)
