"""A stream of texts as batches of token ids, the same on every run and on every rank."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, count, islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_count
from lenstap.core.values import in_groups
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import any_shape, run_trunk
from lenstap.instrument.text.batching import (
    by_length,
    pad_right,
    padded_width,
    require_like_rotation,
)
from lenstap.instrument.text.chat import Chat, render, render_with_roles
from lenstap.instrument.text.encoding import (
    encode,
    encode_after,
    role_positions,
    special_tokens,
    tokens_and_offsets,
)

#: One entry of a corpus. Token ids are used as they are.
Text = str | Chat | tuple[int, ...]

# Rows are sorted by length within a window of this many batches, so that little is padding.
_WINDOW_BATCHES = 64
_CHARACTERS_AT_ONCE = 50_000


@dataclass(frozen=True, eq=False)
class TokenBatch:
    """Rows of token ids on the CPU, padded on the right."""

    #: Counts the batches of the whole corpus from 0.
    number: int
    token_ids: Tensor  # [rows, slots]
    #: [rows, slots], or None if no row is padded.
    mask: Tensor | None
    #: For each row, the text that it starts in, counted from 0.
    text: tuple[int, ...]
    #: For each row, the number of that text's tokens in earlier rows.
    offset: tuple[int, ...]
    n_tokens: int
    #: The texts that have been begun so far, for a progress bar.
    n_texts_read: int
    #: The rows whose text was longer than they are, with `clip`.
    n_clipped: int = 0
    #: [rows, slots]: which tokens lie in the roles that were asked for, if any were.
    in_roles: Tensor | None = None

    def run(self, anatomy: Anatomy) -> None:
        """Run the model up to its final state."""
        least, largest = map(int, self.token_ids.aminmax())
        if least < 0 or largest >= anatomy.vocab_size:
            raise InputError(
                f"the corpus has token id {least if least < 0 else largest}, but {anatomy.name} "
                f"has only {anatomy.vocab_size} embeddings; is it this model's tokenizer?"
            )
        token_ids, mask, slots = self.token_ids, self.mask, self.token_ids.shape[1]
        require_like_rotation(anatomy, [slots] if mask is None else mask.sum(1).tolist())
        if extra := padded_width(anatomy, slots) - slots:
            mask = pad(torch.ones_like(token_ids) if mask is None else mask, (0, extra))
            token_ids = pad(token_ids, (0, extra))
        mask = None if mask is None else to_device(mask, anatomy.device)
        with any_shape(anatomy):
            run_trunk(anatomy, to_device(token_ids, anatomy.device), mask)


class _InRole(int):
    """The id of a token in a role that was asked for. It stays one however rows are cut."""


class _Row(NamedTuple):
    token_ids: list[int]
    text: int
    offset: int
    clipped: bool = False


def row_length(anatomy: Anatomy, length: int | None, default: int = 1024) -> int:
    """The user's length if the model can take it, or else the default that it can."""
    limit = anatomy.context_length
    if length is None:
        return min(default, limit or default)
    require_count("length", length)
    if limit is not None and length > limit:
        raise InputError(f"length is {length}, but {anatomy.name} takes at most {limit} tokens")
    return length


