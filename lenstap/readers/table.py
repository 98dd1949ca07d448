"""A table from a file as people really save it, or from objects in memory."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lenstap.core.errors import InputError
from lenstap.readers import delimited, records, rows
from lenstap.readers.rows import InputRow, Value, column_name, parse_rows, require_few_rows
from lenstap.readers.text import read_text, require_file, suffix_of

JSON_LINES = (".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
# A required field that none of this many rows has is missing, whatever comes later.
_FIRST_ROWS = 1000

#: Our name for a column, and the file's. "rows" names the list to read, in a file with several.
Columns = Mapping[str, str]
#: Sets of required columns, of which a table must have one. The first is the usual.
Layouts = Sequence[Sequence[str]]


@dataclass(frozen=True)
class InputTable:
    name: str
    #: In lower case, with underscores for spaces and hyphens.
    columns: tuple[str, ...]
    rows: tuple[InputRow, ...]

    def parse(
        self, function: Callable[[InputRow], Value], *, skip_bad_rows: bool = False
    ) -> tuple[list[Value], tuple[str, ...]]:
        """`function` of each good row, and the messages of those that were skipped."""
        return parse_rows(self.rows, function, name=self.name, skip_bad_rows=skip_bad_rows)


def as_table(
    source: Any,
    required: Sequence[str],
    optional: Sequence[str] = (),
    columns: Columns | None = None,
) -> InputTable:
    """From a path, a DataFrame, a dict of columns or any iterable of dicts."""
    return as_any_table(source, [required], optional, columns)


def as_any_table(
    source: Any, layouts: Layouts, optional: Sequence[str] = (), columns: Columns | None = None
) -> InputTable:
    """A table that has one of several layouts, once `columns` have been given our names."""
    known = [*chain(*layouts), *optional]
    theirs = checked_columns(columns, known)
    key = theirs.pop("rows", None)
    layouts = [[theirs.get(name, name) for name in layout] for layout in layouts]
    layouts = [list(dict.fromkeys([*layout, *theirs.values()])) for layout in layouts]
    if isinstance(source, str | os.PathLike):
        name = str(path := Path(source).expanduser())
        found, header = _from_file(path, layouts, optional, key)
    else:
        name, found, header = *_from_memory(source, layouts, optional, key), ()
    if paths := [name for name in dict.fromkeys([*known, *theirs.values()]) if "." in name]:
        found = (row.with_paths(paths) for row in found)
    kept = tuple(islice(found if header else with_columns(name, found, layouts), rows.MAX_ROWS + 1))
    require_few_rows(name, len(kept))
    if not kept:
        raise InputError(f"{name} is empty: it holds no rows")
    names = dict.fromkeys(chain(header, chain.from_iterable(row.values for row in kept)))
    table = InputTable(name, tuple(filter(None, names)), kept)
    if not table.columns:  # Every row is broken, and their errors say more than a missing column.
        table.parse(lambda row: row.text(layouts[0][0]))
    require_columns(name, table.columns, layouts)
    return _renamed(table, theirs) if theirs else table


def outermost(layouts: Layouts, present: Container[str] = ()) -> list[list[str]]:
    """The layouts with each path cut to the column that it starts in, unless it is a column."""
    return [[n if n in present else n.partition(".")[0] for n in layout] for layout in layouts]


def checked_columns(columns: Columns | None, known: Iterable[str]) -> dict[str, str]:
    """`columns` with both names as headers are compared."""
    if not isinstance(columns, Mapping | None):
        raise InputError(f"columns must be a dict such as {{'text': 'statement'}}; got {columns!r}")
    found = {column_name(ours): column_name(theirs) for ours, theirs in (columns or {}).items()}
    known = [name for name in dict.fromkeys([*known, "rows"]) if "." not in name]
    if unknown := [ours for ours in found if ours not in known]:
        raise InputError(
            f"columns maps {unknown[0]!r}, which is not read here. lenstap's name comes first and "
            f"the file's second, as in {known[0]}=statement; the names are {', '.join(known)}"
        )
    return found


def with_columns(name: str, found: Iterable[InputRow], layouts: Layouts) -> Iterator[InputRow]:
    """The rows, refused early if the first of them lack the required columns."""
    found, columns = iter(found), dict[str, object]()
    for row in islice(found, _FIRST_ROWS):
        columns |= dict.fromkeys(row.values)
        yield row
    if columns:  # If every row is broken, their errors say more.
        require_columns(name, list(columns), layouts)
    yield from found


def _from_file(
    path: Path, layouts: Layouts, optional: Sequence[str], key: str | None
) -> tuple[Iterator[InputRow], Sequence[str]]:
    """The rows and, of a delimited file, the header."""
    name, suffix, bare = str(path), suffix_of(path), layouts[0][0]
    if suffix in PARQUET:
        require_file(path)
        records.require_no_key(name, key)
        stored = list(map(column_name, records.parquet_columns(path)))
        require_columns(name, stored, outermost(layouts, stored))
        records.require_small_parquet(path)
        return records.parquet_rows(path), ()
    text = read_text(path)
    if suffix in (".yaml", ".yml"):
        return records.yaml_rows(name, text, key, bare), ()
    unlabelled_json = suffix not in (".csv", ".tsv") and text.lstrip()[0] in "[{"
    if suffix in (".json", *JSON_LINES) or unlabelled_json:
        return records.json_rows(name, text, key, bare, lines=suffix in JSON_LINES), ()
    records.require_no_key(name, key)
    headers = [
        (layout, delimited.find_header(delimited.lines_of(text), layout, tabs=suffix == ".tsv"))
        for layout in dict.fromkeys(map(tuple, [*layouts, *outermost(layouts)]))
    ]
    layout, header = max(headers, key=lambda pair: _share_present(pair[0], pair[1].columns))
    require_columns(name, header.columns, outermost([layout], header.columns))
    delimited.require_distinct(name, header.columns, [*layout, *optional])
    if text.count("\n") > rows.MAX_ROWS:
        require_few_rows(name, delimited.count_rows(text, header))
    return delimited.delimited_rows(name, list(delimited.lines_of(text)), header), header.columns


def _from_memory(
    source: Any, layouts: Layouts, optional: Sequence[str], key: str | None
) -> tuple[str, Iterator[InputRow]]:
    name = "the input"
    if hasattr(source, "notna"):  # A DataFrame, known without importing pandas.
        name, names = "the DataFrame", list(map(column_name, source.columns))
        require_few_rows(name, len(source))
        delimited.require_distinct(name, names, [*layouts[0], *optional])
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    if isinstance(source, Mapping) or key is not None:
        source = records.records_of(name, source, key)
    elif not isinstance(source, Iterable):
        raise InputError(f"expected a path, a DataFrame or dicts, got {type(source).__name__}")
    return name, records.record_rows(name, source, layouts[0][0])


def _renamed(table: InputTable, theirs: Columns) -> InputTable:
    replaced = {*theirs, *theirs.values()}

    def rename(row: InputRow) -> InputRow:
        values = {name: value for name, value in row.values.items() if name not in replaced}
        return replace(row, values=values | {o: row.values.get(t) for o, t in theirs.items()})

    others = (name for name in table.columns if name not in replaced)
    return InputTable(table.name, (*theirs, *others), tuple(map(rename, table.rows)))


def require_columns(name: str, columns: Sequence[str], layouts: Layouts) -> None:
    nearest = max(layouts, key=lambda layout: _share_present(layout, columns))
    if missing := " or ".join(column for column in nearest if column not in columns):
        found = ", ".join(repr(column[:40]) for column in columns[:20] if column) or "none"
        raise InputError(f"{name} has no column named {missing}; its columns are {found}")


def _share_present(layout: Sequence[str], columns: Sequence[str]) -> float:
    return sum(column in columns for column in layout) / len(layout) if layout else 1.0
