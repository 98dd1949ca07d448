"""Choosing the contexts of each word that the causal test can use."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lenstap.core.errors import InputError
from lenstap.instrument.text.words import WordInContext
from lenstap.interventions.causal.design import Design, Indices, make_design


@dataclass(frozen=True)
class Use:
    context: WordInContext
    #: Up to the word's last token, and no further: a causal model cannot see what follows.
    token_ids: tuple[int, ...]
    has_left_context: bool


@dataclass(frozen=True, eq=False)
class Word:
    name: str
    uses: list[Use]
    senses: list[str]
    group: Indices
    design: Design
    caveats: list[str]


def prepare_word(
    name: str, uses: Sequence[Use], *, max_per_sense: int | None, folds: int, seed: int
) -> Word:
    caveats = []
    kept = [use for use in uses if use.has_left_context]
    if len(kept) < len(uses):
        caveats.append(
            f"{len(uses) - len(kept)} context(s) start with {name!r} and were left out: a causal "
            "model has read nothing there that could show the sense."
        )
    if max_per_sense is not None and len(sample := _sample(kept, max_per_sense, seed)) < len(kept):
        caveats.append(
            f"A seeded sample of {len(sample)} of the {len(kept)} contexts of {name!r} was tested, "
            f"at most {max_per_sense} for each sense."
        )
        kept = sample
    sense_groups = {(str(use.context.sense), g) for use, g in zip(kept, _groups(kept), strict=True)}
    counts = Counter(sense for sense, _ in sense_groups)
    senses = sorted(sense for sense, count in counts.items() if count > 1)
    if len(senses) < 2:
        found = ", ".join(f"{sense!r} has {counts[sense]}" for sense in sorted(counts)) or "none"
        raise InputError(
            "it needs two senses that each have two independent contexts with text before the "
            f"word, and about twenty for a verdict ({found})"
        )
    for sense in sorted(counts.keys() - senses):
        caveats.append(f"The sense {sense!r} of {name!r} was left out: nothing can be held out.")
    kept = [use for use in kept if use.context.sense in senses]
    group = _groups(kept)
    labels = np.array([senses.index(str(use.context.sense)) for use in kept])
    return Word(name, kept, senses, group, make_design(labels, group, folds, seed), caveats)


def _sample(uses: Sequence[Use], most: int, seed: int) -> list[Use]:
    """At most `most` of each sense, taking whole groups together as far as they fit."""
    group = _groups(uses)
    turn = np.random.default_rng(seed).permutation(len(uses))[group]
    taken: Counter[str | None] = Counter()
    chosen = []
    for index in turn.argsort(kind="stable"):
        taken[uses[index].context.sense] += 1
        if taken[uses[index].context.sense] <= most:
            chosen.append(index)
    return [uses[index] for index in sorted(chosen)]


def _groups(uses: Sequence[Use]) -> Indices:
    """The user's groups, joined wherever two contexts are the same to the model."""
    if not uses:
        return np.zeros(0, dtype=np.int64)
    first: dict[object, int] = {}
    links = [
        (index, first.setdefault(key, index))
        for index, use in enumerate(uses)
        for key in (use.token_ids, use.context.group)
        if key is not None
    ]
    graph = coo_array((np.ones(len(links)), tuple(np.transpose(links))), shape=(len(uses),) * 2)
    group: Indices = connected_components(graph, directed=False)[1].astype(np.int64)
    return group
