"""Whether a separation would hold in other contexts: its interval and a permutation test."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.core.statistics import jackknife_error, jackknife_interval, permutation_p
from lenstap.probes import separations
from lenstap.probes.formulas import unit
from lenstap.probes.separations import METRICS, CosinePairs, Labels, TablePairs, within_and_between

#: No table of pairs is larger than this on a side.
TABLE_SIZE = 1024
# Vectors this close, relative to their length, differ only by float32 rounding.
_SAME = 1e-5
_PERMUTATIONS_AT_ONCE = 250
# Labellings times senses times contexts.
_CELLS_AT_ONCE = 2**20


def separation_with_interval(
    vectors: Tensor,
    senses: Labels,
    groups: Labels | None = None,
    *,
    metric: str = "cosine",
    permutations: int = 999,
    level: float = 0.95,
    seed: int = 0,
) -> pd.DataFrame:
    """One row for each state of [states, n, d] vectors, with `state` counting from 0.

    Senses count equally, and pairs inside one group are left out.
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
    sense, group = separations.number_senses_and_groups(senses, groups, n)
    used, exact = torch.arange(n), metric == "cosine" or n <= TABLE_SIZE
    if not exact:
        used = torch.randperm(n, generator=generator)[:TABLE_SIZE]
        sense, group = (labels[used].unique(return_inverse=True)[1] for labels in (sense, group))

    labellings = _labellings(sense, group, permutations, generator)
    members = separations.membership(sense)
    parts = labellings.split(max(1, min(_PERMUTATIONS_AT_ONCE, _CELLS_AT_ONCE // members.numel())))
    counts = CosinePairs(torch.ones(len(sense), 1, dtype=torch.float64), group)
    partners = counts.by_vector(members).round()
    # Small integers, since every labelling's are held for all states.
    n_pairs = [separations.count_pairs(separations.membership(p), group).int() for p in parts]
    means, gaps, left_out = [], [], []
    for state in vectors:
        pairs, varied = _pairs(state.detach().cpu()[used], metric, group)
        sums = (pairs.by_senses(separations.membership(part)) for part in parts)
        within, between = map(torch.cat, zip(*map(within_and_between, sums, n_pairs), strict=True))
        means.append([float(within[0]), float(between[0])])
        gaps.append((within - between) * varied)
        left_out.append(
            _without_each_group(pairs.by_vector(members), partners, sense, group) * varied
        )

    # Adding 0.0 turns -0.0 into 0.0.
    sign, table = 1 if metric == "cosine" else -1, torch.stack(gaps)
    separation, replicates = table[:, 0].numpy() + 0.0, torch.stack(left_out).numpy()
    low, high = jackknife_interval(separation, replicates, level)
    return pd.DataFrame(
        {
            "state": range(len(vectors)),
            **dict(zip(("within", "between"), sign * np.array(means).T + 0.0, strict=True)),
            "separation": separation,
            "standard_error": jackknife_error(replicates),
            "low": low,
            "high": high,
            "chance": table.nanmean(1).numpy(),
            "p": permutation_p(table.numpy()),
            "exact": exact,
        }
    )


def _pairs(vectors: Tensor, metric: str, group: Tensor) -> tuple[TablePairs | CosinePairs, bool]:
    """The vectors' similarities, and whether the vectors differ by more than rounding."""
    points = vectors.double() if metric == "euclidean" else unit(vectors)
    varied = not (points - points[0]).norm(dim=1).max() <= _SAME * points[0].norm()
    if metric != "cosine":
        return TablePairs(-separations.distances(points, points), group), varied
    if len(points) <= min(points.shape[1] // 2, TABLE_SIZE):
        return TablePairs(points @ points.T, group), varied
    return CosinePairs(points, group), varied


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


def _without_each_group(sums: Tensor, partners: Tensor, sense: Tensor, group: Tensor) -> Tensor:
    """[groups] of separations, from each vector's sums and partners by sense, both [n, senses]."""
    rows, k = torch.stack([sums, partners]), sums.shape[1]
    whole = rows.new_zeros(2, k, k).index_add_(1, sense, rows)[:, None]
    gaps = []
    for groups in group.unique().split(max(1, TABLE_SIZE**2 // (2 * k * k))):
        own = (group >= groups[0]) & (group <= groups[-1])
        cell = (group[own] - groups[0]) * k + sense[own]
        lost = rows.new_zeros(2, len(groups) * k, k).index_add_(1, cell, rows[:, own])
        lost = lost.view(2, -1, k, k)
        gaps.append(torch.sub(*within_and_between(*(whole - lost - lost.mT))))
    return torch.cat(gaps)
