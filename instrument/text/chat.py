"""Conversations, and the text that a tokenizer's chat template makes of them."""

import re
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import accumulate, count
from typing import Any

from lenstap.core.errors import InputError, first_line

#: The fields under which data sets keep a row's turns.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
#: Fields of a turn that templates write out, and that a `Chat` does not hold.
_UNCARRIED = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


@dataclass(frozen=True)
class Chat:
    #: Each turn's role and content.
    turns: tuple[tuple[str, str], ...]
    #: Each picture's turn, the character of that turn that it comes before, and its part.
    pictures: tuple[tuple[int, int, Mapping[str, Any]], ...] = field(default=(), hash=False)

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": role, "content": content} for role, content in self.turns]

    @property
    def text(self) -> str:
        """What was said, without roles. Words are looked for in this, and reports show it."""
        return "\n\n".join(content for _, content in self.turns)

    def marked_at(self, offset: int, mark: str) -> "Chat":
        """With `mark` put in before that character of `text`."""
        for number, (role, content) in enumerate(self.turns):
            if 0 <= offset < len(content):
                marked = role, content[:offset] + mark + content[offset:]
                pictures = tuple(
                    (turn, at + len(mark) * (turn == number and at > offset), part)
                    for turn, at, part in self.pictures
                )
                return Chat((*self.turns[:number], marked, *self.turns[number + 1 :]), pictures)
            offset -= len(content) + 2
        return self

    def in_parts(self, edit: Callable[[str, str], str] = lambda _, text: text) -> list[Any]:
        """As messages whose contents are lists of parts. `edit` gets each text's role and text."""
        messages = []
        for number, (role, content) in enumerate(self.turns):
            parts: list[Any] = []
            start, own = 0, [(at, [dict(p)]) for turn, at, p in self.pictures if turn == number]
            for stop, picture in (*own, (len(content), [])):
                if stop > start or not own:
                    parts.append({"type": "text", "text": edit(role, content[start:stop])})
                parts, start = parts + picture, stop
            messages.append({"role": role, "content": parts})
        return messages


def as_chat(value: object, *, pictures: bool = False) -> Chat | None:
    """Chat messages, ShareGPT turns or a row that holds either. None for anything else."""
    if isinstance(value, Chat):
        return value
    if isinstance(value, Mapping):
        found = (as_chat(value.get(name), pictures=pictures) for name in CHAT_COLUMNS)
        if chat := next(filter(None, found), None):
            require_no_tools(value.get("tools"))
        return chat
    if getattr(value, "dtype", None) == "object":  # A DataFrame keeps Parquet's lists as arrays.
        value = list(value)  # type: ignore[call-overload]
    if not isinstance(value, list | tuple) or not value or not _is_turn(value[0]):
        return None
    turns = [_turn(turn, number) for number, turn in enumerate(value, 1)]
    shown = tuple((n, at, part) for n, (*_, own) in enumerate(turns) for at, part in own)
    if shown and not pictures:
        raise InputError(
            f"turn {shown[0][0] + 1} of the chat has an image; only text is taken here"
        )
    return Chat(tuple((role, content) for role, content, _ in turns), shown)


def require_no_tools(tools: Any) -> None:
    """A row's tools are part of what a template writes for its chat."""
    if isinstance(tools, Sized) and len(tools) and str(tools) not in ("[]", "null"):
        raise InputError("the chat comes with tools; render it to text yourself, or drop them")


def render(
    tokenizer: Any, chat: Chat, *, ask: bool | None = None, now: datetime | None = None
) -> str:
    """The text that the model is given. `now` is the time for a template that prints the date.

    By default the assistant is to speak: its turn is opened or, if it spoke last, left open.
    `ask=False` closes the last turn and opens none.
    """
    return render_with_roles(tokenizer, chat, ask=ask, now=now)[0]


