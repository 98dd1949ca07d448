"""The senders, receivers and edges of a transformer, named as in EAP-IG and MIB.

Edges are an array [n, 2] of senders and receivers. Senders stand in the order in which they
write, so those that a receiver can read are always the first so many.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lenstap.core.errors import InputError
from lenstap.core.statistics import Array

Numbers: TypeAlias = NDArray[np.intp]
Edges: TypeAlias = Numbers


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
    def reach(self) -> Numbers:
        """[receivers]: how many senders each reads."""
        return np.array([port.reach for port in self.ports for _ in port.receivers])

    @property
    def n_edges(self) -> int:
        return int(self.reach.sum())

    def between(
        self, senders: Iterable[str] | None = None, receivers: Iterable[str] | None = None
    ) -> Edges:
        """The edges from some senders to some receivers. None stands for all."""
        rows = _named("sender", senders, self.senders)
        edges = self._joining(rows, _named("receiver", receivers, self.receivers))
        if not len(edges):
            raise InputError("no edge joins these: a receiver reads only earlier writes")
        return edges

    def table(self, edges: Edges, **columns: Any) -> pd.DataFrame:
        names = {
            "sender": np.array(self.senders, dtype=object)[edges[:, 0]],
            "receiver": np.array(self.receivers, dtype=object)[edges[:, 1]],
        }
        return pd.DataFrame(names | columns).astype(dict.fromkeys(names, str))

    def index(self, table: pd.DataFrame) -> Edges:
        """The edges that a table names."""
        senders = pd.Index(self.senders).get_indexer(pd.Index(table.sender))
        receivers = pd.Index(self.receivers).get_indexer(pd.Index(table.receiver))
        absent = (senders < 0) | (receivers < 0) | (senders >= self.reach[receivers])
        if absent.any():
            edge = table.iloc[absent.argmax()]
            raise InputError(f"this model has no edge from {edge.sender!r} to {edge.receiver!r}")
        return np.stack([senders, receivers], axis=1)

    def count_heads(self, edges: Edges) -> int:
        return sum(self.senders[sender][0] == "a" for sender in np.unique(edges[:, 0]))

    def on_a_path(self, edges: Edges) -> Numbers:
        """The places of those edges that lie on a path from the input to the logits."""
        kept = np.arange(len(edges))
        while True:
            senders, receivers = edges[kept].T
            receives, heard = np.zeros((2, len(self.receivers)), dtype=bool)
            receives[receivers] = heard[self._inputs[senders]] = True
            receives[-1] = heard[-1] = True
            alive = receives[self._inputs[senders]].any(1) & heard[receivers]
            if alive.all():
                return kept
            kept = kept[alive]

    def growth(self, edges: Edges, scores: Array, size: int) -> Numbers:
        """The places of `size` edges, in the order of Hanna et al.'s (2024) greedy search.

        It goes backwards from the logits, always by the largest edge into what it has reached.
        """
        by_receiver = np.split(np.argsort(edges[:, 1], kind="stable"), self.reach.cumsum())
        waiting: list[tuple[float, int]] = []
        reached, growth, newly = set[int](), list[int](), {len(self.receivers) - 1}
        while len(growth) < size:
            reached |= newly
            for places in (by_receiver[receiver] for receiver in newly):
                for entry in zip((-abs(scores[places])).tolist(), places.tolist(), strict=True):
                    heapq.heappush(waiting, entry)
            growth.append(heapq.heappop(waiting)[1])
            newly = set(self._inputs[edges[growth[-1], 0]].tolist()) - reached
        return np.array(growth)

    def rewired_at_random(self, circuit: Edges, generator: np.random.Generator) -> Edges:
        """Random edges among a circuit's own heads and MLPs, until as many lie on a path."""
        senders = np.unique(circuit[:, 0])
        drawn = generator.permutation(self._joining(senders, np.unique(self._inputs[senders])))
        size = bisect_left(
            range(len(drawn)), len(circuit), key=lambda size: len(self.on_a_path(drawn[:size]))
        )
        return drawn[self.on_a_path(drawn[:size])]

    @cached_property
    def exported_receivers(self) -> dict[str, int]:
        """Each receiver by its names in EAP-IG, where every head has its own keys and values."""
        names: dict[str, int] = {}
        for sender, inputs in zip(self.senders[1:], self._inputs[1:].tolist(), strict=True):
            inlets = ("<q>", "<k>", "<v>") if sender[0] == "a" else ("",)
            names |= {sender + inlet: at for inlet, at in zip(inlets, inputs, strict=False)}
        return names | {"logits": len(self.receivers) - 1}

    @property
    def exported_config(self) -> dict[str, Any]:
        sizes = {"n_layers": self.n_layers, "n_heads": self.n_heads, "d_model": self.d_model}
        return sizes | {"parallel_attn_mlp": self.parallel}

    def export(self, scored: Edges, scores: Array, circuit: Edges) -> dict[str, Any]:
        """The JSON of EAP-IG's `Graph.from_json`. Heads that share a key divide its score."""
        grid = np.zeros((len(self.senders), len(self.receivers)))
        grid[tuple(scored.T)] = scores
        grid /= np.bincount(list(self.exported_receivers.values()))
        inside, sending = set(map(tuple, circuit.tolist())), set(circuit[:, 0].tolist())
        nodes = {name: {"in_graph": at in sending} for at, name in enumerate(self.senders)}
        edges = {
            f"{self.senders[sender]}->{name}": {"score": score, "in_graph": (sender, at) in inside}
            for name, at in self.exported_receivers.items()
            for sender, score in enumerate(grid[: self.reach[at], at].tolist())
        }
        nodes["logits"] = {"in_graph": True}
        return {"cfg": self.exported_config, "nodes": nodes, "edges": edges}

    @cached_property
    def _inputs(self) -> Numbers:
        """[senders, 3]: a head's query, key and value, or an MLP's one receiver three times.

        The input is given the logits, which every circuit has.
        """
        inputs = np.full((len(self.senders), 3), len(self.receivers) - 1)
        for port in self.ports[:-1]:
            first, heads = self.first_sender(port.layer), np.arange(self.n_heads)
            if port.kind == "mlp":
                inputs[first + self.n_heads] = port.receivers.start
            else:
                shared = heads * len(port.receivers) // self.n_heads
                inputs[first + heads, "qkv".index(port.kind)] = port.receivers.start + shared
        return inputs

    def _joining(self, senders: Numbers, receivers: Numbers) -> Edges:
        row, column = (senders[:, None] < self.reach[receivers]).nonzero()
        return np.stack([senders[row], receivers[column]], axis=1)


def within(numbers: Numbers, span: range) -> slice:
    """Where some rising numbers lie in a span."""
    return slice(*np.searchsorted(numbers, [span.start, span.stop]).tolist())


def _named(role: str, wanted: Iterable[str] | None, names: list[str]) -> Numbers:
    """A head's name alone stands for its query, key and value."""
    if wanted is None:
        return np.arange(len(names))
    listed = [wanted] if isinstance(wanted, str) else list(wanted)
    spellings = np.array([names, [name.partition("<")[0] for name in names]])
    if unknown := [name for name in listed if not isinstance(name, str) or name not in spellings]:
        raise InputError(
            f"this model has no {role} {unknown[0]!r}; its {role}s run from {names[0]!r} and "
            f"{names[1]!r} to {names[-2]!r} and {names[-1]!r}"
        )
    return np.flatnonzero(np.isin(spellings, listed).any(0))
