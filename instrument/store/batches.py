"""A stored run as shuffled batches, for training a probe or a sparse autoencoder.

Rows are read in stretches, which a disk gives fast. An epoch shuffles the stretches and cuts their
rows into one share for each rank, and each share into batches. A worker takes every k-th batch,
fills its buffer with the rows of several, and deals those out again at random.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from lenstap.core import ranks
from lenstap.core.errors import InputError, require_count
from lenstap.instrument.store.catalog import Catalog, ranges
from lenstap.instrument.store.format import TOKEN_COLUMNS, Array, Key, array_name, require_positive
from lenstap.instrument.store.tensors import to_tensor
from lenstap.instrument.store.token_table import Tags, require_columns, tag_types

_STRETCHES_IN_BUFFER = 512
# Row numbers, their order and their records, beside the states themselves.
_BOOKKEEPING_BYTES = 160
_TENSOR_TYPES = {(bool,): torch.bool, (int,): torch.int64, (float,): torch.float64}

Item = tuple[Tensor | dict[Key, Tensor], dict[str, Any]]


@dataclass(frozen=True)
class Order:
    """What decides the batches of an epoch, beside the number of workers."""

    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    buffer_bytes: float
    #: This process's share and the number of shares, or None for its rank and the world's size.
    share: tuple[int, int] | None

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)
        require_count("seed", self.seed, least=0)
        require_positive("buffer_bytes", self.buffer_bytes)
        if self.share is not None and not (
            np.shape(self.share) == (2,) and self.share[0] in range(self.share[1])
        ):
            raise InputError(f"share must be like (0, 4), the first of four; got {self.share!r}")


class Batches(IterableDataset[Item]):
    """What `run.batches` gives. Iterate over it, or give it to a DataLoader of batch_size=None."""

    def __init__(
        self,
        catalog: Catalog,
        sites: Key | Mapping[Key, Key],
        rows: Array | None,
        columns: Sequence[str],
        order: Order,
    ) -> None:
        self._catalog, self._sites, self._order = catalog, sites, order
        self._rows = None if rows is None else np.sort(rows)
        self._n_rows = int(catalog.bounds("tokens")[-1]) if rows is None else len(rows)
        if not self._n_rows:
            raise InputError(f"no token of {catalog.folder} is chosen, so there are no batches")
        keys = sites.values() if isinstance(sites, Mapping) else [sites]
        self._specs = {key: catalog.specs[array_name(key)] for key in keys}
        self._columns = [name for name in columns if name != "index"]
        self._tag_types = tag_types(catalog) if set(self._columns) - set(TOKEN_COLUMNS) else {}
        require_columns(self._columns, self._tag_types)
        self._share, self._n_shares = order.share or (ranks.rank(), ranks.world_size())
        row_bytes = sum(spec.row_bytes for spec in self._specs.values()) + _BOOKKEEPING_BYTES
        self._buffer_rows = int(min(order.buffer_bytes / row_bytes, self._n_rows))
        # Shared, so that workers that persist between epochs see it change.
        self._place = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()

    def set_epoch(self, epoch: int, start: int = 0) -> "Batches":
        """Shuffle for this epoch. To resume, `start` is how many batches this rank had taken."""
        require_count("epoch", epoch, least=0)
        require_count("start", start, least=0)
        if start > len(self):
            raise InputError(f"start is {start}, but an epoch has {len(self)} batches")
        self._place[0], self._place[1] = epoch, start
        return self

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. Every rank has as many, if there are the rows."""
        size, largest = self._order.batch_size, -(-self._n_rows // self._n_shares)
        if self._order.drop_last:
            return self._n_rows // self._n_shares // size
        return min(-(-largest // size), len(self._own_places()))

    def __iter__(self) -> Iterator[Item]:
        epoch, start = self._place.tolist()
        info = get_worker_info()
        # A DataLoader asks its first worker first, so that one must have the next batch.
        lanes = 1 if info is None else info.num_workers
        lane = 0 if info is None else (info.id + start) % lanes
        return self._lane(epoch, start, range(lane, len(self), lanes))

    def _lane(self, epoch: int, start: int, numbers: range) -> Iterator[Item]:
        order = self._order
        most = max(1, self._buffer_rows // order.batch_size) if order.shuffle else 1
        n_fills = -(-len(numbers) // most)
        capacity = min(self._n_rows, -(-len(numbers) // max(1, n_fills)) * order.batch_size)
        buffers = {
            key: np.empty((capacity, *s.shape[1:]), s.dtype) for key, s in self._specs.items()
        }
        stretch = max(1, self._buffer_rows // _STRETCHES_IN_BUFFER) if order.shuffle else None
        sequence = _Sequence(self._n_rows, stretch, np.random.default_rng([order.seed, 0, epoch]))
        for fill in range(n_fills):  # Of like size, so that the last is mixed as well as any.
            part = numbers[fill * len(numbers) // n_fills : (fill + 1) * len(numbers) // n_fills]
            if part[-1] < start:
                continue
            lows, highs = self._bounds(np.asarray(part)), self._bounds(np.asarray(part) + 1)
            rows = sequence.at(ranges(lows, highs))
            rows = rows if self._rows is None else self._rows[rows]
            slots = np.arange(len(rows))
            if order.shuffle:
                np.random.default_rng([order.seed, 1, epoch, self._share, part[0]]).shuffle(slots)
            columns = self._fill(buffers, rows, slots)
            ends = np.cumsum(highs - lows)
            for number, low, high in zip(part, ends - (highs - lows), ends, strict=True):
                if number >= start:
                    yield self._item(buffers, columns, slice(low, high))

    def _own_places(self) -> range:
        """This rank's share of the epoch's sequence of rows."""
        low, high = (self._n_rows * (self._share + i) // self._n_shares for i in (0, 1))
        return range(low, high)

    def _bounds(self, numbers: Array) -> Array:
        """Where these batches begin. A share that is a row short still leaves its last a row."""
        own = self._own_places()
        latest = len(own) - (len(self) - numbers)
        begins: Array = own.start + np.minimum(numbers * self._order.batch_size, latest)
        return begins

    def _fill(self, buffers: dict[Key, Array], rows: Array, slots: Array) -> dict[str, Any]:
        """Read each row into its slot. Returns the columns, in the order of the slots."""
        for key, spec in self._specs.items():
            self._catalog.take(spec.name, rows, buffers[key], slots)
        index = np.empty_like(rows)
        index[slots] = rows
        columns: dict[str, Any] = {"index": torch.from_numpy(index)}
        if not self._columns:
            return columns
        records = self._catalog.take("tokens", index)
        tags = Tags.at(self._catalog, index, records) if self._tag_types else None
        for name in self._columns:
            if tags is None or name in TOKEN_COLUMNS:
                kind = bool if name == "training" else np.int64
                columns[name] = torch.from_numpy(records[name].astype(kind))
            else:
                columns[name] = self._tag_column(tags.values(name), tags.rows, name)
        return columns

    def _tag_column(self, values: list[Any], rows: Array, name: str) -> Tensor | list[Any]:
        """By the types in the whole run, so that a column has one type in every batch."""
        types = self._tag_types[name]
        dtype = _TENSOR_TYPES.get((float,) if types == {int, float} else tuple(types))
        if dtype is None:
            return [values[row] for row in rows.tolist()]
        return torch.tensor(values, dtype=dtype, device="cpu")[torch.from_numpy(rows)]

    def _item(self, buffers: dict[Key, Array], columns: dict[str, Any], part: slice) -> Item:
        # Copies, since the buffer is filled again and a worker sends a view's whole storage.
        states = {key: to_tensor(buffer[part].copy()) for key, buffer in buffers.items()}
        own = {n: v[part].clone() if isinstance(v, Tensor) else v[part] for n, v in columns.items()}
        if isinstance(self._sites, Mapping):
            return {asked: states[key] for asked, key in self._sites.items()}, own
        return states[self._sites], own


class _Sequence:
    """The numbers below `count` in shuffled stretches, without holding each of them."""

    def __init__(self, count: int, stretch: int | None, generator: np.random.Generator) -> None:
        firsts = generator.permutation(np.arange(0, count, stretch or count))
        self._ends = np.cumsum(np.minimum(stretch or count, count - firsts))
        self._shifts = firsts - np.r_[0, self._ends[:-1]]

    def at(self, places: Array) -> Array:
        numbers: Array = places + self._shifts[np.searchsorted(self._ends, places, side="right")]
        return numbers
