"""CUDA's rules for each operator, forward and backward: its device, its waits and its rounding."""

from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.stand_in.machine import HOST, device_of

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "_local_scalar_dense", "resize_", "set_"),
}
_READS_A_STATUS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_lstsq"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
#: The operands that TF32 rounds.
_FACTORS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _to_tf32(tensor):
    """Ten bits of mantissa, to the nearest."""
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)


class _Facts:
    def __init__(self, operator):
        self.name = name = operator.overloadpacket.__name__
        self.is_aten = operator.namespace == "aten"
        self.is_composite = self.is_aten and operator.has_kernel_for_dispatch_key(_COMPOSITE)
        self.launches = not operator.is_view and name not in _NO_KERNEL
        self.is_in_place = name.endswith("_") and operator._schema.is_mutable
        self.takes_lists = name.startswith(("_foreach", "_fused", "_amp"))
        tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
        self.waits = name in _READS_A_STATUS or not tags.isdisjoint(operator.tags)


_facts = cache(_Facts)


class Operators(TorchDispatchMode):
    """Lies beneath every other mode, so that those see results that are on their devices."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    @classmethod
    def is_infra_mode(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, facts = kwargs or {}, _facts(operator)
        with torch._C.DisableTorchFunction():
            if not facts.is_composite:
                if self._machine.is_installed and facts.is_aten and not operator.is_view:
                    return self._run(operator, facts, args, kwargs)
                return operator(*args, **kwargs)
            # Inference mode hands these over whole.
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)

    def _run(self, operator, facts, args, kwargs):
        machine, thread = self._machine, self._machine.thread
        inputs = list(tensors_in((*args, *kwargs.values())))
        homes = [device_of(tensor) for tensor in inputs]
        card = next((home for home in homes if home.type == "cuda"), None)
        device = thread.asked or card or (HOST if inputs else thread.ambient)
        if thread.in_engine and inputs:
            thread.ambient = device
        if card is None and device.type != "cuda":
            return operator(*args, **kwargs)

        if facts.name == "copy_":
            device = homes[0]
            if homes[0].type != homes[1].type and not any(args[2:]) and inputs[0].numel():
                machine.wait("blocking copy")
        elif facts.name in _INDEXING:
            self._check_indexing(*args[:3])
        elif card is not None and not facts.takes_lists:
            self._check_devices(facts, inputs, homes)
            if facts.waits and kwargs.get("output_size") is None:
                machine.wait(facts.name)
        if facts.name in _FACTORS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = [_to_tf32(x) if i in _FACTORS[facts.name] else x for i, x in enumerate(args)]

        try:
            result = operator(*args, **kwargs)
        except RuntimeError as error:
            if "can't allocate memory" in str(error):
                raise torch.OutOfMemoryError("CUDA out of memory.") from None
            raise
        if facts.launches:
            machine.launch(facts.name)
        if not facts.is_in_place:
            for index, tensor in enumerate(tensors_in([result])):
                machine.place(tensor, homes[index] if facts.takes_lists else device)
        return result

    def _check_devices(self, facts, inputs, homes):
        """A number on the host may join in, unless it is written to or stacked."""
        bound = {
            home
            for index, (tensor, home) in enumerate(zip(inputs, homes, strict=True))
            if tensor.ndim or home != HOST or facts.name == "stack" or facts.is_in_place > index
        }
        if len(bound) > 1 and self._machine.thread.checks:
            raise _mixed(facts.name, bound)

    def _check_indexing(self, tensor, indices, values=None):
        home, indices = device_of(tensor), [index for index in indices if index is not None]
        is_number = values is not None and values.ndim == 0 and device_of(values) == HOST
        if values is not None and not is_number and device_of(values) != home:
            raise _mixed("index_put", {home, device_of(values)})
        for index in indices:
            if device_of(index) not in (HOST, home):
                raise RuntimeError(
                    "indices should be either on cpu or on the same device as the indexed "
                    f"tensor ({home})"
                )
            if device_of(index) == HOST:
                self._machine.wait("index on the host")
            elif index.dtype == torch.bool and not (is_number and len(indices) == 1):
                self._machine.wait("boolean index")
        if is_number and indices[0].dtype != torch.bool:
            self._machine.wait("number assigned by index")


def _mixed(name, devices):
    found = " and ".join(sorted(map(str, devices)))
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")
