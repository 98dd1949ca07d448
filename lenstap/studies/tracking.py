"""Drift over training: the same contexts, measured again every so many steps."""

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.core.statistics import ALPHA
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import cpu_by_default, require_head, undisturbed
from lenstap.instrument.model.sites import state_sites
from lenstap.interventions.causal.verdicts import DRIVES
from lenstap.probes.formulas import context_with_others, identity
from lenstap.probes.separations import cosine_separation
from lenstap.probes.splitting import WindowsResult
from lenstap.studies.builtin import read_contexts
from lenstap.studies.causal.inputs import check_senses
from lenstap.studies.causal.study import causal as causal_test
from lenstap.studies.contexts import ContextReader, as_read
from lenstap.studies.drift.curves import context_with_other_senses
from lenstap.studies.drift.trajectories import groups_of, labelled_words
from lenstap.studies.drift.word_batch import word_batches

METRICS = ("identity", "context", "separation", "norm", "context_across_senses")
CAUSAL_METRICS = ("effect", "recovery")
_COLUMNS = ("step", "word", "state", "site", *METRICS)
_FROM_VERDICTS = ("effect", "low", "high", "recovery", "gap", "verdict", "by_construction")
_NO_SEPARATION = (
    "Separation is empty, since it needs two senses of a word, and two contexts of one sense that "
    'are in different groups. result(value="identity") draws another measure.'
)


