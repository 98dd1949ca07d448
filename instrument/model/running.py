"""Running a model on our own batches, without disturbing its owner."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lenstap.instrument.model.anatomy import Anatomy


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients or autocast; each module gets its own mode back.

    Watches entered earlier neither see nor count these forwards, so enter your own watch inside.
    A compiled model runs eagerly, which spares it a recompile for each of our shapes and hooks.
    """
    modes = [(module, module.training) for module in model.modules()]
    device_type = next(model.parameters()).device.type
    try:
        for module, _ in modes:
            module.training = False
        with (
            pausing(),
            torch.compiler.set_stance("force_eager"),
            torch.no_grad(),
            torch.autocast(device_type, enabled=False),
        ):
            yield
    finally:
        for module, training in modes:
            module.training = training


def run_trunk(anatomy: Anatomy, token_ids: Tensor, mask: Tensor | None = None) -> None:
    """Everything up to the final state, for the sake of the hooks. Skips the unembedding."""
    anatomy.trunk(input_ids=token_ids, attention_mask=mask, use_cache=False)


_pauses = 0


def open_pauses() -> int:
    return _pauses


@contextmanager
def pausing() -> Iterator[None]:
    """Silence the pausable hooks that exist so far. Those made inside the block do fire."""
    global _pauses
    _pauses += 1
    try:
        yield
    finally:
        _pauses -= 1
