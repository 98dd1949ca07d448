"""A corpus's other columns as tags, each of one type for all rows."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from lenstap.core.errors import warn
from lenstap.readers.rows import MAYBE_THOUSANDS, NO_NUMBER, BareNull, DecimalComma, is_nested

Tag = bool | int | float | str

# Only as a program would write them, so that 007 and an id of twenty digits stay text.
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)\.[0-9]+([eE][+-]?[0-9]+)?|-?[1-9][eE][+-][0-9]+")
_INFINITE = ("inf", "-inf", "Inf", "-Inf")


class _NamedNumber:
    """The kind of NA and inf: a number among numbers, and otherwise a text."""


class _DecimalOrThousands:
    """The kind of 1,234: a number only where another cell shows that commas mark decimals."""


class TagTypes:
    """Learns each column's type in one pass. Columns of lists or records are left out."""

    def __init__(self) -> None:
        self._kinds: defaultdict[str, set[type]] = defaultdict(set)
        self._filled: Counter[str] = Counter()
        self._first_text: dict[str, str] = {}
        self._texts: Counter[str] = Counter()
        self._rows = 0

    def add(self, cells: Mapping[str, object]) -> None:
        self._rows += 1
        for name, value in cells.items():
            if (kind := _kind(value)) is not None:
                self._kinds[name].add(kind)
                self._filled[name] += 1
            if kind in (str, _NamedNumber, _DecimalOrThousands):
                self._texts[name] += 1
                if kind is not _NamedNumber and not str(value).isdigit():  # 007 is meant as text.
                    self._first_text.setdefault(name, str(value)[:40])

    def warn_of_mixed_columns(self, source: str) -> None:
        """One stray cell turns a column of numbers into text."""
        for name, text in self._first_text.items():
            if self._types.get(name) is str and 2 * self._texts[name] <= self._filled[name]:
                warn(f"{source}: {name} is mostly numbers, but is kept as text for its {text!r}")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._types)

    @property
    def converted(self) -> list[str]:
        """The columns of numbers that hold NA or decimal commas."""
        numeric = (name for name, kind in self._types.items() if kind is float)
        return [name for name in numeric if not self._kinds[name] <= {int, float}]

    def typed(self, cells: Mapping[str, Any]) -> dict[str, Tag]:
        """A missing number is NaN, and a missing text is empty."""
        tags: dict[str, Tag] = {}
        for name, kind in self._types.items():
            own = _kind(value := cells.get(name))
            if own is None or (own is _NamedNumber and kind is float and value not in _INFINITE):
                tags[name] = math.nan if kind is float else ""
            elif kind is float and isinstance(value, DecimalComma):
                tags[name] = float(value.replace(",", "."))
            else:
                tags[name] = kind(value)
        return tags

    @staticmethod
    def content(cells: Mapping[str, object]) -> bytes:
        """For a digest."""
        plain = {name: str(v) for name, v in cells.items() if _kind(v) not in (None, object)}
        return ascii(plain).encode()

    @cached_property
    def _types(self) -> dict[str, type]:
        types: dict[str, type] = {}
        for name, kinds in self._kinds.items():
            if kinds in ({bool}, {int}) and self._filled[name] == self._rows:
                [types[name]] = kinds
            elif object not in kinds:
                commas = {DecimalComma, _DecimalOrThousands} if DecimalComma in kinds else set()
                numeric = kinds != {_NamedNumber} and kinds <= {int, float, _NamedNumber, *commas}
                types[name] = float if numeric else str
        return types


def _kind(value: object) -> type | None:
    """None for an empty cell, and `object` for one that no tag can hold."""
    if is_nested(value):
        return object
    if value is None or value == "" or value != value or isinstance(value, BareNull):
        return None
    if isinstance(value, bool | float):
        return bool if isinstance(value, bool) else float
    if isinstance(value, DecimalComma):
        return _DecimalOrThousands if MAYBE_THOUSANDS.fullmatch(value) else DecimalComma
    if (text := str(value)).strip().casefold() in NO_NUMBER or text in _INFINITE:
        return _NamedNumber
    return int if _WHOLE.fullmatch(text) else float if _DECIMAL.fullmatch(text) else str
