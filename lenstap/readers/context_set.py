"""Checked uses of words, with the pairs and splits that a data set defines on them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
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
    #: By id, a hash of what a model is given beside a context's text: pictures, segments, masks.
    beside_text: Mapping[str | None, str] = field(default_factory=dict, compare=False)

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
            if c.id in self.beside_text:
                record.append(self.beside_text[c.id])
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


def hash_beside_text(context: WordInContext) -> str | None:
    """Of its pictures and other inputs, if any. It is the same for every model and file name."""
    inputs = context.inputs
    parts: list[object] = []
    for turn, at, part in context.chat.pictures if context.chat else ():
        parts.append((turn, at, _hash_of_picture(part.get("image"))))
    if isinstance(inputs, Mapping):
        numbers = ((name, _hash_of_numbers(value)) for name, value in inputs.items())
        parts += sorted(pair for pair in numbers if pair[1] and pair[0] != "input_ids")
    elif inputs is not None:
        parts.append(inputs)
    return hashlib.sha256(ascii(parts).encode()).hexdigest() if parts else None


def _hash_of_picture(source: Any) -> str:
    with suppress(OSError, ValueError):  # A data URL is no file, and counts by its text.
        if isinstance(source, str | Path):
            return hashlib.sha256(Path(source).read_bytes()).hexdigest()
    with suppress(OSError):  # The processor names the fault of a damaged picture.
        source = source.convert("RGBA") if hasattr(source, "getpalette") else source
    return _hash_of_numbers(source) or str(source)


def _hash_of_numbers(value: Any) -> str | None:
    """Equal for a list, an array and a tensor of the same values. None for any other cell."""
    import numpy as np

    with suppress(OSError, TypeError, ValueError):
        array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
        if array.ndim and array.dtype.kind in "biuf":
            return f"{array.shape}{hashlib.sha256(array.astype(float).tobytes()).hexdigest()}"
    return None
