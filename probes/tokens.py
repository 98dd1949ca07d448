"""One state of one step, in the forms that probes sum. Nothing here waits for the device."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.observer import Batch
from lenstap.instrument.watch.selection import can_compact
from lenstap.probes.formulas import identity

#: A sink's norm is over this many times the median norm of its own sequence.
SINK_RATIO = 5.0


def attention_sinks(norm: Tensor, position: Tensor, sequence: Tensor, keep: Tensor) -> Tensor:
    """[n] flags. The yardstick is the sequence, so batching and ranks do not change them."""
    return keep & ((position == 0) | (norm > SINK_RATIO * _median_by(sequence, norm, keep)))


def _median_by(sequence: Tensor, norm: Tensor, keep: Tensor) -> Tensor:
    """For each token, the lower median over the kept tokens of its sequence."""
    by_norm = norm.argsort()
    kept, order = torch.where(keep, sequence, -1)[by_norm].sort(stable=True)
    sequence = sequence.contiguous()
    first = torch.searchsorted(kept, sequence)
    last = torch.searchsorted(kept, sequence, right=True) - 1
    return norm[by_norm[order]][((first + last) // 2).clamp(0, len(norm) - 1)]


Picker = Callable[[Tensor], Tensor]


class _Forms:
    """What is worth computing once, however many probes read it."""

    def __init__(self, hidden: Tensor, batch: Batch) -> None:
        self.hidden, self.batch = hidden, batch
        self.can_count = batch.keep is None and can_compact(hidden.device)
        self._mask = None if batch.keep is None else batch.keep.to(hidden.device)
        self.n_not_finite: Tensor | None = None
        # One overflow, which a gradient scaler survives, must not spoil the sums of a whole run.
        finite = hidden.sum(-1, dtype=torch.promote_types(hidden.dtype, torch.float32)).isfinite()
        if not (self.can_count and finite.all()):
            real = torch.ones_like(finite) if self._mask is None else self._mask
            self._mask, self.n_not_finite = real & finite, (real & ~finite).sum()

    def blanked(self, values: Tensor) -> Tensor:
        """Masked slots may hold NaN, which a weight of zero would not remove."""
        if self._mask is None:
            return values
        return torch.where(self._mask if values.ndim == 1 else self._mask[:, None], values, 0)

    @cached_property
    def vectors(self) -> Tensor:
        return self.blanked(self.hidden).double()

    @cached_property
    def norm(self) -> Tensor:
        norm: Tensor = self.vectors.norm(dim=-1)
        return norm

    @cached_property
    def unit(self) -> Tensor:
        return self.vectors * self.inverse_norm[:, None]

    @cached_property
    def inverse_norm(self) -> Tensor:
        return torch.where(self.norm != 0, self.norm.reciprocal(), 0)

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
        if self._mask is None:
            return torch.ones(len(self.hidden), dtype=torch.bool, device=self.hidden.device)
        return self._mask

    @cached_property
    def sink(self) -> Tensor:
        device = self.hidden.device
        position, sequence = self.batch.position.to(device), self.batch.sequence.to(device)
        return attention_sinks(self.norm, position, sequence, self.keep)

    @cached_property
    def kinds(self) -> Tensor:
        """[3, n]: ordinary tokens, sinks after position 0, and position 0. No zero vectors."""
        first = self.batch.position.to(self.hidden.device) == 0
        kinds = torch.stack([self.keep & ~self.sink, self.sink & ~first, self.sink & first])
        return (kinds & (self.norm != 0)).double()

    @cached_property
    def unit_sums(self) -> Tensor:
        return self._by_kind(self.vectors, self.inverse_norm)

    @cached_property
    def unit_square_sums(self) -> Tensor:
        squares = torch.mul(self.vectors, self.vectors, out=self._scratch)
        return self._by_kind(squares, self.inverse_norm.square())

    @cached_property
    def sequence_sums(self) -> tuple[Tensor, ...]:
        """Count, vector sum and unit sum, each [sequences, 2, ...] with the sinks second."""
        sequence = self.batch.sequence.to(self.hidden.device)
        row = (sequence.diff(prepend=sequence[:1]) != 0).cumsum(0)
        rows = int(row[-1]) + 1 if self.can_count else len(row)
        cell = 2 * row + self.sink
        unit = torch.mul(self.vectors, self.inverse_norm[:, None], out=self._scratch)
        return tuple(
            v.new_zeros(2 * rows, *v.shape[1:]).index_add_(0, cell, v).unflatten(0, (rows, 2))
            for v in (self.kinds.sum(0), self.vectors, unit)
        )

    @cached_property
    def _scratch(self) -> Tensor:
        """Fresh memory of this size costs more than the arithmetic that fills it."""
        return torch.empty_like(self.vectors)

    def picker(self, wanted: Tensor) -> Picker:
        if not self.can_count:
            return lambda values: values
        index = wanted.nonzero()[:, 0]
        return lambda values: values.index_select(0, index)

    def _by_kind(self, values: Tensor, scale: Tensor) -> Tensor:
        weights, sinks = self.kinds * scale, self.picker(self.sink)
        return torch.cat([(weights[0] @ values)[None], sinks(weights[1:].T).T @ sinks(values)])


class Tokens:
    """The n tokens of a step at one state. Only those where `keep` is true may be counted.

    Everything is on the device of the state, and floats are float64 and free of NaN:
    `keep` is false for padding, and for a state that is not finite.
    """

    def __init__(self, hidden: Tensor, batch: Batch) -> None:
        self.batch, self.device = batch, hidden.device
        self._forms = _Forms(hidden, batch)
        self.keep, self.has_sinks = self._forms.keep, True

    def without_sinks(self) -> Self:
        narrowed = copy.copy(self)
        narrowed.keep, narrowed.has_sinks = self.keep & ~self._forms.sink, False
        return narrowed

    def picker(self, wanted: Tensor) -> Picker:
        """Takes the wanted rows of a tensor, and the rest too where dropping them would wait."""
        return self._forms.picker(wanted)

    def counts_by_kind(self) -> Tensor:
        """[3]: the directed tokens that are ordinary, later sinks, and at position 0."""
        return self._shown(self._forms.kinds.sum(1))

    def unit_sums_by_kind(self) -> Tensor:
        return self._shown(self._forms.unit_sums)

    def unit_square_sums_by_kind(self) -> Tensor:
        return self._shown(self._forms.unit_square_sums)

    def sums_by_sequence(self) -> list[Tensor]:
        """Each sequence's count, sum of vectors and sum of unit vectors. Zeros may follow."""
        return [s.sum(1) if self.has_sinks else s[:, 0] for s in self._forms.sequence_sums]

    def _shown(self, by_kind: Tensor) -> Tensor:
        if self.has_sinks:
            return by_kind
        return torch.cat([by_kind[:1], torch.zeros_like(by_kind[1:])])

    @property
    def n_not_finite(self) -> Tensor | None:
        """Real tokens that `keep` leaves out. None where that is known to be none."""
        return self._forms.n_not_finite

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
