"""A table from a file as people really save it, or from objects in memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lenstap.core.errors import InputError
from lenstap.readers import delimited, records, rows
from lenstap.readers.rows import Row, Value, column_name, gather, require_few_rows
from lenstap.readers.text import read_text, require_file, suffix_of

JSON_LINES = (".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
# A required field that none of this many rows has is missing, whatever comes later.
_FIRST_ROWS = 1000

#: Our name for a column, and the file's.
Columns = Mapping[str, str]
#: Sets of required columns, of which a table must have one. The first is the usual.
Layouts = Sequence[Sequence[str]]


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
    return as_any_table(Path(path), [required], optional)


def as_table(
    source: Any,
    required: Sequence[str],
    optional: Sequence[str] = (),
    columns: Columns | None = None,
) -> Table:
    """From a path, a DataFrame, a dict of columns or any iterable of dicts."""
    return as_any_table(source, [required], optional, columns)


def as_any_table(
    source: Any, layouts: Layouts, optional: Sequence[str] = (), columns: Columns | None = None
) -> Table:
    """A table that has one of several layouts, once `columns` have been given our names."""
    theirs = checked_columns(columns, [*chain(*layouts), *optional])
    layouts = [[theirs.get(name, name) for name in layout] for layout in layouts]
    layouts = [list(dict.fromkeys([*layout, *theirs.values()])) for layout in layouts]
    if isinstance(source, str | os.PathLike):
        table = _from_file(Path(source).expanduser(), layouts, optional)
    else:
        table = _from_memory(source, layouts, optional)
    return _renamed(table, theirs) if theirs else table


def checked_columns(columns: Columns | None, known: Iterable[str]) -> dict[str, str]:
    """`columns` with both names as headers are compared."""
    if not isinstance(columns, Mapping | None):
        raise InputError(f"columns must be a dict such as {{'text': 'statement'}}; got {columns!r}")
    found = {column_name(ours): column_name(theirs) for ours, theirs in (columns or {}).items()}
    known = list(dict.fromkeys(known))
    if unknown := [ours for ours in found if ours not in known]:
        raise InputError(
            f"columns maps {unknown[0]!r}, which is not read here. lenstap's name comes first and "
            f"the file's second, as in {known[0]}=statement; the names are {', '.join(known)}"
        )
    return found


def with_columns(name: str, found: Iterable[Row], layouts: Layouts) -> Iterator[Row]:
    """The rows, refused early if the first of them lack the required columns."""
    found, columns = iter(found), dict[str, object]()
    for row in islice(found, _FIRST_ROWS):
        columns |= dict.fromkeys(row.values)
        yield row
    if columns:  # If every row is broken, their errors say more.
        require_columns(name, list(columns), layouts)
    yield from found


def _from_file(path: Path, layouts: Layouts, optional: Sequence[str]) -> Table:
    name, suffix = str(path), suffix_of(path)
    if suffix in PARQUET:
        require_file(path)
        require_columns(name, list(map(column_name, records.parquet_columns(path))), layouts)
        records.require_small_parquet(path)
        return _table(name, records.parquet_rows(path), layouts)
    text = read_text(path)
    if suffix in (".yaml", ".yml"):
        return _table(name, records.yaml_rows(name, text), layouts)
    unlabelled_json = suffix not in (".csv", ".tsv") and text.lstrip()[0] in "[{"
    if suffix in (".json", *JSON_LINES) or unlabelled_json:
        return _table(name, records.json_rows(name, text, lines=suffix in JSON_LINES), layouts)
    headers = [
        (layout, delimited.find_header(delimited.lines_of(text), layout, tabs=suffix == ".tsv"))
        for layout in layouts
    ]
    layout, header = max(headers, key=lambda pair: _share_present(pair[0], pair[1].columns))
    require_columns(name, header.columns, [layout])
    delimited.require_distinct(name, header.columns, [*layout, *optional])
    if text.count("\n") > rows.MAX_ROWS:
        require_few_rows(name, delimited.count_rows(text, header))
    found = delimited.delimited_rows(name, list(delimited.lines_of(text)), header)
    return _table(name, found, layouts, header.columns)


def _from_memory(source: Any, layouts: Layouts, optional: Sequence[str]) -> Table:
    name = "the input"
    if hasattr(source, "notna"):  # A DataFrame, known without importing pandas.
        name, names = "the DataFrame", list(map(column_name, source.columns))
        require_few_rows(name, len(source))
        delimited.require_distinct(name, names, [*layouts[0], *optional])
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    elif isinstance(source, Mapping):
        source = records.records_of(name, source)
    elif not isinstance(source, Iterable):
        raise InputError(f"expected a path, a DataFrame or dicts, got {type(source).__name__}")
    return _table(name, records.record_rows(name, source), layouts)


def _renamed(table: Table, theirs: Columns) -> Table:
    replaced = {*theirs, *theirs.values()}

    def rename(row: Row) -> Row:
        values = {name: value for name, value in row.values.items() if name not in replaced}
        return replace(row, values=values | {o: row.values.get(t) for o, t in theirs.items()})

    others = (name for name in table.columns if name not in replaced)
    return Table(table.name, (*theirs, *others), tuple(map(rename, table.rows)))


def require_columns(name: str, columns: Sequence[str], layouts: Layouts) -> None:
    nearest = max(layouts, key=lambda layout: _share_present(layout, columns))
    if missing := " or ".join(column for column in nearest if column not in columns):
        found = ", ".join(repr(column[:40]) for column in columns[:20] if column) or "none"
        raise InputError(f"{name} has no column named {missing}; its columns are {found}")


def _share_present(layout: Sequence[str], columns: Sequence[str]) -> float:
    return sum(column in columns for column in layout) / len(layout) if layout else 1.0


def _table(
    name: str, found: Iterable[Row], layouts: Layouts, columns: Iterable[str] | None = None
) -> Table:
    found = with_columns(name, found, layouts) if columns is None else found
    kept = tuple(islice(found, rows.MAX_ROWS + 1))
    require_few_rows(name, len(kept))
    if not kept:
        raise InputError(f"{name} is empty: it holds no rows")
    table = Table(name, tuple(filter(None, columns or _columns_of(kept))), kept)
    if not table.columns:  # Every row is broken, and their errors say more than a missing column.
        table.parse(lambda row: row.text(layouts[0][0]))
    require_columns(name, table.columns, layouts)
    return table


def _columns_of(found: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in found for column in row.values))
