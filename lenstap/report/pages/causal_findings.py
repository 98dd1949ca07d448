"""What the causal test found, in sentences that say only what a test supports."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import pandas as pd

from lenstap.core.statistics import ALPHA
from lenstap.interventions.causal import verdicts as said
from lenstap.report.text import component_name

Tables = Mapping[str, pd.DataFrame]

_CLAUSES = {
    said.SMALL: "the effect is real, but under a tenth of the gap",
    said.STEERABLE: "the subspace can steer the logits, but the whole state does not move them",
    said.NOT_SPECIFIC: "the patch moves other tokens as much as the contrast's",
    said.UNUSED: "the {noun}s are separated, but this readout does not use them",
    said.NOT_SEPARATED: "the {noun}s are not separated",
    said.TOO_LITTLE: "there is too little data to say",
}
_SOURCES = {
    "given": "the tokens that were given for each {noun}",
    "answers": "the contexts' answers",
    "text": "the tokens that follow each {noun} in the text, which the model never sees",
    "model": "tokens that were chosen from the model's own logits",
}


def subject(own: Tables, manifest: Mapping[str, Any]) -> str:
    """Such as "the senses of 'light' (color, weight)"."""
    word, labels = own["verdicts"].word.iloc[0], list(own["contrast_tokens"].sense.unique())
    listed = ", ".join(labels[:4]) + ", …" * (len(labels) > 4)
    if manifest["marked"]:
        return f"the senses of {word!r} ({listed})"
    return f"the labels{f' of {word!r}' * (word != 'concept')} ({listed})"


def overall(tables: Tables, manifest: Mapping[str, Any]) -> Iterator[str]:
    verdicts, things = tables["verdicts"], "words" if manifest["marked"] else "concepts"
    n_words, free = verdicts.word.nunique(), verdicts[~verdicts.by_construction]
    too_few = (verdicts.verdict == said.TOO_LITTLE).groupby(verdicts.word).all()
    circular = (verdicts.readout_source == "model").groupby(verdicts.word).all() & ~too_few
    if too_few.all():
        reason = _reason(verdicts)
        yield f"There is too little data to judge any of the {n_words} {things}: {reason}."
        return
    if n_tested := n_words - too_few.sum() - circular.sum():
        yield (
            f"For {free[free.verdict == said.DRIVES].word.nunique()} of {n_tested} {things}, the "
            f"separation between {_noun(manifest)}s drives the logits at some state{_doubt(free)}."
        )
        yield (
            f"That means that giving a context only the {_noun(manifest)} subspace of a context "
            f"with another {_noun(manifest)} (its donor) closes part of the gap, which is how far "
            "the two differ in the logits of tokens that were chosen without the model."
        )
    if circular.any():
        yield (
            f"There is no verdict on {circular.sum()} of the {n_words} {things}, which have no "
            f"independent readout: {said.NEEDS_READOUT}."
        )
    if too_few.any():
        rows = verdicts[verdicts.word == too_few.idxmax()]
        yield (
            f"There is too little data on {too_few.sum()} of the {n_words} {things}; for "
            f"{too_few.idxmax()!r}, {_reason(rows)}."
        )
    real = [own for _, own in free.groupby("word") if _is_real(own)]
    if "placebos" in tables and real:
        first = sum(_placebo_rank(own, tables["placebos"])[0] == 1 for own in real)
        yield (
            f"For {first} of the {len(real)} {things} with an effect, it is larger than that of "
            "every placebo, a plain noun put in the word's place."
        )


def of_word(own: Tables, manifest: Mapping[str, Any]) -> Iterator[str]:
    verdicts, noun, name = own["verdicts"], _noun(manifest), subject(own, manifest)
    free = verdicts[~verdicts.by_construction]
    if (verdicts.verdict == said.TOO_LITTLE).all():
        yield f"There is no verdict on {name}: {_reason(verdicts)}."
        return
    yield _answer(free, name, noun)
    where = f"after {manifest['suffix']!r}" if manifest["suffix"] else "at the last token read"
    source = _SOURCES[verdicts.readout_source.iloc[0]].format(noun=noun)
    yield f"The readout, or contrast, is the logit difference between {source}, taken {where}."
    if verdicts.readout_source.iloc[0] != "model" and len(free):
        yield from _sizes(free, next(own["gaps"].itertuples()), noun)
    clauses = [
        f"at {_states(rows.state)} {clause.format(noun=noun)}"
        for verdict, clause in _CLAUSES.items()
        if 0 < len(rows := free[free.verdict == verdict]) < len(free)
    ]
    if clauses:
        yield f"A{'; '.join(clauses)[1:]}."
    if verdicts.accuracy.notna().any():
        yield (
            f"A probe decodes the {noun} of held-out contexts with an accuracy of "
            f"{verdicts.accuracy.min():.0%} to {verdicts.accuracy.max():.0%} by state, against "
            f"{verdicts.accuracy_chance.iloc[0]:.0%} for a constant guess; that alone shows no use."
        )
    if not _is_real(free):
        return
    if "placebos" in own:
        yield _placebos(free, own["placebos"])
    if len(own.get("components", ())):
        yield from _components(own["components"])


def _answer(free: pd.DataFrame, name: str, noun: str) -> str:
    found = set(free.verdict)
    if not found:
        return f"There is no verdict on {name}: every tested state is fixed by construction."
    if said.DRIVES in found:
        states = _states(free.state[free.verdict == said.DRIVES])
        return f"Yes: at {states} the separation drives the logits for {name}{_doubt(free)}."
    if free.readout_source.iloc[0] == "model":
        return f"There is no independent readout, so no verdict, on {name}: {said.NEEDS_READOUT}."
    if found == {said.NOT_SEPARATED}:
        return f"No state that was tested is shown to separate {name} by cosine."
    if said.WRONG_SIGN in found:
        return f"No: for {name}, {_reason(free[free.verdict == said.WRONG_SIGN])}."
    only = f": {_CLAUSES[found.pop()].format(noun=noun)}" if len(found) == 1 else ""
    return f"No state is shown to drive the logits for {name}{only}."


def named_row(verdicts: pd.DataFrame) -> Any:
    """The row whose effect a finding gives: the largest, of those that drive if any do."""
    free = verdicts[~verdicts.by_construction].dropna(subset="effect")
    driving = free[free.verdict == said.DRIVES]
    return (driving if len(driving) else free).effect.idxmax() if len(free) else None


def _sizes(free: pd.DataFrame, gap: Any, noun: str) -> Iterator[str]:
    yield (
        f"The gap, or how far that readout differs between a context and one of another {noun} "
        f"(its donor), is {gap.gap:z.2f} logits ({gap.low:z.2f} to {gap.high:z.2f})"
        f"{'' if gap.clear else ', which may be chance: give more contexts or other tokens'}."
    )
    if (row := named_row(free)) is not None:
        best = free.loc[row]
        shares = {"the gap": best.recovery, "the whole state's effect": best.share_of_full}
        parts = [f"{share:z.0%} of {whole}" for whole, share in shares.items() if pd.notna(share)]
        yield (
            f"At state {best.state}, giving a context only its donor's part of the {noun} subspace "
            f"moves the readout by {best.effect:z.2f} logits ({best.low:z.2f} to {best.high:z.2f})"
            f"{', which is ' * bool(parts)}{' and '.join(parts)}."
        )


def _placebo_rank(free: pd.DataFrame, placebos: pd.DataFrame) -> tuple[int, pd.Series]:
    """Over all states that are not fixed by construction, so that none is picked."""
    rows = placebos[(placebos.word == free.word.iloc[0]) & placebos.state.isin(free.state)]
    effects = rows.groupby("placebo").effect.mean()
    return 1 + int((~(effects < free.effect.mean())).sum()), effects


def _placebos(free: pd.DataFrame, placebos: pd.DataFrame) -> str:
    rank, effects = _placebo_rank(free, placebos)
    answer = "The context alone may explain the effect"
    if rank == 1:
        is_enough = 1 / (len(effects) + 1) <= ALPHA
        answer = "The word itself matters" if is_enough else "The word leads, perhaps by chance"
    return (
        f"{answer}: over the states "
        f"it averages {free.effect.mean():z.2f} logits, against {effects.median():z.2f} with a "
        f"typical placebo (a plain noun in its place), and ranks {rank} of {len(effects) + 1}."
    )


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


def _is_real(free: pd.DataFrame) -> bool:
    """Whether there is an effect for placebos and components to explain."""
    return bool(free.verdict.isin([said.DRIVES, said.SMALL]).any())


def _doubt(free: pd.DataFrame) -> str:
    return f", but {said.UNCHECKED}" * bool(free.specificity_p.isna().any())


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
