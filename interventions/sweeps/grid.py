"""The cells of a sweep, and running them a layer and a chunk of pairs at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformer_lens.tools.analysis.attribution_patching import cache_activation_and_gradient

from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import block_site
from lenstap.interventions.engine.edits import Edits, Outputs, Prompt, Recording
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.hooked import HookedRunner
from lenstap.interventions.engine.metrics import Readout
from lenstap.interventions.engine.task import Task


@dataclass(frozen=True, eq=False)
class Grid:
    """For each layer and pair, one cell for each position (or all at once) and each head."""

    clean: Sequence[Prompt]
    corrupt: Sequence[Prompt]
    site: str
    layers: Sequence[int]
    #: 1 unless the site is heads.
    n_parts: int
    by_position: bool
    from_end: bool
    denoise: bool

    @cached_property
    def overlaps(self) -> list[int]:
        """The number of positions that both prompts of each pair have."""
        return [min(map(len, pair)) for pair in zip(self.clean, self.corrupt, strict=True)]

    @cached_property
    def positions(self) -> range:
        longest = max(self.overlaps)
        return range(-longest, 0) if self.from_end else range(longest)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.positions) if self.by_position else 1, self.n_parts

    @property
    def sites(self) -> list[str]:
        return [block_site(self.site, layer) for layer in self.layers]

    def present(self, pairs: Sequence[int]) -> Tensor:
        """[pairs, positions]: whether the pair is long enough to have the position."""
        position = torch.tensor(self.positions)
        overlap = torch.tensor([self.overlaps[pair] for pair in pairs])[:, None]
        return (position < overlap) & (position >= -overlap)

    def edits(self, pairs: Sequence[int], source: Recording, target: Recording, site: str) -> Edits:
        """Cells in the order [pair, position, head]."""
        present = self.present(pairs)[:, :, None].expand(-1, -1, self.n_parts)
        prompt, column, part = present.nonzero(as_tuple=True)
        position = torch.tensor(self.positions)[column]
        read, written = position % source.lengths[prompt], position % target.lengths[prompt]
        # While two prompts agree, so do their activations, but for rounding.
        agreed = torch.tensor([_agreement(self.clean[i], self.corrupt[i]) for i in pairs])
        differs = (read != written) | (written >= agreed[prompt])
        n_columns = self.shape[0]
        cell = (prompt * n_columns + column * self.by_position) * self.n_parts + part
        parts = source.activations[site].unflatten(-1, (self.n_parts, -1))
        return Edits(
            torch.arange(len(pairs)).repeat_interleave(n_columns * self.n_parts),
            cell[differs],
            written[differs],
            part[differs],
            parts[prompt[differs], read[differs], part[differs]],
        )


def _agreement(one: Prompt, other: Prompt) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


@dataclass(frozen=True, eq=False)
class _Chunk:
    pairs: list[int]
    source: Recording
    target: Recording
    readout: Readout
    #: [pairs, 2], the metric on the clean and the corrupt run.
    ends: Tensor
    gradients: dict[str, Tensor] | None


class GridRunner:
    def __init__(
        self,
        engine: Engine,
        grid: Grid,
        task: Task,
        *,
        exact: bool,
    ) -> None:
        self._engine, self._grid, self._task = engine, grid, task
        self._exact = exact
        self._chunk: _Chunk | None = None

    def units(self) -> list[tuple[list[int], str]]:
        grid = self._grid
        lengths = [max(map(len, pair)) for pair in zip(grid.clean, grid.corrupt, strict=True)]
        # A gradient keeps every block's working memory, which is many baselines' worth.
        chunks = self._engine.chunks(lengths, len(grid.layers), copies=2 if self._exact else 12)
        return [(pairs, site) for pairs in chunks for site in grid.sites]

    def __call__(self, unit: tuple[list[int], str]) -> Tensor:
        """[pairs, 2 + cells]: the metric on the clean, the corrupt and each patched run."""
        pairs, site = unit
        if self._chunk is None or self._chunk.pairs != pairs:
            self._chunk = None  # Frees the old baselines before the new ones are made.
            self._chunk = self._prepare(pairs)
        chunk = self._chunk
        edits = self._grid.edits(pairs, chunk.source, chunk.target, site)
        values = chunk.ends[:, int(self._grid.denoise)][edits.prompt]
        if chunk.gradients is None:
            for cells, outputs in self._engine.run(chunk.target, site, edits):
                values[cells] = chunk.readout(outputs, edits.prompt[cells]).cpu()
        else:
            activation = chunk.target.activations[site]
            values += first_order_effects(edits, activation, chunk.gradients[site])
        return torch.cat([chunk.ends, values.view(len(pairs), -1)], dim=1)

    def some_outputs(self) -> Outputs:
        if self._chunk is None:
            return self._engine.record(self._grid.clean[:1], []).outputs
        return self._chunk.target.outputs

    def _prepare(self, pairs: list[int]) -> _Chunk:
        grid, every = self._grid, torch.arange(len(pairs))
        sides = (grid.clean, grid.corrupt) if grid.denoise else (grid.corrupt, grid.clean)
        sources, targets = ([side[pair] for pair in pairs] for side in sides)
        target = self._engine.record(targets, grid.sites)
        # In a counterbalanced set, each clean prompt is another pair's corrupt one.
        source = target.lookup(sources) or self._engine.record(sources, grid.sites)
        source.cache.clear()
        clean, corrupt = (source, target) if grid.denoise else (target, source)
        read = self._task.readout(pairs, clean.outputs)
        ends = torch.stack([read(run.outputs, every) for run in (clean, corrupt)], dim=1).cpu()
        slopes = None if self._exact else gradients(self._engine.anatomy, target, grid.sites, read)
        return _Chunk(pairs, source, target, read, ends, slopes)


class _LastToken(Taps):
    """Returns each prompt's outputs, in place of logits for every position."""

    def __init__(self, anatomy: Anatomy, sites: Sequence[str], baseline: Recording) -> None:
        super().__init__(anatomy, sites)
        self._baseline = baseline

    def forward(self, tokens: object) -> Outputs:  # type: ignore[override]
        # A frozen model builds no graph until something in it asks for a gradient.
        root = (block_site("resid_pre", 0), lambda tensor, hook: tensor.detach().requires_grad_())
        runner = HookedRunner(self.anatomy, self._baseline.outputs.head)
        return runner.forward(self._baseline.prompts, [root])


def gradients(
    anatomy: Anatomy, baseline: Recording, sites: Sequence[str], readout: Readout
) -> dict[str, Tensor]:
    """Of each prompt's metric, [prompt, position, width] by site."""
    prompts = torch.arange(len(baseline.prompts))

    def total(outputs: Any) -> Tensor:
        return readout(outputs, prompts).sum()

    with torch.enable_grad(), _LastToken(anatomy, sites, baseline) as taps:
        cache = cache_activation_and_gradient(
            taps,
            prompts,
            total,
            list(sites),
        )
    return {
        site: torch.zeros_like(baseline.activations[site]) if found is None else found.flatten(2)
        for site, found in cache.gradients.items()
    }


def first_order_effects(edits: Edits, activation: Tensor, gradient: Tensor) -> Tensor:
    change = (edits.values - edits.overwritten(activation)).float()
    effects = (change * edits.overwritten(gradient)).sum(-1).cpu()
    return torch.zeros(len(edits.prompt)).index_add(0, edits.cell, effects)
