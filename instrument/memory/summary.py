"""Folds the readings of each step into tables whose size does not depend on the number of steps."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import pandas as pd
import torch

from lenstap.instrument.memory.holdings import BUFFERS, GRADIENTS, HOLDINGS, OPTIMIZER_STATE
from lenstap.instrument.memory.layers import (
    BACKWARD,
    FORWARD,
    LOSS,
    OTHER,
    OWN,
    PHASES,
    RECOMPUTE,
    LayerPhase,
)
from lenstap.instrument.memory.meter import Meter, MeterReading, Readings

_LEAST_RISES = 3
# A list of logged losses grows too, by a few bytes a step.
_LEAST_MEAN_RISE = 1024


@dataclass
class Trend:
    """How the bytes that outlive their step have risen since they last fell."""

    rises: int = 0
    grown: int = 0
    _all: int = 0
    _old: int = 0

    def update(self, all_bytes: int, old_bytes: int, *, same_shape: bool) -> None:
        """`old_bytes` leaves out the last step's, whose outputs the loop may rightly still hold.

        Those cancel between steps of one shape. Counting them then finds a leak that is made
        anew in every step, such as a tensor that is concatenated to.
        """
        change = all_bytes - self._all if same_shape else old_bytes - self._old
        self._all, self._old = all_bytes, old_bytes
        if change < 0:
            self.rises = self.grown = 0
        elif change > 0:
            self.rises, self.grown = self.rises + 1, self.grown + change

    @property
    def is_growing(self) -> bool:
        return self.rises >= _LEAST_RISES and self.grown >= self.rises * _LEAST_MEAN_RISE


_SIZES = (*HOLDINGS, "peak_bytes", "retained_bytes")
_COLUMNS = ("layer", "phase", "device", "source", *_SIZES, "seconds", "steps")
_TOTALS = ("device", "source", "peak_bytes", "reserved_bytes", "step", "layer", "phase")
_TIMELINE = ("step", "device", "source", "layer", "phase", "start", "seconds")
_LEVELS = ("entry_bytes", "highest_bytes", "exit_bytes", "reserved_bytes")


@dataclass(eq=False)
class StepRecord:
    number: int
    #: Each set of readings, and the place that runs from then on. None is a pause.
    marks: list[tuple[Readings, LayerPhase | None]] = field(default_factory=list)
    #: Bytes by layer and kind of holding.
    held: Counter[tuple[str, str]] = field(default_factory=Counter)
    failed: bool = False


class _Span(NamedTuple):
    place: LayerPhase
    start: MeterReading
    end: MeterReading
    seconds: float


@dataclass
class _Visit:
    """A layer's level, relative to where it stood on entry."""

    level: int = 0
    peak: int = 0


