"""`lt.circuit`: a few edges that do a task, chosen on some pairs and measured on others."""

import json
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, LenstapError, require_choice, require_count
from lenstap.core.files import sealed
from lenstap.core.result import Result
from lenstap.core.statistics import Array, ratio_interval, recovery
from lenstap.instrument.model.running import entry_point, evaluating
from lenstap.interventions.circuits.chunks import PairRuns, split, wiring_for
from lenstap.interventions.circuits.edges import edge_table
from lenstap.interventions.circuits.graph import EdgeSet, Graph, Port
from lenstap.interventions.circuits.scoring import Scorer
from lenstap.interventions.circuits.wiring import Wiring
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.metrics import UserMetric
from lenstap.interventions.engine.task import Task

_STEPS = 5
_LEADERS_PER_EDGE = 2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CircuitResult(Result):
    kind = "circuit"
    faithfulness: pd.DataFrame
    #: The edges of the largest circuit. `size` is that of the smallest circuit that has each.
    edges: pd.DataFrame
    #: Every edge of the model, with its `score`, its `estimate` and a leader's exact `effect`.
    scores: pd.DataFrame

    @property
    def attachments(self) -> dict[str, bytes]:
        return {"circuit.json": self._json(None)}

    def to_json(self, path: str | os.PathLike[str], *, size: int | None = None) -> None:
        """Write one circuit, by default the largest, as EAP-IG and MIB read it."""
        with sealed(Path(path)) as file:
            file.write(self._json(size))

    def _json(self, size: int | None) -> bytes:
        sizes = tuple(self.faithfulness["size"].tolist())
        require_choice("size", size, (None, *sizes))
        graph = Graph(**self.manifest["graph"])
        scores = np.zeros(graph.edges.shape)
        scores[graph.index(self.scores)] = -self.scores.score
        inside = np.zeros_like(graph.edges)
        inside[graph.index(self.edges[self.edges["size"] <= (size or max(sizes))])] = True
        return json.dumps(graph.export(scores, inside)).encode()


@execution_options()
@entry_point
def circuit(
    model: Any,
    clean: Any,
    corrupt: Any,
    *,
    answers: Any = None,
    sizes: Iterable[int] = (100, 400, 1000),
    metric: str | UserMetric = "logit_diff",
    screen_pairs: int = 128,
    exact_pairs: int = 32,
    leaders: int | None = None,
    groups: Iterable[Hashable] | None = None,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    **options: Unpack[ExecutionOptions],
) -> CircuitResult:
    """Screen every edge with EAP-IG, patch the leaders exactly, and test the circuits they form.

        result = lt.circuit(model, clean, corrupt, answers=answers, sizes=[100, 400])
        result.faithfulness

    Arguments that are not described here are those of `lt.sweep`.

    Args:
        sizes: The number of edges in each circuit, before those that lead nowhere are dropped.
        screen_pairs: The most pairs that choose the edges. The rest, never under half, test them.
        exact_pairs: On how many of the choosing pairs the leaders are patched exactly.
        leaders: How many edges are patched exactly; by default twice the largest size.
        groups: A label for each pair, such as its template. A group is kept on one side.
    """
    sizes = _checked_sizes(sizes)
    leaders = _LEADERS_PER_EDGE * sizes[-1] if leaders is None else leaders
    for name, count in {"screen_pairs": screen_pairs, "exact_pairs": exact_pairs}.items():
        require_count(name, count)
    for name, count in {"leaders": leaders, "seed": seed}.items():
        require_count(name, count, least=0)
    how = Execution(**options)
    task = Task.of(
        model, clean, corrupt, answers=answers, metric=metric, tokenizer=tokenizer, bos=bos
    )
    generator = np.random.default_rng(seed)
    choosing, held_out = _divide(task.groups(groups), screen_pairs, generator)

    with torch.inference_mode(False), evaluating(task.anatomy):
        wiring = wiring_for(task, how)
        graph, journal = wiring.graph, task.journal(wiring.engine)
        if sizes[-1] > graph.edges.sum():
            raise InputError(f"sizes has {sizes[-1]}, but the model has {graph.edges.sum()} edges")
        scorer = Scorer(wiring, task, journal, denoise=False)
        estimate, effect, score = _score(scorer, choosing, leaders, exact_pairs)
        found = [graph.circuit(score, size) for size in sizes]
        controls = [graph.random_circuit(int(edges.sum()), generator) for edges in found]
        clean, corrupt, patched = _run_circuits(
            wiring, task, journal, [*found, *controls], held_out
        )
        caveats = task.caveats(wiring.engine, clean, corrupt, patched)

    def table(edges: EdgeSet, **more: Array) -> pd.DataFrame:
        columns = {"score": score, "effect": effect, "estimate": estimate} | more
        return edge_table(graph, edges, **{name: grid[edges] for name, grid in columns.items()})

    first_size = np.array(sizes)[np.argmax(found, axis=0)]
    order = np.argsort(-np.abs(score[found[-1]]), kind="stable")
    return CircuitResult(
        faithfulness=_faithfulness(sizes, found, controls, clean, corrupt, patched, seed),
        edges=table(found[-1], size=first_size).iloc[order].reset_index(drop=True),
        scores=table(graph.edges),
        manifest=task.manifest(
            seed=seed,
            engine=wiring.engine.name,
            graph=asdict(graph),
            choosing_pairs=len(choosing),
            exact_pairs=min(exact_pairs, len(choosing)),
            held_out_pairs=len(held_out),
            leaders=int(np.isfinite(effect).sum()),
            clean=float(clean.mean()),
            corrupt=float(corrupt.mean()),
        ),
        caveats=tuple(caveats),
    )


