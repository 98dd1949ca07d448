"""Clean and corrupt prompts for a sweep."""

from dataclasses import dataclass
from pathlib import Path

from lenstap.readers.rows import Row
from lenstap.readers.table import read_table


@dataclass(frozen=True)
class PromptPair:
    clean: str
    corrupt: str
    #: The right and the wrong token, with their leading spaces.
    answers: tuple[str, ...]
    origin: str


def read_prompt_pairs(
    path: Path, *, with_answers: bool, skip_bad_rows: bool = False
) -> tuple[list[PromptPair], tuple[str, ...]]:
    """The pairs, and the messages of the rows that were skipped."""
    columns = ("clean", "corrupt", "right", "wrong")[: 4 if with_answers else 2]

    def parse(row: Row) -> PromptPair:
        cells = [row.verbatim(column) or row.text(column) for column in columns]
        if with_answers and cells[2] == cells[3]:
            raise row.error(f"right and wrong are both {cells[2]!r}")
        return PromptPair(cells[0], cells[1], tuple(cells[2:]), row.origin)

    return read_table(path, columns).parse(parse, skip_bad_rows=skip_bad_rows)
