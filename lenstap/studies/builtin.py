"""The contexts that ship with lenstap. `builtin:NAME` stands in for a file."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from lenstap.core.errors import InputError
from lenstap.readers.contexts import Contexts, as_contexts
from lenstap.readers.table import Columns

PREFIX = "builtin:"
_FOLDER = Path(__file__).parent / "data"
_MODEL_LABELLED = "These built-in sentences were written for lenstap and are model-labelled."
_NOTES = {
    "light": (
        'These six contexts are a reconstruction. "From Token to Trajectory" prints two of its '
        "sentences (suitcase, color); the other four are ours, and are model-labelled."
    ),
}


def builtin_names() -> list[str]:
    return sorted(PREFIX + file.stem for file in _FOLDER.glob("*.csv"))


def read_contexts(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    columns: Columns | None = None,
    skip_bad_rows: bool = False,
) -> Contexts:
    """A sequence of `WordInContext`, each checked against its text, from a file or `builtin:NAME`.

    `format` is "contexts", "rawc", "wic" or "coarsewsd", and is detected if left out. `columns`
    gives the file's own names, as in {"text": "statement"}.
    """
    return load_contexts(path, format=format, columns=columns, skip_bad_rows=skip_bad_rows)


def load_contexts(
    source: Any,
    *,
    format: str | None = None,
    columns: Columns | None = None,
    skip_bad_rows: bool = False,
) -> Contexts:
    """Built-in contexts by name, or anything that `as_contexts` takes."""
    if not (isinstance(source, str | Path) and str(source).startswith(PREFIX)):
        return as_contexts(source, format=format, columns=columns, skip_bad_rows=skip_bad_rows)
    source = str(source)
    if source not in builtin_names():
        raise InputError(f"there is no {source}; choose from {', '.join(builtin_names())}")
    name = source.removeprefix(PREFIX)
    contexts = as_contexts(_FOLDER / f"{name}.csv", columns=columns)
    return replace(contexts, name=source, notes=(_NOTES.get(name, _MODEL_LABELLED),))
