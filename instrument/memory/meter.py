"""What a source of memory figures must give, and the one that reads the CUDA allocator."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch

from lenstap.instrument.memory.layers import OWN


class Reading(NamedTuple):
    """One device at one moment. Peaks are since the previous reading."""

    #: Without lenstap's own buffers.
    level: int
    peak: int
    #: lenstap's own buffers.
    own: int
    own_peak: int
    total_peak: int
    reserved: int | None
    stamp: Any


Readings = dict[torch.device, Reading]


class Meter(Protocol):
    source: str
    devices: tuple[torch.device, ...]

    def restart(self) -> None:
        """A step is about to begin."""

    def read(self, owner: str | None) -> Readings:
        """Read every device. What is allocated from here on is `owner`'s."""

    def has_passed(self, stamp: Any) -> bool:
        """Whether `seconds` could answer without waiting for the device."""

    def seconds(self, start: Any, end: Any) -> float: ...


class AllocatorMeter:
    """Resets torch's peak counters at each reading: they are the only view of short-lived buffers.

    The allocator knows no owners, so lenstap's own share is the rise while its code runs.
    """

    source = "allocator"

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = tuple(devices)
        self._owner: str | None = None
        self._allocated = dict.fromkeys(self.devices, 0)
        self._own = dict.fromkeys(self.devices, 0)

    def restart(self) -> None:
        # The writer thread frees buffers unseen, so the share would otherwise only ever rise.
        self._own = dict.fromkeys(self.devices, 0)
        self._owner = None

    def read(self, owner: str | None) -> Readings:
        readings = {device: self._read(device) for device in self.devices}
        self._owner = owner
        return readings

    def _read(self, device: torch.device) -> Reading:
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        torch.cuda.reset_peak_memory_stats(device)
        stamp = torch.cuda.Event(enable_timing=True)
        stamp.record(torch.cuda.current_stream(device))

        now, peak = (stats["allocated_bytes"]["all"][key] for key in ("current", "peak"))
        own = own_peak = self._own[device]
        if self._owner == OWN:
            level = self._allocated[device] - own
            own, own_peak = max(now - level, 0), peak - level
        self._allocated[device], self._own[device] = now, own
        reserved = stats["reserved_bytes"]["all"]["peak"]
        return Reading(now - own, peak - own_peak, own, own_peak, peak, reserved, stamp)

    def has_passed(self, stamp: Any) -> bool:
        return bool(stamp.query())

    def seconds(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000
