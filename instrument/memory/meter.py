"""What a source of memory figures must give."""

from typing import Any, NamedTuple, Protocol

import torch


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
