"""Which slots of a forward call hold real tokens, and at which positions.

Nothing here reads a GPU tensor's values on the host, so nothing waits for the device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lenstap.instrument.calls import Call, first_key
from lenstap.instrument.errors import LenstapError

# Additive masks block with -inf, the dtype's minimum or -1e4; biases are far smaller than this.
_BLOCKED = -1e3


@dataclass(frozen=True, eq=False)
class Layout:
    """All [rows, slots]. `real` is None when every slot is a token."""

    real: Tensor | None
    position: Tensor
    #: True at the first slot of each row and of each further sequence packed into it.
    starts: Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Move a small tensor without waiting for the device."""
    if device.type == "cuda" and values.device.type == "cpu":
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def layout_of(call: Call, hidden: Tensor) -> Layout:
    """For the [rows, slots, ...] activations of this call."""
    (rows, slots), device = hidden.shape[:2], hidden.device
    slot = torch.arange(slots, device=device).expand(rows, slots)
    past = call.past
    if isinstance(past, Tensor):
        past = int(past) if past.ndim == 0 and past.is_cpu else to_device(past, device)

    given, restarts = call.position_ids, torch.zeros_like(slot, dtype=torch.bool)
    if given is not None:
        # Multimodal rotary positions come stacked, with the text's first.
        given = to_device(given[0] if given.ndim == 3 else given, device).long().expand(rows, slots)
        restarts = (given == 0) | (given.diff(prepend=given[:, :1]) < 0)

    if call.attention_mask is None:
        position = slot + (0 if past is None else past) if given is None else given
        return Layout(None, position, restarts | (slot == 0))

    mask = to_device(call.attention_mask, device)
    keys = mask.shape[-1]
    if keys < slots or mask.shape[0] not in (1, rows):
        raise LenstapError(
            f"a mask of shape {tuple(mask.shape)} does not fit {(rows, slots)} slots"
        )
    first = first_key(past, keys, slots)
    column = slot + first
    if mask.ndim == 2:
        visible = (mask != 0).expand(rows, keys)
        real = visible.gather(1, column)
    else:
        allowed = _allowed(mask).expand(rows, slots, keys)
        # Nothing may read padding, not even the padding itself.
        real = allowed.gather(2, column[..., None])[..., 0]
        visible = allowed[:, 0]
        if given is None:
            restarts = allowed.count_nonzero(2) == 1

    earlier = (visible & (torch.arange(keys, device=device) < first)).sum(1, keepdim=True)
    count = earlier + real.cumsum(1) - 1
    restarts = restarts & real & (count > 0)
    position = count - torch.where(restarts, count, 0).cummax(1).values
    if past is not None:
        # Keys that have left a sliding window are missing from the mask, or hidden by it.
        complete = mask.ndim == 2 and keys > slots
        if given is not None and not complete and (isinstance(past, Tensor) or past):
            position = given
        else:
            position = position + (past - first)
    return Layout(real, position, restarts | (slot == 0))


def _allowed(mask: Tensor) -> Tensor:
    """[rows, slots, keys], from a boolean or an additive mask."""
    one_head = mask[:, 0] if mask.ndim == 4 else mask
    return one_head > _BLOCKED if mask.is_floating_point() else one_head != 0


def tokens_read(call: Call, before: int | Tensor | None) -> int | Tensor:
    """What a recurrent model has read after this call: one number, or [rows, 1]."""
    inputs = call.inputs_embeds if call.input_ids is None else call.input_ids
    slots, mask = 0 if inputs is None else inputs.shape[1], call.attention_mask
    now = slots if mask is None else (mask[:, -slots:] != 0).sum(1, keepdim=True)
    return now if before is None else before + now


def in_backward() -> bool:
    """True while gradient checkpointing runs a forward for the second time."""
    return bool(torch._C._current_graph_task_id() != -1)
