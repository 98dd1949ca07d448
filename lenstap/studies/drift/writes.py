"""A second pass, which reads what each head and MLP writes at the word, and where heads look."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import sites_of_kind
from lenstap.instrument.text.words import Target
from lenstap.studies.drift.word_batch import word_batches

_KINDS = ("head", "attn_out", "mlp_out", "pattern")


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
    kinds = (*_KINDS, "resid_pre", "resid_mid") if anatomy.post_norm else _KINDS
    sites = {site.name: site for kind in kinds for site in sites_of_kind(anatomy, kind)}
    batches = list(word_batches(anatomy, targets, pooling))
    parts: dict[tuple[str, int], list[Tensor]] = {}
    devices, patterns = {}, {}
    for batch in tqdm(batches, desc="Heads and MLPs", unit="batch", disable=not progress):
        for name, tokens in batch.read(sites, missing_ok=True).items():
            kind, layer = key = sites[name].kind, sites[name].layer
            if kind != "pattern":
                parts.setdefault(key, []).append(tokens.cpu())
                devices[key] = tokens.device
                continue
            pooled = batch.pool(tokens.flatten(1)).unflatten(1, tokens.shape[1:])
            for index, pattern in zip(batch.indices, pooled, strict=True):
                patterns[index, layer] = pattern[:, : len(targets[index].token_ids)]
    return Writes(
        torch.cat([torch.tensor(batch.indices)[batch.row] for batch in batches]),
        torch.cat([batch.weight for batch in batches]),
        {key: torch.cat(tensors) for key, tensors in parts.items() if len(tensors) == len(batches)},
        devices,
        patterns,
    )
