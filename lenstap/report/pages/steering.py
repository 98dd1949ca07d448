"""Steering: the behaviour that each setting brings about, against what it costs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lenstap.report.page import Chart, Page, Table, View, view_numbers
from lenstap.report.style import GREY, color, legend_below, new_figure
from lenstap.report.text import printable, running_text
from lenstap.studies.steering import choice as said

_SAMPLE_PROMPTS, _PANELS_ACROSS = 3, 3
MOST_TOKENS = 100_000
_KINDS = {"none": "unsteered", "given": "steered", "random": "random direction"}


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    curve, choice, generations = tables["curve"], tables["choice"], tables["generations"]
    limit = manifest["max_loss_rise"]
    note = (
        f"Over all prompts. Text is damaged if its loss is more than {limit:g} above the unsteered "
        f"text's, or its share of different tokens under {said.LEAST_DISTINCT:.0%} of that one's."
    )
    columns = ["state", "strength", "score", "low", "high", "random_score", "loss", "distinct"]
    settings = (choice if len(choice) else curve.tail(1))[["state", "strength"]]
    shown = [
        Table("Every setting", curve[[*columns, "damaged"]], note),
        _samples(generations, settings),
    ]
    figures = [_chart(curve, choice, limit)] if curve.score.notna().any() else []
    tokens = tables.get("tokens")
    view = None if tokens is None else _coloured(generations, tokens, *settings.iloc[0])
    return Page("Steering", list(_findings(choice, curve)), figures, shown, view=view)


def _findings(choice: pd.DataFrame, curve: pd.DataFrame) -> Iterator[str]:
    if curve.score.isna().all():
        yield "The score failed on every text, so no setting was chosen. The texts are kept."
        return
    if (choice.verdict == said.TOO_FEW).all():
        yield (
            f"No setting could be tested: that needs scores for {2 * said.FEWEST_HELD_OUT} "
            "different prompts, half to choose on and half to test on."
        )
        return
    if choice.verdict.iloc[0] != said.WORKS:
        yield "No setting was found to work without damage."
    for _, row in choice[choice.verdict != said.TOO_FEW].iterrows():
        outcome = {
            said.WORKS: "works without damage",
            said.DAMAGES: "raises the score, but damages the text",
            said.LIKE_RANDOM: "raises the score, but not clearly more than a random direction",
            said.NO_EFFECT: "does not clearly raise the score",
        }[row.verdict]
        yield (
            f"State {row.state} at strength {row.strength:g} {outcome}. On {row.prompts} prompts "
            f"that had no part in choosing it, it scores {row.score:.3g} (95% interval "
            f"{row.low:.3g} to {row.high:.3g}), against {row.unsteered_score:.3g} unsteered and "
            f"{row.random_score:.3g} for a random direction. The loss goes from "
            f"{row.unsteered_loss:.2f} to {row.loss:.2f}, and the share of different tokens from "
            f"{row.unsteered_distinct:.0%} to {row.distinct:.0%}."
        )


def _samples(generations: pd.DataFrame, settings: pd.DataFrame) -> Table:
    plain = settings.head(1).assign(strength=0.0)
    texts = pd.concat([plain, settings]).merge(generations)
    first = texts.sort_values(["held_out", "prompt_id"], ascending=[False, True]).prompt_id.unique()
    texts = texts[texts.prompt_id.isin(first[:_SAMPLE_PROMPTS])]
    texts = texts.sort_values("prompt_id", kind="stable")
    texts = texts.assign(prompt=_ends(texts.prompt), direction=texts.direction.map(_KINDS))
    note = "The first held-out prompts, whatever their scores."
    return Table("Sample texts", texts[["prompt", "direction", "state", "strength", "text"]], note)


def _ends(prompts: pd.Series) -> pd.Series:
    """A chat's template fills the start of its prompt."""
    return prompts.str.replace(r"(?s)^.+(.{60})$", r"…\1", regex=True)


