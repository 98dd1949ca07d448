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


def identity(hidden: Tensor, embedding: Tensor) -> Tensor:
    """cos(h, e), where e is the token's row of the embedding table. Broadcasts."""
    return _cosine(hidden, embedding)


def context(hidden_a: Tensor, hidden_b: Tensor) -> Tensor:
    """cos(h_a, h_b), for one word in two texts. Broadcasts."""
    return _cosine(hidden_a, hidden_b)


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
    lowest, state = contexts.min(0)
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
    return (vectors.double() - mean) * torch.where(std > 0, 1 / std, 0)


def mean_pairwise_cosine(unit_sum: Tensor, n: Tensor) -> Tensor:
    """From the sum of n unit vectors. Over the tokens of a corpus, this is the anisotropy."""
    return torch.where(n > 1, (unit_sum.square().sum(-1) - n) / (n * (n - 1)), torch.nan)


def self_similarity(
    unit_sum: Tensor, n: Tensor, same_text: Tensor, same_text_pairs: Tensor
) -> Tensor:
    """Mean cosine between a word's n occurrences, over pairs from different texts.

    `same_text` sums the cosines of the ordered pairs from one text, self-pairs included.
    """
    pairs = n * n - same_text_pairs
    return torch.where(pairs > 0, (unit_sum.square().sum(-1) - same_text) / pairs, torch.nan)


def intra_sentence_similarity(vector_sum: Tensor, unit_sum: Tensor, n: Tensor) -> Tensor:
    """Mean cosine between a sentence's n tokens and their mean vector."""
    return (unit(vector_sum) * unit_sum).sum(-1) / n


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


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    a, b = a.to(dtype), b.to(dtype)
    lengths: Tensor = a.norm(dim=-1) * b.norm(dim=-1)
    return (a * b).sum(-1) / lengths.clamp(min=torch.finfo(dtype).tiny)


def _first(reached: Tensor) -> Tensor:
    return torch.where(reached.any(0), reached.byte().argmax(0), NEVER)
