"""Whether a separation would hold in other contexts: its interval and a permutation test."""

from collections.abc import Hashable, Sequence

import pandas as pd
import torch
from scipy.special import stdtrit
from torch import Tensor

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.probes.formulas import unit
from lenstap.probes.separations import METRICS, distances, number_labels

#: No table of pairs is larger than this on a side.
TABLE_SIZE = 1024
# Vectors this close, relative to their length, differ only by float32 rounding.
_SAME = 1e-5
_PERMUTATIONS_AT_ONCE = 250


def separation_with_interval(
    vectors: Tensor,
    senses: Sequence[Hashable],
    groups: Sequence[Hashable] | None = None,
    *,
    metric: str = "cosine",
    permutations: int = 999,
    level: float = 0.95,
    seed: int = 0,
) -> pd.DataFrame:
    """One row for each state of [states, n, d] vectors, with `state` counting from 0.

    Pairs inside one group are left out: matched sentences are alike whatever their senses.
    `low` and `high` come from a jackknife that leaves out one group at a time (one context,
    without groups), so no context is ever paired with a copy of itself. `p` is one-sided and
    corrected across states. Cosine is always exact; a distance uses a seeded sample of
    TABLE_SIZE contexts where there are more, and `exact` is then False. What the labels cannot
    support, such as `within` with one context of each sense, is NaN.
    """
    require_choice("metric", metric, METRICS)
    require_count("permutations", permutations)
    if vectors.ndim != 3 or not 0 < level < 1:
        raise InputError(
            "expected vectors [states, n, d] and a level between 0 and 1; got "
            f"{list(vectors.shape)} and {level}"
        )
    n, generator = vectors.shape[1], torch.Generator().manual_seed(seed)
    sense = number_labels("senses", senses, n)
    group = torch.arange(n) if groups is None else number_labels("groups", groups, n)
    used, exact = torch.arange(n), metric == "cosine" or n <= TABLE_SIZE
    if not exact:
        used = torch.randperm(n, generator=generator)[:TABLE_SIZE]
        sense, group = (labels[used].unique(return_inverse=True)[1] for labels in (sense, group))

    labellings = _labellings(sense, group, permutations, generator)
    counts = torch.stack([(labellings == s).sum(1) for s in sense.unique()]).double()
    # No shuffle changes how many pairs share both a group and a sense.
    within_pairs = counts.square().sum(0) - _cells(sense, group).bincount().square().sum()
    between_pairs = len(sense) ** 2 - group.bincount().square().sum() - within_pairs
    means, errors, gaps = [], [], []
    for state in vectors:
        pairs = _pairs(state.detach().cpu()[used], metric, group)
        inside = torch.cat([pairs.within(part) for part in labellings.split(_PERMUTATIONS_AT_ONCE)])
        within = _mean(inside, within_pairs)
        between = _mean(pairs.partners(torch.zeros_like(sense)).sum() - inside, between_pairs)
        means.append(torch.stack([within[0], between[0]]))
        gaps.append((within - between) * pairs.varied)
        errors.append(_jackknife_error(pairs, sense, group) * pairs.varied)

    within, between = (torch.stack(means) * (1 if metric == "cosine" else -1) + 0.0).T
    table, error = torch.stack(gaps), torch.stack(errors)
    separation, margin = table[:, 0] + 0.0, error * stdtrit(int(group.max()), (1 + level) / 2)
    columns = {
        "within": within,
        "between": between,
        "separation": separation,
        "standard_error": error,
        "low": separation - margin,
        "high": separation + margin,
        "chance": table.nanmean(1),
        "p": _max_statistic_p(table),
    }
    arrays = {name: column.numpy() for name, column in columns.items()}
    return pd.DataFrame({"state": range(len(vectors)), **arrays, "exact": exact})


class _Table:
    """Sums over ordered pairs from different groups, from a table of their similarities."""

    def __init__(self, similarity: Tensor, group: Tensor, varied: bool) -> None:
        self._similarity, self.varied = similarity.masked_fill_(group[:, None] == group, 0), varied

    def partners(self, cell: Tensor) -> Tensor:
        """For each context, the sum over the others in its cell."""
        return (self._similarity * (cell[:, None] == cell)).sum(1)

    def within(self, labellings: Tensor) -> Tensor:
        """For each labelling, the sum over pairs of one sense."""
        members = [(labellings == sense).double() for sense in labellings[0].unique()]
        return torch.stack([(m @ self._similarity * m).sum(1) for m in members]).sum(0)


