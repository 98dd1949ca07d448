"""Which slots of a forward call hold real tokens, and at which positions.

Nothing here reads a GPU tensor's values on the host, so nothing waits for the device.
"""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers.cache_utils import CacheLayerMixin

from lenstap.core import private
from lenstap.core.devices import to_device
from lenstap.core.errors import LenstapError
from lenstap.instrument.model.indices import Indices


class CallInputs(NamedTuple):
    """The arguments of a forward that say where its tokens are."""

    input_ids: Tensor | None = None
    inputs_embeds: Tensor | None = None
    #: [rows, keys] or [rows, heads, slots, keys].
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None
    #: Slots already in the KV cache, or None without one. A static cache counts in a tensor.
    past: int | Tensor | None = None
    #: Whether a recurrent cache, which keeps no count, has read something already.
    resumes: bool | Tensor = False
    #: [sequences + 1]: where each sequence of one flattened row begins, and where the last ends.
    boundaries: Tensor | None = None


class CallReader:
    """Names the arguments that a trunk or a block is called with."""

    def __init__(self, module: nn.Module) -> None:
        inner = private.uncompiled(module)
        self._names = tuple(inspect.signature(type(inner).forward).parameters)[1:]
        self.is_recurrent = "cache_params" in self._names

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallInputs:
        named = dict(zip(self._names, args, strict=False)) | kwargs
        past, resumes = None, False
        for name in ("past_key_values", "layer_past", "cache_params"):
            if named.get(name) is not None:
                past, resumes = _read_cache(named[name])
        return CallInputs(
            named.get("input_ids"),
            named.get("inputs_embeds"),
            _as_tensor(named.get("attention_mask"), past),
            named.get("position_ids"),
            past,
            resumes,
            named.get("cu_seq_lens_q"),
        )


def _read_cache(cache: Any) -> tuple[int | Tensor | None, bool]:
    layers = getattr(cache, "layers", ())
    if layers and not any(isinstance(layer, CacheLayerMixin) for layer in layers):
        return None, cache.has_previous_state()
    past = cache.get_seq_length() if hasattr(cache, "get_seq_length") else None
    # A static cache goes on to change its count in place.
    return (past.clone() if isinstance(past, Tensor) else past), False


def _as_tensor(mask: Any, past: int | Tensor | None) -> Tensor | None:
    if isinstance(mask, dict):  # One mask for each kind of layer, and all show the same padding.
        masks = [mask.get("full_attention"), *mask.values()]
        mask = next((found for found in masks if found is not None), None)
    if isinstance(mask, BlockMask):
        # Flex attention holds a function. Ask it whether each slot may read itself.
        (rows, _, slots, keys), device = mask.shape, mask.kv_indices.device
        row = torch.arange(rows, device=device)[:, None].expand(rows, slots)
        slot = torch.arange(slots, device=device).expand(rows, slots)
        return mask.mask_mod(row, torch.zeros_like(row), slot, slot + first_key(past, keys, slots))
    return mask if isinstance(mask, Tensor) else None


def first_key(past: int | Tensor | None, keys: int, slots: int) -> int | Tensor:
    """The mask's column for a call's first slot. A static cache has empty columns after them."""
    if isinstance(past, Tensor):
        return past.clamp(max=keys - slots)
    return keys - slots if past is None else min(past, keys - slots)


# Additive masks block with -inf, the dtype's minimum or -1e4; biases are far smaller than this.
_BLOCKED = -1e3
_LONGEST_TABLE = 1 << 16


@dataclass(frozen=True, eq=False)
class Layout:
    """Where a call's tokens are, as [rows, slots]. `real` is None when every slot is a token."""

    real: Tensor | None
    position: Tensor
    #: True at the first slot of each row and of each further sequence packed into it. None where
    #: the call has no way to pack a row.
    starts: Tensor | None

    @cached_property
    def row(self) -> Tensor:
        rows, slots = self.position.shape
        return torch.arange(rows, device=self.position.device)[:, None].repeat(1, slots)

    @cached_property
    def sequence(self) -> Tensor:
        """Rises by one with each sequence of the call."""
        if self.starts is None:
            return self.row
        return self.starts.flatten().cumsum(0).view_as(self.starts) - 1

    @cached_property
    def length(self) -> Tensor:
        """One more than the last real position of each slot's sequence."""
        ends = self.position + 1 if self.real is None else (self.position + 1) * self.real
        if self.starts is None:
            return ends.amax(1, keepdim=True).expand_as(ends)
        sequence, flat = self.sequence.flatten(), ends.flatten()
        longest = torch.zeros_like(flat).scatter_reduce(0, sequence, flat, "amax")
        return longest.gather(0, sequence).view(ends.shape)

    def at(self, positions: Indices) -> Tensor:
        """Which slots have these positions. Padding may be among them."""
        # Each run costs a few operations, and a table costs that for them all.
        if len(positions.runs) > 2 and not positions.from_end and positions.most is not None:
            last = max(run.stop or 0 for run in positions.runs)
            if positions.most <= _LONGEST_TABLE:
                return is_among(self.position, positions.among(last))
        return positions.mask(self.position, self.length if positions.from_end else 0)


