"""Pairs of answer tokens."""

from collections.abc import Sequence
from typing import Any

from lenstap.core.errors import InputError
from lenstap.instrument.text.speller import Speller as Speller
from lenstap.instrument.text.speller import _listed


def answer_ids(speller: Speller, answers: Any, n_pairs: int) -> list[list[int]]:
    """A (right, wrong) pair of token ids for each prompt. One pair serves them all."""
    listed = _listed(answers)
    if isinstance(listed, str) or not isinstance(listed, Sequence):
        raise InputError(f"answers must be a (right, wrong) pair for each prompt; got {answers!r}")
    if len(listed) == 2 and all(isinstance(answer, str | int) for answer in listed):
        listed = [listed] * n_pairs
    if len(listed) != n_pairs:
        raise InputError(f"got {len(listed)} answers for {n_pairs} prompts")
    pairs = []
    for number, pair in enumerate(listed, 1):
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise InputError(f"answer {number} must be a (right, wrong) pair; got {pair!r}")
        pairs.append([speller.token(answer, f"each answer of pair {number}") for answer in pair])
    return pairs
