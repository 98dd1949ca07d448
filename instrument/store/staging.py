"""One step on its way from the model's hooks to the arrays of a shard."""

import json
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lenstap.core.devices import Download, Downloader, Readback, to_device
from lenstap.core.errors import LenstapError
from lenstap.instrument.observer import Batch
from lenstap.instrument.store.format import STEP, Array, Description, Key, array_name
from lenstap.instrument.store.tensors import to_array

_COLUMNS = ("row", "position", "token_id", "sequence", "length")


class StagingTerms(NamedTuple):
    """What all the steps of a capture share."""

    description: Description
    rank: int
    embeddings: bool
    #: The most that a step copies on the device before it knows how many tokens it keeps.
    uncounted_bytes: float
    downloader: Downloader


class StagedStep:
    """One step's copies. The hooks add them, and the writer calls `land` and waits for the copies.

    Where `batch.keep` is set, the count of kept tokens goes ahead to the host. Until it arrives,
    every slot is copied, with the kept ones in front. From then on, only they are.
    """

    def __init__(self, batch: Batch, number: int, terms: StagingTerms) -> None:
        self.number, self.finished_at, self._terms = number, 0.0, terms
        self._training, self._n_rows = batch.training, batch.n_rows
        self._tags = json.dumps(dict(batch.tags)).encode() + b"\n"
        #: An upper bound on the host memory that the step needs.
        self.nbytes = len(self._tags)
        self._downloads: dict[str, Download] = {}
        self._overflows: dict[Key, Download] = {}
        self._unstarted: list[Download] = []
        self._order: Tensor | None = None
        #: On its way, or None if every row of a copy is wanted.
        self._count: Readback | None = None
        if batch.keep is not None:
            self._order = torch.argsort((~batch.keep).to(torch.uint8), stable=True)
            self._count = Readback(batch.keep.sum())
        columns = [getattr(batch, name) for name in _COLUMNS]
        table = torch.stack([column.long() for column in columns if column is not None], 1)
        self._downloads["tokens"] = self._send(self._snapshot(table))
        if terms.embeddings and batch.embedding is not None:
            self._downloads["embeddings"] = self._send(self._snapshot(batch.embedding))

    def add(self, key: Key, hidden: Tensor) -> None:
        # The count was queued before the first block, so the device has work during this wait.
        is_large = self.nbytes + hidden.nbytes > self._terms.uncounted_bytes
        if self._count is not None and (is_large or self._count.arrived()):
            self.nbytes += self._start_downloads()
        dtype = self._terms.description.dtype
        if dtype is None or getattr(torch, dtype) == hidden.dtype:
            stored = self._snapshot(hidden)
        else:
            wide = hidden.detach() if self._order is None else self._snapshot(hidden)
            stored = wide.to(getattr(torch, dtype), memory_format=torch.contiguous_format)
            self._overflows[key] = self._send((stored.isinf() & wide.isfinite()).flatten(1).any(1))
        self._downloads[array_name(key)] = self._send(stored)

    def finish(self) -> "StagedStep":
        self.finished_at, self._order = time.monotonic(), None
        return self

    def land(self) -> dict[str, Array]:
        """The step's part of each array of a shard, or nothing if it has no token."""
        self._start_downloads()
        arrays = {name: to_array(download.wait()) for name, download in self._downloads.items()}
        for key, overflow in self._overflows.items():
            if to_array(overflow.wait()).any():
                site = key if isinstance(key, str) else f"state {key}"
                raise LenstapError(
                    f"{site} of step {self.number} overflows the storage dtype, so the "
                    "capture stops before that step; bfloat16 has the range of float32"
                )
        self._downloads, self._overflows = {}, {}
        columns = arrays["tokens"]
        if not len(columns):
            return {}
        tokens, rank = (
            np.full(len(columns), -1, self._terms.description.token_type),
            self._terms.rank,
        )
        tokens["step"], tokens["rank"], tokens["training"] = self.number, rank, self._training
        # A batch may have no lengths, and format 1 keeps none.
        for name, column in zip(_COLUMNS, columns.T, strict=False):
            if name in (tokens.dtype.names or ()):
                tokens[name] = column
        if "embeddings" in arrays:
            arrays["embeddings"], tokens["embedding"] = _distinct_rows(
                arrays["embeddings"], tokens["token_id"]
            )
        counts = (len(tokens), len(arrays.get("embeddings", ())), len(self._tags))
        record = (self.number, rank, self._training, self._n_rows, *counts)
        tags = np.frombuffer(self._tags, np.uint8)
        return {"steps": np.array([record], STEP), "tags": tags, **arrays, "tokens": tokens}

    def _snapshot(self, values: Tensor) -> Tensor:
        """A copy, since the model may go on to change its own tensor in place."""
        if self._order is None:
            return values.detach().clone(memory_format=torch.contiguous_format)
        # A model spread over devices hands its states over on each of them.
        return values.detach().index_select(0, to_device(self._order, values.device)).contiguous()

    def _send(self, values: Tensor) -> Download:
        self.nbytes += values.nbytes
        download = Download(values, self._terms.downloader)
        if self._count is None:
            return download.start()
        self._unstarted.append(download)
        return download

    def _start_downloads(self) -> int:
        """Wait for the count, and send the kept rows. Returns the change in the step's size."""
        if self._count is None:
            return 0
        rows, before = int(self._count.wait()), sum(part.nbytes for part in self._unstarted)
        after = sum(part.start(rows).nbytes for part in self._unstarted)
        self._count, self._unstarted = None, []
        self._order = None if self._order is None else self._order[:rows]
        return after - before


def _distinct_rows(embeddings: Array, token_id: Array) -> tuple[Array, Array]:
    """One row for each token id, and one more for each token whose bits differ from that row."""
    _, first, inverse = np.unique(token_id, return_index=True, return_inverse=True)
    bits, like = embeddings.view(f"u{embeddings.itemsize}"), first[inverse]
    repeats = np.flatnonzero(like != np.arange(len(like)))
    odd = repeats[(bits[repeats] != bits[like[repeats]]).any(1)]
    like[odd] = odd
    kept, place = np.unique(like, return_inverse=True)
    return embeddings[kept], place
