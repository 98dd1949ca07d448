"""Subspaces that separate labelled states: by their means, or by a logistic probe.

Each function takes [contexts, d] states and [fits, contexts] labels, with -1 where a fit may not
look. A basis is [senses − 1, d] orthonormal rows; a direction that separates nothing is zeros.
"""

from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lenstap.interventions.causal.design import Design, members

# Vectors this close, relative to their length, differ only by float32 rounding.
_SAME = 1e-6
# Up to here, exact Newton steps are the quicker way to a probe's one optimum.
_FEW_WEIGHTS = 100


def mean_subspaces(states: Tensor, labels: Tensor, n_senses: int) -> Tensor:
    """[fits, rank, d], which span the differences of the sense means."""
    member = members(labels, n_senses)
    counts = member.sum(-1, keepdim=True)
    means, present = member @ states.double() / counts.clamp_min(1), counts > 0
    centre = means.sum(1, keepdim=True) / present.sum(1, keepdim=True).clamp_min(1)
    return _span((means - centre) * present, means.norm(dim=-1).amax(-1))


def probe_subspaces(states: Tensor, labels: Tensor, n_senses: int) -> Tensor:
    """[fits, rank, d], which span the weights of a logistic regression."""
    coordinates, axes = _principal(states)
    weights = torch.zeros(len(labels), n_senses, len(axes), dtype=torch.float64)
    for own, fit in zip(weights, labels, strict=True):
        if (probe := _probe(coordinates, fit)) is not None:
            found = torch.from_numpy(probe.coef_)
            own[: len(found)] = found if len(found) == 1 else found - found.mean(0)
    return _span(weights @ axes, weights.norm(dim=-1).amax(-1))


def held_out_accuracy(states: Tensor, design: Design) -> float:
    """The share of contexts that a logistic probe, fitted on the other folds, labels rightly."""
    coordinates, right = _principal(states)[0], 0
    for fold, fit in enumerate(design.fitting[0]):
        probe, here = _probe(coordinates, fit), design.fold == fold
        if probe is None:
            guess = fit[fit >= 0].mode().values
        else:
            guess = torch.from_numpy(probe.predict(coordinates[here].numpy()))
        right += int((guess == design.sense[here]).sum())
    return right / len(states)


def principal_axes(states: Tensor) -> tuple[Tensor, Tensor]:
    """The variances [m] and axes [m, d] along which the states differ by more than rounding."""
    states = states.double()
    _, lengths, axes = torch.linalg.svd(states - states.mean(0), full_matrices=False)
    real = lengths > _SAME * states.norm()
    return lengths[real].square() / len(states), axes[real]


def _principal(states: Tensor) -> tuple[Tensor, Tensor]:
    """A rotation, which an L2 penalty ignores, and one scale. Fewer columns make each fit quick."""
    variances, axes = principal_axes(states)
    centred = states.double() - states.double().mean(0)
    return centred @ axes.T / (variances.sum() / states.shape[1]).sqrt(), axes


def _probe(coordinates: Tensor, labels: Tensor) -> Any:
    rows, known = coordinates[labels >= 0].numpy(), labels[labels >= 0].numpy()
    if not rows.shape[1] or len(classes := np.unique(known)) < 2:
        return None
    # The default solver stops so early that rounding in the states changes its predictions.
    # Older scikit-learn has exact steps for two classes only, and would fit each against the rest.
    is_small = len(classes) == 2 and rows.shape[1] <= _FEW_WEIGHTS
    solver = "newton-cholesky" if is_small else "newton-cg"
    return LogisticRegression(solver=solver, tol=1e-8).fit(rows, known)


def _span(vectors: Tensor, size: Tensor) -> Tensor:
    _, lengths, rows = torch.linalg.svd(vectors, full_matrices=False)
    basis: Tensor = rows * (lengths > _SAME * size[:, None])[..., None]
    return basis[:, : vectors.shape[1] - 1].float()
