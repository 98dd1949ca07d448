"""Text to token ids and back, with one rule for special tokens.

`bos=None` follows the tokenizer, True and False overrule it, and BOS is never doubled. A chat
template brings its own. For a causal model nothing is appended: an EOS after the last word would
move the readout. A bidirectional model or a classifier gets both ends, as in [CLS] ... [SEP].
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lenstap.core.errors import InputError
from lenstap.core.values import as_python
from lenstap.instrument.text.chat import Chat, render_with_roles


@dataclass(frozen=True)
class Encoded:
    """A text's tokens, and the characters that each one spells."""

    #: As it was tokenised: for a chat, what the template made of it.
    text: str
    token_ids: list[int]
    #: (0, 0) for an added special token. None if the tokenizer gives no offsets.
    offsets: list[tuple[int, int]] | None
    #: How many special tokens were added at either end.
    opening: int
    closing: int
    #: For a chat, the positions of each role's contents.
    roles: dict[str, tuple[int, ...]] = field(default_factory=dict)


def uses_bos(tokenizer: Any, bos: bool | None, bidirectional: bool = False) -> bool:
    return bool(special_tokens(tokenizer, bos, bidirectional)[0])


def special_tokens(
    tokenizer: Any, bos: bool | None = None, bidirectional: bool = False
) -> tuple[list[int], list[int]]:
    """The tokens that go before a text, and after it."""
    if bos is not None and not bidirectional:
        if bos and tokenizer.bos_token_id is None:
            raise InputError("a BOS token was asked for, but this tokenizer has none")
        return [tokenizer.bos_token_id] * bos, []
    plain, framed = _plain(tokenizer, "a"), tokenizer("a")["input_ids"]
    start = framed.index(plain[0]) if plain else len(framed)
    if bidirectional:
        return ([] if bos is False else framed[:start]), framed[start + len(plain) :]
    return (framed[:1] if start and framed[0] == tokenizer.bos_token_id else []), []


def encode_with_offsets(
    tokenizer: Any,
    text: str | Chat,
    *,
    bos: bool | None = None,
    bidirectional: bool = False,
    closed: bool = False,
) -> Encoded:
    """`closed` is for a model that scores a finished text or chat, and does not go on with it."""
    roles: dict[str, list[range]] = {}
    before, after = special_tokens(tokenizer, bos, bidirectional)
    if isinstance(text, Chat):
        if text.pictures:
            raise InputError("a chat with an image cannot be read here; give text alone")
        text, roles = render_with_roles(tokenizer, text, ask=False if closed else None)
        before = before if bos else []
    elif closed:
        after = special_tokens(tokenizer, None, bidirectional=True)[1]
    token_ids, offsets = tokens_and_offsets(tokenizer, text)
    before = [] if token_ids[: len(before)] == before else before
    after = [] if token_ids[len(token_ids) - len(after) :] == after else after
    if offsets is not None:
        offsets = [*[(0, 0)] * len(before), *offsets, *[(0, 0)] * len(after)]
    spans = role_positions(roles, offsets and offsets[: len(offsets) - len(after)])
    return Encoded(text, [*before, *token_ids, *after], offsets, len(before), len(after), spans)


def tokens_and_offsets(tokenizer: Any, text: str) -> tuple[list[int], Any]:
    """With nothing added. Only the `tokenizers` library has offsets; some others raise if asked."""
    wish = {"return_offsets_mapping": True} if getattr(tokenizer, "is_fast", False) else {}
    found = tokenizer(text, add_special_tokens=False, verbose=False, **wish)
    return found["input_ids"], found.get("offset_mapping")


def role_positions(
    roles: Mapping[str, Sequence[range]], offsets: Sequence[tuple[int, int]] | None
) -> dict[str, tuple[int, ...]]:
    """The positions of the tokens that spell any of each role's characters."""
    if not offsets or not roles:
        return {}
    lefts, rights = zip(*offsets, strict=True)

    def covering(said: range) -> range:
        return range(bisect_right(rights, said.start), bisect_left(lefts, said.stop))

    return {
        role: tuple(sorted({slot for said in turns for slot in covering(said)}))
        for role, turns in roles.items()
    }


def encode(tokenizer: Any, text: str | Chat, *, bos: bool | None = None) -> list[int]:
    return encode_with_offsets(tokenizer, text, bos=bos).token_ids


def encode_after(tokenizer: Any, before: str, text: str) -> list[int]:
    """The tokens of `text` where it follows `before`, or with "" anywhere inside a text.

    Alone, SentencePiece would give it a word-start mark. Where it would merge with the end of
    `before`, whose tokens are fixed by now, it starts a token of its own.
    """
    for lead in filter(None, (before, "\n")):
        start, whole = _plain(tokenizer, lead), _plain(tokenizer, lead + text)
        if whole[: len(start)] == start:
            return whole[len(start) :]
    return _plain(tokenizer, text)


def decode_each(tokenizer: Any, token_ids: Iterable[int]) -> list[str]:
    """Each token's text, with its leading space. Part of a character comes as U+FFFD."""
    # SentencePiece drops the space of a text's first token, so each is decoded after another.
    anchor, options = _plain(tokenizer, "a"), {"clean_up_tokenization_spaces": False}
    skip = len(tokenizer.decode(anchor, **options))
    wanted = _whole_numbers(token_ids)
    texts = {i: tokenizer.decode([*anchor, i], **options)[skip:] for i in set(wanted)}
    return [texts[token_id] for token_id in wanted]


def spell(tokenizer: Any, token_ids: Iterable[int]) -> list[str]:
    r"""A label for each token: its text, with stray bytes as \xe5, or else its id as <50300>."""
    wanted = _whole_numbers(token_ids)
    texts = decode_each(tokenizer, wanted)
    if getattr(tokenizer, "decoder", ...) is None:  # Its spaces part tokens, and are not of them.
        texts = [text.removeprefix(" ") for text in texts]
    return [
        text if text and "\ufffd" not in text else _spell_bytes(tokenizer, token_id, text)
        for token_id, text in zip(wanted, texts, strict=True)
    ]


def _spell_bytes(tokenizer: Any, token_id: int, text: str) -> str:
    # Not at the top: the readers import this module, and must stay quick to start.
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    piece = tokenizer.convert_ids_to_tokens(token_id) if token_id < len(tokenizer) else None
    if piece is None:
        return f"<{token_id}>"
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1]).decode(errors="backslashreplace")
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    if text and all(char in byte_of for char in piece):
        return bytes(byte_of[char] for char in piece).decode(errors="backslashreplace")
    return text or str(piece)


def _plain(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _whole_numbers(token_ids: Any) -> list[int]:
    return list(map(int, as_python(token_ids)))
