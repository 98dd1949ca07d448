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
from lenstap.core.errors import InputError, require_count, warn
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import IndicesLike
from lenstap.interventions.causal.design import members
from lenstap.interventions.causal.subspaces import mean_subspaces, principal_axes
from lenstap.interventions.patch import patch

# The labels of a bare vector's two ends.
_SIGNS = ("-", "+")


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """What separates some labels at one state. Tensors are float32, on the CPU."""

    word: str
    state: int
    #: [rank, d_model] orthonormal rows. With two labels it points from the first to the second.
    basis: Tensor
    #: Each label's mean state.
    means: dict[str, Tensor]
    #: The mean of all contexts.
    centre: Tensor
    #: [2, rank, d_model]. Erasing takes x to x − (x − centre) @ eraser[0].T @ eraser[1].
    eraser: Tensor

    @classmethod
    def of(cls, given: Any, state: int | None = None) -> "Direction":
        """A direction as it is, or any vector as one at `state`. Its step is the vector itself."""
        if isinstance(given, Direction):
            if state is not None and state != given.state:
                raise InputError(
                    f"the direction is of state {given.state}, not {state}; to use it elsewhere, "
                    "give the vector direction.step(toward)"
                )
            return given
        try:
            vector = torch.as_tensor(given).detach().to("cpu", torch.float32).squeeze().clone()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"expected one state's Direction, or a vector; got {type(given).__name__}"
            ) from None
        if vector.ndim != 1 or not 0 < vector.norm() < math.inf:
            raise InputError(
                f"a vector must be [d_model], finite and not zero; got shape {tuple(vector.shape)} "
                f"and length {vector.norm():.3g}"
            )
        require_count("a vector's state", state, least=0)
        ends, unit = (
            dict(zip(_SIGNS, (-vector / 2, vector / 2), strict=True)),
            vector / vector.norm(),
        )
        return cls("vector", int(state or 0), unit[None], ends, 0 * vector, unit.repeat(2, 1, 1))

    def step(self, toward: str | None = None) -> Tensor:
        """What strength 1 adds: from the other labels' mean to this one's, within the subspace."""
        others = dict(self.means)
        label = _SIGNS[1] if toward is None and tuple(others) == _SIGNS else str(toward)
        if (target := others.pop(label, None)) is None:
            raise InputError(f"toward must be one of {list(self.means)}; got {toward!r}")
        gap = target - torch.stack(list(others.values())).mean(0)
        # Without a matrix product, which a training loop's autocast would round.
        step: Tensor = ((self.basis * gap).sum(1, keepdim=True) * self.basis).sum(0)
        return step

    def project(self, states: Tensor, toward: str | None = None) -> Tensor:
        """[..., d_model] to [...]: how far each state lies from the centre, toward a label.

        By default that is the last label. The result is float32, on the states' device.
        """
        step = self.step(list(self.means)[-1] if toward is None else toward)
        both = torch.stack([self.centre, torch.nn.functional.normalize(step, dim=0)])
        centre, unit = to_device(both, states.device)
        along: Tensor = ((states.float() - centre) * unit).sum(-1)
        return along

    def require_fit(self, anatomy: Anatomy) -> None:
        """Refuse a model of another shape, and a state at which the labels do not differ."""
        if (width := len(self.centre)) != anatomy.d_model or self.state >= anatomy.n_states:
            raise InputError(
                f"the direction is of state {self.state} in a width of {width}, but "
                f"{anatomy.name} has states 0 to {anatomy.n_states - 1} of width {anatomy.d_model}"
            )
        if not self.basis.numel():
            raise InputError(
                f"the labels do not differ at state {self.state}, so it has no direction; "
                "choose a later state"
            )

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
    basis = oriented(basis, means)
    by_label = dict(zip(labels, means, strict=True))
    centre = states.double().mean(0).float()
    return Direction(word, state, basis, by_label, centre, _leace(states, sense, len(labels)))


