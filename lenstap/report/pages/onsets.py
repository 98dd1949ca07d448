"""When, in training, a distinction becomes separated and when it becomes used."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from lenstap.report.page import Chart
from lenstap.report.style import GREY, color, label, new_figure

_STAGES = {"not separated": "#E6E9ED", "separated": color(5), "separated and used": color(1)}
_MOST_FINDINGS = 3


def onset_table(table: pd.DataFrame) -> pd.DataFrame:
    """For each word, the step from which some state is separated, or used, at every measurement."""
    rows = [
        (word, _onset(own, "separated"), _onset(own, "used"))
        for word, own in _tested(table).groupby("word", sort=False)
    ]
    onsets = pd.DataFrame(rows, columns=["word", "separated", "used"])
    return onsets.astype({"separated": "Int64", "used": "Int64"})


def onset_findings(table: pd.DataFrame, noun: str) -> Iterator[str]:
    first, last = table["step"].min(), table["step"].max()

    def since(step: int) -> str:
        return f"from step {step:,} on{' (the first measured)' if step == first else ''}"

    for word, separated, used in onset_table(table)[:_MOST_FINDINGS].itertuples(index=False):
        what = f"the senses of {word!r}" if noun == "sense" else "the labels"
        if pd.isna(separated):
            yield f"Cosine does not separate {what} at the last measurement, step {last:,}."
        elif pd.isna(used):
            yield (
                f"The model separates {what} {since(separated)}, but at step {last:,} it "
                "has not been shown to use that."
            )
        else:
            yield (f"The model separates {what} {since(separated)}, and uses that {since(used)}.")
    yield (
        f"Separated means that contexts of one {noun} lie closer together than chance. Used means "
        f"that copying what separates them from a context of another {noun} (the donor) moves the "
        f"prediction towards the donor's {noun}."
    )


def onset_chart(table: pd.DataFrame, noun: str, most_words: int) -> Chart:
    words = list(_tested(table).groupby("word", sort=False))[:most_words]
    figure, axes = new_figure(len(words), 3, height=0.8 + 3.0 * len(words))
    for (stages, apart, moved), (word, own) in zip(axes, words, strict=True):
        _draw_stages(stages, own)
        stages.set_title(label(f"{word!r}: by state" if noun == "sense" else "By state"))
        _draw_largest(apart, own, "separation", "separated", color(0))
        apart.set(title="Separated", ylabel="largest separation")
        inside = own[~own["by_construction"].astype(bool)]
        _draw_largest(moved, inside, "effect", "used", color(1))
        moved.set(title="Used", ylabel="largest effect of a patch, in logits")
    handles = [Patch(color=shade, label=stage) for stage, shade in _STAGES.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    caption = (
        "Each curve follows the state where it is largest. Filled points passed their test, and "
        "the dashed line is the step from which all do. The last states feed the output directly, "
        "so they never count as used."
    )
    return Chart("separated_and_used", figure, caption)


def _tested(table: pd.DataFrame) -> pd.DataFrame:
    return table.dropna(subset="verdict").astype({"separated": bool, "used": bool})


def _onset(own: pd.DataFrame, column: str) -> int | None:
    holds = own.groupby("step")[column].any()
    ever_after = holds[::-1].cummin()
    return int(ever_after[ever_after].index.min()) if ever_after.any() else None


def _draw_stages(ax: Axes, own: pd.DataFrame) -> None:
    stage = own.assign(stage=np.where(own["used"], 2, own["separated"].astype(int)))
    grid = stage.pivot(index="state", columns="step", values="stage")
    shades = ListedColormap(list(_STAGES.values()))
    ax.pcolormesh(
        _edges(grid.columns), _edges(grid.index), grid, cmap=shades, vmin=-0.5, vmax=2.5, ec="white"
    )
    ax.grid(False)
    ax.set(xlabel="step", ylabel="state")
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))


def _edges(centres: pd.Index) -> list[float]:
    gaps = np.diff(centres) if len(centres) > 1 else [1]
    around = np.array([centres[0] - gaps[0], *centres, centres[-1] + gaps[-1]])
    return list((around[1:] + around[:-1]) / 2)


def _draw_largest(ax: Axes, own: pd.DataFrame, value: str, test: str, shade: str) -> None:
    by_step = own.groupby("step")
    largest, passed = by_step[value].max(), by_step[test].any()
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.plot(largest.index, largest, color=shade, marker="o", markerfacecolor="white")
    ax.plot(largest.index[passed], largest[passed], color=shade, marker="o", linestyle="")
    if (onset := _onset(own, test)) is not None:
        ax.axvline(onset, color=GREY, linestyle="--")
    ax.set_xlabel("step")
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
