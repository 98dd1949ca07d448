"""The dense tensors that really hold a value's bytes."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def dense_tensors(value: object) -> Iterator[Tensor]:
    """Looks inside containers, sparse tensors and wrappers such as DTensor."""
    if isinstance(value, Tensor):
        if type(value) is not Tensor and is_traceable_wrapper_subclass(value):
            for name in value.__tensor_flatten__()[0]:
                yield from dense_tensors(getattr(value, name))
        elif value.layout is torch.strided:
            if torch._C._has_storage(value):
                yield value
        elif value.layout is torch.sparse_coo:
            yield from (value._indices(), value._values())
    elif isinstance(value, list | tuple):
        for item in value:
            yield from dense_tensors(item)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from dense_tensors(item)


def storage_key(tensor: Tensor) -> int:
    """Unique among live storages. Data pointers are not: empty and fake tensors have none."""
    return id(tensor.untyped_storage())


class DistinctBytes:
    """Counts tied tensors once, and slices of one flat buffer each at their own size."""

    def __init__(self) -> None:
        self._uncounted: dict[int, int] = {}
        self._seen: set[tuple[int, int, int]] = set()

    def add(self, value: object) -> int:
        """The bytes of `value` that were not counted before."""
        total = 0
        for tensor in dense_tensors(value):
            storage, size = tensor.untyped_storage(), tensor.numel() * tensor.element_size()
            extent = (id(storage), int(tensor.storage_offset()), size)
            if extent not in self._seen:
                self._seen.add(extent)
                left = self._uncounted.get(id(storage), storage.nbytes())
                self._uncounted[id(storage)] = left - min(size, left)
                total += min(size, left)
        return total
