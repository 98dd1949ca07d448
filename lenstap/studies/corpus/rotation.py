"""The rotation test of a corpus study: maps fitted on most of the texts, and tried on the rest."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.model.running import evaluating
from lenstap.probes.probe import Probe
from lenstap.probes.rotation import CANDIDATES_AT_ONCE, Lexicon, RotationFit, RotationTest
from lenstap.studies.corpus.probes import state_groups
from lenstap.studies.sources import LiveSource, real_slots

_TESTED_SHARE = 0.15
# For each number of a d_model x d_model matrix: a state's sums and maps, and solving for one.
_BYTES_HELD, _BYTES_SOLVING = 36, 96

#: Shows a source to one probe at some states, under a name, and gives the probe back, filled.
Fill = Callable[[LiveSource, Probe, Sequence[int], str], Any]


class Rotation:
    """Splits the texts, then fits and tests the maps. Bad input is refused before any forward."""

    def __init__(self, source: LiveSource, memory_mb: float | None, seed: int) -> None:
        def is_tested(text: object) -> bool:
            """By content, so that copies of a text stay on one side."""
            return zlib.crc32(f"{seed}{text!r}".encode()) < _TESTED_SHARE * 2**32

        self._anatomy, self._seed, width = source.anatomy, seed, source.d_model
        self._fitted = source.part(lambda text: not is_tested(text), 1 - _TESTED_SHARE)
        self._tested = source.part(is_tested, _TESTED_SHARE)
        working = source.slots * (2 * Probe.bytes_per_number * width + 16 * CANDIDATES_AT_ONCE)
        fixed = 24 * source.n_ids + 24 * CANDIDATES_AT_ONCE * width
        fixed += max(working + 24 * width**2, _BYTES_SOLVING * width**2)
        self.groups = state_groups(
            source.states, memory_mb, fixed, _BYTES_HELD * width**2, width, source.slots
        )
        counts = [_counts(part) for part in (self._fitted, self._tested)]
        if min(int(count.sum()) for count in counts) < 2:
            raise InputError(
                f"the rotation is fitted on some texts and tested on about one in "
                f"{math.ceil(1 / _TESTED_SHARE)}, but these leave one side without tokens: give "
                "more texts, as lines or rows"
            )
        with evaluating(self._anatomy):
            self._lexicon = Lexicon.of(self._embed, counts[0], counts[1], seed)
        if len(self._lexicon.centre) != width:
            raise InputError(
                f"the rotation needs embeddings as wide as the states, but {source.name} has "
                f"{len(self._lexicon.centre)} and {width} dimensions"
            )

    def table(self, fill: Fill) -> pd.DataFrame:
        tables = [self._of_states(states, fill) for states in self.groups]
        return pd.concat(tables).assign(n_candidates=len(self._lexicon.candidates))

    def _of_states(self, states: Sequence[int], fill: Fill) -> pd.DataFrame:
        maps = fill(self._fitted, RotationFit(self._lexicon, self._seed), states, "fit").maps()
        tested: Probe = fill(self._tested, RotationTest(self._lexicon, maps), states, "test")
        return tested.compute()

    def _embed(self, ids: Tensor) -> Tensor:
        # Past the module's hooks: a watch would take a call for the model's own.
        rows: Tensor = self._anatomy.embedding.forward(to_device(ids, self._anatomy.device)[None])
        return rows[0]


def _counts(source: LiveSource) -> Tensor:
    """How often each id occurs after position 0. An id that is too large fails when it runs."""
    counts = torch.zeros(source.n_ids, dtype=torch.long)
    for batch in source.batches():
        ids = batch.token_ids[:, 1:][real_slots(batch)[:, 1:]]
        counts += ids.bincount(minlength=source.n_ids)[: source.n_ids]
    return counts
