"""Where a step broke off."""

import traceback
from dataclasses import dataclass

import torch

from lenstap.instrument.memory.layers import EMBEDDING, Layers


@dataclass(frozen=True)
class Failure:
    step: int
    #: None where no layer can be named, as in the backward pass of a skipped step.
    layer: str | None
    phase: str | None
    #: None where the loop caught an error of the backward pass before lenstap could see it.
    error: str | None

    def __str__(self) -> str:
        where = "" if self.layer is None else f" in {self.layer} ({self.phase})"
        return f"step {self.step} failed{where}" + (f": {self.error}" if self.error else "")


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator and cuBLAS raise plain RuntimeErrors.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def layer_in_traceback(error: BaseException, layers: Layers) -> str | None:
    """The innermost layer that the error passed through. Costs nothing until there is one."""
    names = {id(layer.module): layer.name for layer in layers if layer.module is not None}
    names |= {
        id(m): EMBEDDING for layer in layers if layer.name == EMBEDDING for m in layer.members
    }
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((names[id(caller)] for caller in reversed(callers) if id(caller) in names), None)
