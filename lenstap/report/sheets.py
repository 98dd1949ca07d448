"""Tables as CSV that is safe in a spreadsheet and reads back as it was written."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import csv

from lenstap.core.errors import InputError, first_line
from lenstap.readers.delimited import escape, unescape

_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]|^\s|\s$')
_TRUTH = {"true": True, "false": False}
_INFERRED = {
    "boolean": "boolean",
    "integer": "Int64",
    "floating": "float64",
    "mixed-integer-float": "float64",
}
_TEXT, _TEXT_OR_MISSING = "text", "text or missing"


def write_sheet(frame: pd.DataFrame) -> tuple[bytes, dict[str, str]]:
    """The CSV, and the type of each column, which `read_sheet` needs."""
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    types: dict[str, str] = {}
    columns = []
    for name, column in frame.items():
        if str(name) in types:
            raise InputError(f"cannot save a table with two columns named {name!r}")
        kind = types[str(name)] = _type_of(column)
        spell: Callable[[Any], str] = _text_cell if kind.startswith(_TEXT) else str
        pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
        columns.append([_text_cell(name), *("" if gap else spell(value) for value, gap in pairs)])
    # Readers skip a line with nothing on it.
    lines = (",".join(row) or '""' for row in zip(*columns, strict=True))
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"), types


def read_sheet(path: Path, types: Mapping[str, str]) -> pd.DataFrame:
    if not types:
        return pd.DataFrame()
    try:
        data = path.read_bytes()
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(block_size=min(len(data) + 1, 1 << 30), use_threads=False),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(column_types={escape(name): pa.string() for name in types}),
        )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{path}: cannot read this table: {cause}") from error
    columns = {}
    for name, kind in types.items():
        if table.column_names.count(escape(name)) != 1:
            raise InputError(f"{path}: expected one column named {name!r}")
        try:
            columns[name] = _column(table[escape(name)].to_pylist(), kind)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path}: column {name!r} should hold {kind}: {first_line(error)}"
            ) from error
    return pd.DataFrame(columns)


def _type_of(column: pd.Series) -> str:
    if column.dtype.kind in "biuf":
        return str(column.dtype)
    inferred = pd.api.types.infer_dtype(column.dropna().tolist())
    return _INFERRED.get(inferred, _TEXT_OR_MISSING if column.isna().any() else _TEXT)


def _text_cell(value: object) -> str:
    cell = escape(str(value))
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell


def _column(cells: list[str], kind: str) -> pd.Series:
    if kind.startswith(_TEXT):
        return pd.Series([unescape(cell) if cell or kind == _TEXT else None for cell in cells])
    parsers: dict[str, Callable[[str], Any]] = {"b": lambda cell: _TRUTH[cell.lower()], "f": float}
    parse = parsers.get(pd.api.types.pandas_dtype(kind).kind, int)
    return pd.Series([parse(cell) if cell else None for cell in cells], dtype=kind)
