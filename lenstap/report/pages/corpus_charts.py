"""The figures of a corpus study. One model is drawn by state, several by relative depth."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lenstap.report.page import Chart
from lenstap.report.pages.comparison import NORM_DEPTH, depth_axis
from lenstap.report.style import (
    GREY,
    color,
    label,
    legend_below,
    legend_under,
    new_figure,
    state_axis,
)

MEASURES = {
    "self_similarity": "Self-similarity",
    "intra_sentence": "Intra-sentence similarity",
    "explainable_variance": "Maximum explainable variance",
}
_BREAKDOWNS = {"piece": "By word piece", "frequency": "By frequency", "position": "By position"}
_CONTEXTS = {"context": "Raw", "context_adjusted": "Adjusted", "context_z_scored": "Z-scored"}
_MAPS = {
    "rotated": ("after a rotation", "o-", color(0)),
    "linear": ("after a linear map", "s-", color(1)),
    "unseen": ("the same, on new ids", "--", color(1)),
    "unmapped": ("with no map", "o-", GREY),
    "shuffled": ("fitted to random tokens", ":", GREY),
}
_SINKS = ("without sinks", "all tokens")


class Charts:
    def __init__(self, tables: Mapping[str, pd.DataFrame], models: Mapping[str, Any]) -> None:
        self._tables, self._models = tables, models
        self._x = "state" if len(models) == 1 else "depth"

    def __iter__(self) -> Iterator[Chart]:
        yield from (self._anisotropy(), self._norms())
        if len(self._tables["contextuality"]):
            yield self._contextuality()
        if len(self._tables.get("half_life", ())):
            yield from (self._identity(), self._half_life_breakdowns())
            if len(self._tables["context"]):
                yield self._context()
        if len(self._tables.get("rotation", ())):
            yield self._rotation()

    def _rotation(self) -> Chart:
        models = list(self._tables["rotation"].groupby("model", sort=False))
        figure, axes = new_figure(len(models), 2, height=0.9 + 3 * len(models), sharey=True)
        for (left, right), (model, rows) in zip(axes, models, strict=True):
            left.plot(rows["state"], rows["cosine"], "o-", color="black")
            left.set(title=f"Cosine in {label(model, 28)}", ylabel="mean cosine, or share found")
            for column, (name, style, ink) in _MAPS.items():
                right.plot(rows["state"], rows[column], style, color=ink, label=name)
            right.set_title("Tokens found from their states")
            for ax in (left, right):
                state_axis(ax, self._models[model]["n_layers"])
        legend_below(figure, axes[0, 1])
        caption = (
            "Left: the cosine of a token's state with its own embedding. Right: how often that "
            "embedding is the nearest candidate, after a map that was fitted on other texts."
        )
        return Chart("rotation", figure, caption)

    def _anisotropy(self) -> Chart:
        figure, [[left, right]] = new_figure(1, 2, height=3.7)
        self._lines(left, self._tables["anisotropy"], "without_sinks")
        self._lines(left, self._tables["anisotropy"], "anisotropy", dashed=True)
        left.set(title="Anisotropy", ylabel="mean cosine between tokens")
        self._both_ways(right, self._tables["rogue_dimensions"].query("rank == 1"), "share")
        right.set(title="Rogue dimensions", ylabel="largest share of one dimension")
        self._legend(figure, _SINKS)
        caption = "How alike unrelated tokens are, and how much of that one dimension supplies."
        return Chart("anisotropy", figure, caption)

    def _norms(self) -> Chart:
        figure, [[left, right]] = new_figure(1, 2, height=3.7)
        norms = self._tables["norms"].eval("later = 100 * n_later_sinks / n")
        self._lines(left, norms, "without_sinks")
        self._lines(left, norms, "sink_norm", dashed=True)
        left.set(title="Norms", ylabel="mean norm", yscale="log")
        self._lines(right, norms, "later", dashed=True)
        right.set(title="Sinks after position 0", ylabel="% of tokens")
        right.set_ylim(0, max(1.0, 1.1 * norms["later"].max()))
        self._legend(figure, ("ordinary tokens", "sinks"))
        caption = "A sink is at position 0, or has over five times its sequence's median norm."
        return Chart("attention_sinks", figure, caption)

    def _contextuality(self) -> Chart:
        figure, axes = new_figure(2, 3, sharex=True)
        table = self._tables["contextuality"]
        for (top, bottom), (measure, title) in zip(axes.T, MEASURES.items(), strict=True):
            self._both_ways(top, table[table["measure"] == measure], "value")
            self._both_ways(bottom, table[table["measure"] == measure], "minus_baseline")
            top.set(title=title, xlabel="")
        axes[0, 0].set_ylabel("raw")
        axes[1, 0].set_ylabel("minus that of random tokens")
        self._legend(figure, _SINKS)
        caption = (
            "Ethayarajh's measures: a word against itself in other sequences, tokens against their "
            "sequence's mean, and the share of a word's occurrences that one vector explains."
        )
        return Chart("contextuality", figure, caption)

    def _identity(self) -> Chart:
        figure, [[left, right]] = new_figure(1, 2, height=3.7)
        self._both_ways(left, self._tables["identity"], "identity")
        left.set(title="Identity", ylabel="mean cosine with own embedding")
        overall = self._tables["half_life"].query("by == 'all'")
        self._lines(right, self._cumulative(overall), "reached", dashed=True)
        right.set(title="Half-life", ylabel="share of tokens past it", ylim=(0, 1.03))
        self._legend(figure, _SINKS)
        return Chart("corpus_identity", figure, "How fast tokens leave their embeddings behind.")

    def _half_life_breakdowns(self) -> Chart:
        table = self._tables["half_life"]
        shown = [by for by in _BREAKDOWNS if (table["by"] == by).any()]
        figure, axes = new_figure(
            len(self._models), len(shown), height=4 * len(self._models), sharey=True
        )
        for row, (model, about) in zip(axes, self._models.items(), strict=True):
            for ax, by in zip(row, shown, strict=True):
                groups = table[(table["model"] == model) & (table["by"] == by)]
                for index, (group, rows) in enumerate(groups.groupby("group", sort=False)):
                    shade = 0.9 * index / max(groups["group"].nunique() - 1, 1)
                    ink = color(index) if by == "piece" else colormaps["viridis"](shade)
                    curve, name = self._cumulative(rows), group_name(by, str(group))
                    ax.plot(curve["state"], curve["reached"], "o-", color=ink, label=name)
                state_axis(ax, about["n_layers"])
                ax.set(title=_BREAKDOWNS[by], ylim=(0, 1.03))
                legend_under(ax)
            row[0].set_ylabel(f"{label(model, 32)}\nshare past half-life")
        caption = (
            "The share of tokens whose identity has fallen below the threshold by each state. "
            "Frequency counts occurrences in this corpus; the three breakdowns are confounded."
        )
        return Chart("half_life", figure, caption)

    def _context(self) -> Chart:
        figure, [axes] = new_figure(1, 3, height=3.7, sharey=True)
        for ax, (column, title) in zip(axes, _CONTEXTS.items(), strict=True):
            self._lines(ax, self._tables["context"], column)
            self._lines(ax, self._tables["context"], "identity", dashed=True)
            ax.set_title(title)
        axes[0].set_ylabel("mean cosine")
        self._legend(figure, ("context", "identity"))
        caption = "One word in two texts, without sinks. Context dominates where the lines cross."
        return Chart("corpus_context", figure, caption)

    def _cumulative(self, shares: pd.DataFrame) -> pd.DataFrame:
        """At every state that was measured, also those where no token has its half-life."""
        states = self._tables["norms"][["model", "state", "depth"]]
        states = states[states["model"].isin(shares["model"])]
        found = shares.dropna(subset="state").astype({"state": np.int64})
        full = states.merge(found[["model", "state", "share"]], how="left").fillna({"share": 0.0})
        return full.assign(reached=full.groupby("model")["share"].cumsum())

    def _both_ways(self, ax: Axes, table: pd.DataFrame, column: str) -> None:
        self._lines(ax, table[table["sinks"] == "excluded"], column)
        self._lines(ax, table[table["sinks"] == "included"], column, dashed=True)

    def _lines(self, ax: Axes, table: pd.DataFrame, column: str, dashed: bool = False) -> None:
        look: dict[str, Any] = {"linestyle": "--", "linewidth": 1.2} if dashed else {"marker": "o"}
        for index, (model, about) in enumerate(self._models.items()):
            rows = table[table["model"] == model]
            x = rows[self._x]
            if self._x == "depth":
                x = x.mask(rows["state"] > about["n_layers"], NORM_DEPTH)
            ax.plot(x, rows[column], color=color(index), **look)
        if self._x == "depth":
            depth_axis(ax)
        elif not dashed or len(ax.lines) == 1:
            state_axis(ax, next(iter(self._models.values()))["n_layers"])

    def _legend(self, figure: Figure, styles: tuple[str, str]) -> None:
        handles = [
            Line2D([], [], color=color(i), label=label(m)) for i, m in enumerate(self._models)
        ]
        handles.append(Line2D([], [], color=GREY, marker="o", label=styles[0]))
        handles.append(Line2D([], [], color=GREY, linestyle="--", linewidth=1.2, label=styles[1]))
        figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 5))


def group_name(by: str, group: str) -> str:
    """Bins are stored as their lowest value."""
    if by not in ("frequency", "position"):
        return group
    low = int(group)
    high = low * (10 if by == "frequency" else 2) - 1
    return f"{low:,}–{high:,}" if high > low else group
