"""The observer that streams states to disk."""

import atexit
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lenstap.core.devices import Downloader
from lenstap.core.errors import InputError, require_choice, warn
from lenstap.core.units import DTYPES
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.observer import Batch, Observer, Source
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.folder import Claim
from lenstap.instrument.store.format import (
    GENERATED_SO_FAR,
    HEAD_FILE,
    Description,
    Key,
    StoredSite,
    require_positive,
)
from lenstap.instrument.store.shelf import Shelf
from lenstap.instrument.store.staging import StagedStep, StagingTerms
from lenstap.instrument.store.token_table import last_generation
from lenstap.instrument.store.unembedding import keep_head
from lenstap.instrument.store.writer import Tail, Writer
from lenstap.instrument.watch.generating import GenerationNumbers


class Capture(Observer):
    """Stream the watched states and sites to a folder of HDF5 shards, which `lt.load` opens.

        with lt.watch(model, lt.Capture("runs/a")):
            trainer.train()

    Under torch.distributed, give every rank the same path.

    Args:
        dtype: Store states as this dtype and not as the model's. An overflow is an error.
        max_bytes: Stop storing, with a warning, before the run's arrays pass this size.
        append: Add to an existing run. Step numbers are raised, if need be, to follow its last.
        resume: Add to an existing run, skipping the step numbers that it holds.
        embeddings: Keep the tokens' embeddings, which `lt.Identity` needs over the stored run.
        unembedding: Keep the unembedding as it is at the start, for probes that read logits.
        recipe: Plain JSON values that say how the inputs are made. A run goes on only with the
            recipe that it began with.
        tail_bytes: A kill loses at most this much, or one step if that is larger.
        tail_seconds: A kill loses steps of at most this long a stretch of time.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        dtype: str | torch.dtype | None = None,
        max_bytes: float | None = None,
        append: bool = False,
        resume: bool = False,
        embeddings: bool = True,
        unembedding: bool = False,
        recipe: Mapping[str, Any] | None = None,
        tail_bytes: float = 64e6,
        tail_seconds: float = 10.0,
    ) -> None:
        # Absolute, since the loop may change its working directory.
        self.path = Path(path).expanduser().absolute()
        self._dtype = None if dtype is None else str(dtype).removeprefix("torch.")
        require_choice("dtype", self._dtype, (None, *DTYPES))
        if append and resume:
            raise InputError("append renumbers the new steps and resume skips old ones; choose one")
        self._max_bytes = (
            math.inf if max_bytes is None else require_positive("max_bytes", max_bytes)
        )
        self._tail = Tail(
            require_positive("tail_bytes", tail_bytes),
            require_positive("tail_seconds", tail_seconds),
        )
        self._append, self._resume = append, resume
        self._embeddings, self._unembedding = embeddings, unembedding
        self._recipe = _plain_recipe(recipe or {})
        self._session: _OpenCapture | None = None

    def start(self, source: Source) -> None:
        if self._session is not None:
            raise InputError(f"another capture is writing to {self.path}")
        require_storable(site.name for site in source.named if site.width is None)
        head = _head_of(source) if self._unembedding else None
        if (share := source.share).is_copy:  # The first rank of its group stores these tokens.
            return
        wanted = Description(
            source.name,
            source.n_layers,
            source.d_model,
            source.states,
            self._dtype,
            share.out_of,
            self._recipe | {f"autoencoder of {name}": own for name, own in source.digests},
            sites=tuple(StoredSite(*site) for site in source.named),
        )
        claim = Claim(self.path, wanted, share.number, go_on=self._append or self._resume)
        try:
            if head is not None:
                keep_head(self.path / HEAD_FILE, claim.description, head)
            self._session = _OpenCapture(
                claim,
                self._tail,
                self._max_bytes / share.out_of,
                resume=self._resume,
                embeddings=self._embeddings,
            )
        except BaseException:
            claim.lease.release()
            raise
        # The same capture in a second `with` block goes on where the first one ended.
        self._append = not self._resume
        atexit.register(self.close)

    def before_forward(self, step: int, watched: bool) -> None:
        if session := self._own_session():
            session.report()

    def begin_step(self, batch: Batch) -> None:
        if not (session := self._own_session()):
            return
        session.step = None
        session.report()
        if self._unembedding and batch.training:
            session.warn_once(f"{self.path} keeps the unembedding as it was before any training")
        number = session.number_for(batch.step)
        if number is not None:
            session.step = StagedStep(session.renumbered(batch), number, session.terms)

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        self._add(state, hidden)

    def update_site(self, site: str, hidden: Tensor, batch: Batch) -> None:
        self._add(site, hidden)

    def end_step(self, batch: Batch, complete: bool) -> None:
        if session := self._own_session():
            step, session.step = session.step, None
            if step is not None and complete:
                session.writer.put(step)
            session.terms.downloader.catch_up()

    def close(self) -> None:
        session, self._session = self._own_session(), None
        atexit.unregister(self.close)
        if session:
            session.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_session": None}

    def _add(self, key: Key, hidden: Tensor) -> None:
        if (session := self._own_session()) and session.step is not None:
            session.step.add(key, hidden)

    def _own_session(self) -> "_OpenCapture | None":
        """None in a forked child, such as a DataLoader worker, which has no writer thread."""
        session = self._session
        return session if session is not None and session.pid == os.getpid() else None


class _OpenCapture:
    """A capture between `start` and `close`."""

    def __init__(
        self, claim: Claim, tail: Tail, max_bytes: float, *, resume: bool, embeddings: bool
    ) -> None:
        self._lease, self._folder, self.pid = claim.lease, claim.lease.folder(), os.getpid()
        self.terms = StagingTerms(
            claim.description, claim.rank, embeddings, tail.nbytes / 4, Downloader()
        )
        self.step: StagedStep | None = None
        stored = [step for shard in claim.shards for step in shard.steps["step"].tolist()]
        self._skipped = set(stored if resume else ())
        self._last, self._shift = -1 if resume else max(stored, default=-1), 0
        self._warned: set[str] = set()
        self._earlier = Catalog(self._folder, claim.description, list(claim.shards))
        self._resume = resume
        self._generation_shift: int | None = None
        used = sum(shard.nbytes for shard in claim.shards) if math.isfinite(max_bytes) else 0
        self._shelf = Shelf(claim)
        self.writer = Writer(self._shelf, tail, max_bytes - used)

    def number_for(self, step: int) -> int | None:
        """The number to store this step under, or None if it is not to be stored."""
        if self.writer.failed or self.writer.full_at is not None:
            return None
        if step in self._skipped:
            self.warn_once(f"{self._folder} already holds some of these steps, which it skips")
            return None
        self._shift = max(self._shift, self._last + 1 - step)
        while step + self._shift in self._skipped:
            self._shift += 1
        self._last = step + self._shift
        return self._last

    def renumbered(self, batch: Batch) -> Batch:
        """With the numbers of its generated texts raised, if need be, to follow the run's last."""
        numbers = batch.tags.get("generation")
        if not isinstance(numbers, GenerationNumbers):
            return batch
        if self._generation_shift is None:
            goes_on = self._resume and batch.tags[GENERATED_SO_FAR][0]
            own = numbers[-1] if goes_on else numbers[0] - 1
            self._generation_shift = max(0, last_generation(self._earlier) - own)
        raised = tuple(number + self._generation_shift for number in numbers)
        return replace(batch, tags={**batch.tags, "generation": raised})

    def report(self) -> None:
        while self._shelf.notes:
            self.warn_once(self._shelf.notes.pop(0))
        self.writer.raise_error()
        if (step := self.writer.full_at) is not None:
            self.warn_once(f"{self._folder} reached max_bytes: steps from {step} on are not stored")

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def close(self) -> None:
        self._lease.is_ending = True
        self.writer.close()
        self.report()
        if self.writer.failed:  # The loop may have caught the error and gone on.
            warn(f"{self._folder} holds no steps from its write error on")


def require_storable(patterns: Iterable[str]) -> None:
    """Refuse any of these sites, whose width varies with the text."""
    for name in patterns:
        raise InputError(
            f"{name} cannot be stored, since its width varies with the text; store q and k, or "
            "read patterns with lt.cache"
        )


def _head_of(source: Source) -> Unembedding:
    if source.anatomy is not None:
        head = Unembedding.of(source.anatomy)
        return replace(head, weight=head.weight.cpu())
    if source.head is None:
        raise InputError("unembedding=True, but the run that is being read kept none")
    return source.head


def _plain_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(recipe), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InputError(f"recipe must be a dict of plain JSON values: {error}") from error
