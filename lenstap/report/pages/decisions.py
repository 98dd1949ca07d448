"""Fixed choice against generated labels."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.ticker import PercentFormatter

from lenstap.report.page import Chart, Page, Table
from lenstap.report.pages import decisions_findings
from lenstap.report.style import GREY, color, heat_map, label, legend_below, new_figure, state_axis
from lenstap.studies.decisions import baselines
from lenstap.studies.decisions.systems import CORRECTED

_MEASURES = ("accuracy", "validity", "normalised_accuracy")
_MOST_MATRICES, _MOST_ANNOTATED = 6, 12


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    scores, readout = tables["scores"], tables.get("readout")
    # Folders that were saved before there was a summary have the predictions to make one from.
    summary = tables["summary"] if "summary" in tables else baselines.summary(tables["predictions"])
    findings = list(decisions_findings.findings({**tables, "summary": summary}, manifest))
    figures = [_scores(summary, scores), _confusion(tables["confusion"], manifest["labels"])]
    caveats = ["Intervals and tests treat messages as independent."]
    if CORRECTED in set(summary["system"]):
        caveats.append(
            "The corrected choice subtracts each label's mean score over these messages. It uses "
            "no reference label, but it harms accuracy where one label really is far commoner."
        )
    if len(tables["calibration"]):
        figures.append(_calibration(scores, tables["calibration"]))
    if readout is not None:
        figures.insert(1, _readout(readout, scores, manifest["n_layers"]))
        caveats.append(
            "The readout is fitted on the labels of the other messages, which neither interface "
            "sees. It shows what a state holds, not that the model uses it. Its best state is "
            "picked after the fact."
        )
    if len(set(scores["system"]) - {"choice", "generation"}) and len(scores) > 1:
        caveats.append("Systems that differ in their model cannot show the effect of an interface.")
    title = "Fixed choice against generated labels" if "model" in manifest else "Recorded decisions"
    return Page(title, findings, figures, _tables(tables, summary, manifest), caveats)


def _scores(summary: pd.DataFrame, scores: pd.DataFrame) -> Chart:
    figure, axes = new_figure(width=7, height=1.3 + 0.42 * len(summary))
    ax, places, constant = axes[0, 0], range(len(summary)), summary["accuracy"].iloc[-1]
    ax.barh(places, summary["accuracy"], 0.6, color=[*map(color, places[:-1]), GREY])
    ax.hlines(places, summary["low"], summary["high"], color="black", linewidth=1.2)
    for place, row in enumerate(summary.itertuples()):
        ax.text(max(row.high, constant) + 0.02, place, f"{row.accuracy:.1%}", va="center", size=8.5)
    strict = scores["accuracy"]
    ax.scatter(strict, places[: len(strict)], 28, "white", marker="D", ec="black", zorder=3)
    ax.axvline(constant, color=GREY, linestyle=":", linewidth=1.2)
    ax.set(title="Right answers", xlim=(0, 1.12), xticks=[0, 0.25, 0.5, 0.75, 1])
    ax.set_xlabel("share of messages")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_yticks(places, [label(name) for name in summary["system"]])
    ax.invert_yaxis()
    ax.grid(False)
    caption = (
        "Accuracy with case and outer punctuation ignored, and 95% intervals. A diamond counts "
        "exact labels only. The dotted line is what always "
        "giving the commonest label scores."
    )
    return Chart("scores", figure, caption)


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
        below.axhline(
            row.normalised_accuracy, color=color(index), linestyle="--", label=label(row.system)
        )
    below.axhline(scores["chance"].iloc[0], color=GREY, linestyle=":", label="chance")
    above.set(title="Separation of the labels", ylabel="cosine separation", xlabel="")
    below.set(title="What can be read from each state", ylabel="accuracy", ylim=(-0.03, 1.03))
    below.yaxis.set_major_formatter(PercentFormatter(1))
    legend_below(figure, below)
    caption = (
        f"States at the last token of the prompt, for {readout['n'].iloc[0]} distinct messages, "
        "with 95% intervals. Each is classified by the nearest label mean of the other folds. "
        "Dashed lines are the systems' normalised accuracy."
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
    figure, axes = new_figure(width=4.8, height=4.6)
    ax = axes[0, 0]
    ax.plot([0, 1], [0, 1], ":", color=GREY, label="calibrated")
    for index, system in enumerate(scores["system"]):
        if len(own := bins[bins["system"] == system]):
            ax.plot(own["confidence"], own["accuracy"], color=color(index), label=label(system))
            area = 12 + 300 * own["n"] / own["n"].sum()
            ax.scatter(own["confidence"], own["accuracy"], area, color=color(index))
    ax.set(title="Calibration", xlabel="confidence", ylabel="accuracy")
    legend_below(figure, ax)
    caption = "Accuracy in each tenth of confidence. Larger dots hold more messages."
    return Chart("calibration", figure, caption)


def _tables(
    tables: Mapping[str, pd.DataFrame], summary: pd.DataFrame, manifest: Mapping[str, Any]
) -> list[Table]:
    scores = tables["scores"]
    usage = scores[["system", *scores.filter(regex="^(latency|cost)").columns]]
    shown = [
        Table(
            "Beside a constant answer",
            summary[["system", "n", "accuracy", "low", "high", "over_constant", "p"]],
            "Accuracy once answers are normalised. p is a two-sided exact McNemar test against "
            "always giving the commonest label, with Holm's correction across the rows.",
        ),
        Table(
            "Strict scores",
            scores[["system", "n", *_MEASURES, "chance"]],
            f"accuracy needs the exact label, as a program that reads the answer would. To "
            f"normalise is to {manifest['normalisation']}.",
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
