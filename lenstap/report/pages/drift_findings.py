"""What a drift study found, in sentences computed from its tables."""

from collections.abc import Iterator

import pandas as pd
from scipy.special import bdtrc

from lenstap.core.statistics import ALPHA
from lenstap.report.pages.drift_mechanism import (
    STEP_NAMES,
    last_step_means,
    main_head,
    mean_shares,
    score_curves,
)
from lenstap.report.pages.drift_view import DriftView
from lenstap.report.text import is_flat

_SAME = 1e-9
#: Three contexts of each of two senses can be shuffled in only ten ways.
_TOO_FEW = 6


def findings(view: DriftView) -> list[str]:
    parts = (_scores, _separation, _identity, _context, _last_step, _components, _sources, _lens)
    return [sentence for part in parts for sentence in part(view)]


def _scores(view: DriftView) -> Iterator[str]:
    for name, column, table in score_curves(view):
        values, aside = table[column].dropna(), ""
        if "spearman_verb" in table and (nouns := table.get("spearman_noun")) is not None:
            aside = f"; on nouns alone it reaches {nouns.max():.3f}" * int(nouns.notna().any())
        if "majority" in table and pd.notna(majority := table["majority"].mean()):
            aside = f"; always giving the commonest answer scores {majority:.3f}"
            aside += ", which is as good" * int(majority >= values.max())
        if is_flat(values):
            yield f"{name} is {values.max():.3f} at every state{aside}."
        else:
            end = "" if values.iloc[-1] == values.max() else f", and ends at {values.iloc[-1]:.3f}"
            yield f"{name} is best at state {values.idxmax()}, at {values.max():.3f}{end}{aside}."


def _separation(view: DriftView) -> Iterator[str]:
    if (cosine := view.cosine).empty:
        yield f"Separation is left out: it needs two {view.sense}s, and two texts that share one."
        return
    mean, words = cosine.groupby("state")["separation"].mean(), cosine["word"].unique()
    owner = f"“{words[0]}”" if len(words) == 1 else f"{len(words)} words"
    subject = f"The senses of {owner}" if view.marked else "The labels"
    if mean.max() <= _SAME:
        yield f"{subject} never lie further apart than texts of one {view.sense} do."
        return
    clear = cosine[(cosine["p"] < ALPHA) & (cosine["separation"] > 0)]
    count, shuffled, doubt = clear["word"].nunique(), f"shuffling the {view.sense}s", ""
    if clear.empty and (cosine["n"].max() <= _TOO_FEW or cosine["p"].isna().all()):
        doubt = (
            f", but that could be chance, which {cosine['n'].max()} texts are too few to rule out"
        )
    elif clear.empty:
        doubt = f", but that could be chance: {shuffled} can give as much"
        doubt += f" (p = {cosine['p'].min():.2f})"
    elif min(bdtrc(count - 1, len(words), ALPHA), clear["p"].min() * len(words)) >= ALPHA:
        doubt = ", but that could be chance among so many words"
    where = "equally far apart at every state"
    where = where if is_flat(mean) else f"furthest apart at state {mean.idxmax()}"
    end = "" if mean.iloc[-1] == mean.max() else f" and ends at {mean.iloc[-1]:#.2g}"
    yield (
        f"{subject} lie {where}{doubt}. Their separation, which is how much higher the cosine is "
        f"within a {view.sense} than between two, reaches {mean.max():#.3g} there{end}."
    )
    if count and len(words) > 1:
        yield f"For {count} of the words, that is more than {shuffled} gives (p < {ALPHA})."
    elif count:
        yield (
            f"That is more than chance: it beats {shuffled} (p < {ALPHA}) at {len(clear)} of the "
            f"{len(mean)} states, first at state {clear['state'].min()}."
        )


def _identity(view: DriftView) -> Iterator[str]:
    summary, threshold = view.tables["summary"], view.manifest["threshold"]
    subject, end = view.word.capitalize(), summary["final_identity"].mean()
    if pd.isna(end):
        return
    identity = "its identity, the cosine with that embedding,"
    if (lost := _typically(summary["half_life"])) is None:
        yield (
            f"{subject} never loses its likeness to its own embedding: {identity} stays above "
            f"{threshold:g} and ends at {end:.3f}."
        )
    else:
        yield (
            f"{subject} stops resembling its own embedding {lost}: {identity} falls below "
            f"{threshold:g} there and ends at {end:.3f} on average."
        )


