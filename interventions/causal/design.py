"""Who is patched into whom, and who is held out from what.

Contexts are dealt into small sets that each hold whole groups and at least two senses. Pairs
form only inside a set, so sets share no context and are the units of every interval and test.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lenstap.core.errors import InputError

Indices = NDArray[np.int64]
_ATTEMPTS = 100
_JACKKNIFE_PARTS = 10


@dataclass(frozen=True, eq=False)
class Design:
    sense: Tensor  # [contexts]
    unit: Tensor  # [contexts], the set that each belongs to
    fold: Tensor  # [contexts]
    #: [pairs]. Each pair appears in both directions.
    recipient: Tensor
    donor: Tensor

    @property
    def n_senses(self) -> int:
        return int(self.sense.max()) + 1

    @property
    def n_units(self) -> int:
        return int(self.unit.max()) + 1

    @property
    def n_folds(self) -> int:
        return int(self.fold.max()) + 1

    @cached_property
    def kept(self) -> Tensor:
        """[replicates, contexts]. Replicate 0 keeps all; the rest each lack a tenth of the sets."""
        part = self.unit % _JACKKNIFE_PARTS
        return part != torch.arange(-1, int(part.max()) + 1)[:, None]

    @cached_property
    def fitting(self) -> Tensor:
        """[replicates, folds, contexts]: a context's sense where a fit may use it, and else -1."""
        elsewhere = self.fold != torch.arange(self.n_folds)[:, None]
        return self.sense.where(self.kept[:, None] & elsewhere, -1)

    def pairs_into(self, contexts: list[int]) -> tuple[Tensor, Tensor]:
        """The pairs whose recipient is among these contexts, and its place among them."""
        pairs, place = (self.recipient[:, None] == torch.tensor(contexts)).nonzero().T
        return pairs, place

    def totals(self, values: Tensor, pairs: Tensor) -> Tensor:
        """Sums [pairs, ..., replicates] over the pairs that each replicate keeps."""
        kept = self.kept[:, self.recipient[pairs]].to(values.dtype)
        return torch.einsum("p...r,rp->...r", values, kept)

    def signature(self) -> list[list[int]]:
        return [t.tolist() for t in (self.sense, self.unit, self.fold, self.recipient, self.donor)]


def make_design(sense: Indices, group: Indices, folds: int, seed: int) -> Design:
    """`sense` and `group` number each context's from 0."""
    rng = np.random.default_rng(seed)
    for _ in range(_ATTEMPTS):
        unit = _deal(sense, group, rng)
        fold = unit % folds
        if all(len(set(fold[sense == label])) > 1 for label in set(sense)):
            pairs = torch.tensor(_pairs(sense, unit, rng))
            recipient, donor = torch.cat([pairs, pairs.flip(1)]).T
            return Design(*map(torch.tensor, (sense, unit, fold)), recipient, donor)  # type: ignore[call-arg]
    raise InputError("its groups cannot be split so that every sense has held-out contexts")


def members(labels: Tensor, n_senses: int) -> Tensor:
    """[..., senses, contexts] in float64, from [..., contexts] labels. A label of -1 is in none."""
    return (labels[..., None, :] == torch.arange(n_senses)[:, None]).double()


def shuffled_labels(sense: Tensor, generator: torch.Generator) -> Tensor:
    """A permutation that spreads each true sense evenly over the labels.

    An ordinary one leaves a chance imbalance, and so a share of the true direction.
    """
    counts = sense.bincount()
    places = torch.cat([(torch.arange(count) + 0.5) / count for count in counts.tolist()])
    interleaved = torch.repeat_interleave(counts)[places.argsort(stable=True)]
    order = (sense + torch.rand(len(sense), generator=generator, dtype=torch.float64)).argsort()
    return interleaved[order.argsort()]


def _deal(sense: Indices, group: Indices, rng: np.random.Generator) -> Indices:
    mixed: list[int] = []
    pure: dict[int, list[int]] = {label: [] for label in np.unique(sense)}
    for member in rng.permutation(group.max() + 1):
        labels = np.unique(sense[group == member])
        (mixed if len(labels) > 1 else pure[labels[0]]).append(member)
    # The two commonest senses can each put a group into this many sets.
    n_dealt = sorted(map(len, pure.values()))[-2]
    unit = np.empty(group.max() + 1, dtype=np.int64)
    unit[mixed] = n_dealt + np.arange(len(mixed))
    for members in pure.values():
        unit[members] = np.arange(len(members)) % (n_dealt or len(mixed))
    return unit[group]


def _pairs(sense: Indices, unit: Indices, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Give each context a partner of another sense, the least used in its set."""
    pairs, uses = [], np.zeros(len(sense))
    for context in rng.permutation(len(sense)):
        if not uses[context]:
            others = rng.permutation(
                np.flatnonzero((unit == unit[context]) & (sense != sense[context]))
            )
            partner = others[uses[others].argmin()]
            uses[[context, partner]] += 1
            pairs.append((int(context), int(partner)))
    return pairs
