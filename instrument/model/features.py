"""An autoencoder's features as a site."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, first_line
from lenstap.core.identity import identity_of
from lenstap.instrument.model.anatomy import Anatomy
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
    #: Whether `decode` uses what the last `encode` saw, such as the norms that it divided by.
    remembers: bool = field(default=False, compare=False)

    def encoded(self, vectors: Tensor) -> Tensor:
        """[..., features] from [..., width], on the same device."""
        return _applied(self.encode, vectors)

    def change(self, vectors: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """What to add to vectors to take their features from old to new. The error stays."""
        return (self._decoded(new.to(old), vectors) - self._decoded(old, vectors)).to(vectors)

    def _decoded(self, features: Tensor, vectors: Tensor) -> Tensor:
        if self.remembers:
            self.encoded(vectors)
        return _applied(self.decode, features)

    def digest(self) -> str:
        """Changes with the encoded site, and with the code or the weights of either function."""
        return identity_of([self.site, self.encode, self.decode])

    @torch.no_grad()
    def tried_on(self, anatomy: Anatomy, site: "Site") -> tuple["Features", int]:
        """These features with `remembers` set, and their number, or an error if they do not fit."""
        has_weights = next(site.module.parameters(), None) is not None
        device = device_of(site.module) if has_weights else anatomy.device
        drawn = torch.randn(3, site.width or 0, generator=torch.Generator("cpu"), device="cpu")
        # Two batches that share their first row.
        vectors, louder = (
            to_device(10 * rows, device).to(anatomy.dtype)
            for rows in (drawn[:2], torch.stack([drawn[0], 10 * drawn[2]]))
        )
        try:
            found = self.encoded(vectors)
            decoded = _applied(self.decode, found)
            beside_louder = self.encoded(louder)
            decoded_later = _applied(self.decode, found)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"encode or decode fails on {site.name}, which holds {site.width} numbers of "
                f"{anatomy.dtype} on {device}: {first_line(error)}"
            ) from error
        if decoded.shape != vectors.shape:
            raise InputError(
                f"decode gives {decoded.shape[-1]} numbers, but {site.name} holds {site.width}"
            )
        if _differ(found[0], beside_louder[0]):
            raise InputError(
                "encode gives a token other features in another batch. Call the autoencoder's "
                "eval(), and give a batch top-k its fixed threshold"
            )
        return replace(self, remembers=_differ(decoded, decoded_later)), found.shape[-1]


def _differ(one: Tensor, other: Tensor) -> bool:
    return bool((one.float() - other.float()).norm() > 1e-3 * one.float().norm())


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
