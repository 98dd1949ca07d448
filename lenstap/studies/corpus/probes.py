"""The probes of a corpus study, and how they fit in a budget of memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lenstap.core.errors import InputError, warn
from lenstap.interventions.engine.execution import MB
from lenstap.probes.anisotropy import Anisotropy, RogueDimensions
from lenstap.probes.baseline import Baseline, Moments
from lenstap.probes.composite import Together
from lenstap.probes.context import Context, SelfSimilarity
from lenstap.probes.explainable_variance import ExplainableVariance
from lenstap.probes.half_life import MAX_VOCABULARY, HalfLife
from lenstap.probes.identity import Identity
from lenstap.probes.intra_sentence import IntraSentence
from lenstap.probes.norms import Norms
from lenstap.probes.probe import Probe
from lenstap.probes.splitting import WithoutSinks
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals

DEFAULT_MEMORY_MB = 2000
HALF_LIFE_BY = ("all", "piece", "frequency", "position")
#: What the probes of one state keep for each of its dimensions: four tables of 1,025 words in
#: float64, two samples of 2,882 vectors in float32, and a few sums.
TABLE_BYTES = 56_000


class Survey(Moments, stackable=True):
    """The first pass: corpus statistics, and whether identity can be measured."""

    def measure(self, tokens: Tokens) -> Totals:
        totals, embedding = super().measure(tokens), tokens.batch.embedding
        lacking = embedding is None or embedding.shape[-1] != tokens.hidden.shape[-1]
        return totals | {"without_embedding": torch.full_like(totals["n"], lacking)}

    @property
    def has_embeddings(self) -> bool:
        return not any(totals["without_embedding"] for totals in self.totals().values())


def by_state(baseline: Baseline, has_embeddings: bool, seed: int) -> dict[str, Probe]:
    """The probes that measure each state by itself."""
    both_ways: dict[str, Probe] = {
        "rogue_dimensions": RogueDimensions(),
        "self_similarity": SelfSimilarity(seed=seed),
        "intra_sentence": IntraSentence(),
        "explainable_variance": ExplainableVariance(seed=seed),
    }
    once: dict[str, Probe] = {"anisotropy": Anisotropy(), "norms": Norms()}
    if has_embeddings:
        both_ways["identity"] = Identity()
        once["context"] = WithoutSinks(Context(baseline=baseline, seed=seed))
    narrowed = {f"{name}_without_sinks": WithoutSinks(p) for name, p in both_ways.items()}
    return once | both_ways | narrowed


def half_lives(tokenizer: Any, threshold: float) -> dict[str, Probe]:
    return {
        f"half_life_{by}": HalfLife(
            threshold=threshold,
            by=None if by == "all" else by,
            tokenizer=tokenizer,
            max_vocabulary=MAX_VOCABULARY if tokenizer is None else len(tokenizer),
        )
        for by in HALF_LIFE_BY
        if by != "piece" or tokenizer is not None
    }


def state_groups(
    states: Sequence[int], memory_mb: float | None, fixed: int, each: int, width: int, slots: int
) -> list[tuple[int, ...]]:
    """The states of each pass, given the bytes that are `fixed` and those for `each` state."""
    budget = MB * (memory_mb or DEFAULT_MEMORY_MB)
    if memory_mb is not None and budget < fixed + each:
        raise InputError(
            f"memory_mb is {memory_mb:g}, but one state of width {width:,} needs "
            f"{math.ceil((fixed + each) / MB):,} MB in batches of {slots:,} tokens"
        )
    count = math.ceil(len(states) / max(1, (budget - fixed) // each))
    if memory_mb is None and count > 1:
        once = math.ceil((fixed + each * len(states)) / MB)
        warn(
            f"the corpus is read {count} times, to keep the probes within {DEFAULT_MEMORY_MB:,} "
            f"MB; with memory_mb={once} (--memory-mb) it is read once, for the same tables"
        )
    return [tuple(group.tolist()) for group in np.array_split(np.array(states), count)]


class Passes:
    """Which states each pass over the corpus measures, so that their tables fit in the budget."""

    def __init__(
        self,
        states: Sequence[int],
        d_model: int,
        slots: int,
        tokenizer: Any,
        memory_mb: float | None,
    ) -> None:
        vocabulary = MAX_VOCABULARY if tokenizer is None else len(tokenizer)
        # The half-lives of each token id, and a step's embeddings.
        fixed = 8 * vocabulary * (max(states) + 2) + 4 * slots * d_model
        tables, working = TABLE_BYTES * d_model, Probe.bytes_per_number * slots * d_model
        fixed += tables  # Those of one step, until they are added to the totals.
        self.groups = state_groups(states, memory_mb, fixed + working, tables, d_model, slots)
        budget = MB * (memory_mb or DEFAULT_MEMORY_MB)
        self.working_bytes = int(budget - fixed - tables * len(self.groups[0]))
        self._states = tuple(states)

    def audiences(
        self, each_state: dict[str, Probe], all_states: dict[str, Probe]
    ) -> Iterator[list[tuple[Together, tuple[int, ...]]]]:
        """For each pass, new probes with the states to show them."""
        if len(self.groups) == 1:
            yield [(self._together(each_state | all_states), self._states)]
            return
        for group in self.groups:
            # The last pass runs the whole model anyway.
            rides = all_states and group == self.groups[-1]
            riders = [(self._together(all_states, stacks=False), self._states)] if rides else []
            yield [(self._together(each_state), group), *riders]

    def _together(self, probes: dict[str, Probe], stacks: bool = True) -> Together:
        together = Together(probes)
        together.working_bytes = self.working_bytes if stacks else 0
        return together