def is_among(values: Tensor, wanted: Iterable[int]) -> Tensor:
    """As `torch.isin`, which would wait for the device."""
    table = to_device(torch.tensor(sorted(wanted), device="cpu"), values.device)
    nearest = torch.searchsorted(table, values.contiguous()).clamp(max=len(table) - 1)
    return table[nearest] == values


def layout_of(call: CallInputs, hidden: Tensor) -> Layout:
    """For the [rows, slots, ...] activations of this call."""
    (rows, slots), device = hidden.shape[:2], hidden.device
    past, given, mask = call.past, call.position_ids, call.attention_mask
    if call.boundaries is not None and given is not None and rows == 1:
        return _flattened(to_device(call.boundaries, device), to_device(given, device), slots)
    if isinstance(past, Tensor):
        past = int(past) if past.ndim == 0 and past.is_cpu else to_device(past, device)
    if mask is not None:
        mask = to_device(mask, device)
        if mask.shape[-1] < slots or mask.shape[0] not in (1, rows):
            raise LenstapError(
                f"a mask of shape {tuple(mask.shape)} does not fit {(rows, slots)} slots"
            )
        # A training batch, in three operations.
        if mask.shape == (rows, slots) and given is None and not isinstance(past, Tensor):
            real = mask != 0
            return Layout(real, real.cumsum(1) + ((past or 0) - 1), None)

    slot, restarts = torch.arange(slots, device=device).expand(rows, slots), None
    if given is not None:
        # Multimodal rotary positions come stacked, with the text's first.
        given = to_device(given[0] if given.ndim == 3 else given, device).long().expand(rows, slots)
        restarts = (given == 0) | (given.diff(prepend=given[:, :1]) < 0)
    if mask is not None:
        real, position, restarts = _read_mask(mask, slot, past, given, restarts)
        return Layout(real, position, None if restarts is None else restarts | (slot == 0))
    if given is None or restarts is None:
        return Layout(None, slot + (0 if past is None else past), None)
    return Layout(None, given.clone(), restarts | (slot == 0))


def _flattened(boundaries: Tensor, position_ids: Tensor, slots: int) -> Layout:
    """Padding-free training and continuous batching. The latter's mask follows a paged cache."""
    slot = torch.arange(slots, device=boundaries.device)[None]
    starts = (slot == boundaries[:, None]).any(0, keepdim=True)
    position = position_ids.reshape(-1, slots)[:1].to(torch.long, copy=True)
    return Layout(slot < boundaries[-1], position, starts)


def _read_mask(
    mask: Tensor,
    slot: Tensor,
    past: int | Tensor | None,
    given: Tensor | None,
    restarts: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Which slots are real, their positions, and where a packed sequence begins."""
    (rows, slots), keys = slot.shape, mask.shape[-1]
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

    earlier = (visible & (torch.arange(keys, device=slot.device) < first)).sum(1, keepdim=True)
    position = earlier + real.cumsum(1) - 1
    if restarts is not None:
        restarts = restarts & real & (position > 0)
        position = position - torch.where(restarts, position, 0).cummax(1).values
    if past is None:
        return real, position, restarts
    # Keys that have left a sliding window are missing from the mask, or hidden by it.
    complete = mask.ndim == 2 and keys > slots
    if given is not None and not complete and (isinstance(past, Tensor) or past):
        return real, given.clone(), restarts
    return real, position + (past - first), restarts


def _allowed(mask: Tensor) -> Tensor:
    """[rows, slots, keys], from a boolean or an additive mask."""
    one_head = mask[:, 0] if mask.ndim == 4 else mask
    return one_head > _BLOCKED if mask.is_floating_point() else one_head != 0


def tokens_read(call: CallInputs, before: int | Tensor | None) -> int | Tensor:
    """What a recurrent model has read after this call: one number, or [rows, 1]."""
    inputs = call.inputs_embeds if call.input_ids is None else call.input_ids
    slots, mask = 0 if inputs is None else inputs.shape[1], call.attention_mask
    now = slots if mask is None else (mask[:, -slots:] != 0).sum(1, keepdim=True)
    return now if before is None else before + now
