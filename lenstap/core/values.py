"""Users' values as plain Python, and streams of them in groups. Imports no torch."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def as_python(value: Any) -> Any:
    """A tensor, an array or one of their scalars as lists and numbers. Anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def in_groups(items: Iterable[T], size_of: Callable[[T], int], enough: int) -> Iterator[list[T]]:
    """Consecutive items. A group ends with the item that brings its total size to `enough`."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= enough:
            yield group
            group, size = [], 0
    if group:
        yield group
