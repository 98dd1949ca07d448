"""Finding the page for a kind of result, and drawing it in our style."""

import io
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lenstap.report import pages
from lenstap.report.page import Page, Table
from lenstap.report.style import styled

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
