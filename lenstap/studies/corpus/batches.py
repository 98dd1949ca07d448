"""A stream of texts as batches of token ids, the same on every run and on every rank."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lenstap.core.errors import InputError, require_count
from lenstap.instrument.model.running import run_trunk
from lenstap.instrument.text.batching import by_length, pad_right
from lenstap.instrument.text.encoding import uses_bos
from lenstap.instrument.watch.selection import to_device

if TYPE_CHECKING:
    from lenstap.instrument.model.anatomy import Anatomy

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

    def run(self, anatomy: "Anatomy") -> None:
        """Run the model up to its final state."""
        if (largest := int(self.token_ids.max())) >= anatomy.vocab_size:
            raise InputError(
                f"the tokenizer gave id {largest}, but {anatomy.name} has only "
                f"{anatomy.vocab_size} embeddings; is it this model's tokenizer?"
            )
        mask = None if self.mask is None else to_device(self.mask, anatomy.device)
        run_trunk(anatomy, to_device(self.token_ids, anatomy.device), mask)


class _Row(NamedTuple):
    token_ids: list[int]
    text: int
    offset: int


def row_length(anatomy: "Anatomy", length: int | None, default: int = 1024) -> int:
    """The user's length if the model can take it, or else the default that it can."""
    limit = anatomy.context_length
    if length is None:
        return min(default, limit or default)
    require_count("length", length)
    if limit is not None and length > limit:
        raise InputError(f"length is {length}, but {anatomy.name} takes at most {limit} tokens")
    return length


def token_batches(
    texts: Iterable[str],
    tokenizer: Any,
    *,
    length: int,
    batch_tokens: int = 1024,
    concatenate: bool = False,
    bos: bool | None = None,
    max_tokens: int | None = None,
) -> Iterator[TokenBatch]:
    """Every token of every text once, in rows of at most `length`.

    Each text has a row of its own, and a longer one goes on in further rows. With `concatenate`,
    the texts run on with nothing between them, and only the last row may be short. Where BOS is
    in use, every row starts with it. `max_tokens` takes the first tokens of the corpus.
    """
    prefix = [tokenizer.bos_token_id] if uses_bos(tokenizer, bos) else []
    require_count("length", length, least=len(prefix) + 1)
    require_count("batch_tokens", batch_tokens)
    if max_tokens is not None:
        require_count("max_tokens", max_tokens)
    rows = _rows(_tokenized(texts, tokenizer), length, prefix, concatenate)
    return _batches(rows if max_tokens is None else _first(rows, max_tokens), batch_tokens)


def _tokenized(texts: Iterable[str], tokenizer: Any) -> Iterator[list[int]]:
    def encode(group: list[str]) -> Iterator[list[int]]:
        if group:
            options = {"add_special_tokens": False, "return_attention_mask": False}
            yield from tokenizer(group, verbose=False, **options)["input_ids"]

    group, characters = list[str](), 0
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"text {number} of the corpus is not a string: {text!r:.60}")
        group.append(text)
        if (characters := characters + len(text) + 1) >= _CHARACTERS_AT_ONCE:
            yield from encode(group)
            group, characters = [], 0
    yield from encode(group)


def _rows(
    tokenized: Iterable[list[int]], length: int, prefix: list[int], concatenate: bool
) -> Iterator[_Row]:
    row = None
    for text, token_ids in enumerate(tokenized):
        offset = 0
        while offset < len(token_ids):
            if row is None:
                has_bos = token_ids[offset : offset + 1] == prefix
                row = _Row([] if has_bos else [*prefix], text, offset)
            part = token_ids[offset : offset + length - len(row.token_ids)]
            row.token_ids.extend(part)
            offset += len(part)
            if len(row.token_ids) == length or not concatenate:
                yield row
                row = None
    if row is not None:
        yield row


def _first(rows: Iterable[_Row], n_tokens: int) -> Iterator[_Row]:
    for row in rows:
        yield row._replace(token_ids=row.token_ids[:n_tokens])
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
