"""What a drift study found, in sentences computed from its tables."""

from collections.abc import Iterator

import pandas as pd

from lenstap.report.pages.drift_geometry import Tables
from lenstap.report.pages.drift_mechanism import (
    STEP_NAMES,
    last_step_means,
    main_head,
    mean_shares,
    score_curves,
)

LEVEL = 0.05
_SAME = 1e-9
_NEVER = "in no context"
#: Three contexts of each of two senses can be shuffled in only ten ways.
_TOO_FEW = 6


def findings(tables: Tables, n_layers: int, threshold: float) -> list[str]:
    return [
        *_scores(tables),
        *_separation(tables),
        *_identity(tables["summary"], threshold),
        *_context(tables),
        *_last_step(tables, n_layers),
        *_components(tables),
        *_sources(tables),
        *_lens(tables, n_layers),
    ]


def _scores(tables: Tables) -> Iterator[str]:
    for name, column, table in score_curves(tables):
        if (values := table[column]).notna().any():
            aside = ""
            if "spearman_noun" in table and "spearman_verb" in table:
                aside = f" On nouns alone it reaches {table['spearman_noun'].max():.3f}."
            if "majority" in table:
                aside = (
                    f" Always giving the commonest answer scores {table['majority'].mean():.3f}."
                )
            yield (
                f"{name} is highest at state {values.idxmax()} ({values.max():.3f}), and "
                f"{values.iloc[-1]:.3f} at the final state.{aside}"
            )


def _separation(tables: Tables) -> Iterator[str]:
    cosine = tables["separation"].query("metric == 'cosine'").dropna(subset="separation")
    if cosine.empty:
        return
    mean, words = cosine.groupby("state")["separation"].mean(), cosine["word"].unique()
    subject = f"The senses of “{words[0]}”" if len(words) == 1 else f"Senses of {len(words)} words"
    if mean.max() <= _SAME:
        yield f"{subject} are no further apart than contexts of one sense, at any state."
        return
    clear = cosine[(cosine["p"] < LEVEL) & (cosine["separation"] > 0)]
    if clear.empty and cosine["n"].max() <= _TOO_FEW:
        test = "So few contexts cannot tell that from chance."
    elif len(words) > 1:
        test = f"It beats shuffled senses (p < {LEVEL}) for {clear['word'].nunique()} of the words."
    elif clear.empty:
        test = f"Shuffled senses could give as much (p = {cosine['p'].min():.2f} at best)."
    else:
        test = (
            f"It beats shuffled senses (p < {LEVEL}) at {len(clear)} of the {len(mean)} states, "
            f"first at state {clear['state'].min()}."
        )
    yield (
        f"{subject} lie furthest apart at state {mean.idxmax()}, with a "
        f"{'mean ' * (len(words) > 1)}cosine separation of {mean.max():#.3g}; at the final state "
        f"it is {mean.iloc[-1]:#.2g}. {test}"
    )


def _identity(summary: pd.DataFrame, threshold: float) -> Iterator[str]:
    yield (
        f"Identity falls below {threshold:g} {_when(summary['half_life'])}, and ends at "
        f"{summary['final_identity'].mean():.3f} on average."
    )


def _context(tables: Tables) -> Iterator[str]:
    summary = tables["summary"].dropna(subset="lowest_context")
    if summary.empty:
        return
    mean = tables["identity"].groupby("state")["context"].mean()
    if mean.idxmin() == mean.index[-1]:
        phases = (
            f"falls from {mean.iloc[0]:.3f} to its lowest, {mean.min():.3f}, at the final state"
        )
    else:
        phases = (
            f"starts at {mean.iloc[0]:.3f}, is lowest at state {mean.idxmin()} "
            f"({mean.min():.3f}) and ends at {mean.iloc[-1]:.3f}"
        )
    forms = {"raw": "", "adjusted for anisotropy": "_adjusted", "z-scored": "_z_scored"}
    if tables["baseline"].empty:
        forms = {"raw": ""}
    when = {name: _when(summary[f"context_dominance{suffix}"]) for name, suffix in forms.items()}
    dominance = "; ".join(f"{name}, {states}" for name, states in when.items())
    if set(when.values()) == {_NEVER}:
        yield f"Context similarity {phases}. It never falls below identity ({', '.join(when)})."
    else:
        yield f"Context similarity {phases}. It falls below identity: {dominance}."


