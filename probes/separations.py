"""The one definition of separation, for cosines and for distances.

Take the mean over the pairs of vectors from each two senses, and from each sense with itself.
`within` is the mean of the second kind, and `between` of the first, so every sense counts equally
however many vectors it has. Pairs inside one group are left out: matched sentences are alike
whatever their senses.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.probes.formulas import unit

#: One label for each vector.
Labels = Sequence[Hashable] | Tensor
METRICS = ("cosine", "euclidean", "unit_euclidean")
#: Distances are exact up to this many vectors of each sense, and sampled beyond it.
EXACT_SIZE = 512


class Gap(NamedTuple):
    """`separation` is positive when senses lie apart, and NaN without both kinds of pair."""

    within: float
    between: float
    separation: float
    #: Of sampling the vectors, so 0 when exact. It says nothing about other contexts.
    standard_error: float = 0.0
    exact: bool = True


def cosine_separation(vectors: Tensor, senses: Labels, groups: Labels | None = None) -> Gap:
    """Mean cosine within senses minus mean cosine between them, for [n, d] vectors."""
    sense, group = number_senses_and_groups(senses, groups, len(vectors))
    members = membership(sense)
    sums = CosinePairs(unit(vectors.detach().cpu()), group).by_senses(members)
    return _similarity_gap(sums, count_pairs(members, group))


def euclidean_separation(
    vectors: Tensor, senses: Labels, *, exact_size: int = EXACT_SIZE, seed: int = 0
) -> Gap:
    """Mean distance between senses minus mean distance within them."""
    by_sense, generator = _by_sense(vectors, senses), torch.Generator().manual_seed(seed)
    samples = [v[torch.randperm(len(v), generator=generator)[:exact_size]] for v in by_sense]
    return distance_gap(samples, [len(rows) for rows in by_sense])


def unit_euclidean_separation(
    vectors: Tensor, senses: Labels, *, exact_size: int = EXACT_SIZE, seed: int = 0
) -> Gap:
    """Euclidean separation after scaling each vector to length 1."""
    return euclidean_separation(unit(vectors), senses, exact_size=exact_size, seed=seed)


def cosine_gap(unit_sums: Tensor, n: Tensor) -> Gap:
    """From each sense's sum of unit vectors [senses, d] and their number [senses]."""
    return _similarity_gap(unit_sums @ unit_sums.T - n.diag(), torch.outer(n, n) - n.diag())


def distance_gap(samples: Sequence[Tensor], sizes: Sequence[int]) -> Gap:
    """From a uniform sample of each sense, and the number of vectors that each was drawn from."""
    n = torch.tensor(sizes, dtype=torch.float64)
    within_weights, between_weights = sense_weights(torch.outer(n, n) - n.diag())
    within = between = variance = torch.zeros((), dtype=torch.float64)
    for sense, sample in enumerate(samples):
        means = _mean_distances(sense, samples).cpu()
        inside, outside = means @ within_weights[sense], means @ between_weights[sense]
        within, between = within + inside.mean(), between + outside.mean()
        if len(sample) < sizes[sense]:
            # A vector stands at both ends of its pairs, so it has twice its row's influence.
            influence = 2 * (outside - inside)
            variance = variance + influence.var() * (1 / len(sample) - 1 / sizes[sense])
    exact = sum(map(len, samples)) == sum(sizes)
    return Gap(float(within), float(between), float(between - within), float(variance**0.5), exact)


