"""The background thread that turns steps into sealed shards."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from lenstap.instrument.store.array_file import Contents
from lenstap.instrument.store.format import Array, Spec
from lenstap.instrument.store.shelf import Shelf
from lenstap.instrument.store.staging import StagedStep


@dataclass(frozen=True)
class Tail:
    """The most that may be finished and not yet sealed. One step always fits."""

    nbytes: float
    seconds: float


@dataclass
class _Unsealed:
    """Whole steps, whose arrays have the same names and dtypes."""

    steps: list[dict[str, Array]] = field(default_factory=list)
    nbytes: int = 0

    def accepts(self, arrays: dict[str, Array]) -> bool:
        first = self.steps[0] if self.steps else arrays
        return first.keys() == arrays.keys() and all(
            first[name].dtype == array.dtype for name, array in arrays.items()
        )

    def contents(self) -> Contents:
        contents = {}
        for name, first in self.steps[0].items():
            pieces = [step[name] for step in self.steps]
            contents[Spec(name, first.dtype, (sum(map(len, pieces)), *first.shape[1:]))] = pieces
        return contents


class Writer:
    """Seals a shard at half the tail, so that the loop fills one while the disk takes the other."""

    def __init__(self, shelf: Shelf, tail: Tail, room: float) -> None:
        self._shelf, self._tail, self._room = shelf, tail, room
        #: The first step that did not fit in `room` bytes. No later one is stored.
        self.full_at: int | None = None
        self.failed = False
        self._shard = _Unsealed()
        self._changed = threading.Condition()
        self._queue: list[StagedStep] = []
        self._unsealed_bytes = 0
        self._unsealed_since: deque[float] = deque()
        self._waiting_bytes = 0
        self._closing = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="lenstap-writer", daemon=True)
        self._thread.start()

    def put(self, step: StagedStep) -> None:
        """Returns at once, unless the disk is a whole tail behind."""
        with self._changed:
            self._waiting_bytes = step.nbytes
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self.failed or self._has_room())
            finally:
                self._waiting_bytes = 0
            if not self.failed:
                self._queue.append(step.finish())
                self._unsealed_bytes += step.nbytes
                self._unsealed_since.append(step.finished_at)
                self._changed.notify_all()

    def raise_error(self) -> None:
        """Hand the thread's error to the caller, once."""
        with self._changed:
            error, self._error = self._error, None
        if error is not None:
            raise error

    def close(self) -> None:
        """The thread does the closing, so that it is finished even if this wait is interrupted."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()

    def _has_room(self) -> bool:
        fits = self._unsealed_bytes + self._waiting_bytes <= self._tail.nbytes
        return not self._unsealed_since or (fits and self._age() < self._tail.seconds)

    def _age(self) -> float:
        return time.monotonic() - self._unsealed_since[0] if self._unsealed_since else 0.0

    def _is_due(self) -> bool:
        is_wanted = not self._queue and (self._closing or not self._has_room())
        return bool(self._shard.steps) and (is_wanted or self._age() >= self._tail.seconds / 2)

    def _work(self) -> None:
        try:
            while self._take_turn():
                pass
        except Exception as error:
            self._fail(error)
        with self._changed:
            self._changed.wait_for(lambda: self._closing)
        try:
            self._shelf.close()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """On a full disk the index fails too, and the first failure is the one to tell."""
        with self._changed:
            if not self.failed:
                self._error, self.failed = error, True
            self._queue, self._shard = [], _Unsealed()
            self._changed.notify_all()

    def _take_turn(self) -> bool:
        with self._changed:
            while not (self._queue or self._closing or self._is_due()):
                left = min(self._tail.seconds / 2 - self._age(), threading.TIMEOUT_MAX)
                self._changed.wait(left if self._shard.steps else None)
            steps, self._queue = self._queue, []
            closing = self._closing
        for step in steps:
            self._add(step)
        with self._changed:
            is_due = self._is_due()
        if is_due:
            self._seal()
        return not closing

    def _add(self, step: StagedStep) -> None:
        try:
            arrays = step.land()
        except Exception:
            self._seal()
            raise
        nbytes = sum(array.nbytes for array in arrays.values())
        if nbytes > self._room and self.full_at is None:
            self.full_at = step.number
        if not arrays or self.full_at is not None:
            with self._changed:
                del self._unsealed_since[len(self._shard.steps)]
            self._release(step.nbytes)
            return
        if not self._shard.accepts(arrays):
            self._seal()
        self._room -= nbytes
        self._shard.steps.append(arrays)
        self._shard.nbytes += nbytes
        self._release(step.nbytes - nbytes)
        if self._shard.nbytes >= self._tail.nbytes / 2:
            self._seal()

    def _seal(self) -> None:
        if not self._shard.steps:
            return
        steps = np.concatenate([arrays["steps"] for arrays in self._shard.steps])
        self._shelf.add(steps, self._shard.contents())
        nbytes, n_steps = self._shard.nbytes, len(self._shard.steps)
        with self._changed:
            self._shard = _Unsealed()
            for _ in range(n_steps):
                self._unsealed_since.popleft()
            self._release(nbytes)
        self._shelf.tidy()

    def _release(self, nbytes: int) -> None:
        with self._changed:
            self._unsealed_bytes -= nbytes
            self._changed.notify_all()
