"""A subspace learned by distributed alignment search (Geiger et al. 2024), through the engine."""

from collections.abc import Callable

import torch
from torch import Tensor

from lenstap.interventions.causal.nudges import project
from lenstap.interventions.edits import Baseline, Edits, Outputs
from lenstap.interventions.engine import Engine

_STEPS = 20
# How far one step moves each unit basis vector, since Adam moves every coordinate alike.
_STEP_LENGTH = 0.2


def learn_subspace(
    engine: Engine,
    baseline: Baseline,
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
