"""Where a study of a corpus gets its states: a model that reads texts, or a stored run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core.errors import InputError
from lenstap.core.units import dtype_name
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import fingerprint, make_manifest
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.store.run import Run
from lenstap.instrument.text.batching import padded_width
from lenstap.instrument.text.encoding import uses_bos
from lenstap.instrument.text.loading import local_tokenizer, tokenizer_for
from lenstap.instrument.text.stream import TokenBatch, row_length, token_batches
from lenstap.instrument.watch.watch import watch
from lenstap.probes.probe import Probe
from lenstap.readers.corpus import Corpus

#: Z-scoring needs its statistics in advance, so this many tokens are read twice.
BASELINE_TOKENS = 4096
BATCH_TOKENS = 2048
_DEFAULT_LENGTH = 256
_STEPS_AT_ONCE = 64
_RUN_BUFFER_BYTES = 32e6

#: Probes, each with the states that it is shown.
Audience = Sequence[tuple[Probe, Sequence[int]]]


class TokenStates(NamedTuple):
    """Some tokens, in order of row and then position."""

    #: [n, d_model] for each state that was asked for.
    states: dict[int, Tensor]
    token_id: Tensor
    position: Tensor


@dataclass(eq=False)
class LiveSource:
    """A model and the texts that it is to read."""

    anatomy: Anatomy
    texts: Corpus
    tokenizer: Any
    #: The options of `token_batches`.
    cutting: dict[str, Any]
    #: Which texts to read, if not all.
    wanted: Callable[[object], bool] | None = None
    #: For a chat template that prints the time, so that every pass reads the same tokens.
    now: datetime = field(default_factory=datetime.now)
    #: Known once every unit has been listed.
    n_tokens: int = 0

    @classmethod
    def of(
        cls,
        model: Any,
        texts: Corpus,
        tokenizer: Any,
        *,
        length: int | None,
        bos: bool | None,
        **cutting: Any,
    ) -> Self:
        anatomy = Anatomy.of(model)
        has_ids = isinstance(next(iter(texts)), tuple)
        needs_none = has_ids and tokenizer is None
        tokenizer = (
            local_tokenizer(anatomy.name) if needs_none else tokenizer_for(anatomy, tokenizer)
        )
        cutting["length"] = row_length(anatomy, length, _DEFAULT_LENGTH)
        cutting["bos"] = bool(bos) if has_ids else uses_bos(tokenizer, bos, not anatomy.causal)
        source = cls(anatomy, texts, tokenizer, {"batch_tokens": BATCH_TOKENS} | cutting)
        source.batches()  # Bad settings are refused before any work.
        return source

    def __post_init__(self) -> None:
        anatomy, length = self.anatomy, self.cutting["length"]
        self.name, self.n_layers, self.d_model = anatomy.name, anatomy.n_layers, anatomy.d_model
        self.states, self.n_ids = tuple(range(anatomy.n_states)), anatomy.vocab_size
        self._width = padded_width(anatomy, length)

    @property
    def slots(self) -> int:
        """The most in one step."""
        length = self.cutting["length"]
        return int(self._width * max(self.cutting["batch_tokens"], length) // length)

    def part(self, wanted: Callable[[object], bool], share: float) -> Self:
        """The texts that are `wanted`, which get this share of `max_tokens`."""
        limit = self.cutting["max_tokens"]
        cutting = self.cutting | {"max_tokens": limit and max(round(share * limit), 1)}
        return replace(self, cutting=cutting, wanted=wanted)

    def batches(self, **changes: Any) -> Iterator[TokenBatch]:
        texts = self.texts.with_blanks() if self.wanted is None else filter(self.wanted, self.texts)
        options: dict[str, Any] = (
            self.cutting | changes | {"bidirectional": not self.anatomy.causal}
        )
        return token_batches(texts, self.tokenizer, now=self.now, **options)

    def units(self, *, opening: bool, **bar: Any) -> Iterator[TokenBatch]:
        """What `feed` takes: every batch, or those of the baseline. `bar` has tqdm's options."""
        if opening:
            yield from self._opening
            return
        limit, self.n_tokens = self.cutting["max_tokens"], 0
        total, unit = (len(self.texts), " texts") if limit is None else (limit, " tokens")
        with tqdm(total=None if self.wanted else total, unit=unit, **bar) as shown:
            for batch in self.batches():
                yield batch
                self.n_tokens += batch.n_tokens
                shown.update((batch.n_texts_read if limit is None else self.n_tokens) - shown.n)

    def feed(self, audience: Audience, units: Iterator[Any]) -> None:
        # A watch that saw no forward would warn.
        if (first := next(units, None)) is None:
            return
        # A watch reads a state after every other hook has, so the stop comes at the next one.
        stop, nowhere = max(max(states) for _, states in audience) + 1, torch.zeros(2, 0).long()
        with evaluating(self.anatomy), ExitStack() as stack:
            watches = [
                stack.enter_context(watch(self.anatomy, probe, states=states))
                for probe, states in audience
            ]
            for batch in chain([first], units):
                for each in watches:
                    each.step = batch.number
                if stop >= self.n_layers:
                    batch.run(self.anatomy)
                else:
                    self._read(batch, [stop], *nowhere)

    def read(self, states: Sequence[int]) -> Iterator[TokenStates]:
        for batch in self.batches():
            row, slot = real_slots(batch).nonzero().T
            with evaluating(self.anatomy):
                found = self._read(batch, states, row, slot)
            yield TokenStates(found, batch.token_ids[row, slot], slot)

    def identity(self) -> object:
        """Everything on which the states depend."""
        speller = [len(self.tokenizer or ()), getattr(self.tokenizer, "chat_template", None)]
        opening = [batch.token_ids.tolist() for batch in self._opening]
        return [fingerprint(self.anatomy), self.texts.full_digest, self.cutting, speller, opening]

    def manifest(self, *, baseline: bool = False, **settings: Any) -> dict[str, Any]:
        if baseline:
            settings["baseline_tokens"] = sum(batch.n_tokens for batch in self._opening)
        return make_manifest(self.anatomy, self.texts.digest, **self.cutting, **settings)

    def caveats(self) -> Iterator[str]:
        if self.texts.skipped:
            yield f"{len(self.texts.skipped)} bad rows were skipped."
        if (dtype := self.anatomy.dtype).itemsize < 4:
            yield f"The model ran in {dtype_name(dtype)}, which blurs cosines near 1."

    @cached_property
    def _opening(self) -> list[TokenBatch]:
        limit = min(BASELINE_TOKENS, self.cutting["max_tokens"] or BASELINE_TOKENS)
        return list(self.batches(max_tokens=limit))

    def _read(
        self, batch: TokenBatch, states: Sequence[int], row: Tensor, slot: Tensor
    ) -> dict[int, Tensor]:
        forward = partial(batch.run, self.anatomy)
        found = read_sites(self.anatomy, states, forward, (row, slot), stop_early=True)
        return dict(zip(states, found.values(), strict=True))


