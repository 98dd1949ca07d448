"""One rank's sole right to write to a run, where locks may be missing or hold within one node.

The holder says in `.rank-R.lock` who it is, and says so again every few seconds. Whoever finds a
holder that cannot be shown to be dead watches that file for a while. Where there are locks, it also
locks the empty `.rank-R.flock`: on an SMB share, nobody else could read a file that is locked.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lenstap.core.errors import InputError, LenstapError, warn

RENEW_SECONDS, EXPIRY_SECONDS = 2.0, 20.0
# Nodes' clocks are trusted to agree this far, and no further.
_CLOCK_ERROR_SECONDS = 300
_CLOSING_SECONDS = 120
_RECORD_BYTES = 512
_held: dict[str, "Lease"] = {}


class LeaseHolder(NamedTuple):
    token: str
    host: str
    #: Containers on one host have process ids of their own.
    namespace: str
    pid: int
    renewed_ns: int
    #: The id of the run that it writes, once that is settled.
    run: str = ""
    #: It will seal nothing more.
    leaving: bool = False

    @property
    def is_overdue(self) -> bool:
        """By this node's clock, so only for choices that are harmless when wrong."""
        return (time.time_ns() - self.renewed_ns) / 1e9 > EXPIRY_SECONDS


def leases_in(folder: Path) -> list[Path]:
    return list(folder.glob(".rank-*.lock"))


def other_holders(folder: Path, own: "Lease | None" = None) -> list[LeaseHolder]:
    """Those that may be alive, as far as can be told without waiting."""
    found = ((path, _read(path)) for path in leases_in(folder))
    return [
        holder
        for path, holder in found
        if holder and _may_live(path, holder) and (own is None or holder.token != own.token)
    ]


def require_idle(paths: Iterable[Path]) -> None:
    """Refuse if any of these leases is being renewed. Takes `EXPIRY_SECONDS` at the most."""
    watched = {path: holder for path in paths if (holder := _read(path))}
    watched = {path: holder for path, holder in watched.items() if _may_live(path, holder)}
    for path, holder in watched.items():
        if holder.token in _held:
            raise _taken(path, holder)
    if watched:
        path, holder = next(iter(watched.items()))
        warn(
            f"{path.parent} was last written by process {holder.pid} on {holder.host}; waiting up "
            f"to {EXPIRY_SECONDS:.0f} s to see whether it still runs"
        )
    deadline = time.monotonic() + EXPIRY_SECONDS
    while watched and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 10)
        for path, holder in list(watched.items()):
            if (now := _read(path)) is None or not _may_live(path, now):
                del watched[path]
            elif now != holder:
                raise _taken(path, now)


class Lease:
    def __init__(self, folder: Path, rank: int) -> None:
        self._path, self.token = folder / f".rank-{rank}.lock", secrets.token_hex(8)
        self._holder = LeaseHolder(self.token, socket.gethostname(), _namespace(), os.getpid(), 0)
        self._guard, self._released = threading.RLock(), threading.Event()
        #: Set once its capture is closing, which Ctrl-C leaves to go on in the background.
        self.is_ending = False
        self._await_ending()
        self._descriptor = os.open(_lock_beside(self._path), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if _is_locked(self._descriptor):
                raise _taken(self._path, _read(self._path))
            require_idle([self._path])
            _held[self.token] = self
            self._path.touch()
            self._write()
        except BaseException:
            self._close()
            raise
        threading.Thread(target=self._keep, name="lenstap-lease", daemon=True).start()

    def folder(self) -> Path:
        """Where the run is now. Raises if this is no longer its writer, so ask at each write."""
        with self._guard:
            if not self._is_at(self._path):
                moved = self._path
                with suppress(OSError):  # Linux knows where an open file has gone.
                    moved = (
                        Path(f"/proc/self/fd/{self._descriptor}").readlink().with_name(moved.name)
                    )
                if not self._is_at(moved):
                    raise LenstapError(
                        f"{self._path.parent} was removed, moved or taken over by another capture, "
                        "so this one writes no more. What it stored before is whole."
                    )
                self._path = moved
            return self._path.parent

    def declare(self, *, run: str, leaving: bool = False) -> None:
        with self._guard:
            self.folder()
            self._holder = self._holder._replace(run=run, leaving=leaving)
            self._write()

    def release(self) -> None:
        with self._guard:
            if not self._released.is_set():
                try:
                    with suppress(OSError, LenstapError):
                        self.folder()
                        os.truncate(self._path, 0)
                finally:
                    self._close()

    def _await_ending(self) -> None:
        for other in list(_held.values()):
            if other.is_ending and other._holds(self._path):
                warn(f"waiting up to {_CLOSING_SECONDS} s for an interrupted capture to close")
                other._released.wait(_CLOSING_SECONDS)

    def _holds(self, path: Path) -> bool:
        """Whether the lock there is this one's, and not a copy or a new folder's of that name."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._descriptor), _lock_beside(path).stat())
        return False

    def _is_at(self, path: Path) -> bool:
        return (holder := _read(path)) is not None and holder.token == self.token

    def _write(self) -> None:
        record = json.dumps(self._holder._replace(renewed_ns=time.time_ns())._asdict())
        # In place and of one size, so that nobody finds it empty. On NFS, closing sends it.
        with self._path.open("r+b", buffering=0) as file:
            file.write(record.encode().ljust(_RECORD_BYTES))

    def _keep(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            # The next write finds the same fault, and can tell the user.
            with self._guard, suppress(OSError, LenstapError):
                if not self._released.is_set():
                    self.folder()
                    self._write()

    def _close(self) -> None:
        _held.pop(self.token, None)
        os.close(self._descriptor)
        self._released.set()


def _forget_after_fork() -> None:
    """Or a DataLoader's worker would keep the lock after the writer has gone."""
    while _held:
        os.close(_held.popitem()[1]._descriptor)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_after_fork)


def _lock_beside(path: Path) -> Path:
    return path.with_suffix(".flock")


def _is_locked(descriptor: int) -> bool:
    """Takes the lock if it is free. A file system without locks says nothing."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def _read(path: Path) -> LeaseHolder | None:
    try:
        return LeaseHolder(**json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def _may_live(path: Path, holder: LeaseHolder) -> bool:
    if (holder.host, holder.namespace) != (socket.gethostname(), _namespace()):
        return (time.time_ns() - holder.renewed_ns) / 1e9 < EXPIRY_SECONDS + _CLOCK_ERROR_SECONDS
    if holder.pid == os.getpid():  # A copy of the folder has a copy of the record.
        return (lease := _held.get(holder.token)) is not None and lease._holds(path)
    if sys.platform != "win32":
        try:
            os.kill(holder.pid, 0)
        except OSError as error:
            return isinstance(error, PermissionError)
    return True


def _namespace() -> str:
    try:
        return str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return ""


def _taken(path: Path, holder: LeaseHolder | None) -> InputError:
    who = "" if holder is None else f" (process {holder.pid} on {holder.host})"
    return InputError(f"another capture is writing to {path.parent}{who}")
