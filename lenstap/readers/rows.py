"""One row of any table, and reporting all bad rows together."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any, TypeVar

from lenstap.core.errors import InputError, warn
from lenstap.instrument.text.chat import CHAT_COLUMNS, Chat, as_chat, require_no_tools

Item = TypeVar("Item")
Value = TypeVar("Value")

MAX_ROWS = 1_000_000
_LISTED = 50
# Python's parser takes hundreds of bytes for each character.
_LONGEST_LITERAL = 2**20
NO_NUMBER = frozenset({"null", "none", "na", "n/a", "#n/a", "nan", "~", "-"})
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_ID_COLUMN = re.compile(r"(.*[_.])?(idx|ids|tokens)|.*_id")
_LIST_OF_TEXTS = re.compile(r"""\[\s*\{?\s*['"].*['"]\s*\}?\s*\]""", re.DOTALL)


class BareNull(str):
    """YAML's unquoted null: a word where text is required, and nothing where it is optional."""


class BareNumber(str):
    """YAML's unquoted digits: a token id in a list of them, and otherwise a text such as 007."""


class Trimmed(str):
    """An unquoted cell of a file typed with ", ", where a leading space of its own cannot show."""


class DecimalComma(str):
    """A cell such as 0,5 in a file with semicolons, as a European spreadsheet writes a number."""


class Bracketed(str):
    """A CSV cell in brackets or braces. It may be a list or an object, or just a text."""

    @cached_property
    def value(self) -> object:
        """What JSON or pandas meant by it, and otherwise the text."""
        with suppress(ValueError, RecursionError):
            return json.loads(self)
        if len(self) > _LONGEST_LITERAL:
            return self
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(self.strip())
            # Python would join NumPy's ['a' 'b'] into ['ab'].
            if "".join(repr(value).split()) == "".join(self.split()):
                return value
        return self


def require_few_rows(name: str, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{name} is over the limit of {MAX_ROWS:,} rows for a table; split it")


def is_nested(value: object) -> bool:
    """Whether a cell holds more than one value, as a list or an array does."""
    dimensions: int = getattr(value, "ndim", 0)
    return dimensions > 0 or isinstance(value, Mapping | list | tuple | set | bytes)


def holds_ids(column: str) -> bool:
    """Whether a column's name says that it holds token ids."""
    return bool(_ID_COLUMN.fullmatch(column))


def has_hidden_characters(text: str) -> bool:
    """No-break and zero-width spaces and decomposed accents look ordinary, but change tokens."""
    return not text.isascii() and bool(
        re.search("[\u00a0\u200b\u202f\ufeff]", text) or not unicodedata.is_normalized("NFC", text)
    )


def column_name(header: object) -> str:
    return _column_name(str(header))


@lru_cache(maxsize=1024)  # Every row of JSON repeats its names.
def _column_name(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.replace("\u200b", "").strip().casefold())


@dataclass(frozen=True)
class InputRow:
    values: Mapping[str, object]
    #: Such as "senses.csv, row 3", counted as a spreadsheet or an editor would show it.
    origin: str
    #: Why the row could not be split into cells. Reading any cell then raises this.
    problem: str | None = None

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.origin}: {cause}")

    def verbatim(self, column: str) -> str:
        """The cell with its spaces, which matter to a tokenizer."""
        if self.problem:
            raise self.error(self.problem)
        value = self.values.get(column)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, float) and value.is_integer():
            return str(int(value))  # A column of whole numbers with a gap is stored as floats.
        if is_nested(value):
            cause = f"{column} holds a {type(value).__name__}, where text was expected"
            if isinstance(value, Mapping) and value:
                cause += f"; --columns takes a path into it, such as {column}.{next(iter(value))}"
            raise self.error(cause)
        text = str(value)
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise self.error(f"{column} holds half of a surrogate pair, which is not a character")
        return text

    def answer(self, column: str) -> str:
        """What follows a prompt. With a leading space and without, it is different tokens."""
        text = self.verbatim(column)
        if isinstance(self.values.get(column), Trimmed):
            raise self.error(
                f"{column} may or may not begin with a space, since this file has one after each "
                f'delimiter; put it in quotes, as " {text}" or "{text}"'
            )
        return text

    def nested(self, column: str) -> Any:
        """The cell as JSON would hold it: an array, or a list in a CSV cell, comes as a list."""
        if self.problem:
            raise self.error(self.problem)
        return _unpacked(self.values.get(column))

    def require_readable_list(self, column: str) -> None:
        """Refuse a cell that was surely meant as a list, and cannot be read as one."""
        if isinstance(cell := self.nested(column), Bracketed) and _LIST_OF_TEXTS.fullmatch(cell):
            raise self.error(f"{column} looks like a list, but is not valid JSON: {cell[:60]}")

    def token_ids(self, column: str) -> tuple[int, ...] | None:
        """A list of whole numbers. In CSV that is a text, unless the column's name says ids."""
        if isinstance(self.values.get(column), str) and not holds_ids(column):
            return None
        ids = self.nested(column)
        if not isinstance(ids, list) or not ids:
            return None
        kinds = set(map(type, ids))
        if bool in kinds or not all(
            kind is BareNumber or issubclass(kind, Integral) for kind in kinds
        ):
            return None
        if min(found := tuple(map(int, ids))) < 0:
            raise self.error(f"{column} holds {min(found)}, which is not a token id")
        return found

    def text_or_chat(self, column: str, *, pictures: bool = False) -> str | Chat:
        """The cell with its spaces, or the conversation that it holds."""
        if column in CHAT_COLUMNS:
            self.require_readable_list(column)
        value = self.nested(column)
        try:
            if chat := as_chat(value, pictures=pictures):
                require_no_tools(self.nested("tools"))
        except RecursionError:
            raise self.error(f"{column} is nested too deeply") from None
        except InputError as error:
            if column in CHAT_COLUMNS or not isinstance(self.values.get(column), str):
                raise self.error(str(error)) from None
            chat = None  # A text that only resembles a chat.
        return chat or self.verbatim(column)

    def with_paths(self, paths: Iterable[str]) -> "InputRow":
        """With a cell for each dotted path, such as "target.str" or "choices.0", that it has."""
        cells = {path: _at_path(self.values, path) for path in paths if path not in self.values}
        found = {path: cell for path, cell in cells.items() if cell is not None}
        return InputRow({**self.values, **found}, self.origin, self.problem) if found else self

    def text(self, column: str) -> str:
        if text := self.verbatim(column).strip():
            return text
        raise self.error(f"{column} is {'empty' if column in self.values else 'missing'}")

    def optional_text(self, column: str) -> str | None:
        text = self.verbatim(column).strip()
        return None if isinstance(self.values.get(column), BareNull) else text or None

    def number(self, column: str) -> float | None:
        return self._number(column, thousands=",")

    def integer(self, column: str) -> int | None:
        number = self._number(column, thousands=".,")
        if number is not None and not number.is_integer():
            raise self.error(f"{column} is {self.text(column)!r}, not a whole number")
        return None if number is None else int(number)

    def _number(self, column: str, thousands: str) -> float | None:
        text = self.verbatim(column).strip().replace("−", "-")
        if not text or text.casefold() in NO_NUMBER:
            return None
        if (match := MAYBE_THOUSANDS.fullmatch(text)) and match[1] in thousands:
            raise self.error(
                f"{column} is {text!r}, where {match[1]!r} may mark decimals or thousands; "
                "write it with a decimal point and no thousands separator"
            )
        if not _NUMBER.fullmatch(text) or math.isinf(number := float(text.replace(",", "."))):
            raise self.error(f"{column} is {text!r}, not a number")
        return number


def _unpacked(cell: Any) -> Any:
    if isinstance(cell, Bracketed):
        return cell.value
    if getattr(cell, "ndim", 0):
        return cell.tolist()
    return list(cell) if isinstance(cell, tuple) else cell


def _at_path(value: Any, path: str) -> object:
    for step in path.split("."):
        if isinstance(value := _unpacked(value), Mapping):
            value = next((v for key, v in value.items() if column_name(key) == step), None)
        elif isinstance(value, list) and re.fullmatch(r"_?[0-9]{1,9}", step):
            index = int(step.replace("_", "-"))  # In a column's name, - is written as _.
            value = value[index] if -len(value) <= index < len(value) else None
        else:
            return None
    return value


class BadRows:
    """Collects the errors of a file's rows, so that one run shows them all."""

    def __init__(self, name: str, *, skip: bool = False) -> None:
        self._name, self._skip = name, skip
        self._messages: list[str] = []

    def add(self, error: InputError) -> None:
        self._messages.append(str(error))

    def settle(self, good: int) -> tuple[str, ...]:
        """Raise the errors together or, if they are to be skipped, warn and return them."""
        count = len(self._messages)
        if not count and not good:
            raise InputError(f"{self._name} is empty: it holds no rows")
        if not count:
            return ()
        listing = "".join(f"\n  {message}" for message in self._messages[:_LISTED])
        if count > _LISTED:
            listing += f"\n  and {count - _LISTED} more"
        rows = f"{count} bad row{'s' * (count > 1)}"
        if not good:
            raise InputError(f"{self._name} has {rows} and no good one:{listing}")
        if not self._skip:
            raise InputError(
                f"{self._name} has {rows} (--skip-bad-rows goes on with the other {good}):{listing}"
            )
        warn(f"skipped {rows} of {self._name}:{listing}")
        return tuple(self._messages)


def parse_rows(
    items: Iterable[Item],
    function: Callable[[Item], Value],
    *,
    name: str,
    skip_bad_rows: bool = False,
) -> tuple[list[Value], tuple[str, ...]]:
    """`function` of each good item, and the messages of those that were skipped."""
    values, bad = [], BadRows(name, skip=skip_bad_rows)
    for item in items:
        try:
            values.append(function(item))
        except InputError as error:
            bad.add(error)
    return values, bad.settle(len(values))
