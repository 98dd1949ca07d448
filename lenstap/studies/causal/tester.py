"""The causal test of one word, from its prompts to its tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import torch

from lenstap.core.errors import InputError, require_choice
from lenstap.interventions.causal.contrast import Contrast, choose_contrast
from lenstap.interventions.causal.direction import Direction, fit_direction
from lenstap.interventions.causal.estimates import FEWEST_UNITS, estimate
from lenstap.interventions.causal.fits import SUBSPACES, fit_subspaces, given_subspace
from lenstap.interventions.causal.patcher import PairEffects, Patcher
from lenstap.interventions.causal.placebos import Placebos
from lenstap.interventions.causal.runs import WordRuns
from lenstap.interventions.causal.subspaces import held_out_accuracy
from lenstap.interventions.causal.verdicts import DRIVES
from lenstap.interventions.circuits.wiring import Wiring, receiving_sites
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.execution import Execution
from lenstap.probes.significance import separation_with_interval
from lenstap.studies.causal import tables
from lenstap.studies.causal.components import component_table, traced_state
from lenstap.studies.causal.words import Word
from lenstap.studies.contexts import ContextReader


@dataclass(frozen=True, kw_only=True)
class Method:
    #: How it is fitted, or a name that tells the `given` basis from any other.
    subspace: str
    given: torch.Tensor | None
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
        if self.given is None:
            require_choice("subspace", self.subspace, tuple(SUBSPACES))
        elif self.placebos:
            raise InputError("placebos each fit their own subspace, so none can be given with them")
        if self.placebos and self.subspace == "das":
            raise InputError("placebos would each need a search of their own; use means or probe")
        if not isinstance(self.components, bool):
            require_choice("components", self.components, tuple(self.states))


@dataclass(frozen=True, eq=False)
class WordResult:
    tables: dict[str, pd.DataFrame]
    directions: list[Direction]
    caveats: list[str]


class WordTester:
    """Tests one word at a time, on an engine that they all share."""

    def __init__(
        self, reader: ContextReader, words: Sequence[Word], method: Method, how: Execution
    ) -> None:
        anatomy, traced = reader.anatomy, method.components is not False
        if method.components == anatomy.n_layers + 1 and method.components is not True:
            raise InputError(f"components add up only to states 0 to {anatomy.n_layers}")
        prompts = [use.prompt for word in words for use in word.uses]
        if method.placebos:
            prompts += [prompt for word in words for prompt in word.with_longest(method.placebos)]
        mask = reader.prompts.tokenizer.mask_token_id if anatomy.predicts == "mask" else None
        sites = receiving_sites(anatomy) if traced else ()
        self.engine = Engine(anatomy, prompts, how, sites=sites, mask_token_id=mask)
        self._wiring = Wiring(self.engine, prompts[0]) if traced else None
        self._method, self._spell = method, cache(reader.spell)

    def test(self, word: Word, label: str) -> WordResult:
        method, design, seed = self._method, word.design, self._method.seed
        journal = self.engine.journal
        prompts, position = [u.prompt for u in word.uses], torch.tensor([u.last for u in word.uses])
        runs = WordRuns(self.engine, prompts, position, method.states)
        contrast = choose_contrast(word.clues(method.contrast), runs, design, seed)
        if method.given is None:
            fits = fit_subspaces(runs, design, contrast, method.subspace, seed, journal)
        else:
            fits = given_subspace(runs, design, method.given, seed)
        patcher = Patcher(runs, design, contrast, fits, detail=method.detail, seed=seed)
        measured = patcher.measure(journal, method.subspace, label)
        del patcher  # It holds whole distributions.
        runs.forget()

        evidence = estimate(design, measured, seed), self._geometry(word, runs)
        found = tables.judged(word, *evidence, contrast, self.engine.anatomy.n_layers)
        found |= tables.described(word, contrast, measured, self._spell)
        caveats = list(_caveats(word, contrast, measured, self._spell))
        if states := self._placebo_states(found["verdicts"]):
            first = torch.tensor([use.first for use in word.uses])
            placebos = Placebos(runs, first, states, design, contrast, method.subspace)
            effects = placebos.effects(method.placebos, journal)
            found |= tables.with_placebos(found["verdicts"], states, effects)
        if self._wiring is not None:
            state = traced_state(method.components, found["verdicts"])
            if state is None:
                caveats.append(f"No state has an effect for {word.name!r} to trace to components.")
            else:
                bases = fits.sense[method.states.index(state), 0]
                found["components"] = component_table(
                    self._wiring, runs, design, contrast, state, bases, journal, method.subspace
                )
        directions = [
            fit_direction(word.name, state, basis, states, design.sense, word.senses)
            for state, basis, states in zip(method.states, fits.whole, runs.states, strict=True)
        ]
        caveats += self.engine.precision_caveats(runs.outputs, float(measured.gaps[:, 0].mean()))
        named = {name: t.assign(word=word.name)[["word", *t.columns]] for name, t in found.items()}
        return WordResult(named, directions, caveats)

    def _placebo_states(self, verdicts: pd.DataFrame) -> list[int]:
        """The middle is fixed beforehand: the word's best state would favour the word."""
        if not self._method.placebos:
            return []
        if self._method.placebos_everywhere:
            return list(self._method.states)
        driving = verdicts.state[(verdicts.verdict == DRIVES) & ~verdicts.by_construction].tolist()
        return sorted(driving, key=lambda s: (abs(s - self.engine.anatomy.n_layers / 2), s))[:1]

    def _geometry(self, word: Word, runs: WordRuns) -> pd.DataFrame:
        """Each state's separation, and how well it can be decoded."""
        method, sense = self._method, word.design.sense
        apart = separation_with_interval(
            runs.states, sense.tolist(), word.group.tolist(), seed=method.seed
        )
        accuracy = (
            [held_out_accuracy(s, word.design) for s in runs.states] if method.detail else np.nan
        )
        chance = int(sense.bincount().max()) / len(sense)
        return apart.assign(state=method.states, accuracy=accuracy, accuracy_chance=chance)


def _caveats(
    word: Word, contrast: Contrast, measured: PairEffects, spell: Callable[[int], str]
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
