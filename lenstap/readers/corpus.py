"""A corpus of any size, checked in one pass and then streamed as often as it is wanted."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from lenstap.core.errors import InputError, warn
from lenstap.core.values import in_groups
from lenstap.instrument.text.chat import CHAT_COLUMNS, Chat
from lenstap.readers import records
from lenstap.readers.delimited import find_header
from lenstap.readers.rows import BadRows, InputRow, column_name, holds_ids, is_nested
from lenstap.readers.table import (
    JSON_LINES,
    PARQUET,
    Columns,
    as_any_table,
    checked_columns,
    outermost,
    require_columns,
    with_columns,
)
from lenstap.readers.tags import Tag, TagTypes
from lenstap.readers.text import MAX_LINE_CHARACTERS, read_lines, require_file, suffix_of

#: A text, a conversation or token ids.
Passage = str | Chat | tuple[int, ...]

_ID_COLUMNS = ("input_ids", "tokens")
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features")
_TABLES = (".csv", ".tsv", ".json", ".yaml", ".yml")
_TOTALS = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
# Later passes are compared with the first in stretches of about this many bytes.
_STRETCH = 2**18


class _CorpusRow(NamedTuple):
    text: Passage
    #: The row's other cells, if tags were asked for.
    cells: Mapping[str, object] = {}

    @property
    def is_blank(self) -> bool:
        return isinstance(self.text, str) and (not self.text or self.text.isspace())

    def content(self) -> bytes:
        if not isinstance(text := self.text, str):
            text = "\x01" + json.dumps(text.turns if isinstance(text, Chat) else text)
        return text.encode(errors="surrogatepass") + b"\0"


#: Each call starts a pass. A bad row comes as its error, so that the pass can go on.
Stream = Callable[[], Iterable[_CorpusRow | InputError]]


@dataclass(frozen=True, eq=False)
class Corpus:
    """Iterates over the texts, chats or token ids, but for blanks. A changed file is refused."""

    name: str
    #: SHA-256 of the texts, whatever format and encoding they were saved in.
    digest: str
    skipped: tuple[str, ...]
    _count: int
    _stream: Stream = field(repr=False)
    _stretches: tuple[bytes, ...] = field(repr=False)
    _tag_types: TagTypes = field(repr=False)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Passage]:
        return (entry.text for entry in self._entries() if not entry.is_blank)

    def with_blanks(self) -> Iterator[Passage]:
        """Every text, blank ones too: joined by line ends, they are the text file."""
        return (entry.text for entry in self._entries())

    @property
    def full_digest(self) -> str:
        """As `digest`, and of the blank lines and the tags too."""
        # A run that holds these columns as text must not go on with numbers.
        converted = "".join(self._tag_types.converted).encode()
        return hashlib.sha256(b"".join(self._stretches) + converted).hexdigest()

    @property
    def tag_names(self) -> tuple[str, ...]:
        return self._tag_types.names

    def tags(self) -> Iterator[dict[str, Tag]]:
        """The other columns of each text, in step with iteration. A column has one type."""
        return (self._tag_types.typed(e.cells) for e in self._entries() if not e.is_blank)

    def _entries(self) -> Iterator[_CorpusRow]:
        good = (entry for entry in self._stream() if isinstance(entry, _CorpusRow))
        for found, expected in zip_longest(_in_stretches(good), self._stretches):
            if found is None or found[1] != expected:
                raise InputError(
                    f"{self.name} has changed since it was checked, and nothing of the new "
                    "contents has been used; restore it, or start again"
                )
            yield from found[0]


def read_corpus(
    path: str | os.PathLike[str],
    column: str = "text",
    *,
    columns: Columns | None = None,
    tags: bool = False,
    skip_bad_rows: bool = False,
) -> Corpus:
    """One text for each line of a text file, or for each row of `column` in any other.

    `columns={"text": name}` says the same as `column`. `tags` keeps the other columns too.
    """
    path = Path(path).expanduser()
    require_file(path)
    return _checked(str(path), _stream_of(path, *_chosen(column, columns), tags), skip_bad_rows)


def as_corpus(
    source: Any, *, columns: Columns | None = None, tags: bool = False, skip_bad_rows: bool = False
) -> Corpus:
    """From a path, or from texts, chats, token ids or rows in memory."""
    if isinstance(source, Corpus):
        return source
    if isinstance(source, str | os.PathLike):
        return read_corpus(source, columns=columns, tags=tags, skip_bad_rows=skip_bad_rows)
    column, key = _chosen("text", columns)
    source = (
        [source] if isinstance(source, Mapping) and "input_ids" in source and not key else source
    )
    if key is not None or (hasattr(source, "notna") and hasattr(source, "columns")):
        rows = _table_rows(source, column, key)
    elif isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(f"expected a path or a list of texts, got {type(source).__name__}")
    else:
        items = enumerate(chain.from_iterable(map(_unbatched, source)), 1)
        rows = tuple(records.record_row(item, f"row {number}", column) for number, item in items)
    return _checked("the corpus", partial(_entries_of, rows, column, tags), skip_bad_rows)


def _unbatched(item: Any) -> list[Any]:
    """The rows of a tokenizer's or processor's output. Anything else is one row."""
    ids = item.get("input_ids") if isinstance(item, Mapping) else None
    if ids is None or not is_nested(ids) or not any(is_nested(first) for first in islice(ids, 1)):
        return [item]
    by_row = [name for name, v in item.items() if is_nested(v) and len(v) == len(ids)]
    return [{**item, **{name: item[name][n] for name in by_row}} for n in range(len(ids))]


def _chosen(column: str, columns: Columns | None) -> tuple[str, str | None]:
    """The column with the texts, and the key of the list with the rows."""
    chosen = checked_columns(columns, ["text"])
    return chosen.get("text", column_name(column)), chosen.get("rows")


def _layouts(column: str) -> list[list[str]]:
    others = (*CHAT_COLUMNS, *_ID_COLUMNS) if column == "text" else ()
    return [[name] for name in (column, *others)]


def _table_rows(source: Any, column: str, key: str | None) -> tuple[InputRow, ...]:
    return as_any_table(source, _layouts(column), columns={"rows": key} if key else None).rows


def _stream_of(path: Path, column: str, key: str | None, tags: bool) -> Stream:
    name, suffix, layouts = str(path), suffix_of(path), _layouts(column)
    lines = partial(read_lines, path, longest=MAX_LINE_CHARACTERS)
    if suffix in PARQUET and key is None:
        stored = {column_name(found): found for found in records.parquet_columns(path)}
        require_columns(name, list(stored), layouts := outermost(layouts, stored))
        first = next(n for [n] in layouts if n in stored)
        wanted = None if tags or holds_ids(first) else [stored[first]]
        return lambda: _entries_of(records.parquet_rows(path, wanted), column, tags)
    kind = "table" if suffix in _TABLES or key else _kind_of(path, lines(), column)
    if kind == "table":
        rows = _table_rows(path, column, key)
        if _TOTALS.fullmatch(last := str(rows[-1].values.get(column))):
            warn(f"{rows[-1].origin}: {last!r} is read as a text; if it is a totals row, delete it")
        return partial(_entries_of, rows, column, tags)
    if kind == "text":
        return lambda: map(_CorpusRow, lines())

    def json_lines() -> Iterator[_CorpusRow | InputError]:
        rows = records.json_lines_rows(name, lines(), column)
        rows = (row.with_paths([column]) for row in rows) if "." in column else rows
        return _entries_of(with_columns(name, rows, layouts), column, tags)

    return json_lines


def _kind_of(path: Path, lines: Iterator[str], column: str) -> str:
    """Is it "table", "json lines" or "text"? First lines count too, as for train.jsonl.00."""
    filled = filter(None, map(str.strip, lines))
    first = next(filled, "")
    if suffix_of(path) in JSON_LINES:
        return "table" if first.startswith("[") else "json lines"
    if re.match(r'\[\s*\{\s*"\w+"\s*:', first + next(filled, "") + next(filled, "")):
        return "table"
    fields = first.startswith("{") and next(records.json_lines_rows("", [first])).values
    if fields and (column != "text" or any(name in fields for [name] in _layouts(column))):
        return "json lines"
    if fields:
        warn(f"{path} looks like JSON Lines but has no field 'text', so it is read as plain text")
    elif column != "text":
        if column in find_header([first], [column]).columns:
            return "table"
        warn(f"{path} has no column {column!r}, so it is read as plain text, one text a line")
    return "text"


def _entries_of(
    rows: Iterable[InputRow], column: str, tags: bool
) -> Iterator[_CorpusRow | InputError]:
    names = [name for [name] in _layouts(column)]
    for row in rows:
        row = row.with_paths([column]) if "." in column else row
        name = next((name for name in names if name in row.values), column)
        try:
            text = _passage(row, name, is_asked_for=name == column)
            if name not in row.values:
                raise row.error(f"has no field {name!r}, only {', '.join(row.values) or 'none'}")
        except InputError as error:
            yield error
        else:
            yield _CorpusRow(
                text, {k: v for k, v in row.values.items() if tags and k and k != name}
            )


def _passage(row: InputRow, column: str, *, is_asked_for: bool) -> Passage:
    if (ids := row.token_ids(column)) is None:
        if column in _ID_COLUMNS and not is_asked_for:
            raise row.error(f"{column} is not a list of token ids")
        return row.text_or_chat(column)
    if any(row.token_ids("token_type_ids") or ()):
        raise row.error("has token_type_ids, which a corpus cannot carry")
    if (row.token_ids("position_ids") or ()).count(0) > 1 and "attention_mask" not in row.values:
        raise row.error("has the position_ids of packed texts, which a corpus cannot carry")
    for name in _MEDIA:
        if row.values.get(name) is not None:
            raise row.error(f"has {name}, which a corpus cannot carry")
    mask = row.nested("attention_mask")
    if not isinstance(mask, list):
        return ids
    if len(mask) != len(ids):
        raise row.error(f"attention_mask is not as long as {column}")
    return tuple(n for n, real in zip(ids, mask, strict=True) if real not in (0, "0")) or ""


def _in_stretches(entries: Iterable[_CorpusRow]) -> Iterator[tuple[list[_CorpusRow], bytes]]:
    """A few entries at a time, with their digest."""
    contents = ((e, e.content() + (TagTypes.content(e.cells) if e.cells else b"")) for e in entries)
    for stretch in in_groups(contents, lambda pair: len(pair[1]) + 64, _STRETCH):
        digest = hashlib.sha256(b"".join(content for _, content in stretch)).digest()
        yield [entry for entry, _ in stretch], digest


def _checked(name: str, stream: Stream, skip_bad_rows: bool) -> Corpus:
    digest, count, stretches = hashlib.sha256(), 0, []
    bad, tag_types = BadRows(name, skip=skip_bad_rows), TagTypes()

    def good() -> Iterator[_CorpusRow]:
        kinds = set()
        for entry in stream():
            if isinstance(entry, InputError):
                bad.add(entry)
                continue
            if not entry.is_blank:
                kinds.add(isinstance(entry.text, tuple))
            if len(kinds) > 1:
                raise InputError(f"{name} mixes texts and token ids; give one kind")
            yield entry

    for entries, own_digest in _in_stretches(good()):
        stretches.append(own_digest)
        for entry in entries:
            if not entry.is_blank:
                digest.update(entry.content())
                tag_types.add(entry.cells)
                count += 1
    skipped = bad.settle(count)
    tag_types.warn_of_mixed_columns(name)
    return Corpus(name, digest.hexdigest(), skipped, count, stream, tuple(stretches), tag_types)
