"""A corpus to a stored run: resumable, and split over ranks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core import ranks
from lenstap.core.errors import InputError
from lenstap.core.result import Result, digest
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import fingerprint, make_manifest
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.observer import Batch, Observer, Source
from lenstap.instrument.store.capture import Capture
from lenstap.instrument.store.run import load
from lenstap.instrument.store.shards import check_destination
from lenstap.instrument.text.encoding import encode, tokenizer_for, uses_bos
from lenstap.instrument.text.stream import TokenBatch, row_length, token_batches
from lenstap.instrument.watch.watch import Watch, resolve_states, watch
from lenstap.probes.identity import Identity
from lenstap.probes.probe import Probe
from lenstap.readers.corpus import Corpus, as_corpus

# Ranks meet after this many batches each. Left alone for days, one would end so far ahead of
# another that its wait passed the process group's timeout.
_BATCHES_BETWEEN_MEETINGS = 64


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CaptureResult(Result):
    kind: ClassVar[str] = "capture"
    #: state, site, dtype, tokens, bytes
    stored: pd.DataFrame
    #: `lt.Identity` over the stored tokens, unless the model's embeddings have another width.
    identity: pd.DataFrame | None


def capture_corpus(
    model: Any,
    corpus: "str | os.PathLike[str] | Iterable[str]",
    path: str | os.PathLike[str],
    *probes: Probe,
    tokenizer: Any = None,
    bos: bool | None = None,
    length: int | None = None,
    batch_tokens: int = 1024,
    concatenate: bool = False,
    max_tokens: int | None = None,
    states: Iterable[int] | None = None,
    token_ids: Iterable[int] | None = None,
    positions: Iterable[int] | None = None,
    dtype: str | None = None,
    unembedding: bool = False,
    progress: bool = False,
) -> CaptureResult:
    """Store the states of every token of a corpus, without computing logits.

        lt.capture_corpus(model, "wiki.txt", "runs/wiki", anisotropy)

    The same call goes on after an interruption. Under torch.distributed, the ranks share the
    batches. Either way the run has the same rows, and `probes` end with the whole run's values.
    Tokens are tagged with `text` and `offset`, which say where their row starts in the corpus.

    Args:
        corpus: Texts, or a text, JSON Lines or Parquet file.
        length: The most tokens in a row. A longer text goes on in further rows.
        batch_tokens: The most token slots in a forward call.
        concatenate: Fill each row to `length` from texts joined by line ends.
        max_tokens: Take only the start of the corpus.
        states, token_ids, positions: As in `lt.watch`.
        dtype, unembedding: As in `lt.Capture`.
    """
    texts, anatomy = as_corpus(corpus), Anatomy.of(model)
    if not all(isinstance(probe, Probe) for probe in probes):
        raise InputError(f"after the path come probes, such as lt.Anisotropy(); got {probes!r}")
    tokenizer = tokenizer_for(model, tokenizer)
    kept = resolve_states(states, anatomy.n_states)
    batching: dict[str, Any] = {
        "bos": uses_bos(tokenizer, bos),
        "length": row_length(anatomy, length),
        "batch_tokens": batch_tokens,
        "concatenate": concatenate,
        "max_tokens": max_tokens,
    }
    selection: dict[str, Any] = {"token_ids": _sorted(token_ids), "positions": _sorted(positions)}
    recipe = _fingerprints(anatomy, tokenizer, texts, path) | batching | selection
    capture = Capture(path, dtype=dtype, resume=True, unembedding=unembedding, recipe=recipe)
    batches = token_batches(texts, tokenizer, format_1_joining=True, **batching)

    has_identity = getattr(anatomy.embedding, "embedding_dim", anatomy.d_model) == anatomy.d_model
    wanted = [*probes, *([Identity()] if has_identity else [])]
    shares = [probe.empty() for probe in wanted]
    # Probes must see the same values whether a step is new or was stored earlier.
    live = shares if dtype is None else []
    done = _stored_steps(capture.path)
    with tqdm(total=len(texts), unit="text", desc="capture", disable=not progress) as bar:
        todo = _own_share(batches, done, bar)
        if (first := next(todo, None)) is None:
            _require_same_run(capture, anatomy, kept)
        else:
            with evaluating(model), watch(model, capture, *live, states=kept, **selection) as steps:
                _run(anatomy, steps, chain([first], todo), last_state=kept[-1])
    ranks.gather(None)

    run = load(capture.path)
    unseen = sorted(done) if live else run.steps["step"].tolist()
    if shares and (mine := unseen[ranks.rank() :: ranks.world_size()]):
        run.feed(*(_WithModel(s, anatomy) for s in shares), steps=mine, device=anatomy.device)
    for probe, share in zip(wanted, shares, strict=True):
        probe.merge(share.merged_across_ranks())
    if ranks.rank() == 0 and not run.index_is_current:
        run.reindex()

    facts = {"corpus": texts.name, "n_texts": len(texts), "run": str(path), "n_tokens": len(run)}
    facts |= {"n_steps": len(run.steps), "resumed_steps": len(done), "ranks": ranks.world_size()}
    return CaptureResult(
        stored=run.describe(),
        identity=wanted[-1].compute() if has_identity else None,
        manifest=make_manifest(anatomy, texts.digest, **facts, **batching, **selection),
        caveats=_caveats(texts, dtype),
    )


def _sorted(values: Iterable[int] | None) -> list[int] | None:
    return None if values is None else sorted(set(map(int, values)))


def _fingerprints(anatomy: Anatomy, tokenizer: Any, texts: Corpus, path: Any) -> dict[str, Any]:
    found = check_destination(Path(path).expanduser())
    return {
        "corpus": texts.digest[:16],
        "weights": fingerprint(anatomy, found.recipe.get("weights") if found else None),
        "tokenizer": digest([len(tokenizer), encode(tokenizer, next(iter(texts)))])[:16],
    }


def _stored_steps(path: Path) -> set[int]:
    """Of every rank, as they were before any rank added to them."""
    done = set() if check_destination(path) is None else set(load(path).steps["step"].tolist())
    return ranks.gather(done)[0]


def _own_share(batches: Iterable[TokenBatch], done: set[int], bar: Any) -> Iterator[TokenBatch]:
    for batch in batches:
        if batch.number not in done and batch.number % ranks.world_size() == ranks.rank():
            yield batch
        bar.update(batch.n_texts_read - bar.n)
        if (batch.number + 1) % (_BATCHES_BETWEEN_MEETINGS * ranks.world_size()) == 0:
            ranks.gather(None)


class _WithModel(Observer):
    """Shows a probe stored steps as it is shown new ones: with the model's unembedding at hand."""

    def __init__(self, probe: Probe, anatomy: Anatomy) -> None:
        self._probe, self._anatomy = probe, anatomy

    def start(self, source: Source) -> None:
        self._probe.start(replace(source, anatomy=self._anatomy))

    def begin_step(self, batch: Batch) -> None:
        self._probe.begin_step(batch)

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        self._probe.update(state, hidden, batch)

    def end_step(self, batch: Batch, complete: bool) -> None:
        self._probe.end_step(batch, complete)

    def close(self) -> None:
        self._probe.close()


