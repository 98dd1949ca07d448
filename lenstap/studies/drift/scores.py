"""The score that each kind of data set is usually given, by state."""

import random
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lenstap.probes.baseline import Baseline
from lenstap.probes.formulas import unit
from lenstap.probes.separations import number_labels
from lenstap.readers.contexts import Contexts
from lenstap.studies.drift.trajectories import Trajectories, labelled_words

FOLDS = 5
_QUERIES_AT_ONCE = 512
Mask = NDArray[np.bool_]


def relatedness_table(paths: Trajectories, curves: dict[str, Tensor]) -> pd.DataFrame | None:
    """Spearman's correlation of context with people's ratings, and for each part of speech."""
    pairs = pd.DataFrame(map(vars, paths.contexts.pairs))
    if pairs.empty or pairs["rating"].isna().all():
        return None

    def spearman(form: str, among: "pd.Series[bool]") -> Tensor:
        ranks = pd.DataFrame(curves[form].numpy().T)[among].rank().to_numpy().T
        both = torch.tensor(np.vstack([pairs["rating"][among].rank(), ranks]))
        both = both - both.mean(1, keepdim=True)
        correlation: Tensor = both[1:] @ both[0] / (both[1:].norm(dim=1) * both[0].norm())
        return correlation[:, None]

    rated = pairs["rating"].notna()
    columns = {
        "spearman": spearman("context", rated),
        "spearman_z_scored": spearman("context_z_scored", rated),
    }
    for kind in pairs["kind"].dropna().unique():
        columns[f"spearman_{kind}"] = spearman("context", rated & (pairs["kind"] == kind))
    return paths.by_state(pd.DataFrame(index=[0]), **columns).assign(n=int(rated.sum()))


def pair_accuracy_table(
    paths: Trajectories, curves: dict[str, Tensor], seed: int
) -> pd.DataFrame | None:
    """Call two senses the same above a threshold of context that was chosen on other pairs."""
    pairs = paths.contexts.pairs
    if any(pair.rating is not None for pair in pairs):
        return None
    same = np.array([bool(pair.same) for pair in pairs], dtype=bool)
    rows = []
    for split, folds in _pair_folds(paths.contexts, seed):
        tested = np.any([test for _, test in folds], axis=0)
        majority = max(same[tested].mean(), 1 - same[tested].mean())
        for state in range(paths.n_states):
            raw = _cross_accuracy(curves["context"][state].numpy(), same, folds)
            z_scored, _ = _cross_accuracy(curves["context_z_scored"][state].numpy(), same, folds)
            rows.append((split, state, *raw, z_scored, majority, tested.sum()))
    columns = ["split", "state", "accuracy", "threshold", "accuracy_z_scored", "majority", "n"]
    return paths.name_sites(pd.DataFrame(rows, columns=columns)) if rows else None


def best_threshold(scores: NDArray[np.float64], same: Mask) -> float:
    """The most accurate cut for "same if above it", midway between two scores or outside all."""
    values, level = np.unique(scores, return_inverse=True)
    gain = np.cumsum(np.bincount(level, np.where(same, -1, 1)))
    cuts = np.concatenate([[-2.0], (values[:-1] + values[1:]) / 2, [2.0]])
    return float(cuts[np.argmax([0, *gain])])