def _checked_sizes(sizes: Iterable[int]) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    if not listed:
        raise InputError("sizes is empty; give the number of edges in each circuit")
    for size in listed:
        require_count("each of sizes", size)
    return sorted(set(map(int, listed)))


def _divide(
    groups: list[list[int]], most: int, generator: np.random.Generator
) -> tuple[list[int], list[int]]:
    """The pairs that choose and those that test. No group is split."""
    if len(groups) < 2:
        raise InputError(
            "a circuit needs two or more different pairs, or groups: some choose it, others test"
        )
    choosing, n_pairs = list[int](), sum(map(len, groups))
    for at in generator.permutation(len(groups)):
        if not choosing or len(choosing) + len(groups[at]) <= min(most, n_pairs // 2):
            choosing += groups[at]
    return choosing, sorted(set(range(n_pairs)) - set(choosing))


def _score(
    scorer: Scorer, pairs: list[int], leaders: int, exact_pairs: int
) -> tuple[Array, Array, Array]:
    """Every edge's estimate; the leaders' exact effect, or NaN; and the score made of both."""
    graph, few, rest = scorer.wiring.graph, pairs[:exact_pairs], pairs[exact_pairs:]
    estimate = on_few = scorer.estimated(_STEPS, few).effect
    if rest:
        on_rest = scorer.estimated(_STEPS, rest).effect
        estimate = (len(few) * on_few + len(rest) * on_rest) / len(pairs)
    if not np.isfinite(estimate).all():
        raise LenstapError("the metric's gradients are not finite; if they overflow, use float32")
    leading = np.zeros_like(graph.edges)
    order = np.argsort(np.where(graph.edges, -np.abs(estimate), 1), axis=None, kind="stable")
    leading.flat[order[: min(leaders, graph.edges.sum())]] = True
    effect = np.full_like(estimate, np.nan)
    if leaders:
        effect[leading] = scorer.exact(leading, few).effect[leading]
    # The estimates show how the few pairs differ from all, which takes out much of their noise.
    return estimate, effect, estimate + np.where(leading, effect - on_few, 0)


def _run_circuits(
    wiring: Wiring, task: Task, journal: Journal, circuits: Sequence[EdgeSet], pairs: Sequence[int]
) -> tuple[Array, Array, Array]:
    """The metric on the clean runs [pairs], the corrupt and each circuit [circuits, pairs]."""

    def compute(some: list[int]) -> dict[str, Tensor]:
        chunk = PairRuns.of(wiring, task, some)
        values = [_run_circuit(wiring, chunk, circuit) for circuit in circuits]
        return {"ends": chunk.ends(), "patched": chunk.by_pair(torch.stack(values, dim=1))}

    graph = wiring.graph
    units = split(wiring, task, pairs, len(graph.senders) + 3 * graph.n_heads)
    experiment = [task.signature(), [np.flatnonzero(circuit).tolist() for circuit in circuits]]
    parts = journal.map(compute, units, experiment=experiment, label="faithfulness")
    order = np.argsort(np.concatenate(units))
    ends, patched = (
        np.concatenate([p[name] for p in parts])[order].T for name in ("ends", "patched")
    )
    return ends[0], ends[1], patched


def _run_circuit(wiring: Wiring, chunk: PairRuns, circuit: EdgeSet) -> Tensor:
    """The metric on the clean runs, with every edge outside the circuit from the corrupt ones.

    Each receiver reads the corrupt stream, plus the changes of its senders in the circuit.
    """
    corrupt, device = chunk.corrupt, wiring.engine.anatomy.device
    if not len(chunk.live[0]):
        return chunk.metric(corrupt.outputs)
    shape = len(wiring.graph.senders), len(chunk.live[0]), wiring.graph.d_model
    changes = torch.zeros(shape, dtype=wiring.engine.anatomy.dtype, device=device)
    weights = to_device(torch.from_numpy(circuit.T).to(changes.dtype), device)

    def note(site: str, senders: range, tensor: Tensor, hook: object) -> None:
        live = chunk.live_on(tensor.device)
        change = tensor[chunk.slots_on(tensor.device)].flatten(1) - corrupt.activations[site][live]
        changes[senders.start : senders.stop] = wiring.writes(site, change).to(device)

    def rewire(port: Port, tensor: Tensor) -> Tensor:
        stream = wiring.stream(corrupt, port, chunk.live_on(tensor.device))
        inside = weights[port.receivers.start : port.receivers.stop, : port.reach]
        added = torch.tensordot(inside, changes[: port.reach], dims=1).to(stream.device)
        received = wiring.receiver(port, stream)(stream + added)
        return tensor.index_put(chunk.slots_on(tensor.device), received.transpose(0, 1).to(tensor))

    hooks = [(site, partial(note, site, senders)) for site, senders in wiring.writers()]
    return chunk.metric(wiring.intercepted(chunk.clean, chunk.start, rewire, hooks))


def _faithfulness(
    sizes: list[int],
    found: Sequence[EdgeSet],
    controls: Sequence[EdgeSet],
    clean: Array,
    corrupt: Array,
    patched: Array,
    seed: int,
) -> pd.DataFrame:
    share = recovery(patched.mean(1), clean.mean(keepdims=True), corrupt.mean(keepdims=True))
    bounds = ratio_interval(patched - corrupt, clean - corrupt, seed)
    low, high = (np.where(np.isnan(share), np.nan, bound) for bound in bounds)
    n = len(sizes)
    return pd.DataFrame(
        {
            "size": sizes,
            "faithfulness": share[:n],
            "low": low[:n],
            "high": high[:n],
            "n_edges": [int(edges.sum()) for edges in found],
            "random": share[n:],
            "random_low": low[n:],
            "random_high": high[n:],
            "random_edges": [int(edges.sum()) for edges in controls],
        }
    )
