"""One rank's shards: each tail is sealed as one, and small ones are merged into fewer.

A merged shard is sealed before its parts are removed, and its name says which they were. So at
every moment each sealed step is in a whole file, and readers take the largest that holds it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lenstap.core.errors import LenstapError, first_line
from lenstap.instrument.store.array_file import Contents, write_arrays, writing
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.direct import new_stage
from lenstap.instrument.store.folder import Claim, remove_merged
from lenstap.instrument.store.format import Array, Span
from lenstap.instrument.store.shards import Shard, write_ledger

#: Merging aims at this size. A shard of half of it is left alone.
SHARD_BYTES = 32e6
#: So many shards of a like number of tails become one, so each byte is rewritten only a few times.
FAN_IN = 16
#: The most shards that a reader has to open after a kill, for each rank.
UNLISTED_SHARDS = 32

T = TypeVar("T")


class Shelf:
    def __init__(self, claim: Claim) -> None:
        self._claim, self._description = claim, claim.description
        self._shards, self._stage = list(claim.shards), new_stage()
        self._folder = claim.lease.folder()
        #: Shards before these places are in the ledger, and are never to be merged.
        self._listed = self._settled = 0
        #: What the user is to be told.
        self.notes: list[str] = []

    def add(self, steps: Array, contents: Contents) -> None:
        number = self._shards[-1].span.last + 1 if self._shards else 0
        span = Span(self._claim.rank, number, number)
        self._shards.append(self._in_folder(lambda at: self._write(at, span, steps, contents)))

    def tidy(self) -> None:
        """Merge and list. This comes after `add`, so that the loop need not wait for it."""
        # Format 1 has no merged shards.
        while self._description.version > 1 and (due := self._next_merge()):
            try:
                self._merge(due)
            except LenstapError as error:
                self._settled = due.stop
                self.notes.append(f"some small shards were not merged: {first_line(error)}")
        if len(self._shards) - self._listed >= UNLISTED_SHARDS:
            self._list()

    def close(self) -> None:
        try:
            self._list()
            with writing(self._folder):
                if note := self._in_folder(lambda _: self._claim.leave()):
                    self.notes.append(note)
        finally:
            self._claim.lease.release()

    def _next_merge(self) -> range | None:
        end = len(self._shards)
        if len(small := self._small_before(end)) > 1:
            levels = [_level(self._shards[place].span) for place in small]
            if sum(self._shards[place].nbytes for place in small) >= SHARD_BYTES:
                return small
            if len(levels) >= FAN_IN and len(set(levels[-FAN_IN:])) == 1:
                return small[-FAN_IN:]
        # Nothing more can join those that come before a large shard, or one of another layout.
        elif len(small := self._small_before(end - 1)) > 1:
            return small
        return None

    def _small_before(self, end: int) -> range:
        """The small shards that could make one, up to this place."""
        start, total = end, 0
        while start > self._settled and total < 1.5 * SHARD_BYTES:
            shard = self._shards[start - 1]
            size = shard.nbytes
            if size >= SHARD_BYTES / 2 or (
                start < end and not _follows(shard, self._shards[start])
            ):
                break
            start, total = start - 1, total + size
        return range(start, end)

    def _merge(self, places: range) -> None:
        parts = self._shards[places.start : places.stop]
        span = Span(self._claim.rank, parts[0].span.first, parts[-1].span.last)

        def write(folder: Path) -> Shard:
            catalog = Catalog(folder, self._description, parts)
            return self._write(folder, span, catalog.steps, catalog.contents())

        self._shards[places.start : places.stop] = [self._in_folder(write)]
        self._listed = min(self._listed, places.start)
        with writing(self._folder):
            self._in_folder(lambda folder: remove_merged(folder, [part.span for part in parts]))

    def _list(self) -> None:
        if self._shards:
            self._in_folder(lambda folder: write_ledger(folder, self._description, self._shards))
        for shard in self._shards[:-UNLISTED_SHARDS]:
            shard.header = None  # Memory must not grow with the run.
        self._listed = len(self._shards)

    def _write(self, folder: Path, span: Span, steps: Array, contents: Contents) -> Shard:
        def confirm() -> None:
            if self._claim.lease.folder() != folder:
                raise LenstapError(f"{folder} was moved")

        path = folder / span.name
        header = write_arrays(path, self._description, contents, self._stage, confirm=confirm)
        return Shard.of(span.name, steps, header)

    def _in_folder(self, work: Callable[[Path], T]) -> T:
        """Do the work where the run is now, and again if the run is moved meanwhile."""
        folder = self._follow()
        try:
            return work(folder)
        except LenstapError:
            if self._follow() == folder:
                raise
        return self._in_folder(work)

    def _follow(self) -> Path:
        with writing(self._folder):
            folder = self._claim.lease.folder()
        if folder != self._folder:
            self.notes.append(f"{self._folder} was moved, and the capture goes on in {folder}")
            self._folder = folder
        return folder


def _level(span: Span) -> int:
    tails, level = span.last - span.first + 1, 0
    while tails >= FAN_IN:
        tails, level = tails // FAN_IN, level + 1
    return level


def _follows(first: Shard, second: Shard) -> bool:
    return (
        first.layout == second.layout
        and first.span.last + 1 == second.span.first
        and first.steps["step"][-1] < second.steps["step"][0]
    )
