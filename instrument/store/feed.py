"""Showing a stored run to observers, exactly as a watch would have."""

import json
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch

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
    about, audience = catalog.description, Forwarding(*observers)
    states = tuple(state for state in about.states if state in keys)
    named = tuple(NamedSite(*site) for site in about.sites if site.name in keys)
    source = Source(about.model, about.n_layers, about.d_model, states, head=head, named=named)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        audience.start(source)
        with closing(audience):
            for place, shard in catalog.walk(places):
                # All of it is read first, so that no observer sees a part of a damaged step.
                batch = _batch_at(catalog, shard, place, device)
                hidden = {key: catalog.read_step(shard, place, array_name(key)) for key in keys}
                audience.begin_step(batch)
                for state in states:
                    audience.update(state, to_tensor(hidden[state]).to(device), batch)
                for site in named:
                    audience.update_site(site.name, to_tensor(hidden[site.name]).to(device), batch)
                audience.end_step(batch, True)


def _batch_at(catalog: Catalog, shard: OpenShard, place: int, device: torch.device) -> Batch:
    step, tokens = catalog.steps[place], catalog.read_step(shard, place, "tokens")
    names, embedding = ["row", "position", "token_id", "sequence"], None
    if "length" in (tokens.dtype.names or ()) and tokens["length"][0] >= 0:
        names.append("length")
    columns: Any = {name: to_tensor(tokens[name].astype(np.int64)).to(device) for name in names}
    if step["n_embeddings"]:
        distinct = catalog.read_step(shard, place, "embeddings")
        embedding = to_tensor(distinct[tokens["embedding"]]).to(device)
    tags = json.loads(catalog.read_step(shard, place, "tags").tobytes())
    return Batch(
        step=int(step["step"]),
        training=bool(step["training"]),
        n_rows=int(step["n_rows"]),
        embedding=embedding,
        tags={name: tuple(values) for name, values in tags.items()},
        **columns,
    )