class StoredSource:
    """A stored run, which needs no model."""

    def __init__(self, run: Run, tokenizer: Any) -> None:
        if not len(run) or not run.stored_states:
            raise InputError(f"{run.path} holds no {'numbered state' if len(run) else 'tokens'}")
        self.run, self.tokenizer = run, tokenizer or local_tokenizer(run.model)
        self.name, self.n_layers, self.d_model = str(run.path), run.n_layers, run.d_model
        self.states, self.n_tokens = tuple(run.stored_states), len(run)
        self.slots = int(run.steps["n_tokens"].max())

    @cached_property
    def n_ids(self) -> int:
        return 1 + max(0, *(int(part.token_id.max()) for part in self.read(self.states[:1])))

    def units(self, *, opening: bool, **bar: Any) -> Iterable[list[int]]:
        """What `feed` takes: some steps at a time. The baseline too comes from all of them."""
        steps = self.run.steps["step"].unique().tolist()
        starts = tqdm(range(0, len(steps), _STEPS_AT_ONCE), **bar)
        return (steps[start : start + _STEPS_AT_ONCE] for start in starts)

    def feed(self, audience: Audience, units: Iterator[Any]) -> None:
        for steps in units:
            for probe, states in audience:
                self.run.feed(probe, states=states, steps=steps)

    def read(self, states: Sequence[int]) -> Iterator[TokenStates]:
        """In order, and whole on every rank."""
        batches: Iterable[tuple[Any, Any]] = self.run.batches(
            list(states),
            batch_size=BATCH_TOKENS,
            shuffle=False,
            columns=["token_id", "position"],
            buffer_bytes=_RUN_BUFFER_BYTES,
            share=(0, 1),
        )
        return (TokenStates(found, of["token_id"].long(), of["position"]) for found, of in batches)

    def identity(self) -> object:
        """Any file of the run that is written again makes it another."""
        path = self.run.path
        files = sorted(path.glob("shard-*")) if path.is_dir() else [path]
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return [self.manifest()["input_hash"], stamps, self.tokenizer is None]

    def manifest(self, *, baseline: bool = False, **settings: Any) -> dict[str, Any]:
        run = self.run
        about = {"model": run.model, "n_layers": run.n_layers, "run": run.path.name}
        return make_manifest(None, run.steps.astype(int).to_numpy().tolist(), **about, **settings)


def real_slots(batch: TokenBatch) -> Tensor:
    """[rows, slots], false for padding."""
    return (torch.ones_like(batch.token_ids) if batch.mask is None else batch.mask).bool()
