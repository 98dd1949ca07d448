"""What changed between checkpoints."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from lenstap.interventions.causal.verdicts import TOO_LITTLE
from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import GREY, color, label, new_figure, state_axis

_TITLE = "What changed"
_MOST_WORDS = 6
_NOTE = "effective_rank_a is the base's, and effective_rank_b the checkpoint's."
_USE_COLUMNS = ("checkpoint", "word", "state", "effect_a", "effect_b", "difference", "low", "high")
_USE_NOTE = (
    "gap is how far the readout differs between a text and its donor. It and effect are in logits. "
    "No finding names a state whose effect is fixed by construction, as the last one's is."
)


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    similarity, moved, use = tables["similarity"], tables["moved"], tables.get("use")
    last, n_layers = manifest["checkpoints"][-1], manifest["n_layers"]
    own = similarity[similarity.checkpoint == last].dropna(subset="cosine")
    table = Table("Similarity to the base", similarity.drop(columns=["site", "n"]), _NOTE)
    if own.empty:
        return Page(_TITLE, [f"No state is finite in both {last} and the base."], tables=[table])
    resized = (own.effective_rank_b - own.effective_rank_a).abs()
    extremes = [own.cosine.idxmin()]
    if own.cka.notna().any():
        extremes += [own.cka.idxmin(), resized.idxmax()]
    state = own.state[extremes[0]]
    tokens = moved[(moved.checkpoint == last) & (moved.state == state)]
    findings = list(_geometry([own.loc[at] for at in extremes], tokens, last))
    figures = [_curves(similarity, n_layers)]
    shown = [replace(table, named=tuple(map(similarity.index.get_loc, extremes)))]
    quoted = tokens.assign(token=tokens.token.map(repr))  # Or a leading space would not show.
    shown.append(Table(f"The tokens that moved most at state {state}", quoted))
    if use is not None:
        words = list(use[use.checkpoint == last].groupby("word", sort=False))[:_MOST_WORDS]
        noun = "sense" if manifest["test"]["marked"] else "label"
        findings += [_use(str(word), rows, noun) for word, rows in words]
        findings.append(
            f"That effect is how far a text's prediction moves towards another {noun} when it is "
            f"given what separates the {noun}s from a text of that {noun} (its donor)."
        )
        figures.append(_differences(use, [word for word, _ in words], n_layers))
        main = use.drop(columns=["readout_source", "separation_a", "separation_b"])
        main = main[list(dict.fromkeys([*_USE_COLUMNS, *main]))]
        shown.append(Table("The causal test, in the base (a) and after (b)", main, _USE_NOTE))
    return Page(_TITLE, findings, figures, shown)


def _geometry(extremes: list[Any], tokens: pd.DataFrame, name: str) -> Iterator[str]:
    """From the rows with the lowest cosine, the lowest CKA and the largest change of rank."""
    furthest, *others = extremes
    if furthest.cosine > 1 - 1e-9:
        yield f"Nothing turned: in {name}, every state measured points where it does in the base."
        return
    yield (
        f"The states of {name} have turned most at state {furthest.state}, where a token's vector "
        f"has a mean cosine of {_near_one(furthest.cosine)} with its own in the base (1 is "
        "unchanged)."
    )
    if others:
        least, rank = others
        yield (
            f"The tokens' arrangement among themselves has changed most at state {least.state}, "
            f"where CKA is {_near_one(least.cka)} (1 means that they only rotated or shifted "
            "together)."
        )
        yield (
            f"The number of directions in use (the effective rank) changes most at state "
            f"{rank.state}, from {rank.effective_rank_a:.1f} to {rank.effective_rank_b:.1f}."
        )
    if len(tokens):
        listed = (f"{row.token!r} ({_near_one(row.cosine)})" for row in tokens[:3].itertuples())
        yield f"At state {furthest.state}, the tokens that turned most are {', '.join(listed)}."


def _near_one(value: float) -> str:
    """With enough digits that a small change does not read as 1."""
    return f"{value:.{math.ceil(-math.log10(1 - value)) + 1 if 0.99 < value < 1 - 1e-9 else 3}f}"


def _use(word: str, rows: pd.DataFrame, noun: str) -> str:
    things = f"the {noun}s{f' of {word!r}' * (noun == 'sense' or word != 'concept')}"
    rows = rows[~rows.by_construction & (rows.verdict_b != TOO_LITTLE)].dropna(subset="low")
    if rows.empty:
        return (
            f"It cannot be said whether the use of {things} has changed: that takes more contexts, "
            "and a state whose effect is not fixed by construction."
        )
    clear = rows[(rows.low > 0) | (rows.high < 0)]
    if clear.empty:
        return f"Swapping {things} has no clearly different effect on the logits at any state."
    most = clear.loc[clear.difference.abs().idxmax()]
    return (
        f"Swapping {things} has a {'larger' if most.difference > 0 else 'smaller'} effect than in "
        f"the base, above all at state {most.state}: {most.effect_b:z.2f} logits against "
        f"{most.effect_a:z.2f} (the difference's 95% interval is {most.low:.2g} to "
        f"{most.high:.2g}, not corrected for picking that state)."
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
