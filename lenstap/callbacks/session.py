"""What the callbacks share: a watch that lasts one training run, and numbers to log."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from lenstap.core.errors import InputError, warn
from lenstap.instrument.observer import Batch, Observer, Source
from lenstap.instrument.watch.watch import Watch, watch
from lenstap.probes.half_life import HalfLife
from lenstap.probes.probe import Probe
from lenstap.studies.tracking import METRICS, DriftTracker

Scalars = dict[str, float]


class _Logged(Observer):
    """Keeps the training batches since the last log apart, then adds them to the user's probe."""

    def __init__(self, probe: Probe, name: str) -> None:
        self.probe, self.recent, self.name = probe, probe.empty(), name
        self.in_training_step = False

    @property
    def _target(self) -> Probe:
        return self.recent if self.in_training_step else self.probe

    def start(self, source: Source) -> None:
        self.probe.start(source)
        self.recent.start(source)

    def begin_step(self, batch: Batch) -> None:
        self._target.begin_step(batch)

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        self._target.update(state, hidden, batch)

    def end_step(self, batch: Batch, complete: bool) -> None:
        self._target.end_step(batch, complete)

    def close(self) -> None:
        self._hand_over()
        self.probe.close()
        self.recent.close()

    def scalars(self) -> Scalars:
        table = self.recent.merged_across_ranks().compute().dropna(subset="state")
        self._hand_over()
        scalars: Scalars = {}
        for metric, rows in table.groupby("metric") if "metric" in table else [(None, table)]:
            name = self.name if metric is None else f"{self.name}_{metric}"
            scalars |= _by_state(name, rows.state, rows[self.probe.headline])
        return scalars

    def _hand_over(self) -> None:
        self.probe.merge(self.recent)
        self.recent.reset()


class Session:
    """Every rank calls every method, since probes are merged across ranks to be logged."""

    def __init__(
        self, observers: Iterable[Observer], tracker: DriftTracker | None, options: dict[str, Any]
    ) -> None:
        self._observers = list(_with_logging(observers))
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
        """Validation batches reach the probes, but not the training curves."""
        for logged in self._logged:
            logged.in_training_step = inside

    def recent(self) -> Scalars:
        """Each probe's headline by state, over the training batches since the last call."""
        return {k: v for logged in self._logged for k, v in self._attempt(logged.scalars).items()}

    def tracked(self, step: int) -> Scalars:
        """The tracker's measures, averaged over words, if it is due."""

        def scalars() -> Scalars:
            table = None if self._tracker is None else self._tracker.update(step)
            if table is None:
                return {}
            means = table.groupby("state")[list(METRICS)].mean()
            named = (_by_state(f"tracked_{name}", means.index, means[name]) for name in METRICS)
            return {key: value for scalars in named for key, value in scalars.items()}

        return self._attempt(scalars)

    def _attempt(self, scalars: Callable[[], Scalars]) -> Scalars:
        try:
            return scalars()
        except Exception as error:
            if self._options.get("on_error") != "warn":
                raise
            warn(f"a measure could not be logged: {error}")
            return {}


def _with_logging(observers: Iterable[Observer]) -> Iterator[Observer]:
    """Probes are logged if they have one number for each state, or for each state and metric."""
    uses: Counter[str] = Counter()
    for each in observers:
        if isinstance(each, Probe) and each.columns and set(each.key_columns) <= {"metric"}:
            name = "half_life_share" if isinstance(each, HalfLife) else each.headline
            uses[name] += 1
            yield _Logged(each, name if uses[name] == 1 else f"{name}_{uses[name]}")
        else:
            yield each


def _by_state(name: str, states: Iterable[int], values: Iterable[float]) -> Scalars:
    pairs = zip(states, values, strict=True)
    return {f"lenstap/{name}/state_{s:02d}": float(v) for s, v in pairs if math.isfinite(v)}
