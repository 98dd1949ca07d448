"""Prompts and answer tokens, from text or token ids."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import index
from typing import Any

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.text.encoding import encode, tokenizer_for, uses_bos


class Speller:
    """Turns what the user gave into token ids. It looks for a tokenizer only when it meets text."""

    def __init__(self, model: Any, anatomy: Anatomy, tokenizer: Any, bos: bool | None) -> None:
        self._model, self._anatomy, self._given, self._bos = model, anatomy, tokenizer, bos
        #: Whether BOS was put before the prompts. Token ids are used as they are.
        self.added_bos = False

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_for(self._model, self._given)

    def prompts(self, given: Any, name: str) -> list[list[int]]:
        """One prompt or many, as texts, lists of ids, a tensor or a tokenizer's output."""
        listed = _unpadded(given, name) if isinstance(given, Mapping) else _listed(given)
        if not isinstance(listed, Sequence) or not listed:
            raise InputError(f"{name} must be texts or token ids; got {given!r}")
        if isinstance(listed, str) or isinstance(listed[0], int):
            listed = [listed]
        return [self.prompt(item, f"{name} prompt {n}") for n, item in enumerate(listed, 1)]

    def token(self, given: Any, name: str) -> int:
        if not isinstance(given, str):
            return self.checked([_listed(given)], name)[0]
        token_ids = encode(self.tokenizer, given, bos=False)
        if len(token_ids) != 1:
            pieces = [self.tokenizer.decode([token_id]) for token_id in token_ids]
            raise InputError(
                f"{name} must be one token, but {given!r} is {pieces}; mind the leading space"
            )
        return self.checked(token_ids, name)[0]

    def checked(self, given: Any, name: str) -> list[int]:
        try:
            token_ids = [index(token_id) for token_id in given]
        except TypeError:
            raise InputError(f"{name} must be text or whole token ids; got {given!r}") from None
        size, limit = self._anatomy.vocab_size, self._anatomy.context_length
        if not token_ids:
            raise InputError(f"{name} is empty")
        if not 0 <= min(token_ids) <= max(token_ids) < size:
            raise InputError(f"{name} has a token id outside the model's 0 to {size - 1}")
        if limit is not None and len(token_ids) > limit:
            raise InputError(
                f"{name} has {len(token_ids)} tokens, over the model's context length of {limit}"
            )
        return token_ids

    def spell(self, token_id: int) -> str:
        """A token as text if a tokenizer is at hand, and otherwise its id."""
        if self._given is None and "tokenizer" not in vars(self):
            return str(token_id)
        return str(self.tokenizer.decode([token_id]))

    def prompt(self, given: Any, name: str) -> list[int]:
        if not isinstance(given, str):
            if self._bos:
                raise InputError("bos=True applies to text; token ids are used as they are")
            return self.checked(given, name)
        self.added_bos = uses_bos(self.tokenizer, self._bos)
        return self.checked(given and encode(self.tokenizer, given, bos=self.added_bos), name)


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


def _unpadded(encoded: Mapping[str, Any], name: str) -> Any:
    if "input_ids" not in encoded:
        raise InputError(f"{name} has no input_ids; it has {list(encoded)}")
    rows, masks = _listed(encoded["input_ids"]), _listed(encoded.get("attention_mask"))
    if masks is None or not rows:
        return rows
    try:
        if isinstance(rows[0], int):
            rows, masks = [rows], [masks]
        return [
            [token_id for token_id, real in zip(row, mask, strict=True) if real]
            for row, mask in zip(rows, masks, strict=True)
        ]
    except (TypeError, ValueError):
        raise InputError(f"the attention_mask of {name} must be shaped as its input_ids") from None


def _listed(given: Any) -> Any:
    if hasattr(given, "tolist"):
        return given.tolist()
    return [_listed(item) for item in given] if isinstance(given, list | tuple) else given
