"""Figures of a drift study's geometry: separation, identity, context and the trajectories."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from lenstap.report.page import Chart
from lenstap.report.style import COLORS, GREY, color, label, new_figure, state_axis

Tables = Mapping[str, pd.DataFrame]

#: Beyond this many words, a figure shows their mean, or only the first of them.
MOST_WORDS = 4
_MOST_PATHS = 60
_MOST_NAMED = 4
_UNLABELLED = "no sense given"
_METRICS = {
    (0, 0): ("cosine", "Cosine separation", "within − between"),
    (0, 1): ("euclidean", "Euclidean separation", "between − within"),
    (1, 1): ("unit_euclidean", "Euclidean separation at unit length", "between − within"),
}


def sense_colors(summary: pd.DataFrame, word: str) -> dict[str, str]:
    """The same in every figure."""
    senses = senses_of(summary[summary["word"] == word]).unique()
    return {sense: color(index) for index, sense in enumerate(senses)}


def senses_of(table: pd.DataFrame) -> "pd.Series[str]":
    return table["sense"].astype(object).fillna(_UNLABELLED)


def featured_words(table: pd.DataFrame) -> list[str]:
    """Those with the most rows, and among equals the first."""
    sizes = table.groupby("word", sort=False).size()
    return list(sizes.sort_values(ascending=False, kind="stable").index[:MOST_WORDS])


def which_words(table: pd.DataFrame) -> str:
    count = table["word"].nunique()
    return f" {MOST_WORDS} of the {count} words are shown." if count > MOST_WORDS else ""


def separation_chart(tables: Tables, n_layers: int) -> Chart | None:
    separation = tables["separation"].dropna(subset="separation")
    if separation.empty:
        return None
    words = list(separation["word"].unique())
    figure, axes = new_figure(2, 2)
    for place, (metric, title, meaning) in _METRICS.items():
        ax, rows = axes[place], separation[separation["metric"] == metric]
        ax.axhline(0, color=GREY, linewidth=0.8)
        if len(words) > MOST_WORDS:
            _spread(ax, rows, "separation", COLORS[0], f"mean of {len(words)} words")
        else:
            for index, word in enumerate(words):
                own = rows[rows["word"] == word]
                ax.plot(own["state"], own["separation"], "o-", c=color(index), label=label(word))
                # With a handful of contexts the interval dwarfs the curve, and must not flatten it.
                ax.autoscale_view()
            low, high = ax.get_ylim()
            for index, word in enumerate(words):
                own = rows[rows["word"] == word]
                ax.fill_between(own["state"], own["low"], own["high"], fc=color(index), alpha=0.12)
            reach = (high - low) / 3
            ax.set_ylim(max(ax.get_ylim()[0], low - reach), min(ax.get_ylim()[1], high + reach))
        ax.set(title=title, ylabel=meaning)
    axes[0, 0].legend()
    norms, ax = tables["norms"], axes[1, 0]
    if len(words) == 1:
        own = norms[norms["word"] == words[0]]
        for index, (sense, shade) in enumerate(sense_colors(tables["summary"], words[0]).items()):
            rows = own[senses_of(own) == sense]
            style = "s--" if index % 2 else "o-"
            ax.plot(rows["state"], rows["norm"], style, color=shade, label=label(sense))
    else:
        _spread(ax, norms, "norm", COLORS[0], "mean of the senses")
    ax.set(title="Norm", ylabel="mean length")
    ax.legend()
    for ax in axes.flat:
        state_axis(ax, n_layers)
    band = (
        "Bands hold the middle half of the words."
        if len(words) > MOST_WORDS
        else "Bands are 95% intervals over contexts, and may run past the frame."
    )
    caption = f"Above zero, contexts of one sense are closer than contexts of two. {band}"
    return Chart("drift_separation", figure, caption)


def identity_chart(tables: Tables, n_layers: int, threshold: float) -> Chart:
    identity = tables["identity"]
    words = list(identity["word"].unique())
    figure, axes = new_figure(*_grid(1 if len(words) > MOST_WORDS else len(words)), sharey=True)
    if len(words) > MOST_WORDS:
        _spread(axes[0, 0], identity, "identity", COLORS[0], "identity")
        _spread(axes[0, 0], identity, "context", "black", "context")
        axes[0, 0].set_title(f"{len(words)} words: mean and middle half of the contexts")
    else:
        for ax, word in zip(axes.flat, words, strict=False):
            own = identity[identity["word"] == word]
            draw_identity(ax, own, "state", sense_colors(tables["summary"], word))
            ax.set_title(label(word))
    for ax in axes.flat:
        ax.axhline(threshold, color=GREY, linestyle=":", linewidth=1, label="half-life threshold")
        ax.set_ylabel("cosine")
        ax.legend(loc="center right")
        state_axis(ax, n_layers)
    caption = (
        "Identity is the cosine between a state and the word's own embedding. Context is the "
        "cosine between the word's states in different texts (of different senses, where given)."
    )
    return Chart("drift_identity", figure, caption)


def draw_identity(ax: Axes, rows: pd.DataFrame, x: str, colors: Mapping[str, str]) -> None:
    """One word's identity for each sense, under its context."""
    context = rows.groupby(x)["context"].mean()
    if context.notna().any():
        ax.plot(context, "s-", color="black", label="context")
    for index, (sense, shade) in enumerate(colors.items()):
        curve = rows[senses_of(rows) == sense].groupby(x)["identity"].mean()
        name = "identity" if sense == _UNLABELLED else f"identity: {label(sense, 24)}"
        ax.plot(curve, "o--" if index % 2 else "o-", color=shade, label=name)


