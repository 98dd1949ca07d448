"""The page of `lenstap capture`."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import COLORS, new_figure, state_axis


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    stored, identity = tables["stored"], tables.get("identity")
    findings = [
        f"The run holds {manifest['n_tokens']:,} tokens of {manifest['corpus']} at {len(stored)} "
        f"of {manifest['n_layers'] + 2} states, {stored['bytes'].sum() / 1e6:,.1f} MB in all. "
        f"Open it with lt.load({manifest['run']!r})."
    ]
    if manifest["resumed_steps"]:
        findings.append(
            f"{manifest['resumed_steps']:,} of its {manifest['n_steps']:,} batches were already "
            "stored, and were not computed again."
        )
    figures = []
    if identity is not None and not identity.empty:
        lowest = identity.sort_values("identity").iloc[0]
        findings.append(
            f"Of the stored states, tokens are least like their own embedding at state "
            f"{lowest['state']}, with a mean cosine of {lowest['identity']:.3f}."
        )
        figures.append(_identity_chart(identity, manifest["n_layers"]))
        stored = stored.merge(identity[["state", "identity"]], how="left")
    return Page(f"Capture of {manifest['model']}", findings, figures, [Table("States", stored)])


def _identity_chart(identity: pd.DataFrame, n_layers: int) -> Chart:
    figure, axes = new_figure()
    ax = axes[0, 0]
    ax.errorbar(
        identity["state"],
        identity["identity"],
        identity["std"],
        marker="o",
        elinewidth=0.8,
        color=COLORS[0],
    )
    ax.set_ylabel("identity")
    state_axis(ax, n_layers)
    caption = (
        "The mean cosine between a token's state and its own embedding. Bars span one standard "
        "deviation over tokens on either side."
    )
    return Chart("capture_identity", figure, caption)
