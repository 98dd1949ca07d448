"""Conversations, and the text that a tokenizer's chat template makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lenstap.core.errors import InputError, first_line

#: The fields under which data sets keep a row's turns.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


@dataclass(frozen=True)
class Chat:
    #: Each turn's role and content.
    turns: tuple[tuple[str, str], ...]

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": role, "content": content} for role, content in self.turns]

    @property
    def text(self) -> str:
        """What was said, without roles. Words are looked for in this, and reports show it."""
        return "\n\n".join(content for _, content in self.turns)

    def marked_at(self, offset: int, mark: str) -> "Chat":
        """With `mark` put in before that character of `text`."""
        turns = []
        for role, content in self.turns:
            inside = 0 <= offset < len(content)
            turns.append((role, content[:offset] + mark + content[offset:] if inside else content))
            offset -= len(content) + 2
        return Chat(tuple(turns))


def as_chat(value: object) -> Chat | None:
    """Chat messages, ShareGPT turns or a row that holds either. None for anything else."""
    if isinstance(value, Chat):
        return value
    if isinstance(value, Mapping):
        return next(filter(None, (as_chat(value.get(name)) for name in CHAT_COLUMNS)), None)
    if getattr(value, "dtype", None) == "object":  # A DataFrame keeps Parquet's lists as arrays.
        value = list(value)  # type: ignore[call-overload]
    if not isinstance(value, list | tuple) or not value or not _is_turn(value[0]):
        return None
    return Chat(tuple(_turn(turn, number) for number, turn in enumerate(value, 1)))


def render(tokenizer: Any, chat: Chat, *, ask: bool | None = None) -> str:
    """`ask` opens the assistant's turn. By default it does unless the assistant spoke last."""
    from jinja2 import TemplateError

    if not getattr(tokenizer, "chat_template", None):
        raise InputError(
            "these are chat messages, but the tokenizer has no chat template; use a chat model, "
            "set tokenizer.chat_template, or give plain text"
        )
    if ask is None:
        ask = chat.turns[-1][0] != "assistant"
    try:
        rendered: str = tokenizer.apply_chat_template(
            chat.messages, tokenize=False, add_generation_prompt=ask, enable_thinking=False
        )
    except TemplateError as error:
        raise InputError(f"the model's chat template fails: {first_line(error)}") from error
    return rendered


def _is_turn(turn: object) -> bool:
    return isinstance(turn, Mapping) and ("role" in turn or {"from", "value"} <= set(turn))


def _turn(turn: Any, number: int) -> tuple[str, str]:
    if not _is_turn(turn):
        raise InputError(f"turn {number} of the chat has neither role nor from and value")
    if turn.get("tool_calls"):
        raise InputError(f"turn {number} of the chat calls a tool; render it to text yourself")
    if "role" in turn:
        role, content = turn["role"], turn.get("content")
    else:
        role, content = _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), turn["value"]
    if isinstance(content, Sequence) and not isinstance(content, str):
        parts: list[Any] = [p.get("text") if isinstance(p, Mapping) else None for p in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(f"turn {number} of the chat needs a role and a content that are text")
    return role, content
