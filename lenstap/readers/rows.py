"""One row of any table, and reporting all bad rows together."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from lenstap.core.errors import InputError, warn
from lenstap.instrument.text.chat import Chat, as_chat

Item = TypeVar("Item")
Value = TypeVar("Value")

MAX_ROWS = 1_000_000
_LISTED = 50
_NO_NUMBER = frozenset({"null", "none", "na", "n/a", "#n/a", "nan", "~", "-"})
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")


class BareNull(str):
    """YAML's unquoted null: a word where text is required, and nothing where it is optional."""


class Trimmed(str):
    """An unquoted cell of a file typed with ", ", where a leading space of its own cannot show."""


def require_few_rows(name: str, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{name} is over the limit of {MAX_ROWS:,} rows for a table; split it")


def is_nested(value: object) -> bool:
    """Whether a cell holds more than one value, as a list or an array does."""
    dimensions: int = getattr(value, "ndim", 0)
    return dimensions > 0 or isinstance(value, Mapping | list | tuple | set | bytes)


def column_name(header: object) -> str:
    return _column_name(str(header))


@lru_cache(maxsize=1024)  # Every row of JSON repeats its names.
def _column_name(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.replace("\u200b", "").strip().casefold())


@dataclass(frozen=True)
class Row:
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
            raise self.error(f"{column} holds a {type(value).__name__}, where text was expected")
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

    def text_or_chat(self, column: str) -> str | Chat:
        """The cell with its spaces, or the conversation that it holds."""
        try:
            chat = None if self.problem else as_chat(self.values.get(column))
        except InputError as error:
            raise self.error(str(error)) from None
        return chat or self.verbatim(column)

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
        if not text or text.casefold() in _NO_NUMBER:
            return None
        if (match := _MAYBE_THOUSANDS.fullmatch(text)) and match[1] in thousands:
            raise self.error(
                f"{column} is {text!r}, where {match[1]!r} may mark decimals or thousands; "
                "write it with a decimal point and no thousands separator"
            )
        if not _NUMBER.fullmatch(text) or math.isinf(number := float(text.replace(",", "."))):
            raise self.error(f"{column} is {text!r}, not a number")
        return number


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


def gather(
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
