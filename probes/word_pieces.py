"""Whether a token is a whole word or a piece of one, which depends on its neighbours."""

from typing import Any

import torch
from torch import Tensor

from lenstap.instrument.text.encoding import decode_each

PIECES = ("whole word", "first piece", "later piece", "other")


def letter_edges(tokenizer: Any) -> Tensor:
    """[vocabulary + 1, 2]: whether each token's text starts, and ends, with a letter."""
    texts = [*decode_each(tokenizer, range(len(tokenizer))), ""]
    return torch.tensor([[_is_letter(t[:1]), _is_letter(t[-1:])] for t in texts], device="cpu")


def piece_kinds(
    edges: Tensor, token_id: Tensor, position: Tensor, sequence: Tensor, keep: Tensor
) -> Tensor:
    """Indices into PIECES. A token whose deciding neighbour was not shown counts as other."""
    starts, ends = edges[token_id.clamp(-1, len(edges) - 1)].T
    follows = (
        (sequence == sequence.roll(1)) & (position == position.roll(1) + 1) & keep & keep.roll(1)
    )
    continues = follows & starts & ends.roll(1)
    decided = ends & (follows | ~starts | (position == 0)) & follows.roll(-1)
    opening = torch.where(continues.roll(-1), 1, 0)
    return torch.where(continues, 2, torch.where(decided, opening, 3))


def _is_letter(character: str) -> bool:
    # Part of a character's bytes decodes as U+FFFD, and is most often part of a letter.
    return character.isalpha() or character == "\ufffd"
