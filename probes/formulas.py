"""Each measure on plain tensors. A trajectory has its states on the first axis."""

from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from lenstap.instrument.model.unembedding import Unembedding

#: Stands for a state that is never reached. Tables show an empty cell.
NEVER = -1
HALF_LIFE_THRESHOLD = 0.1
# Context and identity are both 1 at state 0 of a rotary model; rounding must not order them.
_TIE = 1e-6


def unit(vectors: Tensor) -> Tensor:
    """Length 1 along the last axis, in float64. A zero vector stays zero."""
    return torch.nn.functional.normalize(vectors.double(), dim=-1, eps=1e-300)


def length(vectors: Tensor) -> Tensor:
    """The Euclidean norm along the last axis, in float32 at least."""
    dtype = torch.promote_types(vectors.dtype, torch.float32)
    lengths: Tensor = torch.linalg.vector_norm(vectors, dim=-1, dtype=dtype)
    return lengths


def cosine(a: Tensor, b: Tensor, lengths: Tensor | None = None) -> Tensor:
    """The cosine along the last axis, in float32 at least. `lengths` is their product, if known."""
    dtype = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    a, b = a.to(dtype), b.to(dtype)
    lengths = length(a) * length(b) if lengths is None else lengths
    # No matrix product, which a training loop may have switched to TF32.
    return (a * b).sum(-1) / lengths.clamp(min=torch.finfo(dtype).tiny)


def identity(hidden: Tensor, embedding: Tensor) -> Tensor:
    """cos(h, e), where e is the token's row of the embedding table. Broadcasts."""
    return cosine(hidden, embedding)


def context(hidden_a: Tensor, hidden_b: Tensor) -> Tensor:
    """cos(h_a, h_b), for one word in two texts. Broadcasts."""
    return cosine(hidden_a, hidden_b)


def context_with_others(vectors: Tensor, cell: Tensor | None = None) -> Tensor:
    """For each of a word's [n, d] occurrences, its mean context with those of other cells.

    Cells count from 0. By default each occurrence is its own. NaN where there is no other.
    """
    units = unit(vectors)
    cell = torch.arange(len(units), device=units.device) if cell is None else cell
    sizes = cell.bincount()
    own = units.new_zeros(len(sizes), units.shape[1]).index_add_(0, cell, units)[cell]
    return _mean_over((units * (units.sum(0) - own)).sum(1), len(cell) - sizes[cell])


def half_life(identities: Tensor, threshold: float = HALF_LIFE_THRESHOLD) -> Tensor:
    """The first state with identity below the threshold, or NEVER."""
    return _first(identities < threshold)


def context_dominance(contexts: Tensor, identities: Tensor) -> Tensor:
    """The first state where context is below identity, or NEVER."""
    return _first(contexts < identities - _TIE)


class Phases(NamedTuple):
    """Context starts high, falls until `lowest_state`, and regains `recovery` by the last."""

    lowest_state: Tensor
    lowest: Tensor
    recovery: Tensor


def three_phases(contexts: Tensor) -> Phases:
    lowest = contexts.amin(0)
    # States can tie, as they do across a norm that only rescales; take the first.
    state = (contexts <= lowest + _TIE).byte().argmax(0)
    return Phases(state, lowest, contexts[-1] - lowest)


def anisotropy_adjusted(cosine: Tensor, anisotropy: Tensor) -> Tensor:
    """A cosine rescaled so that unrelated tokens score 0 and equal vectors still score 1.

    Subtraction alone would cancel in a separation, and would put context below identity at
    state 0, before the model has read any context.
    """
    return (cosine - anisotropy) / (1 - anisotropy)


def adjusted_separation(separation: Tensor, anisotropy: Tensor) -> Tensor:
    """Adjusted cosine within senses, minus adjusted cosine between them."""
    return separation / (1 - anisotropy)


def z_scored(vectors: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Each dimension in corpus standard deviations. One that never varies becomes 0."""
    return (vectors.double() - mean).mul_(torch.where(std > 0, 1 / std, 0))


def mean_pairwise_cosine(unit_sum: Tensor, n: Tensor) -> Tensor:
    """From the sum of n unit vectors. Over the tokens of a corpus, this is the anisotropy."""
    return self_similarity(unit_sum, n, n, n)


def self_similarity(
    unit_sum: Tensor, n: Tensor, same_text: Tensor, same_text_pairs: Tensor
) -> Tensor:
    """Mean cosine between a word's n occurrences, over pairs from different texts.

    `same_text` sums the cosines of the ordered pairs from one text, self-pairs included.
    """
    return _mean_over(unit_sum.square().sum(-1) - same_text, n * n - same_text_pairs)


def intra_sentence_similarity(vector_sum: Tensor, unit_sum: Tensor, n: Tensor) -> Tensor:
    """Mean cosine between a sentence's n tokens and their mean vector."""
    return cosine(vector_sum, unit_sum, length(vector_sum) * n)


def maximum_explainable_variance(occurrences: Tensor) -> Tensor:
    """The first squared singular value's share, for [..., n, d] vectors, not centred."""
    occurrences = occurrences.double()
    squares: Tensor = torch.linalg.eigvalsh(occurrences @ occurrences.mT)
    return squares[..., -1] / squares.sum(-1)


def rogue_shares(unit_sum: Tensor, unit_square_sum: Tensor) -> Tensor:
    """Each dimension's share of the anisotropy, from sums of unit vectors and of their squares."""
    contribution = unit_sum.square() - unit_square_sum
    return contribution / contribution.sum(-1, keepdim=True)


def top_next_tokens(head: Unembedding, final: Tensor, k: int = 5) -> tuple[Tensor, Tensor]:
    """Probabilities and ids, each [..., k], from a softmax over the whole vocabulary."""
    top = head.logits(final).softmax(-1).topk(min(k, len(head.weight)))
    return top.values, top.indices


def state_column(states: Tensor) -> "pd.arrays.IntegerArray":
    """States for a table, with an empty cell for NEVER."""
    values = states.cpu().numpy().astype("int64")
    return pd.arrays.IntegerArray(values, values == NEVER)


def _mean_over(total: Tensor, pairs: Tensor) -> Tensor:
    return torch.where(pairs > 0, total / pairs, torch.nan)


def _first(reached: Tensor) -> Tensor:
    return torch.where(reached.any(0), reached.byte().argmax(0), NEVER)
