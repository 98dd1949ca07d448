"""Choosing the contexts of each word that the causal test can use."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lenstap.core.errors import InputError, require_count
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.causal.contrast import Clues
from lenstap.interventions.causal.design import Design, Indices, make_design
from lenstap.interventions.causal.verdicts import MORE_CONTEXTS
from lenstap.readers.contexts import Contexts
from lenstap.studies.causal.uses import Use
from lenstap.studies.contexts import independent_groups


@dataclass(frozen=True, kw_only=True)
class Sampling:
    folds: int
    max_per_sense: int | None
    seed: int

    def __post_init__(self) -> None:
        require_count("folds", self.folds, least=2)
        require_count("seed", self.seed, least=0)
        if self.max_per_sense is not None:
            require_count("max_per_sense", self.max_per_sense, least=2)


@dataclass(frozen=True, eq=False)
class Word:
    name: str
    uses: list[Use]
    senses: list[str]
    group: Indices
    design: Design
    #: What would give more independent sets.
    advice: str
    caveats: list[str]

    def with_longest(self, nouns: Mapping[str, Sequence[int]]) -> list[Prompt]:
        """The prompts with the longest of these placebos in the word's place."""
        longest = max(nouns.values(), key=len)
        return [use.prompt.spliced(use.first, use.last + 1, longest) for use in self.uses]

    def clues(self, contrast: Mapping[str, list[int]] | None) -> Clues:
        return Clues(
            None if contrast is None else [contrast[sense] for sense in self.senses],
            [use.answer[0] for use in self.uses] if self.uses[0].answer else None,
            [use.continuation for use in self.uses],
        )


def prepare_words(
    contexts: Contexts, uses: Sequence[Use], sampling: Sampling
) -> tuple[list[Word], list[str]]:
    """The words that can be tested, and why each of the others cannot."""
    by_word: dict[str | None, list[Use]] = defaultdict(list)
    for use in uses:
        by_word[use.context.lemma].append(use)
    words, left_out = [], []
    for name in contexts.by_word():
        try:
            words.append(_prepare(name, by_word[name], sampling))
        except InputError as error:
            left_out.append(f"{name!r} cannot be tested: {error}.")
    if not words:
        raise InputError(f"{contexts.name}: {' '.join(left_out[:3])}")
    return words, left_out


def _prepare(name: str, uses: Sequence[Use], sampling: Sampling) -> Word:
    most, seed, caveats = sampling.max_per_sense, sampling.seed, []
    noun = "sense" if all(use.context.marked for use in uses) else "label"
    kept = [use for use in uses if use.has_clue]
    if len(kept) < len(uses):
        caveats.append(
            f"{len(uses) - len(kept)} context(s) start with {name!r} and were left out: a causal "
            "model has read nothing there that could show the sense."
        )
    if most is not None and len(sample := _sample(kept, most, seed)) < len(kept):
        caveats.append(
            f"A seeded sample of {len(sample)} of the {len(kept)} contexts of {name!r} was tested, "
            f"at most {most} for each {noun}."
        )
        kept = sample
    sense_groups = {(str(use.context.sense), g) for use, g in zip(kept, _groups(kept), strict=True)}
    counts = Counter(sense for sense, _ in sense_groups)
    senses = sorted(sense for sense, count in counts.items() if count > 1)
    if len(senses) < 2:
        found = ", ".join(f"{sense!r} has {counts[sense]}" for sense in sorted(counts)) or "none"
        raise InputError(
            f"it needs two {noun}s that each have two independent contexts"
            f"{' with text before the word' * (noun == 'sense')}, and about forty for a verdict "
            f"({found})"
        )
    for sense in sorted(counts.keys() - senses):
        caveats.append(f"The {noun} {sense!r} of {name!r} was left out: nothing can be held out.")
    kept = [use for use in kept if use.context.sense in senses]
    if kept[0].answer and len({use.answer[0] for use in kept}) == 1:
        raise InputError("all its answers begin with the same token, so the readout is zero")
    group = _groups(kept)
    if joined := _groups(kept, near=False).max() - group.max():
        caveats.append(
            f"{joined} context(s) of {name!r} nearly repeat another of the same {noun}, and were "
            "grouped with it. Contexts that have a group are taken as they are grouped."
        )
    labels = np.array([senses.index(str(use.context.sense)) for use in kept])
    design = make_design(labels, group, sampling.folds, seed)
    return Word(name, kept, senses, group, design, _advice(kept, group, most), caveats)


def _sample(uses: Sequence[Use], most: int, seed: int) -> list[Use]:
    """At most `most` of each sense, taking whole groups together as far as they fit."""
    group = _groups(uses, near=False)
    turn = np.random.default_rng(seed).permutation(len(uses))[group]
    taken: Counter[str | None] = Counter()
    chosen = []
    for index in turn.argsort(kind="stable"):
        taken[uses[index].context.sense] += 1
        if taken[uses[index].context.sense] <= most:
            chosen.append(index)
    return [uses[index] for index in sorted(chosen)]


def _groups(uses: Sequence[Use], *, near: bool = True) -> Indices:
    contexts, seen = [use.context for use in uses], [(use.seen, use.last) for use in uses]
    return independent_groups(contexts, seen, near=near)


def _advice(uses: Sequence[Use], group: Indices, most: int | None) -> str:
    """What would give more independent sets."""
    contexts = Counter(use.context.sense for use in uses)
    groups = Counter(
        sense for sense, _ in set(zip((u.context.sense for u in uses), group, strict=True))
    )
    scarcest = min(groups, key=groups.__getitem__)
    if contexts[scarcest] == most:
        return "raise max_per_sense"
    # Groups and repeats are to blame only where they leave a label half of its contexts, or fewer.
    if 2 * groups[scarcest] > contexts[scarcest]:
        return MORE_CONTEXTS if contexts[scarcest] < 40 else "give more contexts"
    if any(use.context.group is not None for use in uses):
        return "give more groups, since more contexts in the same groups add no set"
    return "give more texts that do not repeat or nearly repeat one another"
