"""Where each step of a run lies, and the reads that cross its files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from lenstap.instrument.store.array_file import PIECE_BYTES
from lenstap.instrument.store.format import (
    STEP,
    Array,
    DamagedRunError,
    Description,
    Spec,
    common_dtype,
    count_field,
    rows_per_step,
    widen,
)
from lenstap.instrument.store.open_shard import OpenShard
from lenstap.instrument.store.shards import Shard


class Catalog:
    """The steps of some shards, in order of step and then rank. Making one reads nothing."""

    def __init__(
        self,
        folder: Path,
        description: Description,
        shards: Sequence[Shard],
        damage: Mapping[str, str] | None = None,
    ) -> None:
        self.folder, self.description, self.shards = folder, description, shards
        #: Why files are left out, by name.
        self.damage = dict(damage or {})
        self._stored = np.concatenate([np.empty(0, STEP), *(shard.steps for shard in shards)])
        lengths = np.array([len(shard.steps) for shard in shards], np.int64)
        self._file_begins = np.cumsum(lengths) - lengths
        self._order = np.lexsort((self._stored["rank"], self._stored["step"]))
        self.steps: Array = self._stored[self._order]
        #: For each step, its place in `shards`.
        self.file: Array = np.repeat(np.arange(len(shards)), lengths)[self._order]
        self._bounds: dict[str | None, Array] = {}
        self._starts: dict[str | None, Array] = {}
        keys = self.steps[["step", "rank"]]
        for place in np.flatnonzero(keys[1:] == keys[:-1]):
            first, second = (shards[file].name for file in self.file[place : place + 2])
            self.damage[second] = f"{folder / second} repeats steps of {first}"

    def require_whole(self) -> "Catalog":
        if self.damage:
            shown, hidden = list(self.damage.values())[:5], len(self.damage) - 5
            raise DamagedRunError(
                f"{'; '.join(shown)}{f'; and {hidden} more' if hidden > 0 else ''}. Open the rest "
                "with skip_damaged=True. To accept the loss, move what is damaged out of the "
                "folder and run 'lenstap inspect RUN --reindex'."
            )
        return self

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """The arrays that the shards' arrays of each name make together."""
        parts: dict[str, list[Spec]] = {}
        for layout in {id(shard.layout): shard.layout for shard in self.shards}.values():
            for name, spec in layout.items():
                parts.setdefault(name, []).append(spec)
        return {
            name: Spec(
                name,
                common_dtype(spec.dtype for spec in specs),
                (int(self.bounds(name)[-1]), *specs[0].shape[1:]),
            )
            for name, specs in parts.items()
        }

    def bounds(self, name: str) -> Array:
        """For each step, its first row of the named array in the run. Then the number of rows."""
        if (key := count_field(name)) not in self._bounds:
            self._bounds[key] = np.r_[0, np.cumsum(rows_per_step(self.steps, name))]
        return self._bounds[key]

    def starts(self, name: str) -> Array:
        """For each step, its first row of the named array within its own shard."""
        if (key := count_field(name)) not in self._starts:
            counts = rows_per_step(self._stored, name)
            begins = np.cumsum(counts) - counts
            self._starts[key] = begins[self._order] - begins[self._file_begins][self.file]
        return self._starts[key]

    def rows_of(self, name: str, places: Array) -> Array:
        """The rows of the named array that belong to these places in `steps`."""
        bounds = self.bounds(name)
        return ranges(bounds[places], bounds[places + 1])

    def places_of(self, rows: Array, name: str = "tokens") -> Array:
        return np.searchsorted(self.bounds(name), rows, side="right") - 1

    def open(self, number: int) -> OpenShard:
        return OpenShard(self.folder, self.description, self.shards[number])

    def walk(self, places: Sequence[int] | Array) -> Iterator[tuple[int, OpenShard]]:
        """Some places in `steps`, each with its shard, which is open only while it is needed."""
        last = {int(self.file[place]): place for place in places}
        opened: dict[int, OpenShard] = {}
        try:
            for place in places:
                if (number := int(self.file[place])) not in opened:
                    opened[number] = self.open(number)
                yield int(place), opened[number]
                if last[number] == place:
                    opened.pop(number).file.close()
        finally:
            for left in opened.values():
                left.file.close()

    def read_step(self, shard: OpenShard, place: int, name: str) -> Array:
        start, bounds = int(self.starts(name)[place]), self.bounds(name)
        return shard.read(name, start, start + int(bounds[place + 1] - bounds[place]))

    def pieces(self, name: str) -> Iterator[Array]:
        """The whole array in the run's order, a piece at a time."""
        spec, starts = self.specs[name], self.starts(name)
        stretches = np.flatnonzero(np.diff(self.file, prepend=-1))
        counts = np.add.reduceat(rows_per_step(self.steps, name), stretches)
        rows = spec.block_rows(PIECE_BYTES)
        for count, (place, shard) in zip(counts, self.walk(stretches), strict=True):
            start, end = int(starts[place]), int(starts[place] + count)
            while start < end:
                stop = min(start - start % rows + rows, end)
                yield widen(shard.read(name, start, stop), spec.dtype)
                start = stop

    def contents(self) -> dict[Spec, Iterable[Array]]:
        """Every array, to be written as one file."""
        return {spec: self.pieces(name) for name, spec in self.specs.items()}

    def read(self, name: str) -> Array:
        spec = self.specs[name]
        out, filled = np.empty(spec.shape, spec.dtype), 0
        for piece in self.pieces(name):
            out[filled : filled + len(piece)] = piece
            filled += len(piece)
        return out

    def take(self, name: str, rows: Array) -> Array:
        """These rows of the array. Only the blocks that hold them are read."""
        spec = self.specs[name]
        out = np.empty((len(rows), *spec.shape[1:]), spec.dtype)
        for shard, local, chosen, is_dense in self._reads(name, rows):
            out[chosen] = _picked(shard, spec, local, is_dense)
        return out

    def load(self, name: str, rows: Array, buffer: Array) -> Array:
        """Put these rows anywhere in `buffer`, and return where. Spare room there saves a copy."""
        places, filled, left = np.empty_like(rows), 0, len(rows)
        for shard, local, chosen, is_dense in self._reads(name, rows):
            start, left = int(local[0]), left - len(local)
            space = buffer[filled : len(buffer) - left]
            lead = shard.read_into(name, start, start + len(local), space) if is_dense else None
            if lead is None:
                lead, space[: len(local)] = 0, _picked(shard, self.specs[name], local, is_dense)
            places[chosen] = (
                local + (filled + lead - start) if is_dense else np.arange(len(local)) + filled
            )
            filled += lead + len(local)
        return places

    def _reads(self, name: str, rows: Array) -> Iterator[tuple[OpenShard, Array, Array, bool]]:
        """Group the rows that lie in neighbouring blocks of one shard.

        Gives the shard, the rows there, their places in `rows`, and whether they are consecutive.
        """
        places, spec = self.places_of(rows, name), self.specs[name]
        files = self.file[places]
        local = rows + (self.starts(name)[places] - self.bounds(name)[places])
        order = np.lexsort((local, files))
        files, local = files[order], local[order]
        # For all shards at once, since a fill takes only a few stretches from each.
        blocks = local // (block_rows := spec.block_rows(self.description.block_bytes))
        pieces = blocks // max(1, 4 * PIECE_BYTES // (block_rows * spec.row_bytes))
        breaks = (np.diff(files) != 0) | (np.diff(blocks) > 1) | (np.diff(pieces) != 0)
        gaps, reads = np.r_[0, np.cumsum(np.diff(local) != 1)], _stretches(breaks, len(rows))
        for number, own in groupby(reads, lambda read: int(files[read[0]])):
            with self.open(number) as shard:
                for low, high in own:
                    yield shard, local[low:high], order[low:high], gaps[high - 1] == gaps[low]


def _picked(shard: OpenShard, spec: Spec, rows: Array, is_dense: bool) -> Array:
    values = shard.read(spec.name, int(rows[0]), int(rows[-1]) + 1)
    return widen(values if is_dense else values[rows - rows[0]], spec.dtype)


def ranges(starts: Array, stops: Array) -> Array:
    """The numbers from each start up to its stop, one range after another."""
    counts = stops - starts
    numbers: Array = np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)
    return numbers


def _stretches(breaks: Array, count: int) -> list[tuple[int, int]]:
    """The bounds of the runs into which `breaks`, true between two items, cuts `count` items."""
    return list(pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), count])) if count else []
