"""Figures of a drift study's geometry: separation, identity, context and the trajectories."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from lenstap.core.statistics import ALPHA
from lenstap.report.page import Chart
from lenstap.report.pages.drift_view import (
    MOST_WORDS,
    UNLABELLED,
    DriftView,
    featured_words,
    sense_colors,
    senses_of,
    which_words,
)
from lenstap.report.style import COLORS, GREY, color, label, legend_below, legend_under, new_figure

_MOST_PATHS = 60
_MOST_NAMED = 4
_METRICS = {
    (0, 0): ("cosine", "Cosine separation", "cosine within − between"),
    (0, 1): ("euclidean", "Euclidean separation", "distance between − within"),
    (1, 1): ("unit_euclidean", "Euclidean separation at unit length", "distance between − within"),
}


def separation_chart(view: DriftView) -> Chart | None:
    separation = view.tables["separation"].dropna(subset="separation")
    if separation.empty:
        return None
    words, sense = list(separation["word"].unique()), view.sense
    # With a handful of texts the interval dwarfs the curve, and would flatten it.
    widest = (view.cosine["high"] - view.cosine["low"]).max()
    banded = widest <= 1.5 * view.cosine["separation"].abs().max()
    figure, axes = new_figure(2, 2)
    for place, (metric, title, meaning) in _METRICS.items():
        ax, rows = axes[place], separation[separation["metric"] == metric]
        ax.axhline(0, color=GREY, linewidth=0.8)
        if len(words) > MOST_WORDS:
            _spread(ax, rows, "separation", COLORS[0], f"mean of {len(words)} words")
        else:
            for index, word in enumerate(words):
                own = rows[rows["word"] == word]
                shade = color(index) if words[1:] else "black"
                _draw_separation(ax, own, shade, _compared(view, word), banded)
        ax.set(title=title, ylabel=meaning)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    _draw_norms(axes[1, 0], view, words)
    for ax in axes.flat:
        view.depth_axis(ax)
    reading = f"A dot is filled where it beats shuffled {sense}s (p < {ALPHA})."
    if len(words) > MOST_WORDS:
        reading = "Bands hold the middle half of the words."
    elif banded:
        reading += " Bands are 95% intervals over texts."
    else:
        reading += (
            " The 95% intervals are wider than the curves are high, or undefined, and are not "
            "drawn; separation.csv has them."
        )
    caption = f"Above zero, texts of one {sense} are closer than texts of two. {reading}"
    return Chart("drift_separation", figure, caption)


def _compared(view: DriftView, word: str) -> str:
    senses = [label(s, 16) for s in sense_colors(view.tables["summary"], word) if s != UNLABELLED]
    which = " against ".join(senses) if len(senses) == 2 else f"{len(senses)} {view.sense}s"
    return f"{label(word, 16)}: {which}" if view.marked else which


def _draw_separation(ax: Axes, rows: pd.DataFrame, shade: str, name: str, banded: bool) -> None:
    ax.plot(rows["state"], rows["separation"], color=shade, label=name)
    fill = np.where((rows["p"] < ALPHA) & (rows["separation"] > 0), shade, "white")
    ax.scatter(rows["state"], rows["separation"], 22, facecolors=fill, edgecolors=shade, zorder=3)
    if banded:
        ax.fill_between(rows["state"], rows["low"], rows["high"], facecolor=shade, alpha=0.12)


def _draw_norms(ax: Axes, view: DriftView, words: list[str]) -> None:
    norms = view.tables["norms"]
    if len(words) == 1:
        own = norms[norms["word"] == words[0]]
        colors = sense_colors(view.tables["summary"], words[0])
        for index, (sense, shade) in enumerate(colors.items()):
            rows = own[senses_of(own) == sense]
            style = "s--" if index % 2 else "o-"
            ax.plot(rows["state"], rows["norm"], style, color=shade, label=label(sense))
    else:
        _spread(ax, norms, "norm", COLORS[0], f"mean of the {view.sense}s")
    ax.set(title="Length of the state", ylabel="mean norm")
    legend_under(ax)


def identity_chart(view: DriftView) -> Chart | None:
    tables, threshold = view.tables, view.manifest["threshold"]
    identity = tables["identity"]
    if identity[["identity", "context"]].isna().all(axis=None):
        return None
    words = list(identity["word"].unique())
    rows, columns = _grid(1 if len(words) > MOST_WORDS else len(words))
    figure, axes = new_figure(rows, columns, height=4 * rows, sharey=True)
    if len(words) > MOST_WORDS:
        _spread(axes[0, 0], identity, "identity", COLORS[0], "identity")
        _spread(axes[0, 0], identity, "context", "black", "context")
        axes[0, 0].set_title(f"{len(words)} words: mean and middle half of the contexts")
    else:
        for ax, word in zip(axes.flat, words, strict=False):
            own = identity[identity["word"] == word]
            draw_identity(ax, own, "state", sense_colors(tables["summary"], word))
            ax.set_title(label(word) if view.marked else "The last token")
    for ax in axes.flat:
        ax.axhline(threshold, color=GREY, linestyle=":", linewidth=1, label="half-life threshold")
        ax.set_ylabel("cosine")
        legend_under(ax)
        view.depth_axis(ax)
    caption = (
        f"Identity is the cosine between the state of {view.word} and its own embedding. Context "
        f"is the cosine between its states in different texts (of different {view.sense}s, if any)."
    )
    return Chart("drift_identity", figure, caption)


def draw_identity(ax: Axes, rows: pd.DataFrame, x: str, colors: Mapping[str, str]) -> None:
    """One word's identity for each sense, under its context."""
    context = rows.groupby(x)["context"].mean()
    if context.notna().any():
        ax.plot(context, "s-", color="black", label="context")
    for index, (sense, shade) in enumerate(colors.items()):
        curve = rows[senses_of(rows) == sense].groupby(x)["identity"].mean()
        name = "identity" if sense == UNLABELLED else f"identity: {label(sense, 24)}"
        ax.plot(curve, "o--" if index % 2 else "o-", color=shade, label=name)


