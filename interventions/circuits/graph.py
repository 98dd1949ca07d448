"""The senders, receivers and edges of a transformer, named as in EAP-IG and MIB.

A set of edges is a boolean array [senders, receivers]. Senders stand in the order in which they
write, so those that a receiver can read are always the first so many.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lenstap.core.errors import InputError
from lenstap.core.statistics import Array

EdgeSet = NDArray[np.bool_]


@dataclass(frozen=True)
class Port:
    """Receivers that read the stream at one place, through one norm."""

    #: "q", "k", "v", "mlp" or "logits".
    kind: str
    layer: int
    receivers: range
    #: How many senders have written by then.
    reach: int


@dataclass(frozen=True)
class Graph:
    n_layers: int
    n_heads: int
    #: Keys and values are received by KV head, which a group of heads may share.
    n_kv_heads: int
    #: Whether a block's MLP reads the stream from before its attention.
    parallel: bool
    d_model: int

    def first_sender(self, layer: int) -> int:
        """A block's first head, which its other heads and then its MLP follow."""
        return 1 + layer * (self.n_heads + 1)

    @cached_property
    def senders(self) -> list[str]:
        blocks = (
            [*(f"a{layer}.h{head}" for head in range(self.n_heads)), f"m{layer}"]
            for layer in range(self.n_layers)
        )
        return ["input", *(name for block in blocks for name in block)]

    @cached_property
    def ports(self) -> list[Port]:
        ports: list[Port] = []

        def add(kind: str, layer: int, count: int, reach: int) -> None:
            start = ports[-1].receivers.stop if ports else 0
            ports.append(Port(kind, layer, range(start, start + count), reach))

        for layer in range(self.n_layers):
            before = self.first_sender(layer)
            for kind in "qkv":
                add(kind, layer, self.n_heads if kind == "q" else self.n_kv_heads, before)
            add("mlp", layer, 1, before if self.parallel else before + self.n_heads)
        add("logits", self.n_layers, 1, len(self.senders))
        return ports

    @cached_property
    def receivers(self) -> list[str]:
        return [
            {"mlp": f"m{port.layer}", "logits": "logits"}.get(
                port.kind, f"a{port.layer}.h{head}<{port.kind}>"
            )
            for port in self.ports
            for head in range(len(port.receivers))
        ]

    @cached_property
    def edges(self) -> EdgeSet:
        reach = [port.reach for port in self.ports for _ in port.receivers]
        return np.arange(len(self.senders))[:, None] < np.array(reach)

    def between(self, senders: Iterable[str] | None, receivers: Iterable[str] | None) -> EdgeSet:
        """The edges from some senders to some receivers. None stands for all."""
        rows = _named("sender", senders, self.senders)
        chosen: EdgeSet = self.edges & rows[:, None] & _named("receiver", receivers, self.receivers)
        if not chosen.any():
            raise InputError("no edge joins these: a receiver reads only earlier writes")
        return chosen

    def index(self, table: pd.DataFrame) -> tuple[NDArray[Any], NDArray[Any]]:
        """The rows and columns of the edges that a table names."""
        senders, receivers = pd.Index(self.senders), pd.Index(self.receivers)
        return senders.get_indexer(table.sender), receivers.get_indexer(table.receiver)

    def circuit(self, scores: Array, size: int) -> EdgeSet:
        """The greedy circuit of Hanna et al. (2024), less the edges that the input cannot reach."""
        return self._pruned(self._growth(scores, size))

    def random_circuit(self, n_edges: int, generator: np.random.Generator) -> EdgeSet:
        """Grown in the same way from random scores, until it has as many connected edges."""
        growth = self._growth(generator.random(self.edges.shape), int(self.edges.sum()))
        size = bisect_left(
            range(len(growth)), n_edges, key=lambda size: self._pruned(growth[:size]).sum()
        )
        return self._pruned(growth[:size])

    def export(self, scores: Array, circuit: EdgeSet) -> dict[str, Any]:
        """The JSON of EAP-IG's `Graph.from_json`, where each head has its own keys and values."""
        sends = np.asarray(circuit.any(1))
        nodes = {name: {"in_graph": bool(sends[at])} for at, name in enumerate(self.senders)}
        edges: dict[str, Any] = {}
        for port in self.ports:
            for receiver in port.receivers:
                names = [self.receivers[receiver]]
                if port.kind in ("k", "v"):
                    heads = np.flatnonzero(self._feeds[:, receiver])
                    names = [f"{self.senders[head]}<{port.kind}>" for head in heads]
                for sender in range(port.reach):
                    edge = {
                        "score": float(scores[sender, receiver]) / len(names),
                        "in_graph": bool(circuit[sender, receiver]),
                    }
                    edges |= {f"{self.senders[sender]}->{name}": edge for name in names}
        sizes = {"n_layers": self.n_layers, "n_heads": self.n_heads, "d_model": self.d_model}
        return {
            "cfg": sizes | {"parallel_attn_mlp": self.parallel},
            "nodes": nodes | {"logits": {"in_graph": True}},
            "edges": edges,
        }

    @cached_property
    def _feeds(self) -> EdgeSet:
        """[senders, receivers]: whether the receiver is one of that sender's own inputs."""
        feeds = np.zeros_like(self.edges)
        for port in self.ports[:-1]:
            first, heads = self.first_sender(port.layer), np.arange(self.n_heads)
            if port.kind == "mlp":
                feeds[first + self.n_heads, port.receivers.start] = True
            else:
                shared = heads * len(port.receivers) // self.n_heads
                feeds[first + heads, port.receivers.start + shared] = True
        return feeds

    def _growth(self, scores: Array, size: int) -> list[tuple[int, int]]:
        """Backwards from the logits, always the largest edge into what has been reached."""
        waiting: list[tuple[float, int, int]] = []
        reached = np.zeros(len(self.receivers), dtype=bool)
        growth: list[tuple[int, int]] = []
        newly: Iterable[int] = [len(self.receivers) - 1]
        while len(growth) < size:
            for receiver in newly:
                reached[receiver] = True
                for sender, score in enumerate(scores[self.edges[:, receiver], receiver].tolist()):
                    heapq.heappush(waiting, (-abs(score), sender, receiver))
            _, sender, receiver = heapq.heappop(waiting)
            growth.append((sender, receiver))
            newly = np.flatnonzero(self._feeds[sender] & ~reached).tolist()
        return growth

    def _pruned(self, growth: list[tuple[int, int]]) -> EdgeSet:
        """Only the edges that lie on a path from the input to the logits."""
        circuit = np.zeros_like(self.edges)
        circuit[tuple(np.array(growth, dtype=int).reshape(-1, 2).T)] = True
        while True:
            fed = self._feeds @ circuit.any(0)
            heard = circuit.any(1) @ self._feeds
            fed[0] = heard[-1] = True
            kept: EdgeSet = circuit & fed[:, None] & heard
            if (kept == circuit).all():
                return kept
            circuit = kept


def _named(role: str, wanted: Iterable[str] | None, names: list[str]) -> EdgeSet:
    """A head's name alone stands for its query, key and value."""
    if wanted is None:
        return np.ones(len(names), dtype=bool)
    listed = [wanted] if isinstance(wanted, str) else list(wanted)
    spellings = np.array([names, [name.partition("<")[0] for name in names]])
    if unknown := [name for name in listed if not isinstance(name, str) or name not in spellings]:
        raise InputError(
            f"this model has no {role} {unknown[0]!r}; its {role}s run from {names[0]!r} and "
            f"{names[1]!r} to {names[-2]!r} and {names[-1]!r}"
        )
    chosen: EdgeSet = np.asarray(np.isin(spellings, listed).any(0))
    return chosen
