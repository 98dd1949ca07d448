"""A corpus of any size, checked in one pass and then streamed as often as it is wanted."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lenstap.core.errors import InputError
from lenstap.readers import records
from lenstap.readers.rows import BadRows, Row, column_name
from lenstap.readers.table import JSON_LINES, PARQUET, read_table, require_columns
from lenstap.readers.text import (
    MAX_LINE_CHARACTERS,
    detect_encoding,
    read_lines,
    require_file,
    suffix_of,
)

_TABLES = (".csv", ".tsv", ".json", ".yaml", ".yml")
#: Each call starts a pass. A bad row comes as its error, so that the pass can go on.
Stream = Callable[[], Iterable[str | InputError]]


@dataclass(frozen=True, eq=False)
class Corpus:
    """Iterates over the texts that are not blank."""

    name: str
    #: SHA-256 of the texts, whatever format and encoding they were saved in.
    digest: str
    skipped: tuple[str, ...]
    _count: int
    _stream: Stream = field(repr=False)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return (text for text in self._stream() if isinstance(text, str) and text.strip())

    def running_text(self) -> Iterator[str]:
        """Every text, blank ones too, each with a line end: joined, they are a text file."""
        return (f"{text}\n" for text in self._stream() if isinstance(text, str))


def read_corpus(
    path: str | os.PathLike[str], column: str = "text", *, skip_bad_rows: bool = False
) -> Corpus:
    """One text for each line of a text file, or for each row of `column` in any other."""
    path = Path(path).expanduser()
    require_file(path)
    return _checked(str(path), _stream_of(path, column_name(column)), skip_bad_rows)


def as_corpus(
    source: "str | os.PathLike[str] | Iterable[str]",
    column: str = "text",
    *,
    skip_bad_rows: bool = False,
) -> Corpus:
    """From a path or from texts in memory."""
    if isinstance(source, Corpus):
        return source
    if isinstance(source, str | os.PathLike):
        return read_corpus(source, column, skip_bad_rows=skip_bad_rows)
    if (
        hasattr(source, "columns")
        or isinstance(source, Mapping)
        or not isinstance(source, Iterable)
    ):
        raise InputError(f"expected a path or a list of texts, got {type(source).__name__}")
    texts = [
        text
        if isinstance(text, str)
        else InputError(f"row {number}: is a {type(text).__name__}, not a text")
        for number, text in enumerate(source, 1)
    ]
    return _checked("the corpus", lambda: texts, skip_bad_rows)


def _stream_of(path: Path, column: str) -> Stream:
    name, suffix = str(path), suffix_of(path)
    if suffix in PARQUET:
        stored = {column_name(found): found for found in records.parquet_shape(path)[0]}
        require_columns(name, list(stored), [[column]])
        return lambda: _cells(records.parquet_rows(path, [stored[column]]), column)
    if suffix in _TABLES:
        return partial(_cells, read_table(path, [column]).rows, column)
    lines = partial(read_lines, path, detect_encoding(path), longest=MAX_LINE_CHARACTERS)
    if suffix in JSON_LINES:
        if next(filter(str.strip, lines()), "").lstrip().startswith("["):  # JSON, misnamed.
            return partial(_cells, read_table(path, [column]).rows, column)
        return lambda: _cells(records.json_lines_rows(name, lines()), column)
    return lambda: (line.removesuffix("\n") for line in lines())


def _cells(rows: Iterable[Row], column: str) -> Iterator[str | InputError]:
    for row in rows:
        try:
            text = row.verbatim(column)
            if column not in row.values:
                raise row.error(f"has no field {column!r}, only {', '.join(row.values) or 'none'}")
            yield text
        except InputError as error:
            yield error


def _checked(name: str, stream: Stream, skip_bad_rows: bool) -> Corpus:
    digest, count, bad = hashlib.sha256(), 0, BadRows(name, skip=skip_bad_rows)
    for text in stream():
        if isinstance(text, InputError):
            bad.add(text)
        elif text.strip():
            digest.update(text.encode(errors="surrogatepass") + b"\0")
            count += 1
    return Corpus(name, digest.hexdigest(), bad.settle(count), count, stream)