@dataclass
class Summary:
    source: str
    #: Every layer in order, and the device that it is measured on.
    devices: dict[str, torch.device]
    parents: dict[str, str]
    steps: int = 0
    trends: dict[str, Trend] = field(default_factory=dict)
    _rows: dict[LayerPhase, Counter[str]] = field(default_factory=dict)
    _seconds: dict[LayerPhase, float] = field(default_factory=dict)
    _held: Counter[tuple[str, str]] = field(default_factory=Counter)
    _totals: dict[torch.device, dict[str, Any]] = field(default_factory=dict)
    _timeline: list[tuple[Any, ...]] = field(default_factory=list)
    _timeline_rank: tuple[bool, int] = (False, 0)

    def add(self, record: StepRecord, meter: Meter) -> None:
        self.steps += 1
        self._held |= record.held
        timeline, highest = [], 0
        for device in meter.devices:
            spans = _spans(record, device, meter)
            self._add_rows(spans, device)
            self._add_totals(spans, device, record.number)
            clock = 0.0
            for place, start, end, seconds in spans:
                levels = (
                    start.level + start.own,
                    end.total_peak,
                    end.level + end.own,
                    end.reserved,
                )
                about = (record.number, str(device), self.source, *place)
                timeline.append((*about, clock, seconds, *levels))
                clock += seconds
                highest = max(highest, end.total_peak)
        if (record.failed, highest) >= self._timeline_rank:
            self._timeline, self._timeline_rank = timeline, (record.failed, highest)

    def _add_rows(self, spans: list[_Span], device: torch.device) -> None:
        rows: dict[LayerPhase, Counter[str]] = {}
        visits: dict[LayerPhase, _Visit] = {}
        for place, start, end, seconds in spans:
            if self.devices[place.layer] == device or place.layer == OWN:
                row = rows.setdefault(place, Counter())
                if self.devices[place.layer] == device:
                    self._seconds[place] = self._seconds.get(place, 0.0) + seconds
                if place.layer == OWN:
                    row["peak_bytes"] = max(row["peak_bytes"], end.own_peak - start.own)
                    row[BUFFERS] = max(row[BUFFERS], end.own)
                    row["retained_bytes"] += end.own - start.own
                    continue
                row["retained_bytes"] += end.level - start.level
            visits = {at: visits.get(at) or _Visit() for at in self._enclosing(place, visits)}
            for at, visit in visits.items():
                visit.peak = max(visit.peak, visit.level + end.peak - start.level)
                visit.level += end.level - start.level
                if self.devices[at.layer] == device:
                    row = rows.setdefault(at, Counter())
                    row["peak_bytes"] = max(row["peak_bytes"], visit.peak)
        for place, row in rows.items():
            most = self._rows.setdefault(place, Counter(row))
            most.update(steps=int(self.devices[place.layer] == device))
            for column, value in row.items():
                most[column] = max(most[column], value)

    def _enclosing(
        self, place: LayerPhase, visiting: Mapping[LayerPhase, _Visit]
    ) -> list[LayerPhase]:
        """A block's peak covers its parts, and its backward covers its recomputation."""
        layers = [place.layer, *filter(None, [self.parents.get(place.layer)])]
        places = [LayerPhase(layer, place.phase) for layer in layers]
        if place.phase == RECOMPUTE:
            places += [at for layer in layers if (at := LayerPhase(layer, BACKWARD)) in visiting]
        return places

    def _add_totals(self, spans: list[_Span], device: torch.device, step: int) -> None:
        for place, _, end, _ in spans:
            total = self._totals.setdefault(device, {"device": str(device), "source": self.source})
            if end.total_peak > total.get("peak_bytes", -1):
                total |= {"peak_bytes": end.total_peak, "step": step, **place._asdict()}
            if end.reserved is not None:
                total["reserved_bytes"] = max(total.get("reserved_bytes", 0), end.reserved)

    def table(self) -> pd.DataFrame:
        rows = {place: Counter(row) for place, row in self._rows.items()}
        # Each byte stands in one row, so that the columns add up.
        for (layer, kind), nbytes in self._held.items():
            place = LayerPhase(layer, BACKWARD)
            if kind not in (GRADIENTS, OPTIMIZER_STATE) or place not in rows:
                place = LayerPhase(layer, FORWARD)
            rows.setdefault(place, Counter())[kind] = nbytes
        order = {layer: index for index, layer in enumerate(self.devices)}
        lines, flagged = [], set()
        for place in sorted(rows, key=lambda at: (PHASES.index(at.phase), order[at.layer])):
            row = rows[place]
            if place.layer in (LOSS, OTHER) and not any(row[size] > 0 for size in _SIZES):
                continue
            trend = self.trends.get(place.layer, Trend())
            grown = trend.grown if trend.is_growing and place.layer not in flagged else 0
            flagged.add(place.layer)
            seconds = self._seconds.get(place, 0.0) / max(row["steps"], 1)
            about = (*place, str(self.devices[place.layer]), self.source)
            sizes = (row[size] for size in _SIZES)
            lines.append((*about, *sizes, seconds, row["steps"], trend.is_growing, grown))
        return pd.DataFrame(lines, columns=[*_COLUMNS, "growing", "growth_bytes"])

    def totals(self) -> pd.DataFrame:
        frame = pd.DataFrame(list(self._totals.values()), columns=list(_TOTALS))
        return frame.astype({"reserved_bytes": "Int64"})

    def timeline(self) -> pd.DataFrame:
        frame = pd.DataFrame(self._timeline, columns=[*_TIMELINE, *_LEVELS])
        return frame.astype({"reserved_bytes": "Int64"})


def _spans(record: StepRecord, device: torch.device, meter: Meter) -> list[_Span]:
    return [
        _Span(place, a[device], b[device], meter.seconds(a[device].stamp, b[device].stamp))
        for (a, place), (b, _) in pairwise(record.marks)
        if place is not None
    ]
