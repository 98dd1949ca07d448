"""Texts cut after their word, since a causal model's state there depends on nothing later."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lenstap.instrument.text.batching import by_length, pad_right
from lenstap.instrument.text.words import Target
from lenstap.instrument.watch.selection import to_device

BATCH_TOKENS = 1024


@dataclass(frozen=True, eq=False)
class WordBatch:
    #: Which target each row is.
    indices: list[int]
    token_ids: Tensor
    mask: Tensor
    #: One entry for each token that is pooled: its row, position and weight.
    row: Tensor
    position: Tensor
    weight: Tensor
    #: The position of each row's last token, which is the word's.
    last: Tensor

    def pooled_tokens(self, grid: Tensor) -> Tensor:
        """[rows, slots, ...] to [tokens, ...], on the device where it is."""
        return grid[to_device(self.row, grid.device), to_device(self.position, grid.device)]

    def last_tokens(self, grid: Tensor) -> Tensor:
        rows = torch.arange(len(grid), device=grid.device)
        return grid[rows, to_device(self.last, grid.device)]

    def pool(self, tokens: Tensor) -> Tensor:
        """[tokens, d] to [rows, d], in float32 on the CPU."""
        weighted = tokens.cpu().double() * self.weight[:, None]
        pooled = weighted.new_zeros(len(self.indices), tokens.shape[1])
        return pooled.index_add_(0, self.row, weighted).float()


def word_batches(
    targets: Sequence[Target], pooling: str, device: torch.device, batch_tokens: int = BATCH_TOKENS
) -> Iterator[WordBatch]:
    for indices in by_length([target.last + 1 for target in targets], batch_tokens):
        chosen = [targets[index] for index in indices]
        spans = [pooled_positions(target, pooling) for target in chosen]
        yield WordBatch(
            indices,
            *pad_right([target.through_word for target in chosen], device),
            row=torch.tensor([row for row, span in enumerate(spans) for _ in span]),
            position=torch.tensor([position for span in spans for position in span]),
            weight=1 / torch.tensor([len(span) for span in spans for _ in span]).double(),
            last=torch.tensor([target.last for target in chosen]),
        )


def pooled_positions(target: Target, pooling: str) -> range:
    first = target.last if pooling == "last" else target.first
    return range(first, (target.first if pooling == "first" else target.last) + 1)
