"""Running a model on our own batches, without disturbing its owner."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lenstap.instrument.anatomy import Anatomy
from lenstap.instrument.hooks import pausing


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


def pad_right(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and their mask. A causal model never reads to its right, so no result changes."""
    width = max(map(len, sequences))
    token_ids = torch.tensor([[*ids, *[0] * (width - len(ids))] for ids in sequences])
    mask = torch.arange(width) < torch.tensor([len(ids) for ids in sequences])[:, None]
    return token_ids.to(device), mask.long().to(device)


def by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Indices in batches of like length, each at most `max_tokens` when padded (or one text)."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > max_tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def run_trunk(anatomy: Anatomy, token_ids: Tensor, mask: Tensor | None = None) -> None:
    """Everything up to the final state, for the sake of the hooks. Skips the unembedding."""
    anatomy.trunk(input_ids=token_ids, attention_mask=mask, use_cache=False)
