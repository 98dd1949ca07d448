"""Weights that are not plain tensors in memory: offloaded, quantised or sharded."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lenstap.core import private, ranks
from lenstap.core.errors import InputError
from lenstap.instrument.model.lockstep import is_sharded as is_sharded
from lenstap.instrument.model.lockstep import whole_weights
from lenstap.instrument.model.tensor_parallel import Group


def device_of(module: nn.Module) -> torch.device:
    """Where a module computes, also while accelerate has its weights offloaded."""
    weight = next(module.parameters())
    if weight.is_meta:
        for inner in module.modules():
            for hook in _accelerate_hooks(inner):
                if getattr(hook, "execution_device", None) is not None:
                    return torch.device(hook.execution_device)
    mesh = getattr(weight, "device_mesh", None)
    if mesh is not None and weight.is_cpu and mesh.device_type == "cuda":  # Offloaded by FSDP2.
        return torch.device("cuda", torch.cuda.current_device())
    return weight.device


def shape_of(weight: Tensor) -> torch.Size:
    """Also under ZeRO-3, where a weight is empty between forwards."""
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


def fetched(module: nn.Module) -> AbstractContextManager[Any]:
    """A sharded or offloaded module has its weights inside the block; the latter on the CPU."""
    if not any(getattr(hook, "offload", False) for hook in _accelerate_hooks(module)):
        return whole_weights(module)
    from accelerate.utils import align_module_device  # type: ignore[import-untyped]

    block: AbstractContextManager[Any] = align_module_device(module, torch.device("cpu"))
    return block


def project(layer: Any, inputs: Tensor) -> Tensor:
    """An output projection's forward, past its hooks, also where each rank has some columns."""
    if (group := Group.of(layer)) is None:
        return layer.forward(inputs)  # type: ignore[no-any-return]
    with fetched(layer):
        adapters = getattr(layer, "lora_A", {}).values()
        if adapters and all(map(Group.of, adapters)):  # Each of its parts takes its own columns.
            from torch.distributed.tensor import DTensor

            return layer.forward(DTensor.from_local(inputs, group.mesh))  # type: ignore[no-any-return]
        if type(layer) is not nn.Linear or not layer.weight.placements[-1].is_shard(1):  # type: ignore[attr-defined]
            raise InputError(
                "tensor parallelism splits the heads' output projection in a way that hides what "
                "each head writes; merge any adapter first, or give lt.drift detail=0"
            )
        outputs = group.summed(group.own(inputs) @ layer.weight.to_local().detach().T)  # type: ignore[attr-defined]
        return outputs if layer.bias is None else outputs + plain(layer.bias)


def plain(weight: Any) -> Tensor:
    """A weight that may be spread over ranks, whole."""
    tensor: Tensor = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    return tensor.detach()


def stored_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Every weight and saved buffer, as the plain tensors that hold it. One module at a time."""
    with fetched(module):
        # Other buffers are derived from the config, and differ by device in their last digit.
        for tensor in (*module.parameters(recurse=False), *private.saved_buffers(module)):
            yield from _plain_parts(tensor)
        for child in module.children():
            yield from stored_tensors(child)


def require_whole_stream(model: nn.Module, blocks: Iterable[Mapping[str, nn.Module]]) -> None:
    """Refuse a model of whose residual stream a rank sees only a part. Takes each block's parts."""
    if not ranks.is_distributed():
        return
    norms = (parts[name] for parts in blocks for name in ("ln1", "ln2") if name in parts)
    if private.is_pipeline_stage(model):
        cause = "pipeline parallelism, under which a rank runs only some of the blocks"
    elif any(map(Group.of, norms)):
        cause = "sequence parallelism, under which a rank holds only some of the tokens"
    elif (getattr(model, "tp_size", None) or 1) > 1 and Group.of(model) is None:
        cause = "expert parallelism alone, where nothing shows which ranks share a batch"
    else:
        return
    raise InputError(f"this model uses {cause}; use tensor parallelism, FSDP2 or device_map")


def _accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _plain_parts(tensor: Any) -> Iterator[Tensor]:
    if hasattr(tensor, "full_tensor"):  # Sharded over ranks, which all come here together.
        yield tensor.full_tensor()
    elif hasattr(tensor, "__tensor_flatten__"):  # Quantised by torchao: integers and scales.
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(tensor, name))
    elif not tensor.is_meta:
        yield tensor.data
