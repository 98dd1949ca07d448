"""A folder of results: its manifest, and which of its files are ours to replace."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lenstap.core.errors import InputError, first_line
from lenstap.core.files import sealed
from lenstap.report.text import file_stem

FORMAT, FORMAT_VERSION = "lenstap-results", 1
MANIFEST, REPORT = "manifest.json", "report.html"
FIGURE_FORMATS = ("png", "svg", "pdf")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None where the folder holds no manifest of ours."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    if manifest.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {manifest.get('format_version')!r}, and this lenstap "
            f"reads version {FORMAT_VERSION}; upgrade lenstap"
        )
    try:
        for name in files_of(manifest):
            # A folder may come from somebody else, and must not reach outside itself.
            if name != f"{Path(name).stem}{Path(name).suffix}" or Path(name).suffix == "":
                raise ValueError(f"{name!r} is not the name of a file in this folder")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from error
    return manifest


def write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    write_file(folder / MANIFEST, (json.dumps(manifest, indent=2) + "\n").encode())


def write_file(path: Path, content: bytes) -> None:
    with sealed(path) as file:
        file.write(content)


def files_of(manifest: Mapping[str, Any]) -> list[str]:
    """Every file written beside the manifest."""
    tables = [table["file"] for saved in manifest["results"] for table in saved["tables"].values()]
    tables += [
        kept["file"]
        for saved in manifest["results"]
        for kept in saved.get("attachments", {}).values()
    ]
    return [REPORT, *tables, *manifest["figures"]]


def require_writable(folder: Path) -> None:
    """Refuse what no overwriting could mend: not a folder, read-only, or our names taken."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    if not nearest.is_dir():
        raise InputError(f"cannot write to {folder}: {nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {folder}: {nearest} is read-only")
    for name in (MANIFEST, REPORT):
        if (folder / name).exists() and read_manifest(folder) is None:
            raise InputError(
                f"{folder / name} is damaged or was not written by lenstap, so it is never "
                "replaced; move it, or choose another folder"
            )


class Names:
    """Hands out file names that neither a user's file nor an earlier name has, in any case."""

    def __init__(self, folder: Path, replaceable: list[str]) -> None:
        present = {path.name for path in folder.iterdir()}
        self._taken = {name.casefold() for name in (present - set(replaceable)) | {MANIFEST}}

    def take(self, text: str, suffix: str) -> str:
        stem, count = file_stem(text), 1
        name = f"{stem}.{suffix}"
        while name.casefold() in self._taken:
            count += 1
            name = f"{stem}_{count}.{suffix}"
        self._taken.add(name.casefold())
        return name
