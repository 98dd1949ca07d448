"""Directions from a folder of results."""

import hashlib
import os
from pathlib import Path
from typing import Any

from lenstap.core.errors import InputError
from lenstap.interventions.causal.direction import Direction
from lenstap.report.folder import read_manifest
from lenstap.studies.causal.result import (
    DIRECTIONS,
    counted_from_start,
    pick_direction,
    read_directions,
)


def load_direction(
    folder: str | os.PathLike[str], state: int, word: str | None = None
) -> Direction:
    """One state's direction, from the saved result of `lt.directions` or of a causal test."""
    directions = saved_directions(folder)
    depths = {result["manifest"]["n_layers"] for result in _with_directions(folder)}
    if len(numbers := {counted_from_start(state, depth) for depth in depths}) > 1:
        raise InputError(f"{folder} holds models of several depths, so count the state from 0")
    return pick_direction(directions, numbers.pop(), word)


def _with_directions(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    results = (read_manifest(Path(folder).expanduser()) or {}).get("results", [])
    return [result for result in results if DIRECTIONS in result.get("attachments", {})]


def saved_directions(folder: str | os.PathLike[str]) -> list[Direction]:
    folder = Path(folder).expanduser()
    files = [result["attachments"][DIRECTIONS] for result in _with_directions(folder)]
    if not files:
        raise InputError(f"{folder} holds no directions; save lt.directions or a causal test there")
    directions = []
    for entry in files:
        path = folder / entry["file"]
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != entry["sha256"]:
            raise InputError(f"{path} is missing, or has been changed since it was saved")
        directions += read_directions(str(path))
    if len({(one.word, one.state) for one in directions}) < len(directions):
        raise InputError(f"{folder} holds several tests of one word; save each in its own folder")
    return directions