def token_batches(
    texts: Iterable[Text],
    tokenizer: Any,
    *,
    length: int,
    batch_tokens: int = 1024,
    concatenate: bool = False,
    bos: bool | None = None,
    max_tokens: int | None = None,
    bidirectional: bool = False,
    clip: Literal["start", "end"] | None = None,
    format_1_joining: bool = False,
    roles: Collection[str] = (),
    to_last_word: bool = False,
    now: datetime | None = None,
) -> Iterator[TokenBatch]:
    """Every token of every text once, in rows of at most `length`. Blank texts are not counted.

    Each text has a row of its own, and a longer one goes on in further rows. With `concatenate`,
    the texts run on as the lines of a file do, blank ones too, and only the last row may be short.
    Every row gets the special tokens that a text would. `max_tokens` takes the first tokens.
    With `clip`, each text has one row, which holds its start or its end.
    `format_1_joining` drops blank lines and encodes each line alone, as such captures began.
    Of chats, `roles` are marked in each batch, `to_last_word` drops what the template writes after
    the last turn, and `now` is the time that a template may print.
    A corpus of token ids needs no tokenizer, and gets no special tokens.
    """
    texts = iter(texts)
    head = list(islice(texts, 1))
    texts, of_ids = chain(head, texts), any(isinstance(text, tuple) for text in head)
    opening, closing = ([], []) if of_ids else special_tokens(tokenizer, bos, bidirectional)
    if of_ids and bos:
        raise InputError("bos=True applies to text; token ids are used as they are")
    require_count("length", length, least=len(opening) + len(closing) + 1)
    require_count("batch_tokens", batch_tokens)
    if max_tokens is not None:
        require_count("max_tokens", max_tokens)
    running = concatenate and not format_1_joining
    chats = _ChatRules(roles, to_last_word, now)
    pieces = _pieces(texts, tokenizer, chats, end="\n" if concatenate else "", blanks=running)
    tokenized = _given_ids(texts) if of_ids else _tokenized(pieces, tokenizer, running)
    if clip is None:
        rows = _rows(tokenized, length - len(closing), opening, concatenate)
    elif concatenate:
        raise InputError("texts that are concatenated have no rows of their own")
    else:
        rows = _clipped(tokenized, length - len(closing), opening, keep_end=clip == "end")
    if closing:
        rows = (row._replace(token_ids=row.token_ids + closing) for row in rows)
    if max_tokens is not None:
        rows = _first(rows, max_tokens, closing)
    return _batches(rows, batch_tokens, marked=bool(roles))


class _Piece(NamedTuple):
    text: str
    #: A blank line has the number of the text before it.
    number: int
    #: The characters of the roles that are to be marked.
    marked: Mapping[str, list[range]] = {}


class _ChatRules(NamedTuple):
    roles: Collection[str]
    to_last_word: bool
    now: datetime | None

    def piece(self, tokenizer: Any, chat: Chat, number: int) -> _Piece:
        text, found = render_with_roles(tokenizer, chat, ask=False, now=self.now)
        spoken = [role for role, content in chat.turns if content.strip()]
        for role in self.roles:
            if role in spoken and role not in found:
                raise InputError(
                    f"the chat template drops or rewrites a turn of {role!r} in chat {number} of "
                    "the corpus, so its tokens cannot be found"
                )
        if self.to_last_word and spoken:
            if spoken[-1] in found:
                text = text[: found[spoken[-1]][-1].stop]
            else:  # The template rewrites a turn, as some do with reasoning.
                text = render(tokenizer, chat, now=self.now)
        return _Piece(text, number, {role: found[role] for role in self.roles if role in found})


def _given_ids(texts: Iterable[Text]) -> Iterator[tuple[int, list[int]]]:
    for number, token_ids in enumerate(filter(None, texts)):
        if not isinstance(token_ids, tuple):
            raise InputError(f"the corpus begins with token ids, but its entry {number} is text")
        yield number, list(token_ids)


def _pieces(
    texts: Iterable[Text], tokenizer: Any, chats: _ChatRules, *, end: str, blanks: bool
) -> Iterator[_Piece]:
    seen = 0
    for text in texts:
        if not isinstance(text, str | Chat):
            raise InputError(f"text {seen} of the corpus is not a string: {text!r:.60}")
        # A template ends its own turns, so a chat needs no line end.
        piece = (
            _Piece(text + end, seen)
            if isinstance(text, str)
            else chats.piece(tokenizer, text, seen)
        )
        if piece.text.strip():
            seen += 1
            yield piece
        elif blanks:
            yield piece._replace(number=max(seen - 1, 0))


