"""What a command was asked to do, in a form that tells a repeat from a different request."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import click

# These change where and how work is done or shown, and not what it finds.
_INCIDENTAL = ("out", "overwrite", "figure_format", "device", "trust_remote_code")
# Larger files, such as weights, are told apart by size and time.
_HASHED_BYTES = 32 << 20


def request_of(
    context: click.Context, out: Path, ignore: Collection[str] = (), heed: Collection[str] = ()
) -> dict[str, Any]:
    """Files count by what they hold, not by their names."""
    settings = {
        name: _fingerprint(value, out.resolve(), is_model=name == "model")
        for name, value in context.params.items()
        if name in heed or (name not in _INCIDENTAL and name not in ignore)
    }
    request: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return {"command": " ".join(command_words(context)), "settings": request}


def command_words(context: click.Context) -> list[str]:
    """Such as ["decide", "run"]."""
    if context.parent is None:
        return [] if isinstance(context.command, click.Group) else [str(context.info_name)]
    return [*command_words(context.parent), str(context.info_name)]


def difference(earlier: object, request: Mapping[str, Any]) -> str:
    """How an earlier request differs, to follow the words "holds results"."""
    if not isinstance(earlier, dict) or not isinstance(earlier.get("settings"), dict):
        return "saved from Python"
    if earlier.get("command") != request["command"]:
        return f"of 'lenstap {earlier.get('command')}'"
    old, new = earlier["settings"], request["settings"]
    names = [name.replace("_", "-") for name in new | old if old.get(name) != new.get(name)]
    return f"for a different {' and '.join(sorted(names))}"


def _fingerprint(value: object, out: Path, *, is_model: bool) -> object:
    if isinstance(value, tuple | list):
        return [_fingerprint(item, out, is_model=is_model) for item in value]
    if not isinstance(value, Path) and not (is_model and isinstance(value, str)):
        return value
    path = Path(value)
    try:
        if path.is_file():
            return _content(path)
        if path.is_dir():
            # A model's subfolders are other checkpoints.
            files = sorted(path.glob("*" if is_model else "**/*"))
            listing = [
                (file.relative_to(path).as_posix(), _content(file))
                for file in files
                if file.is_file() and out not in file.resolve().parents
            ]
            return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
    except OSError:
        pass  # Whatever reads it will name the cause.
    return str(value)


def _content(path: Path) -> str:
    status = path.stat()
    if status.st_size > _HASHED_BYTES:
        return f"{status.st_size} bytes, modified at {status.st_mtime_ns}"
    return hashlib.sha256(path.read_bytes()).hexdigest()
