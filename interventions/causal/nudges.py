"""The vectors that the causal test adds at the word."""

from collections.abc import Callable

import torch
from torch import Tensor

from lenstap.interventions.engine.edits import Edits, Outputs, Recording
from lenstap.interventions.engine.engine import Engine

INTERVENTIONS = ("full", "sense", "rest", "erase", "direction", "magnitude", "random", "shuffled")
STRENGTHS = (-1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0)
#: Strength 1 is `sense` itself.
EXTRA_STRENGTHS = tuple(strength for strength in STRENGTHS if strength != 1)
# Means this close, relative to their length, differ only by float32 rounding.
_SAME = 1e-6


def sense_subspace(states: Tensor, sense: Tensor) -> Tensor:
    """[k − 1, d] orthonormal rows that span the differences of the sense means of [n, d] states.

    A direction in which the means do not differ is a row of zeros.
    """
    means = torch.stack([states[sense == label].double().mean(0) for label in sense.unique()])
    _, lengths, rows = torch.linalg.svd(means - means.mean(0), full_matrices=False)
    basis: Tensor = rows * (lengths > _SAME * means.norm(dim=1).max())[:, None]
    return basis[: len(means) - 1].float()


def project(vectors: Tensor, basis: Tensor) -> Tensor:
    """[n, d] on one [rank, d] basis, or on one each."""
    return (vectors[:, None] @ basis.mT @ basis)[:, 0]


def nudges(
    recipient: Tensor,
    donor: Tensor,
    basis: Tensor,
    shuffled_basis: Tensor,
    pooled_mean: Tensor,
    noise: Tensor,
) -> Tensor:
    """[variants, n, d]: the INTERVENTIONS, then `sense` at the EXTRA_STRENGTHS."""
    delta = donor - recipient
    sense = project(delta, basis)
    stretch = _length(donor) / _length(recipient)
    added = {
        "full": delta,
        "sense": sense,
        "rest": delta - sense,
        "erase": project(pooled_mean - recipient, basis),
        "direction": donor / stretch - recipient,
        "magnitude": recipient * stretch - recipient,
        "random": noise / _length(noise) * sense.norm(dim=-1, keepdim=True),
        "shuffled": project(delta, shuffled_basis),
    }
    doses = (strength * sense for strength in EXTRA_STRENGTHS)
    return torch.stack([*(added[name] for name in INTERVENTIONS), *doses])


def _length(vectors: Tensor) -> Tensor:
    length: Tensor = vectors.norm(dim=-1, keepdim=True)
    return length.clamp_min(1e-30)


_STEPS = 20
# How far one step moves each unit basis vector, since Adam moves every coordinate alike.
_STEP_LENGTH = 0.2


def learn_subspace(
    engine: Engine,
    baseline: Recording,
    site: str,
    position: Tensor,
    delta: Tensor,
    start: Tensor,
    toward_donor: Callable[[Outputs, Tensor], Tensor],
) -> Tensor:
    """The basis whose interchange best turns each prompt's contrast to its donor's sense."""
    if not start.any():
        return start
    prompt = torch.arange(len(delta))
    own = baseline.activations[site][prompt, position]
    # Rows of zeros come last, and stay out of the search: QR has no gradient at a lower rank.
    rank = int(start.any(1).sum())
    free = start[:rank].clone().requires_grad_()
    optimizer = torch.optim.Adam([free], lr=_STEP_LENGTH / start.shape[1] ** 0.5)
    for _ in range(_STEPS):
        with torch.enable_grad():
            values = own + project(delta, _orthonormal(free)).to(own)
            edits = Edits.one_each(prompt, position, values)
            slopes: list[Tensor] = []
            for cells, outputs in engine.run(baseline, site, edits):
                loss = torch.nn.functional.softplus(-toward_donor(outputs, cells)).sum()
                # Not backward(), which would write to the gradients of the user's model.
                slopes += torch.autograd.grad(loss, free, retain_graph=True)
        if not slopes:  # No path leads from here to the readout.
            return start
        free.grad = torch.stack(slopes).sum(0)
        optimizer.step()
    return torch.cat([_orthonormal(free.detach()), start[rank:]])


def _orthonormal(rows: Tensor) -> Tensor:
    basis: Tensor = torch.linalg.qr(rows.T).Q.T
    return basis
