"""Where each step of a run lies, and the reads that cross its files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from lenstap.core.errors import LenstapError
from lenstap.instrument.store.array_file import PIECE_BYTES, ArrayFile, MissingFileError
from lenstap.instrument.store.format import (
    STEP,
    Array,
    DamagedRunError,
    Description,
    Span,
    Spec,
    common_dtype,
    count_field,
    rows_per_step,
    widen,
)
from lenstap.instrument.store.shards import (
    Shard,
    ledger_name,
    list_folder,
    read_description,
    read_ledger,
    require_member,
    spans_of,
)


def replaced(path: Path) -> LenstapError:
    return LenstapError(
        f"{path} was moved, removed or written afresh after it was opened; load it again"
    )


def require_same_run(folder: Path, description: Description) -> None:
    if (found := read_description(folder)) is None or found.id != description.id:
        raise replaced(folder)


class OpenShard:
    """A shard as it was listed, even if a writer has since merged it into a larger one."""

    def __init__(self, folder: Path, description: Description, shard: Shard) -> None:
        self._folder, self._description, self._shard = folder, description, shard
        #: The steps that come before the shard's own in `file`.
        self._before = shard.steps[:0]
        self.file = self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def read(self, name: str, start: int, stop: int) -> Array:
        try:
            return self._read(name, start, stop)
        except MissingFileError:  # On NFS, a file that another node removes goes stale.
            self.file.close()
            self.file = self._open()
            return self._read(name, start, stop)

    def verify(self) -> None:
        if self.file.header.digest == self._shard.digest:
            self.file.verify()
            return
        for name in self._shard.layout:  # Only its own part of the merged shard.
            spec = self._shard.spec(name)
            for start in range(0, spec.shape[0], rows := spec.block_rows(PIECE_BYTES)):
                self.read(name, start, min(start + rows, spec.shape[0]))

    def _read(self, name: str, start: int, stop: int) -> Array:
        skipped = int(rows_per_step(self._before, name).sum()) if len(self._before) else 0
        return self.file.read(name, skipped + int(start), skipped + int(stop))

    def _open(self) -> ArrayFile:
        shard, path = self._shard, self._folder / self._shard.name
        is_packed = Span.parse(shard.name) is None
        try:
            file = ArrayFile(path, shard.header)
        except MissingFileError:
            if is_packed:
                raise replaced(path) from None
            require_same_run(self._folder, self._description)
            if (merged := self._open_merged()) is None:
                raise
            return merged
        if (file.header.digest, file.description.id) == (shard.digest, self._description.id):
            shard.header = file.header
            return file
        with file:
            if is_packed:
                raise replaced(path)
            require_same_run(self._folder, self._description)
            require_member(file, self._description)
        ledger = read_ledger(self._folder / ledger_name(shard.span.rank), self._description)
        if shard.name not in ledger or ledger[shard.name].digest != shard.digest:
            raise replaced(path)
        raise DamagedRunError(f"{path} is damaged, or repeats another shard: it is not as stored")

    def _open_merged(self) -> ArrayFile | None:
        steps, tried = self._shard.steps, self._shard.span
        while True:  # Each round tries a larger shard, so this ends.
            spans = spans_of({*list_folder(self._folder), *list_folder(self._folder)})
            larger = [span for span in spans if span.covers(tried) and span != tried]
            if not larger:
                return None
            with suppress(MissingFileError):
                merged = Shard.read(self._folder / larger[0].name, self._description)
                first = int(np.searchsorted(merged.steps["step"], steps["step"][0]))
                if not np.array_equal(merged.steps[first : first + len(steps)], steps):
                    raise replaced(self._folder)
                self._before = merged.steps[:first]
                return OpenShard(self._folder, self._description, merged).file
            tried = larger[0]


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
        start, bounds = self.starts(name)[place], self.bounds(name)
        return shard.read(name, start, start + bounds[place + 1] - bounds[place])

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

    def take(
        self, name: str, rows: Array, out: Array | None = None, into: Array | None = None
    ) -> Array:
        """These rows of the array, at the rows `into` of `out`. Only their blocks are read."""
        spec = self.specs[name]
        out = np.empty((len(rows), *spec.shape[1:]), spec.dtype) if out is None else out
        places = self.places_of(rows, name)
        files, local = (
            self.file[places],
            rows - self.bounds(name)[places] + self.starts(name)[places],
        )
        order = np.lexsort((local, files))
        files, local, into = files[order], local[order], order if into is None else into[order]
        for low, high in _stretches(np.diff(files) != 0, len(files)):
            with self.open(int(files[low])) as shard:
                self._gather(shard, spec, local[low:high], out, into[low:high])
        return out

    def _gather(self, shard: OpenShard, spec: Spec, rows: Array, out: Array, into: Array) -> None:
        """Rows that lie in neighbouring blocks are read together."""
        block_rows = shard.file.specs[spec.name].block_rows(self.description.block_bytes)
        blocks = rows // block_rows
        pieces = blocks // max(1, PIECE_BYTES // (block_rows * spec.row_bytes))
        reads = _stretches((np.diff(blocks) > 1) | (np.diff(pieces) != 0), len(rows))
        has_gap = np.r_[0, np.cumsum(np.diff(rows) != 1)]
        for low, high in reads:
            values = shard.read(spec.name, rows[low], rows[high - 1] + 1)
            if has_gap[high - 1] != has_gap[low]:
                values = values[rows[low:high] - rows[low]]
            out[into[low:high]] = widen(values, spec.dtype)


def ranges(starts: Array, stops: Array) -> Array:
    """The numbers from each start up to its stop, one range after another."""
    counts = stops - starts
    numbers: Array = np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)
    return numbers


def _stretches(breaks: Array, count: int) -> list[tuple[int, int]]:
    """The bounds of the runs into which `breaks`, true between two items, cuts `count` items."""
    return list(pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), count])) if count else []
