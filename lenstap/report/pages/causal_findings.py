"""What the causal test found, in sentences that say only what a test supports."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pandas as pd
from scipy.stats import binom

from lenstap.core.statistics import ALPHA
from lenstap.interventions.causal import verdicts as said
from lenstap.report.text import component_name

Tables = Mapping[str, pd.DataFrame]

_CLAUSES = {
    said.SMALL: "the effect is real, but under a tenth of the gap",
    said.STEERABLE: "the subspace can steer the logits, but the whole state hardly moves them",
    said.NOT_SPECIFIC: "the patch moves other outputs as much as the contrast's",
    said.UNUSED: "the {noun}s are separated, but the patch hardly moves this readout",
    said.NOT_SEPARATED: "the {noun}s are not separated by cosine",
    said.TOO_LITTLE: "there is too little data to say",
    said.NOT_FINITE: said.NOT_FINITE,
}
_SOURCES = {
    "given": "the tokens that stand for each {noun}",
    "answers": "the contexts' answers",
    "text": "the tokens that follow each {noun} in the text, which the model never sees",
    "model": "tokens that were chosen from the model's own logits",
}
_NO_PLACEBOS = "Without placebos, the senses' contexts cannot be told from the word's own sense."
_GIVEN = "the given direction"
# A headline whose best p is above this says that it could be chance.
_NARROW = 0.01


def subject(own: Tables, manifest: Mapping[str, Any]) -> str:
    """Such as "the senses of 'light' (color, weight)"."""
    word, labels = own["verdicts"].word.iloc[0], list(own["contrast_tokens"].sense.unique())
    listed = ", ".join(labels[:4]) + ", …" * (len(labels) > 4)
    if manifest["marked"]:
        return f"the senses of {word!r} ({listed})"
    return f"the labels{f' of {word!r}' * (word != 'concept')} ({listed})"


def overall(tables: Tables, manifest: Mapping[str, Any]) -> Iterator[str]:
    verdicts, things = tables["verdicts"], "words" if manifest["marked"] else "concepts"
    by_word = {str(word): own for word, own in verdicts.groupby("word", sort=False)}
    untested = {word: why for word, own in by_word.items() if (why := _why_untested(own))}
    tested = [own[~own.by_construction] for word, own in by_word.items() if word not in untested]
    if tested:
        noun, count = _noun(manifest), sum(said.DRIVES in set(own.verdict) for own in tested)
        what = _GIVEN if _is_given(manifest) else f"the separation between {noun}s"
        yield (
            f"For {count} of {len(tested)} {things}, {what} drives the "
            f"logits at some state{_doubt(pd.concat(tested))}{_by_luck(count, len(tested), ALPHA)}."
        )
        if count and manifest["marked"]:
            yield _senses_or_contexts(tested, tables.get("placebos"))
        yield (
            f"To drive them means that giving a context only the {noun} subspace of a context with "
            f"another {noun} (its donor) closes part of the gap, which is how far the two differ "
            "in the logits of tokens that were chosen without the model."
        )
    if untested:
        word, why = next(iter(untested.items()))
        which = len(untested) if tested else "any"
        yield f"There is no verdict on {which} of the {len(by_word)} {things}; for {word!r}, {why}."


def _senses_or_contexts(tested: list[pd.DataFrame], placebos: pd.DataFrame | None) -> str:
    driving = (own for own in tested if said.DRIVES in set(own.verdict))
    ranks = [rank for own in driving if (rank := _PlaceboRank.of(own, placebos))]
    if not ranks:
        return _NO_PLACEBOS
    first, chance = sum(rank.rank == 1 for rank in ranks), 1 / ranks[0].among
    verdict = _by_luck(first, len(ranks), chance) or ", so it is the word's sense" * bool(first)
    rest = f" In {len(ranks) - first}, the senses' contexts may be enough." * (first < len(ranks))
    return (
        f"In {first} of those {len(ranks)} the word does more than each of {ranks[0].among - 1} "
        f"placebos (plain nouns in its place){verdict}.{rest}"
    )


def _by_luck(count: int, trials: int, chance: float) -> str:
    """The end of a sentence about a count that passes of this chance could well reach."""
    if not count or binom.sf(count - 1, trials, chance) <= ALPHA + 1e-9:
        return ""
    return f", which could be chance: 1 in {1 / chance:.0f} may pass with nothing to find"


def _why_untested(verdicts: pd.DataFrame) -> str | None:
    """Why a word has no verdict. That is no evidence against it."""
    free = verdicts[~verdicts.by_construction]
    if (verdicts.verdict == said.TOO_LITTLE).all():
        return _reason(free if len(free) else verdicts)
    if len(withheld := verdicts[verdicts.verdict == said.NO_READOUT]):
        return _reason(withheld)
    if verdicts.readout_source.iloc[0] == "model":
        return f"there is no independent readout: {said.NEEDS_READOUT}"
    return None if len(free) else "every tested state is fixed by construction"


def of_word(own: Tables, manifest: Mapping[str, Any]) -> Iterator[str]:
    verdicts, noun, name = own["verdicts"], _noun(manifest), subject(own, manifest)
    free, why = verdicts[~verdicts.by_construction], _why_untested(verdicts)
    rank = _PlaceboRank.of(free, own.get("placebos"))
    if why:
        yield f"There is no verdict on {name}: {why}."
    elif said.DRIVES in set(free.verdict):
        some = ", for at least one pair of them" * (own["contrast_tokens"].sense.nunique() > 2)
        what = _GIVEN if _is_given(manifest) else "the separation"
        yield (
            f"Yes: at {_states(free.state[free.verdict == said.DRIVES])} {what} drives the "
            f"logits for {name}{some}{_doubt(free)}{_narrowly(free)}."
            f"{_whose(rank) * manifest['marked']}"
        )
    else:
        yield _no(free, name, noun)
    if (verdicts.verdict == said.TOO_LITTLE).all():
        return
    readout = _readout(verdicts.readout_source.iloc[0], manifest).format(noun=noun)
    yield f"The readout, or contrast, is the logit difference between {readout}{_where(manifest)}."
    if not why:
        yield from _sizes(free, next(own["gaps"].itertuples()), noun)
    clauses = [
        f"at {_states(rows.state)} {clause.format(noun=noun)}"
        for verdict, clause in _CLAUSES.items()
        if 0 < len(rows := free[_outcomes(free) == verdict]) < len(free)
    ]
    if clauses:
        yield f"A{'; '.join(clauses)[1:]}."
    if len(accuracy := verdicts.accuracy.dropna()):
        least, most = f"{accuracy.min():.0%}", f"{accuracy.max():.0%}"
        yield (
            f"A probe for the {noun} is right about "
            f"{most if least == most else f'{least} to {most}'} of held-out contexts"
            f"{', by state' * (least != most)}, against {verdicts.accuracy_chance.iloc[0]:.0%} for "
            "a constant guess; that alone shows no use."
        )
    if not free.verdict.isin([said.DRIVES, said.SMALL]).any():
        return  # There is no effect for placebos and components to explain.
    if rank:
        verb = "is" if len(rank.states) == 1 else "averages"
        yield (
            f"At {_states(rank.states)} the word's effect {verb} "
            f"{rank.effect:z.2f} logits, against {rank.typical:z.2f} for a typical placebo (a "
            f"plain noun in its place), and ranks {rank.rank} of {rank.among}."
        )
    if len(own.get("components", ())):
        yield from _components(own["components"])


def _is_given(manifest: Mapping[str, Any]) -> bool:
    """Whether the user's direction was tested, and not one fitted to the labels."""
    return str(manifest.get("subspace")).startswith("given")


