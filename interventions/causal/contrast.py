"""The logit difference between tokens that tell the senses apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lenstap.interventions.causal.design import Design
from lenstap.interventions.engine.edits import Outputs

_TOKENS_PER_SENSE = 20
# Rare tokens differ most in log-probability, and mean least.
_CANDIDATES = 2000


@dataclass(frozen=True, eq=False)
class Contrast:
    """A sense's score is the mean logit of its tokens."""

    token_ids: Tensor  # [tokens]
    weights: Tensor  # [fold, sense, tokens]
    #: Token ids by fold and sense, the most telling first.
    chosen: Sequence[Sequence[Sequence[int]]]

    @classmethod
    def of(cls, chosen: Sequence[Sequence[Sequence[int]]]) -> "Contrast":
        token_ids = torch.tensor(sorted({t for fold in chosen for sense in fold for t in sense}))
        members = [[torch.isin(token_ids, torch.tensor(s)) for s in fold] for fold in chosen]
        weights = torch.stack([torch.stack(fold) for fold in members]).double()
        return cls(token_ids, weights / weights.sum(-1, keepdim=True), chosen)

    @classmethod
    def learn(cls, outputs: Outputs, design: Design, rows_at_once: int) -> "Contrast":
        """For each fold, the likely tokens that most favour each sense in the other folds."""
        cell = design.fold * design.n_senses + design.sense
        member = torch.nn.functional.one_hot(cell, design.n_folds * design.n_senses).double()
        sums = torch.zeros(())
        for rows in torch.arange(len(outputs)).split(rows_at_once):
            sums = sums + member[rows].T @ outputs[rows].logits().log_softmax(-1).cpu().double()
        sums = sums.view(design.n_folds, design.n_senses, -1)
        counts = member.sum(0).view(design.n_folds, design.n_senses, 1)
        held_in = (sums.sum(0) - sums) / (counts.sum(0) - counts)
        return cls.of([_telling_tokens(means) for means in held_in])

    def toward(self, logits: Tensor, fold: Tensor, to_sense: Tensor, from_sense: Tensor) -> Tensor:
        """One sense's score minus another's, from the [n, tokens] logits of `token_ids`."""
        weights = self.weights[fold, to_sense] - self.weights[fold, from_sense]
        return (logits.cpu().double() * weights).sum(-1)

    def logits(self, outputs: Outputs) -> Tensor:
        return outputs.logits_of(self.token_ids.expand(len(outputs), -1))


def _telling_tokens(log_probability: Tensor) -> list[list[int]]:
    """From each sense's mean log-probabilities [senses, vocabulary]."""
    n_senses, size = log_probability.shape
    likely = log_probability.amax(0).topk(min(_CANDIDATES, size)).indices
    favour = (log_probability - log_probability.mean(0))[:, likely]
    count = max(1, min(_TOKENS_PER_SENSE, len(likely) // n_senses))
    chosen: list[list[int]] = likely[favour.topk(count).indices].tolist()
    return chosen
