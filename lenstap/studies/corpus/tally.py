"""A long stream through probes: shared among ranks, and saved as it goes."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from lenstap.core import ranks
from lenstap.core.errors import warn
from lenstap.interventions.engine.journal import write_arrays
from lenstap.probes.probe import Probe
from lenstap.probes.totals import Within

Unit = TypeVar("Unit")

#: Seconds between saves, at least.
SAVE_EVERY = 5.0
# The work between saves lasts this many times as long as a save.
_WORK_PER_SAVE = 20
# Ranks meet after this many units each, to see whether it is time to save.
_UNITS_BETWEEN_MEETINGS = 8


class Tally:
    """Deals out units and saves the probes, on the first rank, so any number can resume."""

    def __init__(self, probes: list[Probe], file: Path | None, *, split_ranks: bool) -> None:
        self._probes, self._file = probes, file
        self._rank, self._n_ranks = (ranks.rank(), ranks.world_size()) if split_ranks else (0, 1)
        self._share = ranks.company.get().share() if split_ranks else ranks.Share(0, 1)
        self._due = time.monotonic() + SAVE_EVERY

    def own_share(self, units: Iterable[Unit]) -> Iterator[Unit]:
        """The units that this rank has yet to show to the probes, each before it takes the next."""
        saved = self._as_on_first_rank(self._restore())
        period = 1 if self._n_ranks == 1 else _UNITS_BETWEEN_MEETINGS * self._n_ranks
        done = 0
        for done, unit in enumerate(units, 1):
            if done <= saved:
                continue
            if (done - 1) % self._share.out_of == self._share.number:
                yield unit
            if done % period == 0 and self._as_on_first_rank(time.monotonic() >= self._due):
                saved = self._save(done)
        if done > saved:
            self._save(done)

    def whole(self) -> list[Probe]:
        """The probes with every rank's share."""
        return [p if self._n_ranks == 1 else p.merged_across_ranks() for p in self._probes]

    def _as_on_first_rank(self, value: int) -> int:
        return value if self._n_ranks == 1 else ranks.gather(value)[0]

    def _restore(self) -> int:
        if self._rank or self._file is None or not self._file.exists():
            return 0
        try:
            with self._file.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                for number, probe in enumerate(self._probes):
                    probe.load_state_dict(Within(arrays, f"probe{number}."))
                return int(arrays["done"])
        except Exception:  # The archive has checksums, and damage shows as any of several errors.
            warn(f"{self._file} cannot be used, so its part of the corpus is read again")
            for probe in self._probes:
                probe.reset()
            return 0

    def _save(self, done: int) -> int:
        if self._file is None:
            return done
        started, arrays = time.monotonic(), {"done": np.array(done)}
        for number, probe in enumerate(self._probes):
            if self._n_ranks > 1:
                probe.hand_to_first_rank()
            arrays |= {f"probe{number}.{name}": array for name, array in probe.arrays().items()}
        if self._rank == 0:
            write_arrays(self._file, arrays)
        now = time.monotonic()
        self._due = now + max(SAVE_EVERY, _WORK_PER_SAVE * (now - started))
        return done
