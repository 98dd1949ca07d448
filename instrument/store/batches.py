"""A stored run as shuffled batches, for training a probe or a sparse autoencoder.

Rows are read in stretches, which a disk gives fast. An epoch shuffles the stretches and cuts their
rows into one share for each rank, and each share into batches. A worker takes every k-th batch,
reads the rows of several into half of its buffer, and deals those out again at random while a
thread fills the other half.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from lenstap.core import ranks
from lenstap.core.errors import InputError, require_count
from lenstap.instrument.store.catalog import Catalog, ranges
from lenstap.instrument.store.format import (
    GENERATED_SO_FAR,
    TOKEN_COLUMNS,
    Array,
    Key,
    array_name,
    require_positive,
)
from lenstap.instrument.store.tensors import to_tensor
from lenstap.instrument.store.token_table import Tags, require_columns, tag_types

_STRETCHES_IN_A_FILL = 256
# A share has enough stretches for so many workers. Ranks cannot know each other's true number.
_USUAL_WORKERS, _MOST_WORKERS = 8, 4096
# Whole blocks are read, so a fill needs a little more room than its rows take.
_SPARE_ROOM = 1.1
# Row numbers, their order and their records, beside the states themselves.
_BOOKKEEPING_BYTES = 160
_BOOKMARKED = ("epoch", "taken", "workers", "stretch")
_TYPES: dict[tuple[type, ...], type] = {(bool,): bool, (int,): np.int64, (float,): np.float64}

Item = tuple[Tensor | dict[Key, Tensor], dict[str, Any]]


@dataclass(frozen=True)
class BatchOrder:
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


class _Pass(NamedTuple):
    """Where the loop over the batches stands."""

    #: The workers that are reading, or 0 before they begin. It is read first and written last.
    lanes: int
    epoch: int
    #: The batch that the pass starts at, and the workers that its bookmark asks for.
    start: int
    asked: int
    stretch: int


class _Fill(NamedTuple):
    """The rows of some batches."""

    buffers: dict[Key, Array]
    #: Where each row lies in each buffer.
    places: dict[Key, Array]
    columns: dict[str, Array]
    #: Which of the rows make up each batch, by its number.
    batches: dict[int, Array]


class Batches(IterableDataset[Item]):
    """What `run.batches` gives. Iterate over it, or give it to a DataLoader of batch_size=None."""

    def __init__(
        self,
        catalog: Catalog,
        sites: Key | Mapping[Key, Key],
        rows: Array | None,
        columns: Sequence[str],
        order: BatchOrder,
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
        self._fill_rows = int(min(order.buffer_bytes / 2 / _SPARE_ROOM / row_bytes, self._n_rows))
        # Shared, so that workers and their parent see each other's changes.
        self._place = torch.zeros(
            len(_Pass._fields), dtype=torch.long, device="cpu"
        ).share_memory_()
        self._has_begun = torch.zeros(_MOST_WORKERS, dtype=torch.bool, device="cpu").share_memory_()
        self._go_to(0, 0, 0, self._stretch)

    def set_epoch(self, epoch: int) -> "Batches":
        """Shuffle for this epoch. The one that `resume` chose keeps its place."""
        require_count("epoch", epoch, least=0)
        if epoch != self._pass.epoch:
            self._go_to(epoch, 0, 0, self._stretch)
        return self

    def bookmark(self, taken: int) -> dict[str, Any]:
        """Plain values for `resume`, once the loop that is now running has taken so many batches.

        A loop that was itself resumed counts from 0 again. One rank's bookmark serves them all.
        """
        require_count("taken", taken, least=0)
        now = self._pass
        if taken > (given := len(self) - now.start if now.lanes else 0):
            raise InputError(f"taken is {taken}, but this loop has at most {given} batches so far")
        place = (now.epoch, now.start + taken, now.lanes if taken else now.asked, now.stretch)
        return dict(zip(_BOOKMARKED, place, strict=True)) | self._terms

    def resume(self, bookmark: Mapping[str, Any]) -> "Batches":
        """Start the next pass at a bookmark. Whatever would repeat or skip rows is refused."""
        terms = self._terms
        if not isinstance(bookmark, Mapping) or {*bookmark, "stretch"} != {*_BOOKMARKED, *terms}:
            raise InputError(f"resume needs what batches.bookmark gave; got {bookmark!r}")
        changes = [
            f"{name} was {bookmark[name]!r} and is now {value!r}"
            for name, value in terms.items()
            if bookmark[name] != value
        ]
        if changes and bookmark["taken"]:
            raise _other_order("; ".join(changes))
        # A bookmark without a stretch is from a release that cut every run in this way.
        stretch = bookmark.get("stretch", max(1, self._fill_rows // _STRETCHES_IN_A_FILL))
        epoch, taken, workers = bookmark["epoch"], bookmark["taken"], bookmark["workers"]
        self._go_to(epoch, taken, workers, stretch if taken else self._stretch)
        return self

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. Every rank has as many, if there are the rows."""
        size, largest = self._order.batch_size, -(-self._n_rows // self._n_shares)
        if self._order.drop_last:
            return self._n_rows // self._n_shares // size
        return min(-(-largest // size), len(self._own_places()))

    def __iter__(self) -> Iterator[Item]:
        now, info, has_begun = self._pass, get_worker_info(), self._has_begun.numpy()
        worker, lanes = (0, 1) if info is None else (info.id, info.num_workers)
        # Only the first pass starts at a bookmark. Workers begin one by one, so each keeps count.
        if has_begun[worker] or now.lanes not in (0, lanes):
            now = now._replace(start=0, asked=0)
        if 0 < now.start < len(self) and lanes != now.asked:
            raise _other_order(f"the number of workers was {now.asked} and is now {lanes}")
        self._place.numpy()[1:] = now[1:]
        self._place.numpy()[0], has_begun[worker] = lanes, True
        # A DataLoader asks its first worker first, so that one must have the next batch.
        return self._lane(now, range((worker + now.start) % lanes, len(self), lanes))

    @property
    def _pass(self) -> _Pass:
        return _Pass(*self._place.tolist())

    def _go_to(self, epoch: int, start: int, asked: int, stretch: int) -> None:
        self._place.numpy()[:] = _Pass(0, epoch, start, asked, stretch)
        self._has_begun.numpy()[:] = False

    @property
    def _stretch(self) -> int:
        """How many neighbouring rows are shuffled as one, so that every reader gets many such."""
        if self._fill_rows == self._n_rows:
            return 1
        rows = min(self._fill_rows, self._n_rows // self._n_shares // _USUAL_WORKERS)
        return max(1, rows // _STRETCHES_IN_A_FILL)

    @cached_property
    def _terms(self) -> dict[str, Any]:
        """What decides which rows are in which batch, beside the epoch and the workers."""
        order, digest = self._order, xxhash.xxh3_64(self._catalog.steps.tobytes())
        digest.update(b"" if self._rows is None else self._rows.data)
        return {
            "run": self._catalog.description.id,
            "rows": f"{self._n_rows} ({digest.hexdigest()})",
            "ranks": int(self._n_shares),
            "batch_size": int(order.batch_size),
            "shuffle": bool(order.shuffle),
            "seed": int(order.seed),
            "drop_last": bool(order.drop_last),
            "rows in the buffer": self._fill_rows,
        }

    def _lane(self, now: _Pass, numbers: range) -> Iterator[Item]:
        order, count, epoch, start = self._order, len(numbers), now.epoch, now.start
        # Of like size, so that the last fill is mixed as well as any.
        most = count if self._fill_rows == self._n_rows else self._fill_rows // order.batch_size
        n_fills = -(-count // max(1, most))
        parts = (numbers[i * count // n_fills : (i + 1) * count // n_fills] for i in range(n_fills))
        rows = min(self._n_rows, -(-count // max(1, n_fills)) * order.batch_size)
        halves = cycle([self._buffers(int(rows * _SPARE_ROOM)) for _ in range(2)])
        stretch = now.stretch if order.shuffle else None
        sequence = _ShuffledRows(
            self._n_rows, stretch, np.random.default_rng([order.seed, 0, epoch])
        )
        with ThreadPoolExecutor(1, "lenstap-reader") as reader:
            fills = (
                reader.submit(self._fill, next(halves), sequence, part, epoch)
                for part in parts
                if part[-1] >= start
            )
            for fill, _ in pairwise(chain(fills, [None])):  # The next one is begun first.
                assert fill is not None
                filled = fill.result()
                for number, slots in filled.batches.items():
                    if number >= start:
                        yield self._item(filled, slots)

    def _buffers(self, rows: int) -> dict[Key, Array]:
        return {key: np.empty((rows, *s.shape[1:]), s.dtype) for key, s in self._specs.items()}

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

    def _fill(
        self, buffers: dict[Key, Array], sequence: "_ShuffledRows", numbers: range, epoch: int
    ) -> _Fill:
        lows, highs = self._bounds(np.asarray(numbers)), self._bounds(np.asarray(numbers) + 1)
        rows = sequence.at(ranges(lows, highs))
        rows = rows if self._rows is None else self._rows[rows]
        slots = np.arange(len(rows))
        if self._order.shuffle:
            seed = [self._order.seed, 1, epoch, self._share, numbers[0]]
            np.random.default_rng(seed).shuffle(slots)
        places = {k: self._catalog.load(s.name, rows, buffers[k]) for k, s in self._specs.items()}
        batches = dict(zip(numbers, np.split(slots, np.cumsum(highs - lows)[:-1]), strict=True))
        return _Fill(buffers, places, self._columns_of(rows), batches)

    def _columns_of(self, index: Array) -> dict[str, Array]:
        columns = {"index": index}
        if not self._columns:
            return columns
        records = self._catalog.take("tokens", index)
        tags = Tags.at(self._catalog, index, records) if self._tag_types else None
        for name in self._columns:
            if tags is None or name in TOKEN_COLUMNS:
                kind = bool if name == "training" else np.int64
                columns[name] = records[name].astype(kind)
            elif tags.is_derived(name) and GENERATED_SO_FAR in self._tag_types:
                if (generated := tags.generated()).hasnans:
                    raise InputError("format 1 does not record which tokens were generated")
                columns[name] = generated.to_numpy(bool)
            else:
                # By the types in the whole run, so that a column has one type in every batch.
                types = self._tag_types[name]
                dtype = _TYPES.get((float,) if types == {int, float} else tuple(types), object)
                columns[name] = np.array(tags.values(name), dtype)[tags.rows]
        return columns

    def _item(self, fill: _Fill, slots: Array) -> Item:
        states = {
            key: to_tensor(buffer.take(fill.places[key][slots], axis=0))
            for key, buffer in fill.buffers.items()
        }
        own = {
            name: values[slots].tolist()
            if values.dtype == object
            else torch.from_numpy(values[slots])
            for name, values in fill.columns.items()
        }
        if isinstance(self._sites, Mapping):
            return {asked: states[key] for asked, key in self._sites.items()}, own
        return states[self._sites], own


def _other_order(why: str) -> InputError:
    return InputError(
        f"going on from this bookmark would repeat some rows and skip others: {why}. Keep "
        "those as they were, or begin the next epoch with set_epoch."
    )


class _ShuffledRows:
    """The numbers below `count` in shuffled stretches, without holding each of them."""

    def __init__(self, count: int, stretch: int | None, generator: np.random.Generator) -> None:
        firsts = generator.permutation(np.arange(0, count, stretch or count))
        self._ends = np.cumsum(np.minimum(stretch or count, count - firsts))
        self._shifts = firsts - np.r_[0, self._ends[:-1]]

    def at(self, places: Array) -> Array:
        numbers: Array = places + self._shifts[np.searchsorted(self._ends, places, side="right")]
        return numbers
