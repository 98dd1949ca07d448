"""An autoencoder's features as a site."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, first_line
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import hash_of
from lenstap.instrument.model.sites import SiteName, site_names
from lenstap.instrument.model.weights import device_of

if TYPE_CHECKING:
    from lenstap.instrument.model.sites import Site

Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Features:
    """The features of a site, as `lt.features` describes them. They belong to no one model."""

    site: SiteName
    encode: Map
    decode: Map
    name: str | None = None

    def encoded(self, vectors: Tensor) -> Tensor:
        """[..., features] from [..., width], on the same device."""
        return _applied(self.encode, vectors)

    def change(self, old: Tensor, new: Tensor, *, like: Tensor) -> Tensor:
        """What a patch adds to the site, so that the autoencoder's error stays."""
        return (_applied(self.decode, new.to(old)) - _applied(self.decode, old)).to(like)

    def count(self, anatomy: Anatomy, site: "Site") -> int:
        """How many features there are, or an error if the functions do not fit the site."""
        return self._trial(anatomy, site, rows=2)[0].shape[-1]

    def digest(self, anatomy: Anatomy, site: "Site") -> str:
        """Of the tensors that the functions hold, and of what they make of fixed vectors."""
        held = [tensor for function in (self.encode, self.decode) for tensor in _held(function)]
        outputs = (part.cpu().double().flatten() for part in self._trial(anatomy, site, rows=64))
        # Rounded, so that another device or number of threads gives the same.
        sums = [f"{part @ _noise(len(part)).double():.3e}" for part in outputs]
        return hash_of([held, sums])

    @torch.no_grad()
    def _trial(self, anatomy: Anatomy, site: "Site", rows: int) -> tuple[Tensor, Tensor]:
        has_weights = next(site.module.parameters(), None) is not None
        device = device_of(site.module) if has_weights else anatomy.device
        sizes = torch.logspace(-1, 2, rows, device="cpu")[:, None]
        vectors = to_device(_noise(rows, site.width or 0) * sizes, device).to(anatomy.dtype)
        try:
            found = self.encoded(vectors)
            decoded = _applied(self.decode, to_device(_noise(*found.shape), device).to(found.dtype))
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"encode or decode fails on {site.name}, which holds {site.width} numbers of "
                f"{anatomy.dtype} on {device}: {first_line(error)}"
            ) from error
        if decoded.shape != vectors.shape:
            raise InputError(
                f"decode gives {decoded.shape[-1]} numbers, but {site.name} holds {site.width}"
            )
        return found, decoded


def features(site: SiteName, *, encode: Map, decode: Map, name: str | None = None) -> Features:
    """An autoencoder's features of one site. The result stands wherever a site does.

        features = lt.features(6, encode=sae.encode, decode=sae.decode)
        lt.cache(model, prompts, [features])[features]        # [prompts, slots, features]

    A patch adds `decode(new) - decode(old)` to the site, so the autoencoder's error stays.

    Args:
        encode: From [n, width], with any heads side by side, to [n, features], row by row.
        decode: The way back. A module, or a module's method, gets tensors of its own dtype and on
            its own device. Any other function gets them as the model has them.
        name: For caches, stored runs and tables. By default, the site's name and ".features".
    """
    if not callable(encode) or not callable(decode):
        raise InputError("encode and decode must be functions from a tensor to a tensor")
    if name is not None and not (
        isinstance(name, str) and name.isidentifier() and site_names(name, 1) == (name,)
    ):
        raise InputError(f"name must be a word, and no other site's name; got {name!r}")
    return Features(site, encode, decode, name)


def _applied(function: Map, tensor: Tensor) -> Tensor:
    rows, owner = tensor.reshape(-1, tensor.shape[-1]), getattr(function, "__self__", function)
    if isinstance(owner, nn.Module) and (weight := next(owner.parameters(), None)) is not None:
        rows = to_device(rows, weight.device).to(weight.dtype)
    result = function(rows)
    if not isinstance(result, Tensor) or result.ndim != 2 or len(result) != len(rows):
        got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"encode and decode must give one vector for each of n rows; got {got}")
    return to_device(result, tensor.device).reshape(*tensor.shape[:-1], result.shape[-1])


def _held(value: Any, *, follow: bool = True) -> Iterator[Tensor]:
    """The tensors of a module, of a method's owner, or that a function refers to."""
    owner = getattr(value, "__self__", value)
    if isinstance(value, Tensor):
        yield value
    elif isinstance(owner, nn.Module):
        yield from (*owner.parameters(), *owner.buffers())
    elif follow:
        inner = list(getattr(owner, "__dict__", {}).values())
        if isinstance(value, partial):
            inner = [value.func, *value.args, *value.keywords.values()]
        elif inspect.isfunction(value):
            found = inspect.getclosurevars(value)
            inner = [one for _, one in sorted({**found.globals, **found.nonlocals}.items())]
        for one in inner:
            yield from _held(one, follow=False)


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
