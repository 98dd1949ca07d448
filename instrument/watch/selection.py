"""Which tokens of a step the observers see."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, LenstapError
from lenstap.core.private import Generation
from lenstap.instrument.model.indices import Indices
from lenstap.instrument.model.sites import Site
from lenstap.instrument.model.tensor_parallel import whole
from lenstap.instrument.observer import Batch, NamedSite, Tag
from lenstap.instrument.watch.generating import mask_for_call
from lenstap.instrument.watch.layout import CallInputs, Layout, is_among, layout_of
from lenstap.instrument.watch.spans import Spans, generated_slots


@dataclass(frozen=True, eq=False)
class TokenFilter:
    """A token is kept if it is real and meets every condition that is given."""

    token_ids: tuple[int, ...] | None = None
    positions: Indices | Spans | None = None
    mask: Tensor | None = None
    tags: Mapping[str, Tag | tuple[Tag, ...]] | None = None


@dataclass(frozen=True, eq=False)
class ShownSite:
    """A site that the observers see."""

    site: Site
    #: Its number, if it is a state.
    state: int | None
    heads: tuple[int, ...] | None = None
    _heads_on: dict[torch.device, Tensor] = field(default_factory=dict)

    def described(self) -> NamedSite:
        shape = self.site.shape if self.heads is None else (len(self.heads), self.site.shape[1])
        return NamedSite(self.site.name, shape, self.heads)

    def take(self, tensor: Tensor, chosen: "StepTokens") -> tuple[Tensor, Batch]:
        """From the module's own input or output, or a pattern, to the tokens' [n, *shape]."""
        site = self.site
        if site.traits.over_keys:
            hidden, batch = chosen.take(site.by_token(tensor))
        else:
            hidden, batch = chosen.take(site.on_grid(whole(site, tensor), chosen.grid))
            hidden = site.activation(hidden)
            if hidden.shape[1:] != site.shape:
                raise LenstapError(
                    f"{site.name} has shape {tuple(tensor.shape)}, not [rows, tokens, {site.width}]"
                )
        if self.heads is None:
            return hidden, batch
        if hidden.device not in self._heads_on:
            heads = torch.tensor(self.heads, device="cpu")
            self._heads_on[hidden.device] = to_device(heads, hidden.device)
        return hidden.index_select(1, self._heads_on[hidden.device]), batch


class EmbeddingCall(NamedTuple):
    """One call of the embedding table."""

    token_ids: Tensor | None
    vectors: Tensor


class StepTokens:
    """A step's tokens, and how to take them from each of its states."""

    def __init__(self, batch: Batch, index: Tensor | None, grid: tuple[int, int]) -> None:
        self.batch, self.grid = batch, grid
        self._by_device = {batch.row.device: (batch, index)}

    def take(self, activation: Tensor) -> tuple[Tensor, Batch]:
        """The tokens' [n, ...] activations, and the batch on their device."""
        if activation.shape[:2] != self.grid:
            raise LenstapError(
                f"a state holds {tuple(activation.shape[:2])} slots, but the step began with "
                f"{self.grid}"
            )
        device = activation.device
        if device not in self._by_device:
            batch, index = self._by_device[self.batch.row.device]
            values = {item.name: getattr(batch, item.name) for item in fields(batch)}
            moved: dict[str, Any] = {
                name: to_device(value, device)
                for name, value in values.items()
                if isinstance(value, Tensor)
            }
            index = None if index is None else to_device(index, device)
            self._by_device[device] = replace(batch, **moved), index
        batch, index = self._by_device[device]
        return _take(activation, index), batch


def can_compact(device: torch.device) -> bool:
    """Whether tokens can be dropped without waiting for the device to count them."""
    return device.type == "cpu"


def select(
    selection: TokenFilter,
    call: CallInputs,
    hidden: Tensor,
    lookup: EmbeddingCall | None,
    *,
    step: int,
    training: bool,
    generation: Generation | None = None,
    own_tags: Mapping[str, tuple[Tag, ...]],
) -> StepTokens:
    rows, slots = hidden.shape[:2]
    if generation is not None and selection.mask is not None:
        selection = replace(selection, mask=mask_for_call(selection.mask, generation, rows, slots))
    layout = layout_of(call, hidden)
    token_id, embedding = _identify(call, lookup, hidden)
    keep = _wanted(selection, layout, call, token_id, generation)

    index, per_row = None, None
    if keep is not None and can_compact(hidden.device):
        index, keep = (None if keep.all() else keep.flatten().nonzero()[:, 0]), None
    elif keep is not None:
        packed = layout.starts is not None and generation is None
        index, per_row = _candidates(selection, keep, packed)

    def flat(grid: Tensor) -> Tensor:
        return _take(grid, index)

    copies = 1 if generation is None else generation.copies
    tags = {name: _per_row(name, tag, rows, copies) for name, tag in (selection.tags or {}).items()}
    tags |= {name: values for name, values in own_tags.items() if name not in tags}
    row = flat(layout.row)
    batch = Batch(
        step=step,
        training=training,
        n_rows=rows,
        row=row,
        position=flat(layout.position),
        token_id=flat(token_id),
        sequence=row if layout.starts is None else flat(layout.sequence),
        keep=None if keep is None else flat(keep),
        embedding=None if embedding is None else flat(embedding),
        tags=tags,
        length=flat(layout.length),
        slots=slots if index is None else per_row,
    )
    return StepTokens(batch, index, (rows, slots))


