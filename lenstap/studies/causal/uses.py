"""Contexts as the model reads them, and the tokens that a readout names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.text.encoding import encode_after, uses_bos
from lenstap.instrument.text.speller import Speller
from lenstap.instrument.text.words import WordInContext, locate
from lenstap.interventions.causal.contrast import CONTINUATION

# Scripts from Thai upward mostly put no space between words.
_FIRST_UNSPACED = "\u0e00"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Which part of each text the model is given."""

    read: str
    suffix: str
    window: int | None
    bos: bool | None

    def __post_init__(self) -> None:
        require_choice("read", self.read, ("word", "end"))
        if self.window is not None:
            require_count("window", self.window, least=2)


@dataclass(frozen=True)
class Use:
    context: WordInContext
    prompt: tuple[int, ...]
    #: The prompt as text, for whatever is encoded after it.
    text: str
    #: The word's first and last token. The last one is patched.
    first: int
    last: int
    #: The tokens that the state at the word can depend on.
    seen: tuple[int, ...]
    #: Whether those hold more than the word.
    has_clue: bool
    #: The next tokens of the text, where the model is not given them.
    continuation: tuple[int, ...]
    answer: tuple[int, ...] = ()


class Reader:
    def __init__(self, anatomy: Anatomy, tokenizer: Any, reading: Reading) -> None:
        self.speller = Speller(anatomy, anatomy, tokenizer, reading.bos)
        self._anatomy, self._reading = anatomy, reading
        self.adds_bos = uses_bos(self.speller.tokenizer, reading.bos, not anatomy.causal)
        is_classifier = anatomy.predicts in ("classes", "tags")
        names = getattr(anatomy.config, "id2label", None) or {}
        #: A classifier's logits are its classes'.
        self._classes: dict[int, str] | None = names if is_classifier else None

    def use(self, context: WordInContext) -> Use:
        reading, tokenizer, causal = self._reading, self.speller.tokenizer, self._anatomy.causal
        bos = reading.bos if context.chat else self.adds_bos  # A chat's template brings its own.
        target = locate(tokenizer, context, bos=bos, bidirectional=not causal)
        every, n_own = target.token_ids, len(target.token_ids) - target.closing
        # An encoder's state at the word depends on what follows, so nothing is dropped there.
        is_whole = reading.read == "end" or not causal
        end, text = (
            (n_own, target.text) if is_whole else (target.last + 1, target.text[: target.end])
        )
        start = max(target.opening, target.last + 1 - (reading.window or len(every)))
        suffix = encode_after(tokenizer, text, reading.suffix) if reading.suffix else []
        prompt = (*every[: target.opening], *every[start:end], *suffix, *every[n_own:])
        try:
            self.speller.checked(prompt, "the text up to the readout")
        except InputError as error:
            raise context.error(f"{error}; a window shortens it") from None
        first, last = (max(at - start, 0) + target.opening for at in (target.first, target.last))
        return Use(
            context,
            prompt,
            text + reading.suffix,
            first,
            last,
            seen=prompt[: last + 1] if causal else prompt,
            has_clue=target.first > target.opening or not causal or not context.marked,
            continuation=every[end:n_own][:CONTINUATION],
        )

    def contrast(
        self, given: Mapping[str, Any] | None, uses: Sequence[Use]
    ) -> dict[str, list[int]] | None:
        """Each label's tokens. A classifier whose classes are the labels needs none given."""
        if given is None:
            labels = sorted({str(use.context.sense) for use in uses})
            if uses[0].context.answer or not set(labels) <= set((self._classes or {}).values()):
                return None
            given = {label: label for label in labels}
        token_ids = {}
        for label, tokens in given.items():
            listed = [tokens] if isinstance(tokens, str | int) else list(tokens)
            if not listed:
                raise InputError(f"the contrast has no token for the sense {label!r}")
            name = f"each contrast token of {label!r}"
            found = (self._output(token, name, uses[0].text) for token in listed)
            token_ids[str(label)] = list(dict.fromkeys(found))
        if len({frozenset(ids) for ids in token_ids.values()}) == 1:
            raise InputError("the contrast gives every sense the same tokens, so it is always zero")
        return token_ids

    def answered(self, uses: Sequence[Use]) -> tuple[list[Use], list[str]]:
        """The uses with their answers' tokens, and what a reader must know of those."""
        answers, caveats = [use.context.answer or "" for use in uses], []
        if self._classes is not None:
            ids = (self._output(answer.strip(), "each answer", "") for answer in answers)
            return [replace(use, answer=(i,)) for use, i in zip(uses, ids, strict=True)], []
        if not any(answer[0].isspace() for answer in answers):
            spaced = [" " * _needs_space(u.text, a) + a for u, a in zip(uses, answers, strict=True)]
            caveats += ["A space was put before each answer."] * (spaced != answers)
            answers = spaced
        tokens = [
            tuple(self.speller.answer(use.text, answer, f"the answer of {use.context.id}"))
            for use, answer in zip(uses, answers, strict=True)
        ]
        # What all answers begin with, such as a word-start mark, is read as part of the prompt.
        columns = zip(*(own[:-1] if self._anatomy.causal else () for own in tokens), strict=False)
        shared = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        tokens = [own[len(shared) :] for own in tokens]
        if n_long := sum(len(own) > 1 for own in tokens):
            caveats.append(f"{n_long} answer(s) have several tokens, and only the first is read.")
        if any(use.continuation for use in uses):
            caveats.append(
                "The answers are read at the word, without the rest of the text; read='end' "
                "keeps it."
            )
        pairs = zip(uses, tokens, strict=True)
        return [replace(u, prompt=(*u.prompt, *shared), answer=own) for u, own in pairs], caveats

    def spell(self, output: int) -> str:
        return self.speller.spell(output) if self._classes is None else self._classes[output]

    def _output(self, given: Any, name: str, after: str) -> int:
        if self._classes is None:
            return self.speller.token(given, name, after)
        numbers = {str(n): n for n in self._classes} | {c: n for n, c in self._classes.items()}
        if str(given) not in numbers:
            classes = list(self._classes.values())[:20]
            raise InputError(f"{name} must be one of the classes {classes}; got {given!r}")
        return numbers[str(given)]


def _needs_space(text: str, answer: str) -> bool:
    """A spreadsheet hides a leading space, so people leave it out."""
    return not text[-1].isspace() and answer[0].isalnum() and answer[0] < _FIRST_UNSPACED
