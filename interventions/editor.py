"""Writing a patch's value into one site's activation, at the chosen tokens and heads."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.model.indices import Indices
from lenstap.instrument.model.sites import Site
from lenstap.instrument.watch.layout import Layout, layout_of
from lenstap.interventions.forwards import Forward

Value = Tensor | Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Editor:
    site: Site
    value: Value
    #: A tensor is [1, 1] or [rows, 1], and chooses one token in each sequence.
    where: Tensor | Indices | None
    heads: tuple[int, ...] | None
    #: Whether the value lacks the axis of heads, because one head was named by its number.
    one_head: bool = False
    #: Whether the value is a whole activation, of which only the chosen part is written.
    is_whole: bool = False
    #: [prompts], if the value is from `lt.cache`, which keeps each prompt's tokens first.
    cached_lengths: Tensor | None = None
    #: Whether every row so far was as long as its prompt in the cache.
    lengths_agree: Tensor | bool = True
    #: Whether some call had the position in every row. A tensor, so that no hook waits.
    reached: Tensor | bool | None = None

    def edit(self, activation: Tensor, forward: Forward) -> Tensor:
        """Shaped as in TransformerLens, where a pattern has its heads before its slots."""
        value, slot_axis, head_axis = self.value, *((2, 1) if self._is_pattern else (1, 2))
        if self.is_whole:
            value = self._aligned(_fitted(value, activation, forward), activation, forward)
        if self.heads is None:
            return self._at_tokens(activation, value, slot_axis, forward)
        heads = to_device(torch.tensor(self.heads, device="cpu"), activation.device)
        old = activation.index_select(head_axis, heads)
        if self.is_whole and isinstance(value, Tensor):
            value = value.index_select(head_axis, heads)
        if self.one_head and not self.is_whole:
            new = self._at_tokens(old.squeeze(head_axis), value, 1, forward).unsqueeze(head_axis)
        else:
            new = self._at_tokens(old, value, slot_axis, forward)
        return activation.index_copy(head_axis, heads, new)

    @property
    def _is_pattern(self) -> bool:
        return self.site.kind == "pattern"

    def _aligned(self, cached: Tensor, activation: Tensor, forward: Forward) -> Tensor:
        """Each cached token in the slot where this call has it, however the call is padded."""
        if self.cached_lengths is None:
            return cached
        own, cached = self.site.by_token(activation), self.site.by_token(cached)
        real = layout_of(forward.call, own).real
        lengths = _for_each_beam(to_device(self.cached_lengths, own.device), len(own), forward)
        found = own.shape[1] if real is None else real.sum(1)
        self.lengths_agree = (lengths == found).all() & self.lengths_agree
        if real is None:
            return self.site.by_token(cached)
        source = (real.cumsum(1) - 1).clamp(min=0)
        cached = cached[torch.arange(len(own), device=own.device)[:, None], source]
        if self._is_pattern:
            keys = source[:, None, None].expand_as(cached)
            cached = cached.gather(3, keys) * real[:, None, None]
        return self.site.by_token(_mixed(real, cached, own))

    def _at_tokens(self, old: Tensor, value: Value, slot_axis: int, forward: Forward) -> Tensor:
        if self.where is None:
            self.reached = True
            return _fitted(value, old, forward).clone(memory_format=torch.contiguous_format)
        by_token = old.movedim(slot_axis, 1)
        layout = layout_of(forward.call, by_token)
        chosen = self._chosen(layout, self.where, forward)
        if self.is_whole or isinstance(self.where, Indices):
            new = _fitted(value, old, forward).movedim(slot_axis, 1)
            return _mixed(chosen, new, by_token).movedim(1, slot_axis)
        # A packed row has the position once in each sequence, and a function must see them all.
        rounds = [chosen]
        if callable(value) and layout.starts is not None and not forward.generating:
            nth = chosen.cumsum(1) * chosen
            rounds = [nth == number + 1 for number in range(int(nth.max()))]
        rows, result = torch.arange(len(old), device=old.device), by_token
        for one_each in rounds:
            new = _fitted(value, by_token[rows, one_each.long().argmax(1)], forward)
            result = _mixed(one_each, new.unsqueeze(1), result)
        return result.movedim(1, slot_axis)

    def _chosen(self, layout: Layout, where: Tensor | Indices, forward: Forward) -> Tensor:
        rows = len(layout.position)
        if isinstance(where, Indices):
            chosen = layout.at(where)
        else:
            wanted = _for_each_beam(to_device(where, layout.position.device), rows, forward)
            if len(wanted) not in (1, rows):
                raise InputError(f"got {len(wanted)} positions for {rows} rows")
            chosen = layout.position == torch.where(wanted < 0, wanted + layout.length, wanted)
        if layout.real is not None:
            chosen = chosen & layout.real
        found = chosen.any(1).all()
        self.reached = found if self.reached is None else found | self.reached
        return chosen


def _mixed(chosen: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return torch.where(chosen.view(*chosen.shape, *[1] * (old.ndim - 2)), new, old)


def _for_each_beam(per_prompt: Tensor, rows: int, forward: Forward) -> Tensor:
    """`generate` repeats each prompt, side by side, for its beams or samples."""
    if forward.generating and 1 < len(per_prompt) < rows and rows % len(per_prompt) == 0:
        return per_prompt.repeat_interleave(rows // len(per_prompt), 0)
    return per_prompt


def _fitted(value: Value, old: Tensor, forward: Forward) -> Tensor:
    """The new activation, in the old one's shape and dtype and on its device."""
    # A copy, so that a function that works in place cannot reach the model's own tensor.
    new = value(old.clone()) if callable(value) else value
    if not isinstance(new, Tensor):
        raise InputError(f"a patch's value must be or return a tensor; got {type(new)}")
    shape, new = tuple(new.shape), to_device(new, old.device).to(old.dtype)
    try:
        per_row = new.ndim == old.ndim
        return (_for_each_beam(new, len(old), forward) if per_row else new).expand_as(old)
    except RuntimeError:
        raise InputError(
            f"the patch has shape {shape}, but the activation {tuple(old.shape)}"
        ) from None
