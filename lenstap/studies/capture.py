"""A corpus to a stored run: resumable, and split over ranks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from torch import nn
from tqdm.auto import tqdm

from lenstap.core import ranks
from lenstap.core.errors import InputError, LenstapError
from lenstap.core.result import Result
from lenstap.instrument.forwarding import Forwarding
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import IndicesLike
from lenstap.instrument.model.lockstep import together
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import (
    ForwardEnded,
    can_end_early,
    cpu_by_default,
    entry_point,
    evaluating,
)
from lenstap.instrument.model.sites import Site, SiteName, find_sites, listed, state_sites
from lenstap.instrument.observer import Source
from lenstap.instrument.store.capture import Capture, require_storable
from lenstap.instrument.store.format import Description
from lenstap.instrument.store.pooling import RowMeans
from lenstap.instrument.store.run import Run, load
from lenstap.instrument.store.shards import check_destination, list_folder, spans_of
from lenstap.instrument.text.stream import TokenBatch
from lenstap.instrument.watch.watch import resolve_states, watch
from lenstap.probes.identity import Identity
from lenstap.probes.probe import Probe
from lenstap.readers.corpus import Corpus, as_corpus
from lenstap.studies.capture_plan import Keep, Plan, Wishes

# Ranks meet after this many batches each. Left alone for days, one would end so far ahead of
# another that its wait passed the process group's timeout.
_BATCHES_BETWEEN_MEETINGS = 64


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CaptureResult(Result):
    kind = "capture"
    #: state, site, dtype, tokens, bytes
    stored: pd.DataFrame
    #: `lt.Identity` over the stored tokens, where those have states and embeddings of one width.
    identity: pd.DataFrame | None


@entry_point
def capture_corpus(
    model: Any,
    corpus: Any,
    path: str | os.PathLike[str],
    *probes: Probe,
    tokenizer: Any = None,
    bos: bool | None = None,
    length: int | None = None,
    batch_tokens: int = 1024,
    concatenate: bool = False,
    max_tokens: int | None = None,
    states: Iterable[int] | None = None,
    sites: SiteName | Iterable[SiteName] | None = None,
    token_ids: Iterable[int] | None = None,
    positions: IndicesLike = None,
    keep: Keep = "tokens",
    tags: bool = True,
    columns: dict[str, str] | None = None,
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
        corpus: Texts, chats, token ids or rows, or a file of them.
        length: The most tokens in a row. A longer text goes on in further rows.
        batch_tokens: The most token slots in a forward call.
        concatenate: Fill each row to `length` from texts joined by line ends.
        max_tokens: Take only the start of the corpus.
        states, sites, token_ids: As in `lt.watch`.
        positions: Numbers and slices in each row, or the roles of chats, such as "assistant".
        keep: "last" or "mean" stores one row for each text: its last token, or its tokens' mean.
        tags: Keep the corpus's other columns as tags.
        columns: The corpus's own name for the text, as in {"text": "statement"}.
        dtype, unembedding: As in `lt.Capture`.
    """
    texts = as_corpus(corpus, columns=columns, tags=tags)
    if not all(isinstance(probe, Probe) for probe in probes):
        raise InputError(f"after the path come probes, such as lt.Anisotropy(); got {probes!r}")
    token_ids = None if token_ids is None else sorted(set(map(int, token_ids)))
    wishes = Wishes(bos, length, batch_tokens, concatenate, max_tokens, token_ids, positions, keep)
    kept = Kept(states, sites, dtype, unembedding)
    return CorpusCapture(model, tokenizer, texts, path, wishes, kept, probes).run(progress)


class Kept(NamedTuple):
    """The arguments of `capture_corpus` that decide what each row holds."""

    states: Iterable[int] | None
    sites: SiteName | Iterable[SiteName] | None
    dtype: str | None
    unembedding: bool


