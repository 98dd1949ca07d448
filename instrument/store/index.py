"""index.h5: virtual datasets that show plain h5py each array of a run in one piece."""

import io
from typing import Any

import h5py
import numpy as np

from lenstap.core.files import sealed
from lenstap.instrument.store.array_file import writing
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.format import INDEX_FILE, Array, Spec, count_field
from lenstap.instrument.store.hdf5 import LIBVER, create_dataset, set_text

_USUAL_OPEN_FILES = 1000
# Adding to a selection takes time in proportion to its size.
_RANGES_IN_A_GROUP = 128


def write_index(catalog: Catalog) -> str | None:
    """Returns a warning if plain h5py may still not see the whole run."""
    image = io.BytesIO()
    with h5py.File(image, "w", libver=LIBVER) as index:
        set_text(index, "description", catalog.description.to_json())
        names = np.array([shard.name for shard in catalog.shards], "S48")
        index.create_dataset("shards", data=names, fletcher32=bool(len(names)))
        places = np.argsort(catalog.file, kind="stable")
        by_file = np.split(places, np.flatnonzero(np.diff(catalog.file[places])) + 1)
        selections: dict[object, list[Any]] = {}
        for name, spec in catalog.specs.items():
            if (key := (count_field(name), spec.shape)) not in selections:
                bounds = catalog.bounds(name)
                selections[key] = [_select(spec.shape, bounds[p], bounds[p + 1]) for p in by_file]
            _add_virtual(index, catalog, spec, selections[key])
    path = catalog.folder / INDEX_FILE
    with writing(path), sealed(path) as file:
        file.write(image.getbuffer())
    return open_files_warning(catalog)


def open_files_warning(catalog: Catalog) -> str | None:
    if len(catalog.shards) <= _USUAL_OPEN_FILES:
        return None
    return (
        f"{catalog.folder} has {len(catalog.shards):,} shards. lt.load reads them all, but plain "
        "h5py opens each one behind index.h5 and silently gives NaN for those past 'ulimit -n', "
        "which is often 1,024. For h5py, raise that limit or pack the run."
    )


def _add_virtual(index: Any, catalog: Catalog, spec: Spec, selections: list[Any]) -> None:
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_layout(h5py.h5d.VIRTUAL)
    # HDF5 fills in silently for a shard that it cannot open, so the filling must stand out.
    if spec.dtype.names:
        properties.set_fill_value(np.full(1, -1, spec.dtype))
    elif spec.name != "tags":
        properties.set_fill_value(np.array([np.nan], np.float32))
    for shard, groups in zip(catalog.shards, selections, strict=True):
        start = 0
        for rows, count in groups if spec.name in shard.layout else ():
            source = h5py.h5s.create_simple(shard.spec(spec.name).shape)
            if len(groups) > 1:
                _add_rows(source, start, start := start + count, h5py.h5s.SELECT_SET)
            properties.set_virtual(rows, shard.name.encode(), spec.name.encode(), source)
    create_dataset(index, spec, properties)


def _select(shape: tuple[int, ...], starts: Array, stops: Array) -> list[tuple[Any, int]]:
    """A shard's rows in groups, with the size of each. Between its steps lie other ranks'."""
    breaks = starts[1:] != stops[:-1]
    starts, stops = starts[np.r_[True, breaks]], stops[np.r_[breaks, True]]
    groups = []
    for first in range(0, len(starts), _RANGES_IN_A_GROUP):
        part, space = slice(first, first + _RANGES_IN_A_GROUP), h5py.h5s.create_simple(shape)
        space.select_none()
        for start, stop in zip(starts[part].tolist(), stops[part].tolist(), strict=True):
            _add_rows(space, start, stop, h5py.h5s.SELECT_OR)
        groups.append((space, int((stops[part] - starts[part]).sum())))
    return groups


def _add_rows(space: Any, start: int, stop: int, operation: int) -> None:
    rest = space.shape[1:]
    corner, ones = (start, *(0 for _ in rest)), (1,) * (1 + len(rest))
    space.select_hyperslab(corner, ones, block=(stop - start, *rest), op=operation)
