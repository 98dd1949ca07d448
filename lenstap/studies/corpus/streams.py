"""Where a corpus study's states come from: a model that reads texts, or a stored run."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from tqdm.auto import tqdm

from lenstap.core.errors import InputError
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
from lenstap.studies.corpus.tally import Tally

#: Z-scoring needs its statistics in advance, so this many tokens are read twice.
BASELINE_TOKENS = 4096
DEFAULT_LENGTH = 256
_STEPS_AT_ONCE = 64

#: Probes, each with the states that it is shown.
Audience = Sequence[tuple[Probe, Sequence[int]]]


class Texts:
    """A model and the texts that it is to read."""

    def __init__(
        self,
        anatomy: Anatomy,
        texts: Corpus,
        tokenizer: Any,
        *,
        length: int | None,
        bos: bool | None,
        **batching: Any,
    ) -> None:
        self._anatomy, self._texts = anatomy, texts
        self.tokenizer = tokenizer_for(anatomy, tokenizer)
        self.states, self.d_model = tuple(range(anatomy.n_states)), anatomy.d_model
        length = row_length(anatomy, length, DEFAULT_LENGTH)
        bos = uses_bos(self.tokenizer, bos, not anatomy.causal)
        self._batching = batching | {"length": length, "bos": bos}
        self._batches(batching["max_tokens"])  # Bad settings are refused before any work.
        self._opening = list(self._batches(min(BASELINE_TOKENS, batching["max_tokens"] or 2**62)))
        #: The most slots in one step.
        self.slots = padded_width(anatomy, length) * max(batching["batch_tokens"], length) // length
        #: Known once the whole has been shown.
        self.n_tokens = 0

    def show(self, audience: Audience, tally: Tally, bar: dict[str, Any], *, survey: bool) -> None:
        """Run the texts, or for the `survey` only their opening. `bar` holds tqdm's options."""
        mine = tally.own_share(enumerate(self._opening if survey else self._counted(bar)))
        # A watch that saw no forward would warn.
        if (first := next(mine, None)) is None:
            return
        last = max(max(states) for _, states in audience)
        with evaluating(self._anatomy), ExitStack() as stack:
            watches = [
                stack.enter_context(watch(self._anatomy, probe, states=states))
                for probe, states in audience
            ]
            for number, batch in chain([first], mine):
                for each in watches:
                    each.step = number
                self._run(batch, last)

    def identity(self) -> object:
        """Everything on which the states depend."""
        speller = [len(self.tokenizer), getattr(self.tokenizer, "chat_template", None)]
        opening = [batch.token_ids.tolist() for batch in self._opening]
        model = fingerprint(self._anatomy)
        return [model, self._texts.full_digest, self._batching, speller, opening]

    def manifest(self, **settings: Any) -> dict[str, Any]:
        settings["baseline_tokens"] = sum(batch.n_tokens for batch in self._opening)
        return make_manifest(self._anatomy, self._texts.digest, **self._batching, **settings)

    def caveats(self) -> Iterator[str]:
        if self._texts.skipped:
            yield f"{len(self._texts.skipped)} bad rows were skipped."
        if (dtype := self._anatomy.dtype).itemsize < 4:
            name = str(dtype).removeprefix("torch.")
            yield f"The model ran in {name}, which blurs cosines near 1."

    def _batches(self, max_tokens: int | None) -> Iterator[TokenBatch]:
        batching: dict[str, Any] = self._batching | {"max_tokens": max_tokens}
        texts, bidirectional = self._texts.with_blanks(), not self._anatomy.causal
        return token_batches(texts, self.tokenizer, bidirectional=bidirectional, **batching)

    def _counted(self, options: dict[str, Any]) -> Iterator[TokenBatch]:
        limit, self.n_tokens = self._batching["max_tokens"], 0
        total, unit = (len(self._texts), " texts") if limit is None else (limit, " tokens")
        with tqdm(total=total, unit=unit, **options) as bar:
            for batch in self._batches(limit):
                yield batch
                self.n_tokens += batch.n_tokens
                bar.update((batch.n_texts_read if limit is None else self.n_tokens) - bar.n)

    def _run(self, batch: TokenBatch, last_state: int) -> None:
        forward = partial(batch.run, self._anatomy)
        # A watch reads a state after every other hook has, so the stop comes at the next one.
        if (stop := last_state + 1) >= self._anatomy.n_layers:
            forward()
        else:
            nowhere = torch.zeros(0, dtype=torch.long)
            read_sites(self._anatomy, stop, forward, (nowhere, nowhere), stop_early=True)


class Stored:
    """A stored run, which needs no model."""

    def __init__(self, run: Run, tokenizer: Any) -> None:
        if not len(run) or not run.stored_states:
            raise InputError(f"{run.path} holds no {'numbered state' if len(run) else 'tokens'}")
        self._run, self.tokenizer = run, tokenizer or local_tokenizer(run.model)
        self.states, self.d_model = tuple(run.stored_states), run.d_model
        self.slots, self.n_tokens = int(run.steps["n_tokens"].max()), len(run)

    def show(self, audience: Audience, tally: Tally, bar: dict[str, Any], *, survey: bool) -> None:
        """The survey too reads all of it."""
        steps = self._run.steps["step"].unique().tolist()
        starts: Iterable[int] = tqdm(range(0, len(steps), _STEPS_AT_ONCE), **bar)
        for start in tally.own_share(starts):
            for probe, states in audience:
                self._run.feed(probe, states=states, steps=steps[start : start + _STEPS_AT_ONCE])

    def identity(self) -> object:
        """Any file of the run that is written again makes it another."""
        path = self._run.path
        files = sorted(path.glob("shard-*")) if path.is_dir() else [path]
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return [self.manifest()["input_hash"], stamps, self.tokenizer is None]

    def manifest(self, **settings: Any) -> dict[str, Any]:
        run = self._run
        about = {"model": run.model, "n_layers": run.n_layers, "run": run.path.name}
        return make_manifest(None, run.steps.astype(int).to_numpy().tolist(), **about, **settings)

    def caveats(self) -> Iterator[str]:
        if len(self.states) < self._run.n_layers + 2:
            yield "The run holds only some states, so a half-life is the first among those."
