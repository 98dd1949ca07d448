"""The page of `lenstap capture`."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import COLORS, new_figure, state_axis
from lenstap.report.text import is_flat


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    stored, identity = tables["stored"], tables.get("identity")
    n_states = int(stored["state"].notna().sum())
    places = [f"{n_states} of the model's {manifest['n_layers'] + 2} states"] if n_states else []
    if n_sites := len(stored) - n_states:
        places.append(f"{n_sites} {'other ' * bool(n_states)}site{'s' * (n_sites > 1)}")
    count = f"{manifest['n_tokens']:,}"
    rows = {
        "last": f"the last token of {count} texts",
        "mean": f"the mean of each of {count} texts",
    }
    findings = [
        f"The run holds {rows.get(manifest.get('keep') or '', f'{count} tokens')} of "
        f"{manifest['corpus']} at {' and '.join(places)}, {stored['bytes'].sum() / 1e6:,.1f} MB in "
        "all.",
        f"Open it with lt.load({manifest['run']!r}).",
    ]
    if tags := manifest.get("tags"):
        findings.append(f"Each row is tagged with its text's {', '.join(tags)}.")
    if manifest["resumed_steps"]:
        findings.append(
            f"{manifest['resumed_steps']:,} of its {manifest['n_steps']:,} batches were already "
            "stored, and were not computed again."
        )
    figures = []
    if identity is not None and identity["identity"].notna().any():
        lowest = identity.sort_values("identity").iloc[0]
        where = f"least like their own embedding at state {lowest['state']:.0f}, of those stored"
        if is_flat(identity["identity"]):
            where = "as much like their own embedding at every stored state"
        findings.append(f"Tokens are {where}, with a mean cosine of {lowest['identity']:.3f}.")
        figures.append(_identity_chart(identity, manifest["n_layers"]))
        stored = stored.merge(identity[["state", "identity"]], how="left")
    return Page(
        f"Capture of {manifest['model']}", findings, figures, [Table("What is stored", stored)]
    )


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
