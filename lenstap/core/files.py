"""Writing a file so that it is either whole or absent."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
_UNSUPPORTED = (errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextmanager
def sealed(path: Path, *, replace: bool = True) -> Iterator[BinaryIO]:
    """Write under a temporary name, sync, and rename.

    Without `replace`, a file that has the name by then stays, and FileExistsError is raised.
    """
    # Random, since processes on two nodes can have one id.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    with _synced(path.parent):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if replace or not _link(partial, path):
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _link(partial: Path, path: Path) -> bool:
    """Take a free name, atomically on NFS too. False if the file system has no links."""
    try:
        os.link(partial, path)
    except FileExistsError:
        if not partial.samefile(path):  # NFS may send a request twice.
            raise
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if path.exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        return False
    return True


@contextmanager
def _synced(folder: Path) -> Iterator[None]:
    """A new name lasts through a power cut only once its folder is synced."""
    if os.name != "posix":
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    finally:
        os.close(descriptor)
