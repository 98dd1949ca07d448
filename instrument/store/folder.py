"""Beginning, joining, leaving and emptying a run's folder. No rank ever waits for another."""

import hashlib
import uuid
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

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
    Span,
)
from lenstap.instrument.store.index import write_index
from lenstap.instrument.store.lease import Lease, leases_in, other_holders, require_idle
from lenstap.instrument.store.open_shard import require_same_run
from lenstap.instrument.store.shards import (
    Shard,
    check_destination,
    indexed_shards,
    ledger_name,
    ledgers_among,
    list_folder,
    read_description,
    spans_of,
    survey,
    write_ledger,
)


def rebuild_index(folder: Path, description: Description) -> None:
    """From the shards that are present. From then on, the others no longer count as missing.

    Refused beside a writer, which merges shards away and keeps its own ledger.
    """
    require_same_run(folder, description)
    require_idle(leases_in(folder))
    dead = other_holders(folder)
    shards, damage = [], {}
    for span in spans_of(list_folder(folder)):
        try:
            shards.append(Shard.read(folder / span.name, description))
        except DamagedRunError as error:
            damage[span.name] = str(error)
    if set(other_holders(folder)) - set(dead):  # A writer began while the shards were read.
        require_idle(leases_in(folder))
    write_index(Catalog(folder, description, shards, damage).require_whole())
    stale = set(ledgers_among(list_folder(folder)))
    for rank, own in groupby(shards, lambda shard: shard.span.rank):
        write_ledger(folder, description, list(own))
        stale.discard(ledger_name(rank))
    for name in stale:
        (folder / name).unlink(missing_ok=True)


def discard_shards(folder: Path) -> None:
    """Empty a run. A description stays, so that the folder is still known as a run's."""
    with writing(folder):
        require_idle(locks := leases_in(folder))
        for path in locks:
            path.write_bytes(b"")
        lease = Lease(folder, 0)
        try:
            names, description = list_folder(folder), read_description(folder)
            # With the last shards first, an interruption leaves a shorter run and no gap.
            shards = sorted(filter(None, map(Span.parse, names)), key=lambda s: (-s.last, s.first))
            merged = set(spans_of(names))
            ordered = [s.name for s in sorted(shards, key=merged.__contains__)]
            for name in (INDEX_FILE, *ledgers_among(names), *ordered):
                (folder / name).unlink(missing_ok=True)
            if description is not None:
                _describe(folder, replace(description, id=uuid.uuid4().hex), replace=True)
        finally:
            lease.release()


def _describe(folder: Path, description: Description, *, replace: bool) -> None:
    with sealed(folder / DESCRIPTION_FILE, replace=replace) as file:
        file.write(description.to_json().encode() + b"\n")


class Claim:
    """One rank's place in a run: the lease, the run's description, and the rank's shards so far."""

    def __init__(self, folder: Path, wanted: Description, rank: int, *, go_on: bool) -> None:
        self.rank = rank
        check_destination(folder)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self.lease = Lease(folder, rank)
            try:
                self.description = self._join(folder, wanted, go_on)
                self.lease.declare(run=self.description.id)
                self.shards, damage = survey(folder, self.description, rank)
                Catalog(folder, self.description, self.shards, damage).require_whole()
                self._tidy(folder)
            except BaseException:
                self.lease.release()
                raise

    def leave(self) -> str | None:
        """The last rank to leave writes the index. Returns what to tell the user of it."""
        self.lease.declare(run=self.description.id, leaving=True)
        folder = self.lease.folder()
        # A rank that is wrongly taken for dead writes the index again when it leaves.
        if any(not (h.leaving or h.is_overdue) for h in other_holders(folder, self.lease)):
            return None
        try:
            catalog = Catalog(folder, self.description, *survey(folder, self.description))
            return write_index(catalog.require_whole())
        except DamagedRunError as error:
            return f"the new steps are stored, but the index was not rebuilt: {error}"

    def _join(self, folder: Path, wanted: Description, go_on: bool) -> Description:
        if (found := read_description(folder)) is None:
            with suppress(FileExistsError):  # Of ranks that arrive together, one wins.
                return self._begin(folder, replace(wanted, id=uuid.uuid4().hex), replace=False)
            if (found := read_description(folder)) is None:
                raise InputError(f"{folder / DESCRIPTION_FILE} is not a run's; choose a new folder")
        # In this order, since a rank seals its last shard before it lets go of its lease.
        is_in_use = any(holder.run == found.id for holder in other_holders(folder, self.lease))
        names = list_folder(folder)
        ranks = {span.rank for span in spans_of([*names, *(indexed_shards(folder, found) or ())])}
        if not (is_in_use or ranks or ledgers_among(names)):
            # Ranks that find the same empty run give the new one the same id.
            new_id = hashlib.sha256((found.id + wanted.to_json()).encode()).hexdigest()[:32]
            return self._begin(folder, replace(wanted, id=new_id), replace=True)
        if self.rank not in ranks and read_description(folder) != found:
            return self._join(folder, wanted, go_on)  # Another rank has just begun it afresh.
        # Shards of the other ranks may well be this job's own.
        if not go_on and (found.ranks != wanted.ranks or self.rank in ranks):
            raise InputError(
                f"{folder} already holds a run; choose a new folder, or pass append=True or "
                "resume=True"
            )
        if differences := found.differences(wanted):
            raise InputError(f"{folder} holds a different run: {'; '.join(differences)}")
        # A run that resumes from a checkpoint has the checkpoint's name for its model.
        if found.model != wanted.model:
            warn(f"{folder} began with model {found.model} and goes on with {wanted.model}")
        return found

    def _begin(self, folder: Path, description: Description, *, replace: bool) -> Description:
        # First, so that a rank that reads this description also finds it in use.
        self.lease.declare(run=description.id)
        if replace:
            for stale in (INDEX_FILE, HEAD_FILE):
                (folder / stale).unlink(missing_ok=True)
        _describe(folder, description, replace=replace)
        return description

    def _tidy(self, folder: Path) -> None:
        """Remove what a kill left: unfinished files, and the parts of a finished merge."""
        names = list_folder(folder)
        is_alone = not other_holders(folder, self.lease)
        own = (f".shard-{self.rank:03d}-", f".{ledger_name(self.rank)}")
        for name in names:
            if name.endswith(PARTIAL_SUFFIX) and name.startswith("." if is_alone else own):
                (folder / name).unlink(missing_ok=True)
        current = {shard.span for shard in self.shards}
        parts = [
            s for s in map(Span.parse, names) if s and s.rank == self.rank and s not in current
        ]
        for merged in current if parts else ():
            if covered := list(filter(merged.covers, parts)):
                with ArrayFile(folder / merged.name) as file:
                    file.verify()
                remove_merged(folder, covered)


def remove_merged(folder: Path, parts: list[Span]) -> None:
    """The index goes first, since plain h5py would read NaN through it in place of the parts."""
    for name in (INDEX_FILE, *(span.name for span in parts)):
        (folder / name).unlink(missing_ok=True)
