"""A second pass, which reads what each head and MLP writes at the word, and where heads look."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core.errors import InputError
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import run_trunk
from lenstap.instrument.model.sites import block_site, find_site
from lenstap.instrument.text.words import Target
from lenstap.studies.drift.word_batch import word_batches

_KINDS = ("head", "attn_out", "mlp_out")


@dataclass(frozen=True, eq=False)
class Writes:
    """One row for each pooled token. What the architecture does not expose is absent."""

    #: The target that each token belongs to, and its weight in the pooling.
    owner: Tensor
    weight: Tensor
    #: By (kind of site, layer), in the model's dtype on the CPU.
    values: dict[tuple[str, int], Tensor]
    #: The device that each of those was on.
    devices: dict[tuple[str, int], torch.device]
    #: By (target, layer): the word's attention to each position, [heads, length].
    patterns: dict[tuple[int, int], Tensor]


def read_writes(
    anatomy: Anatomy, targets: Sequence[Target], pooling: str, progress: bool
) -> Writes:
    sites = {}
    for layer in range(anatomy.n_layers):
        for kind in _KINDS:
            with suppress(InputError):
                find_site(anatomy, block_site(kind, layer))
                sites[block_site(kind, layer)] = (kind, layer)
    batches = list(word_batches(targets, pooling, anatomy.device))
    parts: dict[tuple[str, int], list[Tensor]] = {}
    attended: dict[int, Tensor] = {}
    devices, patterns = {}, {}

    def keep(key: tuple[str, int], grid: Tensor, **_: object) -> None:
        if grid.shape[:2] == batch.token_ids.shape:
            parts.setdefault(key, []).append(batch.pooled_tokens(grid))

    def keep_pattern(layer: int, _: object, output: Any) -> None:
        rows, slots = batch.token_ids.shape
        for item in output if isinstance(output, tuple) else ():
            if isinstance(item, Tensor) and item.shape == (rows, anatomy.n_heads, slots, slots):
                attended[layer] = batch.pooled_tokens(item.transpose(1, 2))

    with _eager_attention(anatomy), Taps(anatomy, sites) as taps, Hooks() as hooks:
        for site, key in sites.items():
            taps.add_hook(site, partial(keep, key))
        for layer, block in enumerate(anatomy.blocks):
            if block.attention is not None:
                hooks.after(block.attention, partial(keep_pattern, layer))
        for batch in tqdm(batches, desc="Heads and MLPs", unit="batch", disable=not progress):
            run_trunk(anatomy, batch.token_ids, batch.mask)
            for key, tensors in parts.items():
                devices[key], tensors[-1] = tensors[-1].device, tensors[-1].cpu()
            for layer, tokens in attended.items():
                pooled = batch.pool(tokens.flatten(1)).unflatten(1, (anatomy.n_heads, -1))
                for index, pattern in zip(batch.indices, pooled, strict=True):
                    patterns[index, layer] = pattern[:, : targets[index].last + 1]
    return Writes(
        torch.cat([torch.tensor(batch.indices)[batch.row] for batch in batches]),
        torch.cat([batch.weight for batch in batches]),
        {key: torch.cat(tensors) for key, tensors in parts.items() if len(tensors) == len(batches)},
        devices,
        patterns,
    )


@contextmanager
def _eager_attention(anatomy: Anatomy) -> Iterator[None]:
    """Fused attention never forms the pattern. The model's own setting is put back."""
    config = anatomy.config
    original = config._attn_implementation_internal
    config._attn_implementation_internal = "eager"
    try:
        yield
    finally:
        config._attn_implementation_internal = original
