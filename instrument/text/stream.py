"""A stream of texts as batches of token ids, the same on every run and on every rank."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_count
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import any_shape, run_trunk
from lenstap.instrument.text.batching import by_length, pad_right, padded_width
from lenstap.instrument.text.chat import Chat, render
from lenstap.instrument.text.encoding import encode, encode_after, special_tokens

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

    def run(self, anatomy: Anatomy) -> None:
        """Run the model up to its final state."""
        if (largest := int(self.token_ids.max())) >= anatomy.vocab_size:
            raise InputError(
                f"the tokenizer gave id {largest}, but {anatomy.name} has only "
                f"{anatomy.vocab_size} embeddings; is it this model's tokenizer?"
            )
        token_ids, mask, slots = self.token_ids, self.mask, self.token_ids.shape[1]
        if extra := padded_width(anatomy, slots) - slots:
            mask = pad(torch.ones_like(token_ids) if mask is None else mask, (0, extra))
            token_ids = pad(token_ids, (0, extra))
        mask = None if mask is None else to_device(mask, anatomy.device)
        with any_shape(anatomy):
            run_trunk(anatomy, to_device(token_ids, anatomy.device), mask)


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
    texts: Iterable[str | Chat],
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
) -> Iterator[TokenBatch]:
    """Every token of every text once, in rows of at most `length`. Blank texts are not counted.

    Each text has a row of its own, and a longer one goes on in further rows. With `concatenate`,
    the texts run on as the lines of a file do, blank ones too, and only the last row may be short.
    Every row gets the special tokens that a text would. `max_tokens` takes the first tokens.
    With `clip`, each text has one row, which holds its start or its end.
    `format_1_joining` drops blank lines and encodes each line alone, as such captures began.
    """
    opening, closing = special_tokens(tokenizer, bos, bidirectional)
    require_count("length", length, least=len(opening) + len(closing) + 1)
    require_count("batch_tokens", batch_tokens)
    if max_tokens is not None:
        require_count("max_tokens", max_tokens)
    running = concatenate and not format_1_joining
    pieces = _pieces(texts, tokenizer, end="\n" if concatenate else "", blanks=running)
    tokenized = _tokenized(pieces, tokenizer, running)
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
    return _batches(rows, batch_tokens)


class _Piece(NamedTuple):
    text: str
    #: A blank line has the number of the text before it.
    number: int


def _pieces(
    texts: Iterable[str | Chat], tokenizer: Any, *, end: str, blanks: bool
) -> Iterator[_Piece]:
    seen = 0
    for text in texts:
        if not isinstance(text, str | Chat):
            raise InputError(f"text {seen} of the corpus is not a string: {text!r:.60}")
        # A template ends its own turns, so a chat needs no line end.
        piece = render(tokenizer, text, ask=False) if isinstance(text, Chat) else text + end
        filled = bool(piece.strip())
        seen += filled
        if filled or blanks:
            yield _Piece(piece, max(seen - 1, 0))


def _tokenized(
    pieces: Iterable[_Piece], tokenizer: Any, running: bool
) -> Iterator[tuple[int, list[int]]]:
    """Each piece's number and tokens."""
    # SentencePiece marks the start of what it is given, which a line in running text is not.
    marks_start = running and encode(tokenizer, "a", bos=False) != encode_after(tokenizer, "", "a")
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    begun = False
    for group in _groups(pieces):
        encoded = tokenizer([piece.text for piece in group], **options)["input_ids"]
        for piece, token_ids in zip(group, encoded, strict=True):
            inside, begun = marks_start and begun, True
            yield piece.number, encode_after(tokenizer, "", piece.text) if inside else token_ids


def _groups(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    group, characters = [], 0
    for piece in pieces:
        group.append(piece)
        if (characters := characters + len(piece.text) + 1) >= _CHARACTERS_AT_ONCE:
            yield group
            group, characters = [], 0
    if group:
        yield group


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


def _batches(rows: Iterable[_Row], batch_tokens: int) -> Iterator[TokenBatch]:
    numbers = count()
    for window in _windows(rows, batch_tokens):
        lengths = [len(row.token_ids) for row in window]
        groups = sorted(map(sorted, by_length(lengths, batch_tokens)))
        first, span = window[0].text, window[-1].text + 1 - window[0].text
        for done, group in enumerate(groups, 1):
            chosen = [window[index] for index in group]
            token_ids, mask = pad_right([row.token_ids for row in chosen], torch.device("cpu"))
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
            )


def _windows(rows: Iterable[_Row], batch_tokens: int) -> Iterator[list[_Row]]:
    window, n_tokens = [], 0
    for row in rows:
        window.append(row)
        if (n_tokens := n_tokens + len(row.token_ids)) >= _WINDOW_BATCHES * batch_tokens:
            yield window
            window, n_tokens = [], 0
    if window:
        yield window
