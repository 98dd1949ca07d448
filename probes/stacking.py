"""Several states of a step side by side, so that one operation reduces them all.

A GPU takes microseconds to launch an operation of any size, so on small states their number is
the cost. A CPU does better with one state at a time, which stays in its cache.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from lenstap.instrument.observer import Batch

#: A state's number, or the name of another site.
Place = int | str
#: One place, or the states of a stack.
Places = Place | tuple[int, ...]


def places_of(places: Places) -> tuple[Place, ...]:
    return places if isinstance(places, tuple) else (places,)


def in_order(places: Iterable[Place]) -> list[Place]:
    """States by number, and then named sites as they came."""
    return sorted(places, key=lambda place: (1, 0) if isinstance(place, str) else (0, place))


class Stack:
    """Holds copies of the states that have arrived, until it is full."""

    def __init__(self, batch: Batch, like: Tensor, size: int) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self.batch, self._states = batch, list[int]()
        self._values = like.new_empty(size, *like.shape, dtype=dtype)

    def add(self, state: int, hidden: Tensor) -> None:
        self._values[len(self._states)].copy_(hidden)
        self._states.append(state)

    @property
    def is_full(self) -> bool:
        return len(self._states) == len(self._values)

    def contents(self) -> tuple[Places, Tensor, Batch]:
        return tuple(self._states), self._values[: len(self._states)], self.batch


class Stacker:
    """Turns the states of a stream into stacks of at most `size`."""

    def __init__(self, states: tuple[int, ...]) -> None:
        self._states, self._size = states, len(states)
        self._stack: Stack | None = None

    def add(
        self, state: int, hidden: Tensor, batch: Batch, size: int
    ) -> Iterator[tuple[Places, Tensor, Batch]]:
        """Yields what is ready to be reduced."""
        # Never growing again keeps the same states together, whose totals are stacked too.
        self._size = min(self._size, size)
        if self._stack is not None and self._stack.batch is not batch:
            yield from self.rest()
        if self._stack is None:
            room = min(self._size, sum(later >= state for later in self._states))
            if room < 2:
                yield state, hidden, batch
                return
            self._stack = Stack(batch, hidden, room)
        self._stack.add(state, hidden)
        if self._stack.is_full:
            yield from self.rest()

    def rest(self) -> Iterator[tuple[Places, Tensor, Batch]]:
        stack, self._stack = self._stack, None
        if stack is not None:
            yield stack.contents()
