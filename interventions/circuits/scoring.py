"""The effect of each edge on a task: patched exactly, or estimated by EAP-IG."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lenstap.core.statistics import Array, recovery, student_margin
from lenstap.interventions.circuits.chunks import PairRuns, split
from lenstap.interventions.circuits.gradients import integrated_gradients
from lenstap.interventions.circuits.graph import Edges, Numbers, Port, within
from lenstap.interventions.circuits.wiring import Where, Wiring
from lenstap.interventions.engine.edits import Edits, Recording
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.task import Task

# A unit of exact work holds this many vectors of d_model for each token.
_UNIT_VECTORS = 32
# A unit of EAP-IG saves three numbers for every edge, so units are few.
_UNIT_PAIRS = 32
# What autograd keeps for each token in each block, in vectors of d_model.
_SAVED_VECTORS = 32
# What EAP-IG holds for each pair and edge: a few float32 and float64 copies of its score.
_BYTES_PER_EDGE = 32


@dataclass(frozen=True, eq=False)
class Scores:
    """Sums over pairs, since a table of every pair by every edge would outgrow the model."""

    #: [3, edges]: of each edge's effect, its square, and its product with the gap.
    sums: Array
    #: [pairs], the metric of the unpatched runs.
    clean: Array
    corrupt: Array

    @property
    def effect(self) -> Array:
        mean: Array = self.sums[0] / len(self.clean)
        return mean

    def columns(self, *, denoise: bool) -> dict[str, Array]:
        """As in a sweep's table. Intervals are Student's, by the delta method for recovery."""
        n, gap = len(self.clean), self.clean - self.corrupt
        total, squares, products = self.sums
        effect, ratio = total / n, recovery(total / n, gap.mean(keepdims=True), np.zeros(1))
        margin = student_margin(squares - n * effect**2, n)
        residual = squares - 2 * ratio * products + ratio**2 * (gap**2).sum()
        ratio_margin = student_margin(residual, n) / (abs(gap.mean()) or np.nan)
        share = ratio if denoise else 1 + ratio
        return {
            "effect": effect,
            "recovery": share,
            "low": effect - margin,
            "high": effect + margin,
            "recovery_low": share - ratio_margin,
            "recovery_high": share + ratio_margin,
        }


@dataclass(frozen=True, eq=False)
class Scorer:
    wiring: Wiring
    task: Task
    journal: Journal
    #: Clean writes go into the corrupt run; otherwise the reverse.
    denoise: bool

    def exact(self, edges: Edges, pairs: Sequence[int]) -> Scores:
        graph, batches = self.wiring.graph, list(self._batches(edges))
        chunks = split(
            self.wiring, self.task, pairs, 2 * _UNIT_VECTORS, recorded=7 * graph.n_layers
        )
        held: dict[int, PairRuns] = {}

        def compute(unit: tuple[int, int]) -> dict[str, Tensor]:
            at, batch = unit
            if at not in held:
                held.clear()  # Frees the old recordings before the new ones are made.
                side = "corrupt" if self.denoise else "clean"
                held[at] = PairRuns.of(self.wiring, self.task, chunks[at], patched=side)
            port, places = batches[batch]
            return _summed(held[at], self._patch(held[at], port, edges[places]))

        units = [(at, batch) for at in range(len(chunks)) for batch in range(len(batches))]
        experiment = [self.task.signature(), self.denoise, chunks, digest_of(edges)]
        parts = self.journal.map(compute, units, experiment=experiment, label="exact edges")
        sums, ends = np.zeros((3, len(edges))), {}
        for (at, batch), part in zip(units, parts, strict=True):
            ends[at] = part["ends"].numpy()
            sums[:, batches[batch][1]] += part["sums"].numpy()
        return Scores(sums, *np.concatenate(list(ends.values())).T)

    def estimated(self, edges: Edges, pairs: Sequence[int], steps: int) -> Scores:
        """EAP-IG (Hanna et al. 2024), at the midpoints of `steps` equal parts of the path."""
        wiring, graph = self.wiring, self.wiring.graph
        (senders, row), (receivers, column) = (np.unique(e, return_inverse=True) for e in edges.T)
        place = torch.from_numpy(row * len(receivers) + column)
        patterns = 2 * graph.n_heads * max(map(len, self.task.clean)) // graph.d_model
        vectors = (_SAVED_VECTORS + patterns) * graph.n_layers + len(receivers) + 6 * graph.n_heads
        most = wiring.engine.how_many(_BYTES_PER_EDGE * len(senders) * len(receivers))

        def compute(unit: list[int]) -> dict[str, Tensor]:
            sums, ends = torch.zeros(3, len(edges), dtype=torch.float64), []
            chunks = split(wiring, self.task, unit, vectors)
            for some in (c[at : at + most] for c in chunks for at in range(0, len(c), most)):
                chunk = PairRuns.of(wiring, self.task, some)
                effects = integrated_gradients(
                    wiring, chunk, senders, receivers, steps, denoise=self.denoise
                )
                part = _summed(chunk, effects.flatten(1).cpu()[:, place])
                sums += part["sums"]
                ends.append(part["ends"])
                del chunk, effects, part  # Before the next ones are made.
            return {"sums": sums, "ends": torch.cat(ends)}

        # Every unit's sums are held until the last is done.
        size = max(_UNIT_PAIRS, -(len(pairs) // -most))
        units = [list(pairs[at : at + size]) for at in range(0, len(pairs), size)]
        experiment = [self.task.signature(), self.denoise, "eap-ig", steps, digest_of(edges)]
        parts = self.journal.map(compute, units, experiment=experiment, label="EAP-IG")
        sums: Any = sum(part["sums"].numpy() for part in parts)
        return Scores(sums, *np.concatenate([part["ends"] for part in parts]).T)

    def _batches(self, edges: Edges) -> Iterator[tuple[Port, Numbers]]:
        """The places of each port's edges, by sender and head, a unit's worth at a time."""
        graph, by_receiver = self.wiring.graph, edges[:, 1].argsort()
        receivers = edges[by_receiver, 1]
        for port in graph.ports:
            places = by_receiver[within(receivers, port.receivers)]
            places = places[np.lexsort(edges[places].T[::-1])]
            size = _UNIT_VECTORS * (1 if port.kind in ("mlp", "logits") else graph.n_heads)
            yield from ((port, places[at : at + size]) for at in range(0, len(places), size))

    def _patch(self, chunk: PairRuns, port: Port, edges: Edges) -> Tensor:
        """[runs, edges] effects."""
        source, target = (chunk.clean, chunk.corrupt)[:: 1 if self.denoise else -1]
        senders, firsts = np.unique(edges[:, 0], return_index=True)
        readers = np.split(edges[:, 1] - port.receivers.start, firsts[1:])
        changes = chain.from_iterable(self.wiring.changes(source, target, chunk.live, senders))
        runs = torch.arange(len(chunk.pair))
        before = chunk.metric(target.outputs).cpu()
        effects = torch.zeros(len(edges) * len(runs))
        if len(chunk.live[0]):
            moves = zip(changes, readers, strict=True)
            edits = edge_edits(self.wiring, target, port, moves, chunk.live, chunk.live[0], runs)
            for cells, outputs in self.wiring.engine.run(target, self.wiring.site(port), edits):
                run = edits.prompt[cells]
                effects[cells] = chunk.readout(outputs, run).cpu() - before[run]
        return effects.view(len(edges), -1).T


def edge_edits(
    wiring: Wiring,
    baseline: Recording,
    port: Port,
    changes: Iterable[tuple[Tensor, Numbers]],
    where: Where,
    case: Tensor,
    prompts: Tensor,
) -> Edits:
    """Cells in the order [edge, case], for the port's site.

    Args:
        changes: Vectors [n, d_model] to add to the stream, and the heads that each read them.
        where: The n tokens, in the baseline.
        case: [n], which tokens are patched together.
        prompts: [cases], each one's prompt in the baseline.
    """
    stream = wiring.stream(baseline, port, where)
    receive = wiring.receiver(port, stream)
    values, heads = [], list[int]()
    for change, readers in changes:
        values.append(wiring.response(port, receive((stream + change.to(stream))[None], readers)))
        heads += readers.tolist()
    edge = torch.arange(len(heads))[:, None]
    return Edits(
        prompts.repeat(len(heads)),
        (edge * len(prompts) + case).flatten(),
        where[1].repeat(len(heads)),
        torch.tensor(heads).repeat_interleave(len(case)),
        torch.cat(values).flatten(0, 1),
    )


def digest_of(edges: Edges) -> str:
    """What tells some edges from others, for a journal."""
    return hashlib.sha256(edges.tobytes()).hexdigest()


def _summed(chunk: PairRuns, effects: Tensor) -> dict[str, Tensor]:
    """From [runs, edges] effects: the `sums` of `Scores`, and each pair's unpatched `ends`."""
    effects, ends = chunk.by_pair(effects), chunk.ends()
    gap = ends[:, 0] - ends[:, 1]
    sums = torch.stack([effects.sum(0), effects.square().sum(0), gap @ effects])
    return {"sums": sums, "ends": ends}
