"""What changed between checkpoints."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from lenstap.interventions.causal.verdicts import DRIVES, SMALL
from lenstap.report.page import Chart, Page, Table
from lenstap.report.style import GREY, color, label, legend_below, new_figure, state_axis
from lenstap.report.text import chance_note, is_flat

_TITLE = "What changed"
_MOST_WORDS = 6
_SAME = 1e-9
# Rounding alone can move a recovery by the same tiny amount in every replicate.
_SAME_RECOVERY = 0.005
_OUTPUT_NOTE = "In nats for each token. a is the base, b the checkpoint, and kl is KL(a ‖ b)."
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
        return Page(_TITLE, findings(tables, manifest), tables=[table])
    ends = (own.cosine, own.cka, -_resized(own))
    extremes = [column.idxmin() for column in ends if column.notna().any()]
    state = own.state[extremes[0]]
    tokens = moved[(moved.checkpoint == last) & (moved.state == state)]
    figures = [_curves(similarity, n_layers)]
    shown = [replace(table, named=tuple(map(similarity.index.get_loc, extremes)))]
    quoted = tokens.assign(token=tokens.token.map(repr))  # Or a leading space would not show.
    shown.append(Table(f"The tokens that moved most at state {state}", quoted))
    if "output" in tables:
        shown.append(Table("Predicting the next token", tables["output"], _OUTPUT_NOTE))
    if use is not None:
        if words := list(use.dropna(subset="difference").word.unique()[:_MOST_WORDS]):
            figures.append(_differences(use, words, n_layers))
        main = use.drop(columns=["readout_source", "separation_a", "separation_b"])
        main = main[list(dict.fromkeys([*_USE_COLUMNS, *main]))]
        shown.append(Table("The causal test, in the base (a) and after (b)", main, _USE_NOTE))
    return Page(_TITLE, findings(tables, manifest), figures, shown)


def findings(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> list[str]:
    """Of the last checkpoint."""
    name = manifest["checkpoints"][-1]
    own = {key: table[table.checkpoint == name] for key, table in tables.items()}
    said = list(_geometry(own["similarity"].dropna(subset="cosine"), own["moved"], name))
    if "output" in own:
        said[1:1] = [_output(row) for row in own["output"].itertuples()]
    if "use" in own:
        noun = "sense" if manifest["test"]["marked"] else "label"
        words = list(own["use"].groupby("word", sort=False))[:_MOST_WORDS]
        said += [_use(str(word), rows, noun) for word, rows in words]
        if any(sentence.startswith("Swapping") for sentence in said):
            said.append(
                f"That effect is how far a text's prediction moves towards another {noun} when it "
                f"is given what separates the {noun}s from a text of that {noun} (its donor)."
            )
    return said


def _resized(rows: pd.DataFrame) -> "pd.Series[float]":
    return (rows.effective_rank_b - rows.effective_rank_a).abs()


def _geometry(rows: pd.DataFrame, moved: pd.DataFrame, name: str) -> Iterator[str]:
    if rows.empty:
        yield f"No state is finite in both {name} and the base."
        return
    furthest = rows.loc[rows.cosine.idxmin()]
    if furthest.cosine > 1 - _SAME:
        yield f"Nothing turned: in {name}, every state measured points where it does in the base."
        return
    where = "alike at every state" if is_flat(rows.cosine) else f"most at state {furthest.state}"
    yield (
        f"The states of {name} have turned {where}, where a token's vector has a mean cosine of "
        f"{_near_one(furthest.cosine)} with its own in the base (1 is unchanged)."
    )
    if rows.cka.min() > 1 - _SAME:
        yield "The tokens only rotated or shifted together: CKA is 1 at every state."
    elif rows.cka.notna().any():
        least = rows.loc[rows.cka.idxmin()]
        where = "alike at every state" if is_flat(rows.cka) else f"most at state {least.state}"
        yield (
            f"The tokens' arrangement among themselves has changed {where}, where CKA is "
            f"{_near_one(least.cka)} (1 means that they only rotated or shifted together)."
        )
    if (resized := _resized(rows)).max() >= 0.1:
        rank = rows.loc[resized.idxmax()]
        yield (
            f"The number of directions in use (the effective rank) changes most at state "
            f"{rank.state}, from {rank.effective_rank_a:.1f} to {rank.effective_rank_b:.1f}."
        )
    tokens = moved[(moved.state == furthest.state) & (moved.cosine < 1 - _SAME)]
    if len(tokens):
        listed = (f"{row.token!r} ({_near_one(row.cosine)})" for row in tokens[:3].itertuples())
        yield f"At state {furthest.state}, the tokens that turned most are {', '.join(listed)}."


def _output(row: Any) -> str:
    if not math.isfinite(row.difference):
        return "The loss is unknown: no text has a next token, or some logits are not finite."
    if row.kl == 0 == row.difference:
        return f"The predictions have not changed, and the loss stays at {row.loss_a:.3f}."
    doubt = chance_note(row.low, row.high) if pd.notna(row.low) else ", on one text alone"
    return (
        f"The loss on these texts goes from {row.loss_a:.3f} to {row.loss_b:.3f} nats a token "
        f"({row.difference:+.2g}){doubt}. The KL divergence from the base's predictions is "
        f"{row.kl:.3g}."
    )


def _near_one(value: float) -> str:
    """With enough digits that a small change does not read as 1."""
    return f"{value:.{math.ceil(-math.log10(1 - value)) + 1 if 0.99 < value < 1 - 1e-9 else 3}f}"


def _use(word: str, rows: pd.DataFrame, noun: str) -> str:
    things = f"the {noun}s{f' of {word!r}' * (noun == 'sense' or word != 'concept')}"
    rows = rows[~rows.by_construction].dropna(subset="low")
    if rows.empty:
        return (
            f"It cannot be said whether the use of {things} has changed: that takes more contexts, "
            "and a state whose effect is not fixed by construction."
        )
    # Any two models differ in their effects, even untrained ones.
    rows = rows[rows.verdict_a.isin((DRIVES, SMALL)) | rows.verdict_b.isin((DRIVES, SMALL))]
    if rows.empty:
        return f"Neither model is shown to use {things} at any state, so no change in use is shown."
    clear = rows[(rows.low > 0) | (rows.high < 0)]
    if clear.empty:
        return f"Swapping {things} has no clearly different effect on the logits at any state."
    # Folders of the first release have no recoveries.
    bounds = clear.reindex(columns=["recovery_low", "recovery_high"])
    in_step = (bounds.recovery_low <= _SAME_RECOVERY) & (bounds.recovery_high >= -_SAME_RECOVERY)
    most = clear.loc[(clear if in_step.all() else clear[~in_step]).difference.abs().idxmax()]
    if in_step.all():
        return (
            f"Swapping {things} recovers no clearly different share of the gap: "
            f"{most.recovery_b:z.0%} against the base's {most.recovery_a:z.0%} at state "
            f"{most.state}. The effect goes from {most.effect_a:z.2f} to {most.effect_b:z.2f} "
            f"logits there, and the gap from {most.gap_a:z.2f} to {most.gap_b:z.2f}."
        )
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
    legend_below(figure, axes[0, 2])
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
    legend_below(figure, axes[0, 0])
    caption = "The causal test's effect in each checkpoint less the base's, with 95% intervals."
    return Chart("use", figure, caption)
