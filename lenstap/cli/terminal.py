"""Everything that commands print. Users' text cannot steer the terminal, and one rank speaks."""

import os
import shutil
import sys
import textwrap
import unicodedata
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import click

from lenstap.cli.ranks import is_first_rank
from lenstap.core.errors import LenstapWarning
from lenstap.report.text import printable

if TYPE_CHECKING:
    import pandas as pd

    from lenstap.report.page import Page

#: The key, in click's `meta`, of what a command can promise once it is interrupted.
AFTER_INTERRUPTION = "lenstap.after_interruption"
_WHOLE_ROWS, _FIRST_ROWS = 60, 20


def debugging() -> bool:
    """LENSTAP_DEBUG=1 brings back tracebacks and the libraries' own warnings."""
    return os.environ.get("LENSTAP_DEBUG", "0") not in ("", "0")


def say(text: str = "", *, bold: bool = False) -> None:
    """A result, on standard output."""
    if is_first_rank():
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        line = printable(text, keep="\n").encode(encoding, "backslashreplace").decode(encoding)
        click.secho(line, bold=bold or None)


def tell(text: str) -> None:
    """An error or a warning, on standard error. Any rank may be the only one to have it."""
    rank = "" if is_first_rank() else f"[rank {os.environ['RANK']}] "
    click.echo(rank + printable(text, keep="\n"), err=True)


def say_table(
    frame: "pd.DataFrame", *, rows: int = _FIRST_ROWS, named: Collection[int] = ()
) -> None:
    """A short table whole. Of a long one, the first `rows` and those at the `named` positions."""
    from lenstap.report.text import columns_of

    total = len(frame)
    shown = sorted({*range(total if total <= _WHOLE_ROWS else min(rows, total)), *named})
    columns = []
    for column in columns_of(frame.iloc[shown], rows=len(shown), width=48):
        cells = [column.name, *column.cells]
        width = max(map(_width, cells))
        gaps = [" " * (width - _width(cell)) for cell in cells]
        left, right = (gaps, cells) if column.numeric else (cells, gaps)
        columns.append([a + b for a, b in zip(left, right, strict=True)])
    gaps_before = {line for line, (a, b) in enumerate(pairwise(shown), 2) if b > a + 1}
    for line, row in enumerate(zip(*columns, strict=True)):
        say("  ...\n" * (line in gaps_before) + ("  " + "  ".join(row)).rstrip())
    if total > len(shown):
        say(f"  ... and {total - len(shown)} more rows")


def say_page(page: "Page") -> None:
    say()
    say(printable(page.title), bold=True)
    for finding in page.findings:
        _say_bullet(finding)
    for table in page.tables[:1]:
        say(f"\n{printable(table.title)}")
        say_table(table.frame, named=table.named)
    if page.caveats:
        say("\nCaveats")
    for caveat in page.caveats:
        _say_bullet(caveat)


@contextmanager
def clean_warnings() -> Iterator[None]:
    """Each of our warnings once, as one line, and none of the libraries'."""
    seen = set()
    show_in_full = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if not issubclass(category, LenstapWarning):
            if debugging():
                show_in_full(message, category, *where, **more)
        elif str(message) not in seen:
            seen.add(str(message))
            tell(f"Warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", LenstapWarning)
        warnings.showwarning = show
        yield


def _say_bullet(text: str) -> None:
    width = min(max(shutil.get_terminal_size().columns, 40), 100)
    # A file or a pipe gets whole lines, for grep.
    lines = textwrap.wrap(printable(text), width - 2) if sys.stdout.isatty() else [printable(text)]
    say("- " + "\n  ".join(lines))


def _width(text: str) -> int:
    return sum(
        1 + (unicodedata.east_asian_width(char) in "WF") - bool(unicodedata.combining(char))
        for char in text
    )