def _context(view: DriftView) -> Iterator[str]:
    summary = view.tables["summary"].dropna(subset="lowest_context")
    mean = view.tables["identity"].groupby("state")["context"].mean().dropna()
    if summary.empty or mean.empty:
        return
    if is_flat(mean):
        yield f"The cosine between texts is {mean.max():.3f} at every state."
        return
    end = "" if mean.iloc[-1] == mean.min() else f", and is {mean.iloc[-1]:.3f} in the end"
    start = "is" if mean.iloc[0] == mean.min() else f"goes from {mean.iloc[0]:.3f} to"
    yield (
        f"{view.word.capitalize()} differs most from text to text at state {mean.idxmin()}: the "
        f"cosine between texts {start} {mean.min():.3f}{end}."
    )
    raw, adjusted = (_typically(summary[f"context_dominance{s}"]) for s in ("", "_adjusted"))
    if summary["final_identity"].isna().all():
        return
    if summary["context_dominance"].eq(0).fillna(False).all():
        yield (
            f"Position, and not context, sets the texts apart at first: before any block has run, "
            f"{view.word} is less like itself in other texts than like its own embedding."
        )
    elif raw is not None:
        yield (
            f"Context takes over {raw}: there {view.word} is less like itself in other texts than "
            "like its own embedding."
        )
    elif adjusted is not None:
        yield (
            "Context takes over only once the likeness that all tokens share is discounted: then "
            f"{view.word} is less like itself in other texts than like its embedding {adjusted}."
        )
    else:
        yield (
            f"Context never takes over: {view.word} stays more like itself in other texts than "
            "like its own embedding."
        )


def _last_step(view: DriftView) -> Iterator[str]:
    if view.tables["last_step"].empty:
        return
    values, column = last_step_means(view)
    first, last = values.iloc[0], values.iloc[-1]
    closer = values.diff() * (-1 if column == "separation" else 1)
    step = str(closer.fillna(0).idxmax())
    owner = "The" if step in ("block", "final_norm") else "The final norm's"
    blame = f"{owner} {STEP_NAMES.get(step)} does most to bring the {view.sense}s back together"
    span = f"from state {view.n_layers - 1} to the end"
    if column == "between":
        if last > first + _SAME:
            yield f"{blame}: {span}, the cosine between them rises from {first:.3f} to {last:.3f}."
    elif first > max(last, 0) + _SAME:
        yield f"{blame}: {span}, separation falls from {first:#.2g} to {last:#.2g}."
        adjusted = view.cosine.groupby("state")["adjusted"].mean()
        before, after = adjusted.reindex([view.n_layers - 1, view.n_layers + 1])
        if pd.notna(after - before):
            verdict = "remains" if after < before else "vanishes"
            yield (
                f"That fall {verdict} once the likeness that all tokens share is discounted: "
                f"separation then goes from {before:#.2g} to {after:#.2g}."
            )
    elif last > _SAME:
        yield f"No separation is lost at the end: {span}, it goes from {first:#.2g} to {last:#.2g}."


def _components(view: DriftView) -> Iterator[str]:
    if "attribution" not in view.tables:
        return
    shares = mean_shares(view)
    is_attention = shares["component"].isin(["head", "attention", "attention_bias"])
    for measure, does, sign in (("separation", "adds", 1), ("identity", "removes", -1)):
        values = shares[measure]
        if (sign * values).max() > _SAME:
            top = shares.loc[(sign * values).idxmax()]
            attention, mlp = values[is_attention].sum(), values[shares["component"] == "mlp"].sum()
            yield (
                f"{_name(top)} {does} the most {measure} ({top[measure]:+#.2g}); all attention "
                f"together changes it by {attention:+#.2g}, and all MLPs by {mlp:+#.2g}."
            )


def _sources(view: DriftView) -> Iterator[str]:
    if (sources := main_head(view)) is None:
        return
    top, inner = sources.iloc[0], sources[~sources["in_word"] & (sources["position"] > 0)]
    inner = inner[inner["attention"] > 0]
    weights = inner.groupby("token")["attention"].sum() / sources["id"].nunique()
    shown = ((str(t).strip() or "␣", w) for t, w in weights.nlargest(3).items())
    if listed := ", ".join(f"“{t}” ({w:.0%})" for t, w in shown):
        does = "adds most separation" if top["measure"] == "separation" else "removes most identity"
        whose = f" for “{top['word']}”" if view.marked else ""
        yield (
            f"Head {top['head']} of block {top['layer']}, the head that {does}{whose}, looks most "
            f"at {listed}, leaving aside {view.word} itself and each text's first token."
        )


def _lens(view: DriftView) -> Iterator[str]:
    if (lens := view.tables.get("lens")) is not None and lens["output_rank"].notna().any():
        agreeing = (lens["output_rank"] == 1).groupby(lens["state"]).mean()
        settled = max(agreeing.index[agreeing < 0.5], default=-1) + 1
        when = f"{'only ' * int(settled >= view.n_layers)}at state {min(settled, view.n_layers)}"
        yield (
            f"The model settles on its next token {when}: from there on, reading the state as if "
            "it were the last gives that token in at least half of the texts."
        )


def _typically(states: "pd.Series[int]") -> str | None:
    """Where contexts reach something, by the median of those that do. None if none does."""
    reached = states.dropna()
    if reached.empty:
        return None
    where = f"at state {reached.quantile(0.5, interpolation='lower'):.0f}"
    where = where if reached.nunique() == 1 else f"typically {where}"
    if len(reached) < len(states):
        return f"in {len(reached)} of the {len(states)} texts, {where}"
    return where


def _name(row: "pd.Series[object]") -> str:
    if row["component"] == "final_norm":
        return "The final norm"
    parts = {
        "head": f"Head {row['head']} of",
        "mlp": "The MLP of",
        "attention": "The attention of",
        "attention_bias": "The attention's output bias of",
        "other": "What is neither attention nor MLP in",
    }
    return f"{parts[row['component']]} block {row['layer']}"
