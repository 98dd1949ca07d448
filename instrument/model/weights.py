"""Weights that are not plain tensors in memory: offloaded, quantised or sharded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lenstap.core import private
from lenstap.core.errors import InputError


def device_of(module: nn.Module) -> torch.device:
    """Where a module computes, also while accelerate has its weights offloaded."""
    weight = next(module.parameters())
    if weight.is_meta:
        for inner in module.modules():
            for hook in _accelerate_hooks(inner):
                if getattr(hook, "execution_device", None) is not None:
                    return torch.device(hook.execution_device)
    return weight.device


def fetched(module: nn.Module) -> AbstractContextManager[Any]:
    """An offloaded module has its own weights, on the CPU, inside the block."""
    if not any(getattr(hook, "offload", False) for hook in _accelerate_hooks(module)):
        return nullcontext()
    from accelerate.utils import align_module_device  # type: ignore[import-untyped]

    block: AbstractContextManager[Any] = align_module_device(module, torch.device("cpu"))
    return block


def stored_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Every weight and saved buffer, as the plain tensors that hold it. One module at a time."""
    with fetched(module):
        own: list[Tensor] = list(module.parameters(recurse=False))
        if buffers := dict(module.named_buffers(recurse=False)):
            # The others are derived from the config, and differ by device in their last digit.
            saved = module.state_dict()
            own += [buffer for name, buffer in buffers.items() if name in saved]
        for tensor in own:
            yield from _plain_parts(tensor)
        for child in module.children():
            yield from stored_tensors(child)


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward needs every rank, as under FSDP and ZeRO 3."""
    return any(map(private.is_fsdp_managed, model.modules())) or any(
        hasattr(weight, "ds_id") for weight in model.parameters()
    )


def require_whole_weights(model: nn.Module, study: str) -> None:
    if is_sharded(model):
        raise InputError(
            f"{study} needs whole weights, and this model's are sharded; load a saved checkpoint"
        )


def refuse_tensor_parallelism(model: nn.Module) -> None:
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    spread: list[Any] = [p for p in model.parameters() if hasattr(p, "device_mesh")]
    named = any("tp" in (p.device_mesh.mesh_dim_names or ()) for p in spread)
    by_columns = any(place.is_shard(1) for p in spread for place in p.placements)
    if (
        (getattr(model, "tp_size", None) or 1) > 1
        or named
        or (by_columns and not is_sharded(model))
    ):
        raise InputError(
            "this model uses tensor parallelism, under which a rank holds only some of the heads, "
            "neurons and logits; use DDP or FSDP, or spread the blocks with device_map"
        )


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
