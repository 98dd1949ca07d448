"""CUDA's rules for calls from Python: those that name a device, or take values off one."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from tests.stand_in.machine import DEVICES, HOST, device_of, storage_of
from tests.stand_in.operators import tensors_in

_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)


class _Transfer(torch.autograd.Function):
    """Its gradient travels the other way."""

    @staticmethod
    def forward(context, tensor, machine, target, non_blocking):
        context.machine, context.source = machine, device_of(tensor)
        if context.source.type != target.type and not non_blocking and tensor.numel():
            machine.wait("copy to the host" if target == HOST else "blocking copy to the device")
        with torch._C.DisableTorchFunction(), machine.within(asked=target):
            return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return _Transfer.apply(gradient, context.machine, context.source, False), None, None, None


def _pinned(tensor):
    storage_of(tensor).is_page_locked = True
    return tensor


def _default_device():
    """`torch.set_default_device` puts its mode beneath all others, and so after this one."""
    modes = _get_current_function_mode_stack()
    return next((m.device for m in reversed(modes) if isinstance(m, DeviceContext)), None)


@contextmanager
def _autocast_as_on_cuda():
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", torch.is_autocast_enabled("cuda"))
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", before[0])
        torch.set_autocast_dtype("cpu", before[1])


class Calls(TorchFunctionMode):
    """A method named `on_x` takes over torch's function or method `x`."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        is_operator = isinstance(function, torch._ops.OpOverload)
        if name == "__get__" or is_operator or not self._machine.is_installed:
            return function(*args, **kwargs)
        special = getattr(self, f"on_{name.strip('_')}", self._call)
        return special(function, *args, **kwargs)

    def _call(self, function, /, *args, **kwargs):
        machine, asked = self._machine, kwargs.get("device")
        if asked is None and function in _device_constructors():
            asked = _default_device()
        if kwargs.get("pin_memory"):
            return _pinned(self._call(function, *args, **kwargs | {"pin_memory": False}))
        if asked is not None:
            asked = machine.resolve(asked)
            kwargs["device"] = HOST if asked.type == "cuda" else asked
            if function in _FROM_DATA:
                return self._move(function(*args, **kwargs), asked)

        homes = map(device_of, tensors_in((*args, *kwargs.values())))
        device = asked or next((home for home in homes if home in DEVICES), HOST)
        generator = kwargs.get("generator")
        if generator is not None and device.type not in (generator.device.type, "meta"):
            raise RuntimeError(
                f"Expected a '{device.type}' device type for generator but found "
                f"'{generator.device.type}'"
            )
        thread = machine.thread  # Every call comes this way, so `within` would be felt.
        before = thread.ambient, thread.asked, thread.in_engine
        thread.ambient, thread.asked, thread.in_engine = device, asked, False
        try:
            if torch._C._is_any_autocast_enabled() and device.type == "cuda":
                with _autocast_as_on_cuda():
                    return function(*args, **kwargs)
            return function(*args, **kwargs)
        finally:
            thread.ambient, thread.asked, thread.in_engine = before

    def _move(self, tensor, target, dtype=None, non_blocking=False, **options):
        source = device_of(tensor)
        target = source if target is None else self._machine.resolve(target)
        if "cuda" not in (source.type, target.type) or "meta" in (source.type, target.type):
            return tensor.to(HOST if target.type == "cuda" else target, dtype, **options)
        if target != source:
            tensor = _Transfer.apply(tensor, self._machine, target, non_blocking)
        return tensor.to(dtype or tensor.dtype, **options)

    def on_to(self, _, tensor, *args, **kwargs):
        options = {name: kwargs.pop(name) for name in ("copy", "memory_format") if name in kwargs}
        target, dtype, non_blocking, _ = self.on_parse_to(torch._C._nn._parse_to, *args, **kwargs)
        if args and isinstance(args[0], Tensor):
            target = device_of(args[0])
        return self._move(tensor, target, dtype, non_blocking, **options)

    def on_parse_to(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def on_device(self, function, *args, **kwargs):
        is_index = len(args) == 1 and isinstance(args[0], int)
        return self._machine.resolve(args[0]) if is_index else function(*args, **kwargs)

    def on_cuda(self, _, tensor, device=None, non_blocking=False):
        return self._move(tensor, "cuda" if device is None else device, None, non_blocking)

    def on_cpu(self, _, tensor):
        return self._move(tensor, HOST)

    def on_type_as(self, _, tensor, other):
        return self._move(tensor, device_of(other), other.dtype)

    def on_new_tensor(self, _, tensor, data, *, dtype=None, device=None):
        made = torch.tensor(data, dtype=dtype or tensor.dtype, device=HOST)
        return self._move(made, device_of(tensor) if device is None else device)

    def on_get_device(self, _, tensor):
        index = device_of(tensor).index
        return -1 if index is None else index

    def on_pin_memory(self, _, tensor):
        if device_of(tensor) != HOST:
            raise RuntimeError("only dense CPU tensors can be pinned")
        return tensor if self.on_is_pinned(_, tensor) else _pinned(tensor.clone())

    def on_is_pinned(self, _, tensor):
        return hasattr(storage_of(tensor), "is_page_locked")

    def on_tolist(self, function, tensor, *args, **kwargs):
        if device_of(tensor).type == "cuda":
            self._machine.wait(function.__name__)
        with self._machine.within(checks=False, ambient=HOST):
            return function(tensor, *args, **kwargs)

    on_repr = on_tolist

    def on_numpy(self, function, tensor, *args, **kwargs):
        if device_of(tensor).type == "cuda" and not kwargs.get("force"):
            raise TypeError(
                f"can't convert {device_of(tensor)} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return function(self._move(tensor, HOST), *args, **kwargs)

    on_array = on_numpy

    def on_deepcopy(self, function, tensor, memo):
        with self._machine.within(checks=False):
            return self._machine.place(function(tensor, memo), device_of(tensor))

    def on_one_hot(self, function, tensor, num_classes=-1):
        with self._machine.within(checks=num_classes < 0):
            return self._call(function, tensor, num_classes)
