"""Every subspace that the causal test of one word needs."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from transformer_lens.utilities.statistics import derive_generator

from lenstap.interventions.causal.contrast import Contrast
from lenstap.interventions.causal.das import Search, orthonormal
from lenstap.interventions.causal.design import Design, shuffled_labels
from lenstap.interventions.causal.runs import WordRuns
from lenstap.interventions.causal.subspaces import mean_subspaces, probe_subspaces
from lenstap.interventions.engine.journal import Journal

#: How each kind of subspace is found. DAS goes on from the means.
SUBSPACES = {"means": mean_subspaces, "probe": probe_subspaces, "das": mean_subspaces}


@dataclass(frozen=True, eq=False)
class Fits:
    #: [states, replicates, folds, rank, d], each from the other folds.
    sense: Tensor
    #: [states, folds, rank, d], from the other folds with their labels shuffled.
    shuffled: Tensor
    #: [states, rank, d], from all contexts. No test uses it.
    whole: Tensor


def fit_subspaces(
    runs: WordRuns, design: Design, contrast: Contrast, kind: str, seed: int, journal: Journal
) -> Fits:
    n_folds = design.n_folds
    main = torch.cat([design.fitting[0], _shuffled(design, seed), design.sense[None]])
    every = torch.cat([main, design.fitting[1:].flatten(0, 1)])
    bases = torch.stack([SUBSPACES[kind](s, every, design.n_senses) for s in runs.states])
    first, refitted = bases[:, : len(main)], bases[:, len(main) :].unflatten(1, (-1, n_folds))
    if kind == "das":

        @lru_cache(maxsize=1)
        def searcher(fit: int) -> Search:
            runs.forget()  # Each search records contexts of its own.
            generator = derive_generator(seed, "das", fit % n_folds)
            return Search(runs, design, contrast, fit % n_folds, main[fit], generator)

        def search(unit: tuple[int, int]) -> Tensor:
            fit, index = unit
            return searcher(fit).improve(first[index, fit], index)

        units = [(fit, index) for fit in range(len(main)) for index in range(len(bases))]
        about = [runs.signature(), design.signature(), contrast.signature(), seed]
        parts = journal.map(search, units, experiment=about, label="DAS")
        learned = torch.stack(parts).unflatten(0, (len(main), -1)).transpose(0, 1)
        runs.forget()
        refitted = _carried(refitted, first[:, None, :n_folds], learned[:, None, :n_folds])
        first = learned
    sense = torch.cat([first[:, None, :n_folds], refitted], dim=1)
    return Fits(sense, first[:, n_folds:-1], first[:, -1])


def given_subspace(runs: WordRuns, design: Design, basis: Tensor, seed: int) -> Fits:
    """The same [rank, d] basis in every fit. The control is still from shuffled labels."""
    labels, n_states = _shuffled(design, seed), len(runs.states)
    shuffled = torch.stack([mean_subspaces(s, labels, design.n_senses) for s in runs.states])
    sense = basis.expand(n_states, len(design.kept), design.n_folds, -1, -1)
    return Fits(sense, shuffled, sense[:, 0, 0])


def _shuffled(design: Design, seed: int) -> Tensor:
    """[folds, contexts]: the labels that each fold is fitted on, shuffled."""
    shuffled = design.fitting[0].clone()
    for fold, labels in enumerate(shuffled):
        known, generator = labels >= 0, derive_generator(seed, "shuffled", fold)
        labels[known] = shuffled_labels(labels[known], generator)
    return shuffled


def _carried(refitted: Tensor, start: Tensor, learned: Tensor) -> Tensor:
    """Learned bases, moved as refitting moved their start. New searches would take 6× as long."""
    moved = start @ refitted.mT @ refitted - start
    turned = (learned @ start.mT).sign() * torch.eye(start.shape[-2])
    return orthonormal(learned + turned @ moved) * learned.any(-1, keepdim=True)
