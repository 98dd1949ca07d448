"""A sweep or a causal trace: where patching moves the metric."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import heat_map, new_figure
from lenstap.report.text import chance_note, is_flat

# Each site in a title, and one cell of it in a sentence.
_SITES = {
    "resid_pre": ("the residual stream entering a block", "state {layer}"),
    "resid_mid": (
        "the residual stream inside a block",
        "the stream between states {layer} and {next}",
    ),
    "resid_post": ("the residual stream leaving a block", "state {next}"),
    "attn_out": ("attention outputs", "the attention output of block {layer}"),
    "mlp_out": ("MLP outputs", "the MLP output of block {layer}"),
    "neurons": ("MLP neurons", "{neuron} of block {layer}"),
    "head": ("attention heads", "head {head} of block {layer}"),
    "q": ("queries", "the queries of head {head} of block {layer}"),
    "k": ("keys", "the keys of head {head} of block {layer}"),
    "v": ("values", "the values of head {head} of block {layer}"),
    "pattern": ("attention patterns", "the attention pattern of head {head} of block {layer}"),
    "router": ("the routers' logits", "{neuron} of the router of block {layer}"),
    "embed": ("the token embeddings", "the embeddings"),
    "final": ("the final state", "the final state"),
    "module": ("a module's output", "{neuron} of {name}"),
    "features": ("an autoencoder's features", "{neuron} of {name}"),
}
#: What a site's `neuron` column counts.
_UNITS = {"router": "logit", "module": "output", "features": "feature"}
METRICS = {
    "logit_diff": "logit difference",
    "prob_diff": "probability difference",
    "prob": "answer's probability",
    "kl": "KL divergence",
    "loss": "loss",
}
#: The sites that are states, with what to add to a block's number.
_STATE_OFFSETS = {"resid_pre": 0, "resid_post": 1}
_AXES = ("state", "layer", "head", "neuron", "position", "span")
_MOST_ROWS = 40
_MOST_COLUMNS = 128
_LONG_PREFIX = 4


@dataclass(frozen=True)
class _Words:
    """What this experiment's parts are called."""

    verb: str
    site: str
    metric: str
    restores: bool
    corrupt: str
    window: int
    #: The span under a trace's noise.
    hidden: str | None
    n_layers: int | None
    #: Of a sweep at one site.
    name: str | None
    clean: str

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "_Words":
        traced = manifest.get("method") == "trace"
        ablating = {"zero": "Zeroing", "mean": "Mean-ablating"}
        donor = "donor" in manifest
        corrupt = "in the model itself" if donor else "on the corrupt ones"
        return cls(
            "Restoring" if traced else ablating.get(manifest.get("ablate") or "", "Patching"),
            manifest["site"],
            METRICS.get(manifest["metric"], "metric"),
            manifest["direction"] == "denoise",
            f"with noise on the {manifest['span']}" if traced else corrupt,
            manifest.get("window", 1),
            manifest["span"] if traced else None,
            manifest.get("n_layers"),
            manifest.get("site_name"),
            "in the donor" if donor else "on the clean prompts",
        )

    def action(self, cell: Any, most_pairs: int) -> str:
        numbers = {axis: int(cell[axis]) for axis in ("layer", "head") if axis in cell}
        unit = _UNITS.get(self.site, "neuron")
        neuron = f"{unit} {int(cell.neuron)}" if "neuron" in cell else f"the {unit}s"
        if self.site == "module" and "head" in cell:
            neuron = f"head {numbers['head']}"
        place = _SITES[self.site][1].format(
            **numbers, neuron=neuron, next=numbers["layer"] + 1, name=self.name
        )
        if self.window > 1:
            place += f", in a window of {self.window} blocks,"
        if "span" in cell:
            place += f" at the span {cell.span!r}"
        elif "position" in cell:
            place += f" at position {int(cell.position)} ({cell.token!r})"
        pairs = "one pair that has" if cell.n == 1 else f"{int(cell.n)} pairs that have"
        few = f", in the {pairs} it," if cell.n < most_pairs else ""
        return f"{self.verb} {place}{few}"


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    cells, words = tables["patching"].reset_index(drop=True), _Words.of(manifest)
    has_gap = cells.recovery.notna().any()
    if has_gap:
        shown = cells.recovery if words.restores else 1 - cells.recovery
        meaning = f"share of the gap {'restored' if words.restores else 'lost'}"
    else:
        shown, meaning = cells.effect, f"change in the {words.metric}"
    cells, note = cells.assign(shown=shown), "A layer is a block, counted from 0."
    if words.site in _STATE_OFFSETS:
        cells["state"] = cells.layer + _STATE_OFFSETS[words.site]
        note = "State 0 is the embedding, and state N is the stream after N blocks."
    ranked = cells.sort_values("shown", key=abs, ascending=False, kind="stable")
    known = ranked.dropna(subset="shown")
    named: list[Any] = []
    if known.empty:
        findings = [f"The {words.metric} is not finite on some prompts, so there is no result."]
    elif has_gap:
        findings, named = _gap_findings(known, words)
    elif manifest.get("ablate"):
        findings, named = _ablation_findings(known, words)
    else:
        runs = "donor and the model" if "donor" in manifest else "clean and corrupt prompts"
        findings = [f"The {runs} have the same {words.metric}: there is no gap."]
    figures = ["recovery", "recovery_low", "recovery_high", "effect"]
    columns = [name for name in (*_AXES, "token") if name in cells]
    if "state" in cells:
        columns.remove("layer")
    columns += [*(figures if has_gap else ["effect", "low", "high"]), "n"]
    title = "Causal trace: restoring" if words.verb == "Restoring" else words.verb
    return Page(
        f"{title} {_SITES[words.site][0]}",
        findings,
        [] if known.empty else [_heat_map(cells, meaning)],
        [largest_effects(ranked[columns], named, note)],
    )


