"""A table from a file as people really save it, or from objects in memory."""

import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lenstap.core.errors import InputError
from lenstap.readers import records
from lenstap.readers.delimited import delimited_rows, find_header, require_distinct
from lenstap.readers.rows import Row, Value, column_name, gather
from lenstap.readers.text import read_text, require_file, require_within_limit, suffix_of

MAX_ROWS = 1_000_000
JSON_LINES = (".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")


@dataclass(frozen=True)
class Table:
    name: str
    #: In lower case, with underscores for spaces and hyphens.
    columns: tuple[str, ...]
    rows: tuple[Row, ...]

    def parse(
        self, function: Callable[[Row], Value], *, skip_bad_rows: bool = False
    ) -> tuple[list[Value], tuple[str, ...]]:
        """`function` of each good row, and the messages of those that were skipped."""
        return gather(self.rows, function, name=self.name, skip_bad_rows=skip_bad_rows)


def read_table(
    path: str | os.PathLike[str], required: Sequence[str], optional: Sequence[str] = ()
) -> Table:
    """CSV, TSV, JSON, JSON Lines, YAML or Parquet. Other columns than those named are kept."""
    return read_any_table(path, [required], optional)


def read_any_table(
    path: str | os.PathLike[str], layouts: Sequence[Sequence[str]], optional: Sequence[str] = ()
) -> Table:
    """A table that has all the columns of one of several layouts, the first being the usual."""
    path = Path(path).expanduser()
    name, suffix = str(path), suffix_of(path)
    if suffix in PARQUET:
        require_file(path)
        _, count, size = records.parquet_shape(path)
        _require_few_rows(name, count)
        require_within_limit(path, size)
        return _table(name, records.parquet_rows(path), layouts)
    text = read_text(path)
    if suffix in (".yaml", ".yml"):
        return _table(name, records.yaml_rows(name, text), layouts)
    unlabelled_json = suffix not in (".csv", ".tsv") and text.lstrip()[0] in "[{"
    if suffix in (".json", *JSON_LINES) or unlabelled_json:
        return _table(name, records.json_rows(name, text, lines=suffix in JSON_LINES), layouts)
    lines = io.StringIO(text).readlines()
    headers = [(layout, find_header(lines, layout, tabs=suffix == ".tsv")) for layout in layouts]
    layout, header = max(headers, key=lambda pair: _share_present(pair[0], pair[1].columns))
    require_columns(name, header.columns, [layout])
    require_distinct(name, header.columns, [*layout, *optional])
    return _table(name, delimited_rows(name, lines, header), layouts, header.columns)


def as_table(source: Any, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """From a path, a DataFrame, a dict of columns or any iterable of dicts."""
    return as_any_table(source, [required], optional)


def as_any_table(
    source: Any, layouts: Sequence[Sequence[str]], optional: Sequence[str] = ()
) -> Table:
    if isinstance(source, str | os.PathLike):
        return read_any_table(source, layouts, optional)
    name = "the input"
    if hasattr(source, "notna"):  # A DataFrame, known without importing pandas.
        name = "the DataFrame"
        require_distinct(name, list(map(column_name, source.columns)), [*layouts[0], *optional])
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    elif isinstance(source, Mapping):
        source = records.records_of(name, source)
    elif not isinstance(source, Iterable):
        raise InputError(f"expected a path, a DataFrame or dicts, got {type(source).__name__}")
    return _table(name, records.record_rows(name, source), layouts)


def require_columns(name: str, columns: Sequence[str], layouts: Sequence[Sequence[str]]) -> None:
    nearest = max(layouts, key=lambda layout: _share_present(layout, columns))
    if missing := " or ".join(column for column in nearest if column not in columns):
        found = ", ".join(repr(column[:40]) for column in columns[:20] if column) or "none"
        raise InputError(f"{name} has no column named {missing}; its columns are {found}")


def _share_present(layout: Sequence[str], columns: Sequence[str]) -> float:
    return sum(column in columns for column in layout) / len(layout) if layout else 1.0


def _table(
    name: str,
    rows: Iterable[Row],
    layouts: Sequence[Sequence[str]],
    columns: Iterable[str] | None = None,
) -> Table:
    kept = tuple(islice(rows, MAX_ROWS + 1))
    _require_few_rows(name, len(kept))
    if not kept:
        raise InputError(f"{name} is empty: it holds no rows")
    if columns is None:
        columns = dict.fromkeys(column for row in kept for column in row.values)
    table = Table(name, tuple(filter(None, columns)), kept)
    if not table.columns:  # Every row is broken, and their errors say more than a missing column.
        table.parse(lambda row: row.text(layouts[0][0]))
    require_columns(name, table.columns, layouts)
    return table


def _require_few_rows(name: str, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{name} is over the limit of {MAX_ROWS:,} rows for a table; split it")
