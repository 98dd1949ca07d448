"""The three separations of labelled vectors, over unordered pairs with the senses pooled."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.probes.formulas import unit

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


def cosine_separation(vectors: Tensor, senses: Sequence[Hashable]) -> Gap:
    """Mean cosine within senses minus mean cosine between them, for [n, d] vectors."""
    by_sense = _by_sense(unit(vectors), senses)
    sums = torch.stack([rows.sum(0) for rows in by_sense])
    return cosine_gap(sums, sums.new_tensor([len(rows) for rows in by_sense]))


def euclidean_separation(
    vectors: Tensor, senses: Sequence[Hashable], *, exact_size: int = EXACT_SIZE, seed: int = 0
) -> Gap:
    """Mean distance between senses minus mean distance within them."""
    by_sense, generator = _by_sense(vectors, senses), torch.Generator().manual_seed(seed)
    samples = [v[torch.randperm(len(v), generator=generator)[:exact_size]] for v in by_sense]
    return distance_gap(samples, [len(rows) for rows in by_sense])


def unit_euclidean_separation(
    vectors: Tensor, senses: Sequence[Hashable], *, exact_size: int = EXACT_SIZE, seed: int = 0
) -> Gap:
    """Euclidean separation after scaling each vector to length 1."""
    return euclidean_separation(unit(vectors), senses, exact_size=exact_size, seed=seed)


def cosine_gap(unit_sums: Tensor, n: Tensor) -> Gap:
    """From each sense's sum of unit vectors [senses, d] and their number [senses]."""
    products, pairs = unit_sums @ unit_sums.T, torch.outer(n, n)
    within = (products.trace() - n.sum()) / (pairs.trace() - n.sum())
    within = torch.where(n.max() > 1, within, torch.nan)
    between = products.triu(1).sum() / pairs.triu(1).sum()
    return Gap(float(within), float(between), float(within - between))


def distance_gap(samples: Sequence[Tensor], sizes: Sequence[int]) -> Gap:
    """From a uniform sample of each sense, whose pairs are weighted as in the whole."""
    n = torch.tensor(sizes, dtype=torch.float64)
    within_weights = torch.diag(n * (n - 1)) / (n * (n - 1)).sum()
    between_weights = torch.outer(n, n).fill_diagonal_(0)
    between_weights /= between_weights.sum()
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


def distances(a: Tensor, b: Tensor) -> Tensor:
    """[n, m] in float64. Moving the origin into the cloud stops a common offset from cancelling."""
    origin = a[0].double()
    return torch.cdist(a.double() - origin, b.double() - origin)


def number_labels(name: str, labels: Sequence[Hashable], n: int) -> Tensor:
    """Labels as 0, 1, ... in order of first appearance."""
    listed = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(listed) != n or not n:
        raise InputError(f"expected one of {name} for each of {n} vectors; got {len(listed)}")
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(label, len(numbers)) for label in listed])


def _by_sense(vectors: Tensor, senses: Sequence[Hashable]) -> list[Tensor]:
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