def _readout(source: str, manifest: Mapping[str, Any]) -> str:
    has_classes = manifest.get("predicts") in ("classes", "tags")
    return _SOURCES[source].replace("tokens", "classes") if has_classes else _SOURCES[source]


def _where(manifest: Mapping[str, Any]) -> str:
    if (predicts := manifest.get("predicts", "next")) != "next":  # Earlier results do not say.
        return ", taken at the mask" if predicts == "mask" else ""
    suffix = manifest["suffix"]
    return f", taken after {suffix!r}" if suffix else ", taken at the last token read"


def _no(free: pd.DataFrame, name: str, noun: str) -> str:
    found, opening = set(_outcomes(free)), f"No state is shown to drive the logits for {name}"
    if said.WRONG_SIGN in found:
        return f"{opening}, since {_reason(free[free.verdict == said.WRONG_SIGN])}."
    if len(found) > 1 or not found <= set(_CLAUSES):
        return f"{opening}."
    return f"{opening}: at {_states(free.state)} {_CLAUSES[found.pop()].format(noun=noun)}."


def _outcomes(rows: pd.DataFrame) -> pd.Series:
    """The verdicts, but an overflow is not called a lack of data."""
    return rows.verdict.where(rows.reason != said.NOT_FINITE, said.NOT_FINITE)


