"""Patches of an autoencoder's features, as the vectors that they put at the encoded site."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.model.features import Features
from lenstap.interventions.engine.edits import pick

# The most features that one call of `decode` is given, over all its rows.
_DECODED_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class FeatureChanges:
    """Some tokens' features, and what a sweep would put in their place."""

    features: Features
    vectors: Tensor  # [tokens, width]
    old: Tensor  # [tokens, features]
    new: Tensor  # [tokens, features]

    def together(self) -> Tensor:
        """[tokens, width], with all features patched."""
        return self.vectors + self.features.change(self.vectors, self.old, self.new)

    def one_by_one(self, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A token, a place in `chosen` and a vector, for each chosen feature that changes there."""
        token, place = (self.old != self.new)[:, to_device(chosen, self.old.device)].nonzero().T
        feature = to_device(chosen, token.device)[place]
        values, at_once = self.vectors[token], max(1, _DECODED_AT_ONCE // self.old.shape[1])
        for start in range(0, len(token), at_once):
            rows = slice(start, start + at_once)
            old, column = self.old[token[rows]], feature[rows, None]
            new = old.scatter(1, column, self.new[token[rows, None], column].to(old))
            values[rows] += self.features.change(values[rows], old, new)
        return token.cpu(), place.cpu(), values

    def first_order(self, gradient: Tensor, chosen: Tensor) -> Tensor:
        """[tokens, chosen] effects, from the metric's gradient [tokens, width] at the site."""
        with torch.enable_grad():
            leaf = self.old.clone().requires_grad_()
            change = self.features.change(self.vectors, self.old, leaf)
            if not change.requires_grad:
                raise InputError("attribution needs a gradient, but decode gives none")
            (slope,) = torch.autograd.grad(change, leaf, gradient.to(change))
        return pick(((self.new - self.old).float() * slope).T, chosen).T
