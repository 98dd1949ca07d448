"""A run's folder: what it holds, and who may write to it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from lenstap.core.errors import InputError, warn
from lenstap.core.files import PARTIAL_SUFFIX, sealed
from lenstap.instrument.store.array_file import ArrayFile, writing
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.format import (
    DESCRIPTION_FILE,
    HEAD_FILE,
    INDEX_FILE,
    DamagedRunError,
    Description,
    parse_shard_name,
    shard_name,
)
from lenstap.instrument.store.index import indexed_shards, write_index


def present_shards(folder: Path) -> list[tuple[int, int]]:
    """The rank and number of each sealed shard."""
    names = (path.name for path in folder.glob("shard-*.h5"))
    return sorted(filter(None, map(parse_shard_name, names)))


def expected_shards(folder: Path) -> list[tuple[int, int]]:
    """Also those that are gone: the index lists them, or a later number shows the gap."""
    indexed = set(filter(None, map(parse_shard_name, indexed_shards(folder) or ())))
    present = present_shards(folder)
    last_indexed, expected = dict(sorted(indexed)), indexed | set(present)
    for rank, last in dict(present).items():
        expected |= {(rank, number) for number in range(last_indexed.get(rank, -1) + 1, last)}
    return sorted(expected)


def shard_paths(folder: Path, shards: list[tuple[int, int]]) -> list[Path]:
    return [folder / shard_name(*shard) for shard in shards]


def read_description(folder: Path) -> Description | None:
    """From run.json or, should that be lost, from a shard. None if the folder holds no run."""
    path = folder / DESCRIPTION_FILE
    try:
        return Description.from_json(path.read_bytes(), path)
    except (FileNotFoundError, IsADirectoryError, DamagedRunError):
        pass
    for shard in shard_paths(folder, present_shards(folder)):
        try:
            with ArrayFile(shard) as file:
                return file.description
        except DamagedRunError:
            continue
    return None


def check_destination(folder: Path) -> Description | None:
    """The run that is already there, if any. Anything else is refused."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; a run needs a folder of its own")
    if (description := read_description(folder)) is not None:
        return description
    others = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    # Another rank may have begun the run since the first look.
    if others and (description := read_description(folder)) is None:
        raise InputError(
            f"{folder} holds other files ({', '.join(others[:3])}) and no run; choose a new folder"
        )
    return description


def rebuild_index(folder: Path, description: Description) -> None:
    """From the shards that are present. From then on, the others no longer count as missing."""
    with _turn(folder):
        shards = shard_paths(folder, present_shards(folder))
        write_index(folder, Catalog(description, shards).require_whole())


def discard_shards(folder: Path) -> None:
    """Empty a run. The description stays, so that the folder is still known as a run's."""
    with _turn(folder):
        if _has_writer(folder):
            raise InputError(f"another capture is writing to {folder}")
        # With the last shards first, an interruption leaves a shorter run and no gap.
        for path in (folder / INDEX_FILE, *shard_paths(folder, present_shards(folder))[::-1]):
            path.unlink(missing_ok=True)


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Ranks arrive and leave one at a time."""
    with writing(folder), FileLock(folder / ".folder.lock"):
        yield


def _rank_lock(path: Path) -> BaseFileLock:
    return FileLock(path, timeout=0, thread_local=False)


def _has_writer(folder: Path) -> bool:
    for path in folder.glob(".rank-*.lock"):
        try:
            with _rank_lock(path):
                pass
        except Timeout:
            return True
    return False


class Claim:
    """One rank's sole right to add shards. The system drops it when the process dies."""

    def __init__(self, folder: Path, wanted: Description, rank: int, *, go_on: bool) -> None:
        self.folder, self.rank = folder, rank
        check_destination(folder)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._lock = _rank_lock(folder / f".rank-{rank}.lock")
        with _turn(folder):
            alone = not _has_writer(folder)
            try:
                self._lock.acquire()
            except Timeout:
                raise InputError(f"another capture is writing to {folder}") from None
            try:
                shards = expected_shards(folder)
                self.description = self._describe(wanted, shards, alone, go_on)
            except BaseException:
                self._lock.release()
                raise
            for leftover in folder.glob(
                f".{'' if alone else f'shard-{rank:03d}-'}*{PARTIAL_SUFFIX}"
            ):
                leftover.unlink(missing_ok=True)
        self.shards = shards
        self._number = dict(shards).get(rank, -1)

    def _describe(
        self, wanted: Description, shards: list[tuple[int, int]], alone: bool, go_on: bool
    ) -> Description:
        found = read_description(self.folder)
        if found is None or (alone and not shards):
            return self._begin(wanted)
        # Shards of the other ranks may well be this job's own.
        if not go_on and (found.ranks != wanted.ranks or self.rank in dict(shards)):
            raise InputError(
                f"{self.folder} already holds a run; choose a new folder, or pass append=True or "
                "resume=True"
            )
        if differences := found.differences(wanted):
            raise InputError(f"{self.folder} holds a different run: {'; '.join(differences)}")
        # A run that resumes from a checkpoint has the checkpoint's name for its model.
        if found.model != wanted.model:
            warn(f"{self.folder} began with model {found.model} and goes on with {wanted.model}")
        return found

    def _begin(self, wanted: Description) -> Description:
        description = replace(wanted, id=uuid.uuid4().hex)
        for stale in (INDEX_FILE, HEAD_FILE):
            (self.folder / stale).unlink(missing_ok=True)
        with sealed(self.folder / DESCRIPTION_FILE) as file:
            file.write(description.to_json().encode() + b"\n")
        return description

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For a file that the ranks share."""
        with _turn(self.folder):
            yield

    def next_shard(self) -> Path:
        self._number += 1
        return self.folder / shard_name(self.rank, self._number)

    def release(self, *, index: bool) -> None:
        """The last rank to leave writes the index."""
        try:
            if index:
                with _turn(self.folder):
                    self._lock.release()
                    if not _has_writer(self.folder):
                        shards = shard_paths(self.folder, expected_shards(self.folder))
                        write_index(self.folder, Catalog(self.description, shards).require_whole())
        finally:
            self._lock.release(force=True)
