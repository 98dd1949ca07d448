"""Puts the stand-in in place of `torch.cuda`, on every thread, and takes it away again."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from multiprocessing.process import BaseProcess
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # On import it looks at torch.cuda, and must find the real one.
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tests.stand_in.calls import Calls
from tests.stand_in.machine import DEVICES, Machine, device_of
from tests.stand_in.operators import Operators, tensors_in

_NAME = "stand-in (no GPU)"
_current = None


@contextmanager
def installed():
    """Yields the `Machine`. Afterwards, its tensors are ordinary ones on the CPU."""
    global _current
    if _current is not None:
        yield _current
        return
    _current = machine = Machine()
    calls, operators = Calls(machine), Operators(machine)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1, "backward") as engine:
        for name, value in (_devices(machine) | _memory(machine) | _STREAMS).items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch, "Generator", _Generator)
        _patch_tensors(patch)
        _patch_threads(patch, calls, operators)
        _patch_processes(patch)
        _patch_backward(patch, machine, calls, engine)
        machine.is_installed = machine.thread.is_loop = True
        try:
            with calls, _modes([], [operators]):
                yield machine
        finally:
            _current, machine.is_installed = None, False


def _nothing(*_, **__):
    pass


def _devices(machine):
    def set_device(device):
        machine.thread.current_index = machine.resolve(device).index

    def device(chosen):
        if chosen is None or chosen == -1:
            return nullcontext()
        return machine.within(current_index=machine.allocator(chosen).device.index)

    def set_sync_debug_mode(mode):
        machine.forbids_waits = mode in ("error", 2)

    def properties(_=None):
        size = {"total_memory": machine.capacity, "multi_processor_count": 132}
        return SimpleNamespace(name=_NAME, major=9, minor=0, **size)

    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: machine.is_capturing,
        "device_count": lambda: len(DEVICES),
        "current_device": lambda: machine.thread.current_index,
        "set_device": set_device,
        "device": device,
        "get_device_name": lambda _=None: _NAME,
        "get_device_capability": lambda _=None: (9, 0),
        "get_device_properties": properties,
        "set_sync_debug_mode": set_sync_debug_mode,
        "synchronize": lambda _=None: machine.wait("synchronize"),
        # The devices draw on the host's generator, so that dropout is the CPU's.
        "get_rng_state": lambda _=None: torch.get_rng_state(),
        "set_rng_state": lambda state, _=None: torch.set_rng_state(state),
        **dict.fromkeys(("init", "manual_seed", "manual_seed_all", "_sleep"), _nothing),
    }


def _memory(machine):
    def statistics(device=None):
        allocator = machine.allocator(device)
        figures = {"all": {"current": allocator.level, "peak": allocator.peak}}
        return {"allocated_bytes": figures, "reserved_bytes": figures}

    def level(device=None):
        return machine.allocator(device).level

    def peak(device=None):
        return machine.allocator(device).peak

    def reset_peak(device=None):
        machine.allocator(device).peak = level(device)

    return {
        "memory_stats_as_nested_dict": statistics,
        "memory_allocated": level,
        "memory_reserved": level,
        "max_memory_allocated": peak,
        "max_memory_reserved": peak,
        "reset_peak_memory_stats": reset_peak,
        "mem_get_info": lambda device=None: (machine.capacity - level(device), machine.capacity),
        "empty_cache": _nothing,
    }


class _Event:
    def __init__(self, *_, **__):
        self._machine, self._is_done, self._time = _current, True, None

    def record(self, stream=None):
        self._is_done, self._time = not self._machine.lags, time.perf_counter()

    def query(self):
        return self._is_done

    def synchronize(self):
        if not self._is_done:
            self._machine.wait("event", detected=False)
        self._is_done = True

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)

    wait = _nothing


class _Stream:
    """Work is done as it is launched, so there is nothing to order."""

    def __init__(self, device=None, **_):
        self.device = _current.allocator(device).device

    def record_event(self, event=None):
        event = event or _Event()
        event.record(self)
        return event

    def synchronize(self):
        _current.wait("synchronize")

    def is_capturing(self):
        return _current.is_capturing

    wait_event = wait_stream = _nothing


_STREAMS = {
    "Event": _Event,
    "Stream": _Stream,
    "current_stream": _Stream,
    "default_stream": _Stream,
    "stream": nullcontext,
}


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    device = None

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = torch.device(device)


def _patch_tensors(patch):
    """On the class, since torch's modes are off inside hooks that run within an operator."""
    patch.setattr(Tensor, "device", property(device_of), raising=False)
    patch.setattr(Tensor, "record_stream", _nothing)
    patch.setattr(Tensor, "is_cuda", property(lambda tensor: tensor.device.type == "cuda"))
    patch.setattr(Tensor, "is_cpu", property(lambda tensor: tensor.device.type == "cpu"))

    def taking_an_index(function, place):
        """torch asks its accelerator what a bare number means, before any mode is heard."""

        @wraps(function)
        def call(*args, **kwargs):
            if len(args) > place and type(args[place]) is int:
                args = (*args[:place], DEVICES[args[place]], *args[place + 1 :])
            if type(kwargs.get("device")) is int:
                kwargs["device"] = DEVICES[kwargs["device"]]
            return function(*args, **kwargs)

        return call

    patch.setattr(Tensor, "to", taking_an_index(Tensor.to, 1))
    patch.setattr(torch._C._nn, "_parse_to", taking_an_index(torch._C._nn._parse_to, 0))