def largest_effects(ranked: pd.DataFrame, named: Sequence[Any], note: str) -> Table:
    """The first ten rows, and any further down whose labels the findings name."""
    rows = ranked[ranked.index.isin([*ranked.index[:10], *named])]
    places = tuple(at for at, label in enumerate(rows.index) if label in named)
    return Table("Largest effects", rows, f"{note} Intervals are 95%, over pairs.", places)


def _gap_findings(ranked: pd.DataFrame, words: _Words) -> tuple[list[str], list[Any]]:
    most, least = (ranked.loc[at] for at in (ranked.shown.idxmax(), ranked.shown.idxmin()))
    moves, pairs = "restores" if words.restores else "removes", ranked.n.max()
    amount = f"{most.shown:.0%} of the gap{chance_note(most.low, most.high)}"
    headline = f"{words.action(most, pairs)} {moves} the most: {amount}."
    if most.shown <= 0:
        headline = f"No place {moves} any of the gap."
    elif is_flat(ranked.shown):
        headline = f"No place stands out: each {moves} {amount}."
    findings = [
        headline,
        f"The gap is the difference between the {words.metric} {words.clean}, "
        f"{most.clean:.3g}, and {words.corrupt}, {most.corrupt:.3g}.",
    ]
    is_last = words.site == "resid_post" and most.layer + 1 == words.n_layers
    if is_last and round(most.shown, 2) == 1:
        findings[0] += " That is so in any model, since the logits come from this state."
    named = [most.name]
    if "span" in ranked:  # The last span wins at the top of any model, so each gets a sentence.
        peaks = ranked.loc[ranked.groupby("span", sort=False).shown.idxmax()]
        peaks = peaks[(peaks.span != most.span) & (peaks.shown >= 0.1)].head(3)
        named += list(peaks.index)
        for _, peak in peaks.iterrows():
            # A trace asks where the hidden span's information is held.
            findings.insert(
                0 if peak.span == words.hidden else len(findings),
                f"{words.action(peak, pairs)} {moves} {peak.shown:.0%} of the gap, the most at "
                f"that span{chance_note(peak.low, peak.high)}.",
            )
    findings.append(
        f"{(ranked.shown.abs() >= 0.1).sum()} of the {len(ranked)} places that were tried move the "
        f"{words.metric} by a tenth of the gap or more."
    )
    if least.shown <= -0.1:
        findings.append(f"{words.action(least, pairs)} works the other way, by {-least.shown:.0%}.")
        named.append(least.name)
    return findings, named


