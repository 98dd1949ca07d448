"""From a device to the host, without making the caller wait. The only CUDA code in the store."""

from functools import cache

import torch
from torch import Tensor


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Download:
    """A tensor that nobody else holds, on its way to the host.

    Make it on the thread that computed the tensor. Any thread may start it and wait for it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._computed: torch.cuda.Event | None = None
        self._copied: torch.cuda.Event | None = None
        self.started = False
        if tensor.is_cuda:
            self._computed = torch.cuda.current_stream(tensor.device).record_event()

    def start(self, rows: int | None = None) -> "Download":
        """Send the first rows, or all of them."""
        self._tensor, self.started = self._tensor[:rows], True
        if self._computed is None:
            return self
        source, stream = self._tensor, _side_stream(self._tensor.device)
        # Without the device, leaving the stream would open a context on GPU 0 from every rank.
        with torch.cuda.device(source.device), torch.cuda.stream(stream), torch.inference_mode():
            stream.wait_event(self._computed)
            # torch keeps freed pinned memory, so steps take turns with the same buffers.
            host = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
            self._tensor = host.copy_(source, non_blocking=True)
            self._copied = stream.record_event(torch.cuda.Event(blocking=True))
            # Or the allocator would hand the memory back to the model while it is being read.
            source.record_stream(stream)
        return self

    def arrived(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def wait(self) -> Tensor:
        if self._copied is not None and not self.arrived():
            self._copied.synchronize()
        return self._tensor.cpu()