def adjusted_chart(view: DriftView) -> Chart | None:
    tables, cosine = view.tables, view.cosine
    means = tables["identity"].groupby("state").mean(numeric_only=True)
    if means["context_adjusted"].isna().all():
        return None
    figure, axes = new_figure(1, 1 if cosine.empty else 2)
    forms = {"raw": "o-", "adjusted": "s-", "z-scored": "^-"}
    panels = [(means, ("context", "context_adjusted", "context_z_scored"), "Context")]
    if not cosine.empty:
        by_state = cosine.groupby("state").mean(numeric_only=True)
        panels.append((by_state, ("separation", "adjusted", "z_scored"), "Cosine separation"))
    for ax, (table, columns, title) in zip(axes.flat, panels, strict=True):
        for (form, style), column in zip(forms.items(), columns, strict=True):
            ax.plot(table[column], style, label=form)
        ax.set(title=title, ylabel="mean")
        view.depth_axis(ax)
    baseline = tables["baseline"]
    axes[0, 0].plot(baseline["state"], baseline["anisotropy"], ":", c=GREY, label="anisotropy")
    axes[0, 0].plot(means["identity"], "--", color=GREY, label="identity")
    legend_below(figure, axes[0, 0])
    caption = (
        "Anisotropy is the cosine between unrelated tokens. Adjusted cosines are rescaled so that "
        "it counts as 0, and z-scored ones standardise each dimension first. The baseline is "
        f"{view.manifest['baseline']}."
    )
    return Chart("drift_adjusted", figure, caption)


