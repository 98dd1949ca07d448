"""Running a command under torchrun. Importing this does not import torch."""

import os
from datetime import timedelta

import click

# A rank that finishes early waits for the others, and torch would give up after half an hour.
_LONGEST_WAIT = timedelta(days=14)


def is_first_rank() -> bool:
    return not _under_torchrun() or os.environ["RANK"] == "0"


def join_ranks(device: str | None, *, tensors: bool = False) -> str | None:
    """Join the process group until the command ends, and return this rank's device.

    Outside torchrun this does nothing, and returns `device`. With `tensors`, the ranks will
    exchange activations.
    """
    if not _under_torchrun():
        return device
    import torch
    import torch.distributed as dist

    from lenstap.instrument.model.loading import resolve_device

    if device == "cuda" or (device is None and torch.cuda.is_available()):
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    place = resolve_device(device)
    if place.type == "cuda":
        torch.cuda.set_device(place)
    if not dist.is_initialized():
        # For small objects gloo will do, and it works even where ranks share a GPU.
        backend = "nccl" if tensors and place.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=_LONGEST_WAIT)
        click.get_current_context().call_on_close(dist.destroy_process_group)
    return str(place)


def wait_for_ranks() -> None:
    if _under_torchrun():
        from lenstap.core.ranks import gather

        gather(None)


def _under_torchrun() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
