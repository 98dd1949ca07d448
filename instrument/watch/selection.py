"""Which tokens of a step the observers see."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lenstap.core.errors import InputError, LenstapError
from lenstap.instrument.observer import Batch, Tag
from lenstap.instrument.watch.layout import Call, layout_of
from lenstap.instrument.watch.layout import to_device as to_device


@dataclass(frozen=True, eq=False)
class Selection:
    """A token is kept if it is real and meets every condition that is given."""

    token_ids: tuple[int, ...] | None = None
    positions: tuple[int, ...] | None = None
    mask: Tensor | None = None
    tags: Mapping[str, Tag | tuple[Tag, ...]] | None = None


class Lookup(NamedTuple):
    """One call of the embedding table."""

    token_ids: Tensor | None
    vectors: Tensor


class Chosen:
    """A step's tokens, and how to take them from each of its states."""

    def __init__(self, batch: Batch, index: Tensor | None, grid: tuple[int, int]) -> None:
        self.batch, self._grid = batch, grid
        self._by_device = {batch.row.device: (batch, index)}

    def take(self, activation: Tensor) -> tuple[Tensor, Batch]:
        """The tokens' [n, d] states, and the batch on their device."""
        if activation.shape[:2] != self._grid:
            raise LenstapError(
                f"a state holds {tuple(activation.shape[:2])} slots, but the step began with "
                f"{self._grid}"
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
    selection: Selection,
    call: Call,
    hidden: Tensor,
    lookup: Lookup | None,
    *,
    step: int,
    training: bool,
) -> Chosen:
    (rows, slots), device = hidden.shape[:2], hidden.device
    layout = layout_of(call, hidden)
    token_id, embedding = _identify(call, lookup, hidden)

    conditions = [] if layout.real is None else [layout.real]
    for wanted, values in ((selection.token_ids, token_id), (selection.positions, layout.position)):
        if wanted is not None:
            conditions.append(_among(values, wanted))
    if selection.mask is not None:
        if selection.mask.shape != (rows, slots):
            raise InputError(
                f"the mask has shape {tuple(selection.mask.shape)}, but the model was called on "
                f"{(rows, slots)}"
            )
        conditions.append(to_device(selection.mask, device) != 0)
    keep = torch.stack(conditions).all(0).flatten() if conditions else None

    index = None
    if keep is not None and can_compact(device):
        index, keep = (None if keep.all() else keep.nonzero()[:, 0]), None

    def flat(grid: Tensor) -> Tensor:
        return _take(grid, index)

    batch = Batch(
        step=step,
        training=training,
        n_rows=rows,
        row=flat(torch.arange(rows, device=device)[:, None].expand(rows, slots)),
        position=flat(layout.position.clone()),
        token_id=flat(token_id),
        sequence=flat(layout.starts.flatten().cumsum(0).view(rows, slots) - 1),
        keep=keep,
        embedding=None if embedding is None else flat(embedding),
        tags={name: _per_row(name, tag, rows) for name, tag in (selection.tags or {}).items()},
        slots=slots if index is None else None,
    )
    return Chosen(batch, index, (rows, slots))


def _identify(call: Call, lookup: Lookup | None, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each slot's token id, or -1 where that is unknown, and its embedding."""
    grid, device = hidden.shape[:2], hidden.device
    token_id = torch.full(grid, -1, device=device)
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
                token_id[:, start:] = torch.where(same, to_device(looked_up, device), -1)
        looked_up = None
    elif lookup is not None and lookup.vectors.shape[:-1].numel() == grid.numel():
        embedding = to_device(lookup.vectors, device).reshape(*grid, -1)
    else:
        embedding = looked_up = None
    known = looked_up if call.input_ids is None else call.input_ids
    if known is not None:
        if known.numel() != grid.numel():
            raise LenstapError(
                f"the model turns {tuple(known.shape)} tokens into {tuple(grid)} slots, so its "
                "states cannot be matched with them"
            )
        token_id.copy_(to_device(known, device).reshape(grid))
    return token_id, embedding


def _take(grid: Tensor, index: Tensor | None) -> Tensor:
    """[rows, slots, ...] to [n, ...]."""
    flat = grid.flatten(0, 1)
    return flat if index is None else flat.index_select(0, index)


def _among(values: Tensor, wanted: tuple[int, ...]) -> Tensor:
    # torch.isin calls unique, which waits for the device.
    table = to_device(torch.tensor(sorted(wanted), device="cpu"), values.device)
    nearest = torch.searchsorted(table, values.contiguous()).clamp(max=len(table) - 1)
    return table[nearest] == values


def _per_row(name: str, tag: Tag | tuple[Tag, ...], rows: int) -> tuple[Tag, ...]:
    if not isinstance(tag, tuple):
        return (tag,) * rows
    if len(tag) != rows:
        raise InputError(f"tag {name!r} has {len(tag)} values, but the batch has {rows} rows")
    return tag
