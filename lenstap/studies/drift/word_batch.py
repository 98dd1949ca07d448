"""Batches of texts, and reading sites at their words."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import run_trunk
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.text.batching import by_length, collate
from lenstap.studies.contexts import Target

# Small, since a training run's optimizer state may be in memory too.
BATCH_TOKENS = 1024


@dataclass(frozen=True, eq=False)
class WordBatch:
    anatomy: Anatomy
    #: Which target each row is.
    indices: list[int]
    targets: list[Target]
    #: One entry for each token of each word: its row, its position and its weight in the pooling.
    row: Tensor
    position: Tensor
    weight: Tensor

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        return collate(self.anatomy, [target.prompt for target in self.targets])

    def read(self, sites: Iterable[str], *, missing_ok: bool = False) -> dict[str, Tensor]:
        """Each site as [tokens, ...], on the device where it is."""
        inputs = self.inputs
        return read_sites(
            self.anatomy,
            sites,
            lambda: run_trunk(self.anatomy, **inputs),
            # Counted from the end, since a soft prompt adds slots at the start.
            (self.row, self.position - inputs["input_ids"].shape[1]),
            stop_early=True,
            missing_ok=missing_ok,
        )

    def read_states(self) -> tuple[Tensor, list[Tensor]]:
        """The tokens' embeddings and every state, each [tokens, d]."""
        anatomy, inputs, looked_up = self.anatomy, self.inputs, list[Tensor]()

        def keep(_: object, output: Tensor) -> None:
            if output.ndim == 3 and not looked_up:
                at = (to_device(index, output.device) for index in (self.row, self.position))
                looked_up.append(output[tuple(at)])

        with Hooks() as hooks:
            # Read from the call, since a sharded model holds only part of the table between calls.
            hooks.after(anatomy.embedding, keep)
            states = list(self.read(state_sites(anatomy.n_layers)).values())
            if not looked_up:  # A hand-written forward may index the table itself.
                anatomy.embedding(inputs["input_ids"])
        return looked_up[0], states

    def pool(self, tokens: Tensor) -> Tensor:
        """[tokens, d] to [rows, d], in float32 on the CPU."""
        weighted = tokens.cpu().double() * self.weight[:, None]
        pooled = weighted.new_zeros(len(self.indices), tokens.shape[1])
        return pooled.index_add_(0, self.row, weighted).float()

    def last(self, tokens: Tensor) -> Tensor:
        """[tokens, d] to [rows, d]: each word's last token, in float32 on the CPU."""
        return tokens.cpu()[self.row.bincount().cumsum(0) - 1].float()


def word_batches(anatomy: Anatomy, targets: Sequence[Target], pooling: str) -> Iterator[WordBatch]:
    for indices in by_length([len(target.token_ids) for target in targets], BATCH_TOKENS):
        chosen = [targets[index] for index in indices]
        tokens = [(row, *token) for row, t in enumerate(chosen) for token in _weights(t, pooling)]
        row, position, weight = torch.tensor(tokens, dtype=torch.float64).T
        yield WordBatch(anatomy, indices, chosen, row.long(), position.long(), weight)


def _weights(target: Target, pooling: str) -> list[tuple[int, float]]:
    """The positions that are pooled, and the word's last even if it is not."""
    first = target.last if pooling == "last" else target.first
    pooled = range(first, (target.first if pooling == "first" else target.last) + 1)
    return sorted(({target.last: 0.0} | dict.fromkeys(pooled, 1 / len(pooled))).items())
