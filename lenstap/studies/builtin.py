"""The contexts that ship with lenstap. `builtin:NAME` stands in for a file."""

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
    path: Any,
    *,
    format: str | None = None,
    columns: Columns | None = None,
    skip_bad_rows: bool = False,
) -> Contexts:
    """A sequence of `WordInContext`, each checked against its text, from a file or `builtin:NAME`.

    `path` may also be a DataFrame, dicts or `WordInContext`s. `format` is "contexts", "rawc", "wic"
    or "coarsewsd", and is detected if left out. `columns` gives the file's own names, as in
    {"text": "statement"}.
    """
    if not (isinstance(path, str | Path) and str(path).startswith(PREFIX)):
        return as_contexts(path, format=format, columns=columns, skip_bad_rows=skip_bad_rows)
    path = str(path)
    if path not in builtin_names():
        raise InputError(f"there is no {path}; choose from {', '.join(builtin_names())}")
    name = path.removeprefix(PREFIX)
    contexts = as_contexts(_FOLDER / f"{name}.csv", columns=columns)
    return replace(contexts, name=path, notes=(_NOTES.get(name, _MODEL_LABELLED),))
