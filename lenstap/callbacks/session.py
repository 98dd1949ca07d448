"""What the callbacks share: a watch that lasts one training run, and numbers to log."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import pandas as pd
from torch import nn

from lenstap.core.errors import InputError, warn
from lenstap.instrument.forwarding import Forwarding
from lenstap.instrument.observer import Batch, Observer
from lenstap.instrument.watch.watch import Watch, watch
from lenstap.probes.half_life import HalfLife
from lenstap.probes.probe import Probe
from lenstap.probes.totals import Arrays
from lenstap.studies.tracking import CAUSAL_METRICS, METRICS, DriftTracker

Scalars = dict[str, float]
#: The state of each probe, and the tracker's table.
Measured = tuple[list[Arrays], pd.DataFrame | None]


class _Logged(Forwarding):
    """Keeps the training batches since the last log apart, then adds them to the user's probe."""

    def __init__(self, probe: Probe, name: str) -> None:
        self.probe, self.recent, self.name = probe, probe.empty(), name
        self.in_training_step = False

    def inner(self) -> Iterable[Observer]:
        return self.probe, self.recent

    def receivers(self, batch: Batch) -> Iterable[tuple[Observer, Batch]]:
        return [(self.recent if self.in_training_step else self.probe, batch)]

    def close(self) -> None:
        self._hand_over()
        super().close()

    def scalars(self) -> Scalars:
        table = self.recent.merged_across_ranks().compute().dropna(subset="site")
        self._hand_over()
        scalars: Scalars = {}
        for metric, rows in table.groupby("metric") if "metric" in table else [(None, table)]:
            name = self.name if metric is None else f"{self.name}_{metric}"
            places = rows["state"].astype(object).where(rows["state"].notna(), rows["site"])
            scalars |= _by_place(name, places, rows[self.probe.headline])
        return scalars

    def _hand_over(self) -> None:
        self.probe.merge(self.recent)
        self.recent.reset()


class Session:
    """Watches one training run, and turns its probes and tracker into numbers to log.

    Every rank calls every method, since probes are merged across ranks to be logged.
    """

    def __init__(
        self, observers: Iterable[Observer], tracker: DriftTracker | None, options: dict[str, Any]
    ) -> None:
        self._given = tuple(observers)
        self._observers = list(_with_logging(self._given))
        if not self._observers and tracker is None:
            raise InputError("the callback needs observers, such as lt.Identity(), or a tracker")
        self._logged = [observer for observer in self._observers if isinstance(observer, _Logged)]
        self._tracker, self._options = tracker, options
        self._watch: Watch | None = None
        self._stack = ExitStack()

    def begin(self, model: nn.Module) -> None:
        self.end()
        if self._observers:
            # A second run of the same trainer goes on counting.
            resumed: dict[str, Any] = (
                {} if self._watch is None else {"first_step": self._watch.step}
            )
            self._watch = watch(model, *self._observers, **(self._options | resumed))
            self._stack.enter_context(self._watch)

    def end(self, error: BaseException | None = None) -> None:
        self._stack.__exit__(None if error is None else type(error), error, None)

    @property
    def watch(self) -> Watch:
        if self._watch is None:
            raise InputError("there is no watch before training begins, or without observers")
        return self._watch

    def mark_training_step(self, inside: bool) -> None:
        """Say whether a training step is running. Only such steps enter the logged curves."""
        for logged in self._logged:
            logged.in_training_step = inside

    def recent(self) -> Scalars:
        """Each probe's headline by state, over the training batches since the last call."""
        return {k: v for logged in self._logged for k, v in self.attempt(logged.scalars).items()}

    def tracked(self, step: int) -> Scalars:
        """The tracker's measures, averaged over words, if it is due."""

        def scalars() -> Scalars:
            table = None if self._tracker is None else self._tracker.update(step)
            if table is None:
                return {}
            names = [name for name in METRICS + CAUSAL_METRICS if name in table]
            means = table.groupby("state")[names].mean()
            named = (_by_place(f"tracked_{name}", means.index, means[name]) for name in names)
            return {key: value for scalars in named for key, value in scalars.items()}

        return self.attempt(scalars)

    @property
    def probes(self) -> list[Probe]:
        return [observer for observer in self._given if isinstance(observer, Probe)]

    @property
    def others(self) -> list[Observer]:
        return [observer for observer in self._given if not isinstance(observer, Probe)]

    def measured(self) -> Measured:
        """What all ranks have measured, for `receive` in another process."""
        states = [probe.merged_across_ranks().state_dict() for probe in self.probes]
        return states, None if self._tracker is None else self._tracker.compute()

    def receive(self, measured: Measured) -> None:
        states, table = measured
        for probe, arrays in zip(self.probes, states, strict=True):
            probe.merge(probe.empty().load_state_dict(arrays))
        if self._tracker is not None and table is not None:
            self._tracker.merge(table)

    def attempt(self, scalars: Callable[[], Scalars | None]) -> Scalars:
        """Call `scalars`. With on_error="warn", a failure is a warning and gives nothing."""
        try:
            return scalars() or {}
        except Exception as error:
            if self._options.get("on_error") != "warn":
                raise
            warn(f"a measure could not be logged: {error}")
            return {}


def _with_logging(observers: Iterable[Observer]) -> Iterator[Observer]:
    """Wrap for logging the probes that give one number for each state, or state and metric."""
    uses: Counter[str] = Counter()
    for each in observers:
        if isinstance(each, Probe) and each.columns and set(each.key_columns) <= {"metric"}:
            name = "half_life_share" if isinstance(each, HalfLife) else each.headline
            uses[name] += 1
            yield _Logged(each, name if uses[name] == 1 else f"{name}_{uses[name]}")
        else:
            yield each


def _by_place(name: str, places: Iterable[int | str], values: Iterable[float]) -> Scalars:
    labels = (place if isinstance(place, str) else f"state_{place:02d}" for place in places)
    pairs = zip(labels, values, strict=True)
    return {f"lenstap/{name}/{label}": float(v) for label, v in pairs if math.isfinite(v)}
