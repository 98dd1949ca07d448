"""Which tokens of a step the observers see."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lenstap.instrument.errors import InputError
from lenstap.instrument.layout import Call
from lenstap.instrument.observer import Batch, Tag


@dataclass(frozen=True, eq=False)
class Selection:
    """A token is kept if it is real and meets every condition that is given."""

    token_ids: tuple[int, ...] | None = None
    positions: tuple[int, ...] | None = None
    mask: Tensor | None = None
    tags: Mapping[str, Tag | tuple[Tag, ...]] | None = None


def can_compact(device: torch.device) -> bool:
    """Whether tokens can be dropped without waiting for the device to count them."""
    return device.type == "cpu"


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Move a small host tensor without waiting for the device."""
    if device.type == "cuda" and values.device.type == "cpu":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def select(
    selection: Selection,
    call: Call,
    hidden: Tensor,
    embedding: Tensor | None,
    *,
    step: int,
    training: bool,
) -> tuple[Batch, Tensor | None]:
    """The step's batch, and the flat slots that it holds (None for all)."""
    (rows, slots), device = hidden.shape[:2], hidden.device
    layout = call.layout(hidden)
    if call.input_ids is None:
        token_id = torch.full((rows, slots), -1, device=device)
    else:
        token_id = call.input_ids.to(device, torch.long, copy=True).reshape(rows, slots)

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
        return take(grid, index)

    batch = Batch(
        step=step,
        training=training,
        n_rows=rows,
        row=flat(torch.arange(rows, device=device)[:, None].expand(rows, slots)),
        position=flat(layout.position.clone()),
        token_id=flat(token_id),
        sequence=flat(layout.starts.flatten().cumsum(0).view(rows, slots) - 1),
        keep=keep,
        embedding=None if embedding is None else flat(embedding.to(device)),
        tags={name: _per_row(name, tag, rows) for name, tag in (selection.tags or {}).items()},
    )
    return batch, index


def take(grid: Tensor, index: Tensor | None) -> Tensor:
    """[rows, slots, ...] to [n, ...]."""
    flat = grid.flatten(0, 1)
    return flat if index is None else flat.index_select(0, index.to(flat.device))


def _among(values: Tensor, wanted: tuple[int, ...]) -> Tensor:
    # torch.isin calls unique, which waits for the device.
    table = to_device(torch.tensor(sorted(wanted)), values.device)
    nearest = torch.searchsorted(table, values.contiguous()).clamp(max=len(table) - 1)
    return table[nearest] == values


def _per_row(name: str, tag: Tag | tuple[Tag, ...], rows: int) -> tuple[Tag, ...]:
    if not isinstance(tag, tuple):
        return (tag,) * rows
    if len(tag) != rows:
        raise InputError(f"tag {name!r} has {len(tag)} values, but the batch has {rows} rows")
    return tag
