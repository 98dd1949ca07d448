"""Showing a stored run to observers, exactly as a watch would have."""

import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.observer import Batch, Observer, Source
from lenstap.instrument.store.array_file import ArrayFile
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.format import Array, rows_per_step, state_array
from lenstap.instrument.store.tensors import to_tensor
from lenstap.instrument.store.unembedding import read_head


def feed(
    catalog: Catalog,
    observers: Sequence[Observer],
    *,
    places: Array,
    states: Iterable[int],
    head_file: Path | None,
    device: str | torch.device,
) -> None:
    """The steps at these places of the catalog, one in memory at a time."""
    if not observers or not all(isinstance(observer, Observer) for observer in observers):
        raise InputError(f"feed needs observers, such as lt.Identity(); got {observers!r}")
    about, reader = catalog.description, _StepReader(catalog, torch.device(device))
    head = None if head_file is None else read_head(head_file, reader.device)
    source = Source(about.model, about.n_layers, about.d_model, tuple(states), head=head)
    with ExitStack() as stack, torch.no_grad(), torch.autocast(reader.device.type, enabled=False):
        for observer in observers:
            observer.start(source)
            stack.callback(observer.close)
        for place, file in catalog.walk(places):
            # All of it is read first, so that no observer sees a part of a damaged step.
            batch = reader.batch(file, place)
            hidden = [reader.rows(file, place, state_array(state)) for state in source.states]
            for observer in observers:
                observer.begin_step(batch)
            for state, values in zip(source.states, map(reader.tensor, hidden), strict=True):
                for observer in observers:
                    observer.update(state, values, batch)
            for observer in observers:
                observer.end_step(batch, True)


class _StepReader:
    def __init__(self, catalog: Catalog, device: torch.device) -> None:
        self._steps, self.device = catalog.steps, device
        self._starts = {name: catalog.starts(name) for name in ("tokens", "tags", "embeddings")}

    def rows(self, file: ArrayFile, place: int, name: str) -> Array:
        start = int(self._starts.get(name, self._starts["tokens"])[place])
        return file.read(name, start, start + int(rows_per_step(self._steps[[place]], name)[0]))

    def tensor(self, values: Array) -> Tensor:
        return to_tensor(values).to(self.device)

    def batch(self, file: ArrayFile, place: int) -> Batch:
        step, tokens = self._steps[place], self.rows(file, place, "tokens")
        embedding = None
        if step["n_embeddings"]:
            embedding = self.tensor(self.rows(file, place, "embeddings")[tokens["embedding"]])
        tags = json.loads(self.rows(file, place, "tags").tobytes())
        row, position, token_id, sequence = (
            self.tensor(tokens[name].astype(np.int64))
            for name in ("row", "position", "token_id", "sequence")
        )
        return Batch(
            step=int(step["step"]),
            training=bool(step["training"]),
            n_rows=int(step["n_rows"]),
            row=row,
            position=position,
            token_id=token_id,
            sequence=sequence,
            embedding=embedding,
            tags={name: tuple(values) for name, values in tags.items()},
        )
