"""One state of one step, in the forms that probes sum. Nothing here waits for the device."""

import copy
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from lenstap.instrument.errors import InputError
from lenstap.instrument.observer import Batch
from lenstap.instrument.selection import can_compact
from lenstap.probes.formulas import identity
from lenstap.probes.sinks import attention_sinks


class _Forms:
    """What is worth computing once, however many probes read it."""

    def __init__(self, hidden: Tensor, batch: Batch) -> None:
        self.hidden, self.batch = hidden, batch

    def blanked(self, values: Tensor) -> Tensor:
        """Masked slots may hold NaN, which a weight of zero would not remove."""
        if self.batch.keep is None:
            return values
        keep = self.batch.keep.to(values.device)
        return torch.where(keep if values.ndim == 1 else keep[:, None], values, 0)

    @cached_property
    def vectors(self) -> Tensor:
        return self.blanked(self.hidden).double()

    @cached_property
    def norm(self) -> Tensor:
        norm: Tensor = self.vectors.norm(dim=-1)
        return norm

    @cached_property
    def unit(self) -> Tensor:
        return self.vectors / self.norm.clamp(min=1e-300)[:, None]

    @cached_property
    def identity(self) -> Tensor:
        embedding = self.batch.embedding
        if embedding is None:
            raise InputError("identity needs each token's embedding, and this stream has none")
        if embedding.shape != self.hidden.shape:
            raise InputError(
                f"identity is undefined here: embeddings have {embedding.shape[-1]} dimensions "
                f"and this state has {self.hidden.shape[-1]}"
            )
        return self.blanked(identity(self.hidden, embedding.to(self.hidden.device))).double()

    @cached_property
    def keep(self) -> Tensor:
        if self.batch.keep is None:
            return torch.ones(len(self.hidden), dtype=torch.bool, device=self.hidden.device)
        return self.batch.keep.to(self.hidden.device)

    @cached_property
    def sink(self) -> Tensor:
        device = self.hidden.device
        position, sequence = self.batch.position.to(device), self.batch.sequence.to(device)
        return attention_sinks(self.norm, position, sequence, self.keep)


class Tokens:
    """The n tokens of a step at one state. Only those where `keep` is true may be counted.

    Everything is on the device of the state, and floats are float64 and free of padding's NaN.
    """

    def __init__(self, hidden: Tensor, batch: Batch) -> None:
        self.batch, self.device = batch, hidden.device
        self._forms = _Forms(hidden, batch)
        self.keep = self._forms.keep

    def without_sinks(self) -> Self:
        narrowed = copy.copy(self)
        narrowed.keep = self.keep & ~self.sink
        return narrowed

    def where(self, wanted: Tensor) -> Tensor | slice:
        """An index that covers the wanted tokens, and the rest too if dropping them would wait."""
        return wanted.nonzero()[:, 0] if self._can_count else slice(None)

    def sums_by_sequence(self, wanted: Tensor, *values: Tensor) -> list[Tensor]:
        """Each of [n, ...] `values`, summed over the wanted tokens. Rows of zeros may follow."""
        sequence = self.sequence
        row = (sequence.diff(prepend=sequence[:1]) != 0).cumsum(0)
        spare = int(row[-1]) + 1 if self._can_count else len(row)
        row = torch.where(wanted, row, spare)
        return [v.new_zeros(spare + 1, *v.shape[1:]).index_add_(0, row, v)[:-1] for v in values]

    @property
    def _can_count(self) -> bool:
        return self.batch.keep is None and can_compact(self.device)

    @property
    def hidden(self) -> Tensor:
        """[n, d] as the model made it, with whatever the masked slots hold."""
        return self._forms.hidden

    @property
    def vectors(self) -> Tensor:
        return self._forms.vectors

    @property
    def unit(self) -> Tensor:
        return self._forms.unit

    @property
    def norm(self) -> Tensor:
        return self._forms.norm

    @property
    def identity(self) -> Tensor:
        return self._forms.identity

    @property
    def sink(self) -> Tensor:
        return self._forms.sink & self.keep

    @property
    def directed(self) -> Tensor:
        """Kept, and not the zero vector, which has no cosine with anything."""
        return self.keep & (self.norm != 0)

    @property
    def position(self) -> Tensor:
        return self.batch.position.to(self.device)

    @property
    def sequence(self) -> Tensor:
        return self.batch.sequence.to(self.device)

    @property
    def token_id(self) -> Tensor:
        return self.batch.token_id.to(self.device)
