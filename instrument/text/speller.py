"""Prompts and answers for one model, from texts, named spans, chats or token ids."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from operator import index
from typing import Any

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.text.chat import Chat, as_chat
from lenstap.instrument.text.encoding import (
    Encoded,
    encode_after,
    encode_with_offsets,
    spell,
    uses_bos,
)
from lenstap.instrument.text.loading import tokenizer_for


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    #: As it was tokenised. None if the prompt was given as token ids.
    text: str | None = None
    #: Each named span's positions. A token belongs to the span that holds its last character.
    spans: dict[str, range] = field(default_factory=dict)
    #: Where a bidirectional model's mask token stands, if the text has exactly one.
    mask: int | None = None


class Speller:
    """Turns what the user gave into token ids. It looks for a tokenizer only when it meets text."""

    def __init__(self, model: Any, anatomy: Anatomy, tokenizer: Any, bos: bool | None) -> None:
        self._model, self._anatomy, self._given, self._bos = model, anatomy, tokenizer, bos
        self._bidirectional = not anatomy.causal
        #: Whether BOS was put before the prompts. Token ids are used as they are.
        self.added_bos = False

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_for(self._model, self._given)

    def read_all(self, given: Any, name: str) -> list[Prompt]:
        """One prompt or many, also as a tensor or a tokenizer's output."""
        encoded = isinstance(given, Mapping) and {"input_ids", "attention_mask"} & set(given)
        listed = _unpadded(given, name) if encoded else _listed(given)
        if not isinstance(listed, Sequence | Mapping | Chat) or not listed:
            raise InputError(f"{name} must be texts or token ids; got {given!r}")
        if not isinstance(listed, list) or isinstance(listed[0], int) or as_chat(listed):
            listed = [listed]
        return [self.read(item, f"{name} prompt {n}") for n, item in enumerate(listed, 1)]

    def read(self, given: Any, name: str) -> Prompt:
        """A text, a chat, token ids, or a dict of named spans that are joined in order."""
        text = given if isinstance(given, str) else as_chat(given)
        if text is not None:
            return self._prompt(self._encoded(text, name), name)
        if not isinstance(given, Mapping):
            return Prompt(self._given_ids(given, name))
        parts = list(given.values())
        if all(isinstance(part, str) for part in parts):
            encoded = self._encoded("".join(parts), name)
            return self._prompt(encoded, name, _spans(given, _token_edges(encoded, parts)))
        if not all(isinstance(part, list) for part in _listed(parts)):
            raise InputError(f"the spans of {name} must be all texts or all lists of token ids")
        token_ids = self._given_ids([token for part in parts for token in part], name)
        return Prompt(token_ids, spans=_spans(given, [0, *accumulate(map(len, parts))]))

    def prompts(self, given: Any, name: str) -> list[list[int]]:
        return [prompt.token_ids for prompt in self.read_all(given, name)]

    def prompt(self, given: Any, name: str) -> list[int]:
        return self.read(given, name).token_ids

    def answer(self, after: Prompt | str | None, given: Any, name: str) -> list[int]:
        """The tokens of an answer as they come after that prompt, or in place of its mask."""
        if not isinstance(given, str):
            listed = _listed(given)
            return self.checked(listed if isinstance(listed, list) else [listed], name)
        before = after.text if isinstance(after, Prompt) else after
        before = "" if self._bidirectional or before is None else before
        return self.checked(encode_after(self.tokenizer, before, given), name)

    def token(self, given: Any, name: str, after: Prompt | str | None = None) -> int:
        """An answer that must be one token."""
        token_ids = self.answer(after, given, name)
        if len(token_ids) != 1:
            pieces = [self.spell(token_id) for token_id in token_ids]
            raise InputError(
                f"{name} must be one token, but {given!r} is {pieces}; mind the leading space"
            )
        return token_ids[0]

    def checked(self, given: Any, name: str) -> list[int]:
        """Token ids that this model can take."""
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
        return spell(self.tokenizer, [token_id])[0]

    def _encoded(self, text: str | Chat, name: str) -> Encoded:
        if not text:
            raise InputError(f"{name} is empty")
        bos = self._bos or False if isinstance(text, Chat) else self._bos
        self.added_bos = uses_bos(self.tokenizer, bos, self._bidirectional)
        return encode_with_offsets(self.tokenizer, text, bos=bos, bidirectional=self._bidirectional)

    def _prompt(self, encoded: Encoded, name: str, spans: dict[str, range] | None = None) -> Prompt:
        token_ids = self.checked(encoded.token_ids, name)
        mask_id = self.tokenizer.mask_token_id if self._bidirectional else None
        masks = [slot for slot, token_id in enumerate(token_ids) if token_id == mask_id]
        mask = masks[0] if len(masks) == 1 else None
        return Prompt(token_ids, encoded.text, spans or {}, mask)

    def _given_ids(self, given: Any, name: str) -> list[int]:
        if self._bos:
            raise InputError("bos=True applies to text; token ids are used as they are")
        return self.checked(given, name)


def _token_edges(encoded: Encoded, parts: Sequence[str]) -> list[int]:
    """The position at which each part starts, and the one after the last part."""
    if encoded.offsets is None:
        raise InputError("this tokenizer gives no character offsets; give the spans as token ids")
    own = encoded.offsets[encoded.opening : len(encoded.offsets) - encoded.closing]
    last_characters = [max(right - 1, 0) for _, right in own]
    starts = [0, *accumulate(map(len, parts))]
    return [encoded.opening + bisect_left(last_characters, start) for start in starts]


def _spans(names: Mapping[Any, Any], edges: Sequence[int]) -> dict[str, range]:
    return {str(name): range(*ends) for name, ends in zip(names, pairwise(edges), strict=True)}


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
