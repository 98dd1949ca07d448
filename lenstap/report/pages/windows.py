"""The page of a windowed probe: state against step."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import heat_map, label, new_figure

_MOST_PANELS = 6
_MOST_STEP_TICKS = 8


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    value, keys = manifest["value"], manifest["keys"]
    table = tables["windows"].dropna(subset="state").astype({"state": int, value: float})
    groups = table.groupby(keys, sort=False) if keys else [((), table)]
    grids = {
        ", ".join(f"{key} {level}" for key, level in zip(keys, levels, strict=True)): (
            rows.pivot(index="state", columns="step", values=value)
        )
        for levels, rows in groups
    }
    shown = dict(list(grids.items())[:_MOST_PANELS])
    title = f"Drift of {value} in {manifest['model']} over training"
    if not shown or table[value].isna().all():
        return Page(title, [f"No window has a value of {value} at any state."])

    figure, axes = new_figure(len(shown), 2, height=0.4 + 3.4 * len(shown))
    for (left, right), (name, grid) in zip(axes, shown.items(), strict=True):
        _draw_map(left, grid, value)
        _draw_lines(right, grid, value, manifest["n_layers"])
        left.set_title(label(name or value, 60))
    caption, caveats = "The same contexts were measured at each step shown.", []
    if manifest["steps"] is not None:
        caption = f"Each point covers {manifest['steps']:,} forward calls, from the step shown."
        caveats = ["Each window sees other tokens, so a change of data also moves these values."]
    changes = pd.concat(_changes(grid).assign(of=name) for name, grid in grids.items())
    if len(grids) > len(shown):
        caveats.append(f"The figure shows the first {len(shown)} of {len(grids)} series.")
    return Page(
        title,
        [_finding(changes, value, table["step"].min(), table["step"].max())],
        [Chart("state_by_step", figure, caption)],
        [Table("First and last window", changes if keys else changes.drop(columns="of"))],
        caveats,
    )


def _draw_map(ax: Axes, grid: pd.DataFrame, value: str) -> None:
    signed = bool(grid.min(axis=None) < 0 < grid.max(axis=None))
    steps, states = list(grid.columns), list(grid.index)
    heat_map(ax, grid, rows=states, columns=steps, value_label=label(value), diverging=signed)
    ticks = range(0, len(steps), -(-len(steps) // _MOST_STEP_TICKS))
    ax.set_xticks(ticks, [f"{steps[tick]:,}" for tick in ticks], rotation=0, ha="center")
    ax.invert_yaxis()
    ax.set(xlabel="step", ylabel="state")


def _draw_lines(ax: Axes, grid: pd.DataFrame, value: str, n_layers: int) -> None:
    shades = ScalarMappable(Normalize(0, n_layers + 1), "viridis")
    marker = "o" if grid.shape[1] < 30 else ""
    for state, row in zip(grid.index, grid.to_numpy(), strict=True):
        ax.plot(grid.columns, row, marker=marker, color=shades.to_rgba(state))
    ax.figure.colorbar(shades, ax=ax, label="state", aspect=30, ticks=MaxNLocator(integer=True))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.set(xlabel="step", ylabel=label(value))


def _changes(grid: pd.DataFrame) -> pd.DataFrame:
    first, last = grid.iloc[:, 0], grid.iloc[:, -1]
    return pd.DataFrame({"first": first, "last": last, "change": last - first}).reset_index()


def _finding(changes: pd.DataFrame, value: str, first_step: int, last_step: int) -> str:
    known = changes.dropna(subset="change")
    if first_step == last_step or known.empty:
        return f"No state has {value} in both a first and a last window, so no change shows."
    most = known.iloc[int(known["change"].abs().argmax())]
    where = f"state {most['state']}" + (f" ({most['of']})" if most["of"] else "")
    return (
        f"Between steps {first_step:,} and {last_step:,}, {value} changes most at {where}: "
        f"from {most['first']:.3g} to {most['last']:.3g}."
    )
