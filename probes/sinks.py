"""Attention sinks: the first token of a sequence, and any other with an outsized norm."""

import torch
from torch import Tensor

#: A sink's norm is over this many times the median norm of its own sequence.
SINK_RATIO = 5.0


def attention_sinks(norm: Tensor, position: Tensor, sequence: Tensor, keep: Tensor) -> Tensor:
    """[n] flags. The yardstick is the sequence, so batching and ranks do not change them."""
    return keep & ((position == 0) | (norm > SINK_RATIO * _median_by(sequence, norm, keep)))


def _median_by(sequence: Tensor, norm: Tensor, keep: Tensor) -> Tensor:
    """For each token, the lower median over the kept tokens of its sequence."""
    by_norm = norm.argsort()
    kept, order = torch.where(keep, sequence, -1)[by_norm].sort(stable=True)
    sequence = sequence.contiguous()
    first = torch.searchsorted(kept, sequence)
    last = torch.searchsorted(kept, sequence, right=True) - 1
    return norm[by_norm[order]][((first + last) // 2).clamp(0, len(norm) - 1)]
