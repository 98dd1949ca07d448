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

_ROWS = 2
#: While this is set, lenstap's own hooks let the forward pass.
in_trial: ContextVar[bool] = ContextVar("in_trial", default=False)


class _Call(NamedTuple):
    #: How many blocks had finished when the module was done, not counting itself.
    layer: int
    #: None unless the module gave a tensor of floats, alone or first.
    shape: tuple[int, ...] | None
    is_tuple: bool
    #: Whether its two halves are alike, as the trial's two rows are.
    repeats: bool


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
    homes = [n for n, block in enumerate(anatomy.blocks) if module in block.module.modules()]
    calls, in_block, slots = _calls.get(module, []), bool(homes), _slots(anatomy)
    if not calls or not (in_block or module in anatomy.trunk.modules()):
        raise InputError(f"{path} is no site: the language model does not call it before its head")
    if len(calls) > 1:
        raise InputError(f"{path} is no site: one forward calls it {len(calls)} times")
    layer, shape, is_tuple, repeats = calls[0]
    # Blocks may have been removed since the trial.
    layer = homes[0] if homes else min(layer, anatomy.n_layers)
    *parents, own = path.split(".")
    if is_tuple and own in ("gate", "router"):
        raise InputError(
            f"{path} has chosen its experts by the time that it returns, so a patch would come "
            f"too late; its logits are the site 'blocks.{layer}.router'"
        )
    if shape and in_block and hides(anatomy.blocks[layer].module):
        owners = [
            m for m in anatomy.blocks[layer].module.children() if module in [*m.modules()][1:]
        ]
        if hasattr(module, "out_features"):  # Its parts are gathered.
            shape = *shape[:-1], int(module.out_features)  # type: ignore[arg-type]
        elif any(map(hides, owners)):
            raise InputError(f"under tensor parallelism a rank computes only a part of {path}")
    if shape and shape[:2] == (_ROWS, slots) and len(shape) in (3, 4):
        return layer, shape[2:]
    if shape and shape[:-1] == (_ROWS * slots,) and in_block:
        if "experts" in parents or not repeats:
            raise InputError(f"{path} is no site: it gets some tokens only, or in another order")
        return layer, shape[1:]
    raise InputError(
        f"{path} is no site: for {_ROWS} rows of {slots} tokens it gives "
        f"{list(shape) if shape else 'no tensor of floats'}, and not [rows, tokens, ...]"
    )


def _slots(anatomy: Anatomy) -> int:
    """A length that cannot be taken for a number of heads."""
    return next(n for n in (7, 11, 13, 17) if (anatomy.n_heads or 1) % n)


def _trial(anatomy: Anatomy) -> dict[nn.Module, list[_Call]]:
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)
    blocks, done = {block.module for block in anatomy.blocks}, 0
    tokens = torch.arange(1, _slots(anatomy) + 1, device=anatomy.device).repeat(_ROWS, 1)

    def note(module: nn.Module, _: object, output: Any) -> None:
        nonlocal done
        is_tuple = isinstance(output, tuple | list) and len(output) > 0
        first = output[0] if is_tuple else output
        fits = isinstance(first, Tensor) and first.is_floating_point()
        shape, repeats = tuple(first.shape) if fits else None, False
        if shape and shape[:-1] == (tokens.numel(),):
            one, other = first.float().chunk(_ROWS)
            repeats = bool((one - other).norm() <= 0.05 * one.norm())
        calls[module].append(_Call(done, shape, is_tuple, repeats))
        done += module in blocks

    with ExitStack() as stack:
        stack.callback(in_trial.reset, in_trial.set(True))
        stack.enter_context(evaluating(anatomy))
        for module in anatomy.trunk.modules():
            stack.enter_context(module.register_forward_hook(note))
        run_trunk(anatomy, tokens % anatomy.vocab_size)
    return calls