def _wanted(
    selection: TokenFilter,
    layout: Layout,
    call: CallInputs,
    token_id: Tensor,
    generation: Generation | None,
) -> Tensor | None:
    """[rows, slots], or None for all."""
    grid, device = tuple(token_id.shape), token_id.device
    conditions = [] if layout.real is None else [layout.real]
    if selection.token_ids is not None:
        conditions.append(is_among(token_id, selection.token_ids))
    if isinstance(selection.positions, Spans):
        conditions.append(selection.positions.at(layout, call, generation))
        if generation is not None and generation.new and generation.method != "assisted_decoding":
            # Without a KV cache every call reads the whole text again, and only its last is new.
            conditions.append(generated_slots(layout, generation._replace(new=1)))
    elif selection.positions is not None:
        conditions.append(layout.at(selection.positions))
    if selection.mask is not None:
        if selection.mask.shape != grid:
            raise InputError(
                f"the mask has shape {tuple(selection.mask.shape)}, but the model was called on "
                f"{grid}"
            )
        conditions.append(to_device(selection.mask, device) != 0)
    unfinished = None if generation is None else generation.unfinished
    if unfinished is not None and len(unfinished) == grid[0]:
        conditions.append((to_device(unfinished, device) != 0)[:, None].expand(grid))
    return reduce(torch.logical_and, conditions) if conditions else None


def _candidates(
    selection: TokenFilter, keep: Tensor, packed: bool
) -> tuple[Tensor | None, int | None]:
    """Slots that include every kept one, and how many each row has if that is fixed.

    Only where the host knows that few are kept, since taking them costs each site an operation.
    """
    (rows, slots), mask = keep.shape, selection.mask
    where = selection.positions
    most = where.most if isinstance(where, Indices) and not packed else None
    if most is not None and 2 * most <= slots:
        kept_first = keep.byte().argsort(dim=1, descending=True, stable=True)
        row_starts = torch.arange(0, rows * slots, slots, device=keep.device)[:, None]
        return (kept_first[:, :most].sort(1).values + row_starts).flatten(), most
    if mask is not None and mask.is_cpu and 2 * int(mask.count_nonzero()) <= rows * slots:
        return to_device(mask.flatten().nonzero()[:, 0], keep.device), None
    return None, None


def _identify(
    call: CallInputs, lookup: EmbeddingCall | None, hidden: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Each slot's token id, or -1 where that is unknown, and its embedding."""
    grid, device = hidden.shape[:2], hidden.device
    token_id: Tensor | None = None
    embedding: Tensor | None
    looked_up = None if lookup is None else lookup.token_ids
    if call.inputs_embeds is not None and call.inputs_embeds.shape[:2] == grid:
        embedding = to_device(call.inputs_embeds, device)
        if call.input_ids is None and lookup is not None and looked_up is not None:
            # Soft prompts come before the text, and images take the place of some of it.
            vectors = to_device(lookup.vectors, device).to(embedding.dtype)
            start = grid[1] - looked_up.shape[-1]
            if start >= 0 and vectors.shape == embedding[:, start:].shape:
                same = (vectors == embedding[:, start:]).all(-1)
                token_id = torch.full(grid, -1, device=device)
                token_id[:, start:] = torch.where(same, to_device(looked_up, device), -1)
        looked_up = None
    elif lookup is not None and lookup.vectors.shape[:-1].numel() == grid.numel():
        embedding = to_device(lookup.vectors, device).reshape(*grid, -1)
    else:
        embedding = looked_up = None
    known = looked_up if call.input_ids is None else call.input_ids
    if known is not None:
        # A model that puts slots first has as many tokens, in another order.
        if known.numel() != grid.numel() or known.shape == grid[::-1] != grid:
            raise LenstapError(
                f"the model turns {tuple(known.shape)} tokens into {tuple(grid)} slots, so its "
                "states cannot be matched with them"
            )
        token_id = to_device(known, device).reshape(grid).to(torch.long, copy=True)
    return torch.full(grid, -1, device=device) if token_id is None else token_id, embedding


def _take(grid: Tensor, index: Tensor | None) -> Tensor:
    """[rows, slots, ...] to [n, ...]."""
    flat = grid.flatten(0, 1)
    return flat if index is None else flat.index_select(0, index)


def _per_row(name: str, tag: Tag | tuple[Tag, ...], rows: int, copies: int) -> tuple[Tag, ...]:
    if not isinstance(tag, tuple):
        return (tag,) * rows
    if len(tag) * copies == rows:
        return tuple(value for value in tag for _ in range(copies))
    if len(tag) != rows:
        raise InputError(f"tag {name!r} has {len(tag)} values, but the batch has {rows} rows")
    return tag
