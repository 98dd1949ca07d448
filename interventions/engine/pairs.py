"""Clean and corrupt prompts with their answers, as the user's arguments mean them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.text.prompts import Prompt, Prompts
from lenstap.interventions.engine.answers import Sides, read_answers


@dataclass(frozen=True, eq=False)
class Pairs:
    anatomy: Anatomy
    reader: Prompts
    #: The clean and the corrupt prompt of each pair.
    prompts: Sequence[tuple[Prompt, Prompt]]
    answers: Sequence[Sides] | None

    @staticmethod
    def read(
        model: Any,
        clean: Any,
        corrupt: Any,
        *,
        answers: Any = None,
        with_wrong: bool = True,
        tokenizer: Any = None,
        bos: bool | None = None,
    ) -> "Pairs":
        """Without `corrupt`, each prompt is paired with itself.

        `with_wrong` says whether each prompt has a (right, wrong) pair, or a right answer alone.
        """
        anatomy = Anatomy.of(model)
        reader = Prompts(model, anatomy, tokenizer, bos)
        clean = reader.read_all(clean, "clean")
        corrupt = clean if corrupt is None else reader.read_all(corrupt, "corrupt")
        if len(clean) != len(corrupt):
            raise InputError(f"got {len(clean)} clean prompts and {len(corrupt)} corrupt ones")
        if answers is not None:
            answers = read_answers(anatomy, reader, answers, clean, paired=with_wrong)
        prompts = list(zip(clean, corrupt, strict=True))
        for number, pair in enumerate(prompts if anatomy.predicts == "next" else (), 1):
            if any((prompt.text or "").endswith(" ") for prompt in pair):
                warn(f"pair {number}: a prompt ends with a space, so the metric is read after it")
                break
        return Pairs(anatomy, reader, prompts, answers)

    @property
    def n_pairs(self) -> int:
        return len(self.prompts)

    def only(self, pairs: Sequence[int]) -> Self:
        answers = self.answers and [self.answers[pair] for pair in pairs]
        return replace(self, prompts=[self.prompts[pair] for pair in pairs], answers=answers)

    def groups(self, labels: Iterable[Hashable] | None = None) -> list[list[int]]:
        """The pairs that a split must keep together: copies, mirrors, and those with one label."""
        keys: list[Sequence[Hashable]] = [[frozenset(pair) for pair in self.prompts]]
        if labels is not None:
            keys.append(labels := _labels(labels))
            if len(labels) != self.n_pairs:
                raise InputError(f"got {len(labels)} groups for {self.n_pairs} pairs")
        joined = DisjointSet(range(self.n_pairs))
        for of_each_pair in keys:
            first: dict[Hashable, int] = {}
            for pair, key in enumerate(of_each_pair):
                joined.merge(first.setdefault(key, pair), pair)
        return sorted(map(sorted, joined.subsets()))

    @property
    def n_repeats(self) -> int:
        """How many pairs have the prompts and the answers of an earlier one."""
        answers = map(repr, self.answers) if self.answers else [""] * self.n_pairs
        return self.n_pairs - len(set(zip(self.prompts, answers, strict=True)))

    @property
    def contents(self) -> list[Any]:
        """The prompts and answers as plain values, for a hash."""
        return [[[prompt.digest for prompt in pair] for pair in self.prompts], self.answers]


def _labels(given: Any) -> list[Hashable]:
    if isinstance(given, Mapping | Set | pd.DataFrame) or not isinstance(given, Iterable):
        raise InputError(f"groups must list a label for each pair; got {type(given).__name__}")
    return [_by_value(label) for label in ([given] if isinstance(given, str) else given)]


def _by_value(label: Any) -> Hashable:
    """Equal tensors, and NaNs, would each be a key of their own."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list | tuple):
        return tuple(map(_by_value, label))
    if not isinstance(label, Hashable):
        raise InputError(f"a label in groups must be a text or a number; got {label!r}")
    return None if pd.isna(label) else label
