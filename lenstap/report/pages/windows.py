"""The page of a windowed probe: state against step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from lenstap.report.page import Chart, Page, Table
from lenstap.report.pages.onsets import onset_chart, onset_findings, onset_table
from lenstap.report.style import heat_map, label, new_figure
from lenstap.report.text import is_flat

_MOST_PANELS = 6
_MOST_STEP_TICKS = 8
_NEEDS = {
    "separation": ": it needs two senses or labels, and two contexts that share one",
    "context": ": it needs one word in two texts",
}
_MEANINGS = {
    "identity": "Identity is the cosine between a token's state and its own embedding.",
    "context": "Context is the cosine between one word's states in different texts.",
    "separation": "Separation is how much more alike states are within a label than across labels.",
    "anisotropy": "Anisotropy is the mean cosine between the states of unrelated tokens.",
    "norm": "The norm is the length of a token's state.",
}


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    value, keys = manifest["value"], manifest["keys"]
    table = _by_place(tables["windows"]).astype({value: float})
    if table[value].isna().all():
        return _without_values(table, tables, manifest)
    groups = table.groupby(keys, sort=False) if keys else [((), table)]
    grids = {
        ", ".join(f"{key} {level}" for key, level in zip(keys, levels, strict=True)): (
            rows.pivot(index="state", columns="step", values=value).loc[rows["state"].unique()]
        )
        for levels, rows in groups
    }
    shown = dict(list(grids.items())[:_MOST_PANELS])
    title = f"Drift of {value} in {manifest['model']} over training"
    caption, caveats = "The same contexts were measured at each step shown.", []
    if manifest["steps"] is not None:
        caption = f"Each point covers {manifest['steps']:,} forward calls, from the step shown."
        caveats = ["Each window sees other tokens, so a change of data also moves these values."]
    changes = pd.concat(_changes(grid).assign(of=name) for name, grid in grids.items())
    if len(grids) > len(shown):
        caveats.append(f"The figure shows the first {len(shown)} of {len(grids)} series.")
    changes = changes.reset_index(drop=True)
    named = tuple(changes["change"].abs().dropna().nlargest(1).index)
    findings = _findings(changes, value, table["step"].min(), table["step"].max())
    charts = [_chart(shown, value, manifest["n_layers"], caption)]
    ends = changes if keys else changes.drop(columns="of")
    listed = [Table("First and last window", ends, named=named)]
    if "used" in table and table["verdict"].notna().any():
        noun = "sense" if manifest["marked"] else "label"
        findings = [*onset_findings(table, noun), *findings]
        charts.insert(0, onset_chart(table, noun, _MOST_PANELS))
        listed.insert(0, Table("From which step on", onset_table(table), "Empty means not yet."))
        caveats.append("Each step is tested by itself, so a lone step may pass by chance.")
    return Page(title, findings, charts, listed, caveats)


def _without_values(
    table: pd.DataFrame, tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]
) -> Page:
    """Says why, and shows another measure if there is one."""
    value = manifest["value"]
    why = f"No window has a value of {value} at any state{_NEEDS.get(value, '')}."
    for other in _MEANINGS:
        if other in table and table[other].notna().any():
            instead = page(tables, {**manifest, "value": other})
            return replace(instead, findings=[f"{why} This page shows {other}.", *instead.findings])
    return Page(f"Drift of {value} in {manifest['model']} over training", [why])


def _by_place(table: pd.DataFrame) -> pd.DataFrame:
    """In order. Where there are named sites, their names stand for every `state`."""
    table = table.dropna(subset="site").sort_values("state", kind="stable")
    if table["state"].isna().any():
        return table.assign(state=table["site"])
    return table.astype({"state": int})


def _chart(grids: Mapping[str, pd.DataFrame], value: str, n_layers: int, caption: str) -> Chart:
    figure, axes = new_figure(len(grids), 2, height=0.4 + 3.4 * len(grids))
    for (left, right), (name, grid) in zip(axes, grids.items(), strict=True):
        _draw_map(left, grid, value)
        _draw_lines(right, grid, value, n_layers)
        left.set_title(label(name or value, 60))
    return Chart("state_by_step", figure, caption)


def _draw_map(ax: Axes, grid: pd.DataFrame, value: str) -> None:
    signed = bool(grid.min(axis=None) < 0 < grid.max(axis=None))
    steps, states = list(grid.columns), list(grid.index)
    heat_map(ax, grid, rows=states, columns=steps, value_label=label(value), diverging=signed)
    ticks = range(0, len(steps), -(-len(steps) // _MOST_STEP_TICKS))
    ax.set_xticks(ticks, [f"{steps[tick]:,}" for tick in ticks], rotation=0, ha="center")
    ax.invert_yaxis()
    ax.set(xlabel="step", ylabel="state")


def _draw_lines(ax: Axes, grid: pd.DataFrame, value: str, n_layers: int) -> None:
    numbered = grid.index.dtype.kind == "i"
    shades = ScalarMappable(Normalize(0, n_layers + 1 if numbered else len(grid) - 1), "viridis")
    marker = "o" if grid.shape[1] < 30 else ""
    colors = shades.to_rgba(np.array(grid.index if numbered else range(len(grid))))
    for color, row in zip(colors, grid.to_numpy(), strict=True):
        ax.plot(grid.columns, row, marker=marker, color=color)
    name = "state" if numbered else "site, counted from the bottom of the map"
    ax.figure.colorbar(shades, ax=ax, label=name, aspect=30, ticks=MaxNLocator(integer=True))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.set(xlabel="step", ylabel=label(value))


def _changes(grid: pd.DataFrame) -> pd.DataFrame:
    first, last = grid.iloc[:, 0], grid.iloc[:, -1]
    return pd.DataFrame({"first": first, "last": last, "change": last - first}).reset_index()


def _findings(changes: pd.DataFrame, value: str, first_step: int, last_step: int) -> list[str]:
    if first_step == last_step or changes["change"].isna().all():
        return [f"No state has {value} in both a first and a last window, so no change shows."]
    most = changes.loc[changes["change"].abs().idxmax()]
    place = most["state"] if isinstance(most["state"], str) else f"state {most['state']}"
    where = place + (f" ({most['of']})" if most["of"] else "")
    if most["change"] == 0:
        return [f"At step {last_step:,}, {value} is everywhere as it was at step {first_step:,}."]
    extent = "alike everywhere, as" if is_flat(changes["change"]) else "most"
    finding = (
        f"Between steps {first_step:,} and {last_step:,}, {value} changes {extent} at {where}, "
        f"where it {'rises' if most['change'] > 0 else 'falls'} from {most['first']:.3g} to "
        f"{most['last']:.3g}."
    )
    return [finding, _MEANINGS[value]] if value in _MEANINGS else [finding]
