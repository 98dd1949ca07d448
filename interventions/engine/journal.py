"""Long experiments as units of work: shown, saved as they finish, and split over ranks."""

import json
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core import ranks
from lenstap.core.errors import InputError, LenstapError, warn
from lenstap.core.files import sealed
from lenstap.core.identity import identity_of
from lenstap.core.result import digest
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import fingerprint
from lenstap.instrument.model.rounding import relative_error, tolerance

Unit = TypeVar("Unit")
#: A tensor, a dict of named tensors, or plain JSON values.
Value = TypeVar("Value")

# Raise this when a saved unit comes to mean something else: old ones are then computed afresh.
_FORMAT = 3
# Ranks may sit on unlike devices, so only a difference well beyond rounding is refused.
_BETWEEN_RANKS = 0.05


class Journal:
    """Keeps finished work under a hash of the experiment and the model.

    No hash sees a user's own hooks or code, so saved work must also agree with `witness()`, which
    gives some of the model's outputs. Work on stored states has no `anatomy`.
    """

    def __init__(
        self,
        anatomy: Anatomy | None,
        folder: str | Path | None,
        *,
        progress: bool = False,
        split_ranks: bool = False,
        witness: Callable[[], Tensor] | None = None,
    ) -> None:
        self._root = None if folder is None else Path(folder)
        self._progress = progress and ranks.rank() == 0
        self._split = split_ranks and ranks.world_size() > 1
        self._reuses_work = folder is not None or self._split
        self._model = fingerprint(anatomy) if anatomy and self._reuses_work else None
        self._identities: dict[int, tuple[object, str]] = {}
        self._tolerance = tolerance(anatomy) if anatomy else 0.0
        self._evidence = [witness().float().cpu()] if witness and self._reuses_work else []

    def witnessed_by(self, witness: Callable[[], Tensor]) -> "Journal":
        """A journal whose saved and shared work must agree with these values too."""
        journal = copy(self)
        if self._reuses_work:
            journal._evidence = [*self._evidence, witness().float().cpu()]
        return journal

    def folder(self, experiment: object) -> Path | None:
        """Where this experiment's work is kept, if anywhere. Ranks must agree on the experiment."""
        if not self._reuses_work:
            return None
        plain = json.loads(json.dumps(experiment, default=self._identity))
        name = digest([_FORMAT, self._model, plain])[:24]
        if self._split:
            names, evidence = zip(*ranks.gather((name, self._evidence)), strict=True)
            if len(set(names)) > 1 or not all(
                _agree(own, evidence[0], _BETWEEN_RANKS) for own in evidence
            ):
                raise InputError(
                    "the ranks were given different work; each must make the same call, with the "
                    "same model, inputs and settings, and with functions that refer to equal values"
                )
        if self._root is None:
            return None
        parent = make_folder(self._root / name)
        if not self._evidence:
            return parent
        for mark in sorted(parent.glob("*/witness")):
            saved = read_arrays(mark)
            if saved and _agree(self._evidence, list(_restored(saved).values()), self._tolerance):
                return mark.parent
        folder = make_folder(parent / digest([part.tolist() for part in self._evidence])[:12])
        named = {str(number): part for number, part in enumerate(self._evidence)}
        write_arrays(folder / "witness", _as_arrays(named))
        return folder

    def map(
        self,
        compute: Callable[[Unit], Value],
        units: Sequence[Unit],
        *,
        experiment: object,
        label: str,
    ) -> list[Value]:
        """`compute` of each unit, in order and on the CPU.

        `experiment` and `units` are plain JSON values, among which the user's functions and
        objects count by `identity_of`. `compute` returns a tensor, a dict of named tensors, or
        plain JSON values.
        """
        folder, indices = self.folder([experiment, units]), range(len(units))
        mine = ranks.own(indices) if self._split else indices
        done = {}
        for index in tqdm(mine, desc=label, disable=not self._progress, leave=False):
            arrays = folder and read_arrays(folder / f"{index}.npz")
            # The ranks of a tensor-parallel group compute a unit together, or not at all.
            if not ranks.company.get().least(bool(arrays)) or not arrays:
                arrays = _as_arrays(compute(units[index]))
                if folder:
                    with ranks.company.get().jointly("saving the checkpoint"):
                        write_arrays(folder / f"{index}.npz", arrays)
            done[index] = arrays
        if self._split:
            done = {index: arrays for part in ranks.gather(done) for index, arrays in part.items()}
        return [_restored(done[index]) for index in indices]

    def _identity(self, value: object) -> str:
        """As first seen, since a function may count its own calls."""
        if id(value) not in self._identities:
            self._identities[id(value)] = value, identity_of(value)
        return self._identities[id(value)][1]


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot keep checkpoints in {folder}: {error}") from error
    return folder


def read_arrays(path: Path) -> dict[str, Any] | None:
    """What `write_arrays` saved. None for a missing file or, with a warning, a damaged one."""
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return dict(archive)
    except Exception:  # The archive has a checksum, and damage shows as any of several errors.
        warn(f"{path} is damaged, so its part of the experiment is computed again")
        return None


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Save named numpy arrays, all or none."""
    try:
        with sealed(path) as file:
            np.savez(file, **arrays)
    except OSError as error:
        raise LenstapError(f"cannot write {path}: {error}. Earlier work is kept.") from error


def _as_arrays(value: object) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return {"value": value.numpy(force=True)}
    if isinstance(value, dict) and any(isinstance(part, Tensor) for part in value.values()):
        return {f"part.{name}": part.numpy(force=True) for name, part in value.items()}
    return {"json": np.array(json.dumps(value).encode())}


def _restored(arrays: Mapping[str, Any]) -> Any:
    if "json" in arrays:
        return json.loads(arrays["json"].item())
    tensors = {name.removeprefix("part."): torch.from_numpy(part) for name, part in arrays.items()}
    return tensors["value"] if "value" in arrays else tensors


def _agree(one: Sequence[Tensor], other: Sequence[Tensor], within: float) -> bool:
    return len(one) == len(other) and all(
        relative_error(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)) <= within
        for a, b in zip(one, other, strict=True)
    )
