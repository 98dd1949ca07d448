"""Finding a word in a text by its characters, and then among the text's tokens."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from lenstap.core.errors import InputError
from lenstap.instrument.text.encoding import bos_prefix

# Scripts without spaces between words, where a neighbouring letter is no sign of a longer word.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


@dataclass(frozen=True)
class WordInContext:
    """One use of a word. If it occurs twice, give `occurrence` (from 1) or `start`."""

    text: str
    word: str
    sense: str | None = None
    id: str | None = None
    occurrence: int | None = None
    #: The character offset of the word in the text.
    start: int | None = None
    #: Contexts of one group are resampled together and stay in one fold.
    group: str | None = None
    #: What the word is filed under, where the text holds an inflected form of it.
    lemma: str | None = None
    #: Where this came from, such as "senses.csv, row 3", for error messages.
    origin: str | None = field(default=None, compare=False)

    def span(self) -> tuple[int, int]:
        """The word's first character and the one after its last."""
        word = self.word.strip()
        if not word:
            raise self.error("the word is empty")
        if self.start is not None:
            return self._span_at(word, self.start)
        spans = _whole_words(self.text, word)
        # People count "Light" among the occurrences of "light", but case may settle a tie.
        exact = _whole_words(self.text, word, flags=0) if len(spans) > 1 else []
        if self.occurrence is None and len(exact) == 1:
            return exact[0]
        if not spans:
            raise self.error(f"{word!r} is not a word of {_quote(self.text)}")
        if self.occurrence is None and len(spans) > 1:
            raise self.error(
                f"{word!r} occurs {len(spans)} times in {_quote(self.text)}; "
                "say which with occurrence (from 1) or start"
            )
        occurrence = 1 if self.occurrence is None else self.occurrence
        if not 1 <= occurrence <= len(spans):
            raise self.error(
                f"occurrence is {occurrence}, but {word!r} occurs {len(spans)} time(s) in "
                f"{_quote(self.text)}, counted from 1"
            )
        return spans[occurrence - 1]

    def error(self, cause: str) -> InputError:
        where = self.origin or (self.id and f"context {self.id}")
        return InputError(f"{where}: {cause}" if where else cause)

    def _span_at(self, word: str, start: int) -> tuple[int, int]:
        match = _pattern(word, re.IGNORECASE).match(self.text, start) if start >= 0 else None
        if match is None:
            found = self.text[max(start, 0) :][: len(word)]
            raise self.error(f"start is {start}, where the text has {found!r}, not {word!r}")
        span = match.span(1)
        if self.occurrence is not None and (
            _whole_words(self.text, word)[self.occurrence - 1 : self.occurrence] != [span]
        ):
            raise self.error(f"start {start} and occurrence {self.occurrence} disagree")
        return span


@dataclass(frozen=True)
class Target:
    """A text's tokens, and the positions of the first and last that spell the word."""

    token_ids: tuple[int, ...]
    first: int
    last: int

    @property
    def through_word(self) -> tuple[int, ...]:
        """All that a causal model has read when it reaches the word's last token."""
        return self.token_ids[: self.last + 1]


def locate(
    tokenizer: Any,
    context: WordInContext,
    *,
    bos: bool | None = None,
    context_length: int | None = None,
) -> Target:
    """Tokenise one text, unpadded, so that the result is the same for either padding side."""
    start, end = context.span()
    encoded = tokenizer(
        context.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    if "offset_mapping" not in encoded:
        raise InputError("this tokenizer gives no character offsets, so words cannot be located")
    offsets = encoded["offset_mapping"]
    covering = [i for i, (left, right) in enumerate(offsets) if left < end and right > start]
    if not covering:
        raise context.error(f"the tokenizer drops {context.word!r}")
    left, right = offsets[covering[0]][0], offsets[covering[-1]][1]
    if any(char.isalnum() for char in context.text[left:start] + context.text[end:right]):
        raise context.error(
            f"{context.word!r} has no tokens of its own: they spell {context.text[left:right]!r}"
        )
    prefix = bos_prefix(tokenizer, encoded["input_ids"], bos)
    token_ids = (*prefix, *encoded["input_ids"])
    if context_length is not None and len(token_ids) > context_length:
        raise context.error(
            f"the text has {len(token_ids)} tokens, over the model's context length of "
            f"{context_length}"
        )
    return Target(token_ids, covering[0] + len(prefix), covering[-1] + len(prefix))


def _pattern(word: str, flags: int) -> re.Pattern[str]:
    """Matches composed and decomposed accents alike; a lookahead, so matches may overlap."""
    forms = dict.fromkeys((word, *(unicodedata.normalize(f, word) for f in ("NFC", "NFD"))))
    return re.compile(f"(?=({'|'.join(map(re.escape, forms))}))", flags)


def _whole_words(text: str, word: str, flags: int = re.IGNORECASE) -> list[tuple[int, int]]:
    spans = (match.span(1) for match in _pattern(word, flags).finditer(text))
    return [(a, b) for a, b in spans if not _inside_word(text, a) and not _inside_word(text, b)]


def _inside_word(text: str, boundary: int) -> bool:
    return 0 < boundary < len(text) and all(
        (char.isalnum() or unicodedata.category(char).startswith("M"))
        and not unicodedata.name(char, "").startswith(_UNSPACED)
        for char in text[boundary - 1 : boundary + 1]
    )


def _quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")
