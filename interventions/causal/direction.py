"""A concept's direction at one state, and steering and erasing with it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import IndicesLike
from lenstap.interventions.causal.design import members
from lenstap.interventions.causal.nudges import project
from lenstap.interventions.causal.subspaces import mean_subspaces, principal_axes
from lenstap.interventions.patch import patch


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """Fitted on all of a word's contexts. Tensors are float32, on the CPU."""

    word: str
    state: int
    #: [rank, d_model] orthonormal rows. With two labels it points from the first to the second.
    basis: Tensor
    #: Each label's mean state.
    means: dict[str, Tensor]
    #: The mean of all contexts.
    centre: Tensor
    #: [2, rank, d_model]. LEACE takes x to x − (x − centre) @ eraser[0].T @ eraser[1].
    eraser: Tensor

    def __repr__(self) -> str:
        return (
            f"Direction({self.word!r} at state {self.state}: rank {len(self.basis)} in "
            f"{self.basis.shape[1]} dimensions, labels {list(self.means)})"
        )


def fit_direction(
    word: str, state: int, basis: Tensor, states: Tensor, sense: Tensor, labels: Sequence[str]
) -> Direction:
    member = members(sense, len(labels))
    means = (member @ states.double() / member.sum(1, keepdim=True)).float()
    basis = basis[basis.any(1)]
    basis = basis * torch.where(basis @ (means[-1] - means[0]) < 0, -1, 1)[:, None]
    by_label = dict(zip(labels, means, strict=True))
    centre = states.double().mean(0).float()
    return Direction(word, state, basis, by_label, centre, _leace(states, sense, len(labels)))


def _leace(states: Tensor, sense: Tensor, n_senses: int) -> Tensor:
    """The least change after which all labels have one mean (Belrose et al. 2023).

    It equals concept-erasure's, whose shrunk covariance (Bodnar et al. 2014) it shares, but never
    forms a d_model × d_model matrix: that would take minutes for each word at a width of 4,096.
    """
    (n, d), (variances, axes) = states.shape, principal_axes(states)
    removed = mean_subspaces(states, sense[None], n_senses)[0].double()
    removed = removed[removed.any(1)]
    total = variances.sum()
    unevenness = variances.square().sum() - total**2 / d
    shrinkage = (total**2 / n / unevenness.clamp_min(1e-300)).clamp(max=1)
    shrunk = (1 - shrinkage) * variances + shrinkage * total / d
    # Differences of means lie in the span of the axes, so the rest of the inverse is not needed.
    whitened = (removed @ axes.T / shrunk) @ axes
    return torch.stack([torch.linalg.pinv(whitened @ removed.T) @ whitened, removed]).float()


def steer(
    model: Any,
    direction: Direction,
    toward: str,
    *,
    strength: float = 1.0,
    positions: IndicesLike = None,
) -> AbstractContextManager[None]:
    """Push the direction's state toward one label, in every forward call inside the block.

        with lt.steer(model, result.direction(6), toward="plural", strength=2):
            model.generate(...)

    Args:
        strength: 1 adds what takes the other labels' mean to this one's, within the subspace.
        positions: As in `lt.patch`. By default every token is pushed.
    """
    _check(model, direction, needs="basis")
    others = dict(direction.means)
    if (target := others.pop(str(toward), None)) is None:
        raise InputError(f"toward must be one of {list(direction.means)}; got {toward!r}")
    if not (isinstance(strength, Real) and math.isfinite(strength)):
        raise InputError(f"strength must be a finite number; got {strength!r}")
    step = float(strength) * project(
        target - torch.stack(list(others.values())).mean(0), direction.basis
    )
    return patch(model, direction.state, _in_float32(torch.add, step), positions=positions)


def erase(
    model: Any, direction: Direction, *, positions: IndicesLike = None
) -> AbstractContextManager[None]:
    """Remove the labels from the direction's state by LEACE, in every forward inside the block.

    No linear probe then beats a constant on the contexts that the direction was fitted on. New
    texts keep a trace that shrinks with more contexts. `positions` is as in `lt.patch`.
    """
    _check(model, direction, needs="eraser")

    def erased(x: Tensor, centre: Tensor, eraser: Tensor) -> Tensor:
        return x - (x - centre) @ eraser[0].T @ eraser[1]

    change = _in_float32(erased, direction.centre, direction.eraser)
    return patch(model, direction.state, change, positions=positions)


def _check(model: Any, direction: Direction, needs: str) -> None:
    if not isinstance(direction, Direction):
        raise InputError(f"expected a result.direction(state); got {type(direction).__name__}")
    anatomy, width = Anatomy.of(model), len(direction.centre)
    if width != anatomy.d_model or direction.state >= anatomy.n_states:
        raise InputError(
            f"the direction is of state {direction.state} in a width of {width}, but "
            f"{anatomy.name} has states 0 to {anatomy.n_states - 1} of width {anatomy.d_model}"
        )
    if not getattr(direction, needs).numel():
        raise InputError(
            f"the labels do not differ at state {direction.state}, so it has no direction; "
            "choose a later state"
        )


def _in_float32(change: Callable[..., Tensor], *constants: Tensor) -> Callable[[Tensor], Tensor]:
    on_device: dict[torch.device, list[Tensor]] = {}

    def changed(x: Tensor) -> Tensor:
        if x.device not in on_device:
            on_device[x.device] = [to_device(constant, x.device) for constant in constants]
        with torch.autocast(x.device.type, enabled=False):
            return change(x.float(), *on_device[x.device])

    return changed
