"""Which slots of a forward call hold real tokens, and at which positions.

Nothing here reads a tensor's values on the host, so nothing waits for a GPU.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Layout:
    """All [rows, slots]. `real` is None when every slot is a token."""

    real: Tensor | None
    position: Tensor
    #: True at the first slot of each row and of each further sequence packed into it.
    starts: Tensor


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of one call of the trunk."""

    input_ids: Tensor | None = None
    inputs_embeds: Tensor | None = None
    attention_mask: Any = None
    position_ids: Tensor | None = None
    #: Tokens already in the KV cache.
    past: int | Tensor = 0

    def layout(self, hidden: Tensor) -> Layout:
        """For the [rows, slots, ...] activations of this call."""
        rows, slots = hidden.shape[:2]
        device = hidden.device
        starts = torch.zeros(rows, slots, dtype=torch.bool, device=device)
        given = self.position_ids
        if given is not None:
            # Multimodal rotary positions come stacked, with the text's first.
            given = (given[0] if given.ndim == 3 else given).to(device).expand(rows, slots)
            starts = given == 0
        mask = self.attention_mask
        real = None
        if isinstance(mask, Tensor) and mask.ndim == 2:
            mask = mask.to(device) != 0
            real, count = mask[:, -slots:], mask.cumsum(1)[:, -slots:] - 1
            starts = starts & real & (count > 0)
            position = count - torch.where(starts, count, 0).cummax(1).values
        elif given is not None:
            position = given
        else:
            position = (torch.arange(slots, device=device) + self.past).expand(rows, slots)
        return Layout(real, position, starts | (torch.arange(slots, device=device) == 0))


class CallReader:
    """Names the arguments that a trunk is called with."""

    def __init__(self, trunk: nn.Module) -> None:
        self._names = list(inspect.signature(type(trunk).forward).parameters)[1:]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        named = dict(zip(self._names, args, strict=False)) | kwargs
        cache = named.get("past_key_values")
        past = 0 if cache is None else cache.get_seq_length()
        return Call(
            named.get("input_ids"),
            named.get("inputs_embeds"),
            named.get("attention_mask"),
            named.get("position_ids"),
            # A static cache counts in a tensor that it goes on to change in place.
            past.clone() if isinstance(past, Tensor) else past,
        )


def in_backward() -> bool:
    """True while gradient checkpointing runs a forward for the second time."""
    return bool(torch._C._current_graph_task_id() != -1)
