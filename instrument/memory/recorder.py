"""Takes the readings of each profiled step, and hands finished steps to the summary."""

import copy
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from lenstap.core.errors import InputError, LenstapError, warn
from lenstap.core.units import format_size
from lenstap.instrument.memory.dispatch import Allocations
from lenstap.instrument.memory.holdings import Holding, count, dense_tensors
from lenstap.instrument.memory.layers import EMBEDDING, FORWARD, LOSS, OWN, LayerPhase, Layers
from lenstap.instrument.memory.meter import AllocatorMeter, Meter, StorageMeter
from lenstap.instrument.memory.summary import StepRecord, Summary, Trend


def meter_for(devices: Iterable[torch.device], source: str) -> Meter:
    devices = list(dict.fromkeys(devices))
    cards = [device for device in devices if device.type == "cuda"]
    if source == "allocator" and not cards:
        raise InputError(f"source='allocator' needs a model on CUDA; this one is on {devices[0]}")
    return AllocatorMeter(cards) if cards and source != "storage" else StorageMeter(devices)


class StepRecorder:
    def __init__(self, layers: Layers, source: str, on_error: Callable[[Exception], None]) -> None:
        self._layers, self._source, self._on_error = layers, source, on_error
        self._measure_at(layers.devices())
        self.record: StepRecord | None = None
        #: None while the step is paused.
        self.place: LayerPhase | None = None
        self._unfinished: deque[StepRecord] = deque()
        self._shapes: deque[object] = deque(maxlen=2)
        self._allocator_trend = Trend()
        self._leaks: set[str] = set()

    def _measure_at(self, homes: dict[str, torch.device]) -> None:
        layers = self._layers
        self.meter = meter = meter_for(homes.values(), self._source)
        # The allocator cannot say whose memory grows, so then storages are followed beside it.
        self._storages = meter if isinstance(meter, StorageMeter) else StorageMeter(meter.devices)
        self._allocations = Allocations(self._storages, self._on_error)
        homes = {name: device for name, device in homes.items() if device in meter.devices}
        homes[LOSS] = [*homes.values()][-1]
        self.devices = {name: homes.get(name, meter.devices[0]) for name in layers.names}
        self.summary = Summary(meter.source, self.devices, layers.parents)

    def _follow_model(self) -> None:
        """Lightning and Accelerate move the model to its device after the watch has begun."""
        homes = self._layers.devices()
        if not self._shapes:
            self._measure_at(homes)
        elif set(homes.values()).isdisjoint(self.meter.devices):
            raise LenstapError(f"the model has left {self.meter.devices[0]}")

    @property
    def follows_storages(self) -> bool:
        return self.meter is self._storages or self._allocator_trend.is_growing

    def begin(self, number: int, shape: object, holdings: list[Holding]) -> None:
        """`holdings` is all that rightly lives from step to step."""
        self.end()
        self._follow_model()
        self.adopt(holdings)
        survivors = self._storages.survivors()
        self.meter.restart()
        if self.meter is not self._storages:
            self._storages.restart()
        self.record = StepRecord(number, held=count(holdings))
        self.move(LayerPhase(EMBEDDING, FORWARD))
        self._look_for_growth(self.record, survivors)
        self._shapes.append(shape)

    def adopt(self, holdings: Iterable[Holding]) -> None:
        if self.follows_storages:
            self._storages.adopt([value for _, _, value in holdings])

    def hold(self, holdings: Iterable[Holding]) -> None:
        if self.record is not None:
            self.record.held |= count(holdings)

    def move(self, place: LayerPhase | None) -> None:
        if self.record is not None and place != self.place:
            owner = None if place is None else place.layer
            self.record.marks.append((self.meter.read(owner), place))
            if self.meter is not self._storages and self.follows_storages:
                self._storages.read(owner)
            self.place = place

    def switch(self) -> None:
        """Follow operators exactly while a place runs. Not to be called from inside one."""
        if self.place is not None and self.follows_storages:
            self._allocations.switch_on()
        else:
            self._allocations.switch_off()

    def leave_forward(self) -> bool:
        """Whether what follows can still be measured."""
        return self._allocations.leave_forward() or self.meter is not self._storages

    def saw_being_made(self, value: object) -> bool:
        is_only_source = self.meter is self._storages
        return not is_only_source or all(map(self._storages.knows, dense_tensors(value)))

    def end(self) -> None:
        self.move(None)
        if self.record is not None:
            self._unfinished.append(self.record)
            self.record = None
        # A GPU lags behind the loop. Its steps wait here until their times can be read for free.
        while self._unfinished and self._has_passed(self._unfinished[0]):
            self.summary.add(self._unfinished.popleft(), self.meter)

    def snapshot(self) -> Summary:
        """With the step in progress, and those that the device is still working on."""
        summary, records = copy.deepcopy(self.summary), list(self._unfinished)
        if self.record is not None:
            place = self.place
            self.move(None)
            records.append(replace(self.record, marks=list(self.record.marks)))
            self.move(place)
        for record in records:
            summary.add(record, self.meter)
        return summary

    def _has_passed(self, record: StepRecord) -> bool:
        return all(self.meter.has_passed(last.stamp) for last in record.marks[-1][0].values())

    def _look_for_growth(self, record: StepRecord, survivors: dict[str, tuple[int, int]]) -> None:
        if self.meter is not self._storages:
            spare = sum(r.level for r in record.marks[0][0].values()) - record.held.total()
            self._allocator_trend.update(spare, spare, same_shape=True)
        same_shape = all(shape == self._shapes[0] for shape in self._shapes)
        for layer, (all_bytes, old_bytes) in survivors.items():
            if layer == OWN:  # Capture's queue grows too, up to its bound.
                continue
            trend = self.summary.trends.setdefault(layer, Trend())
            trend.update(all_bytes, old_bytes, same_shape=same_shape)
            if trend.is_growing and layer not in self._leaks:
                self._leaks.add(layer)
                if len(self._leaks) == 1:
                    warn(
                        f"memory allocated in {layer} keeps growing: {format_size(trend.grown)} "
                        f"over {trend.rises} profiled steps; see `growing` in Memory.compute()"
                    )
