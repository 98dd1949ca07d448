"""One sealed HDF5 file of checksummed arrays: a shard, a ledger, a head or a packed run.

HDF5 lays out and parses the metadata. The arrays go through ordinary file I/O.
"""

import errno
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
import xxhash

from lenstap.core.errors import InputError, LenstapError, first_line
from lenstap.core.files import sealed
from lenstap.instrument.store.direct import DirectWriter, new_stage
from lenstap.instrument.store.format import (
    Array,
    DamagedRunError,
    Description,
    Spec,
    specs_from_json,
)
from lenstap.instrument.store.hdf5 import CHECKSUM, skeleton

#: Arrays, each with the consecutive pieces that make it up.
Contents = Mapping[Spec, Iterable[Array]]
#: What is read or hashed at a time: enough to hide Python, and little enough to stay in the cache.
PIECE_BYTES = 1 << 20


class MissingFileError(DamagedRunError):
    """The file is not there, or another node has removed it since it was opened."""


@dataclass(eq=False)
class Header:
    """What HDF5 says of a file. With it, the file can be opened again without HDF5."""

    description: Description
    specs: dict[str, Spec]
    #: The checksum of the checksums, which tells this file from any other.
    digest: int = 0
    #: Where the arrays begin, as far as that has been asked.
    offsets: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        counts = [spec.n_blocks(self.description.block_bytes) for spec in self.specs.values()]
        *firsts, self.n_blocks = accumulate(counts, initial=0)
        self.first_block = dict(zip(self.specs, firsts, strict=True))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk, or any other refusal, into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise LenstapError(
            f"cannot write {path}: {error.strerror or error}. What was stored before is whole."
        ) from error


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Tell damage, which lies in the file, from a refusal by the system, which shows none."""
    try:
        yield
    except LenstapError:
        raise
    except (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError) as error:
        code = getattr(error, "errno", None)
        if code in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            raise MissingFileError(f"{path} is missing") from error
        if isinstance(error, PermissionError):
            raise InputError(f"cannot read {path}: permission denied") from error
        if isinstance(error, OSError) and code not in (None, errno.EISDIR, errno.EINVAL):
            hint = "; raise 'ulimit -n'" if code == errno.EMFILE else ""
            raise LenstapError(
                f"cannot read {path} at present: {error.strerror}{hint}. This shows no damage."
            ) from error
        raise DamagedRunError(
            f"{path} is damaged, or is not lenstap's: cannot read {what} ({first_line(error)})"
        ) from error


def write_arrays(
    path: Path,
    description: Description,
    contents: Contents,
    stage: Array | None = None,
    *,
    replace: bool = False,
    confirm: Callable[[], object] = lambda: None,
) -> Header:
    """`confirm` may raise, once the data is written and before the file gets its name."""
    header = Header(description, {spec.name: spec for spec in contents})
    has_digest = description.version > 1
    *gaps, before_checksums, end = skeleton(
        tuple(contents), header.n_blocks + has_digest, description.to_json()
    )
    checksums, offset = bytearray(), 0
    with (
        writing(path),
        sealed(path, replace=replace) as file,
        DirectWriter(file.fileno(), new_stage() if stage is None else stage) as out,
    ):
        for gap, (spec, pieces) in zip(gaps, contents.items(), strict=True):
            out.write(np.frombuffer(gap, np.uint8))
            checksums += _write_blocks(out, spec, pieces, description.block_bytes)
            header.offsets[spec.name] = offset + len(gap)
            offset += len(gap) + spec.nbytes
        header.offsets["checksums"] = offset + len(before_checksums)
        header.digest = xxhash.xxh3_64_intdigest(checksums)
        if has_digest:
            checksums += header.digest.to_bytes(CHECKSUM.itemsize, "little")
        out.write(np.frombuffer(before_checksums + checksums + end, np.uint8))
        confirm()
    return header


def whole(arrays: Mapping[str, Array]) -> Contents:
    return {Spec(name, array.dtype, array.shape): [array] for name, array in arrays.items()}


def _write_blocks(out: DirectWriter, spec: Spec, pieces: Iterable[Array], limit: int) -> bytes:
    """Returns the blocks' checksums."""
    size, written = spec.block_rows(limit) * spec.row_bytes, 0
    checksums, begun = bytearray(), bytearray()
    for piece in pieces:
        data = _bytes_of(piece)
        while len(data):
            if begun or len(data) < size:  # A block that lies across pieces.
                part = data[: size - len(begun)]
                begun += part.data
                if len(begun) == size:
                    checksums += _checksums(memoryview(bytes(begun)), size)
                    begun.clear()
            else:
                part = data[: min(len(data), max(size, PIECE_BYTES)) // size * size]
                checksums += _checksums(part.data, size)
            out.write(part)
            data, written = data[len(part) :], written + len(part)
    if written != spec.nbytes:
        raise RuntimeError(f"{spec.name} came as {written} bytes in place of {spec.nbytes}")
    return bytes(checksums + _checksums(memoryview(begun), size))


def _checksums(data: memoryview, size: int) -> bytes:
    of = xxhash.xxh3_64_intdigest
    return np.array(
        [of(data[at : at + size]) for at in range(0, len(data), size)], CHECKSUM
    ).tobytes()


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class ArrayFile:
    """An open file. Every row that it hands out has passed its checksum."""

    def __init__(self, path: Path, known: Header | None = None) -> None:
        self.path = path
        self._hdf5: Any = None
        self._last_block: dict[str, tuple[int, Array]] = {}
        with reading(path, "its header"):
            self._file = path.open("rb", buffering=0)
            try:
                if known is not None and self._is(known):
                    self.header = known
                else:
                    self._read_header()
            except BaseException:
                self.close()
                raise
        self.description, self.specs = self.header.description, self.header.specs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._last_block.clear()
        if self._hdf5 is not None:
            self._hdf5.close()
        self._file.close()

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        spec = self.specs[name]
        stop = spec.shape[0] if stop is None else stop
        rows = spec.block_rows(self.description.block_bytes)
        first, end = start // rows, -(-stop // rows)
        wanted = slice(start - first * rows, stop - first * rows)
        if end != first + 1:
            return self._read_blocks(spec, first, end)[wanted]
        # Steps of a few tokens read the same block many times over.
        if self._last_block.get(name, (None,))[0] != first:
            self._last_block[name] = first, self._read_blocks(spec, first, end)
        return self._last_block[name][1][wanted].copy()

    def read_into(self, name: str, start: int, stop: int, space: Array) -> int | None:
        """Read the rows' blocks straight into `space`, if they fit. Returns where the rows are."""
        spec = self.specs[name]
        rows = spec.block_rows(self.description.block_bytes)
        first, end = start // rows, -(-stop // rows)
        if space.dtype != spec.dtype or len(space) < (end - first) * rows:
            return None
        self._read_blocks(spec, first, end, space)
        return start - first * rows

    def pieces(self, name: str) -> Iterator[Array]:
        spec = self.specs[name]
        rows = spec.block_rows(PIECE_BYTES)
        for start in range(0, spec.shape[0], rows):
            yield self.read(name, start, min(start + rows, spec.shape[0]))

    def verify(self) -> None:
        for name in self.specs:
            for _ in self.pieces(name):
                pass
        with reading(self.path, "its checksums"):
            if self._digest_of_checksums(self.header) != self.header.digest:
                raise DamagedRunError(f"{self.path} is damaged: its checksums fail their own")

    def _read_header(self) -> None:
        attributes = self._metadata().attrs
        description = Description.from_json(attributes["description"], self.path)
        self.header = Header(description, specs_from_json(attributes["arrays"]))
        self._offset("checksums")
        self.header.digest = self._digest(self.header)

    def _is(self, known: Header) -> bool:
        try:
            return self._digest(known) == known.digest
        except DamagedRunError:
            return False

    def _digest(self, header: Header) -> int:
        if header.description.version == 1:
            return self._digest_of_checksums(header)
        return int(self._stored_checksums(header, header.n_blocks, 1)[0])

    def _digest_of_checksums(self, header: Header) -> int:
        checksums = self._stored_checksums(header, 0, header.n_blocks)
        return xxhash.xxh3_64_intdigest(checksums.tobytes())

    def _stored_checksums(self, header: Header, first: int, count: int) -> Array:
        offset = header.offsets["checksums"] + first * CHECKSUM.itemsize
        return self._fill(np.empty(count, CHECKSUM), offset)

    def _read_blocks(self, spec: Spec, first: int, end: int, space: Array | None = None) -> Array:
        rows = spec.block_rows(self.description.block_bytes)
        start, stop = first * rows, min(end * rows, spec.shape[0])
        shape = (stop - start, *spec.shape[1:])
        values = np.empty(shape, spec.dtype) if space is None else space[: shape[0]]
        if start == stop:
            return values
        with reading(self.path, spec.name):
            self._fill(values, self._offset(spec.name) + start * spec.row_bytes)
            number = self.header.first_block[spec.name] + first
            expected = self._stored_checksums(self.header, number, end - first)
        found = _checksums(_bytes_of(values).data, rows * spec.row_bytes)
        if found != expected.tobytes():
            start += rows * int(np.argmax(np.frombuffer(found, CHECKSUM) != expected))
            raise DamagedRunError(
                f"{self.path} is damaged: rows {start} to {min(start + rows, stop) - 1} of "
                f"{spec.name} fail their checksum"
            )
        return values

    def _fill(self, values: Array, offset: int) -> Array:
        left = _bytes_of(values).data
        self._file.seek(offset)
        while len(left):
            if not (count := self._file.readinto(left)):
                raise DamagedRunError(f"{self.path} is damaged: it ends too soon")
            left = left[count:]
        return values

    def _offset(self, name: str) -> int:
        offsets = self.header.offsets
        if name not in offsets:
            offsets[name] = int(h5py.h5d.open(self._metadata().id, name.encode()).get_offset())
        return offsets[name]

    def _metadata(self) -> Any:
        # Given a path, HDF5 would refuse a file that the user holds open with other lock settings.
        if self._hdf5 is None:
            self._hdf5 = h5py.File(self._file, "r")
        return self._hdf5
