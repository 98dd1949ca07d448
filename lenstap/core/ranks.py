"""The little that lenstap needs of torch.distributed. One process counts as rank 0 of 1."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from itertools import chain
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lenstap.core import private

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


class Share(NamedTuple):
    """Which part of a job's data is this rank's."""

    number: int
    out_of: int
    #: Whether an earlier rank sees the same tokens, and counts them for both.
    is_copy: bool = False


class Company:
    """How the ranks in a study depend on one another. Unless its model is sharded, they do not."""

    def share(self) -> Share:
        return Share(rank(), world_size())

    def least(self, number: int) -> int:
        """Among the ranks that run each forward together."""
        return number

    def meet(self) -> None:
        """Return once no rank needs this one for a forward."""

    def jointly(self, what: str) -> AbstractContextManager[None]:
        """Around work that may fail on one rank alone. Those that share its forwards fail too."""
        return nullcontext()


company = ContextVar("company", default=Company())  # noqa: B039  (It has no state.)


def own(items: Sequence[T]) -> Sequence[T]:
    """This rank's part of some work. The ranks of a tensor-parallel group get the same."""
    share = company.get().share()
    return items[share.number :: share.out_of]


def extremes(number: int, groups: Sequence[Any], device: Any) -> tuple[int, int]:
    """The least and the greatest of the numbers that the ranks of these groups give."""
    both = torch.tensor([number, -number], device=device if groups else "cpu")
    for group in groups:
        dist.all_reduce(both, dist.ReduceOp.MIN, group)
    least, negated = both.tolist()
    return least, -negated


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order. Every rank must call this."""
    if world_size() == 1:
        return [value]
    company.get().meet()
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
        # Left alone, it would give up after half an hour, whatever the user's own group does.
        _own_groups[world] = dist.new_group(backend="gloo", timeout=private.timeout_of(world))
    return _own_groups[world]