class CorpusCapture:
    """One capture of a corpus. Making it checks every argument, and only `run` writes.

    With `afresh`, the caller is to discard the run that is there before calling `run`.
    """

    @entry_point
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        texts: Corpus,
        path: str | os.PathLike[str],
        wishes: Wishes,
        kept: Kept,
        probes: Iterable[Probe] = (),
        *,
        afresh: bool = False,
    ) -> None:
        self._anatomy = anatomy = Anatomy.of(model)
        self._texts, self._path, self._dtype = texts, path, kept.dtype
        found = None if afresh else _begun_run(Path(path).expanduser())
        self._plan = plan = Plan(anatomy, tokenizer, texts, wishes, found)
        self._capture = capture = Capture(
            path, dtype=kept.dtype, resume=True, unembedding=kept.unembedding, recipe=plan.recipe()
        )
        self._sites = sites = _sites(anatomy, kept.states, kept.sites)
        self._identity = _identity(anatomy, [site.name for site in sites], wishes.keep)
        self._probes = [*probes, *([] if self._identity is None else [self._identity])]
        self._shares = [probe.empty() for probe in self._probes]
        # Probes must see the same values whether a step is new or was stored earlier.
        self._live = self._shares if kept.dtype is None and wishes.keep != "mean" else []
        observers = (RowMeans(capture) if wishes.keep == "mean" else capture, *self._live)
        self._watch = watch(
            anatomy, *observers, sites=sites, token_ids=wishes.token_ids, positions=plan.positions
        )
        self._batches = plan.batches()

    def run(self, progress: bool) -> CaptureResult:
        with cpu_by_default(), together(self._anatomy.outermost):
            return self._run(progress)

    def _run(self, progress: bool) -> CaptureResult:
        done = _stored_steps(self._capture.path)
        with tqdm(total=len(self._texts), unit="text", desc="capture", disable=not progress) as bar:
            self._store(self._plan.tagged(_own_share(self._batches, done, bar)))
        ranks.gather(None)
        run = load(self._capture.path)
        _require_each_once(run)
        unseen = sorted(done) if self._live else run.steps["step"].tolist()
        _feed(run, self._shares, unseen, self._anatomy)
        for probe, share in zip(self._probes, self._shares, strict=True):
            probe.merge(share.merged_across_ranks())
        if ranks.rank() == 0 and not run.index_is_current:
            run.reindex()
        return self._result(run, len(done))

    def _store(self, batches: Iterator[tuple[TokenBatch, dict[str, Any]]]) -> None:
        anatomy, steps = self._anatomy, self._watch

        def stop(*_: object) -> None:
            raise ForwardEnded

        # Even with nothing to do, starting the capture checks that the run is this one.
        with suppress(ForwardEnded), evaluating(anatomy), steps, Hooks() as hooks:
            if (first := next(batches, None)) is None:
                stop()
            for module in _first_unwatched(anatomy, self._sites) if can_end_early(anatomy) else ():
                hooks.before(module, stop)
            for batch, tags in chain(filter(None, [first]), batches):
                steps.step = batch.number
                steps.tag(**tags)
                steps.select(self._plan.selected(batch))
                with suppress(ForwardEnded):
                    batch.run(anatomy)

    def _result(self, run: Run, n_resumed: int) -> CaptureResult:
        texts, plan, dtype = self._texts, self._plan, self._dtype
        facts = {"corpus": texts.name, "n_texts": len(texts), "run": str(self._path)}
        facts |= {"n_tokens": len(run), "n_steps": len(run.steps), "resumed_steps": n_resumed}
        facts |= {"ranks": ranks.world_size(), "tags": list(plan.tags.values())}
        converted = f"States were stored as {dtype}, and the probes read those stored values."
        return CaptureResult(
            stored=run.describe(),
            identity=None if self._identity is None else self._identity.compute(),
            manifest=make_manifest(self._anatomy, texts.digest, **facts, **plan.settings),
            caveats=(*plan.caveats(), *([converted] if dtype else [])),
        )


def _require_each_once(run: Run) -> None:
    """Refuse a run that holds a batch twice, as a surviving rank of a larger job can cause."""
    if len(twice := run.steps[run.steps.duplicated("step", keep=False)]):
        raise LenstapError(
            f"{run.path} holds {twice['step'].nunique():,} batches twice, from ranks "
            f"{sorted(set(twice['rank'].tolist()))}, so another job wrote to it at the same time. "
            "Make sure that it has ended, and capture to a new folder."
        )


def _begun_run(path: Path) -> Description | None:
    """The run to resume, as the first rank sees it. None if it has no steps, and so starts anew."""
    found = check_destination(path)
    return ranks.gather(found if found is not None and spans_of(list_folder(path)) else None)[0]


def _sites(anatomy: Anatomy, states: Iterable[int] | None, sites: Any) -> tuple[Site, ...]:
    wanted = [] if sites is None else listed(sites)
    if states is not None or sites is None:
        wanted += resolve_states(states, anatomy.n_states)
    found = find_sites(anatomy, wanted)
    require_storable(site.name for site in found if site.width is None)
    return found


def _identity(anatomy: Anatomy, names: list[str], keep: Keep) -> Identity | None:
    has_states = not set(names).isdisjoint(state_sites(anatomy.n_layers))
    width = getattr(anatomy.embedding, "embedding_dim", anatomy.d_model)
    return Identity() if has_states and width == anatomy.d_model and keep != "mean" else None


def _stored_steps(path: Path) -> set[int]:
    """The steps that all ranks have stored, listed before any rank adds to them."""
    done = set() if check_destination(path) is None else set(load(path).steps["step"].tolist())
    return ranks.gather(done)[0]


def _own_share(batches: Iterable[TokenBatch], done: set[int], bar: Any) -> Iterator[TokenBatch]:
    share = ranks.company.get().share()
    for batch in batches:
        if batch.number not in done and batch.number % share.out_of == share.number:
            yield batch
        bar.update(batch.n_texts_read - bar.n)
        if (batch.number + 1) % (_BATCHES_BETWEEN_MEETINGS * ranks.world_size()) == 0:
            ranks.gather(None)


def _first_unwatched(anatomy: Anatomy, sites: tuple[Site, ...]) -> list[nn.Module]:
    """Modules that a forward reaches only after these sites."""
    blocks = [block.module for block in anatomy.blocks]
    # State 0 is read on the way into the first block.
    if [site.name for site in sites] == [state_sites(anatomy.n_layers)[0]]:
        return list(blocks[0].children())
    needed = max(site.layer for site in sites) + 1
    return [block for block in blocks[needed:][:1] if block not in blocks[:needed]]


def _feed(run: Run, probes: list[Probe], unseen: list[int], anatomy: Anatomy) -> None:
    """Show the probes this rank's share of the stored steps that they did not see live."""
    if probes and (mine := ranks.own(unseen)):
        run.feed(_WithModel(anatomy, *probes), steps=mine, device=anatomy.device)


class _WithModel(Forwarding):
    """Shows probes stored steps as it would new ones: with the model's unembedding at hand."""

    def __init__(self, anatomy: Anatomy, *probes: Probe) -> None:
        super().__init__(*probes)
        self._anatomy = anatomy

    def start(self, source: Source) -> None:
        super().start(replace(source, anatomy=self._anatomy))
