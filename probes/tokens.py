"""One state of one step, in the forms that probes sum. Nothing here waits for the device."""

import copy
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Self, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.observer import Batch
from lenstap.instrument.watch.selection import can_compact
from lenstap.probes import formulas

#: A sink's norm is over this many times the median norm of its own sequence.
SINK_RATIO = 5.0

Picker = Callable[[Tensor], Tensor]
T = TypeVar("T")

_by_batch = WeakKeyDictionary[Batch, dict[Hashable, Any]]()


def attention_sinks(norm: Tensor, position: Tensor, sequence: Tensor, keep: Tensor) -> Tensor:
    """Flag the attention sinks, [..., n]. Each token is judged against its own sequence."""
    return keep & ((position == 0) | (norm > SINK_RATIO * _median_by(sequence, norm, keep)))


def _median_by(sequence: Tensor, norm: Tensor, keep: Tensor) -> Tensor:
    """For each token, the lower median over the kept tokens of its sequence."""
    ordered, by_norm = norm.sort()
    kept, order = torch.where(keep, sequence, -1).gather(-1, by_norm).sort(stable=True)
    sequence = sequence.expand_as(kept).contiguous()
    first = torch.searchsorted(kept, sequence)
    last = torch.searchsorted(kept, sequence, right=True) - 1
    middle = ((first + last) // 2).clamp(0, norm.shape[-1] - 1)
    return ordered.gather(-1, order.gather(-1, middle))


def sums_by(cell: Tensor, values: Tensor, n_cells: int) -> Tensor:
    """[..., n] cells and [..., n, d] values to each cell's sum, [..., n_cells, d]."""
    sums = values.new_zeros(*values.shape[:-2], n_cells, values.shape[-1])
    if cell.ndim == 1:
        return sums.index_add_(-2, cell, values)
    return sums.scatter_add_(-2, cell[..., None].expand_as(values), values)


class _Forms:
    """What is worth computing once, however many probes read it."""

    def __init__(self, hidden: Tensor, batch: Batch) -> None:
        self.hidden, self.batch = hidden, batch
        self.can_count = batch.keep is None and can_compact(hidden.device)
        self._mask = None if batch.keep is None else batch.keep.to(hidden.device)
        self.n_not_finite: Tensor | None = None
        # One overflow, which a gradient scaler survives, must not spoil the sums of a whole run.
        self.length = formulas.length(hidden)
        finite = self.length < torch.inf
        if not (self.can_count and finite.all()):
            spoiled = ~finite if self._mask is None else self._mask > finite
            self._mask = finite if self._mask is None else self._mask & finite
            self.n_not_finite = spoiled.sum(-1)

    def blanked(self, values: Tensor) -> Tensor:
        """The values with zeros in masked slots, whose NaN a weight of zero would not remove."""
        if self._mask is None:
            return values
        mask = self._mask if values.ndim == self._mask.ndim else self._mask[..., None]
        return torch.where(mask, values, 0.0)

    @cached_property
    def vectors(self) -> Tensor:
        return self.blanked(self.hidden).double()

    @cached_property
    def norm(self) -> Tensor:
        return formulas.length(self.vectors)

    @cached_property
    def has_direction(self) -> Tensor:
        return self.norm != 0

    @cached_property
    def inverse_norm(self) -> Tensor:
        return torch.where(self.has_direction, self.norm.reciprocal(), 0.0)

    @cached_property
    def unit(self) -> Tensor:
        return self.vectors * self.inverse_norm[..., None]

    @cached_property
    def keep(self) -> Tensor:
        return torch.ones_like(self.length, dtype=torch.bool) if self._mask is None else self._mask

    @cached_property
    def sink(self) -> Tensor:
        device = self.hidden.device
        position, sequence = self.batch.position.to(device), self.batch.sequence.to(device)
        return attention_sinks(self.norm, position, sequence, self.keep)

    @cached_property
    def ordinary(self) -> Tensor:
        return self.keep > self.sink

    @cached_property
    def kinds(self) -> Tensor:
        """[..., 3, n]: ordinary tokens, sinks after position 0, and position 0. No zero vectors."""
        first = self.batch.position.to(self.hidden.device) == 0
        kinds = torch.stack([self.ordinary, self.sink > first, self.sink & first], -2)
        return (kinds & self.has_direction[..., None, :]).double()

    @cached_property
    def counts(self) -> Tensor:
        return self.kinds.sum(-1)

    @cached_property
    def unit_sums(self) -> Tensor:
        return self._by_kind(self.vectors, self.inverse_norm)

    @cached_property
    def unit_square_sums(self) -> Tensor:
        return self._by_kind(self.vectors.square(), self.inverse_norm.square())

    @cached_property
    def identity(self) -> Tensor:
        embedding = self.batch.embedding
        if embedding is None:
            raise InputError("identity needs each token's embedding, and this stream has none")
        if embedding.shape != self.hidden.shape[-2:]:
            raise InputError(
                f"identity is undefined here: embeddings have {embedding.shape[-1]} dimensions "
                f"and this state has {self.hidden.shape[-1]}"
            )
        embedding = embedding.to(self.hidden.device)
        its_length = _once(self.batch, ("length", embedding.device), formulas.length, embedding)
        cosine = formulas.cosine(self.hidden, embedding, self.length * its_length)
        return self.blanked(cosine).double()

    def picker(self, wanted: Tensor) -> Picker:
        if not self.can_count:
            return lambda values: values
        index = wanted.nonzero()[:, 0]
        return lambda values: values.index_select(0, index)

    def _by_kind(self, values: Tensor, scale: Tensor) -> Tensor:
        weights = self.kinds * scale[..., None, :]
        if not self.can_count:
            return weights @ values
        sinks = self.picker(self.sink)
        return torch.cat([(weights[0] @ values)[None], sinks(weights[1:].T).T @ sinks(values)])


def _once(batch: Batch, key: Hashable, make: Callable[..., T], *arguments: Any) -> T:
    known = _by_batch.setdefault(batch, {})
    if key not in known:
        known[key] = make(*arguments)
    return cast(T, known[key])


class Tokens:
    """The n tokens of a step at one state. Only those where `keep` is true may be counted.

    Everything is on the device of the state, and floats are float64 and free of NaN:
    `keep` is false for padding, and for a state that is not finite. For a stackable probe, what
    depends on the state may have a leading axis of states.
    """

    def __init__(self, hidden: Tensor, batch: Batch) -> None:
        self.batch, self.device = batch, hidden.device
        self._forms = _Forms(hidden, batch)
        #: Whether tokens can be counted, and so dropped, without waiting.
        self.can_count = self._forms.can_count
        self.keep, self.has_sinks = self._forms.keep, True

    def without_sinks(self) -> Self:
        narrowed = copy.copy(self)
        narrowed.keep, narrowed.has_sinks = self._forms.ordinary, False
        return narrowed

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute a value once a step, for all states and probes. It must not refer to the step."""
        return _once(self.batch, (key, self.device), make)

    def picker(self, wanted: Tensor) -> Picker:
        """Takes the wanted rows of a tensor, and the rest too where dropping them would wait."""
        return self._forms.picker(wanted)

    def counts_by_kind(self) -> Tensor:
        """[kinds]: the directed tokens that are ordinary, later sinks, and at position 0.

        Without sinks there is only the first kind.
        """
        return self._forms.counts[..., : self._n_kinds]

    def unit_sums_by_kind(self) -> Tensor:
        return self._forms.unit_sums[..., : self._n_kinds, :]

    def unit_square_sums_by_kind(self) -> Tensor:
        return self._forms.unit_square_sums[..., : self._n_kinds, :]

    def direction_sums(self) -> dict[str, Tensor]:
        """What the anisotropy of these tokens needs: `n` and `unit_sum`."""
        return {"n": self.counts_by_kind().sum(-1), "unit_sum": self.unit_sums_by_kind().sum(-2)}

    @property
    def _n_kinds(self) -> int:
        return 3 if self.has_sinks else 1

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
        return self._forms.sink if self.has_sinks else torch.zeros_like(self.keep)

    @property
    def directed(self) -> Tensor:
        """Kept, and not the zero vector, which has no cosine with anything."""
        return self.keep & self._forms.has_direction

    @property
    def position(self) -> Tensor:
        return self.batch.position.to(self.device)

    @property
    def sequence(self) -> Tensor:
        return self.batch.sequence.to(self.device)

    @property
    def token_id(self) -> Tensor:
        return self.batch.token_id.to(self.device)
