"""Cheaper forwards that stand in for a model's own modules, for the length of one batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from lenstap.core.devices import to_device
from lenstap.instrument.hooks.hooks import hidden_input, hidden_output

Forward = Callable[..., Any]


@contextmanager
def standing_in(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Shadow each module's forward, minding one that accelerate has already put there."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, earlier in before.items():
            vars(module).pop("forward", None)
            if earlier is not None:
                vars(module)["forward"] = earlier


def extra_outputs(output: Any) -> int | None:
    """How many items follow the stream, where a block returns a tuple."""
    return None if isinstance(output, Tensor) else len(output) - 1


def hand_on(extra: int | None, /, *args: Any, **kwargs: Any) -> Any:
    """For a block below the patch, which has these `extra_outputs`."""
    hidden = hidden_input(args, kwargs)
    return hidden if extra is None else (hidden, *[None] * extra)


def first_rows(count: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """For a block that only the first rows have reached. The others are handed on."""
    hidden = hidden_input(args, kwargs)
    cut = partial(_cut, len(hidden), count)
    output = forward(*cut(args), **{name: cut(value) for name, value in kwargs.items()})
    whole = torch.cat([hidden_output(output), hidden[count:]])
    return whole if isinstance(output, Tensor) else (whole, *output[1:])


def _cut(rows: int, count: int, value: Any) -> Any:
    # As a closure that calls itself, this would keep a batch alive until the collector ran.
    if isinstance(value, tuple):
        return tuple(_cut(rows, count, item) for item in value)
    by_row = isinstance(value, Tensor) and value.ndim > 1 and len(value) == rows
    return value[:count] if by_row else value


def only_at(read: tuple[Tensor, Tensor], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """For the last MLP, whose output matters only at the tokens that are read."""
    if kwargs or len(args) != 1 or args[0].ndim != 3:
        return forward(*args, **kwargs)
    read = to_device(read[0], args[0].device), to_device(read[1], args[0].device)
    output = forward(args[0][read].flatten(0, -2)[None])
    values = output if isinstance(output, Tensor) else output[0]
    spread = values.new_zeros(args[0].shape).index_put(read, values.reshape(*read[0].shape, -1))
    return spread if isinstance(output, Tensor) else (spread, *output[1:])


def zeros_for(layer: Any, inputs: Tensor) -> Tensor:
    """For an `nn.Linear` or a `Conv1D` whose output is replaced, or never read."""
    width = layer.out_features if isinstance(layer, nn.Linear) else layer.nf
    return inputs.new_zeros(*inputs.shape[:-1], width, device=layer.weight.device)


def fused_activations(model: nn.Module) -> dict[nn.Module, Forward]:
    """GPT-2's GELU makes eight passes over its input, and torch has the same function in one."""
    fused = partial(torch.nn.functional.gelu, approximate="tanh")
    return {module: fused for module in model.modules() if type(module) is NewGELUActivation}
