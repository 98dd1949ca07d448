"""Shares the autograd graph out among the layers, as a forward pass builds it.

Saved tensors are read from the graph's nodes. Saved-tensor hooks would serve less well: they turn
off autograd's check for changes in place, and they displace those of checkpointing and offloading.
"""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lenstap.core import private
from lenstap.instrument.memory.holdings import SAVED, dense_tensors


class NewNodes:
    """The nodes that this thread makes from now on, each handed out once to `owner`.

    Each thread numbers its nodes for itself, and on CUDA backward has its own. Numbers alone would
    then take the forward pass's nodes for those of a recomputation, so the nodes are marked too.
    """

    def __init__(self, owner: object) -> None:
        self._first, self._mark = private.next_sequence_number(), f"lenstap {id(owner)}"

    def behind(self, value: object) -> list[Node]:
        """Those that led to `value`, latest first, which is the order that backward runs them."""
        found, todo = {}, list(_last_nodes(value))
        new = range(self._first, private.next_sequence_number())
        while todo:
            node: Any = todo.pop()
            if node is None or not node.next_functions:  # A leaf's accumulator has none.
                continue
            number = private.sequence_number(node)
            if number in new and self._mark not in node.metadata:
                node.metadata[self._mark] = True
                found[number] = node
                todo += [earlier for earlier, _ in node.next_functions]
        return [found[number] for number in sorted(found, reverse=True)]


class SavedTensors:
    """Storages kept for backward, each counted for the first layer that saves it."""

    def __init__(self) -> None:
        self._waiting: list[tuple[str, weakref.ref[torch.UntypedStorage], int | None]] = []
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._inputs: dict[str, list[weakref.ref[torch.UntypedStorage]]] = {}

    def exclude(self, value: object) -> None:
        """These are counted elsewhere, as parameters or as the cache."""
        self._counted.update(tensor.untyped_storage() for tensor in dense_tensors(value))

    def note_input(self, layer: str, value: object) -> None:
        self._inputs[layer] = [weakref.ref(t.untyped_storage()) for t in dense_tensors(value)]

    def note_nodes(self, layer: str, nodes: list[Node], device: torch.device) -> None:
        is_checkpointed = False
        for packed in (packed for node in nodes for packed in private.saved_by(node)):
            is_checkpointed |= type(packed).__module__ == "torch.utils.checkpoint"
            for tensor in dense_tensors(packed):
                if tensor.device == device:
                    # Token ids are often a slice of a whole data set, which nobody keeps for this.
                    size = tensor.numel() * 8 if tensor.dtype is torch.long else None
                    self._waiting.append((layer, weakref.ref(tensor.untyped_storage()), size))
        if is_checkpointed:
            # Without reentry, a checkpoint keeps its input outside the graph.
            self._waiting += [(layer, kept, None) for kept in self._inputs.pop(layer, ())]

    def count(self) -> Counter[tuple[str, str]]:
        """The bytes noted since the last count that are still alive."""
        counts = Counter[tuple[str, str]]()
        for layer, reference, size in self._waiting:
            if (storage := reference()) is not None and storage not in self._counted:
                self._counted.add(storage)
                counts[layer, SAVED] += min(storage.nbytes(), size or storage.nbytes())
        self._waiting.clear()
        return counts


def _last_nodes(value: object) -> Iterator[Node | None]:
    if isinstance(value, Tensor):
        yield value.grad_fn
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _last_nodes(item)
