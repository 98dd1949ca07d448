"""The one look of every figure. Nothing here touches pyplot or outlasts a report."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, rcsetup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.transforms import ScaledTranslation
from numpy.typing import ArrayLike, NDArray

from lenstap.report.text import printable, shortened, spelled_out

#: Okabe and Ito's palette, which stays distinct under the common colour blindnesses.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#B8AE1E")
#: For controls, baselines and whatever else should recede.
GREY = "#8A919C"
_INK, _RULE = "#1F2933", "#E6E9ED"
_FONT = "DejaVu Sans"  # Ships with matplotlib.
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans Devanagari",
    "Noto Sans Thai",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
    "Nirmala UI",
)
_MOST_TICKS = 40
_STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": _INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "font.size": 9.5,
    "grid.color": _RULE,
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "lines.linewidth": 1.8,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    "savefig.dpi": 150,
    "svg.hashsalt": "lenstap",
    "text.color": _INK,
    "xtick.color": GREY,
    "xtick.labelcolor": _INK,
    "xtick.labelsize": 8.5,
    "ytick.color": GREY,
    "ytick.labelcolor": _INK,
    "ytick.labelsize": 8.5,
}


@contextmanager
def styled() -> Iterator[None]:
    """Our style in place of the user's, which comes back afterwards. Pages are drawn in this."""
    cycle = rcsetup.cycler(color=COLORS)
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        settings: Any = _STYLE | {"axes.prop_cycle": cycle, "font.family": list(_fonts())}
        matplotlib.rcParams.update(settings)
        yield


def new_figure(
    rows: int = 1,
    cols: int = 1,
    *,
    width: float | None = None,
    height: float | None = None,
    **layout: Any,
) -> tuple[Figure, NDArray[Any]]:
    """A figure and its axes as [rows, cols]. Sizes are in inches; `layout` goes to `subplots`."""
    size = (width or (7.5 if cols == 1 else min(4.8 * cols, 11.5)), height or 0.4 + 3.0 * rows)
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, cols, squeeze=False, **layout)


def legend_below(figure: Figure, *axes: Axes) -> None:
    """One legend for these axes, outside them, so that it covers no curve."""
    keys = {
        name: handle
        for ax in axes
        for handle, name in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if keys:
        fitting = int(figure.get_figwidth() / (0.7 + 0.07 * max(map(len, keys))))
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=max(fitting, 1))


def legend_under(ax: Axes) -> None:
    """For a panel whose curves are its own: a legend under its axis label."""
    if names := ax.get_legend_handles_labels()[1]:
        below = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
        columns = 3 if max(map(len, names)) < 14 else 2
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, ncols=columns)


def color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def label(text: object, width: int = 40) -> str:
    """Users' text for a title, tick or legend: never mathematics, and never an empty box."""
    drawn = "".join(
        char if ord(char) in _glyphs() else spelled_out(char)
        for char in shortened(printable(text), width)
    ).replace("$", r"\$")
    # A legend leaves out labels that start with an underscore.
    return f"\u200b{drawn}" if drawn.startswith("_") else drawn


def state_axis(ax: Axes, n_layers: int) -> None:
    """Label x with the L + 2 states, and shade the last step, which is the final norm."""
    last = n_layers + 1
    step = math.ceil(last / 14)
    inner = [state for state in range(step, last, step) if last - state >= step]
    ax.set_xticks([0, *inner, last], ["0", *map(str, inner), str(last)])
    ax.set_xlim(-0.4, last + 0.4)
    ax.axvspan(last - 0.5, last + 0.4, color=_RULE, alpha=0.6, linewidth=0, zorder=0)
    ax.set_xlabel(f"state (0: embedding, {last}: after the final norm)")


def heat_map(
    ax: Axes,
    values: ArrayLike,
    *,
    rows: Sequence[object],
    columns: Sequence[object],
    value_label: str,
    diverging: bool = True,
    limits: tuple[float, float] | None = None,
    annotate: str | None = None,
) -> AxesImage:
    """Draw [rows, columns] with a colour bar. Missing cells are grey.

    A diverging map is white at zero. `annotate` is a format, such as ".2f", for each cell.
    """
    grid = np.ma.masked_invalid(np.asarray(values, dtype=float))
    if limits is None and diverging:
        reach = float(np.abs(grid.filled(0)).max(initial=0)) or 1.0
        limits = (-reach, reach)
    colors = matplotlib.colormaps["RdBu" if diverging else "Blues"].with_extremes(bad="#D5D9DE")
    image = ax.imshow(grid, cmap=colors, aspect="auto", interpolation="nearest")
    if limits is not None:
        image.set_clim(*limits)
    ax.grid(False)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    _name_ticks(ax.yaxis, rows)
    crowded = max((len(str(name)) for name in columns), default=0) > 3
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    _name_ticks(ax.xaxis, columns, **slant)
    ax.figure.colorbar(image, ax=ax, label=value_label, aspect=30, pad=0.02).outline.set_visible(
        False
    )
    if annotate is not None:
        for row, column in np.argwhere(np.isfinite(grid.data)):
            value = grid[row, column]
            dark = sum(colors(image.norm(value))[:3]) < 1.5
            ink = "white" if dark else _INK
            ax.text(column, row, format(value, annotate), ha="center", va="center", size=8, c=ink)
    return image


def _name_ticks(axis: Axis, names: Sequence[object], **text: Any) -> None:
    step = math.ceil(len(names) / _MOST_TICKS) or 1
    axis.set_ticks(range(0, len(names), step), [label(n, 32) for n in list(names)[::step]], **text)


@cache
def _fonts() -> tuple[str, ...]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return (_FONT, *(name for name in _FALLBACK_FONTS if name in installed))


@cache
def _glyphs() -> frozenset[int]:
    """What both weights can draw, since titles are bold."""

    def covered(weight: str) -> set[int]:
        fonts = [font_manager.FontProperties(family=[name], weight=weight) for name in _fonts()]
        files = [font_manager.get_font(font_manager.findfont(font)) for font in fonts]
        return {code for file in files for code in file.get_charmap()}

    return frozenset(covered("normal") & covered("bold"))
