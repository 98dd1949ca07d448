"""The one prompt that both interfaces get, and each label's tokens after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lenstap.core.errors import InputError
from lenstap.instrument.text.chat import Chat, render
from lenstap.instrument.text.encoding import encode, encode_after
from lenstap.studies.decisions.task import Classification

TokenIds = tuple[int, ...]

_INSTRUCTION = (
    "Classify the message. Answer with exactly one of these labels, spelled as it is here, and "
    "give no explanation."
)


@dataclass(frozen=True)
class Questions:
    #: One for each message.
    tokens: list[TokenIds]
    #: Each label, ending in the token that closes an answer.
    answers: list[TokenIds]
    stop_ids: frozenset[int]
    #: Without a chat template, the model continues a list, and a line break ends its answer.
    chat: bool
    #: The prompt, with {message} where the message goes.
    template: str


def build_questions(
    task: Classification,
    tokenizer: Any,
    *,
    bos: bool | None,
    end_ids: Any,
    answer_prefix: str | None,
) -> Questions:
    """Tokenise the prompts and labels. `end_ids` is the generation config's `eos_token_id`."""
    chat = bool(getattr(tokenizer, "chat_template", None))
    if chat and bos is None:
        bos = False  # A chat template holds its own.
    prefix = (answer_prefix or "").rstrip() or ("" if chat else "Label:")
    gap = " " if prefix else ""

    def prompt(text: str) -> str:
        instruction = _instruction(task.labels)
        if chat:
            said = [part for e in task.examples for part in (e.text, prefix + gap + e.label)]
            return _chat(tokenizer, instruction, [*said, text]) + prefix
        shown = "".join(f"Message: {e.text}\n{prefix} {e.label}\n\n" for e in task.examples)
        return f"{instruction}\n\n{shown}Message: {text}\n{prefix}"

    def tokens(text: str) -> TokenIds:
        return tuple(encode(tokenizer, text, bos=bos))

    template = prompt("{message}")
    ends = [tokenizer.eos_token_id, *(end_ids if isinstance(end_ids, list) else [end_ids])]
    if chat:
        ends = [token for token in (_turn_end(tokenizer), *ends) if token is not None]
        answers = [(*encode_after(tokenizer, template, gap + x), *ends[:1]) for x in task.labels]
    else:
        answers = [tuple(encode_after(tokenizer, template, f" {label}\n")) for label in task.labels]
    if len(set(answers)) < len(answers):
        raise InputError("two labels have the same tokens in this model, so it cannot choose")
    each = [tokens(prompt(message.text)) for message in task.messages]
    return Questions(each, answers, frozenset(ends) - {None}, chat, template)


def _instruction(labels: Mapping[str, str]) -> str:
    lines = (f"{label}: {meaning}" if meaning else label for label, meaning in labels.items())
    return f"{_INSTRUCTION}\n\n" + "\n".join(lines)


def _chat(tokenizer: Any, instruction: str, said: Sequence[str]) -> str:
    turns = [(("user", "assistant")[index % 2], part) for index, part in enumerate(said)]
    try:
        return render(tokenizer, Chat((("system", instruction), *turns)))
    except InputError:  # Some templates refuse a system turn.
        return render(tokenizer, Chat((("user", f"{instruction}\n\n{said[0]}"), *turns[1:])))


def _turn_end(tokenizer: Any) -> int | None:
    """The special token that the template puts after an answer, which need not be EOS."""
    rendered = render(tokenizer, Chat((("user", "?"), ("assistant", "{answer}"))), ask=False)
    after = encode(tokenizer, rendered.rpartition("{answer}")[2], bos=False)
    return next((token for token in after if token in tokenizer.added_tokens_decoder), None)