class _Cosines:
    """The same sums for cosines, from sums of unit vectors and so without a table."""

    def __init__(self, units: Tensor, group: Tensor, varied: bool) -> None:
        self._units, self._group, self.varied = units, group, varied
        self._sum, order = units.sum(0), group.argsort()
        size = group.bincount()[group[order]]
        by_size = [order[size == k].view(-1, k) for k in size.unique().tolist()]
        #: Groups of each size, with vectors that have the same products in fewer dimensions.
        self._groups = [(own, torch.linalg.qr(units[own].mT, "r").R.mT) for own in by_size]

    def partners(self, cell: Tensor) -> Tensor:
        return self._products(cell) - self._products(_cells(cell, self._group))

    def within(self, labellings: Tensor) -> Tensor:
        members = [(labellings == sense).double() for sense in labellings[0].unique()]
        sums = [member @ self._units for member in members[1:]]
        sums.append(self._sum.expand(len(labellings), -1) - sum(sums))
        in_groups = (
            torch.einsum("lgk,gkd->lgd", member[:, own], vectors).square().sum((1, 2))
            for member in members
            for own, vectors in self._groups
        )
        return torch.stack(sums).square().sum((0, 2)) - sum(in_groups)

    def _products(self, cell: Tensor) -> Tensor:
        sums = self._units.new_zeros(int(cell.max()) + 1, self._units.shape[1])
        return (sums.index_add_(0, cell, self._units)[cell] * self._units).sum(1)


def _cells(labels: Tensor, group: Tensor) -> Tensor:
    """One number for each combination of a label and a group."""
    cells: Tensor = (labels * len(group) + group).unique(return_inverse=True)[1]
    return cells


def _pairs(vectors: Tensor, metric: str, group: Tensor) -> _Table | _Cosines:
    points = vectors.double() if metric == "euclidean" else unit(vectors)
    varied = not (points - points[0]).norm(dim=1).max() <= _SAME * points[0].norm()
    if metric != "cosine":
        return _Table(-distances(points, points), group, varied)
    if len(points) <= min(points.shape[1] // 2, TABLE_SIZE):
        return _Table(points @ points.T, group, varied)
    return _Cosines(points, group, varied)


def _labellings(sense: Tensor, group: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """[1 + count, n]: the true labels, then shuffles of them.

    Labels move within each group that holds several senses, and among the groups that hold one.
    """
    label = torch.zeros(int(group.max()) + 1, dtype=torch.long)
    label.scatter_reduce_(0, group, sense, "amax")
    is_mixed = torch.zeros_like(label, dtype=torch.bool)
    is_mixed[group[sense != label[group]]] = True
    pure = (~is_mixed).nonzero()[:, 0]
    mixed = is_mixed[group].nonzero()[:, 0]
    mixed = mixed[group[mixed].argsort()]

    parts = [sense[None].int()]
    for rows in map(len, torch.arange(count).split(_PERMUTATIONS_AT_ONCE)):
        noise = torch.rand(rows, len(pure) + len(mixed), generator=generator, dtype=torch.float64)
        by_group = label.repeat(rows, 1)
        by_group[:, pure] = label[pure][noise[:, : len(pure)].argsort(1)]
        shuffled = by_group[:, group]
        shuffled[:, mixed] = sense[mixed][(group[mixed] + noise[:, len(pure) :]).argsort(1)]
        parts.append(shuffled.int())
    return torch.cat(parts)


def _jackknife_error(pairs: _Table | _Cosines, sense: Tensor, group: Tensor) -> Tensor:
    n_groups = int(group.max()) + 1

    def without_each_group(cell: Tensor) -> Tensor:
        """[2, groups]: the sum over pairs that share a cell, and their number."""
        inner = _cells(cell, group)
        mates = torch.stack([pairs.partners(cell), cell.bincount()[cell] - inner.bincount()[inner]])
        lost = mates.new_zeros(2, n_groups).index_add_(1, group, 2 * mates)
        return mates.sum(1, keepdim=True) - lost

    within, every = without_each_group(sense), without_each_group(torch.zeros_like(sense))
    gaps = _mean(*within) - _mean(*(every - within))
    return (gaps.var(correction=0) * (n_groups - 1)).sqrt()


def _max_statistic_p(gaps: Tensor) -> Tensor:
    """From [states, labellings], the true one first. Studentised, so no state drowns the rest."""
    centred = gaps - gaps.nanmean(1, keepdim=True)
    spread = centred.square().nanmean(1, keepdim=True).sqrt()
    # Where every labelling gives the same gap, what is left is rounding.
    scores = torch.where((spread > 1e-14) & ~gaps.isnan(), centred / spread, -torch.inf)
    p = (scores.amax(0) >= scores[:, :1] - 1e-4).double().mean(1)
    return torch.where(gaps[:, 0].isnan(), torch.nan, p)


def _mean(total: Tensor, count: Tensor) -> Tensor:
    return torch.where(count > 0, total / count, torch.nan)
