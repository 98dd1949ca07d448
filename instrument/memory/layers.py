"""The rows of a memory profile: which modules, parameters and cache entries each one stands for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.weights import device_of

EMBEDDING, FINAL_NORM, HEAD, LOSS = "embedding", "final_norm", "head", "loss"
OPTIMIZER, OTHER, OWN = "optimizer", "other", "lenstap"
FORWARD, RECOMPUTE, BACKWARD = "forward", "recompute", "backward"
PHASES = (FORWARD, RECOMPUTE, BACKWARD, OPTIMIZER, OTHER)


class LayerPhase(NamedTuple):
    layer: str
    phase: str


@dataclass(eq=False)
class Layer:
    name: str
    #: The module whose call starts this layer.
    module: nn.Module | None
    #: The module whose return ends it, if that is another one.
    last: nn.Module | None = None
    #: The block that an attention or an MLP is part of.
    parent: str | None = None
    #: The modules whose own parameters count here.
    members: list[nn.Module] = field(default_factory=list)

    def parameters(self) -> Iterator[Tensor]:
        # Asked anew each time, since FSDP and offloading swap them.
        return (p for m in self.members for p in m.parameters(recurse=False))

    def buffers(self) -> Iterator[Tensor]:
        return (b for m in self.members for b in m.buffers(recurse=False))


class Layers:
    """A model cut into layers, in the order in which they run. Each module belongs to one."""

    def __init__(self, anatomy: Anatomy, *, sublayers: bool) -> None:
        self._trunk, self._device = anatomy.trunk, anatomy.device
        embedding = Layer(EMBEDDING, None)
        ordered, self._cache_owners = [embedding], []
        self._blocks = {f"blocks.{index}": b.module for index, b in enumerate(anatomy.blocks)}
        for name, block in zip(self._blocks, anatomy.blocks, strict=True):
            parts = {"attn": block.attention, "mlp": block.mlp} if sublayers else {}
            ordered.append(Layer(name, block.module))
            ordered += [
                Layer(f"{name}.{k}", m, parent=name) for k, m in parts.items() if m is not None
            ]
            self._cache_owners.append(name if parts.get("attn") is None else f"{name}.attn")
        if anatomy.final_norm is not None:
            ordered.append(Layer(FINAL_NORM, anatomy.final_norm))
        head = [step for step in anatomy.head_steps if isinstance(step, nn.Module)]
        if isinstance(pooler := getattr(anatomy.trunk, "pooler", None), nn.Module):
            head = head or [pooler]
        if head or anatomy.model is not anatomy.trunk:
            ordered.append(Layer(HEAD, head[0], head[-1]) if head else Layer(HEAD, None))
        self._by_name = {layer.name: layer for layer in ordered}
        self.names = (*self._by_name, LOSS, OPTIMIZER, OTHER, OWN)
        self.parents = {layer.name: layer.parent for layer in ordered if layer.parent}

        # Parts choose before their blocks. Position tables and the like join the embedding.
        claims = [(layer, layer.module) for layer in sorted(ordered, key=lambda x: not x.parent)]
        claims += [(ordered[-1], module) for module in head]
        claims += [(embedding, anatomy.trunk), (ordered[-1], anatomy.model)]
        taken: set[nn.Module] = set()
        for layer, root in claims:
            free = [] if root is None else [m for m in root.modules() if m not in taken]
            layer.members += [m for m in free if [*m.parameters(False), *m.buffers(False)]]
            taken.update(free)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._by_name.values())

    def fit(self, anatomy: Anatomy, measured: Iterable[torch.device]) -> bool:
        """Whether this is still the model that was cut, and where it was then or is measured."""
        return anatomy.trunk is self._trunk and anatomy.device in (self._device, *measured)

    def unnamed_parts(self) -> Iterator[tuple[str, nn.Module]]:
        """The blocks' direct children that are not layers themselves."""
        named = {layer.module for layer in self}
        for name, block in self._blocks.items():
            yield from ((name, part) for part in block.children() if part not in named)

    def devices(self) -> dict[str, torch.device]:
        """Where each layer that has parameters computes."""
        first = {
            layer.name: next((m for m in layer.members if [*m.parameters(False)]), None)
            for layer in self
        }
        return {name: device_of(module) for name, module in first.items() if module is not None}

    def cache_entries(self, cache: Any) -> Iterable[tuple[str, object]]:
        """Keys and values, or recurrent states, by layer."""
        entries = map(vars, getattr(cache, "layers", ()))
        return zip(self._cache_owners, entries, strict=False)
