"""How far states lie along a direction."""

from collections.abc import Iterator, Mapping
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.core.result import digest
from lenstap.instrument.observer import Batch, Source
from lenstap.probes.probe import Probe, Row
from lenstap.probes.stacking import Place, Places
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals


@runtime_checkable
class DirectionLike(Protocol):
    """What a probe needs of `lt.Direction`."""

    @property
    def state(self) -> int: ...
    @property
    def centre(self) -> Tensor: ...
    @property
    def means(self) -> dict[str, Tensor]: ...
    def step(self, toward: str | None = None) -> Tensor: ...
    def project(self, states: Tensor, toward: str | None = None) -> Tensor: ...


class Projection(Probe):
    """The mean and spread of the tokens' distance from a direction's centre, toward a label.

        with lt.watch(model, projection := lt.Projection(directions[16]), positions="generated"):
            model.generate(...)

    Args:
        direction: One `Direction`, or what `lt.directions` gives. Each is read at its own state.
        toward: The label whose side is positive. By default it is the last.
    """

    columns = ("projection", "std", "n")

    def __init__(
        self, direction: DirectionLike | Mapping[int, DirectionLike], toward: str | None = None
    ) -> None:
        given = list(direction.values()) if isinstance(direction, Mapping) else [direction]
        if not given or not all(isinstance(one, DirectionLike) for one in given):
            raise InputError(
                f"Projection needs a Direction, or one for each state; got "
                f"{type(direction).__name__}. For a vector, use lt.Direction.of(vector, state)"
            )
        if len({one.state for one in given}) < len(given):
            raise InputError("two directions are of one state; give each its own Projection")
        self._toward = list(given[0].means)[-1] if toward is None else toward
        # Where the labels do not differ, as at state 0 of one word, there is nothing to measure.
        self._directions = {one.state: one for one in given if one.step(self._toward).any()}
        if not self._directions:
            raise InputError(f"the labels do not differ at state {given[0].state}")
        values = {
            state: [one.centre.tolist(), one.step(self._toward).tolist()]
            for state, one in self._directions.items()
        }
        super().__init__(states=sorted(values), toward=self._toward, digest=digest(values)[:12])

    def start(self, source: Source) -> None:
        widths = {len(one.centre) for one in self._directions.values()}
        if widths != {source.d_model} or not self._directions.keys() & source.states:
            raise InputError(
                f"the direction is of state {', '.join(map(str, self._directions))} in a width of "
                f"{max(widths)}, but {source.name} shows states {list(source.states)} of width "
                f"{source.d_model}"
            )
        super().start(source)

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        if state in self._directions:
            super().update(state, hidden, batch)

    def observe(self, state: Places, tokens: Tokens) -> None:
        if isinstance(state, int) and state in self._directions:
            along = self._directions[state].project(tokens.hidden, self._toward)
            along = along.double().where(tokens.keep, 0.0)
            sums = torch.stack([tokens.keep.double(), along, along.square()]).sum(1)
            self._absorb(state, {"sums": sums})

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        n, total, squares = totals["sums"]
        if n:
            mean = total / n
            spread = (squares / n - mean.square()).clamp(min=0).sqrt()
            yield {"projection": mean, "std": spread, "n": n.long()}
