"""Opening a listed shard, which may since have been merged, damaged or replaced."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from lenstap.core.errors import LenstapError
from lenstap.instrument.store.array_file import PIECE_BYTES, ArrayFile, MissingFileError
from lenstap.instrument.store.format import (
    Array,
    DamagedRunError,
    Description,
    Span,
    rows_per_step,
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

T = TypeVar("T")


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
        return self._at(name, lambda skip: self.file.read(name, skip + start, skip + stop))

    def read_into(self, name: str, start: int, stop: int, space: Array) -> int | None:
        return self._at(
            name, lambda skip: self.file.read_into(name, skip + start, skip + stop, space)
        )

    def verify(self) -> None:
        if self.file.header.digest == self._shard.digest:
            self.file.verify()
            return
        for name in self._shard.layout:  # Only its own part of the merged shard.
            spec = self._shard.spec(name)
            for start in range(0, spec.shape[0], rows := spec.block_rows(PIECE_BYTES)):
                self.read(name, start, min(start + rows, spec.shape[0]))

    def _at(self, name: str, read: Callable[[int], T]) -> T:
        """Call `read` with the file's row at which the shard's own begin."""

        def skipped() -> int:
            return int(rows_per_step(self._before, name).sum()) if len(self._before) else 0

        try:
            return read(skipped())
        except MissingFileError:  # On NFS, a file that another node removes goes stale.
            self.file.close()
            self.file = self._open()
            return read(skipped())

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
            shard.header, self._before = file.header, shard.steps[:0]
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
                # By now that shard may lie within a larger one in its turn.
                outer = OpenShard(self._folder, self._description, merged)
                self._before = np.concatenate([outer._before, merged.steps[:first]])
                return outer.file
            tried = larger[0]
