"""index.h5: virtual datasets that show plain h5py each array of a run in one piece."""

import io
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lenstap.core.files import sealed
from lenstap.instrument.store.array_file import writing
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.format import INDEX_FILE, STEP, TOKEN, Array, rows_per_step
from lenstap.instrument.store.hdf5 import LIBVER, Spec, create_dataset, set_text


def write_index(folder: Path, catalog: Catalog) -> None:
    image = io.BytesIO()
    with h5py.File(image, "w", libver=LIBVER) as index:
        set_text(index, "description", catalog.description.to_json())
        names = np.array([path.name for path in catalog.paths], "S32")
        index.create_dataset("shards", data=names, fletcher32=bool(len(names)))
        places = np.argsort(catalog.file, kind="stable")
        by_file = np.split(places, np.flatnonzero(np.diff(catalog.file[places])) + 1)
        for name in catalog.names:
            _add_virtual(index, catalog, catalog.spec(name), by_file)
    with writing(folder / INDEX_FILE), sealed(folder / INDEX_FILE) as file:
        file.write(image.getbuffer())


def indexed_shards(folder: Path) -> list[str] | None:
    """The shards that the index was built from, or None if it cannot be read."""
    try:
        with h5py.File(folder / INDEX_FILE, "r", locking=False) as index:
            return [name.decode() for name in index["shards"][()]]
    except (OSError, RuntimeError, KeyError, ValueError):
        return None


def _add_virtual(index: Any, catalog: Catalog, spec: Spec, by_file: list[Array]) -> None:
    counts = rows_per_step(catalog.steps, spec.name)
    ends = np.cumsum(counts)
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_layout(h5py.h5d.VIRTUAL)
    # HDF5 fills in silently for a shard that it cannot open, so the filling must stand out.
    if spec.dtype in (STEP, TOKEN):
        properties.set_fill_value(np.full(1, -1, spec.dtype))
    elif spec.name != "tags":
        properties.set_fill_value(np.array([np.nan], np.float32))
    for path, specs, places in zip(catalog.paths, catalog.specs, by_file, strict=True):
        if spec.name in specs:
            rows = _select(spec.shape, ends[places] - counts[places], ends[places])
            source = h5py.h5s.create_simple(specs[spec.name].shape)
            properties.set_virtual(rows, path.name.encode(), spec.name.encode(), source)
    create_dataset(index, spec, properties)


def _select(shape: tuple[int, ...], starts: Array, stops: Array) -> Any:
    """A shard's rows. Between its steps lie those of other ranks."""
    space = h5py.h5s.create_simple(shape)
    space.select_none()
    breaks = starts[1:] != stops[:-1]
    ones = (1,) * len(shape)
    for start, stop in zip(starts[np.r_[True, breaks]], stops[np.r_[breaks, True]], strict=True):
        corner, block = (start, 0)[: len(shape)], (stop - start, *shape[1:])
        space.select_hyperslab(corner, ones, block=block, op=h5py.h5s.SELECT_OR)
    return space
