"""Every patch of the causal test, for one word."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformer_lens.utilities.statistics import derive_generator

from lenstap.interventions.causal.contrast import PERMUTATIONS, Contrast
from lenstap.interventions.causal.design import Design
from lenstap.interventions.causal.fits import Fits
from lenstap.interventions.causal.nudges import (
    ALL_VARIANTS,
    SENSE,
    VERDICT_VARIANTS,
    Nudges,
    Variant,
)
from lenstap.interventions.causal.runs import Chunk, WordRuns
from lenstap.interventions.engine.answers import has_sigmoid
from lenstap.interventions.engine.edits import Outputs
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.metrics import Divergence

READOUTS = ("contrast", "kl")
# In the place of a state, the unit of work that refits at all of them.
_REFIT = -1
# On a CPU, KL is three times as fast on a few distributions, which stay in the cache.
_CACHED_ROWS = 8


@dataclass(frozen=True, eq=False)
class PairEffects:
    """Every readout is positive toward the donor."""

    states: Sequence[int]
    variants: Sequence[Variant]
    readouts: Sequence[str]
    #: [states, variants, pairs, readouts]
    effects: Tensor
    #: [pairs, readouts], the whole distance from recipient to donor.
    gaps: Tensor
    #: Their sums over each jackknife replicate's pairs, under its own subspace and contrast:
    #: [states, variants, readouts, replicates] and [readouts, replicates].
    effect_totals: Tensor
    gap_totals: Tensor
    #: [states, permutations]: the summed `sense` effect with the weights on other tokens.
    #: None if the model has too few outputs.
    permuted: Tensor | None
    #: False if the model gave no gradient, so that the replicates keep the first subspace.
    refitted: bool


class Patcher:
    """Patches pair by pair. Without `detail`, it runs only what a verdict rests on."""

    def __init__(
        self,
        runs: WordRuns,
        design: Design,
        contrast: Contrast,
        fits: Fits,
        *,
        detail: bool,
        seed: int,
    ) -> None:
        self._runs, self._design, self._contrast, self._fits = runs, design, contrast, fits
        self._variants = ALL_VARIANTS if detail else VERDICT_VARIANTS
        self._readouts, self._seed = READOUTS if detail else READOUTS[:1], seed
        self._latest: tuple[Tensor, Divergence] | None = None

    def measure(self, journal: Journal, about: object, label: str) -> PairEffects:
        """`about` tells the journal what the subspaces were fitted by."""
        design, runs, n_states = self._design, self._runs, len(self._runs.sites)
        every = torch.arange(len(design.donor))
        before, after = (
            torch.cat([self._unpatched(p, side) for p in every.split(runs.engine.readout_rows)])
            for side in (design.recipient, design.donor)
        )
        units = [(chunk, index) for chunk in runs.chunks for index in (*range(n_states), _REFIT)]
        signature = [part.signature() for part in (runs, design, self._contrast)]
        parts = journal.map(
            lambda u: {"shifts": self._refit(u[0])} if u[1] == _REFIT else self._patch(*u, before),
            units,
            experiment=[*signature, about, self._variants, self._readouts, self._seed],
            label=label,
        )
        shape = n_states, len(self._variants), len(self._readouts), len(design.kept)
        effects = before.new_zeros(*shape[:2], len(every), shape[2])
        totals, shifts = before.new_zeros(2, *shape)
        permuted = before.new_zeros(n_states, PERMUTATIONS)
        for (chunk, index), part in zip(units, parts, strict=True):
            if index == _REFIT:
                shifts += part["shifts"]
            else:
                effects[index][:, design.pairs_into(chunk)[0]] = part["effects"]
                totals[index] += part["totals"]
                permuted[index] += part["permuted"]
        refitted = bool(shifts.isfinite().all())
        return PairEffects(
            runs.numbers,
            self._variants,
            self._readouts,
            effects,
            (after - before)[..., 0],
            totals + shifts if refitted else totals,
            design.totals(after - before, every),
            permuted if self._contrast.can_permute else None,
            refitted,
        )

    def _patch(self, chunk: Chunk, index: int, before: Tensor) -> dict[str, Tensor]:
        """One state's effects, their totals, and the totals under permuted contrasts."""
        runs, contrast, n_variants = self._runs, self._contrast, len(self._variants)
        parts, permuted = [], before.new_zeros(PERMUTATIONS)
        for pairs, place in self._pieces(chunk):
            added = self._nudges(index, pairs).added(self._variants).flatten(0, 1)
            effects = before.new_zeros(len(added), *before.shape[1:])
            unpatched = contrast.logits(runs.outputs[self._design.recipient[pairs]]).cpu()
            change = torch.zeros_like(unpatched)
            for cells, outputs in runs.nudged(chunk, index, place.repeat(n_variants), added):
                which = cells % len(pairs)
                values, logits = self._read(outputs, pairs, which)
                effects[cells] = values - before[pairs[which]]
                sense = cells // len(pairs) == self._variants.index(SENSE)
                change[which[sense]] = logits[sense] - unpatched[which[sense]]
            permuted += contrast.permuted(change, *self._ends(pairs))
            parts.append(effects.unflatten(0, (n_variants, -1)))
        effects = torch.cat(parts, dim=1)
        totals = self._design.totals(effects.transpose(0, 1), self._design.pairs_into(chunk)[0])
        return {"effects": effects[..., 0].clone(), "totals": totals, "permuted": permuted}

    def _refit(self, chunk: Chunk) -> Tensor:
        """[states, variants, readouts, replicates]: what each refitted subspace adds to a total.

        Leaving out a tenth of the sets turns a subspace only a little, so the readouts' gradients
        stand in for ten more rounds of patches.
        """
        design, runs = self._design, self._runs
        shape = len(runs.sites), len(self._variants), len(self._readouts), len(design.kept)
        shifts = torch.zeros(shape, dtype=torch.float64)
        for pairs, place in self._pieces(chunk):
            slopes = self._slopes(chunk, pairs, place)
            fold = design.fold[design.recipient[pairs]]
            for index, state_slopes in enumerate(slopes):
                nudges = self._nudges(index, pairs)
                refits = zip(self._fits.sense[index], self._pooled_means(index), strict=True)
                moved = [
                    nudges.shift(self._variants, basis[fold], mean[fold], state_slopes)
                    for basis, mean in refits
                ]
                shifts[index] += design.totals(torch.stack(moved, dim=-1).double(), pairs)
        return shifts

    def _slopes(self, chunk: Chunk, pairs: Tensor, place: Tensor) -> Tensor:
        def read(outputs: Outputs, cells: Tensor) -> Tensor:
            return self._read(outputs, pairs, cells)[0][..., 0]

        try:
            return self._runs.slopes(chunk, place, read, len(self._readouts))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # Some quantised and offloaded layers have no backward pass.
            return torch.full((len(self._runs.sites), len(self._readouts), 1, 1), torch.nan)

    def _nudges(self, index: int, pairs: Tensor) -> Nudges:
        design, states = self._design, self._runs.states[index]
        recipient = design.recipient[pairs]
        fold = design.fold[recipient]
        generator = derive_generator(self._seed, "random", self._runs.numbers[index])
        return Nudges(
            states[recipient],
            states[design.donor[pairs]],
            self._fits.sense[index, 0, fold],
            self._fits.shuffled[index, fold],
            self._pooled_means(index)[0, fold],
            torch.randn(len(design.donor), states.shape[1], generator=generator)[pairs],
        )

    def _pooled_means(self, index: int) -> Tensor:
        """[replicates, folds, d]"""
        used = (self._design.fitting >= 0).double()
        sums = used @ self._runs.states[index].double()
        return (sums / used.sum(-1, keepdim=True).clamp_min(1)).float()

    def _pieces(self, chunk: Chunk) -> list[tuple[Tensor, Tensor]]:
        """As many pairs at a time as may have their donors' distributions held."""
        pieces = (
            part.split(self._runs.engine.readout_rows) for part in self._design.pairs_into(chunk)
        )
        return list(zip(*pieces, strict=True))

    def _ends(self, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        recipient, key = self._design.recipient[pairs], self._contrast.key
        return self._design.fold[recipient], key[self._design.donor[pairs]], key[recipient]

    def _unpatched(self, pairs: Tensor, side: Tensor) -> Tensor:
        return self._read(self._runs.outputs[side[pairs]], pairs, torch.arange(len(pairs)))[0]

    def _read(self, outputs: Outputs, pairs: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
        """[n, readouts, replicates] for runs of `pairs[which]`, and the logits of the pool."""
        contrast, whole = self._contrast, outputs.logits() if "kl" in self._readouts else None
        logits = contrast.logits(outputs, whole).cpu()
        values = [contrast.toward(logits, *self._ends(pairs[which]))]
        if whole is not None:
            rows, divergence = (
                len(whole) if whole.is_cuda else _CACHED_ROWS,
                self._divergence(pairs),
            )
            kl = (
                torch.cat(list(map(divergence, whole.split(rows), which.split(rows))))
                .cpu()
                .double()
            )
            values.append(-kl[:, None].expand_as(values[0]))
        return torch.stack(values, dim=1), logits

    def _divergence(self, pairs: Tensor) -> Divergence:
        if self._latest is None or not torch.equal(self._latest[0], pairs):
            self._latest = None  # Frees the old distributions before the new ones are made.
            logits = self._runs.outputs[self._design.donor[pairs]].logits()
            sigmoid = has_sigmoid(self._runs.engine.anatomy)
            self._latest = pairs, Divergence(logits, sigmoid=sigmoid)
        return self._latest[1]
