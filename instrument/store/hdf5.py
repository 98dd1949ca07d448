"""HDF5 metadata, laid out in memory. HDF5 crashes the process when a write of its own fails."""

import io
from functools import cache, lru_cache
from typing import Any

import h5py
import numpy as np

from lenstap.instrument.store.format import BFLOAT16, Spec, specs_to_json

#: Readable since HDF5 1.10, and with a checksum on every piece of metadata.
LIBVER = ("v110", "v110")
CHECKSUM = np.dtype("<u8")


@cache
def file_type(dtype: np.dtype[Any]) -> Any:
    """bfloat16 is declared as the float that it is, so plain h5py reads true values."""
    if dtype != BFLOAT16:
        return h5py.h5t.py_create(dtype, logical=True)
    bfloat16 = h5py.h5t.IEEE_F32LE.copy()
    bfloat16.set_fields(15, 7, 8, 0, 7)
    bfloat16.set_precision(16)
    bfloat16.set_size(2)
    return bfloat16


def create_dataset(file: Any, spec: Spec, properties: Any) -> Any:
    group, _, leaf = spec.name.rpartition("/")
    parent = file.require_group(group) if group else file
    space = h5py.h5s.create_simple(spec.shape)
    properties.set_obj_track_times(False)
    return h5py.h5d.create(parent.id, leaf.encode(), file_type(spec.dtype), space, properties)


def set_text(file: Any, name: str, text: str) -> None:
    # A string of fixed length lies inside the checksummed metadata; one of any length would not.
    file.attrs[name] = np.bytes_(text.encode("ascii"))


@lru_cache(maxsize=16)
def skeleton(specs: tuple[Spec, ...], n_checksums: int, description: str) -> tuple[bytes, ...]:
    """An HDF5 file without its arrays: the bytes before each, before `checksums`, and after it."""
    checksums = Spec("checksums", CHECKSUM, (n_checksums,))
    image, holes = _SparseFile(), []
    with h5py.File(image, "w", libver=LIBVER) as file:
        set_text(file, "description", description)
        set_text(file, "arrays", specs_to_json(specs))
        for spec in (*specs, checksums):
            properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            holes.append((create_dataset(file, spec, properties).get_offset(), spec.nbytes))
    gaps, end = [], 0
    for offset, size in holes:
        start = offset if size else end
        if start < end:
            raise RuntimeError(f"HDF5 {h5py.version.hdf5_version} placed the arrays out of order")
        gaps.append(image.contents(end, start))
        end = start + size
    return (*gaps, image.contents(end, max(end, image.size)))


class _SparseFile(io.RawIOBase):
    """A sparse file in memory."""

    def __init__(self) -> None:
        self.size = self._position = 0
        self._writes: list[tuple[int, bytes]] = []

    def contents(self, start: int, stop: int) -> bytes:
        contents = bytearray(stop - start)
        for offset, data in self._writes:
            low, high = max(start, offset), min(stop, offset + len(data))
            if low < high:
                contents[low - start : high - start] = data[low - offset : high - offset]
        return bytes(contents)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        self._writes.append((self._position, bytes(data)))
        self.size = max(self.size, self.seek(len(data), io.SEEK_CUR))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        buffer[:] = self.contents(self._position, self.seek(len(buffer), io.SEEK_CUR))
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size
