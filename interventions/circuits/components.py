"""Which heads and MLPs write a subspace of the stream at one token, and which read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.model.sites import state_sites
from lenstap.interventions.circuits.graph import Graph
from lenstap.interventions.circuits.scoring import edge_edits
from lenstap.interventions.circuits.wiring import Wiring
from lenstap.interventions.engine.edits import Edits, Outputs
from lenstap.interventions.engine.engine import PromptLike
from lenstap.interventions.engine.journal import Journal


@dataclass(frozen=True, eq=False)
class Interchange:
    """Pairs of contexts, in which a donor's share of a subspace goes to a recipient."""

    prompts: Sequence[PromptLike]
    #: [contexts], the token that is patched.
    position: Tensor
    recipient: Tensor  # [pairs]
    donor: Tensor  # [pairs]
    #: From 0 to L, where the stream is still a sum.
    state: int
    #: [pairs, rank, d_model], with orthonormal rows.
    basis: Tensor
    #: Outputs and the pair of each [n], to values [n] that rise toward the donor.
    readout: Callable[[Outputs, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Components:
    writers: list[str]
    #: [writers, pairs]: the effect of one sender's part of the interchange, on all who read it.
    written: Tensor
    #: [writers, pairs]: that part's share of the interchange's vector. The shares sum to one,
    #: unless a norm follows attention.
    share: Tensor
    readers: list[str]
    #: [readers, pairs]: the effect of the whole interchange, where one receiver alone reads it.
    read: Tensor


def components(
    wiring: Wiring, interchange: Interchange, journal: Journal, *, experiment: object
) -> Components:
    """Exact edges into and out of the subspace. `experiment` tells this call from others."""
    graph, state = wiring.graph, interchange.state
    if not 0 <= state <= graph.n_layers:
        raise InputError(f"heads and MLPs add up only to states 0 to {graph.n_layers}; got {state}")
    contexts = torch.stack([interchange.recipient, interchange.donor], dim=1).tolist()
    lengths = [max(len(interchange.prompts[at]) for at in pair) for pair in contexts]
    units = wiring.engine.chunks(lengths, 2 * len(wiring.sites) + 7 * graph.n_layers)
    parts = journal.map(
        lambda pairs: _measure(wiring, interchange, torch.tensor(pairs)),
        units,
        experiment=["components", state, experiment],
        label="components",
    )
    values = torch.cat(parts, dim=1)[:, torch.tensor(list(chain(*units))).argsort()]
    writers, readers = _names(graph, state)
    share, written, read = values.split([len(writers), len(writers), len(readers)])
    return Components(writers, written, share, readers, read)


def _names(graph: Graph, state: int) -> tuple[list[str], list[str]]:
    first_reader = next(port for port in graph.ports if port.layer == state).receivers.start
    return graph.senders[: graph.first_sender(state)], graph.receivers[first_reader:]


def _measure(wiring: Wiring, interchange: Interchange, pairs: Tensor) -> Tensor:
    """[2 × writers + readers, pairs]."""
    engine, rows = wiring.engine, torch.arange(len(pairs))
    recipient, donor = interchange.recipient[pairs], interchange.donor[pairs]
    site = state_sites(engine.anatomy.n_layers)[interchange.state]
    patched = [site, *wiring.receiving]
    own = engine.record([interchange.prompts[at] for at in recipient], [*wiring.sites, *patched])
    other = engine.record([interchange.prompts[at] for at in donor], [*wiring.sites, site])
    where = rows, interchange.position[recipient]
    before = interchange.readout(own.outputs, pairs).cpu().double()

    def effects(site: str, edits: Edits) -> Tensor:
        values = torch.zeros(len(edits.prompt), dtype=torch.float64)
        for cells, outputs in engine.run(own, site, edits):
            row = edits.prompt[cells]
            values[cells] = interchange.readout(outputs, pairs[row]).cpu() - before[row]
        return values.view(-1, len(pairs))

    stream = own.activations[site][where]
    given = rows, interchange.position[donor]
    writers = np.arange(wiring.graph.first_sender(interchange.state))
    changes = wiring.changes(other, own, where, writers, at=given)
    basis = interchange.basis[pairs].to(stream.device, torch.float32)
    stacked = torch.cat([change.to(basis) for change in changes])
    inside = torch.einsum("spd,prd->spr", stacked, basis)
    parts = torch.einsum("spr,prd->spd", inside, basis)
    whole = torch.einsum("pd,prd->pr", other.activations[site][given].float() - stream, basis)
    share = (inside * whole).sum(-1) / whole.square().sum(-1)
    values = (stream + parts).to(stream.dtype).flatten(0, 1)
    each = Edits.one_each(rows.repeat(len(parts)), where[1].repeat(len(parts)), values)
    measured = [share.cpu().double(), effects(site, each)]
    moved = torch.einsum("pr,prd->pd", whole, basis)
    for port in wiring.graph.ports:
        if port.layer >= interchange.state:
            everyone = [(moved, np.arange(len(port.receivers)))]
            edits = edge_edits(wiring, own, port, everyone, where, rows, rows)
            measured.append(effects(wiring.site(port), edits))
    return torch.cat(measured)