class DriftTracker:
    """Measures fixed contexts as a model trains, and leaves its RNG, mode and gradients alone.

        tracker = lt.DriftTracker(model, "senses.csv", every=100)
        for step, batch in enumerate(loader):
            tracker.update(step)
            ...
        tracker.compute()

    On a sharded model every rank must call it at the same steps. An open watch does not see it.
    `causal` also runs `lt.causal` each time; give True, or a dict of its options.
    """

    def __init__(
        self,
        model: nn.Module,
        contexts: Any,
        *,
        every: int = 100,
        tokenizer: Any = None,
        bos: bool | None = None,
        causal: bool | Mapping[str, Any] = False,
        columns: Mapping[str, str] | None = None,
    ) -> None:
        require_count("every", every)
        self._every, self._given, self._anatomy = every, model, Anatomy.of(model)
        self._model = model if isinstance(model, nn.Module) else self._anatomy.model
        reader = ContextReader(model, self._anatomy, tokenizer, bos)
        self._contexts, targets = reader.locate_all(read_contexts(contexts, columns=columns))
        self._tokenizer = reader.prompts.tokenizer if tokenizer is None else tokenizer
        self._bos = reader.added_bos
        self._targets = as_read(self._anatomy, targets)
        self._groups = groups_of(self._contexts, self._targets)
        self._causal = None if causal is False else self._causal_options(causal, bos)
        self._tables: dict[int, pd.DataFrame] = {}
        self._caveats: tuple[str, ...] = ()

    def update(self, step: int) -> pd.DataFrame | None:
        """Measure if `step` is a multiple of `every` and has not been measured yet."""
        require_count("step", step, least=0)
        due = step % self._every == 0 and int(step) not in self._tables
        return self.measure(step) if due else None

    @cpu_by_default()
    def measure(self, step: int) -> pd.DataFrame:
        """Measure now, and file the rows under `step`."""
        require_count("step", step, least=0)
        with _unnoticed(self._model):
            table = self._table(int(step), self._word_vectors())
            if self._causal is not None:
                table = table.merge(self._verdicts(self._causal), "left", on=["word", "state"])
                table[["separated", "used"]] = table[["separated", "used"]].astype("boolean")
        self._tables[int(step)] = table
        return table.copy()

    def merge(self, table: pd.DataFrame) -> None:
        """Take in the steps of another tracker's `compute()`, as when a run resumes."""
        # The tables of earlier releases lack the last column.
        if missing := [name for name in _COLUMNS[:-1] if name not in table]:
            raise InputError(f"expected a tracker's table; this one has no column {missing[0]!r}")
        for step in table["step"].unique():
            self._tables[int(step)] = table[table["step"] == step].copy()

    def compute(self) -> pd.DataFrame:
        """step, word, state, site, and the means of identity, context, separation and norm.

        `context` is over all pairs of a word's contexts. `context_across_senses` compares each
        only with those of other senses, as `lt.drift` does.
        The causal test adds `separated`, `used`, and the main columns of its verdicts.
        """
        tables = [self._tables[step] for step in sorted(self._tables)]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)

    def result(self, *, value: str = "separation") -> WindowsResult:
        """For `lt.save`, which draws one of the measures as state against step."""
        require_choice("value", value, METRICS + (() if self._causal is None else CAUSAL_METRICS))
        if not self._tables:
            raise InputError("the tracker has measured nothing yet: call update(step)")
        manifest = make_manifest(
            self._anatomy,
            self._contexts.records(),
            value=value,
            keys=["word"],
            steps=None,
            bos=self._bos,
            marked=self._contexts.marked,
        )
        table, caveats = self.compute(), [*self._contexts.notes, *self._caveats]
        if value == "separation" and table[value].isna().all():
            caveats.append(_NO_SEPARATION)
        return WindowsResult(
            windows=table, manifest=manifest, caveats=tuple(dict.fromkeys(caveats))
        )

    def _causal_options(self, given: object, bos: bool | None) -> dict[str, Any]:
        """What can be refused is refused now, and not some way into the run."""
        options = {} if given is True else given
        known = set(inspect.signature(causal_test).parameters) - {"model", "contexts"}
        if not isinstance(options, Mapping) or not set(options) <= known:
            raise InputError(f"causal takes True or a dict of {sorted(known)}; got {given!r}")
        check_senses(self._contexts, options.get("contrast"), skip_bad_rows=False)
        require_head(self._anatomy)
        if self._anatomy.needs_wrapper:
            raise InputError(self._anatomy.needs_wrapper)
        defaults = {"tokenizer": self._tokenizer, "bos": bos, "detail": False, "placebos": False}
        return {**defaults, **options}

    def _verdicts(self, options: dict[str, Any]) -> pd.DataFrame:
        result = causal_test(self._given, self._contexts, **options)
        self._caveats, verdicts = result.caveats, result.verdicts
        return verdicts[["word", "state"]].assign(
            separated=verdicts["separation_p"] < ALPHA,
            used=(verdicts["verdict"] == DRIVES) & ~verdicts["by_construction"],
            **{name: verdicts[name] for name in _FROM_VERDICTS},
        )

    def _word_vectors(self) -> Tensor:
        """[1 + states, contexts, d_model] on the CPU: the embedding, and then each state."""
        # Only each word's own states are read, and a soft prompt does not get in the way of that.
        anatomy = replace(self._anatomy, needs_wrapper=None)
        shape = (1 + anatomy.n_states, len(self._targets), anatomy.d_model)
        vectors = torch.full(shape, torch.nan, dtype=torch.float32)
        for target in self._targets:
            if target.prompt.media:  # The vision tower may have been trained since.
                target.prompt.media.merged.clear()
        for batch in word_batches(anatomy, self._targets, "last"):
            embedding, states = batch.read_states()
            vectors[1:, batch.indices] = torch.stack([batch.last(state) for state in states])
            if embedding.shape[1] == anatomy.d_model:  # A narrower table gives no identity.
                vectors[0, batch.indices] = batch.last(embedding)
        return vectors

    def _table(self, step: int, vectors: Tensor) -> pd.DataFrame:
        contexts, rows = self._contexts, []
        labelled = {word: (indices, senses) for word, indices, senses in labelled_words(contexts)}
        embedding, states = vectors[0], vectors[1:]
        across = [context_with_other_senses(contexts, hidden) for hidden in states]
        for word, members in contexts.by_word().items():
            for state, site in enumerate(state_sites(self._anatomy.n_layers)):
                hidden, separation = states[state, members], torch.nan
                if word in labelled:
                    indices, senses = labelled[word]
                    gap = cosine_separation(states[state, indices], senses, self._groups[indices])
                    separation = gap.separation
                measured: tuple[Tensor | float, ...] = (
                    identity(hidden, embedding[members]).mean(),
                    context_with_others(hidden).mean(),
                    separation,
                    hidden.norm(dim=-1).mean(),
                    across[state][members].mean(),
                )
                rows.append((step, word, state, site, *map(float, measured)))
        return pd.DataFrame(rows, columns=_COLUMNS)


@contextmanager
def _unnoticed(model: nn.Module) -> Iterator[None]:
    gpus = {p.device.index for p in model.parameters() if p.device.type == "cuda"}
    # From another thread, putting the generators back would rewind those of a loop that runs on.
    in_loop = threading.current_thread() is threading.main_thread()
    with undisturbed(model), torch.random.fork_rng(devices=gpus, enabled=in_loop):
        yield
