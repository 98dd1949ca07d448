"""Edge patches: which head or MLP tells which."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from lenstap.report.page import Chart, Page
from lenstap.report.pages.patch import METRICS, largest_effects
from lenstap.report.style import heat_map, new_figure
from lenstap.report.text import component_name

NAMES = (
    "a8.h6 is head 6 of block 8, and m3 is block 3's MLP, all counted from 0. <q>, <k> and <v> "
    "are a head's query, key and value."
)
_MOST_LINES = 24


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    edges, denoise = tables["edges"], manifest["direction"] == "denoise"
    ranked = edges.sort_values("effect", key=abs, ascending=False, kind="stable")
    table = partial(largest_effects, ranked, note=NAMES)
    ranked = ranked.assign(share=ranked.recovery if denoise else 1 - ranked.recovery)
    if ranked.share.isna().all():
        finding = "The clean and corrupt prompts have the same metric, so read the effects."
        return Page("Edges", [finding], tables=[table([])])
    verb = "restores" if denoise else "removes"
    most, least = (ranked.loc[at] for at in (ranked.share.idxmax(), ranked.share.idxmin()))
    estimated = "an estimated " if manifest["method"] == "eap-ig" else ""
    findings = [
        f"The path {path_name(most)} matters most: patching it alone {verb} {estimated}"
        f"{most.share:.0%} of the gap.",
        gap_sentence(manifest),
        f"{(ranked.share.abs() >= 0.01).sum():,} of the {len(ranked):,} edges that were measured "
        "move the metric by a hundredth of the gap or more.",
    ]
    named = [most.name]
    if least.share <= -0.05:
        named.append(least.name)
        findings.append(f"The path {path_name(least)} works the other way, by {-least.share:.0%}.")
    return Page("Edges", findings, [_heat_map(ranked, verb)], [table(named)])


def path_name(edge: Any) -> str:
    return f"from {component_name(edge.sender)} to {component_name(edge.receiver)}"


def gap_sentence(manifest: Mapping[str, Any]) -> str:
    metric = METRICS.get(manifest["metric"], "metric")
    return (
        f"The gap is what the corrupt prompts lose: the {metric} is "
        f"{manifest['clean']:.3g} on the clean prompts and {manifest['corrupt']:.3g} on the "
        "corrupt ones."
    )


def _heat_map(ranked: pd.DataFrame, verb: str) -> Chart:
    in_order = ranked.sort_index()
    senders, receivers = (
        [name for name in in_order[end].unique() if name in ranked[end].unique()[:_MOST_LINES]]
        for end in ("sender", "receiver")
    )
    grid = ranked.pivot(index="sender", columns="receiver", values="share").loc[senders, receivers]
    figure, axes = new_figure(height=1.9 + 0.2 * len(senders))
    meaning = "share of the gap"
    heat_map(axes[0, 0], grid, rows=senders, columns=receivers, value_label=meaning)
    axes[0, 0].set(xlabel="receiver", ylabel="sender")
    caption = (
        f"The {meaning} that each edge {verb}, among the senders and receivers of the largest "
        "effects. Grey cells are no edge, or were not asked for."
    )
    return Chart("edges", figure, caption)