def _require_same_run(capture: Capture, anatomy: Anatomy, states: tuple[int, ...]) -> None:
    """Nothing is left to do, but starting the capture checks that the run is this one."""
    capture.start(Source(anatomy.name, anatomy.n_layers, anatomy.d_model, states, anatomy))
    capture.close()


class _NoStateLeft(Exception):
    """Ends a forward whose remaining blocks nobody watches."""


def _run(anatomy: Anatomy, steps: Watch, batches: Iterable[TokenBatch], last_state: int) -> None:
    def stop(*_: object) -> None:
        raise _NoStateLeft

    with Hooks() as hooks:
        for unwatched in anatomy.blocks[last_state:][:1]:
            hooks.before(unwatched.module, stop)
        for batch in batches:
            steps.step = batch.number
            steps.tag(text=batch.text, offset=batch.offset)
            with suppress(_NoStateLeft):
                batch.run(anatomy)


def _caveats(texts: Corpus, dtype: str | None) -> tuple[str, ...]:
    caveats = []
    if texts.skipped:
        caveats.append(f"Bad rows of {texts.name} were skipped: {'; '.join(texts.skipped[:3])}")
    if dtype is not None:
        caveats.append(f"States were stored as {dtype}, and the probes read those stored values.")
    return tuple(caveats)
