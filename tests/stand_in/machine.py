"""The stand-in's state: where each tensor is, how full each device is, and what was counted."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

HOST = torch.device("cpu")
DEVICES = (torch.device("cuda", 0), torch.device("cuda", 1))
_ALIGNMENT = 512
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent) + "/")

real_device = torch._C.TensorBase.device.__get__


def storage_of(tensor):
    """None for a tensor that has none, such as a sparse one."""
    with torch._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            return None


def device_of(tensor):
    block = getattr(storage_of(tensor), "block", None)
    if block is not None:
        return block.device
    with torch._C.DisableTorchFunction():
        return real_device(tensor)


def _caller():
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"


class Count:
    """Operators that ran on a device, and times that the loop had to wait for one."""

    def __init__(self):
        #: By "folder/file.py:line cause".
        self.operations_at, self.waits_at = Counter(), Counter()

    @property
    def operations(self):
        return self.operations_at.total()

    @property
    def waits(self):
        return self.waits_at.total()


class Allocator:
    def __init__(self, device):
        self.device, self.level, self.peak = device, 0, 0


class Block:
    """Hangs on a storage, and so is freed with it."""

    def __init__(self, allocator, size):
        self.device, self._allocator, self.size = allocator.device, allocator, size
        allocator.level += size
        allocator.peak = max(allocator.peak, allocator.level)

    def __del__(self):
        self._allocator.level -= self.size


class _Thread(threading.local):
    current_index = 0
    #: Where tensors go that torch makes from nothing, in the course of a call.
    ambient = HOST
    #: Where the caller has asked for the result to be.
    asked = None
    #: Off inside a call whose host implementation reads values, where CUDA's does not.
    checks = True
    #: A background thread may wait without holding up the loop.
    is_loop = False
    #: Running backward, and not inside a call that Python made.
    in_engine = False


class Machine:
    def __init__(self):
        #: Of each device, in bytes.
        self.capacity = 80 << 30
        #: Whether events stay unfinished until somebody waits for them.
        self.lags = False
        self.is_installed = self.forbids_waits = self.is_capturing = False
        self.thread = _Thread()
        self._allocators = [Allocator(device) for device in DEVICES]
        self._counts = []

    @contextmanager
    def counting(self):
        count = Count()
        self._counts.append(count)
        try:
            yield count
        finally:
            self._counts.remove(count)

    @contextmanager
    def capturing(self):
        """As inside `torch.cuda.graph`, though the work is done at once and cannot be replayed."""
        self.is_capturing = True
        try:
            yield
        finally:
            self.is_capturing = False

    @contextmanager
    def within(self, **settings):
        before = {name: getattr(self.thread, name) for name in settings}
        vars(self.thread).update(settings)
        try:
            yield
        finally:
            vars(self.thread).update(before)

    def resolve(self, device):
        """Whatever torch takes for a device, as a device with its index."""
        if not isinstance(device, int | torch.device):
            with torch._C.DisableTorchFunction():
                device = torch.device(device)
        if isinstance(device, torch.device):
            if device.type != "cuda":
                return HOST if device.type == "cpu" else device
            device = self.thread.current_index if device.index is None else device.index
        if device >= len(DEVICES):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return DEVICES[device]

    def allocator(self, device=None):
        return self._allocators[self.resolve("cuda" if device is None else device).index]

    def place(self, tensor, device):
        """Put a new tensor on a device."""
        storage = storage_of(tensor)
        if device.type != "cuda" or storage is None or storage.device != HOST:
            return tensor
        size, block = -(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT, vars(storage).get("block")
        if block is None or block.size != size:
            allocator = self._allocators[device.index]
            if allocator.level + size > self.capacity:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            storage.block = Block(allocator, size)
        return tensor

    def launch(self, name):
        for count in self._counts:
            count.operations_at[f"{_caller()} {name}"] += 1

    def wait(self, cause, *, detected=True):
        """`detected` says whether torch's sync debug mode knows of this kind of wait."""
        if not self.thread.checks:
            return
        if self.is_capturing and self.thread.is_loop:
            raise RuntimeError(f"operation not permitted when stream is capturing ({cause})")
        if self.forbids_waits and detected:
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
        for count in self._counts if self.thread.is_loop else ():
            count.waits_at[f"{_caller()} {cause}"] += 1
