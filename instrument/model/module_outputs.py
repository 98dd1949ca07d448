"""What any module gives for each token, learned from one small forward."""

from collections import defaultdict
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import evaluating, run_trunk
from lenstap.instrument.model.tensor_parallel import hides

# Sizes that a model's other axes are unlikely to have.
_ROWS, _SLOTS = 2, 7
#: While this is set, lenstap's own hooks let the forward pass.
in_trial: ContextVar[bool] = ContextVar("in_trial", default=False)


class _Call(NamedTuple):
    #: How many blocks had finished when the module was done, not counting itself.
    layer: int
    #: None unless the module gave a tensor of floats, alone or first.
    shape: tuple[int, ...] | None


_calls: WeakKeyDictionary[nn.Module, list[_Call]] = WeakKeyDictionary()


def module_at(anatomy: Anatomy, path: str) -> nn.Module | None:
    """A path may start at PEFT's wrapper or at the model inside it."""
    for root in (anatomy.outermost, anatomy.model) if path else ():
        with suppress(AttributeError):
            return root.get_submodule(path)
    return None


def output_of(anatomy: Anatomy, module: nn.Module, path: str) -> tuple[int, tuple[int, ...]]:
    """The module's layer and one token's shape, or an error that says why it is no site."""
    if module not in _calls:
        _calls.update(_trial(anatomy))
    in_block = any(module in block.module.modules() for block in anatomy.blocks)
    calls = _calls.get(module, [])
    if not calls or not (in_block or module in anatomy.trunk.modules()):
        raise InputError(f"{path} is no site: the language model does not call it before its head")
    if len(calls) > 1:
        raise InputError(f"{path} is no site: one forward calls it {len(calls)} times")
    layer, shape = calls[0]
    if shape and in_block and hides(anatomy.blocks[layer].module):
        owners = [
            m for m in anatomy.blocks[layer].module.children() if module in [*m.modules()][1:]
        ]
        if hasattr(module, "out_features"):  # Its parts are gathered.
            shape = *shape[:-1], int(module.out_features)  # type: ignore[arg-type]
        elif any(map(hides, owners)):
            raise InputError(f"under tensor parallelism a rank computes only a part of {path}")
    if shape and shape[:2] == (_ROWS, _SLOTS) and len(shape) in (3, 4):
        return layer, shape[2:]
    if shape and shape[:-1] == (_ROWS * _SLOTS,) and in_block:
        return layer, shape[1:]
    raise InputError(
        f"{path} is no site: for {_ROWS} rows of {_SLOTS} tokens it gives "
        f"{list(shape) if shape else 'no tensor of floats'}, and not [rows, tokens, ...]"
    )


def _trial(anatomy: Anatomy) -> dict[nn.Module, list[_Call]]:
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)
    blocks, done = {block.module for block in anatomy.blocks}, 0

    def note(module: nn.Module, _: object, output: Any) -> None:
        nonlocal done
        first = output[0] if isinstance(output, tuple | list) and output else output
        fits = isinstance(first, Tensor) and first.is_floating_point()
        calls[module].append(_Call(done, tuple(first.shape) if fits else None))
        done += module in blocks

    with ExitStack() as stack:
        stack.callback(in_trial.reset, in_trial.set(True))
        stack.enter_context(evaluating(anatomy))
        for module in anatomy.trunk.modules():
            stack.enter_context(module.register_forward_hook(note))
        tokens = torch.arange(1, _ROWS * _SLOTS + 1, device=anatomy.device) % anatomy.vocab_size
        run_trunk(anatomy, tokens.view(_ROWS, _SLOTS))
    return calls
