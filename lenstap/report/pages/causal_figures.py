"""The figures of the causal test."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes

from lenstap.report.page import Chart
from lenstap.report.style import COLORS, GREY, color, heat_map, label, new_figure, state_axis

#: Colour and line of each intervention.
_LINES = {
    "sense": (COLORS[1], "-"),
    "full": ("#000000", "-"),
    "rest": (COLORS[0], "-"),
    "erase": (COLORS[2], "-"),
    "direction": (COLORS[3], "-"),
    "magnitude": (COLORS[4], "-"),
    "random": (GREY, "--"),
    "shuffled": (GREY, ":"),
}
#: Marker, fill and edge of each verdict.
_MARKS = {
    "drives the logits": ("o", COLORS[1], COLORS[1]),
    "separated but not used": ("s", "white", COLORS[0]),
    "not separated": ("X", GREY, GREY),
    "too little data": ("D", "white", GREY),
}
_READOUTS = {"contrast": "contrast", "kl": "KL to the donor"}
_MOST_WORDS = 40


def key_figure(name: str, verdicts: pd.DataFrame, effects: pd.DataFrame, n_layers: int) -> Chart:
    word = verdicts.word.iloc[0]
    figure, axes = new_figure(2, height=5.8, width=8.2, sharex=True)
    above, below = axes[:, 0]
    bounds = verdicts.separation_low, verdicts.separation_high
    above.fill_between(verdicts.state, *bounds, color=COLORS[0], alpha=0.15, linewidth=0)
    above.plot(verdicts.state, verdicts.separation, color=COLORS[0])
    above.plot(verdicts.state, verdicts.separation_chance, ":", color=GREY, label="shuffled labels")
    for said, rows in verdicts.groupby("verdict"):
        marker, fill, edge = _MARKS[said]
        above.plot(rows.state, rows.separation, marker, mfc=fill, mec=edge, ms=7, label=said)
    above.set(title=f"How far apart are the senses of “{label(word)}”?", ylabel="cosine separation")
    contrast = effects[effects.readout == "contrast"]
    _curves(below, contrast, ("full", "sense", "rest", "random", "shuffled"))
    below.set_title("Does patching them move the logits?")
    for ax in (above, below):
        ax.axhline(0, color=GREY, linewidth=0.8)
        state_axis(ax, n_layers)
        marked = verdicts.state[verdicts.by_construction]
        if ax is below and len(marked):
            span = marked.min() - 0.5, n_layers + 1.4
            hatch = {"fill": False, "hatch": "///", "edgecolor": "#C9CED6", "linewidth": 0}
            ax.axvspan(*span, label="by construction", zorder=0.5, **hatch)
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    above.set_xlabel("")
    return Chart(
        name,
        figure,
        f"Separation of {word!r} with each state's verdict (above), and what patching that state "
        "does to the contrast (below). full adds the whole difference to the donor; sense, its "
        "part in the sense subspace; rest, the remainder. random and shuffled are controls. Bands "
        "are 95% intervals over contexts.",
    )


def all_interventions(name: str, effects: pd.DataFrame, n_layers: int) -> Chart:
    figure, axes = new_figure(2, 2, sharex=True)
    families = (
        ("full", "sense", "rest", "erase"),
        ("direction", "magnitude", "random", "shuffled"),
    )
    for row, names in zip(axes, families, strict=True):
        for ax, (readout, title) in zip(row, _READOUTS.items(), strict=True):
            _curves(ax, effects[effects.readout == readout], names)
            ax.set_title(title)
            state_axis(ax, n_layers)
        row[1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    for ax in axes[0]:
        ax.set_xlabel("")
    caption = (
        f"All eight interventions on {effects.word.iloc[0]!r}, under both readouts. erase moves "
        "the sense coordinates to their pooled mean; direction and magnitude take only the "
        "donor's direction or only its length."
    )
    return Chart(name, figure, caption)


def dose_curves(name: str, dose: pd.DataFrame, n_layers: int) -> Chart:
    figure, axes = new_figure(1, 2)
    states = sorted({max(1, round(n_layers * share)) for share in (0.2, 0.4, 0.6, 0.8)})
    for ax, (readout, title) in zip(axes[0], _READOUTS.items(), strict=True):
        for index, state in enumerate(states):
            rows = dose[(dose.readout == readout) & (dose.state == state)]
            _band(ax, rows.strength, rows, f"state {state}", color(index), "-")
        ax.set(title=title, xlabel="strength of the sense patch")
    axes[0, 0].legend()
    caption = f"The dose curve of {dose.word.iloc[0]!r}. Strength 1 is the donor's own coordinate."
    return Chart(name, figure, caption)


def across_words(verdicts: pd.DataFrame) -> list[Chart]:
    words = list(verdicts.word.unique())[:_MOST_WORDS]
    figure, axes = new_figure(2, height=1.6 + 0.5 * max(len(words), 5))
    for ax, column in zip(axes[:, 0], ("separation", "recovery"), strict=True):
        grid = verdicts.pivot(index="word", columns="state", values=column).loc[words]
        heat_map(ax, grid, rows=words, columns=list(grid), value_label=column)
        ax.set(xlabel="state", ylabel="word")
    axes[0, 0].set_title("Cosine separation")
    axes[1, 0].set_title("Share of the contrast's gap that the sense patch recovers")
    scatter, panels = new_figure(1, 2)
    shown = verdicts[~verdicts.by_construction & (verdicts.state > 0)]
    for ax, column, title in zip(
        panels[0], ("recovery", "kl_recovery"), _READOUTS.values(), strict=True
    ):
        dots = ax.scatter(shown.separation, shown[column], c=shown.state, cmap="viridis", s=16)
        ax.set(title=title, xlabel="cosine separation", ylabel="share of the gap recovered")
    scatter.colorbar(dots, ax=panels[0, 1], label="state")
    return [
        Chart("causal_words", figure, f"Separation and causal effect for {len(words)} words."),
        Chart(
            "causal_prediction",
            scatter,
            "One dot for each word and state, without those that are fixed by construction.",
        ),
    ]


def _curves(ax: Axes, effects: pd.DataFrame, names: Sequence[str]) -> None:
    for name in names:
        rows = effects[effects.intervention == name]
        _band(ax, rows.state, rows, name, *_LINES[name])


def _band(ax: Axes, x: pd.Series, rows: pd.DataFrame, name: str, ink: str, line: str) -> None:
    """Recovery where there is a gap to recover, and otherwise the raw effect."""
    if rows.recovery.notna().any():
        middle, low, high = rows.recovery, rows.recovery_low, rows.recovery_high
        ax.set_ylabel("share of the gap recovered")
    else:
        middle, low, high = rows.effect, rows.low, rows.high
        ax.set_ylabel("effect (there is no clear gap)")
    ax.fill_between(x, low, high, color=ink, alpha=0.13, linewidth=0)
    ax.plot(x, middle, line, color=ink, label=name, linewidth=2.6 if name == "sense" else 1.5)
