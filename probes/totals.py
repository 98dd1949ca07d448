"""A probe's totals: named tensors for each place, kept on the device that made them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.probes.stacking import Place

Totals = dict[str, Tensor]
Arrays = dict[str, NDArray[Any]]


def moved(totals: Totals, device: torch.device | str) -> Totals:
    """The totals on another device."""
    return {name: to_device(total, torch.device(device)) for name, total in totals.items()}


def bytes_of(totals: Totals) -> int:
    return sum(total.nbytes for total in totals.values())


def to_arrays(by_place: Mapping[Place, Totals]) -> Arrays:
    """A state's arrays are named "3.sum". Other sites are listed, and go by their place in that."""
    sites = [place for place in by_place if isinstance(place, str)]
    prefixes = _prefixes(sites)
    return ({"sites": encode_json(sites)} if sites else {}) | {
        f"{prefixes.get(place, place)}.{name}": total.numpy()
        for place, totals in by_place.items()
        for name, total in totals.items()
    }


def from_arrays(arrays: Mapping[str, NDArray[Any]]) -> dict[Place, Totals]:
    sites = decode_json(arrays["sites"]) if "sites" in arrays else []
    places = {prefix: site for site, prefix in _prefixes(sites).items()}
    by_place: dict[Place, Totals] = {}
    for key in arrays:
        prefix, _, name = key.partition(".")
        if (place := int(prefix) if prefix.isdigit() else places.get(prefix)) is not None:
            by_place.setdefault(place, {})[name] = torch.tensor(arrays[key], device="cpu")
    return by_place


class Within(Mapping[str, NDArray[Any]]):
    """The arrays whose names have a prefix, without it. Each is read only when asked for."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]], prefix: str) -> None:
        self._arrays, self._prefix = arrays, prefix
        self._names = [name.removeprefix(prefix) for name in arrays if name.startswith(prefix)]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[self._prefix + name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def encode_json(value: object) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(value).encode(), dtype=np.uint8).copy()


def decode_json(array: NDArray[Any]) -> Any:
    return json.loads(np.asarray(array).tobytes())


def _prefixes(sites: list[str]) -> dict[Place, str]:
    return {site: f"site{number}" for number, site in enumerate(sites)}
