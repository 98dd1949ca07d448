"""The distribution of the state at which tokens lose their identity."""

import hashlib
import math
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.instrument.model.running import cpu_by_default
from lenstap.instrument.observer import Batch
from lenstap.instrument.text.encoding import decode_each
from lenstap.probes.formulas import HALF_LIFE_THRESHOLD, NEVER, half_life, state_column
from lenstap.probes.probe import Probe, transient
from lenstap.probes.stacking import Places, places_of
from lenstap.probes.tokens import Tokens

#: Token ids from here on share one row, with id -1.
MAX_VOCABULARY = 2**18
PIECES = ("whole word", "first piece", "later piece", "other")
_OCTAVES = 32
# A half-life belongs to no one state, so the histogram is filed under this one.
_HOME = 0

_Step = dict[Places, tuple[Tensor, Tensor]]


class HalfLife(Probe, stackable=True):
    """How many tokens have their half-life at each state. `state` is empty for never.

    `by` adds a column: "token_id"; "frequency" (in this stream, from 1, 10, 100, ...);
    "position" (from 0, 1, 2, 4, 8, ...); or "piece", which needs the `tokenizer`.
    """

    bytes_per_number = 8
    #: The identity of the step's tokens so far, and whether each counts.
    _step: transient[_Step] = transient(lambda _: {})

    def __init__(
        self,
        *,
        threshold: float = HALF_LIFE_THRESHOLD,
        by: str | None = None,
        tokenizer: Any = None,
        max_vocabulary: int = MAX_VOCABULARY,
    ) -> None:
        require_choice("by", by, (None, "token_id", "frequency", "position", "piece"))
        require_count("max_vocabulary", max_vocabulary)
        if not -1 <= threshold <= 1:
            raise InputError(f"threshold is a cosine, from -1 to 1; got {threshold!r}")
        if by == "piece" and tokenizer is None:
            raise InputError('by="piece" needs tokenizer=, to tell where words begin')
        self._threshold, self._by = float(threshold), by
        self._edges = letter_edges(tokenizer) if by == "piece" else None
        rows = {None: 1, "position": _OCTAVES, "piece": len(PIECES)}
        self._n_rows = rows.get(by, int(max_vocabulary) + 1)
        self.key_columns = () if by is None else (by,)
        self.columns = ("share", "n", *self.key_columns)
        edges = b"" if self._edges is None else self._edges.numpy().tobytes()
        super().__init__(
            threshold=self._threshold,
            by=by,
            rows=self._n_rows,
            **({"tokenizer": hashlib.sha256(edges).hexdigest()[:12]} if edges else {}),
        )

    def observe(self, state: Places, tokens: Tokens) -> None:
        self._step[state] = (tokens.identity, tokens.keep)

    def end_step(self, batch: Batch, complete: bool) -> None:
        super().end_step(batch, complete)
        step, self._step = dict(sorted(self._step.items(), key=lambda s: places_of(s[0]))), {}
        if complete and step:
            with torch.inference_mode():
                self._count(step, batch)

    @cpu_by_default()
    def compute(self) -> pd.DataFrame:
        counts = self.totals().get(_HOME, {}).get("counts", torch.zeros(0, 1, dtype=torch.long))
        labels, counts = self._labelled(counts)
        row, column = counts.nonzero().T
        states = torch.where(column == counts.shape[1] - 1, NEVER, column)
        table = pd.DataFrame({"state": state_column(states)})
        table["site"] = [None if s == NEVER else self.source.sites[s] for s in states.tolist()]
        table["share"] = (counts[row, column].double() / counts.sum(1)[row]).numpy()
        table["n"] = counts[row, column].numpy()
        if self._by is not None:
            table[self._by] = [labels[index] for index in row.tolist()]
        return table

    def _count(self, step: _Step, batch: Batch) -> None:
        device, width = batch.position.device, self.source.n_layers + 3
        identity, keep = (
            torch.cat([torch.atleast_2d(t).to(device) for t in each])
            for each in zip(*step.values(), strict=True)
        )
        states = [state for places in step for state in places_of(places)]
        columns = to_device(torch.tensor([*states, width - 1], device="cpu"), device)
        column = columns[half_life(identity, self._threshold)]
        held = self._held(_HOME, device) or {"counts": column.new_zeros(self._n_rows, width)}
        totals = self._totals[_HOME] = held
        cell = self._row(batch) * width + column
        totals["counts"].view(-1).index_add_(0, cell, keep.all(0).long())

    def _row(self, batch: Batch) -> Tensor:
        position, token_id = batch.position, batch.token_id
        if self._by is None:
            return torch.zeros_like(position)
        if self._by == "position":
            starts = 2 ** torch.arange(_OCTAVES - 1, device=position.device)
            return torch.searchsorted(starts, position.contiguous(), right=True)
        if self._edges is None:
            return torch.where(token_id < 0, self._n_rows - 1, token_id.clamp(max=self._n_rows - 1))
        keep = torch.ones_like(position, dtype=torch.bool) if batch.keep is None else batch.keep
        edges = to_device(self._edges, position.device)
        return piece_kinds(edges, token_id, position, batch.sequence, keep)

    def _labelled(self, counts: Tensor) -> tuple[list[Any], Tensor]:
        """The value of the `by` column for each row of the counts that are returned."""
        if self._by == "piece":
            return list(PIECES), counts
        if self._by == "position":
            return [2**octave // 2 for octave in range(_OCTAVES)], counts
        if self._by == "frequency":
            seen = counts[:-1][counts[:-1].any(1)]
            decade = torch.tensor([int(math.log10(n)) for n in seen.sum(1).tolist()]).long()
            by_decade = seen.new_zeros(19, seen.shape[1]).index_add_(0, decade, seen)
            return [10**power for power in range(19)], by_decade
        return [*range(self._n_rows - 1), -1], counts


def letter_edges(tokenizer: Any) -> Tensor:
    """[vocabulary + 1, 2]: whether each token's text starts, and ends, with a letter."""
    texts = [*decode_each(tokenizer, range(len(tokenizer))), ""]
    return torch.tensor([[_is_letter(t[:1]), _is_letter(t[-1:])] for t in texts], device="cpu")


def piece_kinds(
    edges: Tensor, token_id: Tensor, position: Tensor, sequence: Tensor, keep: Tensor
) -> Tensor:
    """Indices into PIECES. A token whose deciding neighbour was not shown counts as other."""
    starts, ends = edges[token_id.clamp(-1, len(edges) - 1)].T
    follows = (
        (sequence == sequence.roll(1)) & (position == position.roll(1) + 1) & keep & keep.roll(1)
    )
    continues = follows & starts & ends.roll(1)
    decided = ends & (follows | ~starts | (position == 0)) & follows.roll(-1)
    opening = torch.where(continues.roll(-1), 1, 0)
    return torch.where(continues, 2, torch.where(decided, opening, 3))


def _is_letter(character: str) -> bool:
    # Part of a character's bytes decodes as U+FFFD, and is most often part of a letter.
    return character.isalpha() or character == "\ufffd"
