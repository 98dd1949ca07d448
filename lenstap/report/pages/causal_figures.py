"""The figures of the causal test."""

import pandas as pd
from matplotlib.axes import Axes

from lenstap.interventions.causal import verdicts as said
from lenstap.report.page import Chart
from lenstap.report.style import (
    COLORS,
    GREY,
    color,
    heat_map,
    label,
    legend_below,
    new_figure,
    state_axis,
)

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
    said.DRIVES: ("o", COLORS[1], COLORS[1]),
    said.SMALL: ("o", "white", COLORS[1]),
    said.STEERABLE: ("^", "white", COLORS[3]),
    said.NOT_SPECIFIC: ("v", "white", COLORS[4]),
    said.UNUSED: ("s", "white", COLORS[0]),
    said.WRONG_SIGN: ("v", "#000000", "#000000"),
    said.NOT_SEPARATED: ("X", GREY, GREY),
    said.NO_READOUT: ("p", "white", "#000000"),
    said.NO_PATH: ("s", GREY, GREY),
    said.TOO_LITTLE: ("D", "white", GREY),
}
_READOUTS = {"contrast": "contrast", "kl": "KL to the donor"}
_MOST_WORDS = 40


def key_figure(
    name: str, subject: str, verdicts: pd.DataFrame, effects: pd.DataFrame, n_layers: int
) -> Chart:
    figure, axes = new_figure(2, 2, height=7.0, sharex=True)
    (apart, decoded), (moved, share) = axes
    bounds = verdicts.separation_low, verdicts.separation_high
    apart.fill_between(verdicts.state, *bounds, color=COLORS[0], alpha=0.15, linewidth=0)
    apart.plot(verdicts.state, verdicts.separation, ".-", color=COLORS[0])
    apart.set(title="How far apart are they?", ylabel="cosine separation")
    decoded.plot(verdicts.state, verdicts.accuracy, ".-", color=COLORS[0])
    decoded.axhline(verdicts.accuracy_chance.iloc[0], color=GREY, linestyle=":")
    decoded.set(title="Can a probe decode them?", ylabel="held-out accuracy", ylim=(0, 1.03))
    contrast = effects[effects.readout == "contrast"]
    for kind in ("full", "sense", "random", "shuffled"):
        rows = contrast[contrast.intervention == kind]
        _band(moved, rows.state, rows, kind, *_LINES[kind], in_logits=True)
    for verdict, rows in verdicts.groupby("verdict"):
        marker, fill, edge = _MARKS[verdict]
        moved.plot(rows.state, rows.effect, marker, mfc=fill, mec=edge, ms=7, label=verdict)
    moved.set_title(f"Are they used? The gap is {verdicts.gap.iloc[0]:z.2f} logits")
    share.plot(verdicts.state, verdicts.share_of_full, ".-", color=COLORS[1])
    share.axhline(1, color=GREY, linestyle=":")
    share.set(title="How much of the whole state's effect?", ylabel="sense as a share of full")
    _say_if_empty(apart, verdicts.separation, "no two contexts of a label are independent")
    _say_if_empty(decoded, verdicts.accuracy, "no probe is fitted without detail")
    _say_if_empty(moved, verdicts.effect, "the patched logits are not finite")
    _say_if_empty(share, verdicts.share_of_full, "the whole state has no clear effect")
    fixed = verdicts.state[verdicts.by_construction]
    for ax in axes.flat:
        ax.axhline(0, color=GREY, linewidth=0.8)
        state_axis(ax, n_layers)
        ax.set_xlabel(ax.get_xlabel() if ax in (moved, share) else "")
        if ax in (moved, share) and len(fixed):
            hatch = {"fill": False, "hatch": "///", "edgecolor": "#C9CED6", "linewidth": 0}
            ax.axvspan(
                fixed.min() - 0.5, n_layers + 1.4, label="by construction", zorder=0.5, **hatch
            )
    figure.legend(*moved.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle(label(f"T{subject[1:]}", 90), weight="bold")
    return Chart(
        name,
        figure,
        f"Whether {subject} lie apart, can be decoded and are used. full gives a context its "
        "donor's whole state, and sense only the part in the subspace; random and shuffled are "
        "controls. Both full and sense fall where less attention is left to carry them, so the "
        "last panel divides one by the other. Bands are 95% intervals.",
    )


def interventions(name: str, effects: pd.DataFrame, n_layers: int) -> Chart:
    figure, axes = new_figure(2, 2, sharex=True)
    families = (
        ("full", "sense", "rest", "erase"),
        ("direction", "magnitude", "random", "shuffled"),
    )
    for row, names in zip(axes, families, strict=True):
        for ax, (readout, title) in zip(row, _READOUTS.items(), strict=True):
            for kind in names:
                rows = effects[(effects.readout == readout) & (effects.intervention == kind)]
                middle = _band(ax, rows.state, rows, kind, *_LINES[kind])
                if kind == "sense":
                    ax.plot(rows.state, middle / 2, ":", color=COLORS[2], label="half of sense")
            ax.set_title(title)
            state_axis(ax, n_layers)
        row[1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    for ax in axes[0]:
        ax.set_xlabel("")
    caption = (
        f"All eight interventions on {effects.word.iloc[0]!r}, under both readouts. erase moves "
        "the subspace to its pooled mean, which a linear response makes half of sense, so it shows "
        "no necessity. direction and magnitude take only the donor's direction or only its length; "
        "the first dominates in untrained models too."
    )
    return Chart(name, figure, caption)


def dose_curves(name: str, dose: pd.DataFrame) -> Chart:
    figure, axes = new_figure(1, 2)
    tested = sorted(dose.state.unique())
    states = sorted({tested[int((len(tested) - 1) * share)] for share in (0.2, 0.4, 0.6, 0.8)})
    for ax, (readout, title) in zip(axes[0], _READOUTS.items(), strict=True):
        for index, state in enumerate(states):
            rows = dose[(dose.readout == readout) & (dose.state == state)]
            _band(ax, rows.strength, rows, f"state {state}", color(index), "-")
        ax.set(title=title, xlabel="strength of the sense patch")
    legend_below(figure, axes[0, 0])
    caption = f"The dose curve of {dose.word.iloc[0]!r}. Strength 1 is the donor's own coordinate."
    return Chart(name, figure, caption)


def across_words(verdicts: pd.DataFrame) -> list[Chart]:
    words = list(verdicts.word.unique())[:_MOST_WORDS]
    figure, axes = new_figure(2, height=1.6 + 0.5 * max(len(words), 5))
    columns = {"separation": "no word has enough contexts", "recovery": "no word has a clear gap"}
    for ax, (column, why) in zip(axes[:, 0], columns.items(), strict=True):
        grid = verdicts.pivot(index="word", columns="state", values=column).loc[words]
        heat_map(ax, grid, rows=words, columns=list(grid), value_label=column)
        ax.set(xlabel="state", ylabel="word")
        _say_if_empty(ax, verdicts[column], why)
    axes[0, 0].set_title("Cosine separation")
    axes[1, 0].set_title("Share of the contrast's gap that the sense patch recovers")
    return [Chart("causal_words", figure, f"Separation and causal effect for {len(words)} words.")]


def _say_if_empty(ax: Axes, values: pd.Series, why: str) -> None:
    if values.isna().all():
        ax.text(0.5, 0.7, f"Nothing to show: {why}", ha="center", transform=ax.transAxes)


def _band(
    ax: Axes,
    x: pd.Series,
    rows: pd.DataFrame,
    name: str,
    ink: str,
    line: str,
    in_logits: bool = False,
) -> pd.Series:
    """Draws recovery where there is a gap to recover, and otherwise the raw effect."""
    if rows.recovery.notna().any() and not in_logits:
        middle, low, high = rows.recovery, rows.recovery_low, rows.recovery_high
        ax.set_ylabel("share of the gap recovered")
    else:
        middle, low, high = rows.effect, rows.low, rows.high
        ax.set_ylabel(f"effect, in {'nats' if rows.readout.iloc[0] == 'kl' else 'logits'}")
    ax.fill_between(x, low, high, color=ink, alpha=0.13, linewidth=0)
    ax.plot(x, middle, line, color=ink, label=name, linewidth=2.6 if name == "sense" else 1.5)
    return middle
