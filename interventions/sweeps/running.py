"""Running a sweep's cells, a few layers and a chunk of prompts at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.statistics import Array
from lenstap.instrument.model.features import Features
from lenstap.instrument.model.sites import KINDS, find_sites
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.engine.edits import (
    Edits,
    Recording,
    by_token,
    fitted,
    pick,
)
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.hooked import SiteHook
from lenstap.interventions.engine.metrics import Readout
from lenstap.interventions.sweeps.features import FeatureChanges
from lenstap.interventions.sweeps.grid import Grid, PatchedTokens
from lenstap.interventions.sweeps.subspaces import Bases, confined
from lenstap.interventions.sweeps.tables import SweepValues

#: From (run, sample) pairs to [n, position, width] noise for their embeddings.
Noise = Callable[[Sequence[tuple[int, int]]], Tensor]


@dataclass(frozen=True, eq=False)
class _Baselines:
    items: list[int]
    layers: list[int]
    tokens: PatchedTokens
    source: Recording
    target: Recording
    readout: Readout
    #: [items, 2], the metric on the clean and the corrupt run.
    ends: Tensor
    gradients: dict[str, Tensor] | None


@dataclass(eq=False)
class GridRunner:
    """Measures every cell of a grid. An item is one run of the task, or one noised sample of it."""

    engine: Engine
    grid: Grid
    exact: bool = True
    #: "zero" or "mean", in place of the other run's activations.
    ablate: str | None = None
    noise: Noise | None = None
    samples: int = 1
    bases: Bases | None = None
    #: Runs the prompts that lend their activations, if another model does that.
    lender: Engine | None = None
    _chunk: _Baselines | None = None

    def measure(self, settings: Any) -> SweepValues:
        grid, task = self.grid, self.grid.task
        units = [(items, layers) for items in self._chunks for layers in self._groups(items)]
        experiment = [task.signature(), grid.signature(), settings]
        journal = task.journal(self.engine)
        if (lender := self.lender) is not None:
            journal = journal.witnessed_by(lambda: lender.forward(grid.sources[:1], []).rows)
        parts = journal.map(self._patch, units, experiment=experiment, label=grid.site)
        ends = torch.empty(len(task.pair) * self.samples, 2)
        patched = torch.empty(len(ends), len(grid.layers), grid.cells_per_layer)
        for (items, layers), part in zip(units, parts, strict=True):
            first = grid.layers.index(layers[0])
            ends[items], patched[items, first : first + len(layers)] = part["ends"], part["patched"]

        def by_pair(values: Tensor) -> Array:
            means = values.unflatten(0, (-1, self.samples)).double().mean(1)
            return task.by_pair(means).flatten(1).T.numpy()

        clean, corrupt = by_pair(ends)
        return SweepValues(grid, clean, corrupt, by_pair(patched))

    @cached_property
    def _chunks(self) -> list[list[int]]:
        # A gradient keeps every block's working memory, which is many baselines' worth.
        return self.engine.chunks(self._lengths, self._vectors, copies=2 if self.exact else 12)

    @cached_property
    def _lengths(self) -> list[int]:
        """Of each item's longer prompt."""
        pairs = zip(self.grid.sources, self.grid.targets, strict=True)
        return [max(map(len, pair)) for pair in pairs for _ in range(self.samples)]

    @cached_property
    def _vectors(self) -> int:
        """How many vectors of d_model a token has at the grid's sites."""
        grid, anatomy, longest = self.grid, self.engine.anatomy, max(self._lengths)
        widths = (site.width or site.heads * longest for site in find_sites(anatomy, grid.sites))
        # A token has old and new features, their difference and their gradient.
        encoded = 4 * (grid.only.width or 0) if grid.only and grid.features else 0
        return math.ceil((sum(widths) + encoded) / anatomy.d_model)

    def _bands(self, items: list[int]) -> list[list[int]]:
        """The layers that are recorded together: all, unless one pair is too long for that."""
        layers = list(self.grid.layers)
        size = len(layers)
        if len(items) == 1:
            each = self._vectors / len(self.grid.sites)
            fit = self.engine.blocks_at_once(self._lengths[items[0]], each)
            size = max(1, fit - self.grid.window + 1)
        return [layers[at : at + size] for at in range(0, len(layers), size)]

    def _groups(self, items: list[int]) -> list[list[int]]:
        """The layers of each unit: several, where one layer's cells would not fill a batch."""
        grid, size = self.grid, 1
        if self.engine.staggers and grid.window == 1:
            runs = [item // self.samples for item in items]
            tokens = grid.tokens(runs)
            lengths = torch.tensor([len(grid.targets[run]) for run in runs])[tokens.run]
            work = lengths - tokens.written if grid.columns.axis else torch.ones_like(lengths)
            work = work if self.ablate or self.noise or self.lender else work[~tokens.same_so_far]
            fit = self.engine.batch_tokens // max(int(work.sum()) * len(grid.parts.chosen), 1)
            size = max(1, min(fit, math.ceil(self.engine.anatomy.n_layers / 2)))
        bands = self._bands(items)
        return [band[at : at + size] for band in bands for at in range(0, len(band), size)]

    def _patch(self, unit: tuple[list[int], list[int]]) -> dict[str, Tensor]:
        """The metric on the unpatched runs [items, 2] and the patched [items, layers, cells]."""
        items, layers = unit
        if self._chunk is None or self._chunk.items != items or layers[0] not in self._chunk.layers:
            self._chunk = None  # Frees the old baselines before the new ones are made.
            band = next(band for band in self._bands(items) if layers[0] in band)
            self._chunk = self._prepare(items, band)
        chunk, engine = self._chunk, self.engine
        sites = [site for layer in layers for site in self.grid.sites_of(layer)]
        prompt = torch.arange(len(items)).repeat_interleave(self.grid.cells_per_layer)
        prompt = prompt.repeat(len(layers))
        values = chunk.ends[:, int(self.grid.denoise)][prompt]
        if chunk.gradients is not None:
            (site,) = sites
            values += self._first_order(chunk, site, chunk.gradients[site])
        else:
            patches = {site: self._edits(chunk, site) for site in sites}
            run = engine.run_apart if self.grid.window == 1 else engine.run_together
            batches = run(chunk.target, patches)
            found = [(cells, chunk.readout(outputs, prompt[cells])) for cells, outputs in batches]
            if found:  # One wait for the device, however many batches there were.
                cells, metrics = (torch.cat(part) for part in zip(*found, strict=True))
                values[cells] = metrics.cpu()
        patched = values.view(len(layers), len(items), -1).transpose(0, 1)
        return {"ends": chunk.ends, "patched": patched}

    def _prepare(self, items: list[int], layers: list[int]) -> _Baselines:
        grid, engine, sites = self.grid, self.engine, self.grid.sites_at(layers)
        runs = [item // self.samples for item in items]
        noise = self.noise and self.noise([divmod(item, self.samples) for item in items])
        target = engine.record([grid.targets[run] for run in runs], sites, noise)
        sources = [grid.sources[run] for run in runs]
        # In a counterbalanced set, each clean prompt is another pair's corrupt one.
        source = None if self.noise or self.lender else target.lookup(sources)
        source = source or self._record_once(sources, [] if self.ablate else sites)
        clean, corrupt = (source, target) if grid.denoise else (target, source)
        read, every = grid.task.readout(runs, clean.outputs), torch.arange(len(items))
        ends = torch.stack([read(run.outputs, every) for run in (clean, corrupt)], dim=1).cpu()
        slopes = None if self.exact else _gradients(engine, target, sites, read)
        tokens = self._live_tokens(runs, noise)
        return _Baselines(items, layers, tokens, source, target, read, ends, slopes)

    def _record_once(self, prompts: Sequence[Prompt], sites: Sequence[str]) -> Recording:
        distinct = list(dict.fromkeys(prompts))
        recording = (self.lender or self.engine).read(distinct, sites).lookup(prompts)
        assert recording is not None
        return recording

    def _live_tokens(self, runs: list[int], noise: Tensor | None) -> PatchedTokens:
        """The patched tokens, less those at which both runs still have the same activations."""
        tokens = self.grid.tokens(runs)
        if self.ablate or self.lender or not self.engine.is_causal:
            return tokens
        keep = ~tokens.same_so_far
        if noise is not None:
            keep |= noise.any(-1).cumsum(1).bool().cpu()[tokens.run, tokens.written]
        return PatchedTokens(*(field[keep] for field in vars(tokens).values()))

    def _edits(self, chunk: _Baselines, site: str) -> Edits:
        """Cells in the order [item, column, part]."""
        grid, tokens = self.grid, chunk.tokens
        chosen = torch.tensor(grid.parts.chosen)
        token = torch.arange(len(tokens.run)).repeat_interleave(len(chosen))
        place = torch.arange(len(chosen)).repeat(len(tokens.run))
        if grid.features is None:
            values, part = self._new_values(chunk, site, chosen), chosen[place]
        else:
            changes = self._feature_changes(chunk, site, grid.features)
            if grid.parts.axis is None:
                values = changes.together()
            else:
                token, place, values = changes.one_by_one(chosen)
            part = torch.zeros_like(token)
        return Edits(
            torch.arange(len(chunk.items)).repeat_interleave(grid.cells_per_layer),
            self._first_cells(tokens)[token] + place,
            tokens.written[token],
            part,
            values,
        )

    def _first_cells(self, tokens: PatchedTokens) -> Tensor:
        """Each token's cell for the first of the chosen parts."""
        return tokens.run * self.grid.cells_per_layer + tokens.column * len(self.grid.parts.chosen)

    def _new_values(self, chunk: _Baselines, site: str, chosen: Tensor) -> Tensor:
        """[tokens × chosen parts, width]."""
        tokens, total = chunk.tokens, self.grid.parts.total
        target = chunk.target.activations[site].unflatten(-1, (total, -1))
        if self.ablate == "zero":
            values = target.new_zeros(len(tokens.run), len(chosen), target.shape[-1])
        elif self.ablate == "mean":
            values = pick(self._means[site], tokens.role[:, None], chosen).to(target)
        else:
            source = chunk.source.activations[site].unflatten(-1, (total, -1))
            values = pick(source, tokens.run[:, None], tokens.read[:, None], chosen).to(target)
        if self.bases is not None:
            own = pick(target, tokens.run, tokens.written)[:, 0]
            values = confined(values[:, 0], own, self.bases[site], tokens.column)[:, None]
        return fitted(values.flatten(0, 1), target.shape[-1])

    def _feature_changes(self, chunk: _Baselines, site: str, features: Features) -> FeatureChanges:
        tokens = chunk.tokens
        vectors = pick(chunk.target.activations[site], tokens.run, tokens.written)
        old = features.encoded(vectors)
        if self.ablate == "zero":
            new = torch.zeros_like(old)
        elif self.ablate == "mean":
            new = pick(self._means[site], tokens.role).flatten(1).to(old)
        else:
            source = pick(chunk.source.activations[site], tokens.run, tokens.read)
            new = features.encoded(source.to(vectors))
        return FeatureChanges(features, vectors, old, new)

    def _first_order(self, chunk: _Baselines, site: str, gradient: Tensor) -> Tensor:
        """Each cell's estimated effect."""
        grid, tokens = self.grid, chunk.tokens
        if grid.features is not None and grid.parts.axis is not None:
            chosen, slope = (
                torch.tensor(grid.parts.chosen),
                pick(gradient, tokens.run, tokens.written),
            )
            effects = self._feature_changes(chunk, site, grid.features).first_order(slope, chosen)
            cell = self._first_cells(tokens)[:, None] + torch.arange(len(chosen))
        else:
            edits = self._edits(chunk, site)
            change = (edits.values - edits.overwritten(chunk.target.activations[site])).float()
            effects, cell = (change * edits.overwritten(gradient)).sum(-1), edits.cell
        total = torch.zeros(len(chunk.items) * grid.cells_per_layer)
        return total.index_add(0, cell.flatten(), effects.flatten().cpu())

    def _source_activations(self, runs: list[int]) -> Iterator[tuple[str, Tensor]]:
        prompts = [self.grid.sources[run] for run in runs]
        for band in self._bands(runs):
            yield from self.engine.read(prompts, self.grid.sites_at(band)).activations.items()

    @cached_property
    def _means(self) -> dict[str, Tensor]:
        """[role, part, width] by site, over all pairs, each of which counts once."""
        grid, longest = self.grid, max(map(len, self.grid.sources))
        pair = torch.tensor(grid.task.pair)
        share = 1 / pair.bincount()[pair].double()
        sums: dict[str, Tensor] = {}
        counts = torch.zeros(len(grid.roles), dtype=torch.float64)
        for runs in self._chunks:
            tokens = grid.tokens(runs)
            weight = share[runs][tokens.run]
            counts.index_add_(0, tokens.role, weight)
            for site, activation in self._source_activations(runs):
                vectors = pick(activation, tokens.run, tokens.read)
                vectors = grid.features.encoded(vectors) if grid.features else vectors
                vectors = vectors.double().unflatten(-1, (grid.parts.total, -1))
                vectors = fitted(vectors, longest) if KINDS[grid.site].over_keys else vectors
                if site not in sums:
                    sums[site] = vectors.new_zeros(len(counts), *vectors.shape[1:])
                role, weights = (to_device(part, vectors.device) for part in (tokens.role, weight))
                sums[site].index_add_(0, role, vectors * weights[:, None, None])
        return {
            site: (total / to_device(counts, total.device)[:, None, None]).float()
            for site, total in sums.items()
        }


def _gradients(
    engine: Engine, baseline: Recording, sites: Sequence[str], readout: Readout
) -> dict[str, Tensor]:
    """The gradient of each prompt's metric, [prompt, position, width] by site."""
    nudges: dict[str, Tensor] = {}

    def nudging(site: str) -> SiteHook:
        # A leaf of our own, since a frozen model builds no graph by itself.
        def add(tensor: Tensor, hook: object) -> Tensor:
            nudges[site] = torch.zeros_like(tensor, requires_grad=True)
            return tensor + nudges[site]

        return site, add

    with torch.enable_grad():
        outputs = engine.forward(baseline.prompts, [nudging(site) for site in sites])
        total = readout(outputs, torch.arange(len(outputs))).sum()
        slopes = torch.autograd.grad(total, list(nudges.values()), materialize_grads=True)
    return {
        site: by_token(site, slope).flatten(2) for site, slope in zip(nudges, slopes, strict=True)
    }
