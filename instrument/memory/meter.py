"""The two sources of memory figures: the CUDA allocator, and the storages of real tensors."""

import time
import weakref
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lenstap.instrument.memory.holdings import dense_tensors, storage_key
from lenstap.instrument.memory.layers import OWN


class MeterReading(NamedTuple):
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


Readings = dict[torch.device, MeterReading]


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

    def _read(self, device: torch.device) -> MeterReading:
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
        return MeterReading(now - own, peak - own_peak, own, own_peak, peak, reserved, stamp)

    def has_passed(self, stamp: Any) -> bool:
        return bool(stamp.query())

    def seconds(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


@dataclass(slots=True)
class _Account:
    level: int = 0
    peak: int = 0
    own: int = 0
    own_peak: int = 0
    total_peak: int = 0


class _Entry(weakref.ref[torch.UntypedStorage]):
    __slots__ = ("account", "generation", "key", "nbytes", "owner")
    account: _Account
    generation: int
    key: int
    nbytes: int
    #: None for parameters and the like, which are expected to outlive a step.
    owner: str | None


class StorageMeter:
    """Follows each storage, on any device, until it is freed."""

    source = "storage"

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = tuple(devices)
        self._accounts = {device: _Account() for device in self.devices}
        self._entries: dict[int, _Entry] = {}
        # Any thread may free a tensor, at any moment, so frees queue up and are booked later.
        self._freed: deque[_Entry] = deque()
        self._owner: str | None = None
        self._generation = 0
        self._alive = Counter[str | None]()
        self._young = Counter[str | None]()

    def allocated(self, tensor: Tensor) -> None:
        """An operator has made this tensor."""
        self._book_frees()
        if storage_key(tensor) not in self._entries:
            self._follow(tensor, self._owner)

    def written(self, tensor: Tensor) -> None:
        """An operator has written to this tensor, and may have resized it."""
        self._book_frees()
        storage = tensor.untyped_storage()
        if (entry := self._entries.get(id(storage))) is not None:
            self._book(entry, storage.nbytes() - entry.nbytes)

    def adopt(self, value: object) -> None:
        """Count tensors that were made unseen, and stop holding any layer answerable for them."""
        self._book_frees()
        for tensor in dense_tensors(value):
            entry = self._entries.get(storage_key(tensor))
            if entry is None:
                self._follow(tensor, None)
            elif entry.owner is not None:
                self._book(entry, -entry.nbytes)
                entry.owner = None
                self._book(entry, tensor.untyped_storage().nbytes())

    def knows(self, tensor: Tensor) -> bool:
        self._book_frees()
        return tensor.device not in self._accounts or storage_key(tensor) in self._entries

    def survivors(self) -> dict[str, tuple[int, int]]:
        """By layer, the bytes still alive: all of them, and those older than the last step."""
        self._book_frees()
        return {k: (n, n - self._young[k]) for k, n in self._alive.items() if k is not None}

    def restart(self) -> None:
        self._generation += 1
        self._young.clear()

    def read(self, owner: str | None) -> Readings:
        self._book_frees()
        self._owner, now, readings = owner, time.perf_counter(), {}
        for device, a in self._accounts.items():
            readings[device] = MeterReading(
                a.level, a.peak, a.own, a.own_peak, a.total_peak, None, now
            )
            a.peak, a.own_peak, a.total_peak = a.level, a.own, a.level + a.own
        return readings

    def has_passed(self, stamp: float) -> bool:
        return True

    def seconds(self, start: float, end: float) -> float:
        return end - start

    def _follow(self, tensor: Tensor, owner: str | None) -> None:
        if (account := self._accounts.get(tensor.device)) is None:
            return
        storage = tensor.untyped_storage()
        entry = _Entry(storage, self._freed.append)
        entry.account, entry.key, entry.nbytes = account, id(storage), 0
        entry.owner, entry.generation = owner, self._generation
        self._entries[entry.key] = entry
        self._book(entry, storage.nbytes())

    def _book_frees(self) -> None:
        while self._freed:
            entry = self._freed.popleft()
            self._entries.pop(entry.key, None)
            self._book(entry, -entry.nbytes)

    def _book(self, entry: _Entry, change: int) -> None:
        account = entry.account
        entry.nbytes += change
        self._alive[entry.owner] += change
        if entry.generation == self._generation:
            self._young[entry.owner] += change
        if entry.owner == OWN:
            account.own += change
            account.own_peak = max(account.own_peak, account.own)
        else:
            account.level += change
            account.peak = max(account.peak, account.level)
        account.total_peak = max(account.total_peak, account.level + account.own)
