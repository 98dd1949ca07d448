"""Whether an output is an allowed label and, if it is not, how it fails."""

import re
import unicodedata
from collections.abc import Iterable

NORMALISATION = "ignore case, and punctuation and spaces at either end"
# So many words are prose, even where they name no label.
_SENTENCE_WORDS = 4


def normalise(text: str) -> str:
    return _trimmed(text).casefold()


class Vocabulary:
    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = set(labels)
        self._by_form: dict[str, list[str]] = {}
        for label in self._labels:
            self._by_form.setdefault(normalise(label), []).append(label)
        forms = "|".join(re.escape(form) for form in self._by_form if form)
        self._mention = re.compile(rf"(?<!\w)({forms})(?!\w)")

    def judge(self, output: str) -> tuple[str | None, str | None]:
        """The output's label after normalising, and its kind of failure. Either may be None."""
        if output in self._labels:
            return output, None
        if not output:
            return None, "empty"
        form = normalise(output)
        candidates = self._by_form.get(form, []) if form else []
        if len(candidates) > 1:
            return None, "ambiguous"
        for label in candidates:
            if output.casefold() == label.casefold():
                return label, "case"
            same_case = _trimmed(output) == _trimmed(label)
            return label, "punctuation" if same_case else "case and punctuation"
        words = len(output.split())
        prose = words >= _SENTENCE_WORDS or (words > 1 and self._mention.search(form))
        return None, "explanation" if prose else "unknown label"


def _trimmed(text: str) -> str:
    outer = (c for c in text if c.isspace() or c == "`" or unicodedata.category(c)[0] == "P")
    return text.strip("".join(set(outer)))
