"""Figures of what lies behind the drift, and of what it is good for."""

import numpy as np
import pandas as pd

from lenstap.report.page import Chart
from lenstap.report.pages.drift_view import DriftView, featured_words, senses_of
from lenstap.report.style import COLORS, GREY, color, heat_map, label, legend_under, new_figure

STEP_NAMES = {
    "block": "last block",
    "normalise": "normalisation",
    "gain": "gain",
    "bias": "bias",
    "final_norm": "final norm",
}
_MOST_CONTEXTS = 6
_PARTS = {"attention": "attn", "attention_bias": "bias", "mlp": "MLP", "other": "other"}


def last_step_means(view: DriftView) -> tuple["pd.Series[float]", str]:
    """By step, over words: separation or, where that is undefined, the context between senses."""
    steps = view.tables["last_step"]
    column = "separation" if steps["separation"].notna().any() else "between"
    return steps.groupby("step", sort=False)[column].mean(), column


def last_step_chart(view: DriftView) -> Chart | None:
    if view.tables["last_step"].empty:
        return None
    values, column = last_step_means(view)
    if values.isna().all():
        return None
    names = [STEP_NAMES.get(step, f"state {view.n_layers - 1}") for step in values.index]
    norms = view.tables["last_step"].groupby("step", sort=False)["norm"].mean()
    figure, axes = new_figure(1, 2)
    change = values.diff() * (-1 if column == "separation" else 1)
    shades = [COLORS[1] if 0 < step == change.max() else COLORS[0] for step in change]
    axes[0, 0].bar_label(axes[0, 0].bar(names, values, color=shades), fmt="%.4f")
    axes[0, 1].bar_label(axes[0, 1].bar(names, norms, color=GREY), fmt="%.1f")
    title = "Cosine separation" if column == "separation" else f"Cosine between {view.sense}s"
    axes[0, 0].set(title=f"{title} in the last step", ylabel="mean", xlabel="after")
    axes[0, 1].set(title="Norm", ylabel="mean length", xlabel="after")
    caption = (
        "The last block, and then each operation of the final norm. The one that brings the "
        f"{view.sense}s closest together is in orange."
    )
    return Chart("drift_last_step", figure, caption)


def lens_chart(view: DriftView) -> Chart | None:
    if "lens" not in view.tables:
        return None
    lens = view.tables["lens"]
    shown = few_contexts(lens)
    rows = lens[lens["id"].isin(shown)]
    # State L is left out, since the lens makes it state L + 1.
    states = sorted(
        {*np.linspace(0, view.n_layers - 1, min(view.n_layers, 12)).round(), view.n_layers + 1}
    )
    rows = rows[rows["state"].isin(states)]
    grid = {
        column: rows.pivot(index="state", columns="id", values=column)[shown]
        for column in ("probability", "token")
    }
    figure, axes = new_figure(1, 2, width=11.5, height=4.2, width_ratios=[2, 1])
    heat_map(
        axes[0, 0],
        grid["probability"],
        rows=list(grid["token"].index),
        columns=view.named(shown),
        value_label="probability",
        diverging=False,
        limits=(0, 1),
    )
    for (row, column), token in np.ndenumerate(grid["token"].to_numpy()):
        ink = "white" if grid["probability"].iat[row, column] > 0.55 else "black"
        axes[0, 0].text(column, row, _token(token), ha="center", va="center", size=8, color=ink)
    axes[0, 0].set(title="The top next token at each state", ylabel="state")
    axes[0, 1].plot(lens.groupby("state")["kl"].mean(), "o-")
    axes[0, 1].set(title="Distance from the output", ylabel="mean KL divergence (nats)")
    view.depth_axis(axes[0, 1])
    caption = (
        f"The logit lens: the final norm and the unembedding, applied to {view.word} at each "
        "state. The last row is the model's own prediction. A leading space is drawn as ␣."
    )
    return Chart("drift_lens", figure, caption)


def mean_shares(view: DriftView) -> pd.DataFrame:
    """Each component's shares, averaged over the words."""
    keys = ["layer", "component", "head"]
    grouped = view.tables["attribution"].groupby(keys, sort=False, dropna=False)
    return grouped[["identity", "separation"]].mean().reset_index()


def attribution_chart(view: DriftView) -> Chart | None:
    if "attribution" not in view.tables:
        return None
    shares = mean_shares(view).dropna(subset="layer")
    shares["part"] = shares["component"].map(_PARTS).fillna(shares["head"].astype(str))
    if shares.query("part == 'other'")["identity"].abs().max() < 1e-4:
        shares = shares[shares["part"] != "other"]
    measures = [name for name in ("identity", "separation") if shares[name].notna().any()]
    if not measures:
        return None
    figure, axes = new_figure(1, len(measures), width=5.75 * len(measures), height=4.2)
    for ax, measure in zip(axes.flat, measures, strict=True):
        grid = shares.pivot(index="layer", columns="part", values=measure)[shares["part"].unique()]
        heat_map(
            ax,
            grid,
            rows=list(grid.index),
            columns=list(grid.columns),
            value_label=f"change in {measure}",
        )
        ax.set(title=f"Who changes {measure}", ylabel="block")
        ax.set_xlabel("head, attention's output bias, MLP")
    caption = (
        f"What each head and MLP writes at {view.word}, as its share of the block's change. A row "
        "sums to that whole change. This is accounting, not an intervention."
    )
    return Chart("drift_attribution", figure, caption)


