"""Token ids in padded batches, on the model's device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.instrument.model.anatomy import Anatomy


def pad_right(
    sequences: Sequence[Sequence[int]], device: torch.device, width: int | None = None
) -> tuple[Tensor, Tensor]:
    """Token ids and their mask. Padding on the right moves no position, so no result changes."""
    both = np.zeros((2, len(sequences), width or max(map(len, sequences))), np.int64)
    for row, token_ids in enumerate(sequences):
        both[0, row, : len(token_ids)], both[1, row, : len(token_ids)] = token_ids, 1
    moved = to_device(torch.from_numpy(both), device)
    return moved[0], moved[1]


def pad_for(anatomy: Anatomy, sequences: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """As `pad_right`, to the width that suits the model's device."""
    return pad_right(sequences, anatomy.device, padded_width(anatomy, max(map(len, sequences))))


def padded_width(anatomy: Anatomy, longest: int) -> int:
    """On CUDA, one of four widths to each doubling: cuDNN plans attention anew for every shape."""
    if anatomy.device.type != "cuda":
        return longest
    step = max(8, 1 << max(longest.bit_length() - 3, 0))
    width = -(longest // -step) * step
    return max(longest, min(width, anatomy.context_length or width))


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
