"""Token ids in padded batches."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def pad_right(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and their mask. A causal model never reads to its right, so no result changes."""
    width = max(map(len, sequences))
    token_ids = torch.tensor([[*ids, *[0] * (width - len(ids))] for ids in sequences])
    mask = torch.arange(width) < torch.tensor([len(ids) for ids in sequences])[:, None]
    return token_ids.to(device), mask.long().to(device)


def by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Indices in batches of like length, each at most `max_tokens` when padded (or one text)."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > max_tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
