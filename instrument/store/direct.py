"""Sequential writes that go round the page cache where the file system allows it.

Filling the page cache costs far more processor time than a copy does, and evicts the user's data.
"""

import errno
import mmap
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from lenstap.instrument.store.format import Array

_STAGE_BYTES = 16 << 20
_ALIGNMENT = 4096


def new_stage() -> Array:
    """A page-aligned buffer, which one `DirectWriter` after another can use."""
    return np.frombuffer(mmap.mmap(-1, _STAGE_BYTES), np.uint8)


class DirectWriter:
    """Gathers bytes in one half of an aligned buffer while the other half goes to the disk.

    Neither the copy nor the write holds the GIL.
    """

    def __init__(self, descriptor: int, stage: Array) -> None:
        self._descriptor, self._filled = descriptor, 0
        self._filling, self._spare = np.split(stage, 2)
        self._direct = _set_direct(descriptor, True)
        self._sender = ThreadPoolExecutor(1, "lenstap-disk")
        self._sending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._sender.shutdown()
        if error_type is None:
            self._wait()
            aligned = self._filled - self._filled % _ALIGNMENT
            self._send(self._filling[:aligned])
            self._stop_direct()
            self._send(self._filling[aligned : self._filled])

    def write(self, data: Array) -> None:
        while len(data):
            size = min(len(data), len(self._filling) - self._filled)
            self._filling[self._filled : self._filled + size] = data[:size]
            self._filled, data = self._filled + size, data[size:]
            if self._filled == len(self._filling):
                self._swap()

    def _swap(self) -> None:
        self._wait()
        try:
            self._sending = self._sender.submit(self._send, self._filling)
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            self._sender.shutdown(cancel_futures=True)
            self._send(self._filling)
        self._filling, self._spare, self._filled = self._spare, self._filling, 0

    def _wait(self) -> None:
        if self._sending is not None:
            self._sending.result()

    def _send(self, data: Array) -> None:
        while len(data):
            try:
                data = data[os.write(self._descriptor, data.data) :]
            except OSError as error:
                # A short write breaks the alignment, and some file systems want a larger one.
                if not self._direct or error.errno != errno.EINVAL:
                    raise
                self._stop_direct()

    def _stop_direct(self) -> None:
        if self._direct:
            _set_direct(self._descriptor, False)
        self._direct = False


def _set_direct(descriptor: int, direct: bool) -> bool:
    """Whether the request was granted."""
    if sys.platform != "linux":
        return False
    import fcntl

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))
    except OSError:
        return False
    return True
