"""What counts as rounding, when two ways of running a model are compared."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import first_tensor, run_trunk, undisturbed

# Kernels differ by batch shape, so even float32 agrees with itself only to about 1e-5.
_LEAST, _MOST = 1e-4, 0.05
# A model magnifies some directions far more than others, so one nudge may miss them.
_STRIPE_WIDTHS = (1, 2, 4, 8)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest distance between vectors, relative to the expected one's length."""
    if actual.shape != expected.shape:
        return torch.inf
    expected = expected.to(actual.device, torch.float32)
    distance = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return float(distance.nan_to_num(nan=torch.inf).max())


def tolerance(anatomy: Anatomy, prompt: Sequence[int] | None = None) -> float:
    """The relative error that rounding explains.

    Some models, such as Pythia, magnify rounding. Given a prompt, this allows for that, at the
    cost of five forwards.
    """
    noise = 0.0 if prompt is None else _magnified(anatomy, prompt)
    return min(max(_LEAST, 16 * torch.finfo(anatomy.dtype).eps, 4 * noise), _MOST)


def is_rounding(anatomy: Anatomy, error: float, prompt: Sequence[int]) -> bool:
    """Whether rounding explains this relative error. Runs the model only if in doubt."""
    return error <= tolerance(anatomy) or (error <= _MOST and error <= tolerance(anatomy, prompt))


def _magnified(anatomy: Anatomy, prompt: Sequence[int]) -> float:
    """The most that any state moves when the embeddings change in their last digit."""
    token_ids = torch.tensor([list(prompt)], device=anatomy.device)
    plain: list[Tensor] = []
    errors: list[float] = []

    def keep(_: nn.Module, __: object, output: Any) -> None:
        plain.append(first_tensor(output).clone())

    def compare(_: nn.Module, __: object, output: Any) -> None:
        errors.append(relative_error(first_tensor(output), plain[len(errors) % len(plain)]))

    def nudge(width: int, _: nn.Module, __: object, output: Tensor) -> Tensor:
        # Up and down in stripes, since a norm would undo one change of scale.
        signs = torch.arange(output.shape[-1], device=output.device) // width % 2 * 2 - 1
        return output * (1 + 2 * torch.finfo(output.dtype).eps * signs).to(output.dtype)

    ends = {*(block.module for block in anatomy.blocks), anatomy.final_norm or anatomy.embedding}
    for width in (0, *_STRIPE_WIDTHS):  # First with no nudge.
        with undisturbed(anatomy.model), ExitStack() as hooks:
            if width:
                hooks.enter_context(anatomy.embedding.register_forward_hook(partial(nudge, width)))
            for module in ends:
                hooks.enter_context(module.register_forward_hook(compare if width else keep))
            run_trunk(anatomy, token_ids)
    return max(errors)
