"""One sealed HDF5 file of checksummed arrays: a shard, a head or a packed run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
import xxhash

from lenstap.core.errors import InputError, LenstapError, first_line
from lenstap.core.files import sealed
from lenstap.instrument.store.direct import DirectWriter, new_stage
from lenstap.instrument.store.format import Array, DamagedRunError, Description
from lenstap.instrument.store.hdf5 import CHECKSUM, Spec, file_type, skeleton, specs_from_json

#: Arrays, each with the consecutive pieces that make it up.
Contents = Mapping[Spec, Iterable[Array]]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk, or any other refusal, into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise LenstapError(
            f"cannot write {path}: {error.strerror or error}. What was stored before is whole."
        ) from error


def write_arrays(
    path: Path, description: Description, contents: Contents, stage: Array | None = None
) -> None:
    *gaps, before_checksums, end = skeleton(tuple(contents), description.to_json()).gaps
    checksums: list[int] = []
    stage = new_stage() if stage is None else stage
    with writing(path), sealed(path) as file, DirectWriter(file.fileno(), stage) as out:
        for gap, (spec, pieces) in zip(gaps, contents.items(), strict=True):
            out.write(np.frombuffer(gap, np.uint8))
            checksums += _write_blocks(out, spec, pieces)
        tail = before_checksums + np.array(checksums, CHECKSUM).tobytes() + end
        out.write(np.frombuffer(tail, np.uint8))


def whole(arrays: Mapping[str, Array]) -> Contents:
    return {Spec(name, array.dtype, array.shape): [array] for name, array in arrays.items()}


def _write_blocks(out: DirectWriter, spec: Spec, pieces: Iterable[Array]) -> list[int]:
    block_bytes, written = spec.block_rows * spec.row_bytes, 0
    checksums, running = [], xxhash.xxh3_64()
    for piece in pieces:
        data = _bytes_of(piece)
        while len(data):
            part, data = np.split(data, [block_bytes - written % block_bytes])
            running.update(part.data)
            out.write(part)
            written += len(part)
            if written % block_bytes == 0 or written == spec.nbytes:
                checksums.append(running.intdigest())
                running.reset()
    if written != spec.nbytes:
        raise RuntimeError(f"{spec.name} came as {written} bytes in place of {spec.nbytes}")
    return checksums


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class ArrayFile:
    """An open file. Every row that it hands out has passed its checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_block: dict[str, tuple[int, Array]] = {}
        self._datasets: dict[str, Any] = {}
        with self._reading("its header"):
            self._file = h5py.File(path, "r", locking=False)
            self.description = Description.from_json(self._file.attrs["description"], path)
            specs = specs_from_json(self._file.attrs["arrays"])
            self.specs = {spec.name: spec for spec in specs}
            ends = np.cumsum([spec.n_blocks for spec in specs])
            checksums = np.split(self._file["checksums"][()], ends[:-1])
            self._checksums = dict(zip(self.specs, checksums, strict=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._datasets.clear()
        self._last_block.clear()
        self._file.close()

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        spec = self.specs[name]
        empty = np.empty((0, *spec.shape[1:]), spec.dtype)
        return np.concatenate([empty, *self.pieces(name, start, stop)])

    def pieces(self, name: str, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """The rows from `start` to `stop`, a block at a time."""
        spec = self.specs[name]
        stop = spec.shape[0] if stop is None else stop
        while start < stop:
            number, skipped = divmod(start, spec.block_rows)
            yield self.block(name, number)[skipped : skipped + stop - start]
            start += spec.block_rows - skipped

    def block(self, name: str, number: int) -> Array:
        # Steps of a few tokens read the same block many times over.
        if self._last_block.get(name, (None,))[0] != number:
            self._last_block[name] = number, self._read_block(self.specs[name], number)
        return self._last_block[name][1]

    def verify(self) -> None:
        for spec in self.specs.values():
            for number in range(spec.n_blocks):
                self._read_block(spec, number)

    def _read_block(self, spec: Spec, number: int) -> Array:
        start = number * spec.block_rows
        shape = (min(spec.block_rows, spec.shape[0] - start), *spec.shape[1:])
        with self._reading(spec.name):
            if spec.name not in self._datasets:
                self._datasets[spec.name] = h5py.h5d.open(self._file.id, spec.name.encode())
            dataset, block = self._datasets[spec.name], np.empty(shape, spec.dtype)
            rows = dataset.get_space()
            rows.select_hyperslab((start, 0)[: len(shape)], shape)
            dataset.read(h5py.h5s.create_simple(shape), rows, block, file_type(spec.dtype))
            expected = int(self._checksums[spec.name][number])
        if xxhash.xxh3_64_intdigest(_bytes_of(block).data) != expected:
            raise DamagedRunError(
                f"{self.path} is damaged: rows {start} to {start + shape[0] - 1} of {spec.name} "
                "fail their checksum"
            )
        return block

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except FileNotFoundError as error:
            raise DamagedRunError(f"{self.path} is missing") from error
        except PermissionError as error:
            raise InputError(f"cannot read {self.path}: permission denied") from error
        except (OSError, RuntimeError, LookupError, ValueError, TypeError) as error:
            raise DamagedRunError(
                f"{self.path} is damaged, or is not lenstap's: cannot read {what} "
                f"({first_line(error)})"
            ) from error
