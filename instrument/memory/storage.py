"""Memory from the storages of real tensors, on any device. Each is followed until it is freed."""

import time
import weakref
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from lenstap.instrument.memory.holdings import dense_tensors, storage_key
from lenstap.instrument.memory.layers import OWN
from lenstap.instrument.memory.meter import Reading, Readings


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
            readings[device] = Reading(a.level, a.peak, a.own, a.own_peak, a.total_peak, None, now)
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