def adjusted_chart(tables: Tables, manifest: Mapping[str, object], n_layers: int) -> Chart | None:
    means = tables["identity"].groupby("state").mean(numeric_only=True)
    if means["context_adjusted"].isna().all():
        return None
    cosine = tables["separation"].query("metric == 'cosine'").dropna(subset="separation")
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
        state_axis(ax, n_layers)
    baseline = tables["baseline"]
    axes[0, 0].plot(baseline["state"], baseline["anisotropy"], ":", c=GREY, label="anisotropy")
    axes[0, 0].plot(means["identity"], "--", color=GREY, label="identity")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    caption = (
        "Anisotropy is the cosine between unrelated tokens. Adjusted cosines are rescaled so that "
        "it counts as 0, and z-scored ones standardise each dimension first. The baseline is "
        f"{manifest['baseline']}."
    )
    return Chart("drift_adjusted", figure, caption)


def trajectory_chart(tables: Tables, n_layers: int) -> Chart | None:
    if "projection" not in tables:
        return None
    projection = tables["projection"]
    words = featured_words(projection)
    figure, axes = new_figure(len(words), 2, width=10.5, height=0.3 + 3.9 * len(words))
    for (whole, apart), word in zip(axes, words, strict=True):
        own, colors = projection[projection["word"] == word], sense_colors(tables["summary"], word)
        for ax, prefix, title in ((whole, "", "path through depth"), (apart, "apart_", "apart")):
            _draw_paths(ax, own, prefix, colors, n_layers + 1)
            title = "the same, less each state's mean" if prefix else f"{label(word, 20)}: {title}"
            ax.set_title(f"{title} ({own[f'{prefix}variance_shown'].iloc[0]:.0%} of variance)")
            ax.set(xlabel="first principal component", ylabel="second principal component")
            ax.grid(False)
            ax.margins(0.1)
        whole.legend()
    caption = (
        "Each line is one context, from its embedding (ring) to the final state (arrowhead), with "
        "numbers on the states. Left: the direction of the state, which moves alike in all "
        "contexts. Right: how each context departs from the others, with each sense's mean in "
        f"bold. The axes were found without the senses.{which_words(projection)}"
    )
    return Chart("drift_trajectories", figure, caption)


def _draw_paths(
    ax: Axes, rows: pd.DataFrame, prefix: str, colors: Mapping[str, str], last: int
) -> None:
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
            _number(ax, far, mean[far])
    if not prefix:
        centre = rows.groupby("state")[columns].mean().to_numpy()
        room, placed = np.ptp(centre, axis=0).max() / 25, centre[:0]
        for state in dict.fromkeys([0, last, *labelled]):
            if (np.hypot(*(placed - centre[state]).T) > room).all():
                placed = np.vstack([placed, centre[state]])
                _number(ax, state, centre[state])


def _number(ax: Axes, state: int, point: "np.ndarray") -> None:
    ax.annotate(str(state), tuple(point), (7, 5), textcoords="offset points", size=8.5, zorder=5)


def _spread(ax: Axes, rows: pd.DataFrame, column: str, shade: str, name: str) -> None:
    values = rows.groupby("state")[column]
    ax.plot(values.mean(), "o-", color=shade, label=name)
    low, high = values.quantile(0.25), values.quantile(0.75)
    ax.fill_between(low.index, low, high, facecolor=shade, alpha=0.12)


def _grid(panels: int) -> tuple[int, int]:
    return (2, 2) if panels == 4 else (1, panels)
