"""The next-token loss on the prompts' own tokens, as a sweep's metric."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.model.indices import IndicesLike, Positions
from lenstap.interventions.engine.edits import Outputs
from lenstap.interventions.engine.metrics import Readout, answer_score
from lenstap.interventions.engine.pairs import Pairs
from lenstap.interventions.engine.task import Task


@dataclass(frozen=True, eq=False)
class LossTask(Task):
    """Each pair's metric is the mean loss of the predictions that are made at some positions."""

    positions: Positions

    @classmethod
    def on(cls, pairs: Pairs, read: IndicesLike) -> Self:
        if pairs.anatomy.predicts != "next":
            raise InputError(f"{pairs.anatomy.name} predicts no next token, so it has no loss")
        positions = Positions.of(slice(None) if read is None else read, "read")
        task = cls(**vars(pairs), metric="loss", positions=positions)
        for number, (pair, scored) in enumerate(zip(task.prompts, task._scored, strict=True), 1):
            clean, corrupt = (prompt.token_ids for prompt in pair)
            if not scored:
                raise InputError(f"prompt {number} has no next token at read={positions}")
            if -scored[0] >= len(corrupt) or any(clean[at] != corrupt[at] for at in scored):
                raise InputError(
                    f"the prompts of pair {number} differ in the tokens that the loss is taken "
                    "on; choose with read= a stretch after which both go on alike"
                )
        return task

    @cached_property
    def tail(self) -> int:
        return 1 - min(scored[0] for scored in self._scored)

    def readout(self, runs: Sequence[int], clean: Outputs) -> Readout:
        token_ids, weights = (table[torch.tensor(runs)] for table in self._answer_table)
        return lambda outputs, place: answer_score(
            outputs, token_ids[place], weights[place], in_logs=True
        )

    def signature(self) -> list[Any]:
        return [*super().signature(), self._scored]

    def manifest(self, **settings: Any) -> dict[str, Any]:
        return super().manifest(**settings, read=str(self.positions))

    @cached_property
    def _scored(self) -> list[list[int]]:
        """For each pair, the tokens that are predicted, as negative positions."""
        return [
            [
                at + 1 - len(clean)
                for at in self.positions.among(len(clean), clean.spans, f"prompt {number}")
                if at + 1 < len(clean)
            ]
            for number, (clean, _) in enumerate(self.prompts, 1)
        ]

    @cached_property
    def _answer_table(self) -> tuple[Tensor, Tensor]:
        token_ids = torch.full((self.n_pairs, self.tail, 1), -1)
        for row, (clean, _), scored in zip(token_ids, self.prompts, self._scored, strict=True):
            row[torch.tensor(scored) - 1, 0] = torch.tensor(clean.token_ids)[scored]
        return token_ids, torch.tensor([[-1 / len(scored)] for scored in self._scored])
