"""What each layer holds for longer than a call, counted exactly from the tensors themselves."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lenstap.core import private
from lenstap.instrument.memory.layers import Layers


def dense_tensors(value: object) -> Iterator[Tensor]:
    """Looks inside containers, sparse tensors and wrappers such as DTensor."""
    if isinstance(value, Tensor):
        if type(value) is not Tensor and private.is_wrapper_subclass(value):
            wrapper: Any = value
            for name in wrapper.__tensor_flatten__()[0]:
                yield from dense_tensors(getattr(value, name))
        elif value.layout is torch.strided:
            if private.has_storage(value) and not value.is_meta:  # Offloaded weights take none.
                yield value
        elif value.layout is torch.sparse_coo:
            yield from private.sparse_parts(value)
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


PARAMETERS, BUFFERS, GRADIENTS = "parameter_bytes", "buffer_bytes", "gradient_bytes"
OPTIMIZER_STATE, SAVED, CACHE = "optimizer_bytes", "saved_bytes", "kv_cache_bytes"
HOLDINGS = (PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER_STATE, SAVED, CACHE)

#: A layer, one of HOLDINGS, and something that holds tensors.
Holding = tuple[str, str, object]


def weights(layers: Layers) -> Iterator[Holding]:
    for layer in layers:
        yield layer.name, PARAMETERS, list(layer.parameters())
        yield layer.name, BUFFERS, list(layer.buffers())


def gradients(layers: Layers) -> Iterator[Holding]:
    for layer in layers:
        yield layer.name, GRADIENTS, [p.grad for p in layer.parameters() if p.is_leaf]


def optimizer_state(layers: Layers, optimizers: Iterable[Optimizer]) -> Iterator[Holding]:
    for optimizer in optimizers:
        state = optimizer.state
        for layer in layers:
            yield layer.name, OPTIMIZER_STATE, [state.get(p) for p in layer.parameters()]


def cache_state(layers: Layers, cache: Any) -> Iterator[Holding]:
    return ((name, CACHE, entry) for name, entry in layers.cache_entries(cache))


def count(holdings: Iterable[Holding]) -> Counter[tuple[str, str]]:
    """Bytes by layer and kind. What is shared counts for the first layer that holds it."""
    distinct, counts = DistinctBytes(), Counter[tuple[str, str]]()
    for layer, kind, value in holdings:
        counts[layer, kind] += distinct.add(value)
    return counts
