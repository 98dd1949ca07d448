"""What a report says about one result, built from tables alone by a module of `pages`."""

import io
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from lenstap.report import pages
from lenstap.report.style import styled


@dataclass(frozen=True, eq=False)
class Chart:
    #: The stem of the figure's file.
    name: str
    figure: Figure
    caption: str


@dataclass(frozen=True, eq=False)
class Table:
    title: str
    frame: pd.DataFrame
    note: str = ""
    #: The positions of the rows that findings name, which the terminal never cuts.
    named: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class View:
    """A part of a page to explore, which the function `kind` of templates/views.js draws."""

    kind: str
    #: Plain JSON values, with users' text made `printable`.
    data: dict[str, Any]
    note: str = ""
    #: Of its frame in a notebook, in pixels.
    height: int = 640


def view_numbers(values: ArrayLike) -> Any:
    """As nested lists, with four decimals, and None for what is missing."""
    array = np.asarray(values, float).round(4)
    return np.where(np.isfinite(array), array, np.array(None)).tolist()


@dataclass(frozen=True, eq=False)
class Page:
    """All text is plain, and is escaped where it is shown."""

    title: str
    #: Whole sentences computed from the data, the main one first.
    findings: list[str] = field(default_factory=list)
    figures: list[Chart] = field(default_factory=list)
    #: The terminal shows the first, so it should be short.
    tables: list[Table] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    view: View | None = None


# Without a date, the same tables give the same files.
_UNDATED: dict[str, dict[str, None]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def draw_page(
    kind: str,
    tables: Mapping[str, pd.DataFrame],
    manifest: Mapping[str, Any],
    caveats: Iterable[str],
) -> Page:
    """A kind without a page of its own, such as a user's, has its tables shown as they are."""
    page = Page(kind, tables=[Table(name, frame) for name, frame in tables.items()])
    if kind in {module.name for module in pkgutil.iter_modules(pages.__path__)}:
        build = getattr(import_module(f"{pages.__name__}.{kind}"), "page", None)
        with styled():
            page = build(tables, manifest) if build else page
    return replace(page, caveats=list(dict.fromkeys([*caveats, *page.caveats])))


def figure_bytes(figure: Figure, figure_format: str) -> bytes:
    buffer = io.BytesIO()
    with styled():
        figure.savefig(buffer, format=figure_format, metadata=_UNDATED.get(figure_format))
    return buffer.getvalue()
