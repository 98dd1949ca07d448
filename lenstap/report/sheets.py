"""Tables as CSV that is safe in a spreadsheet and reads back as it was written."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from lenstap.core.errors import InputError, first_line
from lenstap.readers.delimited import escape, unescape

#: A long table is worked on in parts of this many rows, so that nothing of its size is made.
ROWS_AT_ONCE = 2**16
_LONGEST_ROW_BYTES = 2**26
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]|^\s|\s$')
_INFERRED = {
    "boolean": "boolean",
    "integer": "Int64",
    "floating": "float64",
    "mixed-integer-float": "float64",
}
_ARROW_TYPES = {"b": pa.bool_(), "i": pa.int64(), "u": pa.uint64(), "f": pa.float64()}
_TEXT, _TEXT_OR_MISSING = "text", "text or missing"


def parts_of(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return (frame.iloc[at : at + ROWS_AT_ONCE] for at in range(0, len(frame), ROWS_AT_ONCE))


def write_sheet(frame: pd.DataFrame) -> tuple[Iterator[bytes], dict[str, str]]:
    """The CSV in pieces, and the type of each column, which `read_sheet` needs."""
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    types: dict[str, str] = {}
    for name, column in frame.items():
        if str(name) in types:
            raise InputError(f"cannot save a table with two columns named {name!r}")
        types[str(name)] = _type_of(column)
    return _pieces(frame, types), types


def read_sheet(path: Path, types: Mapping[str, str]) -> pd.DataFrame:
    if not types:
        return pd.DataFrame()
    try:
        wanted = {escape(name): _arrow_type(kind) for name, kind in types.items()}
        with path.open("rb") as file:
            block_size = min(path.stat().st_size + 1, _LONGEST_ROW_BYTES)
            table = csv.read_csv(
                file,
                csv.ReadOptions(block_size=block_size, use_threads=False),
                csv.ParseOptions(newlines_in_values=True),
                csv.ConvertOptions(column_types=wanted, null_values=[""]),
            )
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{path}: cannot read this table: {cause}") from error
    columns = {}
    for name, kind in types.items():
        if table.column_names.count(escape(name)) != 1:
            raise InputError(f"{path}: expected one column named {name!r}")
        try:
            columns[name] = _column(table[escape(name)], kind)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{path}: column {name!r} should hold {kind}: {first_line(error)}"
            ) from error
    return pd.DataFrame(columns, copy=False)


def _type_of(column: pd.Series) -> str:
    if column.dtype.kind in "biuf":
        return str(column.dtype)
    gaps, inferred = column.isna(), "string"
    if not isinstance(column.dtype, pd.StringDtype):
        inferred = pd.api.types.infer_dtype(column[~gaps].tolist())
    return _INFERRED.get(inferred, _TEXT_OR_MISSING if gaps.any() else _TEXT)


def _arrow_type(kind: str) -> Any:
    if kind.startswith(_TEXT):
        return pa.string()
    return _ARROW_TYPES.get(pd.api.types.pandas_dtype(kind).kind, pa.int64())


def _pieces(frame: pd.DataFrame, types: dict[str, str]) -> Iterator[bytes]:
    if not types:
        return
    yield _lines([pa.array([_text_cell(name)]) for name in types])
    for part in parts_of(frame):
        yield _lines([_cells(column, types[str(name)]) for name, column in part.items()])


def _lines(columns: list[Any]) -> bytes:
    rows = pc.binary_join_element_wise(*columns, ",", null_handling="replace")
    if len(columns) == 1:  # Readers skip a line with nothing on it.
        rows = pc.if_else(pc.equal(rows, ""), '""', rows)
    whole = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "\n")
    return bytes(whole[0].as_buffer()) + b"\n"


def _cells(column: pd.Series, kind: str) -> Any:
    """As an Arrow array of text. Arrow spells a float with every digit, and faster than Python."""
    if column.dtype.kind in "iu":
        return pa.array(column).cast(pa.string())
    if column.dtype.kind == "f":
        values = column.to_numpy(float, na_value=np.nan)
        cells = pa.array(values, from_pandas=True).cast(pa.string())
        # Without a point, a reader takes whole numbers for integers.
        has_whole = (values == values.round()).any()
        return pc.replace_substring_regex(cells, r"^(-?\d+)$", r"\1.0") if has_whole else cells
    spell = cache(_text_cell) if kind.startswith(_TEXT) else str
    texts = list(map(spell, map(str, column.tolist())))
    return pa.array(texts, pa.string(), mask=column.isna().to_numpy())


def _text_cell(text: str) -> str:
    cell = escape(text).encode(errors="backslashreplace").decode()
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell


def _column(cells: Any, kind: str) -> pd.Series:
    if not kind.startswith(_TEXT):
        return pd.Series(pd.arrays.ArrowExtensionArray(cells)).astype(kind)
    distinct = cells.unique()
    texts = [unescape(cell) if cell or kind == _TEXT else None for cell in distinct.to_pylist()]
    return pd.Series(texts).take(pc.index_in(cells, distinct).to_numpy()).reset_index(drop=True)
