"""What a command was asked to do, in a form that tells a repeat from a different request."""

import hashlib
import json
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import xxhash

# These change where and how work is done or shown, and not what it finds.
_INCIDENTAL = (
    "out",
    "overwrite",
    "figure_format",
    "device",
    "tensor_parallel",
    "trust_remote_code",
)
_SMALL_BYTES = 32 << 20


class Request:
    """A command and its settings. Files count by what they hold, not by their names or times."""

    def __init__(
        self, context: click.Context, out: Path, ignore: Collection[str], heed: Collection[str]
    ) -> None:
        self._context, self._out = context, out.resolve()
        self._given = {
            name: value
            for name, value in context.params.items()
            if name in heed or (name not in _INCIDENTAL and name not in ignore)
        }
        self._command = " ".join(command_words(context))
        #: Plain values, to be saved with the results.
        self.record = {"command": self._command, "settings": self._settings(_by_content)}

    def difference(self, earlier: object) -> str | None:
        """How a saved record differs, to follow the words "holds results". None if it does not."""
        if not isinstance(earlier, dict) or not isinstance(old := earlier.get("settings"), dict):
            return "saved from Python"
        if earlier.get("command") != self._command:
            return f"of 'lenstap {earlier.get('command')}'"
        new: Any = self.record["settings"]
        names = [
            name.replace("_", "-")
            for name in new
            # An option that is newer than the record agrees with it unless it is used.
            if (name in old or self._was_given(name))
            and old.get(name) != new[name]
            and old.get(name) != self._as_first_recorded[name]
        ]
        return f"for a different {' and '.join(sorted(names))}" if names else None

    @cached_property
    def _as_first_recorded(self) -> dict[str, Any]:
        """Early records knew a large file by its size and time, and their work must resume."""
        return self._settings(_by_time)

    def _was_given(self, name: str) -> bool:
        return self._context.get_parameter_source(name) != click.core.ParameterSource.DEFAULT

    def _settings(self, of_large: Callable[[Path], str]) -> dict[str, Any]:
        def fingerprint(value: object, is_model: bool) -> object:
            if isinstance(value, tuple | list):
                return [fingerprint(item, is_model) for item in value]
            if isinstance(value, Path) or (is_model and isinstance(value, str)):
                return _contents(Path(value), self._out, of_large, is_model=is_model) or str(value)
            return value

        settings = {name: fingerprint(v, name == "model") for name, v in self._given.items()}
        return dict(json.loads(json.dumps(settings, default=str)))


def command_words(context: click.Context) -> list[str]:
    """Such as ["decide", "run"]."""
    if context.parent is None:
        return [] if isinstance(context.command, click.Group) else [str(context.info_name)]
    return [*command_words(context.parent), str(context.info_name)]


def _contents(
    path: Path, out: Path, of_large: Callable[[Path], str], *, is_model: bool
) -> str | None:
    def of_file(file: Path) -> str:
        if file.stat().st_size > _SMALL_BYTES:
            return of_large(file)
        return hashlib.sha256(file.read_bytes()).hexdigest()

    try:
        if path.is_dir():
            # A model's subfolders are other checkpoints.
            files = sorted(path.glob("*" if is_model else "**/*"))
            listing = [
                (file.relative_to(path).as_posix(), of_file(file))
                for file in files
                if file.is_file() and out not in file.resolve().parents
            ]
            return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
        return of_file(path) if path.is_file() else None
    except OSError:
        return None  # Whatever reads it will name the cause.


def _by_content(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def _by_time(path: Path) -> str:
    return f"{path.stat().st_size} bytes, modified at {path.stat().st_mtime_ns}"