def _coloured(
    generations: pd.DataFrame, tokens: pd.DataFrame, state: float, strength: float
) -> View:
    """Every setting's texts, token by token. It opens on the given setting."""
    sizes = generations.groupby("prompt_id").n_tokens.sum().cumsum()
    kept = sizes.index[: max((sizes <= MOST_TOKENS).sum(), 1)]
    texts, rows = (
        generations[generations.prompt_id.isin(kept)],
        tokens.groupby("generation").indices,
    )
    measures = ["projection", "loss"]
    values, words = tokens[measures].to_numpy(), tokens.token.to_numpy()
    texts = texts.assign(prompt=_ends(texts.prompt).map(printable))

    def coloured(text: Any) -> dict[str, Any]:
        at = rows[text.generation]
        about = {"prompt": text.prompt, "score": view_numbers(text.score)}
        about["token"] = running_text(words[at])
        return about | dict(zip(measures, view_numbers(values[at].T), strict=True))

    groups = dict(list(texts.groupby(["state", "strength", "direction"])))
    settings = [
        {"name": f"state {own}, strength {size:g}, {_KINDS[kind]}", "state": int(own)}
        | {"texts": list(map(coloured, group.itertuples()))}
        for (own, size, kind), group in groups.items()
    ]
    first = next((at for at, key in enumerate(groups) if key[:2] == (state, strength)), 0)
    note = "Both measures are read from the unsteered model, on the text as it was written."
    if len(kept) < len(sizes):
        note += f" These are the first {len(kept)} of {len(sizes)} prompts; the tables have all."
    return View("generations", {"settings": settings, "measures": measures, "first": first}, note)


def _chart(curve: pd.DataFrame, choice: pd.DataFrame, limit: float) -> Chart:
    states = list(curve.groupby("state"))
    across = min(len(states), _PANELS_ACROSS)
    figure, axes = new_figure(-(len(states) // -across), across, sharex=True, sharey=True)
    # The marks of points that are closer than this would overlap.
    apart = 0.05 * np.array([max(np.ptp(curve.loss), limit), np.ptp(curve.score.dropna())])
    for ax in axes.flat[len(states) :]:
        ax.remove()
    for ax, (state, own) in zip(axes.flat, states, strict=False):
        plain, damaged = own[own.strength == 0].iloc[0], own[own.damaged]
        ax.axvline(plain.loss + limit, color=color(1), ls=":", lw=1, label="most loss allowed")
        ax.plot(own.random_loss, own.random_score, "s-", color=GREY, lw=1, label="random direction")
        ax.plot(own.loss, own.score, "o-", color=color(0), label="direction")
        ax.vlines(own.loss, own.low, own.high, color=color(0), linewidth=1)
        ax.plot(damaged.loss, damaged.score, "x", color=color(1), ms=9, label="damaged")
        chosen = own.merge(choice[choice.verdict == said.WORKS][["state", "strength"]])
        if len(chosen):
            ax.plot(
                chosen.loss, chosen.score, "o", color=color(2), mfc="none", ms=12, label="chosen"
            )
        ax.plot(plain.loss, plain.score, "D", color="black", ms=5, label="unsteered")
        marked = [plain[["loss", "score"]].to_numpy(float)]
        for strength, *point in own[["strength", "loss", "score"]].to_numpy():
            if all((abs(point - other) > apart).any() for other in marked):
                ax.annotate(f"{strength:g}", point, (7, -9), textcoords="offset points", size=8)
                marked.append(np.array(point))
        ax.set(title=f"state {state}", xlabel="cost: the unsteered model's loss")
        ax.tick_params(labelbottom=True)
    for ax in axes[:, 0]:
        ax.set_ylabel("behaviour: mean score")
    legend_below(figure, *axes.flat[: len(states)])
    caption = (
        "Over all prompts, with 95% intervals. The numbers are strengths. A loop has "
        "a low loss, so text can be damaged to the left of the line too."
    )
    return Chart("steering", figure, caption)
