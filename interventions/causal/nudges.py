"""The vectors that the causal test adds at the word."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

#: An intervention and its strength.
Variant = tuple[str, float]

_INTERVENTIONS = ("full", "sense", "rest", "erase", "direction", "magnitude", "random", "shuffled")
_OTHER_STRENGTHS = (-1.0, -0.5, 0.0, 0.5, 1.5, 2.0)
SENSE: Variant = ("sense", 1.0)
ALL_VARIANTS = [*((n, 1.0) for n in _INTERVENTIONS), *(("sense", s) for s in _OTHER_STRENGTHS)]
VERDICT_VARIANTS = [(name, 1.0) for name in ("full", "sense", "random", "shuffled")]


def project(vectors: Tensor, basis: Tensor) -> Tensor:
    """[..., n, d] on one [rank, d] basis, or on one each."""
    return (vectors[..., None, :] @ basis.mT @ basis)[..., 0, :]


@dataclass(frozen=True, eq=False)
class Nudges:
    """For some pairs at one state."""

    recipient: Tensor  # [pairs, d]
    donor: Tensor  # [pairs, d]
    basis: Tensor  # [pairs, rank, d]
    shuffled_basis: Tensor  # [pairs, rank, d]
    pooled_mean: Tensor  # [pairs, d]
    noise: Tensor  # [pairs, d]

    def added(self, variants: Sequence[Variant]) -> Tensor:
        """[variants, pairs, d]"""
        delta, stretch = self.donor - self.recipient, _length(self.donor) / _length(self.recipient)
        vectors = {
            "full": delta,
            "sense": self._sense,
            "rest": delta - self._sense,
            "erase": self._erase,
            "direction": self.donor / stretch - self.recipient,
            "magnitude": self.recipient * stretch - self.recipient,
            "random": self.noise / _length(self.noise) * self._sense.norm(dim=-1, keepdim=True),
            "shuffled": project(delta, self.shuffled_basis),
        }
        return torch.stack([strength * vectors[name] for name, strength in variants])

    def shift(
        self, variants: Sequence[Variant], basis: Tensor, pooled_mean: Tensor, slopes: Tensor
    ) -> Tensor:
        """[pairs, variants, readouts]: what a refitted basis and mean add to each effect.

        It is first-order in the change of the fit, by the [readouts, pairs, d] slopes. The
        controls keep their directions.
        """
        sense = project(self.donor - self.recipient, basis) - self._sense
        erase = project(pooled_mean - self.recipient, basis) - self._erase
        by_sense, by_erase = ((slopes * moved).sum(-1).T for moved in (sense, erase))
        shifts, nothing = {"sense": by_sense, "rest": -by_sense, "erase": by_erase}, 0 * by_sense
        return torch.stack([s * shifts.get(name, nothing) for name, s in variants], dim=1)

    @cached_property
    def _sense(self) -> Tensor:
        return project(self.donor - self.recipient, self.basis)

    @cached_property
    def _erase(self) -> Tensor:
        return project(self.pooled_mean - self.recipient, self.basis)


def _length(vectors: Tensor) -> Tensor:
    length: Tensor = vectors.norm(dim=-1, keepdim=True)
    return length.clamp_min(1e-30)
