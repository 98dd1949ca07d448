"""EAP-IG: every edge of some runs estimated at once, from gradients along a path."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.interventions.circuits.chunks import PairRuns
from lenstap.interventions.circuits.graph import Port
from lenstap.interventions.circuits.wiring import EMBEDDING, Wiring
from lenstap.interventions.engine.edits import Recording


def integrated_gradients(wiring: Wiring, chunk: PairRuns, steps: int) -> Tensor:
    """[runs, senders, receivers]: each sender's change times each receiver's mean gradient."""
    graph, n_runs = wiring.graph, len(chunk.pair)
    clean, corrupt = (side.activations[EMBEDDING] for side in (chunk.clean, chunk.corrupt))
    scores = clean.new_zeros(n_runs, *graph.edges.shape, dtype=torch.float32)
    if not len(chunk.live[0]):
        return scores
    # Counted from each run's end, the live tokens fill a small rectangle.
    back = chunk.clean.lengths[chunk.live[0]] - 1 - chunk.live[1]
    live, slot = chunk.live_on(clean.device), to_device(back, clean.device)

    def by_run(vectors: Tensor) -> Tensor:
        grid = scores.new_zeros(n_runs, len(vectors), int(back.max()) + 1, graph.d_model)
        grid[live[0], :, slot] = vectors.transpose(0, 1).to(grid)
        return grid.flatten(2)

    everyone = range(len(graph.senders))
    changes = wiring.changes(chunk.clean, chunk.corrupt, live, everyone)
    changed = by_run(torch.stack([change.to(clean.device) for _, change in changes]))
    for step in range(steps):
        embedding = torch.lerp(corrupt[live], clean[live], (step + 0.5) / steps)
        # One product for each block, since narrow ones are slow.
        for _, block in groupby(_input_gradients(wiring, chunk, embedding), lambda x: x[0].layer):
            ports, gradients = zip(*block, strict=True)
            reach = ports[-1].reach
            receivers = slice(ports[0].receivers.start, ports[-1].receivers.stop)
            scores[:, :reach, receivers] += changed[:, :reach] @ by_run(torch.cat(gradients)).mT
    return scores * to_device(torch.from_numpy(graph.edges), scores.device) / steps


def _input_gradients(
    wiring: Wiring, chunk: PairRuns, embedding: Tensor
) -> Iterator[tuple[Port, Tensor]]:
    """The gradient [receivers, live tokens, d_model] at each receiver's copy of the stream."""
    received: dict[Port, Tensor] = {}
    kept: dict[str, Tensor] = {}
    ports = wiring.graph.ports

    def fork(port: Port, tensor: Tensor) -> Tensor:
        received[port] = tensor.clone()
        return received[port]

    def keep(site: str, tensor: Tensor, hook: object) -> None:
        kept[site] = tensor.detach()

    with torch.enable_grad():
        root = embedding.clone().requires_grad_()
        hooks = [
            (EMBEDDING, lambda tensor, hook: tensor.index_put(chunk.slots_on(tensor.device), root))
        ]
        hooks += [(site, partial(keep, site)) for site in wiring.sites]
        outputs = wiring.intercepted(chunk.clean, chunk.start, fork, hooks)
        slopes = torch.autograd.grad(
            chunk.metric(outputs).sum(), [received[port] for port in ports]
        )
    run = Recording(chunk.clean.prompts, kept, chunk.clean.outputs)
    for port, slope in zip(ports, slopes, strict=True):
        live = chunk.slots_on(slope.device)
        with torch.enable_grad():
            stream = wiring.stream(run, port, live)
            copies = stream.repeat(len(port.receivers), 1, 1).requires_grad_()
            inputs = wiring.receiver(port, stream)(copies)
            (gradient,) = torch.autograd.grad(inputs, copies, slope[live].transpose(0, 1))
        yield port, gradient
