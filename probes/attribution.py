"""Sharing a block's change in identity and in separation among the vectors that it adds.

Both measures depend on unit vectors alone, and a unit vector's change is an exact linear map of
what the block adds. So each measure has a *reader*: a vector whose dot product with any one
addition is that addition's share. The shares sum to the change with nothing left over, and do
not depend on the order of the additions.
"""

import torch
from torch import Tensor, nn

from lenstap.instrument.model.weights import project
from lenstap.probes import separations
from lenstap.probes.formulas import unit
from lenstap.probes.separations import Labels


def identity_reader(before: Tensor, after: Tensor, embedding: Tensor) -> Tensor:
    """All [n, d]. Row i's dot product with `after - before` is context i's change in identity."""
    return _through_normalisation(before, after, unit(embedding))


def separation_reader(
    before: Tensor,
    after: Tensor,
    senses: Labels,
    groups: Labels | None = None,
) -> Tensor:
    """The dot products with `after - before`, summed over rows, are the change in separation.

    Separation is a quadratic form, and x'Wx - y'Wy = (x - y)'W(x + y). NaN where it is undefined.
    """
    sense, group = separations.number_senses_and_groups(senses, groups, len(before))
    both, members = unit(before) + unit(after), separations.membership(sense)
    pairs = separations.count_pairs(members, group)
    weights = torch.sub(*separations.sense_weights(pairs)) / pairs.clamp(min=1)
    slope = torch.zeros_like(both)
    for weight, member in zip(weights[:, sense], members, strict=True):
        by_group = torch.zeros_like(both).index_add_(0, group, both * member[:, None])
        slope += weight[:, None] * (by_group.sum(0) - by_group[group])
    return _through_normalisation(before, after, slope)


def head_writes(mixer: nn.Module, z: Tensor) -> Tensor:
    """[n, heads, d_head] to [n, heads, d]: what each head adds, without the projection's bias.

    Runs the projection itself on one head at a time, so its layout and any LoRA are its own affair.
    """
    n, heads, _ = z.shape
    alone = torch.eye(heads + 1, heads, dtype=z.dtype, device=z.device)[None, :, :, None]
    outputs = project(mixer, (z[:, None] * alone).reshape(1, n * (heads + 1), -1))
    outputs = outputs.reshape(n, heads + 1, -1).cpu().double()
    return outputs[:, :-1] - outputs[:, -1:]


def _through_normalisation(before: Tensor, after: Tensor, reader: Tensor) -> Tensor:
    """J @ reader, for the symmetric J with unit(after) - unit(before) = J @ (after - before)."""
    before, after = before.double(), after.double()
    a, b = (state.norm(dim=-1, keepdim=True) for state in (before, after))
    both = before + after
    along = (both * reader).sum(-1, keepdim=True)
    mapped: Tensor = (reader * (a + b) - both * along / (a + b)) / (2 * a * b)
    return mapped
