"""Where each step of a run lies, and the reads that cross its files."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from lenstap.instrument.store.array_file import ArrayFile
from lenstap.instrument.store.format import (
    STEP,
    Array,
    DamagedRunError,
    Description,
    common_dtype,
    rows_per_step,
    widen,
)
from lenstap.instrument.store.hdf5 import Spec


class Catalog:
    """The steps of some files, in order of step and then rank. Making one reads no states.

    A file whose steps cannot be read is left out, and `damage` says why.
    """

    def __init__(self, description: Description, paths: Iterable[Path]) -> None:
        self.description = description
        self.paths: list[Path] = []
        #: The arrays of each file.
        self.specs: list[dict[str, Spec]] = []
        self.damage: dict[str, str] = {}
        tables = [table for path in paths if (table := self._admit(path)) is not None]
        self._stored = np.concatenate([np.empty(0, STEP), *tables])
        lengths = np.array([len(table) for table in tables], np.int64)
        self._file_begins = np.cumsum(lengths) - lengths
        self._order = np.lexsort((self._stored["rank"], self._stored["step"]))
        self.steps: Array = self._stored[self._order]
        #: For each step, its place in `paths`.
        self.file: Array = np.repeat(np.arange(len(tables)), lengths)[self._order]
        self._note_repeats()

    def _admit(self, path: Path) -> Array | None:
        try:
            with ArrayFile(path) as file:
                if file.description.id != self.description.id or "steps" not in file.specs:
                    raise DamagedRunError(f"{path} belongs to another run")
                if differences := file.description.differences(self.description):
                    raise DamagedRunError(f"{path} disagrees with the run: {differences[0]}")
                steps = file.read("steps")
        except DamagedRunError as error:
            self.damage[path.name] = str(error)
            return None
        self.paths.append(path)
        same = self.specs and self.specs[-1] == file.specs
        self.specs.append(self.specs[-1] if same else file.specs)
        return steps

    def _note_repeats(self) -> None:
        keys = self.steps[["step", "rank"]]
        for place in np.flatnonzero(keys[1:] == keys[:-1]):
            first, second = (self.paths[file] for file in self.file[place : place + 2])
            self.damage[second.name] = f"{second} repeats steps of {first.name}"

    def require_whole(self) -> "Catalog":
        if self.damage:
            shown, hidden = list(self.damage.values())[:5], len(self.damage) - 5
            raise DamagedRunError(
                f"{'; '.join(shown)}{f'; and {hidden} more' if hidden > 0 else ''}. Open the rest "
                "with skip_damaged=True, or remove what is damaged and run 'lenstap inspect RUN "
                "--reindex'."
            )
        return self

    @cached_property
    def names(self) -> list[str]:
        """The arrays that have rows for the steps."""
        names = dict.fromkeys(name for specs in self.specs for name in specs)
        return [name for name in names if not name.startswith("head/")]

    def spec(self, name: str) -> Spec:
        """The array that the files' arrays of this name make together."""
        parts = [specs[name] for specs in self.specs if name in specs]
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return Spec(name, common_dtype(part.dtype for part in parts), shape)

    def starts(self, name: str) -> Array:
        """For each step, its first row of the named array within its own file."""
        counts = rows_per_step(self._stored, name)
        begins = np.cumsum(counts) - counts
        starts: Array = begins[self._order] - begins[self._file_begins][self.file]
        return starts

    def walk(self, places: Sequence[int] | Array) -> Iterator[tuple[int, ArrayFile]]:
        """Some places in `steps`, each with its file, which is open only while it is needed."""
        last = {int(self.file[place]): place for place in places}
        opened: dict[int, ArrayFile] = {}
        try:
            for place in places:
                if (file := int(self.file[place])) not in opened:
                    opened[file] = ArrayFile(self.paths[file])
                yield int(place), opened[file]
                if last[file] == place:
                    opened.pop(file).close()
        finally:
            for left in opened.values():
                left.close()

    def pieces(self, name: str) -> Iterator[Array]:
        """The whole array in the run's order, a block at a time."""
        dtype, starts = self.spec(name).dtype, self.starts(name)
        stretches = np.flatnonzero(np.diff(self.file, prepend=-1))
        counts = np.add.reduceat(rows_per_step(self.steps, name), stretches)
        for count, (place, file) in zip(counts, self.walk(stretches), strict=True):
            if count:
                for piece in file.pieces(name, int(starts[place]), int(starts[place] + count)):
                    yield widen(piece, dtype)

    def read(self, name: str) -> Array:
        spec = self.spec(name)
        out, filled = np.empty(spec.shape, spec.dtype), 0
        for piece in self.pieces(name):
            out[filled : filled + len(piece)] = piece
            filled += len(piece)
        return out

    def take(self, name: str, rows: Array) -> Array:
        """These rows of the array. Only the blocks that hold them are read."""
        spec, counts = self.spec(name), rows_per_step(self.steps, name)
        ends = np.cumsum(counts)
        place = np.searchsorted(ends, rows, side="right")
        local = rows - (ends - counts)[place] + self.starts(name)[place]
        out = np.empty((len(rows), *spec.shape[1:]), spec.dtype)
        for number, in_file in _groups(self.file[place]):
            with ArrayFile(self.paths[number]) as file:
                blocks, within = np.divmod(local[in_file], file.specs[name].block_rows)
                for block, in_block in _groups(blocks):
                    values = file.block(name, block)[within[in_block]]
                    out[in_file[in_block]] = widen(values, spec.dtype)
        return out


def _groups(keys: Array) -> Iterator[tuple[int, Array]]:
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True)