def sense_weights(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """The weight of each two senses' mean in `within` and in `between`.

    `pairs` [..., senses, senses] counts their pairs. With no pair of a kind, its weights are NaN.
    """
    same = torch.eye(pairs.shape[-1], dtype=torch.bool, device=pairs.device)
    within, between = (((pairs > 0) & kind).double() for kind in (same, ~same))
    return within / within.sum((-2, -1), True), between / between.sum((-2, -1), True)


def within_and_between(sums: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """From the sums over each two senses' pairs and their numbers, both [..., senses, senses]."""
    means, (within, between) = sums / pairs.clamp(min=1), sense_weights(pairs)
    return (means * within).sum((-2, -1)), (means * between).sum((-2, -1))


class TablePairs:
    """Sums over ordered pairs from different groups, from a table of their similarities."""

    def __init__(self, similarity: Tensor, group: Tensor) -> None:
        self._similarity = similarity.masked_fill_(group[:, None] == group, 0)

    def by_senses(self, members: Tensor) -> Tensor:
        """From `membership` [..., senses, n] to [..., senses, senses]."""
        return members @ self._similarity @ members.mT

    def by_vector(self, members: Tensor) -> Tensor:
        """[n, senses]: each vector's sum over its partners of each sense."""
        return self._similarity @ members.T


class CosinePairs:
    """The same sums for cosines, from sums of unit vectors and so without a table."""

    def __init__(self, units: Tensor, group: Tensor) -> None:
        self._units, order = units, group.argsort()
        size = group.bincount()[group[order]]
        by_size = [order[size == k].view(-1, k) for k in size.unique().tolist()]
        #: Groups of each size, with vectors that have the same products in fewer dimensions.
        self._groups = [(own, torch.linalg.qr(units[own].mT, "r").R.mT) for own in by_size]

    def by_senses(self, members: Tensor) -> Tensor:
        others = members[..., 1:, :].contiguous() @ self._units
        sums = torch.cat([self._units.sum(0) - others.sum(-2, keepdim=True), others], -2)
        products = sums @ sums.mT
        for own, vectors in self._groups:
            in_groups = torch.einsum("...gk,gkd->...gd", members[..., own], vectors).flatten(-2)
            products -= in_groups @ in_groups.mT
        return products

    def by_vector(self, members: Tensor) -> Tensor:
        products = self._units @ (members @ self._units).T
        for own, vectors in self._groups:
            products[own] -= vectors @ (vectors.mT @ members.T[own])
        return products


def count_pairs(members: Tensor, group: Tensor) -> Tensor:
    """[..., senses, senses]: how many ordered pairs from different groups each two senses have."""
    return CosinePairs(members.new_ones(len(group), 1), group).by_senses(members).round()


def membership(sense: Tensor) -> Tensor:
    """From numbered senses [..., n] to [..., senses, n], with 1 where a vector has that sense."""
    return (sense[..., None, :] == torch.arange(int(sense.max()) + 1)[:, None]).double()


def distances(a: Tensor, b: Tensor) -> Tensor:
    """[n, m] in float64. Moving the origin into the cloud stops a common offset from cancelling."""
    origin = a[0].double()
    return torch.cdist(a.double() - origin, b.double() - origin)


def number_labels(name: str, labels: Labels, n: int) -> Tensor:
    """Labels as 0, 1, ... in order of first appearance."""
    listed = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(listed) != n or not n:
        raise InputError(f"expected one of {name} for each of {n} vectors; got {len(listed)}")
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(label, len(numbers)) for label in listed])


def number_senses_and_groups(
    senses: Labels, groups: Labels | None, n: int
) -> tuple[Tensor, Tensor]:
    """Without groups, each vector is its own."""
    sense = number_labels("senses", senses, n)
    return sense, torch.arange(n) if groups is None else number_labels("groups", groups, n)


def _similarity_gap(sums: Tensor, pairs: Tensor) -> Gap:
    within, between = map(float, within_and_between(sums, pairs))
    return Gap(within, between, within - between)


def _by_sense(vectors: Tensor, senses: Labels) -> list[Tensor]:
    numbers = number_labels("senses", senses, len(vectors))
    return [vectors[numbers == sense] for sense in numbers.unique()]


def _mean_distances(sense: int, samples: Sequence[Tensor]) -> Tensor:
    """[m, senses]: from each sampled vector of one sense to the other vectors of each."""
    columns = []
    for other, sample in enumerate(samples):
        table, partners = distances(samples[sense], sample), len(sample)
        if other == sense:
            table, partners = table.fill_diagonal_(0), max(partners - 1, 1)
        columns.append(table.sum(1) / partners)
    return torch.stack(columns, 1)
