"""Fixed choice against generated labels."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import GREY, color, heat_map, label, new_figure, state_axis

_MEASURES = {
    "accuracy": "Strict accuracy",
    "validity": "Output validity",
    "normalised_accuracy": "Accuracy after normalising",
}
_MOST_MATRICES, _MOST_ANNOTATED, _ALPHA = 6, 12, 0.05


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    scores, readout = tables["scores"], tables.get("readout")
    findings = [
        _headline(scores, len(manifest["labels"])),
        *_comparison(scores, tables["paired"]),
        *_failures(scores, tables["invalid"]),
        *_calibration_findings(scores, tables["calibration"]),
    ]
    figures = [_scores(scores), _confusion(tables["confusion"], manifest["labels"])]
    caveats = ["Intervals and tests treat messages as independent."]
    if len(tables["calibration"]):
        figures.append(_calibration(scores, tables["calibration"]))
    if readout is not None:
        findings.append(_readout_finding(readout))
        figures.insert(1, _readout(readout, scores, manifest["n_layers"]))
        caveats.append(
            "The readout is fitted on the labels of the other messages, which neither interface "
            "sees. It shows what a state holds, not that the model uses it. Its best state is "
            "picked after the fact."
        )
    if len(set(scores["system"]) - {"choice", "generation"}) and len(scores) > 1:
        caveats.append("Systems that differ in their model cannot show the effect of an interface.")
    title = "Fixed choice against generated labels" if "model" in manifest else "Recorded decisions"
    return Page(title, findings, figures, _tables(tables, manifest), caveats)


def _headline(scores: pd.DataFrame, n_labels: int) -> str:
    ranked = scores.sort_values("accuracy", ascending=False, kind="stable")
    each = [f"{row.accuracy:.1%} for {row.system}" for row in ranked.head(4).itertuples()]
    listed = " and ".join(filter(None, [", ".join(each[:-1]), each[-1]]))
    headline = f"Strict accuracy is {listed}; chance among {n_labels} labels is {1 / n_labels:.1%}."
    if (scores["accuracy_low"] <= scores["majority"]).all():
        return f"{headline} No system is clearly better than always giving the commonest label."
    return headline


def _comparison(scores: pd.DataFrame, paired: pd.DataFrame) -> Iterator[str]:
    """Of the two best systems."""
    best = set(scores.nlargest(2, "accuracy")["system"])
    for row in paired.itertuples():
        if row.measure == "accuracy" and {row.system_a, row.system_b} == best:
            ahead, behind = (row.system_a, row.system_b)[:: 1 if row.difference >= 0 else -1]
            test = f"paired over {row.n} messages, p = {row.p:.2g}"
            if row.p < _ALPHA:
                yield f"{ahead} beats {behind} by {100 * abs(row.difference):.1f} points ({test})."
            else:
                yield f"The difference between {ahead} and {behind} could be chance ({test})."


def _failures(scores: pd.DataFrame, invalid: pd.DataFrame) -> Iterator[str]:
    if invalid.empty:
        yield "Every output is an allowed label."
    for row in scores[scores["validity"] < 1].itertuples():
        kinds = invalid[invalid["system"] == row.system].sort_values("count", ascending=False)
        listed = ", ".join(f"{k}: {n}" for k, n in zip(kinds["kind"], kinds["count"], strict=True))
        change = "leaves its accuracy at"
        if row.normalised_accuracy > row.accuracy:
            change = "raises its accuracy to"
        yield (
            f"{kinds['count'].sum()} of the {row.n} outputs of {row.system} are not an allowed "
            f"label ({listed}). Normalising {change} {row.normalised_accuracy:.1%}."
        )


def _calibration_findings(scores: pd.DataFrame, bins: pd.DataFrame) -> Iterator[str]:
    for row in scores.dropna(subset="calibration_error").itertuples():
        own = bins[bins["system"] == row.system]
        sure, right = (np.average(own[c], weights=own["n"]) for c in ("confidence", "accuracy"))
        yield (
            f"On average {row.system} is {sure:.0%} sure, and right {right:.0%} of the time "
            f"(calibration error {row.calibration_error:.2f})."
        )


def _readout_finding(readout: pd.DataFrame) -> str:
    separated = readout[readout["separation_p"] < _ALPHA]
    best = readout.loc[readout["accuracy"].idxmax()]
    where = "At no state do the labels separate significantly."
    if len(separated):
        where = (
            f"By a permutation test the labels first separate at state "
            f"{separated['state'].iloc[0]}, and most at state "
            f"{separated.loc[separated['separation'].idxmax(), 'state']}."
        )
    return (
        f"{where} A held-out nearest-mean readout does best at state {best['state']}, with "
        f"{best['accuracy']:.1%}, and gets {readout['accuracy'].iloc[-1]:.1%} at the last."
    )


def _scores(scores: pd.DataFrame) -> Chart:
    figure, axes = new_figure(1, 3, width=9.5, height=1.2 + 0.42 * len(scores), sharey=True)
    places = range(len(scores))
    for ax, (column, title) in zip(axes[0], _MEASURES.items(), strict=True):
        share, low, high = (scores[column + end] for end in ("", "_low", "_high"))
        ax.barh(places, share, 0.6, color=[color(place) for place in places])
        ax.hlines(places, low, high, color="black", linewidth=1.2)
        for place in places:
            clear = max(high[place], scores["chance"][place]) + 0.03
            ax.text(clear, place, f"{share[place]:.1%}", va="center", size=8.5)
        if column != "validity":
            ax.axvline(scores["chance"].iloc[0], color=GREY, linestyle=":", linewidth=1.2)
        ax.set(title=title, xlim=(0, 1.28), xticks=[0, 0.5, 1], xlabel="share of messages")
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.spines["bottom"].set_bounds(0, 1)
        ax.grid(False)
    axes[0, 0].set_yticks(places, [label(name) for name in scores["system"]])
    axes[0, 0].invert_yaxis()
    return Chart("scores", figure, "Scores with 95% Wilson intervals. The dotted line is chance.")


def _readout(readout: pd.DataFrame, scores: pd.DataFrame, n_layers: int) -> Chart:
    figure, axes = new_figure(2, 1, width=8.5, height=5.6, sharex=True)
    state = readout["state"]
    for ax, column in zip(axes[:, 0], ("separation", "accuracy"), strict=True):
        ax.plot(state, readout[column], "o-", color="black", label="nearest-mean readout")
        low, high = readout[f"{column}_low"], readout[f"{column}_high"]
        ax.fill_between(state, low, high, color=GREY, alpha=0.25, linewidth=0)
        state_axis(ax, n_layers)
    above, below = axes[:, 0]
    for index, row in enumerate(scores.itertuples()):
        below.axhline(row.accuracy, color=color(index), linestyle="--", label=label(row.system))
    below.axhline(scores["chance"].iloc[0], color=GREY, linestyle=":", label="chance")
    above.set(title="Separation of the labels", ylabel="cosine separation", xlabel="")
    below.set(title="What can be read from each state", ylabel="accuracy", ylim=(-0.03, 1.03))
    below.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*below.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    caption = (
        f"States at the last token of the prompt, for {readout['n'].iloc[0]} distinct messages, "
        "with 95% intervals. Each is classified by the nearest label mean of the other folds. "
        "Dashed lines are the systems' strict accuracy."
    )
    return Chart("readout", figure, caption)


def _confusion(confusion: pd.DataFrame, labels: list[str]) -> Chart:
    systems = list(confusion["system"].unique())[:_MOST_MATRICES]
    cols = min(len(systems), 2)
    rows, side = math.ceil(len(systems) / cols), min(2.6 + 0.3 * len(labels), 8)
    figure, axes = new_figure(rows, cols, width=2 + side * cols, height=side * rows, sharey=True)
    most = confusion["count"].max()
    for ax, system in zip(axes.flat, systems, strict=False):
        own = confusion[confusion["system"] == system]
        counts = own.pivot(index="label", columns="prediction", values="count")
        heat_map(
            ax,
            counts.reindex(index=labels, columns=[*labels, ""]).fillna(0),
            rows=labels,
            columns=[*labels, "(invalid)"],
            value_label="messages",
            diverging=False,
            limits=(0, most),
            annotate=".0f" if len(labels) <= _MOST_ANNOTATED else None,
        )
        ax.set(title=label(system), xlabel="output")
    for ax in axes[:, 0]:
        ax.set_ylabel("reference label")
    for ax in axes.flat[len(systems) :]:
        ax.set_visible(False)
    return Chart("confusion", figure, "Strict confusion matrices. The diagonal is correct.")


def _calibration(scores: pd.DataFrame, bins: pd.DataFrame) -> Chart:
    figure, axes = new_figure(width=4.8, height=4)
    ax = axes[0, 0]
    ax.plot([0, 1], [0, 1], ":", color=GREY, label="calibrated")
    for index, system in enumerate(scores["system"]):
        if len(own := bins[bins["system"] == system]):
            ax.plot(own["confidence"], own["accuracy"], color=color(index), label=label(system))
            area = 12 + 300 * own["n"] / own["n"].sum()
            ax.scatter(own["confidence"], own["accuracy"], area, color=color(index))
    ax.set(title="Calibration", xlabel="confidence", ylabel="accuracy")
    ax.legend()
    caption = "Accuracy in each tenth of confidence. Larger dots hold more messages."
    return Chart("calibration", figure, caption)


def _tables(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> list[Table]:
    scores = tables["scores"]
    usage = scores[["system", *scores.filter(regex="^(latency|cost)").columns]]
    shown = [
        Table(
            "Scores",
            scores[["system", "n", *_MEASURES, "chance"]],
            f"accuracy needs the exact label. normalised_accuracy is a check of sensitivity, not "
            f"a replacement. Its rule: {manifest['normalisation']}.",
        ),
        Table("Invalid outputs", tables["invalid"]),
        Table(
            "Paired tests",
            tables["paired"],
            "Exact McNemar tests, with Holm's correction across pairs of systems. only_a counts "
            "the messages that system_a alone got right.",
        ),
        Table("Latency and cost", usage, "Seconds for a message, and the cost of all of them."),
        Table("Readout by state", tables.get("readout", pd.DataFrame())),
    ]
    return [table for table in shown if len(table.frame)]