def _last_step(tables: Tables, n_layers: int) -> Iterator[str]:
    if tables["last_step"].empty:
        return
    values, column = last_step_means(tables)
    first, last = values.iloc[0], values.iloc[-1]
    span = f"From state {n_layers - 1} to the final state"
    closer = values.diff() * (-1 if column == "separation" else 1)
    step = str(closer.fillna(0).idxmax())
    owner = "the" if step in ("block", "final_norm") else "the final norm's"
    blame = f"{owner} {STEP_NAMES.get(step)} does the most ({values.diff()[step]:+#.2g})"
    if column == "between":
        if last > first + _SAME:
            yield f"{span}, context between senses rises from {first:.3f} to {last:.3f}: {blame}."
    elif first > max(last, 0) + _SAME:
        cosine = tables["separation"].query("metric == 'cosine'").groupby("state")["adjusted"]
        before, after = cosine.mean().iloc[[-3, -1]]
        adjusted = ""
        if pd.notna(after):
            adjusted = f" Adjusted for anisotropy, it goes from {before:#.2g} to {after:#.2g}."
        yield f"{span}, separation falls from {first:#.2g} to {last:#.2g}: {blame}.{adjusted}"
    elif last > _SAME:
        yield f"{span}, no separation is lost: it goes from {first:#.2g} to {last:#.2g}."


def _components(tables: Tables) -> Iterator[str]:
    if "attribution" not in tables:
        return
    shares = mean_shares(tables)
    is_attention = shares["component"].isin(["head", "attention", "attention_bias"])
    for measure in ("identity", "separation"):
        values = shares[measure]
        if values.abs().max() > _SAME:
            top = shares.loc[values.idxmin() if measure == "identity" else values.idxmax()]
            attention, mlp = values[is_attention].sum(), values[shares["component"] == "mlp"].sum()
            yield (
                f"Over all blocks, attention changes {measure} by {attention:+#.2g} and MLPs by "
                f"{mlp:+#.2g}. The largest single {'loss' if measure == 'identity' else 'gain'} "
                f"comes from {_name(top)} ({top[measure]:+#.2g})."
            )


def _sources(tables: Tables) -> Iterator[str]:
    if (sources := main_head(tables)) is None:
        return
    top, inner = sources.iloc[0], sources[~sources["in_word"] & (sources["position"] > 0)]
    weights = inner.groupby("token")["attention"].sum() / sources["id"].nunique()
    shown = ((str(t).strip() or "␣", w) for t, w in weights.nlargest(3).items())
    if listed := ", ".join(f"“{t}” ({w:.0%})" for t, w in shown):
        yield (
            f"For “{top['word']}”, the main head for {top['measure']} is "
            f"{top['layer']}.{top['head']}. Apart from the word and each text's first token, it "
            f"attends most to {listed}."
        )


def _lens(tables: Tables, n_layers: int) -> Iterator[str]:
    if "lens" in tables:
        agreeing = (tables["lens"]["output_rank"] == 1).groupby(tables["lens"]["state"]).mean()
        settled = max(agreeing.index[agreeing < 0.5], default=-1) + 1
        when = "only after the last block" if settled >= n_layers else f"from state {settled} on"
        yield f"The logit lens gives the model's own top token for half the contexts {when}."


def _when(states: "pd.Series[int]") -> str:
    reached = states.dropna()
    if reached.empty:
        return _NEVER
    low, high = int(reached.min()), int(reached.max())
    where = f"at state {low}"
    if high > low:
        where = f"at states {low} to {high} (median {reached.median():g})"
    if len(reached) < len(states):
        where += f" in {len(reached)} of {len(states)} contexts"
    return where


def _name(row: "pd.Series[object]") -> str:
    if row["component"] == "head":
        return f"head {row['layer']}.{row['head']}"
    part = {"mlp": "MLP", "attention_bias": "attention's output bias", "other": "remainder"}
    if row["component"] == "final_norm":
        return "the final norm"
    return f"the {part.get(row['component'], 'attention')} in layer {row['layer']}"