def trajectory_chart(view: DriftView) -> Chart | None:
    tables = view.tables
    if "projection" not in tables:
        return None
    projection = tables["projection"]
    words = featured_words(projection)
    figure, axes = new_figure(len(words), 2, width=10.5, height=0.3 + 3.9 * len(words))
    for (whole, apart), word in zip(axes, words, strict=True):
        own, colors = projection[projection["word"] == word], sense_colors(tables["summary"], word)
        name = label(word, 20) if view.marked else "The last token"
        for ax, prefix, title in ((whole, "", "path through depth"), (apart, "apart_", "apart")):
            _draw_paths(ax, own, prefix, colors, view)
            title = "less each state's mean" if prefix else f"{name}: {title}"
            ax.set_title(f"{title} ({own[f'{prefix}variance_shown'].iloc[0]:.0%} of variance)")
            ax.set(xlabel="first principal component", ylabel="second principal component")
            ax.grid(False)
            ax.margins(0.1)
        legend_under(whole)
    caption = (
        "Each line is one text, from its embedding (ring) to the final state (arrowhead), numbered "
        "by state. Left: the direction of the state, which moves alike in all texts. Right: how "
        f"each text departs from the others, with each {view.sense}'s mean in bold. The axes were "
        f"found without the {view.sense}s.{which_words(projection)}"
    )
    return Chart("drift_trajectories", figure, caption)


def _draw_paths(
    ax: Axes, rows: pd.DataFrame, prefix: str, colors: Mapping[str, str], view: DriftView
) -> None:
    last = view.n_layers + 1
    columns = [f"{prefix}x", f"{prefix}y"]
    labelled = range(0, last + 1, math.ceil(last / 14))
    for sense, shade in colors.items():
        own = rows[senses_of(rows) == sense]
        if own.empty:
            continue
        paths = own[columns].to_numpy().reshape(-1, last + 1, 2)
        shown = paths[: max(_MOST_PATHS // len(colors), 1)]
        for name, path in zip(own["id"].unique(), shown, strict=False):
            ax.plot(*path.T, ".-", c=shade, lw=0.9, ms=3, alpha=0.55 if len(shown) < 10 else 0.25)
            if prefix and 1 < len(paths) <= _MOST_NAMED:
                tip = tuple(path[np.argmax(np.hypot(*path.T))])
                offset = (0, 5 if tip[1] > 0 else -11)
                note = ax.annotate(label(name, 16), tip, offset, textcoords="offset points")
                note.set(ha="center", color=shade, size=8)
        mean = paths.mean(0)
        ax.plot(*mean[:-1].T, "o-", color=shade, linewidth=2.2, label=label(sense, 24), zorder=3)
        arrow = {"arrowstyle": "-|>", "color": shade, "lw": 2.2, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", tuple(mean[-1]), tuple(mean[-2]), arrowprops=arrow)
        ax.plot(*mean[0], "o", mfc="white", mec=shade, mew=1.5, markersize=9, zorder=4)
        if prefix:
            far = int(np.argmax(np.hypot(*mean.T)))
            _number(ax, str(far), mean[far])
    if not prefix:
        centre = rows.groupby("state")[columns].mean().to_numpy()
        room, placed = np.ptp(centre, axis=0).max() / 25, centre[:0]
        for state in dict.fromkeys([0, last, *labelled]):
            if (np.hypot(*(placed - centre[state]).T) > room).all():
                placed = np.vstack([placed, centre[state]])
                _number(ax, str(state), centre[state])


def _number(ax: Axes, name: str, point: "np.ndarray") -> None:
    ax.annotate(name, tuple(point), (7, 5), textcoords="offset points", size=8.5, zorder=5)


def _spread(ax: Axes, rows: pd.DataFrame, column: str, shade: str, name: str) -> None:
    values = rows.groupby("state")[column]
    ax.plot(values.mean(), "o-", color=shade, label=name)
    low, high = values.quantile(0.25), values.quantile(0.75)
    ax.fill_between(low.index, low, high, facecolor=shade, alpha=0.12)


def _grid(panels: int) -> tuple[int, int]:
    return (2, 2) if panels == 4 else (1, panels)
