"""Writing a patch's value into one site's activation, at the chosen tokens and heads."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.hooks.cache import KeptTokens
from lenstap.instrument.model.indices import Indices
from lenstap.instrument.model.sites import Site
from lenstap.instrument.watch.layout import Layout, layout_of
from lenstap.instrument.watch.spans import Spans
from lenstap.interventions.forwards import Forward

Value = Tensor | Callable[[Tensor], Tensor]


@dataclass(eq=False)
class SiteEditor:
    """What one `lt.patch` writes at one site."""

    site: Site
    value: Value
    #: A tensor is [1, 1] or [rows, 1], and chooses one token in each sequence.
    where: Tensor | Indices | Spans | None
    heads: tuple[int, ...] | None
    #: Whether the value lacks the axis of heads, because one head was named by its number.
    one_head: bool = False
    #: Whether the value is a whole activation, of which only the chosen part is written.
    is_whole: bool = False
    #: If the value is several tokens from `lt.cache`.
    cached: "CachedTokens | None" = None
    #: Whether some call had the position in every row. A tensor, so that no hook waits.
    reached: Tensor | bool | None = None

    def edit(self, activation: Tensor, forward: Forward) -> Tensor:
        """Shaped as in TransformerLens, where a pattern has its heads before its slots."""
        is_pattern = self.site.traits.over_keys
        value, slot_axis, head_axis = self.value, *((2, 1) if is_pattern else (1, 2))
        if self.cached is not None and isinstance(value, Tensor):
            value = self._from_cache(self.cached, value, activation, forward)
        elif self.is_whole:
            value = _fitted(value, activation, forward)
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

    def _from_cache(
        self, donor: "CachedTokens", cached: Tensor, activation: Tensor, forward: Forward
    ) -> Tensor:
        own = self.site.by_token(activation)
        layout = layout_of(forward.call, own)
        chosen = None if self.where is None else self._chosen(layout, self.where, forward)
        cached = to_device(self.site.by_token(cached), own.device).to(own.dtype)
        return self.site.by_token(donor.placed(cached, own, layout, chosen, forward))

    def _at_tokens(self, old: Tensor, value: Value, slot_axis: int, forward: Forward) -> Tensor:
        if self.where is None:
            self.reached = True
            return _fitted(value, old, forward).clone(memory_format=torch.contiguous_format)
        by_token = old.movedim(slot_axis, 1)
        layout = layout_of(forward.call, by_token)
        chosen = self._chosen(layout, self.where, forward)
        if self.is_whole or not isinstance(self.where, Tensor):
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

    def _chosen(self, layout: Layout, where: Tensor | Indices | Spans, forward: Forward) -> Tensor:
        rows = len(layout.position)
        if isinstance(where, Indices):
            chosen = layout.at(where)
        elif isinstance(where, Spans):
            in_spans = forward.in_spans
            if in_spans is None:  # A hand-written model, or a block that is called on its own.
                in_spans = where.at(layout, forward.call, None)
            # In `generate`, some models give their last blocks only the last token.
            slots = layout.position.shape[1]
            chosen = to_device(in_spans[:, -slots:], layout.position.device)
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


class CachedTokens:
    """Puts the tokens of `lt.cache` in the slots where a call has them, however it is padded.

    Tokens that `generate` adds are not in the cache, and stay as they are.
    """

    def __init__(self, kept: KeptTokens, *, is_pattern: bool) -> None:
        self._is_pattern = is_pattern
        self._lengths = torch.tensor(kept.lengths, device="cpu")[:, None]
        #: [prompts, positions]: each position's slot in the cache, or -1. The last is always -1.
        self._slots = torch.full((len(kept.lengths), max(kept.lengths) + 1), -1, device="cpu")
        for row, positions in enumerate(kept.positions):
            self._slots[row, positions] = torch.arange(len(positions), device="cpu")
        indices = None if kept.chosen.names or is_pattern else kept.chosen.indices
        bounded = indices is not None and indices.most is not None
        # Positions that count from one end alone mean the same in a prompt of any length.
        self._from_start = bounded and indices is not None and not indices.from_end
        self._from_end = bounded and indices is not None and all(r.start < 0 for r in indices.runs)
        # Tensors, so that no hook waits for the device.
        self._never_unequal: Tensor | bool = True
        self._once_equal: Tensor | bool | None = None
        self._held_all: Tensor | bool = True

    def placed(
        self, cached: Tensor, own: Tensor, layout: Layout, chosen: Tensor | None, forward: Forward
    ) -> Tensor:
        """`own`, with each token that the cache holds taken from it. Both have slots second."""
        rows, device = len(own), own.device
        slots, lengths, source = (
            _for_each_beam(to_device(each, device), rows, forward)
            for each in (self._slots, self._lengths, torch.arange(len(cached), device="cpu"))
        )
        last = -1 if self._is_pattern else None
        if len(source) not in (1, rows) or cached.shape[2:last] != own.shape[2:last]:
            raise InputError(
                f"the patch has shape {tuple(cached.shape)}, but the activation {tuple(own.shape)}"
            )
        real = layout.real
        real = torch.ones_like(layout.position, dtype=torch.bool) if real is None else real
        position = layout.position if forward.generating else real.cumsum(1) - 1
        length = (position * real).amax(1, keepdim=True) + 1
        if self._from_end and not forward.generating:
            position = position + lengths - length
        elif not self._from_start:
            self._compare_lengths(length, lengths, forward)

        beyond = slots.shape[1] - 1
        column = torch.where(real & (position >= 0), position.clamp(max=beyond), beyond)
        slot = slots.expand(rows, -1).gather(1, column)
        if chosen is not None:
            wanted = chosen & (position < lengths) if forward.generating else chosen
            self._held_all = ~(wanted & (slot < 0)).any() & self._held_all
        new = cached[source[:, None], slot.clamp(min=0)]
        if self._is_pattern:
            # Only the call that reads the prompt is patched, and its keys begin with its slots.
            keys = functional.pad(column, (0, own.shape[3] - own.shape[1]), value=beyond)
            new = functional.pad(new, (0, 1)).gather(3, keys[:, None, None].expand_as(own))
        return _mixed(slot >= 0, new, own)

    def _compare_lengths(self, found: Tensor, cached: Tensor, forward: Forward) -> None:
        equal, past = (found == cached).all(), forward.call.past
        may_have_grown = forward.generating and not (isinstance(past, int) and past == 0)
        possible = (found >= cached).all() if may_have_grown else equal
        self._never_unequal = possible & self._never_unequal
        self._once_equal = equal if self._once_equal is None else equal | self._once_equal

    def require_fit(self) -> None:
        """After the last call. It waits for the device."""
        if not self._never_unequal or not (self._once_equal is None or self._once_equal):
            raise InputError(
                "the prompts in the cache are not as long as those that were patched, so the "
                "results are wrong; for one token of each, cache only that, as with positions=-1"
            )
        if not self._held_all:
            raise InputError(
                "the cache lacks some of the positions that were to be patched, so the results "
                "are wrong; give lt.cache the same positions, or none"
            )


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
