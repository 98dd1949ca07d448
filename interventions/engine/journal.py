"""Long experiments as units of work: shown, saved as they finish, and split over ranks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core import ranks
from lenstap.core.errors import InputError, LenstapError, warn
from lenstap.core.files import sealed
from lenstap.core.result import digest
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import fingerprint
from lenstap.instrument.model.rounding import relative_error, tolerance

Unit = TypeVar("Unit")

# Raise this when a saved unit comes to mean something else: old ones are then computed afresh.
_FORMAT = 2


class Journal:
    """Saved units sit under a hash of the experiment and the model, so none is ever misused.

    No hash sees a user's own hooks or code, so saved work must also agree with `witness()`, which
    gives some of the model's outputs.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        folder: str | Path | None,
        *,
        progress: bool = False,
        split_ranks: bool = False,
        witness: Callable[[], Tensor] | None = None,
    ) -> None:
        self._anatomy = anatomy
        self._folder = None if folder is None else Path(folder)
        self._model = folder and fingerprint(anatomy)
        self._progress = progress and ranks.rank() == 0
        self._split = split_ranks
        self._outputs = witness().float().cpu() if folder is not None and witness else None

    @staticmethod
    def make_folder(folder: Path) -> Path:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot keep checkpoints in {folder}: {error}") from error
        return folder

    def map(
        self,
        compute: Callable[[Unit], Tensor],
        units: Sequence[Unit],
        *,
        experiment: object,
        label: str,
    ) -> list[Tensor]:
        """`compute` of each unit, in order. `experiment` and `units` are plain JSON values."""
        folder = None
        if self._folder is not None:
            name = digest([_FORMAT, self._model, experiment, units])[:24]
            folder = self.make_folder(self._folder / name)
            if self._outputs is not None:
                folder = self._agreeing(folder, self._outputs)
        if self._split and len(set(ranks.gather(digest(units)))) > 1:
            raise InputError("the ranks were given different work; each must make the same call")
        indices = range(len(units))
        mine = indices[ranks.rank() :: ranks.world_size()] if self._split else indices
        done = {}
        for index in tqdm(mine, desc=label, disable=not self._progress, leave=False):
            path = None if folder is None else folder / f"{index}.npz"
            value = None if path is None else _read(path)
            if value is None:
                value = compute(units[index]).cpu()
                if path is not None:
                    _write(path, value)
            done[index] = value
        if self._split:
            done = {index: value for part in ranks.gather(done) for index, value in part.items()}
        return [done[index] for index in indices]

    def _agreeing(self, parent: Path, outputs: Tensor) -> Path:
        """The subfolder whose work began with these outputs, but for rounding."""
        for mark in sorted(parent.glob("*/witness")):
            saved = _read(mark)
            if saved is not None and relative_error(outputs, saved) <= tolerance(self._anatomy):
                return mark.parent
        folder = self.make_folder(parent / digest(outputs.tolist())[:12])
        _write(folder / "witness", outputs)
        return folder


def _read(path: Path) -> Tensor | None:
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            return torch.from_numpy(archive["value"])
    except Exception:  # The archive has a checksum, and damage shows as any of several errors.
        warn(f"{path} is damaged, so its part of the experiment is computed again")
        return None


def _write(path: Path, value: Tensor) -> None:
    try:
        with sealed(path) as file:
            np.savez(file, value=value.numpy())
    except OSError as error:
        raise LenstapError(f"cannot write {path}: {error}. Earlier work is kept.") from error