def _ablation_findings(ranked: pd.DataFrame, words: _Words) -> tuple[list[str], list[Any]]:
    most = ranked.iloc[0]
    if not most.shown:
        return [f"No ablation changes the {words.metric}."], []
    change = f"from {most.clean:.3g} to {most.patched:.3g}{chance_note(most.low, most.high)}"
    if is_flat(ranked.shown):
        return [f"No place stands out: each ablation takes the {words.metric} {change}."], []
    action = words.action(most, ranked.n.max())
    findings = [f"{action} changes the {words.metric} the most: {change}."]
    against = ranked[ranked.shown / most.shown <= -0.1].head(1)
    for _, cell in against.iterrows():
        findings.append(
            f"{words.action(cell, ranked.n.max())} works the other way, to {cell.patched:.3g}."
        )
    return findings, [most.name, *against.index]


def _heat_map(cells: pd.DataFrame, meaning: str) -> Chart:
    caption = f"The {meaning} when one place is changed."
    rows, row_label = (cells.state, "state") if "state" in cells else (cells.layer, "block")
    part = next((axis for axis in ("head", "neuron") if axis in cells), None)
    if part and ("position" in cells or "span" in cells):
        unit = cells.groupby(["layer", part]).ngroup()
        strongest = cells.shown.abs().groupby(unit).max().nlargest(_MOST_ROWS).index
        cells, row_label = cells[unit.isin(strongest)], ""
        rows = "block " + cells.layer.astype(str) + f", {part} " + cells[part].astype(str)
        caption += f" The {len(strongest)} {part}s with the largest effects are shown."
    elif part and cells[part].nunique() > _MOST_COLUMNS:
        strongest = cells.shown.abs().groupby(cells[part]).max().nlargest(_MOST_ROWS).index
        cells = cells[cells[part].isin(strongest)]
        rows = rows[cells.index]
        caption += f" The {len(strongest)} {part}s with the largest effects are shown."
    if "position" in cells:
        columns = cells.position.astype(str) + " " + cells.token.astype(str)
        column_label = "position, and one clean prompt's token there"
        if len(idle := _idle_prefix(cells)) >= _LONG_PREFIX:
            columns = columns.mask(cells.position.isin(idle), f"{idle[0]} to {idle[-1]} …")
            caption += (
                f" The first {len(idle)} positions, where a patch changes nothing, "
                "are folded into one column."
            )
    elif axis := "span" if "span" in cells else part:
        columns, column_label = cells[axis], axis
    else:
        columns, column_label = pd.Series("all", cells.index), "position"
    grid = cells.assign(row=rows, column=columns).pivot_table(
        "shown", "row", "column", sort=False, dropna=False
    )
    figure, axes = new_figure(height=max(4.2, 1.5 + 0.16 * min(len(grid), _MOST_ROWS)))
    heat_map(axes[0, 0], grid, rows=list(grid.index), columns=list(grid), value_label=meaning)
    axes[0, 0].set(xlabel=column_label, ylabel=row_label)
    return Chart("patching", figure, caption)


def _idle_prefix(cells: pd.DataFrame) -> list[int]:
    """The leading positions at which every effect is exactly zero, unless that is all of them."""
    idle = (cells.effect == 0).groupby(cells.position, sort=False).all()
    return [] if idle.all() else list(idle.index[idle.cummin()])
