"""EAP-IG: every edge of some runs estimated at once, from gradients along a path."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.interventions.circuits.chunks import PairRuns
from lenstap.interventions.circuits.graph import Numbers, Port, within
from lenstap.interventions.circuits.wiring import EMBEDDING, Wiring
from lenstap.interventions.engine.edits import Recording, pick


def integrated_gradients(
    wiring: Wiring,
    chunk: PairRuns,
    senders: Numbers,
    receivers: Numbers,
    steps: int,
    *,
    denoise: bool,
) -> Tensor:
    """[runs, senders, receivers]: each sender's change times each receiver's mean gradient."""
    graph, n_runs = wiring.graph, len(chunk.pair)
    clean, corrupt = (side.activations[EMBEDDING] for side in (chunk.clean, chunk.corrupt))
    scores = clean.new_zeros(n_runs, len(senders), len(receivers), dtype=torch.float32)
    if not len(chunk.live[0]):
        return scores
    # Counted from each run's end, the live tokens fill a small rectangle.
    back = chunk.clean.lengths[chunk.live[0]] - 1 - chunk.live[1]
    live, slot = chunk.live_on(clean.device), to_device(back, clean.device)

    def by_run(vectors: Tensor) -> Tensor:
        grid = scores.new_zeros(n_runs, len(vectors), int(back.max()) + 1, graph.d_model)
        grid[live[0], :, slot] = vectors.transpose(0, 1).to(grid)
        return grid.flatten(2)

    slopes = scores.new_zeros(n_runs, len(receivers), int(back.max()) + 1, graph.d_model)
    for step in range(steps):
        embedding = torch.lerp(corrupt[live], clean[live], (step + 0.5) / steps)
        for place, gradient in _input_gradients(wiring, chunk, embedding, receivers):
            slopes[live[0], place, slot] += gradient.transpose(0, 1).to(slopes)
    slopes = slopes.flatten(2)
    source, target = (chunk.clean, chunk.corrupt)[:: 1 if denoise else -1]
    done = 0
    for change in wiring.changes(source, target, live, senders):
        later = int((graph.reach[receivers] <= senders[done]).sum())
        scores[:, done : done + len(change), later:] = by_run(change) @ slopes[:, later:].mT
        done += len(change)
    return scores.div_(steps)


def _input_gradients(
    wiring: Wiring, chunk: PairRuns, embedding: Tensor, receivers: Numbers
) -> Iterator[tuple[slice, Tensor]]:
    """Some places in `receivers`, and the gradient [receivers, live tokens, d_model] at each."""
    received: dict[Port, Tensor] = {}
    kept: dict[str, Tensor] = {}
    places = {port: within(receivers, port.receivers) for port in wiring.graph.ports}
    ports = [port for port, place in places.items() if len(receivers[place])]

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
            heads = receivers[places[port]] - port.receivers.start
            copies = stream.repeat(len(heads), 1, 1).requires_grad_()
            inputs = wiring.receiver(port, stream)(copies, heads)
            by_head = pick(slope[live].transpose(0, 1), torch.from_numpy(heads))
            (gradient,) = torch.autograd.grad(inputs, copies, by_head)
        yield places[port], gradient
