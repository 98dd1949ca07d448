"""Reading a stored run. Only `Run.states`, `Run.batches` and `Run.feed` import torch."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.sites import SiteName, is_features, listed, site_names, state_sites
from lenstap.instrument.store.array_file import ArrayFile, write_arrays
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.folder import rebuild_index
from lenstap.instrument.store.format import (
    DTYPE_NAMES,
    HEAD_FILE,
    INDEX_FILE,
    TOKEN_COLUMNS,
    Array,
    DamagedRunError,
    Key,
    array_name,
)
from lenstap.instrument.store.index import open_files_warning
from lenstap.instrument.store.lease import other_holders
from lenstap.instrument.store.open_shard import replaced, require_same_run
from lenstap.instrument.store.shards import (
    Shard,
    indexed_shards,
    read_description,
    require_member,
    survey,
)
from lenstap.instrument.store.token_table import among, frame_of, select, token_table

if TYPE_CHECKING:
    import torch

    from lenstap.instrument.observer import Observer
    from lenstap.instrument.store.batches import Batches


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
    if not place.exists():
        raise InputError(f"{place} does not exist")
    catalog, head = _open_folder(place) if place.is_dir() else _open_packed(place)
    run = Run(place, catalog, head)
    if skip_damaged and (damage := run.verify()):
        warn(f"left out {len(damage)} damaged files: {'; '.join(damage.values())}")
        sound = [shard for shard in catalog.shards if shard.name not in damage]
        rest = Catalog(catalog.folder, catalog.description, sound)
        return Run(place, rest, None if head and head.name in damage else head)
    return run


def _open_folder(folder: Path) -> tuple[Catalog, Path | None]:
    if (description := read_description(folder)) is None:
        raise InputError(f"{folder} holds no lenstap run")
    catalog = Catalog(folder, description, *survey(folder, description))
    if catalog.damage:
        require_same_run(folder, description)
    return catalog, folder / HEAD_FILE if (folder / HEAD_FILE).exists() else None


def _open_packed(path: Path) -> tuple[Catalog, Path | None]:
    try:
        with ArrayFile(path) as file:
            description, head = file.description, path if "head/weight" in file.specs else None
    except DamagedRunError as error:
        raise InputError(str(error)) from error
    try:
        return Catalog(path.parent, description, [Shard.read(path, description)]), head
    except DamagedRunError as error:
        return Catalog(path.parent, description, [], {path.name: str(error)}), head


class Run:
    """A stored run, as `lt.load` gives it. Rows go by step, rank, row and position."""

    def __init__(self, path: Path, catalog: Catalog, head_file: Path | None) -> None:
        description = catalog.description
        self.path = path
        self.model, self.recipe = description.model, description.recipe
        self.n_layers, self.d_model = description.n_layers, description.d_model
        #: The numbers of the states that were kept, and the names of the other sites.
        self.stored_states = description.states
        self.stored_sites = tuple(site.name for site in description.sites)
        self._description, self._found, self._head_file = description, catalog, head_file
        self._is_packed = path != catalog.folder

    def __repr__(self) -> str:
        sites = f", sites={list(self.stored_sites)}" if self.stored_sites else ""
        states = list(self.stored_states)
        return f"Run({str(self.path)!r}, model={self.model!r}, states={states}{sites})"

    def __len__(self) -> int:
        return int(self._catalog.bounds("tokens")[-1])

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """step, row, position, token_id, sequence, training and rank, then the user's tags."""
        return token_table(self._catalog)

    @cached_property
    def steps(self) -> pd.DataFrame:
        """step, rank, training, n_rows and n_tokens, for each forward call that was stored."""
        return frame_of(self._catalog.steps, ("step", "rank", "training", "n_rows", "n_tokens"))

    def states(self, state: SiteName, /, rows: Any = None, **columns: Any) -> "torch.Tensor":
        """One state or site as [tokens, ...], in its stored dtype. Only what is chosen is read.

            run.states(6, run.tokens.position > 0)
            run.states(-1, token_id=[13, 1657], step=0)
            run.states("blocks.3.hook_mlp_out", position=-1)

        `rows` is a slice, a mask, row numbers or a part of `run.tokens`. Each keyword names a
        column of `run.tokens` and the value, or values, that it must have.
        """
        from lenstap.instrument.store.tensors import to_tensor

        key, *others = self._keys(state)
        if others:
            raise InputError(f"{state!r} names a site in several blocks; pick one, such as {key!r}")
        if rows is None and not columns and len(self):
            return to_tensor(self._catalog.read(array_name(key)))
        chosen = self._select(rows, columns)
        if not len(self):
            return to_tensor(np.empty((0, *self._description.shapes[key]), np.float32))
        return to_tensor(self._catalog.take(array_name(key), chosen))

    def batches(
        self,
        sites: SiteName | Iterable[SiteName],
        /,
        rows: Any = None,
        *,
        batch_size: int = 4096,
        shuffle: bool = True,
        seed: int = 0,
        columns: str | Iterable[str] = (),
        drop_last: bool = False,
        buffer_bytes: float = 256e6,
        share: tuple[int, int] | None = None,
        **conditions: Any,
    ) -> "Batches":
        """The run as a torch IterableDataset that gives each row once an epoch.

            for states, columns in run.batches(6, batch_size=4096, columns=["label"]):
                ...

        With several sites, `states` is a dict. `columns` always has `index`, the rows' numbers in
        `run.tokens`. `set_epoch` shuffles afresh, and `bookmark` and `resume` go on in mid-epoch.

        Args:
            rows, conditions: Which tokens, as in `states`.
            drop_last: Leave out the rows that would make a short batch.
            buffer_bytes: The most that each worker holds, and shuffles at a time.
            share: (i, n) takes the i-th of n shares. The default is this rank's.
        """
        from lenstap.instrument.store.batches import Batches, BatchOrder

        order = BatchOrder(batch_size, shuffle, seed, drop_last, buffer_bytes, share)
        asked: dict[Key, Key] = {}
        for site in listed(sites):
            keys = self._keys(site)
            asked |= {site: keys[0]} if len(keys) == 1 else dict(zip(keys, keys, strict=True))
        if not asked:
            raise InputError("batches needs a state or a site")
        is_one = isinstance(sites, str | int | np.integer) or is_features(sites)
        chosen = self._select(rows, conditions) if rows is not None or conditions else None
        wanted = next(iter(asked.values())) if is_one and list(asked) == [sites] else asked
        return Batches(self._catalog, wanted, chosen, listed(columns), order)

    def feed(
        self,
        *observers: "Observer",
        states: Iterable[SiteName] | None = None,
        steps: Iterable[int] | None = None,
        device: "str | torch.device" = "cpu",
    ) -> None:
        """Show the run, or some of its states, sites and steps, to probes. No model is needed."""
        import torch

        from lenstap.instrument.store.feed import feed
        from lenstap.instrument.store.unembedding import read_head

        place, head = torch.device(device), None
        if self._head_file is not None:
            self._require_unchanged()
            head = read_head(self._head_file, self._description, place)
        keys = set(self._description.shapes)
        if states is not None:
            keys = {key for state in listed(states) for key in self._keys(state)}
        places = np.arange(len(self.steps))
        places = places if steps is None else places[among(self.steps["step"], steps)]
        feed(self._catalog, observers, places=places, keys=keys, head=head, device=place)

    def verify(self, *, progress: bool = False) -> dict[str, str]:
        """Read everything against its checksum. Returns what is wrong, by file name."""
        self._require_unchanged()
        damage, shards = dict(self._found.damage), self._found.shards
        bar = tqdm(shards, "verify", unit="file", delay=1, leave=False, disable=not progress)
        for number, shard in enumerate(bar):
            shard.header = None
            try:
                with self._found.open(number) as opened:
                    opened.verify()
            except DamagedRunError as error:
                damage.setdefault(shard.name, str(error))
        if self._head_file is not None and not self._is_packed:
            try:
                with ArrayFile(self._head_file) as file:
                    require_member(file, self._description)
                    file.verify()
            except DamagedRunError as error:
                damage[HEAD_FILE] = str(error)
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
        if not len(self):
            raise InputError(f"{self.path} holds no tokens to pack")
        self._require_unchanged()
        contents = self._catalog.contents()
        with ExitStack() as stack:
            if self._head_file is not None:
                head = stack.enter_context(ArrayFile(self._head_file))
                contents |= {
                    s: head.pieces(n) for n, s in head.specs.items() if n.startswith("head/")
                }
            write_arrays(target, self._description, contents)
        return target

    def reindex(self) -> None:
        """Rebuild index.h5 and the ledgers from the folder's shards. Refused beside a writer."""
        if self._is_packed:
            raise InputError(f"{self.path} is a single file, which needs no index")
        rebuild_index(self.path, self._description)

    def describe(self) -> pd.DataFrame:
        """state, site, dtype, tokens and bytes, for each stored state and then each other site."""
        names, rows = state_sites(self.n_layers), []
        for key in self._description.shapes:
            spec = self._catalog.specs.get(array_name(key))
            dtype = DTYPE_NAMES[spec.dtype] if spec else self._description.dtype
            state, site = (None, key) if isinstance(key, str) else (key, names[key])
            rows.append((state, site, dtype, len(self), spec.nbytes if spec else 0))
        table = pd.DataFrame(rows, columns=["state", "site", "dtype", "tokens", "bytes"])
        return table.astype({"state": "Int64"}) if self.stored_sites else table

    @property
    def index_is_current(self) -> bool:
        """Whether index.h5 lists the whole run. After a kill it does not, until `reindex`."""
        names = [shard.name for shard in self._found.shards]
        return self._is_packed or indexed_shards(self.path, self._description) == names

    @property
    def h5py_warning(self) -> str | None:
        """Why plain h5py may not see the whole run, if there is a reason."""
        if not self.index_is_current:
            if any(not holder.is_overdue for holder in other_holders(self.path)):
                return "A capture is writing this run. Plain h5py sees all of it once that closes."
            return "index.h5 does not show the whole run to plain h5py; --reindex rebuilds it."
        return open_files_warning(self._found)

    @property
    def _catalog(self) -> Catalog:
        return self._found.require_whole()

    def _require_unchanged(self) -> None:
        if not self._is_packed:
            require_same_run(self.path, self._description)
        elif not self.path.exists():
            raise replaced(self.path)

    def _select(self, rows: Any, conditions: dict[str, Any]) -> Array:
        # Once the table is built, it may have columns that the user added.
        in_table = set(vars(self).get("tokens", ())) - set(TOKEN_COLUMNS)
        stored = {name: value for name, value in conditions.items() if name not in in_table}
        chosen = select(self._catalog, rows, stored)
        for name in in_table & conditions.keys():
            chosen = chosen[among(self.tokens[name].iloc[chosen], conditions[name])]
        return chosen

    def _keys(self, site: SiteName) -> list[Key]:
        """What is stored of a state, a site, or a short name's site in every block."""
        states, stored = state_sites(self.n_layers), self._description.shapes
        keys: list[Key] = []
        is_named = isinstance(site, str) or is_features(site)
        if is_named:
            # Block n's input is state n, which goes by the name of the output before it.
            inputs = site_names("resid_pre", self.n_layers)
            numbers = {name: n for names in (states, inputs) for n, name in enumerate(names)}
            for name in site_names(site, self.n_layers):
                keys.append(name if name in stored else numbers.get(name, name))
        elif site in range(-len(states), len(states)):
            keys = [range(len(states))[cast(int, site)]]
        if found := [key for key in keys if key in stored]:
            return found
        kind = "site" if is_named else "state"
        raise InputError(f"{self.path} has no {kind} {site!r}; it has {list(stored)}")