def oriented(basis: Tensor, means: Tensor) -> Tensor:
    """Without its empty rows, and with each pointing from the first mean toward the last."""
    basis = basis[basis.any(1)]
    return basis * torch.where(basis @ (means[-1] - means[0]) < 0, -1, 1)[:, None]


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
    direction: Direction | Tensor,
    toward: str | None = None,
    *,
    state: int | None = None,
    strength: float | None = None,
    positions: IndicesLike = None,
    tokenizer: Any = None,
) -> AbstractContextManager[None]:
    """Push a state toward one label, or along a vector, in every forward call inside the block.

        with lt.steer(model, directions[6], toward="plural", strength=0.5):
            model.generate(...)

    Args:
        state: Where to add a bare vector. A `Direction` knows its own.
        strength: 1 adds the vector, or what takes the other labels' mean to this one's. Left out,
            it is 1, with a warning if that pushes every token by a whole step between labels.
        positions: As in `lt.patch`, such as "generated". By default every token is pushed.
        tokenizer: For roles among the positions. By default the model's own.
    """
    is_unmeasured = strength is None and positions is None and isinstance(direction, Direction)
    direction = Direction.of(direction, state)
    direction.require_fit(Anatomy.of(model))
    step = direction.step(toward) * (1.0 if strength is None else checked_strength(strength))
    if is_unmeasured:
        warn(
            "every token is pushed at the default strength of 1, which can ruin the text; "
            "lt.steering_sweep measures the cost, and giving strength or positions silences this"
        )
    return patch(
        model,
        direction.state,
        in_float32(torch.add, step),
        positions=positions,
        tokenizer=tokenizer,
    )


def erase(
    model: Any,
    direction: Direction | Tensor,
    *,
    state: int | None = None,
    everywhere: bool = False,
    positions: IndicesLike = None,
    tokenizer: Any = None,
) -> AbstractContextManager[None]:
    """Remove a direction from its state, in every forward call inside the block.

    All labels then have one mean on the contexts that it was fitted on, so no linear probe beats
    a constant there. New texts keep a trace that shrinks with more contexts.

    Args:
        state: Where to project a bare vector out.
        everywhere: Set the component along it to zero in every state, so that no later block can
            write it again.
        positions: As in `lt.patch`, and so is `tokenizer`.
    """
    needs_no_state = everywhere and state is None and not isinstance(direction, Direction)
    anatomy, direction = Anatomy.of(model), Direction.of(direction, 0 if needs_no_state else state)
    direction.require_fit(anatomy)
    states, centre, eraser = [direction.state], direction.centre, direction.eraser
    if everywhere:  # One state's centre and covariance say nothing of another's.
        states, centre = list(range(anatomy.n_states)), 0 * centre
        eraser = direction.basis.repeat(2, 1, 1)
    elif not eraser.numel():
        raise InputError(f"the labels have one mean at state {direction.state} already")

    def erased(x: Tensor, centre: Tensor, eraser: Tensor) -> Tensor:
        return x - (x - centre) @ eraser[0].T @ eraser[1]

    return patch(
        model, states, in_float32(erased, centre, eraser), positions=positions, tokenizer=tokenizer
    )


def checked_strength(strength: object) -> float:
    if not (isinstance(strength, Real) and math.isfinite(strength)):
        raise InputError(f"strength must be a finite number; got {strength!r}")
    return float(strength)


def in_float32(change: Callable[..., Tensor], *constants: Tensor) -> Callable[[Tensor], Tensor]:
    """`change(state, *constants)` as a patch's function. The constants move once to a device."""
    on_device: dict[torch.device, list[Tensor]] = {}

    def changed(x: Tensor) -> Tensor:
        if x.device not in on_device:
            on_device[x.device] = [to_device(constant, x.device) for constant in constants]
        with torch.autocast(x.device.type, enabled=False):
            return change(x.float(), *on_device[x.device])

    return changed
