"""Showing a stored run to observers, exactly as a watch would have."""

import json
from collections.abc import Collection, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.forwarding import Forwarding
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.observer import Batch, NamedSite, Observer, Source
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.format import Array, Key, array_name
from lenstap.instrument.store.open_shard import OpenShard
from lenstap.instrument.store.tensors import to_tensor


def feed(
    catalog: Catalog,
    observers: Sequence[Observer],
    *,
    places: Array,
    keys: Collection[Key],
    head: Unembedding | None,
    device: torch.device,
) -> None:
    """The steps at these places of the catalog, one in memory at a time."""
    if not observers or not all(isinstance(observer, Observer) for observer in observers):
        raise InputError(f"feed needs observers, such as lt.Identity(); got {observers!r}")
    about, reader, audience = (
        catalog.description,
        _StepReader(catalog, device),
        Forwarding(*observers),
    )
    states = tuple(state for state in about.states if state in keys)
    named = tuple(NamedSite(*site) for site in about.sites if site.name in keys)
    source = Source(about.model, about.n_layers, about.d_model, states, head=head, named=named)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        audience.start(source)
        with closing(audience):
            for place, shard in catalog.walk(places):
                # All of it is read first, so that no observer sees a part of a damaged step.
                batch = reader.batch(shard, place)
                hidden = {key: reader.rows(shard, place, array_name(key)) for key in keys}
                audience.begin_step(batch)
                for state in states:
                    audience.update(state, reader.tensor(hidden[state]), batch)
                for site in named:
                    audience.update_site(site.name, reader.tensor(hidden[site.name]), batch)
                audience.end_step(batch, True)


class _StepReader:
    def __init__(self, catalog: Catalog, device: torch.device) -> None:
        self._catalog, self._device = catalog, device

    def rows(self, shard: OpenShard, place: int, name: str) -> Array:
        return self._catalog.read_step(shard, place, name)

    def tensor(self, values: Array) -> Tensor:
        return to_tensor(values).to(self._device)

    def batch(self, shard: OpenShard, place: int) -> Batch:
        step, tokens = self._catalog.steps[place], self.rows(shard, place, "tokens")
        embedding = None
        if step["n_embeddings"]:
            embedding = self.tensor(self.rows(shard, place, "embeddings")[tokens["embedding"]])
        tags = json.loads(self.rows(shard, place, "tags").tobytes())

        def column(name: str) -> Tensor:
            return self.tensor(tokens[name].astype(np.int64))

        has_length = "length" in (tokens.dtype.names or ()) and tokens["length"][0] >= 0
        return Batch(
            step=int(step["step"]),
            training=bool(step["training"]),
            n_rows=int(step["n_rows"]),
            row=column("row"),
            position=column("position"),
            token_id=column("token_id"),
            sequence=column("sequence"),
            embedding=embedding,
            tags={name: tuple(values) for name, values in tags.items()},
            length=column("length") if has_length else None,
        )