def _tokenized(
    pieces: Iterable[_Piece], tokenizer: Any, running: bool
) -> Iterator[tuple[int, list[int]]]:
    """Each piece's number and tokens."""
    # SentencePiece marks the start of what it is given, which a line in running text is not.
    marks_start = running and encode(tokenizer, "a", bos=False) != encode_after(tokenizer, "", "a")
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    begun = False
    for group in in_groups(pieces, lambda piece: len(piece.text) + 1, _CHARACTERS_AT_ONCE):
        encoded = tokenizer([piece.text for piece in group], **options)["input_ids"]
        for piece, token_ids in zip(group, encoded, strict=True):
            inside, begun = marks_start and begun, True
            own = encode_after(tokenizer, "", piece.text) if inside else token_ids
            yield piece.number, _with_roles(tokenizer, piece, own) if piece.marked else own


def _with_roles(tokenizer: Any, piece: _Piece, token_ids: list[int]) -> list[int]:
    alone, offsets = tokens_and_offsets(tokenizer, piece.text)
    if offsets is None:
        raise InputError("this tokenizer gives no character offsets, so turns cannot be found")
    # In running text a chat may lack the word-start mark that it has alone.
    shift = len(token_ids) - len(alone)
    slots = {slot + shift for own in role_positions(piece.marked, offsets).values() for slot in own}
    return [_InRole(token) if slot in slots else token for slot, token in enumerate(token_ids)]


def _rows(
    tokenized: Iterable[tuple[int, list[int]]], length: int, prefix: list[int], concatenate: bool
) -> Iterator[_Row]:
    row, previous, earlier = None, -1, 0
    for text, token_ids in tokenized:
        offset, earlier = 0, earlier if text == previous else 0
        while offset < len(token_ids):
            if row is None:
                has_bos = token_ids[offset : offset + len(prefix)] == prefix
                row = _Row([] if has_bos else [*prefix], text, earlier + offset)
            part = token_ids[offset : offset + length - len(row.token_ids)]
            row.token_ids.extend(part)
            offset += len(part)
            if len(row.token_ids) == length or not concatenate:
                yield row
                row = None
        previous, earlier = text, earlier + len(token_ids)
    if row is not None:
        yield row


def _clipped(
    tokenized: Iterable[tuple[int, list[int]]], length: int, prefix: list[int], *, keep_end: bool
) -> Iterator[_Row]:
    for text, token_ids in tokenized:
        own_bos = len(prefix) if token_ids[: len(prefix)] == prefix else 0
        body, room = token_ids[own_bos:], length - len(prefix)
        skip = max(len(body) - room, 0) if keep_end else 0
        if body:
            kept = [*prefix, *body[skip : skip + room]]
            yield _Row(kept, text, skip and skip + own_bos, len(body) > room)


def _first(rows: Iterable[_Row], n_tokens: int, closing: list[int]) -> Iterator[_Row]:
    for row in rows:
        if len(row.token_ids) > n_tokens:
            row = row._replace(token_ids=row.token_ids[: max(n_tokens - len(closing), 0)] + closing)
        yield row
        if (n_tokens := n_tokens - len(row.token_ids)) <= 0:
            return


def _batches(rows: Iterable[_Row], batch_tokens: int, marked: bool) -> Iterator[TokenBatch]:
    numbers = count()
    for window in in_groups(rows, lambda row: len(row.token_ids), _WINDOW_BATCHES * batch_tokens):
        lengths = [len(row.token_ids) for row in window]
        groups = sorted(map(sorted, by_length(lengths, batch_tokens)))
        first, span = window[0].text, window[-1].text + 1 - window[0].text
        for done, group in enumerate(groups, 1):
            chosen = [window[index] for index in group]
            token_ids, mask = pad_right([row.token_ids for row in chosen], torch.device("cpu"))
            marks = ([isinstance(t, _InRole) for t in row.token_ids] for row in chosen)
            n_tokens = sum(lengths[index] for index in group)
            yield TokenBatch(
                number=next(numbers),
                token_ids=token_ids,
                mask=None if n_tokens == mask.numel() else mask,
                text=tuple(row.text for row in chosen),
                offset=tuple(row.offset for row in chosen),
                n_tokens=n_tokens,
                n_texts_read=first + span * done // len(groups),
                n_clipped=sum(row.clipped for row in chosen),
                in_roles=pad_right(list(marks), token_ids.device)[0].bool() if marked else None,
            )
