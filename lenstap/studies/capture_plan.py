"""What a corpus capture is to store: its batches, their tags, and its recipe."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from lenstap.core import ranks
from lenstap.core.errors import InputError, require_choice
from lenstap.core.result import digest
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import IndicesLike, Positions
from lenstap.instrument.model.provenance import fingerprint
from lenstap.instrument.observer import Tag
from lenstap.instrument.store.format import TOKEN_COLUMNS, Description
from lenstap.instrument.text.batching import padded_width
from lenstap.instrument.text.chat import Chat, render
from lenstap.instrument.text.encoding import encode, special_tokens
from lenstap.instrument.text.loading import tokenizer_for
from lenstap.instrument.text.stream import TokenBatch, row_length, token_batches
from lenstap.readers.corpus import Corpus

Keep = Literal["tokens", "last", "mean"]
_CLIP: dict[str, Literal["start", "end"]] = {"last": "end", "mean": "start"}
_RESERVED = (*TOKEN_COLUMNS, "state", "index", "text", "offset", "self")


@dataclass(frozen=True)
class Wishes:
    """The arguments of `capture_corpus` that decide which rows there are."""

    bos: bool | None
    length: int | None
    batch_tokens: int
    concatenate: bool
    max_tokens: int | None
    token_ids: list[int] | None
    positions: IndicesLike
    keep: Keep


class Plan:
    """The batches, tags and recipe of a capture. To resume `found`, it keeps that run's ways."""

    def __init__(
        self,
        anatomy: Anatomy,
        tokenizer: Any,
        texts: Corpus,
        wishes: Wishes,
        found: Description | None,
    ) -> None:
        require_choice("keep", wishes.keep, ("tokens", "last", "mean"))
        if wishes.keep != "tokens" and wishes.concatenate:
            raise InputError(f"keep={wishes.keep!r} needs a row for each text, so no concatenating")
        if wishes.keep == "last" and wishes.positions is not None:
            raise InputError("keep='last' chooses the position itself, so it takes no positions")
        self._anatomy, self._texts, self._wishes = anatomy, texts, wishes
        self._earlier: Mapping[str, Any] = {} if found is None else found.recipe
        self._is_format_1 = found is not None and found.version == 1
        self._first: Any = next(iter(texts))
        self._tokenizer: Any = None
        self._specials: tuple[list[int], list[int]] = [], []
        if not isinstance(self._first, tuple):
            self._tokenizer = tokenizer_for(anatomy, tokenizer)
            self._specials = special_tokens(self._tokenizer, wishes.bos, not anatomy.causal)
        self._of_chats = isinstance(self._first, Chat)
        self._chosen = None if wishes.positions is None else Positions.of(wishes.positions)
        self._roles = self._checked_roles()
        self._to_last_word = (
            wishes.keep == "last"
            and self._of_chats
            and anatomy.causal
            and (found is None or bool(self._earlier.get("last")))
        )
        # Every chat gets the date on which the run began, on every rank and after any resume.
        self._date = self._earlier.get("date")
        if (
            found is None
            and self._of_chats
            and "strftime_now" in str(self._tokenizer.chat_template)
        ):
            self._date = ranks.gather(datetime.now().isoformat(timespec="seconds"))[0]
        self._now = datetime.fromisoformat(self._date) if self._date else None
        self._length = row_length(anatomy, wishes.length)
        # A row of concatenated texts has no one value.
        has_tags = not (wishes.concatenate or self._is_format_1)
        #: The tag for each of the corpus's other columns.
        self.tags = _tag_names(texts.tag_names if has_tags else ())
        self.n_clipped = 0

    @property
    def settings(self) -> dict[str, Any]:
        wishes = self._wishes
        return {
            "bos": bool(self._specials[0]),
            "length": self._length,
            "batch_tokens": wishes.batch_tokens,
            "concatenate": wishes.concatenate,
            "max_tokens": wishes.max_tokens,
            "token_ids": wishes.token_ids,
            "positions": self._recorded_positions(),
            "keep": None if wishes.keep == "tokens" else wishes.keep,
        }

    def recipe(self) -> dict[str, Any]:
        joins_blanks = self._wishes.concatenate and not self._is_format_1
        whole = self._texts.full_digest[:16]
        return {
            "corpus": self._texts.digest[:16],
            "weights": fingerprint(self._anatomy, like=self._earlier.get("weights")),
            "tokenizer": self._tokenizer_digest(),
            "date": self._date,
            "last": "of the last turn" if self._to_last_word else None,
            **self.settings,
            "tags": {"names": list(self.tags), "digest": whole} if self.tags else None,
            "joining": {"version": 2, "digest": whole} if joins_blanks else None,
        }

    @property
    def positions(self) -> IndicesLike:
        """For the watch. A text's last token and its mean leave out BOS, [CLS] and [SEP]."""
        opening, closing = map(len, self._specials)
        if self._wishes.keep == "last":
            return -1 - closing
        if self._wishes.keep == "mean" and self._wishes.positions is None:
            return slice(opening, -closing or None)
        if self._chosen is None or self._roles or "prompt" in self._chosen.names:
            return None
        return self._chosen.indices

    def selected(self, batch: TokenBatch) -> Tensor | None:
        """For the watch: the slots to store, where `positions` names a role."""
        if (chosen := batch.in_roles) is None or self._chosen is None:
            return None
        slots = chosen.shape[1]
        if self._chosen.indices is not None:
            lengths = slots if batch.mask is None else batch.mask.sum(1, keepdim=True)
            chosen = chosen | self._chosen.indices.mask(torch.arange(slots), lengths)
        return pad(chosen, (0, padded_width(self._anatomy, slots) - slots))

    def batches(self) -> Iterator[TokenBatch]:
        wishes = self._wishes
        batches = token_batches(
            self._texts.with_blanks(),
            self._tokenizer,
            length=self._length,
            batch_tokens=wishes.batch_tokens,
            concatenate=wishes.concatenate,
            bos=wishes.bos,
            max_tokens=wishes.max_tokens,
            bidirectional=not self._anatomy.causal,
            clip=_CLIP.get(wishes.keep),
            format_1_joining=self._is_format_1,
            roles=self._roles,
            to_last_word=self._to_last_word,
            now=self._now,
        )
        return map(self._counted, batches)

    def tagged(self, batches: Iterator[TokenBatch]) -> Iterator[tuple[TokenBatch, dict[str, Any]]]:
        """Each batch with its rows' tags. No batch starts before the last, so few are held."""
        cells = enumerate(self._texts.tags() if self.tags else ())
        near: dict[int, dict[str, Tag]] = {}
        for batch in batches:
            near = {number: row for number, row in near.items() if number >= min(batch.text)}
            while self.tags and max(batch.text) not in near:
                number, row = next(cells)
                if number >= min(batch.text):
                    near[number] = row
            tags = {tag: [near[n][column] for n in batch.text] for column, tag in self.tags.items()}
            yield batch, {"text": batch.text, "offset": batch.offset, **tags}

    def caveats(self) -> Iterator[str]:
        texts, keep = self._texts, self._wishes.keep
        if texts.skipped:
            yield f"Bad rows of {texts.name} were skipped: {'; '.join(texts.skipped[:3])}"
        if renamed := [f"{old!r} is {new}" for old, new in self.tags.items() if old != new]:
            yield f"Some columns have other names as tags: {', '.join(renamed)}."
        if texts.tag_names and not self.tags:
            why = "the run began without them" if self._is_format_1 else "rows hold several texts"
            yield f"The other columns of {texts.name} were not kept, since {why}."
        if self.n_clipped:
            yield (
                f"{self.n_clipped:,} texts were longer than {self._length:,} tokens, and the model "
                f"saw only the {_CLIP[keep]} of each."
            )
        if self._of_chats and keep == "last" and not self._to_last_word:
            yield "Each chat's last token is the one that its template ends with."
        if self._of_chats and keep == "mean" and self._chosen is None:
            yield 'Each mean includes the chat template; positions="assistant" takes the replies.'
        if keep != "tokens" and self._wishes.max_tokens is not None:
            yield "max_tokens may have cut the last stored text short."

    def _counted(self, batch: TokenBatch) -> TokenBatch:
        self.n_clipped += batch.n_clipped
        return batch

    def _checked_roles(self) -> tuple[str, ...]:
        """The roles that `positions` names. A chat without such a turn adds no tokens."""
        names = () if self._chosen is None else self._chosen.names
        unseen = set(names) - {"prompt"}
        for text in self._texts if unseen else ():
            unseen -= {role for role, _ in text.turns} if isinstance(text, Chat) else set()
            if not unseen:
                break
        if unseen:
            raise InputError(
                f"positions names {min(unseen)!r}, but {self._texts.name} has no chat with such a "
                'turn; a corpus has the spans "prompt" and, in chats, their roles'
            )
        return () if "prompt" in names else names

    def _tokenizer_digest(self) -> str | None:
        tokenizer, first = self._tokenizer, self._first
        if tokenizer is None:
            return None
        if self._of_chats:
            text = render(tokenizer, first, ask=first.turns[-1][0] != "assistant", now=self._now)
            return digest([len(tokenizer), encode(tokenizer, text, bos=False)])[:16]
        return digest([len(tokenizer), encode(tokenizer, first)])[:16]

    def _recorded_positions(self) -> Any:
        if (chosen := self._chosen) is None:
            return None
        # Format 1 spelled every range out.
        earlier = self._earlier.get("positions")
        return earlier if earlier and Positions.of(earlier) == chosen else chosen.as_json()


def _tag_names(columns: tuple[str, ...]) -> dict[str, str]:
    """A tag's name for each column: an identifier that no built-in column of a run has."""
    tags: dict[str, str] = {}
    for column in columns:
        name = re.sub(r"\W+", "_", column)
        name = name if name.isidentifier() else f"_{re.sub(r'[^0-9A-Za-z_]', '_', name)}"
        while name in _RESERVED or name in tags.values() or (name != column and name in columns):
            name += "_"
        tags[column] = name
    return tags
