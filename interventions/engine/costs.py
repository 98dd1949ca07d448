"""What a cell costs by replay and by an ordinary forward, to choose between them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lenstap.core import private
from lenstap.instrument.model.anatomy import Anatomy

# In multiplications, beside those with weights and keys: a token's norms and sums in one block,
# one head's softmax for one key, and making one entry of replay's mask.
_PER_TOKEN, _PER_HEAD, _PER_MASK_ENTRY = 50_000, 16, 100
# Replay's smaller savings: little padding, a last MLP on few tokens, and shared batches.
_DISCOUNT = 0.8


@dataclass(frozen=True)
class Costs:
    """Estimates for one block. Cells have a prompt's `length`, and a `first` patched position."""

    anatomy: Anatomy
    #: The most entries that one cell's mask may have.
    mask_entries: int

    def ordinary(self, length: Tensor) -> Tensor:
        # Without a mask, every kernel but the eager one leaves out the keys that lie ahead.
        eager = private.attention_implementation(self.anatomy.config) in (None, "eager")
        return length * (self._per_token + length * self._per_key * (1.0 if eager else 0.5))

    def replayed(self, length: Tensor, first: Tensor) -> Tensor:
        """Infinite where the mask would not fit."""
        tokens, per_key = length - first, self._per_key + _PER_MASK_ENTRY / self.anatomy.n_layers
        cost = _DISCOUNT * tokens * (self._per_token + length * per_key)
        return cost.where(tokens * length <= self.mask_entries, torch.inf)

    def saved(self, length: Tensor, first: Tensor) -> Tensor:
        """What replay saves on each cell; 0 for those that should run the ordinary way."""
        return (self.ordinary(length) - self.replayed(length, first)).clamp_min(0)

    @property
    def _per_token(self) -> int:
        return 12 * self.anatomy.d_model**2 + _PER_TOKEN

    @property
    def _per_key(self) -> int:
        return 2 * self.anatomy.d_model + _PER_HEAD * self.anatomy.n_heads


@dataclass(frozen=True, eq=False)
class PlannedCells:
    """The cells that a study will run: these, `repeats` times at each of its `blocks`."""

    length: Tensor
    first: Tensor
    repeats: int
    blocks: int

    @property
    def cells_per_block(self) -> int:
        return len(self.length) * self.repeats