def _whose(rank: "_PlaceboRank | None") -> str:
    if rank is None:
        return f" {_NO_PLACEBOS}"
    if rank.rank > 1:
        return " The senses' contexts may be enough: a placebo in the word's place does as much."
    if 1 / rank.among > ALPHA:
        return " The word does more than every placebo, but among so few that could be chance."
    return (
        f" It is the word's sense, and not only the contexts: at {_states(rank.states)} no placebo "
        f"does as much, which by chance holds for 1 word in {rank.among}."
    )


def _narrowly(free: pd.DataFrame) -> str:
    tests = free[free.verdict == said.DRIVES][["separation_p", "p", "specificity_p"]]
    p = tests.max(axis=1).min()
    return f", though narrowly (p = {p:.2f}), so it could be chance" * bool(p > _NARROW)


def named_row(verdicts: pd.DataFrame) -> Any:
    """The row whose effect a finding gives: the largest, of those that drive if any do."""
    free = verdicts[~verdicts.by_construction].dropna(subset="effect")
    driving = free[free.verdict == said.DRIVES]
    return (driving if len(driving) else free).effect.idxmax() if len(free) else None


def _sizes(free: pd.DataFrame, gap: Any, noun: str) -> Iterator[str]:
    if pd.notna(gap.gap):
        advice = getattr(gap, "advice", said.MORE_CONTEXTS)  # Earlier results hold none.
        yield (
            f"The gap, or how far that readout differs between a context and one of another {noun} "
            f"(its donor), is {gap.gap:z.2f} logits ({gap.low:z.2f} to {gap.high:z.2f})"
            f"{'' if gap.clear else f', which could be chance: read other tokens, or {advice}'}."
        )
    if (row := named_row(free)) is not None:
        best = free.loc[row]
        shares = {"the gap": best.recovery, "the whole state's effect": best.share_of_full}
        parts = [f"{share:z.0%} of {whole}" for whole, share in shares.items() if pd.notna(share)]
        yield (
            f"At state {best.state}, giving a context only its donor's part of the {noun} subspace "
            f"moves the readout by {best.effect:z.2f} logits ({best.low:z.2f} to {best.high:z.2f})"
            f"{', which is ' * bool(parts)}{' and '.join(parts)}"
            f"{'' if best.p < ALPHA else '; that could be chance'}."
        )


@dataclass(frozen=True)
class _PlaceboRank:
    """A word's effect among its placebos', as means over the states at which those were run."""

    states: pd.Series
    effect: float
    typical: float
    rank: int
    among: int

    @classmethod
    def of(cls, free: pd.DataFrame, placebos: pd.DataFrame | None) -> "_PlaceboRank | None":
        if placebos is None:
            return None
        rows = placebos.merge(free[["word", "state"]])
        own, effects = free[free.state.isin(rows.state)], rows.groupby("placebo").effect.mean()
        if effects.isna().all() or own.effect.isna().any():
            return None
        rank = 1 + int((~(effects < own.effect.mean())).sum())
        return cls(own.state, own.effect.mean(), effects.median(), rank, len(effects) + 1)


def _components(table: pd.DataFrame) -> Iterator[str]:
    for role, verb in (("writer", "written"), ("reader", "read")):
        rows = table[(table.role == role) & (table.p < ALPHA) & (table.effect > 0)]
        where = f"The subspace at state {table.state.iloc[0]} is {verb}"
        names = [
            f"{component_name(row.component)} ({row.effect:.2f} logits)"
            for row in rows.nlargest(3, "effect").itertuples()
        ]
        yield (
            f"{where} above all by {', '.join(names)}."
            if names
            else f"{where} by no one head or MLP clearly enough to name it."
        )


def _doubt(free: pd.DataFrame) -> str:
    return f", but {said.UNCHECKED}" * bool(
        free[free.verdict == said.DRIVES].specificity_p.isna().any()
    )


def _noun(manifest: Mapping[str, Any]) -> str:
    return "sense" if manifest["marked"] else "label"


def _reason(rows: pd.DataFrame) -> str:
    return str(rows.reason.iloc[0])


def _states(states: pd.Series) -> str:
    return f"state{'s' * (len(states) > 1)} {ranges(states)}"


def ranges(numbers: Iterable[int]) -> str:
    """Such as "1–4, 7"."""
    runs = groupby(enumerate(numbers), key=lambda item: item[1] - item[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{span[0]}–{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
