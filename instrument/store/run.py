"""Reading a stored run. Only `Run.states` and `Run.feed` import torch."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.store.array_file import ArrayFile, write_arrays
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.folder import (
    expected_shards,
    read_description,
    rebuild_index,
    shard_paths,
)
from lenstap.instrument.store.format import (
    DTYPE_NAMES,
    HEAD_FILE,
    INDEX_FILE,
    DamagedRunError,
    Description,
    state_array,
)
from lenstap.instrument.store.index import indexed_shards
from lenstap.instrument.store.token_table import (
    chosen_rows,
    frame_of,
    matching,
    require_own_index,
    token_table,
)

if TYPE_CHECKING:
    import torch

    from lenstap.instrument.observer import Observer


def load(path: str | os.PathLike[str], *, skip_damaged: bool = False) -> "Run":
    """Open a run's folder or a packed run, as it stands now. No states are read.

        run = lt.load("runs/a")
        run.tokens      # one row for each stored token
        run.states(6)   # [tokens, d_model], in that order

    Reading damaged data raises an error that names the shard. With `skip_damaged`, the whole run
    is verified first, and damaged shards are left out with a warning.
    """
    place = Path(path).expanduser().absolute()
    if place.name == INDEX_FILE and read_description(place.parent) is not None:
        place = place.parent
    if place.is_file():
        try:
            with ArrayFile(place) as file:
                description, files = file.description, [place]
                head = place if "head/weight" in file.specs else None
        except DamagedRunError as error:
            raise InputError(str(error)) from error
    elif not place.is_dir():
        raise InputError(f"{place} does not exist")
    elif (found := read_description(place)) is None:
        raise InputError(f"{place} holds no lenstap run")
    else:
        description, files = found, shard_paths(place, expected_shards(place))
        head = place / HEAD_FILE if (place / HEAD_FILE).exists() else None
    run = Run(place, description, files, head)
    if skip_damaged and (damage := run.verify()):
        warn(f"left out {len(damage)} damaged files: {'; '.join(damage.values())}")
        sound = [file for file in files if file.name not in damage]
        return Run(place, description, sound, None if head and head.name in damage else head)
    return run


class Run:
    """A stored run, as `lt.load` gives it. Rows go by step, rank, row and position."""

    def __init__(
        self, path: Path, description: Description, files: list[Path], head_file: Path | None
    ) -> None:
        self.path = path
        self.model, self.recipe = description.model, description.recipe
        self.n_layers, self.d_model = description.n_layers, description.d_model
        #: The numbers of the states that were kept.
        self.stored_states = description.states
        self._description, self._files, self._head_file = description, files, head_file

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, model={self.model!r}, states={list(self.stored_states)})"

    def __len__(self) -> int:
        return int(self._catalog.steps["n_tokens"].sum())

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """step, row, position, token_id, sequence, training and rank, then the user's tags."""
        return token_table(self._catalog)

    @cached_property
    def steps(self) -> pd.DataFrame:
        """step, rank, training, n_rows and n_tokens, for each forward call that was stored."""
        return frame_of(self._catalog.steps, ("step", "rank", "training", "n_rows", "n_tokens"))

    def states(self, state: int, /, rows: Any = None, **columns: Any) -> "torch.Tensor":
        """One state as [tokens, d_model], in its stored dtype. Only what is chosen is read.

            run.states(6, run.tokens.position > 0)
            run.states(-1, token_id=[13, 1657], step=0)

        `rows` is a slice, a mask, row numbers or a part of `run.tokens`. Each keyword names a
        column of `run.tokens` and the value, or values, that it must have.
        """
        from lenstap.instrument.store.tensors import to_tensor

        name = state_array(self._resolve(state))
        if rows is None and not columns and len(self):
            return to_tensor(self._catalog.read(name))
        chosen = chosen_rows(rows, len(self))
        if isinstance(rows, pd.DataFrame):
            require_own_index(rows, self.tokens)
        if columns:
            chosen = chosen[matching(self.tokens, columns)[chosen]]
        if not len(self):
            return to_tensor(np.empty((0, self.d_model), np.float32))
        return to_tensor(self._catalog.take(name, chosen))

    def feed(
        self,
        *observers: "Observer",
        states: Iterable[int] | None = None,
        steps: Iterable[int] | None = None,
        device: "str | torch.device" = "cpu",
    ) -> None:
        """Show the run, or some of its states and steps, to probes. No model is needed."""
        from lenstap.instrument.store.feed import feed

        chosen = self.stored_states if states is None else sorted(set(map(self._resolve, states)))
        feed(
            self._catalog,
            observers,
            places=np.flatnonzero(matching(self.steps, {} if steps is None else {"step": steps})),
            states=chosen,
            head_file=self._head_file,
            device=device,
        )

    def verify(self, *, progress: bool = False) -> dict[str, str]:
        """Read everything against its checksum. Returns what is wrong, by file name."""
        damage = dict(Catalog(self._description, self._files).damage)
        paths = dict.fromkeys(filter(None, (*self._files, self._head_file)))
        for path in tqdm(paths, "verify", unit="file", delay=1, leave=False, disable=not progress):
            try:
                with ArrayFile(path) as file:
                    file.verify()
            except DamagedRunError as error:
                damage.setdefault(path.name, str(error))
        return dict(sorted(damage.items()))

    def pack(self, path: str | os.PathLike[str]) -> Path:
        """Copy the run into one new HDF5 file, which `lt.load` and plain h5py both open."""
        target = Path(path).expanduser()
        if target.exists():
            raise InputError(f"{target} exists already; choose a new name for the packed run")
        if not target.parent.is_dir():
            raise InputError(
                f"cannot pack into {target}: the folder {target.parent} does not exist"
            )
        catalog = self._catalog
        if not len(self):
            raise InputError(f"{self.path} holds no tokens to pack")
        contents = {catalog.spec(name): catalog.pieces(name) for name in catalog.names}
        if self._head_file is None:
            write_arrays(target, self._description, contents)
            return target
        with ArrayFile(self._head_file) as file:
            head = {s: file.pieces(n) for n, s in file.specs.items() if n.startswith("head/")}
            write_arrays(target, self._description, contents | head)
        return target

    def reindex(self) -> None:
        """Rebuild index.h5 from the shards that are in the folder, as after a kill."""
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a single file, which needs no index")
        rebuild_index(self.path, self._description)

    def describe(self) -> pd.DataFrame:
        """state, site, dtype, tokens and bytes, for each stored state."""
        sites, rows = state_sites(self.n_layers), []
        for state in self.stored_states:
            spec = self._catalog.spec(state_array(state)) if len(self) else None
            dtype = DTYPE_NAMES[spec.dtype] if spec else self._description.dtype
            rows.append((state, sites[state], dtype, len(self), spec.nbytes if spec else 0))
        return pd.DataFrame(rows, columns=["state", "site", "dtype", "tokens", "bytes"])

    @property
    def index_is_current(self) -> bool:
        """Whether plain h5py sees the whole run. After a kill it does not, until `reindex`."""
        names = [file.name for file in self._files]
        return self.path.is_file() or indexed_shards(self.path) == names

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(self._description, self._files).require_whole()

    def _resolve(self, state: int) -> int:
        n_states = self.n_layers + 2
        if state in range(-n_states, n_states) and int(state) % n_states in self.stored_states:
            return int(state) % n_states
        raise InputError(f"{self.path} has no state {state!r}; it has {list(self.stored_states)}")
