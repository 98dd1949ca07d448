"""Laying cells of differing lengths into rectangular batches, with little padding."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from lenstap.core.devices import to_device

# Attention within a row is quadratic in its width, so rows stay narrow unless one cell is wider.
_ROW_WIDTHS = (128, 64, 32, 16, 8, 1)
# Relative to one token through one block of a small model.
_COST_PER_KEY = 1 / 3000
_COST_PER_COPIED_KEY = 1 / 40


@dataclass(frozen=True, eq=False)
class Packing:
    """The cells of one row share a prompt, and so one copy of its keys and values."""

    width: int
    row_prompt: Tensor  # [rows]
    row: Tensor  # [cells]
    offset: Tensor  # [cells], the slot of the cell's first token


@lru_cache(maxsize=2)  # Most layers of a sweep have the same cells.
def pack(prompts: tuple[int, ...], lengths: tuple[int, ...], keys: int, limit: int) -> Packing:
    """The cheapest of a few row widths, for cells that each attend to about `keys` older tokens."""
    by_prompt = defaultdict(list)
    for cell in sorted(range(len(lengths)), key=lambda cell: -lengths[cell]):
        by_prompt[prompts[cell]].append(cell)
    most = max(sum(lengths[cell] for cell in cells) for cells in by_prompt.values())
    even_widths = (-(most // (most // -min(width, limit))) for width in _ROW_WIDTHS)
    widths = sorted({max(width, *lengths) for width in even_widths})

    def cost(packing: Packing) -> float:
        per_token = 1 + (packing.width + keys) * _COST_PER_KEY
        return len(packing.row_prompt) * (packing.width * per_token + keys * _COST_PER_COPIED_KEY)

    return min((_first_fit(by_prompt, lengths, width) for width in widths), key=cost)


def _first_fit(by_prompt: dict[int, list[int]], lengths: tuple[int, ...], width: int) -> Packing:
    row_prompt: list[int] = []
    row, offset = [0] * len(lengths), [0] * len(lengths)
    for prompt, cells in sorted(by_prompt.items()):
        used: dict[int, int] = {}  # Rows of this prompt that still have room.
        for cell in cells:
            fits = (index for index, slots in used.items() if slots + lengths[cell] <= width)
            row[cell] = next(fits, len(row_prompt))
            if row[cell] == len(row_prompt):
                row_prompt.append(prompt)
            offset[cell] = used.pop(row[cell], 0)
            if offset[cell] + lengths[cell] < width:
                used[row[cell]] = offset[cell] + lengths[cell]
    return Packing(width, torch.tensor(row_prompt), torch.tensor(row), torch.tensor(offset))


@dataclass(frozen=True, eq=False)
class Slots:
    """What each [row, slot] of a batch holds. Padding is a cell of its own, with no prefix."""

    cell: Tensor
    position: Tensor
    #: The baseline's positions below this one are visible.
    start: Tensor

    @classmethod
    def of(
        cls, shape: tuple[int, int], row: Tensor, offset: Tensor, start: Tensor, length: Tensor
    ) -> "Slots":
        cell = torch.repeat_interleave(length)
        step = torch.arange(len(cell)) - (length.cumsum(0) - length)[cell]
        where = row[cell], offset[cell] + step
        zeros = torch.zeros(shape, dtype=torch.long)
        return cls(
            (zeros - 1).index_put(where, cell),
            zeros.index_put(where, start[cell] + step),
            zeros.index_put(where, start[cell]),
        )

    def mask(self, prefix: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Additive, [rows, 1, slots, prefix + slots]."""
        cell, start = to_device(self.cell, device), to_device(self.start, device)
        earlier = torch.arange(prefix, device=device) < start[:, :, None]
        own = (cell[:, :, None] == cell[:, None, :]).tril()
        hidden = ~torch.cat([earlier, own], dim=-1)[:, None]
        return hidden.to(dtype) * torch.finfo(dtype).min
