"""A study of a sharded model, whose ranks depend on one another.

Under FSDP2 and ZeRO-3 the study goes round the trainer: its hooks are silent, and each block's
weights are gathered from the shards for one forward and then dropped. So none of the trainer's
state changes. Ranks may have different work, since one that has finished goes on sending its shards
until all have.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lenstap.core import private, ranks
from lenstap.core.errors import InputError
from lenstap.instrument.model.tensor_parallel import Group, mesh_of

# What a rank asks for in place of a module's number, when it needs no more weights.
_MEETING, _LEAVING = 2**40, 2**40 + 1
_TRAINERS = ("torch.distributed.fsdp", "deepspeed")
# Two threads' collectives would meet the wrong partners on the other ranks.
_turn = threading.RLock()


class _Shard(NamedTuple):
    owner: nn.Module
    name: str
    weight: Any


class _SavedWeight(NamedTuple):
    """Stands in autograd's graph for a view of a gathered weight."""

    unit: int
    number: int
    view: tuple[Any, ...]


class Lockstep(ranks.Company):
    def __init__(self) -> None:
        self.group: Group | None = None
        self.modules: set[nn.Module] = set()
        #: What is gathered at once, by number, and each module's number.
        self._units: list[list[_Shard]] = []
        self._numbers: dict[nn.Module, int] = {}
        self._process_groups: list[Any] = []
        self._device: Any = None
        self._lent: dict[int, tuple[int, int]] = {}
        self._open: set[tuple[nn.Module, str]] = set()
        self._for_backward: dict[int, list[Tensor]] = {}
        self._broken = False
        self._announced: Exception | None = None

    @property
    def is_needed(self) -> bool:
        return self.group is not None or bool(self._units)

    def share(self) -> ranks.Share:
        return super().share() if self.group is None else self.group.share

    def least(self, number: int) -> int:
        return number if self.group is None else self.group.extremes(number)[0]

    def require_same(self, what: str, value: Tensor | str) -> None:
        if self.group is not None:
            self.group.require_same(what, value)

    def meet(self) -> None:
        self.require_same("work", "")
        while (asked := self._round(_MEETING))[0] < _MEETING:
            pass
        if asked[1] == _LEAVING:
            raise InputError("another rank has left this study early; its own error says why")

    @contextmanager
    def jointly(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.least(0)
            self._announced = error
            raise
        if not self.least(1):
            raise InputError(f"{what} failed on another rank; its own error says why")

    def leave(self, error: BaseException | None) -> None:
        if not isinstance(error, Exception | None):  # Ctrl-C waits for nobody.
            return
        # After any other error, the rest of the group may be in the middle of a forward.
        if self.group and (isinstance(error, InputError | None) or error is self._announced):
            while self.group.extremes(0)[1]:
                pass
        while not self._broken and self._round(_LEAVING)[0] < _LEAVING:
            pass

    def add(self, model: nn.Module, stack: ExitStack) -> None:
        """Take charge of a model's shards, until the stack closes."""
        modules = [module for module in model.modules() if module not in self.modules]
        for module in modules:
            _require_gatherable(module)
        self.modules.update(modules)
        stack.callback(self.modules.difference_update, modules)
        if self.group is None:
            self.group = Group.of(model)
        own = _shards(modules)
        if not own:
            return
        if not self._process_groups:
            self._process_groups, self._device = _holders(next(iter(own.values()))[0])
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
        for module in modules:
            for before in (True, False):
                table = private.hook_tables(module, before=before)[0]
                for key, hook in list(table.items()):
                    if (getattr(hook, "__module__", None) or "").startswith(_TRAINERS):
                        stack.enter_context(_setting(table, key, silent))
            for _, name, weight in own.get(module, ()):
                # The root's may be gathered just now, and in another dtype.
                stack.enter_context(_setting(private.weights_of(module), name, weight))
            # A block comes whole, since its code may read the weights of its parts.
            is_stack = any(isinstance(inner, nn.ModuleList) for inner in module.modules())
            parts = [module] if is_stack or isinstance(module, nn.Sequential) else module.modules()
            if unit := [shard for part in parts for shard in own.get(part, ())]:
                stack.enter_context(_setting(self._numbers, module, len(self._units)))
                self._units.append(unit)
                stack.enter_context(_setting(vars(module), "forward", self._lending(module)))

    @contextmanager
    def whole_weights(self, module: nn.Module) -> Iterator[None]:
        number = self._numbers.get(module)
        if number is None or self._units[number][0][:2] in self._open:
            yield
            return
        self._for_backward = {}
        with ExitStack() as stack:
            for at, weight in enumerate(self._request(number)):
                owner, name, _ = self._units[number][at]
                stack.enter_context(_setting(private.weights_of(owner), name, weight))
                self._open.add((owner, name))
                stack.callback(self._open.discard, (owner, name))
                if type(weight) is Tensor and weight.numel():
                    stack.enter_context(_setting(self._lent, _address(weight), (number, at)))
            yield

    def _lending(self, module: nn.Module) -> Callable[..., Any]:
        forward = module.forward

        @wraps(forward)
        def lending(*args: Any, **kwargs: Any) -> Any:
            with self.whole_weights(module):
                return forward(*args, **kwargs)

        return lending

    def _request(self, number: int) -> list[Tensor]:
        while (answer := self._round(number))[0] != number:
            pass
        return answer[2]

    def _round(self, wanted: int) -> tuple[int, int, list[Tensor]]:
        """The least and the greatest of the ranks' requests, and the weights of the least."""
        self._broken = True
        least, most = ranks.extremes(wanted, self._process_groups, self._device)
        with torch.inference_mode(False), torch.no_grad():
            weights = list(map(_gathered, self._units[least])) if least < _MEETING else []
        self._broken = False
        return least, most, weights

    def _pack(self, tensor: Tensor) -> Any:
        """A graph that kept its weights would come to hold the whole model."""
        if type(tensor) is Tensor and (lent := self._lent.get(_address(tensor))):
            return _SavedWeight(*lent, (tensor.shape, tensor.stride(), tensor.storage_offset()))
        return tensor.detach()

    def _unpack(self, saved: Any) -> Any:
        if not isinstance(saved, _SavedWeight):
            return saved
        if saved.unit not in self._for_backward:
            self._for_backward = {saved.unit: self._request(saved.unit)}
        return self._for_backward[saved.unit][saved.number].as_strided(*saved.view)


def current() -> Lockstep | None:
    company = ranks.company.get()
    return company if isinstance(company, Lockstep) else None


@contextmanager
def together(*models: nn.Module) -> Iterator[None]:
    """A block that every rank of a sharded model enters, and in which each may run the model."""
    outer = current()
    if not ranks.is_distributed() or (outer and outer.modules.issuperset(models)):
        yield
        return
    step = outer if outer is not None and outer.is_needed else Lockstep()
    with _turn if any(map(is_sharded, models)) else nullcontext(), ExitStack() as stack:
        stack.callback(ranks.company.reset, ranks.company.set(step))
        for model in models:
            step.add(model, stack)
        if step is not outer:
            stack.push(lambda _, error, __: step.leave(error))
        yield


def whole_weights(module: nn.Module) -> AbstractContextManager[None]:
    """Inside `together`, a module has its weights as its forward would."""
    step = current()
    return nullcontext() if step is None else step.whole_weights(module)


def silent(*_: Any) -> None:
    """Stands in for a trainer's hook."""


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward needs other ranks, as under FSDP, ZeRO-3 and tensor parallelism."""
    return any(map(private.is_fsdp_managed, model.modules())) or any(
        hasattr(weight, "ds_id") or hasattr(weight, "device_mesh") for weight in model.parameters()
    )


def is_shard(owner: nn.Module, weight: Any) -> bool:
    """Whether FSDP2 or ZeRO-3 has left this rank only a part of the weight."""
    if hasattr(weight, "device_mesh") and private.is_fsdp_managed(owner):
        return bool(weight.device_mesh.ndim > (mesh_of(owner, weight) is not None))
    return getattr(weight, "ds_tensor", None) is not None


def _require_gatherable(module: nn.Module) -> None:
    weights = list(module.parameters(recurse=False))
    meshes = [weight.device_mesh for weight in weights if hasattr(weight, "device_mesh")]
    parts = [getattr(weight, "ds_tensor", None) for weight in weights]
    if private.is_flattened(module):
        cause = "are sharded by the first FSDP, and not by fully_shard"
    elif any("ep" in (mesh.mesh_dim_names or ()) for mesh in meshes):
        cause = "are split by expert parallelism"
    elif any(part is not None and not part.numel() for part in parts):
        cause = "ZeRO has moved to NVMe"
    else:
        return
    raise InputError(
        f"a study cannot gather weights that {cause}; use lt.watch around your own calls, or load "
        "a saved checkpoint"
    )


def _shards(modules: list[nn.Module]) -> dict[nn.Module, list[_Shard]]:
    of_fsdp = {place: weight for module in modules for place, weight in private.fsdp_shards(module)}
    found: dict[nn.Module, list[_Shard]] = {}
    for module in modules:
        for name, present in dict.items(private.weights_of(module)):
            if is_shard(module, weight := of_fsdp.get((module, name), present)):
                found.setdefault(module, []).append(_Shard(module, name, weight))
    return found


def _holders(shard: _Shard) -> tuple[list[Any], Any]:
    """The process groups that hold a weight between them, and the device on which they talk."""
    weight = shard.weight
    if hasattr(weight, "ds_tensor"):
        return [weight.ds_process_group], weight.device
    mesh = weight.device_mesh
    axes = range(mesh.ndim - (mesh_of(shard.owner, weight) is not None))
    return [
        mesh.get_group(a) for a in axes if not weight.placements[a].is_replicate()
    ], mesh.device_type


def _gathered(shard: _Shard) -> Any:
    """The whole weight or, beside tensor parallelism, this rank's part of it."""
    weight = shard.weight
    if hasattr(weight, "ds_tensor"):  # Flattened, padded, and cut into equal parts.
        own, group = weight.ds_tensor.detach().to(weight.device), weight.ds_process_group
        flat = own.new_empty(dist.get_world_size(group) * len(own))
        dist.all_gather(list(flat.split(len(own))), own, group)
        return flat[: math.prod(weight.ds_shape)].view(weight.ds_shape)
    mesh, weight = mesh_of(shard.owner, weight), weight.detach().to(weight.device_mesh.device_type)
    if mesh is None:
        return _arrived(weight.full_tensor())
    from torch.distributed.tensor import Replicate

    *others, split = weight.placements
    part = weight.redistribute(placements=[*(Replicate() for _ in others), split]).to_local()
    layout = {"shape": weight.shape, "stride": weight.stride(), "run_check": False}
    return type(weight).from_local(_arrived(part), mesh, [split], **layout)


def _arrived(tensor: Any) -> Any:
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if private.has_storage(tensor) else 0


@contextmanager
def _setting(table: dict[Any, Any], key: Any, value: Any) -> Iterator[None]:
    before = table.get(key)
    try:
        table[key] = value
        yield
    finally:
        if before is None:
            table.pop(key, None)
        else:
            table[key] = before
