"""Runs in which only some edges carry the clean prompt, and all others the corrupt one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lenstap.core.devices import to_device
from lenstap.interventions.circuits.chunks import PairRuns
from lenstap.interventions.circuits.graph import Edges, Numbers, Port, within
from lenstap.interventions.circuits.wiring import Wiring
from lenstap.interventions.engine.edits import Outputs, pick
from lenstap.interventions.engine.shortcuts import standing_in, zeros_for


class Rewiring:
    """Each receiver reads the corrupt stream, plus the changes of its senders among some edges."""

    def __init__(self, wiring: Wiring, edges: Edges) -> None:
        self.wiring, device = wiring, wiring.engine.anatomy.device
        self.senders, column = np.unique(edges[:, 0], return_inverse=True)
        self.receivers, row = np.unique(edges[:, 1], return_inverse=True)
        self._places = tuple(to_device(torch.from_numpy(at), device) for at in (row, column))
        #: What the corrupt run must also record: the inputs of heads, where some have no edge.
        self.sites = [
            wiring.site(port)
            for port in wiring.graph.ports
            if port.kind in ("q", "k", "v") and len(self.heads_of(port)) < len(port.receivers)
        ]
        self._unread = {one: partial(zeros_for, one) for one in wiring.unread_layers(self.senders)}

    def heads_of(self, port: Port) -> Numbers:
        """The port's receivers that have an edge, counted from its first."""
        return self.receivers[within(self.receivers, port.receivers)] - port.receivers.start

    def run(self, chunk: PairRuns, mask: Tensor | None = None) -> Outputs:
        """`mask` [edges] is the share of its change that each edge carries, by default all."""
        wiring, anatomy = self.wiring, self.wiring.engine.anatomy
        if not len(chunk.live[0]):
            return chunk.corrupt.outputs
        shape = len(self.receivers), len(self.senders)
        weights = torch.zeros(shape, dtype=anatomy.dtype, device=anatomy.device)
        carried = weights.new_ones(()) if mask is None else mask.to(weights)
        run = _RewiredRun(self, chunk, weights.index_put(self._places, carried))
        notes = [(site, partial(run.note, site, senders)) for site, senders in wiring.writers()]
        # Tokens before the first difference are not rewired, and need the whole model.
        all_rewired = len(chunk.live[0]) == (chunk.clean.lengths - chunk.start).sum()
        with standing_in(self._unread if all_rewired else {}):
            return wiring.intercepted(chunk.clean, chunk.start, run.read, notes)


class _RewiredRun:
    """The hooks of one forward, and the changes that they have seen so far."""

    def __init__(self, rewiring: Rewiring, chunk: PairRuns, weights: Tensor) -> None:
        self._wiring, self._chunk, self._weights = rewiring.wiring, chunk, weights
        self._senders, self._receivers = rewiring.senders, rewiring.receivers
        self._heads_of, self._partly_corrupt = rewiring.heads_of, rewiring.sites
        #: For each site: its columns of the weights, its senders' writes, and how those land.
        self._written: list[tuple[slice, Tensor, Callable[[Tensor], Tensor]]] = []
        #: The same writes side by side, where they simply add up.
        rows = 0 if self._wiring.norms_heads else len(self._senders)
        self._stacked = weights.new_empty(rows, len(chunk.live[0]), self._wiring.graph.d_model)
        self._added: dict[Port, Tensor] = {}

    def note(self, site: str, senders: range, tensor: Tensor, hook: object) -> None:
        wiring, chunk, columns = self._wiring, self._chunk, within(self._senders, senders)
        if not len(chosen := self._senders[columns] - senders.start):
            return
        old = pick(chunk.corrupt.activations[site], *chunk.live)
        writes = wiring.writes(site, tensor[chunk.slots_on(tensor.device)].flatten(1) - old, chosen)
        if not wiring.norms_heads:
            writes = writes.to(self._stacked.device)
            self._stacked[columns] = writes.detach()
        self._written.append((columns, writes, wiring.landing(site, chunk.corrupt, chunk.live)))

    def read(self, port: Port, tensor: Tensor) -> Tensor:
        wiring, chunk, heads = self._wiring, self._chunk, self._heads_of(port)
        tensor, slots = tensor.detach(), chunk.slots_on(tensor.device)
        if (site := wiring.site(port)) in self._partly_corrupt:
            old = pick(chunk.corrupt.activations[site], *chunk.live)
            tensor = tensor.index_put(slots, old.view(-1, *tensor.shape[2:]).to(tensor))
            if not len(heads):
                return tensor
        streams = wiring.stream(chunk.corrupt, port, chunk.live)[None]
        if len(heads):
            if port not in self._added:
                self._sum_block(port)
            streams = streams + self._added.pop(port).to(streams.device)
        else:
            heads = np.arange(1)
        received = wiring.receiver(port, streams)(streams, heads).to(tensor)
        head = to_device(torch.from_numpy(heads), tensor.device)[:, None]
        return tensor.index_put((*slots, head), received)

    def _sum_block(self, port: Port) -> None:
        """What is added for each port that reads the same stream. One product serves them all."""
        ports = [p for p in self._wiring.graph.ports if p.reach == port.reach]
        rows = [within(self._receivers, p.receivers) for p in ports]
        reach = within(self._senders, range(port.reach)).stop
        weights = self._weights[rows[0].start : rows[-1].stop, :reach]
        written = [entry for entry in self._written if entry[0].stop <= reach]
        if self._wiring.norms_heads:
            added = weights.new_zeros(len(weights), *self._stacked.shape[1:])
            for columns, writes, land in written:
                # Computed again in backward, since it is needed for every two blocks.
                given = land, weights[:, columns].to(writes.device), writes
                moved = checkpoint(_landed, *given, use_reentrant=False, preserve_rng_state=False)
                added = added + moved.to(added.device)
        else:
            added = _Mixture.apply(weights, self._stacked[:reach], *(w for _, w, _ in written))  # type: ignore[no-untyped-call]
        self._added |= zip(ports, added.split([r.stop - r.start for r in rows]), strict=True)


def _landed(land: Callable[[Tensor], Tensor], weights: Tensor, writes: Tensor) -> Tensor:
    return land(torch.tensordot(weights, writes, dims=1))


class _Mixture(torch.autograd.Function):
    """weights @ cat(parts), where `stacked` already holds the parts, so that no copy is kept."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, stacked: Tensor, *parts: Tensor) -> Tensor:
        # Not save_for_backward, which would object when later rows of the buffer are filled.
        ctx.kept = weights.detach(), stacked.flatten(1), [len(part) for part in parts]
        mixed: Tensor = torch.tensordot(weights, stacked, dims=1)
        return mixed

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        weights, stacked, sizes = ctx.kept
        by_part = torch.tensordot(weights.T, slopes[0], dims=1).split(sizes)
        return slopes[0].flatten(1) @ stacked.T, None, *by_part