def render_with_roles(
    tokenizer: Any, chat: Chat, *, ask: bool | None = None, now: datetime | None = None
) -> tuple[str, dict[str, list[range]]]:
    """As `render`, with the characters of each role's contents, less the spaces around them.

    They are found by rendering the chat again with marks around each content, so what a message
    says cannot mislead. A role is left out if the template drops or rewrites one of its turns.
    """
    from jinja2 import TemplateError

    if not getattr(tokenizer, "chat_template", None):
        raise InputError(
            "these are chat messages, but the tokenizer has no chat template; use a chat model, "
            "set tokenizer.chat_template, or give plain text or the output of apply_chat_template"
        )
    options = template_options(tokenizer, chat, ask)
    if now is not None:  # transformers hands a template no functions, so the date is written in.
        options["chat_template"] = _CLOCK.sub(
            lambda call: repr(now.strftime(call[2])), tokenizer.get_chat_template()
        )
    # A character for private use, so in no template.
    mark = next(char for char in map(chr, count(0xE001)) if char not in chat.text)
    roles: list[str] = []

    def marked(role: str, text: str) -> str:
        if not (core := text.strip()):
            return text
        roles.append(role)
        number = len(roles) - 1
        return text.replace(core, f"{mark}{number}{mark}{core}{mark}{number}{mark}", 1)

    def rendered(messages: list[Any]) -> str:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))

    # The templates of some multimodal models skip a content that is not a list of parts.
    failure: Exception | None = None
    for in_parts in (True,) if chat.pictures else (False, True):
        roles.clear()
        try:
            if in_parts:
                text, shown = rendered(chat.in_parts()), rendered(chat.in_parts(marked))
            else:
                twin = replace(chat, turns=tuple((r, marked(r, said)) for r, said in chat.turns))
                text, shown = rendered(chat.messages), rendered(twin.messages)
        except (TemplateError, ValueError, TypeError) as error:
            failure = failure or error
            continue
        if mark in shown or not roles:
            return text, _marked_ranges(text, shown, mark, roles)
    cause = first_line(failure) if failure else "it writes none of the chat's contents"
    raise InputError(f"the model's chat template fails: {cause}") from failure


def without_date(tokenizer: Any, text: str) -> str:
    """A regular expression for a template's text, less its white space, on any day."""
    pattern = re.escape(text)
    for _, form in _CLOCK.findall(str(tokenizer.chat_template)):
        today = "".join(datetime.now().strftime(form).split())
        parts = re.findall(r"\d+|[^\W\d]+|.", today)
        shape = (
            rf"\d{{{len(p)}}}" if p.isdigit() else r"[^\W\d]+" if p.isalpha() else "."
            for p in parts
        )
        pattern = pattern.replace(re.escape(today), "".join(shape))
    return pattern


def template_options(tokenizer: Any, chat: Chat, ask: bool | None = None) -> dict[str, Any]:
    """The arguments of `apply_chat_template`."""
    goes_on = ask is None and chat.turns[-1][0] == "assistant"
    return {
        "add_generation_prompt": not goes_on if ask is None else ask,
        "continue_final_message": goes_on,
        # A processor complains of an argument that its template does not use.
        **({"enable_thinking": False} if "enable_thinking" in str(tokenizer.chat_template) else {}),
    }


def _marked_ranges(text: str, shown: str, mark: str, roles: list[str]) -> dict[str, list[range]]:
    pieces = re.split(f"{mark}([0-9]+){mark}", shown)
    if "".join(pieces[::2]) != text:
        return {}
    edges: list[list[int]] = [[] for _ in roles]
    for number, at in zip(pieces[1::2], accumulate(map(len, pieces[::2])), strict=False):
        edges[int(number)].append(at)
    found: dict[str, list[range]] = {}
    for role, own in zip(roles, edges, strict=True):
        found.setdefault(role, []).append(range(*own) if len(own) == 2 else range(0))
    return {role: ranges for role, ranges in found.items() if all(ranges)}


def _is_turn(turn: object) -> bool:
    return isinstance(turn, Mapping) and ("role" in turn or {"from", "value"} <= set(turn))


def _turn(turn: Any, number: int) -> tuple[str, str, list[tuple[int, Any]]]:
    """Its role, its text, and each picture with the character that it comes before."""
    if not _is_turn(turn):
        raise InputError(f"turn {number} of the chat has neither role nor from and value")
    for name in _UNCARRIED:
        if isinstance(turn.get(name), Sized) and len(turn[name]):
            does = "calls a tool" if "call" in name else f"has {name}"
            raise InputError(f"turn {number} of the chat {does}; render it to text yourself")
    if "role" in turn:
        role, content = turn["role"], turn.get("content")
    else:
        role, content = _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), turn["value"]
    pictures = []
    if isinstance(content, Sequence) and not isinstance(content, str):
        parts, content = content, ""
        for part in parts:
            kind = part.get("type", "text") if isinstance(part, Mapping) else None
            if kind in ("image", "image_url"):
                pictures.append((len(content), _picture(part)))
            elif kind and isinstance(part.get("text"), str):
                content += part["text"]
            else:
                raise InputError(f"turn {number} of the chat has a part that is no text or image")
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(f"turn {number} of the chat needs a role and a content that are text")
    return role, content, pictures


def _picture(part: Mapping[str, Any]) -> dict[str, Any]:
    """With its source under "image". A data set fills the keys that a part lacks with None."""
    sources = (part.get(key) for key in ("image", "url", "path", "base64", "image_url"))
    source = next((found for found in sources if found is not None), None)
    if isinstance(source, Mapping):
        source = source.get("url", source)
    return {"type": "image"} | ({} if source is None else {"image": source})
