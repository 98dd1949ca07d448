"""The page of a memory profile, measured or estimated."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from lenstap.core.units import format_size, unit_for
from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import COLORS, GREY, new_figure

_KINDS = {
    "parameter_bytes": "parameters",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "saved_bytes": "saved for backward",
    "kv_cache_bytes": "KV cache",
    "buffer_bytes": "buffers",
}
_PHASES = {"forward": COLORS[0], "recompute": COLORS[4], "backward": COLORS[1]}
_PHASES |= {"optimizer": COLORS[2], "other": GREY}
_MOST_TICKS = 45


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    memory, totals, timeline = tables["memory"], tables["totals"], tables["timeline"]
    is_estimate = manifest.get("source") == "estimate"
    title = f"{'Estimated memory' if is_estimate else 'Memory'} of {manifest.get('model')}"
    if totals.empty:
        return Page(title, ["No step was profiled."])
    layers = _by_layer(memory)
    unit, factor = unit_for(
        layers[list(_KINDS)].sum(axis=1).median() / 16
    )  # Leaves digits to show.
    sizes = layers[[*_KINDS, "peak_bytes"]].rename(columns=_KINDS | {"peak_bytes": "peak"})
    shown = (sizes.loc[:, sizes.any()] / factor).round(1)
    if not is_estimate:
        shown["ms"] = (layers["seconds"] * 1000).round(1)
    named = tuple(map(list(layers.index).index, (_held(layers).idxmax(), _rise(memory).layer)))
    source = f"Source: {manifest.get('source')}."
    return Page(
        title,
        _findings(memory, layers, totals, manifest),
        [_bars(memory, layers), _timeline(timeline)],
        [
            Table(f"By layer, in {unit}", shown.reset_index(), source, named),
            Table("By device, in bytes", totals.dropna(axis=1, how="all"), source),
        ],
    )


def _by_layer(memory: pd.DataFrame) -> pd.DataFrame:
    ways = dict.fromkeys([*_KINDS, "seconds", "growth_bytes"], "sum") | {"peak_bytes": "max"}
    return memory.groupby("layer", sort=False).agg(ways)


def _held(layers: pd.DataFrame) -> pd.Series:
    return layers.drop("lenstap", errors="ignore")[list(_KINDS)].sum(axis=1)


def _rise(memory: pd.DataFrame) -> pd.Series:
    return memory.loc[memory["peak_bytes"].idxmax()]


def _findings(
    memory: pd.DataFrame, layers: pd.DataFrame, totals: pd.DataFrame, manifest: Mapping[str, Any]
) -> list[str]:
    findings = []
    if failure := manifest.get("failure"):
        where = f" in {failure['layer']} ({failure['phase']})" if failure["layer"] else ""
        cause = f": {failure['error'].rstrip('.')}" if failure["error"] else ""
        findings.append(f"Step {failure['step']} failed{where}{cause}.")
    if (largest := manifest.get("largest_batch")) is not None:
        card = f"{format_size(manifest['card_bytes'])} with {manifest['headroom']:.0%} to spare"
        rows = f"{manifest['length']} tokens"
        findings.append(
            f"The largest batch that fits {card} is {largest} × {rows}."
            if largest
            else f"Not even one row of {rows} fits {card}."
        )
    work = ""
    if "mode" in manifest:
        work = f" for {manifest['batch']} × {manifest['length']} tokens in {manifest['mode']} mode"
    if manifest.get("lora"):
        work += f" with LoRA of rank {manifest['lora']}"
    if manifest.get("freeze"):
        work += f" with {', '.join(manifest['freeze'])} frozen"
    for total in totals.itertuples():
        reserved = total.reserved_bytes
        findings.append(
            f"Memory on {total.device} peaks at {format_size(total.peak_bytes)}{work}, in "
            f"{_place(total.layer, total.phase)}"
            + ("." if pd.isna(reserved) else f"; {format_size(reserved)} were reserved.")
        )
    model = layers.drop("lenstap", errors="ignore")
    sums = model[list(_KINDS)].sum().sort_values(ascending=False)
    parts = ", ".join(f"{_KINDS[kind]} {format_size(n)}" for kind, n in sums.items() if n)
    findings.append(f"The layers hold {parts}.")
    held, rise = _held(layers), _rise(memory)
    findings.append(
        f"The layer that holds most is {held.idxmax()}, with {format_size(held.max())}. The "
        f"steepest rise is {format_size(rise.peak_bytes)}, in {_place(rise.layer, rise.phase)}."
    )
    if len(grown := layers["growth_bytes"][layers["growth_bytes"] > 0]):
        named = ", ".join(f"{name} (by {format_size(n)})" for name, n in grown.nlargest(5).items())
        more = f", and {len(grown) - 5} more" if len(grown) > 5 else ""
        findings.append(f"Memory keeps growing from step to step in {named}{more}.")
    if "lenstap" in layers.index:
        own = layers.loc["lenstap"]
        findings.append(
            f"lenstap's own buffers reach {format_size(max(own.peak_bytes, own.buffer_bytes))}, "
            f"and its observers take {own.seconds * 1000:.1f} ms a step."
        )
    return findings


def _place(layer: str, phase: str) -> str:
    special = {"optimizer": "the optimizer's step", "other": "the loop's code after backward"}
    return special.get(layer, f"{layer} ({phase})")


def _bars(memory: pd.DataFrame, layers: pd.DataFrame) -> Chart:
    # The optimizer's step spans all layers, and would dwarf them. The timeline shows it.
    memory, layers = memory[memory["layer"] != "optimizer"], layers[layers.index != "optimizer"]
    width = float(np.clip(0.2 * len(layers), 7.5, 11.5))
    figure, axes = new_figure(2, width=width, sharex=True)
    (held_ax,), (peak_ax,) = axes
    x, bottom = np.arange(len(layers)), np.zeros(len(layers))
    unit, factor = unit_for(layers[list(_KINDS)].sum(axis=1).max())
    for (kind, name), color in zip(_KINDS.items(), (*COLORS[:5], GREY), strict=True):
        if (values := layers[kind].to_numpy() / factor).any():
            held_ax.bar(x, values, bottom=bottom, color=color, label=name)
            bottom = bottom + values
    held_ax.set(title="What each layer holds", ylabel=unit, ylim=(0, 1.05 * bottom.max()))

    peaks = memory.pivot(index="layer", columns="phase", values="peak_bytes").reindex(layers.index)
    phases = [phase for phase in _PHASES if phase in peaks]
    unit, factor = unit_for(memory["peak_bytes"].max())
    present = peaks[phases].notna()
    slot, bar = present.cumsum(axis=1) - 1, 0.8 / present.sum(axis=1).max()
    for phase in phases:
        offset = (slot[phase] - (present.sum(axis=1) - 1) / 2) * bar
        peak_ax.bar(x + offset, peaks[phase] / factor, bar, color=_PHASES[phase], label=phase)
    peak_ax.set(title="Peak above the level on entry", ylabel=unit, xlabel="layer")
    stride = math.ceil(len(layers) / _MOST_TICKS)
    blocks = [name for name in layers.index if name.startswith("blocks.")]
    named = [i for i, name in enumerate(layers.index) if name not in blocks or i % stride == 0]
    peak_ax.set_xticks(named, layers.index[named], rotation=60, ha="right", rotation_mode="anchor")
    for ax in (held_ax, peak_ax):
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    caption = "Each byte counts once: tied weights for the first layer that uses them."
    return Chart("memory_layers", figure, caption)


def _timeline(timeline: pd.DataFrame) -> Chart:
    devices = list(timeline.groupby("device", sort=False))
    figure, axes = new_figure(len(devices), height=0.4 + 3.2 * len(devices))
    for (device, spans), (ax,) in zip(devices, axes, strict=True):
        _draw_step(ax, spans)
        ax.set_title(f"Across step {spans['step'].iloc[0]}, on {device}")
    caption = (
        "Each bar is one layer's turn, and reaches the highest total during it. The line joins "
        "the totals between layers."
    )
    return Chart("memory_timeline", figure, caption)


def _draw_step(ax: Axes, spans: pd.DataFrame) -> None:
    is_timed = spans["seconds"].notna().all()
    widths = spans["seconds"].to_numpy(float) * 1000 if is_timed else np.ones(len(spans))
    edges = np.concatenate([[0], widths.cumsum()])
    unit, factor = unit_for(spans["highest_bytes"].max())
    highs = spans["highest_bytes"].to_numpy(float) / factor
    colors = [_PHASES[phase] for phase in spans["phase"]]
    ax.bar(edges[:-1], highs, widths, align="edge", color=colors, alpha=0.55, ec="white", lw=0.3)
    levels = np.append(spans["entry_bytes"], spans["exit_bytes"].iloc[-1]) / factor
    handles: list[Any] = [
        Patch(color=color, alpha=0.55, label=phase)
        for phase, color in _PHASES.items()
        if phase in set(spans["phase"])
    ]
    handles += ax.plot(edges, levels, color="black", linewidth=1.1, label="allocated")
    top = highs.max()
    if spans["reserved_bytes"].notna().all():
        reserved = spans["reserved_bytes"].to_numpy(float) / factor
        handles.append(ax.stairs(reserved, edges, baseline=None, color=GREY, label="reserved"))
        top = max(top, reserved.max())
    at = int(highs.argmax())
    middle = edges[at] + widths[at] / 2
    ax.annotate(
        f"{spans['layer'].iloc[at]}: {format_size(highs[at] * factor)}",
        (middle, highs[at]),
        xytext=(0, 4),
        textcoords="offset points",
        ha=("left", "center", "center", "right")[min(int(4 * middle / edges[-1]), 3)],
    )
    ax.set(xlim=(0, edges[-1]), ylim=(0, 1.12 * top), ylabel=unit)
    ax.set_xlabel("time (ms)" if is_timed else "layers, in the order in which they run")
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1))
