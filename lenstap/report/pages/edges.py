"""Edge patches: which head or MLP tells which."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from lenstap.report.page import Chart, Page
from lenstap.report.pages.patch import METRICS, largest_effects
from lenstap.report.sheets import parts_of
from lenstap.report.style import heat_map, new_figure
from lenstap.report.text import chance_note, component_name, is_flat

NAMES = (
    "a8.h6 is head 6 of block 8, and m3 is block 3's MLP, all counted from 0. <q>, <k> and <v> "
    "are a head's query, key and value. Where heads share keys and values, those count KV heads."
)
_MOST_LINES, _MOST_RANKED = 24, 2000


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    edges, denoise = tables["edges"].reset_index(drop=True), manifest["direction"] == "denoise"

    def shares(rows: pd.DataFrame) -> "pd.Series[float]":
        return rows.recovery if denoise else 1 - rows.recovery

    ranked = _extremes(edges)
    table = partial(largest_effects, ranked, note=NAMES)
    ranked = ranked.assign(share=shares(ranked))
    if ranked.share.isna().all():
        finding = "The clean and corrupt prompts have the same metric, so read the effects."
        if ranked.effect.isna().all():
            finding = "No edge has a finite effect, so there is no result."
        return Page("Edges", [finding], tables=[table([])])
    verb = "restores" if denoise else "removes"
    most, least = (ranked.loc[at] for at in (ranked.share.idxmax(), ranked.share.idxmin()))
    estimated = "an estimated " if manifest["method"] == "eap-ig" else ""
    amount = f"{verb} {estimated}{most.share:.0%} of the gap{chance_note(most.low, most.high)}"
    headline = f"The path {path_name(most)} matters most: patching it alone {amount}."
    if most.share <= 0:
        headline = f"No edge {verb} any of the gap."
    elif is_flat(ranked.share):
        headline = f"No edge stands out: each {amount}."
    moving = sum((shares(part).abs() >= 0.01).sum() for part in parts_of(edges))
    findings = [
        headline,
        gap_sentence(manifest),
        f"{moving:,} of the {len(edges):,} edges that were measured move the metric by a hundredth "
        "of the gap or more.",
    ]
    named = [most.name]
    if least.share <= -0.05:
        named.append(least.name)
        findings.append(f"The path {path_name(least)} works the other way, by {-least.share:.0%}.")
    among = _among_largest(edges, ranked)
    return Page("Edges", findings, [_heat_map(among, shares(among), verb)], [table(named)])


def _extremes(edges: pd.DataFrame) -> pd.DataFrame:
    """The edges with the highest and the lowest effects, the largest in size first."""
    kept = edges.head(0)
    for part in parts_of(edges):
        rows = pd.concat([kept, part])
        ends = rows.effect.nlargest(_MOST_RANKED), rows.effect.nsmallest(_MOST_RANKED)
        kept = rows.loc[ends[0].index.union(ends[1].index).sort_values()]
    return kept.sort_values("effect", key=abs, ascending=False, kind="stable")


def _among_largest(edges: pd.DataFrame, ranked: pd.DataFrame) -> pd.DataFrame:
    """Every edge between the first senders and the first receivers of `ranked`."""
    senders, receivers = (ranked[end].unique()[:_MOST_LINES] for end in ("sender", "receiver"))
    sent = (part[part.sender.isin(senders)] for part in parts_of(edges))
    return pd.concat(part[part.receiver.isin(receivers)] for part in sent)


def path_name(edge: Any) -> str:
    return f"from {component_name(edge.sender)} to {component_name(edge.receiver)}"


def gap_sentence(manifest: Mapping[str, Any]) -> str:
    metric = METRICS.get(manifest["metric"], "metric")
    return (
        f"The gap is what the corrupt prompts lose: the {metric} is "
        f"{manifest['clean']:.3g} on the clean prompts and {manifest['corrupt']:.3g} on the "
        "corrupt ones."
    )


def _heat_map(edges: pd.DataFrame, shares: "pd.Series[float]", verb: str) -> Chart:
    senders, receivers = list(edges.sender.unique()), list(edges.receiver.unique())
    grid = edges.assign(share=shares).pivot(index="sender", columns="receiver", values="share")
    grid = grid.loc[senders, receivers]
    figure, axes = new_figure(height=1.9 + 0.2 * len(senders))
    meaning = "share of the gap"
    heat_map(axes[0, 0], grid, rows=senders, columns=receivers, value_label=meaning)
    axes[0, 0].set(xlabel="receiver", ylabel="sender")
    caption = (
        f"The {meaning} that each edge {verb}, among the senders and receivers of the largest "
        "effects. Grey cells are no edge, or were not asked for."
    )
    return Chart("edges", figure, caption)
