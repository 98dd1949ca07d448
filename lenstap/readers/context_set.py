"""Checked uses of words, with the pairs and splits that a data set defines on them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, overload

from lenstap.instrument.text.words import WordInContext

#: What texts without a word are filed under.
CONCEPT = "concept"


@dataclass(frozen=True)
class RatedPair:
    """Two contexts, by index, and what people said of them."""

    a: int
    b: int
    rating: float | None = None
    same: bool | None = None
    split: str | None = None
    #: The part of speech: "noun" or "verb".
    kind: str | None = None


@dataclass(frozen=True, repr=False)
class Contexts(Sequence[WordInContext]):
    """Every word is found in its text, and every context has a unique `id` and a `lemma`."""

    items: tuple[WordInContext, ...]
    name: str
    format: str = "contexts"
    pairs: tuple[RatedPair, ...] = ()
    #: Each context's split, or nothing if there are none.
    splits: tuple[str | None, ...] = ()
    #: The messages of the bad rows that were left out.
    skipped: tuple[str, ...] = ()
    #: What a reader of any result should know about these texts.
    notes: tuple[str, ...] = ()

    @overload
    def __getitem__(self, index: int) -> WordInContext: ...
    @overload
    def __getitem__(self, index: slice) -> "Contexts": ...
    def __getitem__(self, index: int | slice) -> "WordInContext | Contexts":
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        return self.items[index]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[WordInContext]:
        return iter(self.items)

    def __repr__(self) -> str:
        return (
            f"Contexts({self.name!r}: {len(self)} contexts of {len(self.by_word())} word(s), "
            f"{len(self.pairs)} pairs)"
        )

    @property
    def marked(self) -> bool:
        """Whether words are marked. Only then are their labels senses."""
        return all(context.marked for context in self.items)

    def by_word(self) -> dict[str, list[int]]:
        """The indices of each word's contexts, in order of first appearance."""
        indices: dict[str, list[int]] = {}
        for index, context in enumerate(self.items):
            indices.setdefault(context.lemma or context.word, []).append(index)
        return indices

    def subset(self, indices: Iterable[int]) -> "Contexts":
        """Those contexts, and the pairs that have both ends among them."""
        new = {old: index for index, old in enumerate(dict.fromkeys(indices))}
        pairs = (p for p in self.pairs if p.a in new and p.b in new)
        return replace(
            self,
            items=tuple(self.items[old] for old in new),
            pairs=tuple(replace(pair, a=new[pair.a], b=new[pair.b]) for pair in pairs),
            splits=tuple(self.splits[old] for old in new) if self.splits else (),
        )

    def records(self) -> list[Any]:
        """Plain values that are equal for equal contents, whichever file held them."""
        contexts: list[list[Any]] = [
            [c.id, c.text, c.span(), c.lemma, c.sense, c.group] for c in self.items
        ]
        for record, c in zip(contexts, self.items, strict=True):
            # Only where they are given, so that the hashes in earlier results still match.
            if c.answer or c.chat or not c.marked:
                record += [c.marked, c.answer, c.chat and c.chat.turns]
        return [contexts, [asdict(pair) for pair in self.pairs], self.splits]


def named(contexts: Sequence[WordInContext]) -> tuple[WordInContext, ...]:
    """Fill in each missing lemma, and each missing id as "light-3"."""
    taken = {context.id for context in contexts}
    counts: Counter[str] = Counter()
    result = []
    for context in contexts:
        lemma = context.lemma or context.word.strip().lower() or CONCEPT
        counts[lemma] += 1
        identifier = context.id or f"{lemma}-{counts[lemma]}"
        while not context.id and identifier in taken:
            identifier += "b"
        taken.add(identifier)
        result.append(replace(context, id=identifier, lemma=lemma))
    return tuple(result)