def neighbour_accuracy_table(
    paths: Trajectories, baseline: Baseline, seed: int
) -> pd.DataFrame | None:
    """Give each test context the sense of its nearest train context, or nearest sense mean."""
    rows = []
    for word, indices, senses in labelled_words(paths.contexts):
        split, train, test = _context_split(paths.contexts, indices, seed)
        if not train.any() or not test.any():
            continue
        sense = number_labels("senses", senses, len(senses))
        known, truth = sense[train], sense[test]
        majority = float((truth == known.mode().values).double().mean())
        for state, every in enumerate(paths.states):
            vectors = every[indices].double()
            right = _nearest(vectors[test], vectors[train], known) == truth
            balanced = torch.stack([right[truth == s].double().mean() for s in truth.unique()])
            summed = paths.states[_four_up_to(state, paths.n_states)[:, None], indices].sum(0)
            by_mean, by_sum = (
                _nearest_mean(v[test], v[train], known) == truth for v in (vectors, summed.double())
            )
            z = baseline.z_scored(state, vectors)
            by_z = (_nearest(z[test], z[train], known) == truth) + 0 * z.sum()  # NaN stays NaN.
            accuracies = [
                float(v.double().mean()) for v in (right, balanced, by_mean, by_sum, by_z)
            ]
            rows.append((word, split, state, *accuracies, majority, len(truth)))
    columns = ["word", "split", "state", "accuracy", "balanced_accuracy", "nearest_mean_accuracy"]
    table = pd.DataFrame(
        rows, columns=[*columns, "four_state_accuracy", "accuracy_z_scored", "majority", "n"]
    )
    return paths.name_sites(table) if rows else None


def _pair_folds(contexts: Contexts, seed: int) -> Iterator[tuple[str, list[tuple[Mask, Mask]]]]:
    """Each scored split with its (train, test) masks. Without a train split, folds of words."""
    known = np.array([pair.same is not None for pair in contexts.pairs], dtype=bool)
    splits = np.array([pair.split or "" for pair in contexts.pairs], dtype=str)
    train, others = known & (splits == "train"), known & (splits != "train")
    if train.any() and others.any():
        for split in dict.fromkeys(splits[others]):
            yield str(split), [(train, known & (splits == split))]
        return
    lemmas = [contexts[pair.a].lemma for pair in contexts.pairs]
    words = list(dict.fromkeys(word for word, kept in zip(lemmas, known, strict=True) if kept))
    random.Random(seed).shuffle(words)
    number = {word: index % FOLDS for index, word in enumerate(words)}
    fold = np.array([number.get(word, -1) for word in lemmas])
    if len(words) > 1:
        folds = [(known & (fold != k), known & (fold == k)) for k in set(number.values())]
        yield "cross-validated", folds


def _cross_accuracy(
    scores: NDArray[np.float64], same: Mask, folds: Sequence[tuple[Mask, Mask]]
) -> tuple[float, float]:
    if np.isnan(scores).any():
        return np.nan, np.nan
    cuts = [best_threshold(scores[train], same[train]) for train, _ in folds]
    right = [(scores[t] > cut) == same[t] for cut, (_, t) in zip(cuts, folds, strict=True)]
    return float(np.concatenate(right).mean()), float(np.median(cuts))


def _context_split(contexts: Contexts, indices: list[int], seed: int) -> tuple[str, Tensor, Tensor]:
    """The test split's name, and train and test masks. A lone split has a fifth held out."""
    splits = [contexts.splits[index] if contexts.splits else None for index in indices]
    train = torch.tensor([split == "train" for split in splits])
    held_out = torch.tensor([split not in (None, "train") for split in splits])
    if train.any() and held_out.any():
        return "+".join(sorted({s for s in splits if s and s != "train"})), train, held_out
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(seed))
    test = (order % FOLDS == 0) & (train | held_out)
    return "random fifth", ~test, test


def _four_up_to(state: int, n_states: int) -> Tensor:
    """The last four of transformers' hidden_states up to this state. Those skip state L."""
    below = min(state, n_states - 2)
    return torch.tensor([*range(max(below - 3, 0), below), state])


def _nearest_mean(queries: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
    sums = torch.stack([keys[labels == label].sum(0) for label in labels.unique()])
    return _nearest(queries, sums, labels.unique())


def _nearest(queries: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
    keys = unit(keys)
    return labels[torch.cat([(q @ keys.T).argmax(1) for q in queries.split(_QUERIES_AT_ONCE)])]
