"""What changed between checkpoints."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import GREY, color, label, new_figure, state_axis

_MOST_WORDS = 6


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    similarity, moved, use = tables["similarity"], tables["moved"], tables.get("use")
    last, n_layers = manifest["checkpoints"][-1], manifest["n_layers"]
    own = similarity[similarity.checkpoint == last].dropna(subset="cosine")
    shown = [Table("Similarity to the base", similarity.drop(columns=["site", "n"]))]
    if own.empty:
        return Page("What changed", ["No state is finite in both checkpoints."], tables=shown)
    furthest = own.loc[own.cosine.idxmin()]
    tokens = moved[(moved.checkpoint == last) & (moved.state == furthest.state)]
    findings = _geometry(own, furthest, tokens, last)
    figures = [_curves(similarity, n_layers)]
    shown.append(Table(f"The tokens that moved most at state {furthest.state}", tokens))
    if use is not None:
        words = list(use[use.checkpoint == last].groupby("word", sort=False))[:_MOST_WORDS]
        findings += [_use(str(word), rows) for word, rows in words]
        figures.append(_differences(use, [word for word, _ in words], n_layers))
        shown.append(Table("The causal test, in the base (a) and after (b)", use))
    return Page("What changed", findings, figures, shown)


def _geometry(own: pd.DataFrame, furthest: Any, tokens: pd.DataFrame, name: str) -> list[str]:
    if furthest.cosine > 1 - 1e-9:
        return [f"Nothing turned: in {name}, every state points where it does in the base."]
    findings = [
        f"The states of {name} have turned most at state {furthest.state}, where a token's vector "
        f"has a cosine of {furthest.cosine:.3f} with its own in the base (1 is unchanged)."
    ]
    if own.cka.notna().any():
        least = own.loc[own.cka.idxmin()]
        rank = own.loc[(own.effective_rank_b - own.effective_rank_a).abs().idxmax()]
        findings += [
            f"The tokens' arrangement among themselves has changed most at state {least.state}, "
            f"where CKA is {least.cka:.3f} (1 means that they only rotated or shifted together).",
            f"The number of directions in use changes most at state {rank.state}, from "
            f"{rank.effective_rank_a:.0f} to {rank.effective_rank_b:.0f} (the effective rank).",
        ]
    if len(tokens):
        listed = ", ".join(f"{row.token!r} ({row.cosine:.2f})" for row in tokens[:3].itertuples())
        findings.append(f"At state {furthest.state}, the tokens that turned most are {listed}.")
    return findings


def _use(word: str, rows: pd.DataFrame) -> str:
    clear = rows[(rows.low > 0) | (rows.high < 0)]
    subject = f"Swapping the direction that separates the labels of {word!r}"
    if clear.empty:
        return f"{subject} has no clearly different effect on the logits at any state."
    most = clear.loc[clear.difference.abs().idxmax()]
    return (
        f"{subject} at state {most.state} moves the readout by {most.effect_b:.2f} logits, against "
        f"{most.effect_a:.2f} in the base (95% interval of the difference {most.low:.2f} to "
        f"{most.high:.2f}, not corrected for picking that state)."
    )


def _curves(similarity: pd.DataFrame, n_layers: int) -> Chart:
    figure, axes = new_figure(1, 3)
    titles = {"cosine": "Paired cosine", "cka": "Linear CKA", "effective_rank_b": "Effective rank"}
    checkpoints = list(similarity.groupby("checkpoint", sort=False))
    base = checkpoints[0][1]
    axes[0, 2].plot(base.state, base.effective_rank_a, "--", color=GREY, label="base")
    for ax, (column, title) in zip(axes[0], titles.items(), strict=True):
        for at, (name, rows) in enumerate(checkpoints):
            ax.plot(rows.state, rows[column], "o-", color=color(at), label=label(name, 28))
        state_axis(ax, n_layers)
        ax.set(title=title, xlabel="state")
        ax.ticklabel_format(axis="y", useOffset=False)
    axes[0, 2].legend()
    caption = (
        "Each checkpoint against the base, on the same tokens. State 0 is the embedding, state N "
        "is the stream after N blocks, and the shaded one is after the final norm."
    )
    return Chart("similarity", figure, caption)


def _differences(use: pd.DataFrame, words: list[Any], n_layers: int) -> Chart:
    figure, axes = new_figure(len(words), 1)
    for ax, word in zip(axes[:, 0], words, strict=True):
        for at, (name, rows) in enumerate(use[use.word == word].groupby("checkpoint", sort=False)):
            ax.plot(rows.state, rows.difference, "o-", color=color(at), label=label(name))
            ax.fill_between(rows.state, rows.low, rows.high, color=color(at), alpha=0.15, lw=0)
        ax.axhline(0, color=GREY, linewidth=1)
        state_axis(ax, n_layers)
        ax.set(title=label(word), ylabel="change in effect (logits)")
    axes[0, 0].legend()
    caption = "The causal test's effect in each checkpoint less the base's, with 95% intervals."
    return Chart("use", figure, caption)
