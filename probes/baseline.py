"""Corpus statistics, against which a few contexts can be judged."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.observer import Source
from lenstap.probes.formulas import mean_pairwise_cosine, z_scored
from lenstap.probes.probe import Probe, Row
from lenstap.probes.stacking import Place, Places, places_of
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals


@dataclass(frozen=True, eq=False)
class Baseline:
    """What ordinary tokens look like, with attention sinks left out. Float64, on the CPU."""

    states: tuple[int, ...]
    anisotropy: Tensor  # [states]
    mean: Tensor  # [states, d_model]
    std: Tensor  # [states, d_model]

    def anisotropy_at(self, state: Place) -> Tensor:
        return self.anisotropy[self.states.index(state)]

    def z_scored(self, state: Places, vectors: Tensor) -> Tensor:
        """[..., d_model] vectors of one state, or [states, n, d_model] of several. Any device."""
        rows = [self.states.index(place) for place in places_of(state)]
        both = torch.stack([torch.stack([self.mean[row], self.std[row]]) for row in rows], 1)
        both = both[:, :, None] if isinstance(state, tuple) else both[:, 0]
        return z_scored(vectors, *to_device(both, vectors.device))

    def require_covers(self, source: Source) -> None:
        if not set(source.states) <= set(self.states) or self.mean.shape[1] != source.d_model:
            raise InputError(
                f"the baseline has states {list(self.states)} of width {self.mean.shape[1]}, but "
                f"{source.name} is watched at {list(source.states)} with width {source.d_model}"
            )

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(torch.cat([self.mean, self.std]).numpy().tobytes()).hexdigest()[:12]


def fingerprint_of(baseline: Baseline | None) -> str | None:
    """A baseline's hash, so that probes with unlike baselines do not merge."""
    if not isinstance(baseline, Baseline | None):
        raise InputError(
            f"baseline must come from lt.Moments' .baseline(); got a {type(baseline).__name__}"
        )
    return None if baseline is None else baseline.fingerprint


class Moments(Probe, stackable=True):
    """The mean and spread of each dimension, without attention sinks. Yields a `Baseline`."""

    columns = ("mean_length", "spread", "anisotropy", "n")
    takes_sites = True

    def __init__(self) -> None:
        super().__init__()

    def measure(self, tokens: Tokens) -> Totals:
        weight = tokens.without_sinks().directed.double()[..., None, :]
        sums = tokens.without_sinks().direction_sums()
        mean = weight @ tokens.vectors / sums["n"].clamp(min=1)[..., None, None]
        # Squares of deviations, since raw squares cancel when the mean dwarfs the spread.
        squares = weight @ (tokens.vectors - mean).square_()
        return sums | {"mean": mean[..., 0, :], "squares": squares[..., 0, :]}

    def combine(self, mine: Totals, theirs: Totals) -> Totals:
        both = super().combine(mine, theirs)
        shift = theirs["mean"] - mine["mean"]
        part = (theirs["n"] / both["n"].clamp(min=1))[..., None]
        both["mean"] = mine["mean"] + shift * part
        both["squares"] += shift.square() * mine["n"][..., None] * part
        return both

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        if n := totals["n"]:
            yield {
                "mean_length": totals["mean"].norm(),
                "spread": (totals["squares"].sum() / n).sqrt(),
                "anisotropy": mean_pairwise_cosine(totals["unit_sum"], n),
                "n": int(n),
            }

    def baseline(self) -> Baseline:
        totals = {s: total for s, total in self.totals().items() if isinstance(s, int)}
        counts = {state: int(total["n"]) for state, total in totals.items()} or {0: 0}
        if counts[poorest := min(counts, key=counts.__getitem__)] < 2:
            raise InputError(
                "a baseline needs at least two tokens that are finite and not attention sinks; "
                f"state {poorest} has {counts[poorest]}"
            )
        n, mean, squares, unit_sum = (
            torch.stack([state[name] for state in totals.values()])
            for name in ("n", "mean", "squares", "unit_sum")
        )
        std = (squares / n[:, None]).sqrt()
        # A constant dimension is left with rounding error, which z-scoring would blow up.
        std = torch.where(std > 1e-12 * mean.abs(), std, 0)
        return Baseline(tuple(totals), mean_pairwise_cosine(unit_sum, n), mean, std)
