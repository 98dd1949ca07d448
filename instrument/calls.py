"""The arguments of a forward call that say which tokens it holds. The compiler traces this."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers.cache_utils import CacheLayerMixin


class Call(NamedTuple):
    input_ids: Tensor | None = None
    inputs_embeds: Tensor | None = None
    #: [rows, keys] or [rows, heads, slots, keys].
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None
    #: Slots already in the KV cache, or None without one. A static cache counts in a tensor.
    past: int | Tensor | None = None
    #: Whether a recurrent cache, which keeps no count, has read something already.
    resumes: bool | Tensor = False


class CallReader:
    """Names the arguments that a trunk or a block is called with."""

    def __init__(self, module: nn.Module) -> None:
        inner = getattr(module, "_orig_mod", module)
        self._names = tuple(inspect.signature(type(inner).forward).parameters)[1:]
        self.is_recurrent = "cache_params" in self._names

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        named = dict(zip(self._names, args, strict=False)) | kwargs
        past, resumes = None, False
        for name in ("past_key_values", "layer_past", "cache_params"):
            if named.get(name) is not None:
                past, resumes = _read_cache(named[name])
        return Call(
            named.get("input_ids"),
            named.get("inputs_embeds"),
            _as_tensor(named.get("attention_mask"), past),
            named.get("position_ids"),
            past,
            resumes,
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
