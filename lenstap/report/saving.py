"""Results to a folder of CSVs and a manifest, and from there to figures and a report."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from lenstap.core.errors import InputError, first_line, require_choice
from lenstap.core.files import sealed
from lenstap.core.result import Result, digest
from lenstap.report import folder as layout
from lenstap.report.markup import Section, render
from lenstap.report.page import Page, draw_page, figure_bytes
from lenstap.report.sheets import ROWS_AT_ONCE, read_sheet, write_sheet

_ALWAYS_RECORDED = ("model", "revision", "dtype", "seed", "input_hash", "versions")
#: A result, or the plain table that a study such as `lt.sweep` returns.
Saveable: TypeAlias = Result | pd.DataFrame


def save(
    results: Saveable | Iterable[Saveable],
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    figure_format: str = "png",
) -> Path:
    """Write the CSVs, figures, manifest.json and report.html, and return the report's path.

    lt.save([drift, causal], "out/light")

    A folder that holds different results is refused unless `overwrite` is set. Files that
    lenstap did not write are never replaced.
    """
    require_choice("figure_format", figure_format, layout.FIGURE_FORMATS)
    folder = Path(out).expanduser()
    listed = as_results(results)
    write_tables(listed, folder, overwrite=overwrite)
    redraw(folder, figure_format, at_hand=listed)
    return folder / layout.REPORT


def as_results(results: Saveable | Iterable[Saveable]) -> list[Result]:
    listed: list[Any] = [results]
    if isinstance(results, Iterable) and not isinstance(results, pd.DataFrame | Result):
        listed = list(results)
    listed = [Result.of_table(one) if isinstance(one, pd.DataFrame) else one for one in listed]
    if not listed or not all(isinstance(result, Result) for result in listed):
        raise InputError(
            f"expected the result of a study, or a list of them; got {type(results).__name__}"
            f"{'' if listed else ', empty'}"
        )
    return listed


def write_tables(
    results: list[Result],
    folder: Path,
    *,
    overwrite: bool,
    request: Mapping[str, Any] | None = None,
) -> None:
    """Comes before any drawing, so that a figure that fails cannot cost the numbers."""
    layout.require_writable(folder)
    earlier = layout.read_manifest(folder)
    stale = layout.files_of(earlier) if earlier else []
    folder.mkdir(parents=True, exist_ok=True)
    names, saved = layout.Names(folder, stale), []
    # The new tables are on the disk before the old ones go, so a full disk loses neither. The
    # manifest names each file before it has that name, so an interruption orphans none.
    with ExitStack() as staged:

        def stage(stem: str, suffix: str, pieces: Iterable[bytes]) -> dict[str, Any]:
            file, checksum = names.take(stem, suffix), hashlib.sha256()
            handle = staged.enter_context(sealed(folder / file))
            for piece in pieces:
                handle.write(piece)
                checksum.update(piece)
            handle.flush()
            return {"file": file, "sha256": checksum.hexdigest()}

        for result in results:
            tables = {}
            for name, frame in result.tables.items():
                pieces, columns = write_sheet(frame)
                tables[name] = stage(name, "csv", pieces) | {"columns": columns}
            about = {"kind": result.kind, "manifest": result.manifest, "caveats": result.caveats}
            saved.append(plain(about) | {"tables": tables})
            for name, content in result.attachments.items():
                stem, _, suffix = name.rpartition(".")
                saved[-1].setdefault("attachments", {})[name] = stage(stem, suffix, [content])
        if earlier and earlier["results"] != saved and not overwrite:
            raise InputError(
                f"{folder} holds other results; choose another folder, or pass overwrite=True"
            )
        header = {"format": layout.FORMAT, "format_version": layout.FORMAT_VERSION}
        body = {"request": request, "results": saved, "figures": []}
        layout.write_manifest(folder, header | _summary(saved) | header | body)
        for name in stale:
            (folder / name).unlink(missing_ok=True)


def redraw(
    folder: Path, figure_format: str | None = None, *, at_hand: Sequence[Result] = ()
) -> list[Page]:
    """Draw the figures and the report from the folder alone, by default in its last format.

    `at_hand` holds the results that were just written there, whose long tables are not read back.
    """
    manifest = layout.read_manifest(folder)
    if manifest is None:
        raise InputError(f"{folder} holds no results: found no readable lenstap {layout.MANIFEST}")
    stale = manifest["figures"]
    figure_format = figure_format or next((Path(name).suffix[1:] for name in stale), "png")
    require_choice("the figure format", figure_format, layout.FIGURE_FORMATS)
    long = [{n: t for n, t in one.tables.items() if len(t) > ROWS_AT_ONCE} for one in at_hand]
    both = zip_longest(manifest["results"], long)
    sections = [_section(folder, saved, held or {}) for saved, held in both]
    names, figures = layout.Names(folder, stale), {}
    for section in sections:
        for chart, png in zip(section.page.figures, section.pictures, strict=True):
            content = png if figure_format == "png" else figure_bytes(chart.figure, figure_format)
            figures[names.take(chart.name, figure_format)] = content
    report = render(sections)
    for name in stale:
        (folder / name).unlink(missing_ok=True)
    layout.write_manifest(folder, manifest | {"figures": list(figures)})
    for name, content in (figures | {layout.REPORT: report.encode()}).items():
        layout.write_file(folder / name, content)
    return [section.page for section in sections]


def plain(value: Any) -> Any:
    """As JSON holds it: numpy's numbers as Python's, paths as text, NaN as null."""
    text = json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return json.loads(text, parse_constant=lambda name: None if name == "NaN" else name)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _summary(saved: list[dict[str, Any]]) -> dict[str, Any]:
    """The manifest's top level. Where results differ, it speaks for the first."""
    summary: dict[str, Any] = dict.fromkeys(_ALWAYS_RECORDED)
    for result in saved:
        summary |= {key: v for key, v in result["manifest"].items() if summary.get(key) is None}
    hashes = [result["manifest"].get("input_hash") for result in saved]
    return summary | ({"input_hash": digest(hashes)} if len(set(hashes)) > 1 else {})


def _section(folder: Path, saved: Mapping[str, Any], held: Mapping[str, pd.DataFrame]) -> Section:
    try:
        kind, manifest, caveats = saved["kind"], dict(saved["manifest"]), list(saved["caveats"])
        sheets = {
            name: (folder / table["file"], dict(table["columns"]), table["sha256"])
            for name, table in saved["tables"].items()
        }
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / layout.MANIFEST} is damaged: {first_line(error)}") from error
    tables, files, changed = {}, {}, []
    for name, (path, columns, checksum) in sheets.items():
        tables[name] = held[name] if name in held else read_sheet(path, columns)
        files[path.name] = len(tables[name])
        if name not in held and _checksum(path) != checksum:
            changed.append(path)
            caveats.append(f"{path.name} has been changed since it was saved.")
    try:
        return Section(draw_page(str(kind), tables, manifest, caveats), manifest, files)
    except Exception as error:
        if not changed:
            raise
        raise InputError(
            f"{changed[0]} has been changed since it was saved, and the report cannot be drawn "
            f"from it ({type(error).__name__}: {first_line(error)})"
        ) from error
