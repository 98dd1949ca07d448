"""Sequential writes that go round the page cache where the file system allows it.

Filling the page cache costs far more processor time than a copy does, and evicts the user's data.
"""

import errno
import mmap
import os
import sys

import numpy as np

from lenstap.instrument.store.format import Array

_STAGE_BYTES = 8 << 20
_ALIGNMENT = 4096


def new_stage() -> Array:
    """A page-aligned buffer, which one `DirectWriter` after another can use."""
    return np.frombuffer(mmap.mmap(-1, _STAGE_BYTES), np.uint8)


class DirectWriter:
    """Gathers bytes in an aligned buffer and writes it whole. No step of this holds the GIL."""

    def __init__(self, descriptor: int, stage: Array) -> None:
        self._descriptor, self._stage, self._filled = descriptor, stage, 0
        self._direct = _set_direct(descriptor, True)

    def write(self, data: Array) -> None:
        while len(data):
            size = min(len(data), len(self._stage) - self._filled)
            self._stage[self._filled : self._filled + size] = data[:size]
            self._filled, data = self._filled + size, data[size:]
            if self._filled == len(self._stage):
                self._send(self._stage)
                self._filled = 0

    def finish(self) -> None:
        aligned = self._filled - self._filled % _ALIGNMENT
        self._send(self._stage[:aligned])
        self._stop_direct()
        self._send(self._stage[aligned : self._filled])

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
