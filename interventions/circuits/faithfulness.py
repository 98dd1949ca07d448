"""Running a circuit: the clean prompts, with every edge outside it taken from the corrupt run."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.statistics import Array
from lenstap.interventions.circuits.chunks import PairRuns, split
from lenstap.interventions.circuits.graph import EdgeSet, Port
from lenstap.interventions.circuits.wiring import Wiring
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.task import Task


def run_circuits(
    wiring: Wiring, task: Task, journal: Journal, circuits: Sequence[EdgeSet], pairs: Sequence[int]
) -> tuple[Array, Array, Array]:
    """The metric on the clean runs [pairs], the corrupt and each circuit [circuits, pairs]."""

    def compute(some: list[int]) -> dict[str, Tensor]:
        chunk = PairRuns.of(wiring, task, some)
        values = [_run(wiring, chunk, circuit) for circuit in circuits]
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


def _run(wiring: Wiring, chunk: PairRuns, circuit: EdgeSet) -> Tensor:
    """Each receiver reads the corrupt stream, plus the changes of its senders in the circuit."""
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
