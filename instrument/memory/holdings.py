"""What each layer holds for longer than a call, counted exactly from the tensors themselves."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

from lenstap.instrument.memory.layers import Layers
from lenstap.instrument.memory.tensors import DistinctBytes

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
