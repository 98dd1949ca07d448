"""The one way to choose positions and heads: numbers, slices, names of spans, or a list."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from lenstap.core.errors import InputError
from lenstap.core.values import as_python

if TYPE_CHECKING:
    from torch import Tensor

#: What users write: `3`, `-1`, `slice(1, None)`, `range(8)`, `[0, slice(-2, None)]`, a tensor.
IndicesLike = Any


class Rising(NamedTuple):
    """A slice that rises."""

    start: int
    stop: int | None
    step: int = 1

    @property
    def most(self) -> int | None:
        """How many indices it has in a sequence of any length, if that is bounded."""
        start, stop, step = self
        if start < 0:
            return len(range(start, min(stop or 0, 0), step))
        return None if stop is None or stop < 0 else len(range(start, stop, step))


@dataclass(frozen=True)
class Indices:
    """A set of indices. Negative ones count from the end, and a wide range stays small."""

    runs: tuple[Rising, ...]

    @classmethod
    def of(cls, value: IndicesLike, name: str = "positions") -> Self:
        """`name` is the argument's, for errors. Takes the result of `as_json` too."""
        if isinstance(value, cls):
            return value
        plain = as_python(value)
        several = isinstance(plain, Iterable) and not isinstance(plain, str | range | dict)
        numbers: set[int] = set()
        runs = []
        for item in map(as_python, plain) if several else [plain]:
            if isinstance(item, dict):
                item = slice(item.get("start"), item.get("stop"), item.get("step"))
            if isinstance(item, range):
                rising = item if item.step > 0 else item[::-1]
                if rising and rising[0] >= 0:
                    runs.append(Rising(rising[0], rising[-1] + 1, rising.step))
                else:
                    numbers.update(rising)
            elif isinstance(item, slice):
                runs.append(_run(item, name))
            else:
                numbers.add(_whole(item, name))
        runs = [run for run in (*_consecutive(sorted(numbers)), *runs) if run.most != 0]
        if not runs:
            raise InputError(f"{name} is empty, so nothing would be chosen; got {value!r}")
        return cls(tuple(runs))

    @property
    def from_end(self) -> bool:
        """Whether the choice depends on the sequence's length."""
        return any(start < 0 or (stop or 0) < 0 for start, stop, _ in self.runs)

    @property
    def most(self) -> int | None:
        """An upper bound on how many are chosen from one sequence, if there is one."""
        counts = [run.most for run in self.runs]
        return None if None in counts else sum(filter(None, counts))

    def among(self, length: int) -> list[int]:
        """The chosen ones of `range(length)`, rising. Those beyond it are left out."""
        return sorted({index for run in self.runs for index in range(length)[slice(*run)]})

    def all_among(self, length: int, name: str) -> list[int]:
        """As `among`, for heads and the like, where one that does not exist is a mistake."""
        chosen = self.among(length)
        if not chosen or any(
            not -length <= start < length or (stop or 0) > length for start, stop, _ in self.runs
        ):
            raise InputError(f"{name} must be from 0 to {length - 1}; got {self}")
        return chosen

    def mask(self, index: "Tensor", length: "Tensor | int" = 0) -> "Tensor":
        """Which of these indices are chosen, without waiting for their device. Arrays work too.

        `length` is that of each index's sequence, and is needed only if `from_end`.
        """
        first, *others = (_within(run, index, length) for run in self.runs)
        for other in others:
            first = first | other
        return first

    def as_json(self) -> list[Any]:
        """Numbers, with a dict for each slice that is long or depends on the length."""
        items: list[Any] = []
        for run in self.runs:
            fixed = run.start >= 0 or (run.step == 1 and (run.stop is None or run.stop < 0))
            if fixed and run.most is not None and run.most <= 64:
                items += range(run.start, run.stop or 0, run.step)
            else:
                items.append(run._asdict())
        return items

    def __str__(self) -> str:
        return ", ".join(
            str(start)
            if (stop or 0) == start + 1
            else f"{start}:{'' if stop is None else stop}" + (f":{step}" if step > 1 else "")
            for start, stop, step in self.runs
        )


@dataclass(frozen=True)
class Positions:
    """A choice of tokens: those at some indices, and those in some named spans."""

    indices: Indices | None
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, value: IndicesLike, name: str = "positions") -> Self:
        """What `Indices.of` takes, or names such as "user", or a list of both."""
        if isinstance(value, cls):
            return value
        items = as_python(value) if isinstance(as_python(value), list | tuple | set) else [value]
        names = tuple(sorted({item for item in items if isinstance(item, str)}))
        if not names:
            return cls(Indices.of(value, name))
        others = [item for item in items if not isinstance(item, str)]
        return cls(Indices.of(others, name) if others else None, names)

    def among(
        self, length: int, spans: Mapping[str, Sequence[int]], name: str = "the prompt"
    ) -> list[int]:
        """The chosen positions of a prompt, rising. "prompt" is all that was not "generated"."""
        chosen = set(self.indices.among(length) if self.indices else ())
        for span in self.names:
            if span in spans:
                chosen.update(spans[span])
            elif span == "prompt":
                chosen.update(set(range(length)).difference(spans.get("generated", ())))
            else:
                has = ", ".join(map(repr, dict.fromkeys([*spans, "prompt"])))
                raise InputError(
                    f"positions names {span!r}, but {name} has no such span: only {has}"
                )
        return sorted(chosen)

    def as_json(self) -> list[Any]:
        return [*(self.indices.as_json() if self.indices else ()), *self.names]

    def __str__(self) -> str:
        return ", ".join([*([str(self.indices)] if self.indices else ()), *self.names])


def _whole(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be whole numbers or slices of them; got {value!r}")
    return int(value.__index__())


def _run(chosen: slice, name: str) -> Rising:
    start, stop, step = (
        None if part is None else _whole(part, name)
        for part in (chosen.start, chosen.stop, chosen.step)
    )
    if step is not None and step < 1:
        raise InputError(f"a slice of {name} needs a step of at least 1; got {chosen}")
    return Rising(start or 0, stop, step or 1) if stop != 0 else Rising(0, 0)


def _consecutive(numbers: list[int]) -> list[Rising]:
    spans: list[list[int]] = []
    for number in numbers:
        if spans and number == spans[-1][1] != 0:
            spans[-1][1] += 1
        else:
            spans.append([number, number + 1])
    return [Rising(start, stop or None) for start, stop in spans]


def _within(run: Rising, index: Any, length: Any) -> "Tensor":
    start = run.start if run.start >= 0 else length + run.start
    inside: Tensor = index >= start
    if run.stop is not None:
        inside = inside & (index < (run.stop if run.stop >= 0 else length + run.stop))
    if run.step > 1:
        inside = inside & ((index - start * (start > 0)) % run.step == 0)
    return inside
