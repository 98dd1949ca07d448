"""Copies between the host and a device that do not make the calling thread wait.

Such a copy reads and writes its buffers later, so it is only ever given buffers that are ours.
"""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

#: The pinned memory of a `Downloader`. torch rounds it up to a power of two, and never frees it.
PINNED_BYTES = 32 << 20


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Move a small tensor without waiting for the device. The caller may change it at once."""
    if device.type == "cuda" and values.device.type == "cpu":
        # `pin_memory()` would hand back a tensor that is pinned already, and not a copy.
        own = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        return own.copy_(values).to(device, non_blocking=True)
    return values.to(device)


class Readback:
    """A small tensor on its way to the host. Reading it waits only for the work before it."""

    def __init__(self, values: Tensor) -> None:
        self._copied: torch.cuda.Event | None = None
        self._values = values.to("cpu", non_blocking=values.is_cuda)
        if values.is_cuda:
            self._copied = torch.cuda.current_stream(values.device).record_event()

    def arrived(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def wait(self) -> Tensor:
        if self._copied is not None and not self.arrived():
            self._copied.synchronize()
        return self._values


class Downloader:
    """A thread that brings tensors of any size to ordinary memory, through one pinned buffer."""

    def __init__(self) -> None:
        self._thread, self._lock = ThreadPoolExecutor(1, "lenstap-download"), threading.Lock()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._latest: list[Future[None]] = []
        self._marked: list[Future[None]] = []

    def send(self, source: Tensor, computed: torch.cuda.Event, host: Tensor) -> Future[None] | None:
        """Copy `source` to `host`, once `computed` has passed. Returns what to wait for, if any."""
        try:
            copy = self._thread.submit(self._copy, source, computed, host)
        except RuntimeError:  # The interpreter is exiting, and starts no more work in threads.
            self._copy(source, computed, host)
            return None
        self._latest = [copy]
        return copy

    def catch_up(self) -> None:
        """Wait for what was sent before the previous call, so that the device holds no backlog."""
        earlier, self._marked = self._marked, self._latest
        wait(earlier)

    @cached_property
    def _pinned(self) -> Tensor:
        return torch.empty(PINNED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _copy(self, source: Tensor, computed: torch.cuda.Event, host: Tensor) -> None:
        # Without the device, leaving the stream would open a context on GPU 0 from every rank.
        with self._lock, torch.cuda.device(source.device), torch.inference_mode():
            if source.device not in self._streams:
                self._streams[source.device] = torch.cuda.Stream(source.device)
            with torch.cuda.stream(stream := self._streams[source.device]):
                stream.wait_event(computed)
                sent, kept = (t.view(-1).view(torch.uint8) for t in (source, host))
                for start in range(0, len(sent), PINNED_BYTES):
                    piece = sent[start : start + PINNED_BYTES]
                    pinned = self._pinned[: len(piece)].copy_(piece, non_blocking=True)
                    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
                    kept.numpy()[start : start + len(piece)] = pinned.numpy()


class Download:
    """A contiguous tensor that nobody else holds, on its way to the host.

    Make it on the thread that computed the tensor. Any thread may start it and wait for it.
    """

    def __init__(self, tensor: Tensor, downloader: Downloader) -> None:
        self._tensor, self._downloader = tensor, downloader
        self._computed: torch.cuda.Event | None = None
        self._copy: Future[None] | None = None
        if tensor.is_cuda:
            self._computed = torch.cuda.current_stream(tensor.device).record_event()

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes

    def start(self, rows: int | None = None) -> "Download":
        """Send the first rows, or all of them."""
        source = self._tensor = self._tensor[:rows]
        if self._computed is not None and not source.numel():
            self._tensor = torch.empty(source.shape, dtype=source.dtype, device="cpu")
        elif self._computed is not None:
            # NumPy asks for huge pages, which are quicker to fill.
            space = torch.from_numpy(np.empty(source.nbytes, np.uint8))
            self._tensor = space.view(source.dtype).view(source.shape)
            self._copy = self._downloader.send(source, self._computed, self._tensor)
        return self

    def wait(self) -> Tensor:
        if self._copy is not None:
            self._copy.result()
        return self._tensor.cpu()
