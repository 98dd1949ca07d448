"""The part of each context that the causal test gives the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.instrument.text.prompts import Prompt
from lenstap.instrument.text.words import WordInContext
from lenstap.interventions.causal.contrast import CONTINUATION
from lenstap.studies.contexts import ContextReader


@dataclass(frozen=True)
class Use:
    """One context, up to where its logits are read."""

    context: WordInContext
    prompt: Prompt
    #: The word's first and last token. The last one is patched.
    first: int
    last: int
    #: What the state at the word can depend on.
    seen: Prompt
    #: Whether that holds more than the word.
    has_clue: bool
    #: The next tokens of the text, where the model is not given them.
    continuation: tuple[int, ...]
    answer: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    """Which part of each text the model is given."""

    read: str
    suffix: str
    window: int | None

    def __post_init__(self) -> None:
        require_choice("read", self.read, ("word", "end"))
        if self.window is not None:
            require_count("window", self.window, least=2)

    def of(self, reader: ContextReader, context: WordInContext) -> Use:
        target, causal = reader.locate(context), reader.anatomy.causal
        whole, opening, n_own = target.prompt, target.opening, len(target.prompt) - target.closing
        # An encoder's state at the word depends on what follows, so nothing is dropped there.
        is_whole = self.read == "end" or not causal
        end = n_own if is_whole else target.last + 1
        text = (whole.text or "") if is_whole else target.text_through_word
        start = max(opening, target.last + 1 - (self.window or len(whole)))
        suffix = reader.prompts.answer(text, self.suffix, "the suffix") if self.suffix else []
        try:
            prompt = whole.spliced(end, n_own, suffix).spliced(opening, start)
            reader.prompts.checked(prompt.token_ids, "the text up to the readout")
        except InputError as error:
            hint = "use read='end' and no window" if whole.media else "a window shortens it"
            raise context.error(f"{error}; {hint}") from None
        first, last = (max(at - start, 0) + opening for at in (target.first, target.last))
        return Use(
            context,
            replace(prompt, text=text and text + self.suffix),
            first,
            last,
            seen=replace(target, prompt=prompt, last=last).cut().prompt if causal else prompt,
            has_clue=target.first > opening or not causal or not context.marked,
            continuation=whole.token_ids[end:n_own][:CONTINUATION],
        )


def with_answers(reader: ContextReader, uses: Sequence[Use]) -> tuple[list[Use], list[str]]:
    """The uses with their answers' tokens, and what a reader must know of those."""
    tokens, caveats = reader.answers([u.context for u in uses], [u.prompt for u in uses])
    # What all answers begin with, such as a word-start mark, is read as part of the prompt.
    columns = zip(*(own[:-1] if reader.anatomy.causal else () for own in tokens), strict=False)
    shared = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
    tokens = [own[len(shared) :] for own in tokens]
    if n_long := sum(len(own) > 1 for own in tokens):
        caveats.append(f"{n_long} answer(s) have several tokens, and only the first is read.")
    if any(use.continuation for use in uses):
        caveats.append(
            "The answers are read at the word, without the rest of the text; read='end' keeps it."
        )
    pairs = zip(uses, tokens, strict=True)
    return [replace(u, prompt=u.prompt.extended(shared), answer=own) for u, own in pairs], caveats
