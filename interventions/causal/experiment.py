"""Every patch of the causal test, for one word."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformer_lens.utilities.statistics import derive_generator

from lenstap.core.errors import LenstapError
from lenstap.instrument.model.sites import state_sites
from lenstap.interventions.causal.contrast import Contrast
from lenstap.interventions.causal.design import Design, shuffled_labels
from lenstap.interventions.causal.nudges import learn_subspace, nudges, sense_subspace
from lenstap.interventions.engine.edits import Edits, Outputs, Prompt, Recording
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.metrics import Divergence

READOUTS = ("contrast", "kl")


@dataclass(frozen=True, eq=False)
class Measurements:
    #: [states, variants, pairs, readouts], positive toward the donor.
    effects: Tensor
    #: [pairs, readouts], the whole distance from recipient to donor.
    gaps: Tensor


class Experiment:
    """Reads each context's states at the word, and then patches them pair by pair."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        position: Tensor,
        design: Design,
        *,
        tokens: Sequence[Sequence[int]] | None,
        das: bool,
        seed: int,
    ) -> None:
        self._engine, self._prompts, self._position = engine, prompts, position
        self.design, self._das, self._seed = design, das, seed
        self._sites = state_sites(engine.anatomy.n_layers)
        self._chunks = self._split(range(len(prompts)))
        self._latest: tuple[list[int], Recording] | None = None
        #: [states, contexts, d_model] at the word, and each context's unpatched outputs.
        self.states, self.outputs = self._read()
        if not self.states.isfinite().all():
            raise LenstapError(
                f"{engine.anatomy.name} gives states that are not finite in "
                f"{engine.anatomy.dtype}, before any patch; if they overflow, use float32"
            )
        self.contrast = (
            Contrast.learn(self.outputs, design, engine.readout_rows)
            if tokens is None
            else Contrast.of([tokens] * design.n_folds)
        )
        self._description = [prompts, tokens, das, seed] + [
            part.tolist() for part in (position, *vars(design).values())
        ]

    def measure(self, journal: Journal, label: str) -> Measurements:
        design, states = self.design, range(len(self._sites))
        fits = [(fold, state) for fold in range(design.n_folds) for state in states]
        if self._das:
            bases = journal.map(
                self._fit, fits, experiment=self._description, label=f"{label}: DAS"
            )
        else:
            bases = [self._fit(fit) for fit in fits]
        by_fold = torch.stack(bases).unflatten(0, (design.n_folds, -1))

        every = torch.arange(len(design.donor)).split(self._engine.readout_rows)
        before = torch.cat([self._unpatched(pairs, design.recipient) for pairs in every])
        gaps = torch.cat([self._unpatched(pairs, design.donor) for pairs in every]) - before

        units = [(chunk, state) for chunk in self._chunks for state in states]
        parts = journal.map(
            lambda unit: self._patch(*unit, by_fold[:, unit[1]], before),
            units,
            experiment=self._description,
            label=label,
        )
        effects = torch.empty(len(states), len(parts[0]), *before.shape, dtype=torch.float64)
        for (chunk, state), part in zip(units, parts, strict=True):
            effects[state][:, self._pairs_into(chunk)[0]] = part
        return Measurements(effects, gaps)

    def _split(self, contexts: Sequence[int]) -> list[list[int]]:
        lengths = [len(self._prompts[context]) for context in contexts]
        chunks = self._engine.chunks(lengths, len(self._sites))
        return [[contexts[index] for index in chunk] for chunk in chunks]

    def _baseline(self, chunk: list[int]) -> Recording:
        if self._latest is None or self._latest[0] != chunk:
            self._latest = None  # Frees the old baseline before the new one is made.
            prompts = [self._prompts[context] for context in chunk]
            self._latest = chunk, self._engine.record(prompts, self._sites)
        return self._latest[1]

    def _read(self) -> tuple[Tensor, Outputs]:
        states = torch.empty(len(self._sites), len(self._prompts), self._engine.anatomy.d_model)
        outputs = []
        # Backwards, so that the baseline that is left is the first one needed again.
        for chunk in reversed(self._chunks):
            at_word = torch.arange(len(chunk)), self._position[chunk]
            for state, site in enumerate(self._sites):
                states[state, chunk] = (
                    self._baseline(chunk).activations[site][at_word].cpu().float()
                )
            outputs.append(self._baseline(chunk).outputs)
        order = torch.tensor([c for chunk in reversed(self._chunks) for c in chunk]).argsort()
        return states, Outputs(torch.cat([part.rows for part in outputs])[order], outputs[0].head)

    def _fit(self, unit: tuple[int, int]) -> Tensor:
        """[2, rank, d]: a fold's subspace, from the other folds' true and shuffled labels."""
        fold, state = unit
        held_in, true = self.design.fold != fold, self.design.sense
        generator = derive_generator(self._seed, "shuffled", fold)
        shuffled = true.masked_scatter(held_in, shuffled_labels(true[held_in], generator))
        bases = []
        for labels in (true, shuffled):
            basis = sense_subspace(self.states[state, held_in], labels[held_in])
            bases.append(self._refine(basis, fold, state, labels) if self._das else basis)
        return torch.stack(bases)

    def _refine(self, basis: Tensor, fold: int, state: int, labels: Tensor) -> Tensor:
        held_in = (self.design.fold != fold).nonzero()[:, 0]
        generator = derive_generator(self._seed, "das", fold)
        # One chunk of recipients keeps the search within the budget. Any context may be a donor.
        chunk = max(self._split(held_in.tolist()), key=len)
        others = (labels[chunk][:, None] != labels[held_in]).float()
        donor = held_in[others.multinomial(1, generator=generator)[:, 0]]

        def toward_donor(outputs: Outputs, cells: Tensor) -> Tensor:
            senses = labels[donor[cells]], labels[chunk][cells]
            return self.contrast.toward(self.contrast.logits(outputs), torch.tensor(fold), *senses)

        delta = self.states[state, donor] - self.states[state, chunk]
        arguments = self._baseline(chunk), self._sites[state], self._position[chunk], delta
        return learn_subspace(self._engine, *arguments, basis, toward_donor)

    def _pairs_into(self, chunk: list[int]) -> tuple[Tensor, Tensor]:
        """The pairs whose recipient is in the chunk, and where in it."""
        pairs, place = (self.design.recipient[:, None] == torch.tensor(chunk)).nonzero().T
        return pairs, place

    def _patch(self, chunk: list[int], state: int, bases: Tensor, before: Tensor) -> Tensor:
        """[variants, pairs, readouts] effects at one state."""
        design, vectors, site = self.design, self.states[state], self._sites[state]
        baseline = self._baseline(chunk)
        means = torch.stack([vectors[design.fold != f].double().mean(0) for f in range(len(bases))])
        generator = derive_generator(self._seed, "random", state)
        noise = torch.randn(len(design.donor), vectors.shape[1], generator=generator)
        parts = []
        # The donors' distributions are held while their pairs run.
        pieces = (part.split(self._engine.readout_rows) for part in self._pairs_into(chunk))
        for pairs, place in zip(*pieces, strict=True):
            recipient, donor = design.recipient[pairs], design.donor[pairs]
            fold, position = design.fold[recipient], self._position[recipient]
            added = nudges(
                vectors[recipient],
                vectors[donor],
                bases[fold, 0],
                bases[fold, 1],
                means[fold].float(),
                noise[pairs],
            )
            own = baseline.activations[site][place, position]
            values = (own + added.to(own.device)).to(own.dtype).flatten(0, 1)
            edits = Edits.one_each(place.repeat(len(added)), position.repeat(len(added)), values)
            divergence = Divergence(self.outputs[donor].logits())
            effects = torch.zeros(len(values), len(READOUTS), dtype=torch.float64)
            for cells, outputs in self._engine.run(baseline, site, edits):
                which = cells % len(pairs)
                effects[cells] = (
                    self._readouts(outputs, pairs, which, divergence) - before[pairs[which]]
                )
            parts.append(effects.unflatten(0, (len(added), -1)))
        return torch.cat(parts, dim=1)

    def _unpatched(self, pairs: Tensor, context: Tensor) -> Tensor:
        divergence = Divergence(self.outputs[self.design.donor[pairs]].logits())
        outputs = self.outputs[context[pairs]]
        return self._readouts(outputs, pairs, torch.arange(len(pairs)), divergence)

    def _readouts(
        self, outputs: Outputs, pairs: Tensor, which: Tensor, divergence: Divergence
    ) -> Tensor:
        """[n, readouts] for runs of `pairs[which]`. Both rise toward the donor."""
        design, logits = self.design, outputs.logits()
        recipient, donor = design.recipient[pairs[which]], design.donor[pairs[which]]
        contrast = self.contrast.toward(
            logits[:, self.contrast.token_ids],
            design.fold[recipient],
            design.sense[donor],
            design.sense[recipient],
        )
        return torch.stack([contrast, -divergence(logits, which).cpu().double()], dim=1)