@contextmanager
def _modes(function_modes, dispatch_modes):
    """Without the modes' own `__enter__`, which is not meant for several threads."""
    with ExitStack() as stack:
        for mode in function_modes:
            torch._C._push_on_torch_function_stack(mode)
            stack.callback(torch._C._pop_torch_function_stack)
        for mode in dispatch_modes:
            torch._C._push_on_torch_dispatch_stack(mode)
            stack.callback(torch._C._pop_torch_dispatch_stack, None)
        yield


def _patch_threads(patch, calls, operators):
    bootstrap = threading.Thread._bootstrap_inner

    def run(thread):
        # Backward takes over the modes of whoever calls it.
        is_engine = thread.name.startswith("backward")
        with nullcontext() if is_engine else _modes([calls], [operators]):
            bootstrap(thread)

    patch.setattr(threading.Thread, "_bootstrap_inner", run)


def _patch_processes(patch):
    """A child of `multiprocessing` gets devices of its own."""
    start = BaseProcess.start

    def start_installed(process):
        if process._target is not None:
            process._target = partial(_run_installed, process._target)
        start(process)

    patch.setattr(BaseProcess, "start", start_installed)


def _run_installed(target, /, *args, **kwargs):
    with installed():
        target(*args, **kwargs)


def _patch_backward(patch, machine, calls, engine):
    """As on CUDA, backward has one lasting thread, which numbers autograd's nodes for itself."""
    run_engine = torch.autograd._engine_run_backward

    def backward(outputs, *args, **kwargs):
        homes = [device_of(tensor) for tensor in tensors_in(outputs)]
        device = homes[0] if homes else DEVICES[0]

        def run(function_modes=(), dispatch_modes=()):
            with (
                _modes([*function_modes, calls], dispatch_modes),
                machine.within(ambient=device, asked=None, is_loop=True, in_engine=True),
            ):
                return run_engine(outputs, *args, **kwargs)

        if device.type != "cuda" or threading.current_thread().name.startswith("backward"):
            return run()
        others = [mode for mode in _get_current_function_mode_stack() if mode is not calls]
        return engine.submit(run, others, _get_current_dispatch_mode_stack()).result()

    patch.setattr(torch.autograd, "_engine_run_backward", backward)
