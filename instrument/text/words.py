"""Finding a word in a text by its characters, and then among the text's tokens."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from lenstap.core.errors import InputError
from lenstap.instrument.text.chat import Chat, render
from lenstap.instrument.text.encoding import Encoded

# Scripts without spaces between words, where a neighbouring letter is no sign of a longer word.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
# Korean writes these onto the noun, with no space.
_PARTICLES = re.compile(
    "(?:들|에게|에서|한테|께서|으로|부터|까지|처럼|보다|마다|이나|이랑|이다|이라|입니다"
    "|[이가은는을를의에와과도만로나랑]){1,3}(?!\\w)"
)
#: Joins a pair of texts into the one in which a word is looked for.
BETWEEN_TEXTS = "\n\n"
_MARK = "\ue000"  # For private use, so in no chat template.


@dataclass(frozen=True)
class WordInContext:
    """One use of a word. If it occurs twice, give `occurrence` (from 1) or `start`.

    Without a word it is a labelled text, which is read at its last token.
    """

    text: str
    word: str = ""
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
    #: What rightly follows the text.
    answer: str | None = None
    #: The conversation whose turns `text` holds. A model gets it through its chat template.
    chat: Chat | None = None
    #: What a model gets in place of `text`: a pair of texts, token ids, or a processor's output.
    inputs: Any = field(default=None, compare=False, repr=False)

    @property
    def marked(self) -> bool:
        """Whether a word is meant, and not the end of the text."""
        return bool(self.word)

    def span(self) -> tuple[int, int]:
        """The word's first character and the one after its last."""
        if not self.marked:
            if self.start is not None or self.occurrence is not None:
                raise self.error("start and occurrence need a word")
            return max(len(self.text) - 1, 0), len(self.text)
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
            inside = _pattern(word, re.IGNORECASE).search(self.text)
            hint = f"; for part of a word, give start ({inside.start()})" if inside else ""
            raise self.error(f"{word!r} is not a word of {_quote(self.text)}{hint}")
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
        inside = 0 <= start < len(self.text)
        match = _pattern(word, re.IGNORECASE).match(self.text, start) if inside else None
        if match is None:
            found = self.text[max(start, 0) :][: len(word)]
            raise self.error(f"start is {start}, where the text has {found!r}, not {word!r}")
        span = match.span(1)
        if self.occurrence is not None and (
            _whole_words(self.text, word)[self.occurrence - 1 : self.occurrence] != [span]
        ):
            raise self.error(f"start {start} and occurrence {self.occurrence} disagree")
        return span


def locate(context: WordInContext, encoded: Encoded, template: Any = None) -> tuple[int, int, int]:
    """The word's first and last token, and the character of `encoded.text` after them.

    `template` is the tokenizer or processor that wrote a chat out.
    """
    (start, end), text, offsets = context.span(), encoded.text, encoded.offsets
    if not context.marked:
        if (last := len(encoded.token_ids) - 1 - encoded.closing) < encoded.opening:
            raise context.error("the text has no tokens")
        return last, last, len(text)
    if context.chat:  # What the template adds may hold the word too.
        at = render(template, context.chat.marked_at(start, _MARK)).find(_MARK)
        if at < 0 or not text.startswith(context.text[start:end], at):
            raise context.error(f"the chat template drops or rewrites {context.word!r}")
        start, end = at, at + end - start
    if offsets is None:
        raise InputError("this tokenizer gives no character offsets, so words cannot be located")
    covering = [i for i, (left, right) in enumerate(offsets) if left < end and right > start]
    if not covering:
        raise context.error(f"the tokenizer drops {context.word!r}")
    left, right = offsets[covering[0]][0], offsets[covering[-1]][1]
    if any(char.isalnum() for char in text[left:start] + text[end:right]):
        raise context.error(
            f"{context.word!r} has no tokens of its own: they spell {text[left:right]!r}"
        )
    return covering[0], covering[-1], right


def _pattern(word: str, flags: int) -> re.Pattern[str]:
    """Matches composed and decomposed accents alike; a lookahead, so matches may overlap."""
    forms = dict.fromkeys((word, *(unicodedata.normalize(f, word) for f in ("NFC", "NFD"))))
    return re.compile(f"(?=({'|'.join(map(re.escape, forms))}))", flags)


def _whole_words(text: str, word: str, flags: int = re.IGNORECASE) -> list[tuple[int, int]]:
    spans = (match.span(1) for match in _pattern(word, flags).finditer(text))
    begun = ((a, b) for a, b in spans if not _inside_word(text, a))
    return [(a, b) for a, b in begun if not _inside_word(text, b) or _PARTICLES.match(text, b)]


def _inside_word(text: str, boundary: int) -> bool:
    return 0 < boundary < len(text) and all(
        (char.isalnum() or unicodedata.category(char).startswith("M"))
        and not unicodedata.name(char, "").startswith(_UNSPACED)
        for char in text[boundary - 1 : boundary + 1]
    )


def _quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")
