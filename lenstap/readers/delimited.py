"""CSV and its kin: finding the delimiter and the header, and splitting the rows."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lenstap.core.errors import InputError
from lenstap.readers.rows import Bracketed, DecimalComma, InputRow, Trimmed, column_name
from lenstap.readers.text import MAX_LINE_CHARACTERS

_DELIMITERS = ",;\t|"
#: How far down the header may stand, below titles and notes.
_HEADER_WITHIN = 30
_DECIMAL_COMMA = re.compile(r"-?(0|[1-9][0-9]*),[0-9]+([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class CsvHeader:
    columns: tuple[str, ...]
    delimiter: str
    line: int
    #: Typed with a space after each delimiter, which is then no part of the cells.
    spaced: bool


def find_header(lines: Iterable[str], required: Sequence[str], *, tabs: bool = False) -> CsvHeader:
    """The line and delimiter that give the most required columns, and then the most columns.

    A header of one column shows no delimiter, and is given a comma or, with `tabs`, a tab.
    """
    filled = ((n, line) for n, line in enumerate(lines) if line.strip(_DELIMITERS + ' "\n'))
    best, best_score = CsvHeader((), ",", 0, False), (-1, 0, 0)
    named_above: set[tuple[str, int]] = set()
    for number, line in islice(filled, _HEADER_WITHIN):
        line = line[:10_000].lstrip("#")
        for delimiter in dict.fromkeys("\t" * tabs + _DELIMITERS):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            columns = tuple(map(column_name, cells))
            # A cell that reads "text" is data, not a header, below as many names as its row has.
            if len(required) == 1 and (delimiter, len(columns)) in named_above:
                continue
            if len(columns) > 1 and all(name[:1].isalpha() for name in columns[1:]):
                named_above.add((delimiter, len(columns)))
            score = (sum(name in columns for name in required), -number, len(columns))
            if score > best_score:
                spaced = line.count(delimiter) == line.count(delimiter + " ") > 0
                best, best_score = CsvHeader(columns, delimiter, number, spaced), score
    return best


def delimited_rows(name: str, lines: Sequence[str], header: CsvHeader) -> Iterator[InputRow]:
    body = lines[header.line + 1 :]
    if header.line and lines[header.line - 1].startswith("```"):  # Pasted with its Markdown fence.
        ends = (n for n in reversed(range(len(body))) if body[n].strip() == "```")
        body = body[: next(ends, None)]
    dialect: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": header.spaced}
    # Tab-separated files are mostly written without quoting, so a quote may be just a quote.
    if header.delimiter == "\t" and any(cells is None for cells in _records(body, dialect)):
        dialect["quoting"] = csv.QUOTE_NONE
    named = {index for index, column in enumerate(header.columns) if column}
    for number, cells in enumerate(_records(body, dialect), header.line + 2):
        origin = f"{name}, row {number}"
        if cells is None:
            yield InputRow(
                {}, origin, 'a quote is not closed, or one inside a cell is not doubled ("")'
            )
            continue
        filled = {index for index, cell in enumerate(cells) if cell.strip()}
        if not filled or tuple(map(column_name, cells)) == header.columns:
            continue
        # An unnamed first column is a DataFrame's index, and is left alone.
        if max(filled) > max(named):
            cause = (
                f"has {max(filled) + 1} cells, but the header has {max(named) + 1}; "
                f"put quotes around a text that holds {header.delimiter!r}"
            )
            yield InputRow({}, origin, cause)
        else:
            marked = (_marked(cell, header.delimiter) for cell in cells)
            yield InputRow(dict(zip(header.columns, marked, strict=False)), origin)


def _marked(cell: str, delimiter: str) -> str:
    """The same text, in a class that says what else it may mean."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        return Bracketed(cell)
    return DecimalComma(cell) if delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell) else cell


def lines_of(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def count_rows(text: str, header: CsvHeader) -> int:
    """Quickly and in little memory, so that a table past the limit is refused at once."""
    _allow_long_cells()
    body = islice(lines_of(text), header.line + 1, None)
    try:
        return sum(map(any, csv.reader(body, delimiter=header.delimiter)))
    except csv.Error:  # An unclosed quote, which the real pass will report.
        return 0


def _records(lines: Sequence[str], dialect: dict[str, Any]) -> Iterator[list[str] | None]:
    """None for a line with broken quotes. Reading resumes at the next, so it swallows no other."""
    _allow_long_cells()
    start = failed_at = 0
    while start < len(lines):
        # A quote that opens before the last failure would run into it again, so look no further.
        stop = start + 1 if start + 1 < failed_at else len(lines)
        reader = csv.reader((lines[n] for n in range(start, stop)), strict=True, **dialect)
        done = 0
        try:
            for cells in reader:
                begun, done = done, reader.line_num
                if dialect.get("skipinitialspace"):
                    cells = _mark_trimmed(cells, "".join(lines[start + begun : start + done]))
                yield cells
        except csv.Error:
            yield None
            failed_at, done = max(failed_at, start + reader.line_num), done + 1
        start += done


def _mark_trimmed(cells: list[str], record: str) -> list[str]:
    return [
        Trimmed(cell) if cell and f" {cell}" in record and f'"{cell}"' not in record else cell
        for cell in cells
    ]


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


def require_distinct(name: str, columns: Sequence[str], wanted: Sequence[str]) -> None:
    for column in wanted:
        if columns.count(column) > 1:
            raise InputError(f"{name} has {columns.count(column)} columns named {column}")


# A spreadsheet runs a cell that starts so. Apostrophes match too, to keep escaping reversible.
_FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")  # noqa: RUF001
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def escape(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape(cell[1:]) == cell else cell
