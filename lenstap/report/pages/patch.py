"""A sweep: where patching moves the metric."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import heat_map, new_figure

_SITES = {
    "resid_pre": "the residual stream entering a block",
    "resid_post": "the residual stream leaving a block",
    "attn_out": "attention outputs",
    "mlp_out": "MLP outputs",
    "head": "attention heads",
}
_METRICS = {"logit_diff": "logit difference", "kl": "KL divergence"}
_AXES = ("layer", "head", "position")
_MOST_ROWS = 40


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    cells, denoise = tables["patching"], manifest["direction"] == "denoise"
    metric = _METRICS.get(manifest["metric"], "metric")
    has_gap = cells.recovery.notna().any()
    if has_gap:
        shown = cells.recovery if denoise else 1 - cells.recovery
        meaning = f"share of the gap {'restored' if denoise else 'lost'}"
    else:
        shown, meaning = cells.effect, f"change in the {metric}"
    cells = cells.assign(shown=shown)
    ranked = cells.sort_values("shown", key=abs, ascending=False, kind="stable")
    axes = [axis for axis in _AXES if axis in cells]
    columns = [*axes, *(["token"] if "token" in cells else [])]
    columns += ["recovery", "recovery_low", "recovery_high", "effect", "n"]
    return Page(
        f"Patching {_SITES[manifest['site']]}",
        _findings(ranked.dropna(subset="shown"), axes, metric, denoise, has_gap),
        [_heat_map(cells, meaning)],
        [Table("Largest effects", ranked[columns].head(10), "Intervals are 95%, over pairs.")],
    )


def _findings(
    ranked: pd.DataFrame, axes: list[str], metric: str, denoise: bool, has_gap: bool
) -> list[str]:
    if not has_gap:
        if ranked.empty:
            return [f"The {metric} is not finite on some prompts, so there is no result."]
        return [f"The clean and corrupt prompts have the same {metric}, so there is no gap."]

    def place(cell: Any) -> str:
        token = f" ({cell.token!r})" if "token" in cell else ""
        few = f", in the {int(cell.n)} pair(s) that long," if cell.n < ranked.n.max() else ""
        return ", ".join(f"{axis} {int(cell[axis])}" for axis in axes) + token + few

    most, least = (ranked.loc[at] for at in (ranked.shown.idxmax(), ranked.shown.idxmin()))
    findings = [
        f"Patching {place(most)} {'restores' if denoise else 'removes'} the most: "
        f"{most.shown:.0%} of the gap in {metric}, which is {most.clean:.3g} on the clean prompts "
        f"and {most.corrupt:.3g} on the corrupt ones.",
        f"{(ranked.shown.abs() >= 0.1).sum()} of {len(ranked)} cells move it by a tenth of the "
        "gap or more.",
    ]
    if least.shown <= -0.1:
        findings.append(f"Patching {place(least)} works the other way, by {-least.shown:.0%}.")
    return findings


def _heat_map(cells: pd.DataFrame, meaning: str) -> Chart:
    caption = f"The {meaning} when one cell is patched."
    rows, row_label = cells.layer, "layer"
    if "position" in cells and "head" in cells:
        rows, row_label = cells.layer.astype(str) + "." + cells["head"].astype(str), "layer.head"
        strongest = cells.shown.abs().groupby(rows).max().nlargest(_MOST_ROWS).index
        cells = cells[rows.isin(strongest)]
        caption += f" The {len(strongest)} heads with the largest effects are shown."
    if "position" in cells:
        columns = cells.position.astype(str) + " " + cells.token.astype(str)
        column_label = "position, and one clean prompt's token there"
    elif "head" in cells:
        columns, column_label = cells["head"], "head"
    else:
        columns, column_label = pd.Series("all", cells.index), "position"
    grid = cells.assign(row=rows, column=columns).pivot_table(
        "shown", "row", "column", sort=False, dropna=False
    )
    figure, axes = new_figure(height=max(4.2, 1.5 + 0.16 * min(len(grid), _MOST_ROWS)))
    heat_map(axes[0, 0], grid, rows=list(grid.index), columns=list(grid), value_label=meaning)
    axes[0, 0].set(xlabel=column_label, ylabel=row_label)
    return Chart("patching", figure, caption)
