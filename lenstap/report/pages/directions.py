"""Directions: how well each state's tells the labels apart, in contexts that it did not see."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import GREY, color, new_figure, state_axis


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    table = tables["accuracy"]
    note = "Length is that of the step at strength 1, and relative length is over the mean state's."
    shown = [Table("Accuracy on held-out contexts", table, note)]
    if table.accuracy.isna().all():
        return Page("Directions", ["Too few contexts to test the directions on."], tables=shown)
    chance, labels = table.chance.iloc[0], ", ".join(manifest["labels"])
    finding = f"No state's direction tells the labels ({labels}) apart clearly better than chance."
    if clear := int((table.low > chance).sum()):
        best = table.loc[table.accuracy.idxmax()]
        finding = (
            f"At {clear} of {len(table)} states, the direction tells the labels ({labels}) apart "
            f"better than chance, which is {chance:.0%}. The best is {best.accuracy:.0%}, first "
            f"reached at state {best.state:.0f}. That does not show that it steers."
        )
    figure, axes = new_figure(height=2.8)
    ax = axes[0, 0]
    ax.plot(table.state, table.accuracy, "o-", color=color(0))
    ax.fill_between(table.state, table.low, table.high, color=color(0), alpha=0.15, linewidth=0)
    ax.axhline(chance, color=GREY, linestyle=":", linewidth=1)
    ax.set(ylabel="held-out accuracy", ylim=(0, 1.03))
    state_axis(ax, manifest["n_layers"])
    caption = "By the nearest mean. The band is each state's 95% interval, and the dots are chance."
    return Page("Directions", [finding], [Chart("direction_accuracy", figure, caption)], shown)
