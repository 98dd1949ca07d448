"""The report of several models side by side."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from lenstap.report.page import Chart, Page, Table
from lenstap.report.pages.drift_geometry import draw_identity
from lenstap.report.pages.drift_view import featured_words, sense_colors, which_words
from lenstap.report.style import color, label, legend_below, legend_under, new_figure
from lenstap.report.text import in_words

#: Where the state after the final norm is drawn, since it has the depth of the one before it.
NORM_DEPTH = 1.1
_NOTHING = "No model has a separation, a half-life or a cosine between texts to compare."
_MEASURES = {
    "identity": "Identity",
    "context": "Context",
    "context_adjusted": "Context, adjusted for anisotropy",
    "context_z_scored": "Context, z-scored",
    "separation": "Cosine separation",
    "separation_z_scored": "Cosine separation, z-scored",
    "spearman": "Spearman with rated relatedness",
    "pair_accuracy": "Same-sense accuracy",
    "neighbour_accuracy": "Nearest-neighbour accuracy",
}


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    models = tables["models"]
    return Page(
        f"{len(models)} models by relative depth",
        list(_findings(models, manifest.get("marked", True))) or [_NOTHING],
        [_overlay(_placed(tables["by_depth"])), _by_word(_placed(tables["senses_by_depth"]))],
        [Table("Models", models.dropna(axis=1, how="all"), "Depth is the share of blocks passed.")],
    )


def _findings(models: pd.DataFrame, marked: bool) -> Iterator[str]:
    word, senses = ("A word", "Senses") if marked else ("The last token", "Labels")
    for column, opening, measure in (
        ("peak_separation", f"{senses} lie furthest apart", "separation {:.3g}"),
        ("half_life", f"{word} stops resembling its own embedding", "state {:.3g}"),
        ("lowest_context", f"{word} differs most from text to text", "cosine {:.3g}"),
    ):
        known = models.dropna(subset=column)[["model", f"{column}_depth", column]]
        is_separation = column == "peak_separation"
        places = [
            f"{depth:.0%} of the way through {name} ({measure.format(value)})"
            for name, depth, value in known.dropna().to_numpy()
            if value > 0 or not is_separation
        ]
        if not places:
            continue
        doubt = ", which could be chance: each model's own report tests it" * is_separation
        yield f"{opening} {in_words(places)}{doubt}."
        if is_separation:
            noun = senses.lower().removesuffix("s")
            yield f"Separation is how much higher the cosine is within a {noun} than between two."


def _overlay(table: pd.DataFrame) -> Chart:
    measures = [name for name in _MEASURES if name in table and table[name].notna().any()]
    columns = min(len(measures), 2)
    figure, axes = new_figure(-(-len(measures) // columns), columns)
    for ax, measure in zip(axes.flat, measures, strict=False):
        for index, (name, rows) in enumerate(table.groupby("model", sort=False)):
            ax.plot(rows["x"], rows[measure], "o-", color=color(index), label=_short(name))
        ax.set(title=_MEASURES[measure], ylabel="mean over words")
        depth_axis(ax)
    for ax in axes.flat[len(measures) :]:
        ax.remove()
    legend_below(figure, *figure.axes)
    return Chart("models_by_depth", figure, "Each measure against the share of blocks passed.")


def _by_word(table: pd.DataFrame) -> Chart:
    words, models = featured_words(table), table["model"].unique()
    figure, axes = new_figure(len(words), len(models), height=3.8 * len(words), sharey=True)
    for row, word in zip(axes, words, strict=True):
        for ax, model in zip(row, models, strict=True):
            rows = table[(table["word"] == word) & (table["model"] == model)]
            draw_identity(ax, rows, "x", sense_colors(table, word))
            ax.set_title(f"{label(word, 16)} in {_short(model)}")
            depth_axis(ax)
        row[0].set_ylabel("cosine")
        legend_under(row[0])
    caption = f"Identity and context for each word and model.{which_words(table)}"
    return Chart("models_identity", figure, caption)


def _placed(table: pd.DataFrame) -> pd.DataFrame:
    is_last = table["state"] == table.groupby("model")["state"].transform("max")
    return table.assign(x=table["depth"].mask(is_last, NORM_DEPTH))


def depth_axis(ax: Axes) -> None:
    ax.set_xticks([0, 0.25, 0.5, 0.75, 1, NORM_DEPTH], ["0", "0.25", "0.5", "0.75", "1", "norm"])
    ax.set_xlabel("relative depth, then the final norm")


def _short(name: object) -> str:
    return label(str(name).rstrip("/").rpartition("/")[2], 28)