def main_head(view: DriftView) -> pd.DataFrame | None:
    """The sources of the head that does most for the first word."""
    if "sources" not in view.tables or view.tables["sources"].empty:
        return None
    sources = view.tables["sources"]
    sources = sources[sources["word"] == featured_words(sources)[0]]
    first = sources.iloc[0]
    keys = ["measure", "layer", "head"]
    return sources[(sources[keys] == first[keys]).all(axis=1)]


def sources_chart(view: DriftView) -> Chart | None:
    if (sources := main_head(view)) is None:
        return None
    word, measure, layer, head = sources.iloc[0][["word", "measure", "layer", "head"]]
    shown = few_contexts(sources)
    texts = [_with_gaps(view, sources[sources["id"] == name]) for name in shown]
    weights = np.full((len(texts), max(map(len, texts))), np.nan)
    figure, axes = new_figure(width=max(9, 0.85 * weights.shape[1]), height=1.3 + 0.4 * len(texts))
    for row, text in enumerate(texts):
        for column, (token, weight) in enumerate(text, weights.shape[1] - len(text)):
            weights[row, column], ink = weight, "white" if weight > 0.55 else "black"
            axes[0, 0].text(column, row, _token(token), ha="center", va="center", size=8, c=ink)
    heat_map(
        axes[0, 0],
        weights,
        rows=view.named(shown),
        columns=[],
        value_label="attention",
        diverging=False,
        limits=(0, 1),
    )
    origin = f"“{label(word)}”" if view.marked else view.word
    axes[0, 0].set_title(f"Where head {head} of block {layer} looks from {origin}")
    axes[0, 0].set_xlabel("the tokens that get most attention, in the order of the text")
    does = "adds the most separation" if measure == "separation" else "removes the most identity"
    caption = (
        f"The head that {does}. “…” stands for tokens that get less attention. Weight on a text's "
        "first token is often idle: heads rest there."
    )
    return Chart("drift_sources", figure, caption)


def _with_gaps(view: DriftView, sources: pd.DataFrame) -> list[tuple[object, float]]:
    """One text's listed tokens with their weights, and a mark wherever some are left out."""
    word = view.tables["summary"].set_index("id")["position"][sources["id"].iloc[0]]
    length = sources["n_positions"].iloc[0] if "n_positions" in sources else word + 1
    cells: list[tuple[object, float]] = []
    following = 0
    for position, token, weight in sources[["position", "token", "attention"]].to_numpy():
        cells += [("…", np.nan)] * (position > following) + [(token, weight)]
        following = position + 1
    return cells + [("…", np.nan)] * int(following < length)


def score_curves(view: DriftView) -> list[tuple[str, str, pd.DataFrame]]:
    """Each score's name, its main column, and its table by state."""
    curves = []
    if "relatedness" in view.tables:
        table = view.tables["relatedness"].set_index("state")
        curves.append(("Rank correlation with people's ratings", "spearman", table))
    if "pair_accuracy" in view.tables:
        for split, table in view.tables["pair_accuracy"].groupby("split", sort=False):
            curves.append(
                (
                    f"Accuracy at telling same from different ({split})",
                    "accuracy",
                    table.set_index("state"),
                )
            )
    if "neighbour_accuracy" in view.tables:
        table = view.tables["neighbour_accuracy"].groupby("state").mean(numeric_only=True)
        curves.append((f"Accuracy of taking the nearest text's {view.sense}", "accuracy", table))
    return [(name, main, table) for name, main, table in curves if table[main].notna().any()]


def scores_chart(view: DriftView) -> Chart | None:
    if not (curves := score_curves(view)):
        return None
    figure, axes = new_figure(1, len(curves), height=4)
    for ax, (name, main, table) in zip(axes.flat, curves, strict=True):
        for index, column in enumerate(c for c in table.columns if main in c):
            form = column.replace(main, "").strip("_").replace("z_", "z-").replace("_", " ")
            ax.plot(table[column], "o--" if index else "o-", c=color(index), label=form or "cosine")
        if "majority" in table:
            ax.plot(table["majority"], ":", color=GREY, label="always the commonest")
        ax.set(title=label(name, 60), ylabel=main)
        legend_under(ax)
        view.depth_axis(ax)
    caption = "The data set's usual score, from the cosines at each state."
    return Chart("drift_scores", figure, caption)


def few_contexts(table: pd.DataFrame, most: int = _MOST_CONTEXTS) -> list[str]:
    """The ids of some contexts, drawn from each word and sense in turn."""
    contexts = table.drop_duplicates("id")
    turn = contexts.groupby([contexts["word"], senses_of(contexts)], sort=False).cumcount()
    return list(contexts.loc[turn.sort_values(kind="stable").index[:most].sort_values(), "id"])


def _token(token: object) -> str:
    return label("" if pd.isna(token) else str(token).replace(" ", "␣"), 14)
