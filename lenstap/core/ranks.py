"""The little that lenstap needs of torch.distributed. One process counts as rank 0 of 1."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

T = TypeVar("T")

# All ranks' items together may be this large, and still be exchanged in one go.
_BYTES_AT_ONCE = 2**24
_own_groups = WeakKeyDictionary[Any, Any]()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order. Every rank must call this."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, _group())
    return values


def stream(items: Sequence[T], n_bytes: int) -> Iterator[T]:
    """Every rank's items, in rank order. Large ones arrive one at a time, as they are asked for.

    Every rank must call this, and read to the end. `n_bytes` is the size of its own items.
    """
    counts, sizes = zip(*gather((len(items), n_bytes)), strict=True)
    if len(counts) == 1 or sum(sizes) <= _BYTES_AT_ONCE:
        yield from chain(*gather(items))
        return
    for sender, count in enumerate(counts):
        for number in range(count):
            box: list[Any] = [items[number] if sender == rank() else None]
            dist.broadcast_object_list(box, sender, _group())
            yield box.pop()


def _group() -> Any:
    """Over gloo. NCCL would stage each value on the GPU, in the queue of the user's gradients."""
    world = dist.group.WORLD
    if dist.get_backend() == "gloo":
        return world
    if world not in _own_groups:
        _own_groups[world] = dist.new_group(backend="gloo")
    return _own_groups[world]
