"""Distributed alignment search (Geiger et al. 2024): a subspace learned by gradient descent."""

import torch
from torch import Tensor

from lenstap.interventions.causal.contrast import Contrast
from lenstap.interventions.causal.design import Design
from lenstap.interventions.causal.nudges import project
from lenstap.interventions.causal.runs import WordRuns

_STEPS = 20
# How far one step moves each unit basis vector, since Adam moves every coordinate alike.
_STEP_LENGTH = 0.2
# A fixed number, so that the memory budget has no say in what is learned.
_RECIPIENTS = 48


class Search:
    """Looks for the basis whose interchange best turns the readout to the donor's label.

    `labels` are the contexts', true or shuffled, and -1 where the search may not look. It reads
    the contrast of `fold`.
    """

    def __init__(
        self,
        runs: WordRuns,
        design: Design,
        contrast: Contrast,
        fold: int,
        labels: Tensor,
        generator: torch.Generator,
    ) -> None:
        self._runs, self._contrast, self._fold = runs, contrast, fold
        held_in = (labels >= 0).nonzero()[:, 0]
        drawn = torch.randperm(len(held_in), generator=generator)[:_RECIPIENTS]
        recipients = held_in[drawn].sort().values
        others = (labels[recipients][:, None] != labels[held_in]).float()
        self._donor = torch.full_like(labels, -1)
        self._donor[recipients] = held_in[others.multinomial(1, generator=generator)[:, 0]]
        self._chunks = runs.split(recipients.tolist())
        # A shuffled label comes with the tokens of a context that truly has it.
        self._key = contrast.key.clone()
        lenders = held_in[design.sense[held_in].argsort(stable=True)]
        self._key[held_in[labels[held_in].argsort(stable=True)]] = contrast.key[lenders]

    def improve(self, start: Tensor, index: int) -> Tensor:
        """From a [rank, d] basis at the index-th state."""
        if not start.any():
            return start
        # Rows of zeros come last, and stay out of the search: QR has no gradient at a lower rank.
        rank = int(start.any(1).sum())
        free = start[:rank].clone().requires_grad_()
        optimizer = torch.optim.Adam([free], lr=_STEP_LENGTH / start.shape[1] ** 0.5)
        for _ in range(_STEPS):
            slopes = [slope for chunk in self._chunks for slope in self._slopes(free, chunk, index)]
            if not slopes:  # No path leads from here to the readout.
                return start
            free.grad = torch.stack(slopes).sum(0)
            optimizer.step()
        return torch.cat([orthonormal(free.detach()), start[rank:]])

    def _slopes(self, free: Tensor, chunk: list[int], index: int) -> list[Tensor]:
        runs, donor, slopes = self._runs, self._donor[chunk], list[Tensor]()
        runs.baseline(chunk)  # Recorded without gradients.
        with torch.enable_grad():
            added = project(
                runs.states[index, donor] - runs.states[index, chunk], orthonormal(free)
            )
            for cells, outputs in runs.nudged(chunk, index, torch.arange(len(chunk)), added):
                logits, fold = self._contrast.logits(outputs).cpu(), torch.tensor([self._fold])
                keys = self._key[donor[cells]], self._key[chunk][cells]
                readout = self._contrast.toward(logits, fold, *keys)[:, 0]
                loss = torch.nn.functional.softplus(-readout).sum()
                # Not backward(), which would write to the gradients of the user's model.
                slopes += torch.autograd.grad(loss, free, retain_graph=True)
        return slopes


def orthonormal(rows: Tensor) -> Tensor:
    basis: Tensor = torch.linalg.qr(rows.mT).Q.mT
    return basis
