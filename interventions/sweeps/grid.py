"""The cells of a sweep: for each layer and run, one for each column and each head or neuron."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.model.features import Features
from lenstap.instrument.model.indices import Indices, IndicesLike
from lenstap.instrument.model.sites import Site, block_site
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.engine.costs import PlannedCells
from lenstap.interventions.engine.task import Task
from lenstap.interventions.sweeps.columns import Columns, Slot


@dataclass(frozen=True)
class Parts:
    """The heads or neurons that get a cell each. Without an axis, a cell is the whole vector."""

    axis: str | None = None
    chosen: Sequence[int] = (0,)
    total: int = 1

    @classmethod
    def of(cls, site: Site, heads: Any, neurons: Any) -> "Parts":
        if heads is not None and not site.has_heads:
            raise InputError(f"heads= needs a site that has heads; got {site.kind}")
        if neurons is not None and (
            site.has_heads or not (site.traits.has_neurons or site.features)
        ):
            raise InputError(
                f'neurons= needs site="neurons", a router, a module or features; got {site.kind}'
            )
        if site.has_heads:
            return cls("head", some_of("heads", heads, site.heads), site.heads)
        if neurons is None:
            return cls()
        return cls("neuron", some_of("neurons", neurons, site.shape[0]), site.shape[0])


def some_of(name: str, given: IndicesLike, total: int) -> list[int]:
    return Indices.of(slice(None) if given is None else given, name).all_among(total, name)


@dataclass(frozen=True, eq=False)
class PatchedTokens:
    """The tokens that some runs' cells patch. Each field is [tokens]."""

    #: The run's place among those asked for.
    run: Tensor
    column: Tensor
    #: The position in the run that lends its activation, and in the run that is patched.
    read: Tensor
    written: Tensor
    #: Numbers `Grid.roles`.
    role: Tensor
    #: Whether the two runs are the same up to and including this token.
    same_so_far: Tensor


@dataclass(frozen=True, eq=False)
class Grid:
    task: Task
    #: The kind of site.
    site: str
    layers: Sequence[int]
    columns: Columns
    parts: Parts
    #: Whether the corrupt run is the one that is patched.
    denoise: bool
    #: How many blocks around its own a cell patches.
    window: int = 1
    #: The one site that is patched, unless that of each layer is.
    only: Site | None = None

    @property
    def cells_per_layer(self) -> int:
        return len(self.columns.names) * len(self.parts.chosen)

    @property
    def sources(self) -> Sequence[Prompt]:
        return self.task.clean if self.denoise else self.task.corrupt

    @property
    def targets(self) -> Sequence[Prompt]:
        return self.task.corrupt if self.denoise else self.task.clean

    @property
    def features(self) -> Features | None:
        return None if self.only is None else self.only.features

    def name_at(self, layer: int) -> str:
        return block_site(self.site, layer) if self.only is None else self.only.name

    def sites_of(self, layer: int) -> list[str]:
        """Where a cell writes. Features are patched through the site that they encode."""
        if self.only is not None:
            site = self.only.encoded or self.only
            # The engine knows the embedding and the final norm by the table's names alone.
            return [site.name if site.kind == "module" else block_site(site.kind, site.layer)]
        first = layer - self.window // 2
        blocks = range(max(first, 0), min(first + self.window, self.task.anatomy.n_layers))
        return [block_site(self.site, block) for block in blocks]

    @cached_property
    def sites(self) -> list[str]:
        return self.sites_at(self.layers)

    def sites_at(self, layers: Sequence[int]) -> list[str]:
        return list(dict.fromkeys(site for layer in layers for site in self.sites_of(layer)))

    @cached_property
    def roles(self) -> dict[Hashable, int]:
        every = (slot.role for run in range(len(self.targets)) for slot in self._slots(run))
        return {role: number for number, role in enumerate(dict.fromkeys(every))}

    def tokens(self, runs: Sequence[int]) -> PatchedTokens:
        numbers = {name: number for number, name in enumerate(self.columns.names)}
        rows = []
        for place, run in enumerate(runs):
            agreed = self.task.agreed(run)
            for slot in self._slots(run):
                ends = (slot.clean, slot.corrupt) if self.denoise else (slot.corrupt, slot.clean)
                same = slot.clean == slot.corrupt < agreed
                rows.append(
                    (place, numbers.get(slot.column, 0), *ends, self.roles[slot.role], same)
                )
        *numbered, same_so_far = torch.tensor(rows, dtype=torch.long).view(-1, 6).T.contiguous()
        return PatchedTokens(*numbered, same_so_far=same_so_far.bool())  # type: ignore[misc]

    def workload(self, *, lent: bool, samples: int = 1) -> PlannedCells:
        """`lent`: values come from the other run, so that equal first tokens have none to patch."""
        tokens = self.tokens(range(len(self.targets)))
        live = ~(tokens.same_so_far & lent)
        width = len(self.columns.names)
        cells, cell = (tokens.run * width + tokens.column)[live].unique(return_inverse=True)
        first = cells.scatter_reduce(0, cell, tokens.written[live], "amin", include_self=False)
        length = torch.tensor([len(prompt) for prompt in self.targets])[cells // width]
        return PlannedCells(length, first, len(self.parts.chosen) * samples, len(self.layers))

    def signature(self) -> list[Any]:
        """Plain values that tell this grid from any other on the same task."""
        cells = [self.columns.names, self.columns.slots, self.columns.whole, self.parts.chosen]
        return [
            self.site if self.only is None else self.only.name,
            cells,
            self.parts.total,
            self.denoise,
            self.window,
        ]

    def _slots(self, run: int) -> list[Slot]:
        pair = self.task.pair[run]
        if not self.columns.whole:
            return self.columns.slots[pair]
        clean, corrupt = map(len, self.task.prompts[pair])
        steps = range(len(self.task.clean[run]) - clean)
        answer = [Slot("", clean + step, corrupt + step, (None, step)) for step in steps]
        return [*self.columns.slots[pair], *answer]
