"""The causal test of one word, from its prompts to its tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from lenstap.core.errors import InputError, require_choice
from lenstap.interventions.causal.contrast import Contrast, choose_contrast
from lenstap.interventions.causal.direction import Direction, fit_direction
from lenstap.interventions.causal.estimates import FEWEST_UNITS, estimate
from lenstap.interventions.causal.experiment import Experiment, Measurements
from lenstap.interventions.causal.fits import SUBSPACES, fit_subspaces
from lenstap.interventions.causal.placebos import Placebos
from lenstap.interventions.causal.runs import Runs
from lenstap.interventions.causal.subspaces import held_out_accuracy
from lenstap.interventions.causal.verdicts import DRIVES
from lenstap.interventions.circuits.wiring import Wiring
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.journal import Journal
from lenstap.probes.significance import separation_with_interval
from lenstap.studies.causal import tables
from lenstap.studies.causal.components import component_table, traced_state
from lenstap.studies.causal.words import Word


@dataclass(frozen=True, kw_only=True)
class Method:
    subspace: str
    states: Sequence[int]
    detail: bool
    #: Each label's tokens, if the user gave them.
    contrast: Mapping[str, list[int]] | None
    #: Each placebo's tokens.
    placebos: Mapping[str, Sequence[int]]
    #: False keeps the placebos for the driving state nearest the middle.
    placebos_everywhere: bool
    #: A state to trace to heads and MLPs, or True for the one with the largest effect.
    components: bool | int
    seed: int

    def __post_init__(self) -> None:
        require_choice("subspace", self.subspace, tuple(SUBSPACES))
        if self.placebos and self.subspace == "das":
            raise InputError("placebos would each need a search of their own; use means or probe")
        if not isinstance(self.components, bool):
            require_choice("components", self.components, tuple(self.states))


@dataclass(frozen=True, eq=False)
class Measured:
    tables: dict[str, pd.DataFrame]
    directions: list[Direction]
    caveats: list[str]


@dataclass(frozen=True, eq=False)
class Bench:
    """What the tests of all words share."""

    method: Method
    engine: Engine
    journal: Journal
    #: Only where components are asked for.
    wiring: Wiring | None
    spell: Callable[[int], str]

    def test(self, word: Word, label: str) -> Measured:
        method, design, seed = self.method, word.design, self.method.seed
        prompts, position = [u.prompt for u in word.uses], torch.tensor([u.last for u in word.uses])
        runs = Runs(self.engine, prompts, position, method.states)
        contrast = choose_contrast(word.clues(method.contrast), runs, design, seed)
        fits = fit_subspaces(runs, design, contrast, method.subspace, seed, self.journal)
        experiment = Experiment(runs, design, contrast, fits, detail=method.detail, seed=seed)
        measured = experiment.measure(self.journal, method.subspace, label)
        del experiment  # It holds whole distributions.
        runs.forget()

        evidence = estimate(design, measured, seed), self._geometry(word, runs)
        found = tables.judged(word, *evidence, contrast, self.engine.anatomy.n_layers)
        found |= tables.described(word, contrast, measured, self.spell)
        caveats = list(_caveats(word, contrast, measured, self.spell))
        if states := self._placebo_states(found["verdicts"]):
            first = torch.tensor([use.first for use in word.uses])
            placebos = Placebos(runs, first, states, design, contrast, method.subspace)
            effects = placebos.effects(method.placebos, self.journal)
            found |= tables.with_placebos(found["verdicts"], states, effects)
        if self.wiring is not None:
            state = traced_state(method.components, found["verdicts"])
            if state is None:
                caveats.append(f"No state has an effect for {word.name!r} to trace to components.")
            else:
                bases = fits.sense[method.states.index(state), 0]
                found["components"] = component_table(
                    self.wiring, runs, design, contrast, state, bases, self.journal, method.subspace
                )
        directions = [
            fit_direction(word.name, state, basis, states, design.sense, word.senses)
            for state, basis, states in zip(method.states, fits.whole, runs.states, strict=True)
        ]
        caveats += self.engine.precision_caveats(runs.outputs, float(measured.gaps[:, 0].mean()))
        named = {name: t.assign(word=word.name)[["word", *t.columns]] for name, t in found.items()}
        return Measured(named, directions, caveats)

    def _placebo_states(self, verdicts: pd.DataFrame) -> list[int]:
        """The middle is fixed beforehand: the word's best state would favour the word."""
        if not self.method.placebos:
            return []
        if self.method.placebos_everywhere:
            return list(self.method.states)
        driving = verdicts.state[(verdicts.verdict == DRIVES) & ~verdicts.by_construction].tolist()
        return sorted(driving, key=lambda s: (abs(s - self.engine.anatomy.n_layers / 2), s))[:1]

    def _geometry(self, word: Word, runs: Runs) -> pd.DataFrame:
        """Each state's separation, and how well it can be decoded."""
        method, sense = self.method, word.design.sense
        apart = separation_with_interval(
            runs.states, sense.tolist(), word.group.tolist(), seed=method.seed
        )
        accuracy = (
            [held_out_accuracy(s, word.design) for s in runs.states] if method.detail else np.nan
        )
        chance = int(sense.bincount().max()) / len(sense)
        return apart.assign(state=method.states, accuracy=accuracy, accuracy_chance=chance)


def _caveats(
    word: Word, contrast: Contrast, measured: Measurements, spell: Callable[[int], str]
) -> Iterator[str]:
    if word.design.n_units < FEWEST_UNITS:
        yield (
            f"The {len(word.uses)} contexts of {word.name!r} form {word.design.n_units} "
            f"independent sets. Fewer than {FEWEST_UNITS} cannot reach significance, so there "
            "is no verdict."
        )
    yield from word.caveats
    if contrast.dropped:
        yield (
            f"{', '.join(repr(spell(token)) for token in contrast.dropped)} was left out of the "
            "contrast: it is a patched token, which even an untrained model may raise by copying."
        )
    if not contrast.can_permute:
        yield (
            f"The model has only {len(contrast.pool)} outputs, too few to test specificity, and "
            "no plain head to replace by random ones. So an untrained model might pass too."
        )
    if not measured.refitted:
        yield (
            "The model gave no finite gradient, so the intervals hold the subspace fixed and may "
            "be too narrow."
        )
