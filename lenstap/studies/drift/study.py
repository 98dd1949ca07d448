"""`lt.drift`: everything that is measured on the trajectories of marked words."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pandas as pd

from lenstap.core.result import Result
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import entry_point, evaluating
from lenstap.instrument.text.encoding import uses_bos
from lenstap.probes.baseline import Baseline
from lenstap.probes.formulas import HALF_LIFE_THRESHOLD
from lenstap.readers.contexts import Contexts, RatedPair
from lenstap.readers.corpus import as_corpus
from lenstap.readers.table import Columns
from lenstap.studies.builtin import read_contexts
from lenstap.studies.contexts import ContextReader, as_read
from lenstap.studies.drift import caveats, curves, scores, settings
from lenstap.studies.drift.baseline import measure_baseline, ordinary_tokens
from lenstap.studies.drift.components import component_tables
from lenstap.studies.drift.predictions import prediction_tables
from lenstap.studies.drift.separation import last_step_table, separation_table
from lenstap.studies.drift.settings import Settings
from lenstap.studies.drift.trajectories import Trajectories, read_trajectories

_DETAIL_FOR_ANY_WORD = 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DriftResult(Result):
    """The tables are described in docs/drift.md. One that does not apply is None."""

    kind = "drift"
    summary: pd.DataFrame
    identity: pd.DataFrame
    context: pd.DataFrame
    separation: pd.DataFrame
    norms: pd.DataFrame
    last_step: pd.DataFrame
    baseline: pd.DataFrame
    next_tokens: pd.DataFrame | None = None
    lens: pd.DataFrame | None = None
    attribution: pd.DataFrame | None = None
    sources: pd.DataFrame | None = None
    projection: pd.DataFrame | None = None
    relatedness: pd.DataFrame | None = None
    pair_accuracy: pd.DataFrame | None = None
    neighbour_accuracy: pd.DataFrame | None = None


@entry_point
def drift(
    model: Any,
    contexts: Any,
    *,
    tokenizer: Any = None,
    bos: bool | None = None,
    pooling: str = "last",
    threshold: float = HALF_LIFE_THRESHOLD,
    baseline: Any = None,
    baseline_tokens: int = settings.BASELINE_TOKENS,
    detail: int = settings.DETAIL,
    max_pairs: int = settings.MAX_PAIRS,
    permutations: int = settings.PERMUTATIONS,
    seed: int = 0,
    columns: Columns | None = None,
    skip_bad_rows: bool = False,
    progress: bool = False,
) -> DriftResult:
    """Follow marked words through every state of a model.

        result = lt.drift(model, "builtin:light")
        result.separation

    Args:
        contexts: A path, "builtin:NAME", a DataFrame, dicts or `WordInContext`s. A row
            without a word is read at its last token.
        pooling: Read a word of several tokens at the "last", the "first" or as their "mean".
        threshold: The identity that defines the half-life.
        baseline: A corpus (a path or texts) for the adjusted and z-scored forms. By default
            they use the other tokens of the contexts. About `baseline_tokens` are sampled.
        detail: The lens, attribution and projection use at most this many contexts; 0 skips them.
        max_pairs: Beyond this many pairs, the context table holds a sample of each word's.
        columns: A table's own names for the columns, as in `{"text": "statement"}`.
    """
    chosen = Settings(pooling, threshold, baseline_tokens, detail, max_pairs, permutations, seed)
    read = read_contexts(contexts, columns=columns, skip_bad_rows=skip_bad_rows)
    settings.require_within_limit(read)
    corpus = None if baseline is None else as_corpus(baseline, skip_bad_rows=skip_bad_rows)
    anatomy = Anatomy.of(model)
    reader = ContextReader(model, anatomy, tokenizer, bos)
    tokenizer = reader.prompts.tokenizer
    read, targets = reader.locate_all(read, skip_bad_rows=skip_bad_rows)
    source, sample = ordinary_tokens(anatomy, tokenizer, corpus, targets, bos, chosen)
    targets = as_read(anatomy, targets)
    detailed = _detailed(read, chosen.detail, chosen.seed)
    with evaluating(anatomy):
        paths = read_trajectories(anatomy, read, targets, pooling, progress)
        yardstick, anisotropy = measure_baseline(anatomy, sample, progress)
        tables, no_predictions = prediction_tables(anatomy, tokenizer, paths, detailed, progress)
        tables |= component_tables(anatomy, tokenizer, paths, detailed, pooling, progress)
    pairs, n_pairs = curves.choose_pairs(read, chosen.max_pairs, chosen.seed)
    return DriftResult(
        **_geometry(paths, yardstick, pairs, chosen, progress),
        **tables,
        baseline=anisotropy,
        projection=curves.projection_table(paths, detailed),
        caveats=(
            *caveats.input_caveats(read, targets, anatomy.causal),
            *caveats.group_caveats(read, paths.groups),
            *caveats.pooling_caveats(targets, pooling),
            *caveats.precision_caveats(anatomy.dtype),
            *caveats.baseline_caveats(anisotropy, source),
            *no_predictions,
            *caveats.attribution_caveats(tables, anatomy.post_norm),
            *caveats.sampling_caveats(len(detailed), len(read), len(pairs), n_pairs),
        ),
        manifest=make_manifest(
            anatomy,
            read.records(),
            **vars(chosen),
            bos=uses_bos(tokenizer, bos, not anatomy.causal),
            marked=read.marked,
            format=read.format,
            n_contexts=len(read),
            baseline=source,
            baseline_hash=corpus and corpus.digest,
        ),
    )


def _geometry(
    paths: Trajectories,
    yardstick: Baseline,
    pairs: Sequence[RatedPair],
    chosen: Settings,
    progress: bool,
) -> dict[str, Any]:
    """The tables that need nothing but the states."""
    each = curves.context_curves(paths, yardstick)
    paired = curves.pair_curves(paths, pairs, yardstick)
    identity = paths.by_state(paths.labels(), **each)
    return {
        "summary": curves.summary_table(paths, each, chosen.threshold),
        "identity": identity,
        "context": paths.by_state(curves.pair_labels(paths.contexts, pairs), **paired),
        "separation": separation_table(paths, yardstick, chosen, progress),
        "norms": curves.norms_table(identity),
        "last_step": last_step_table(paths),
        "relatedness": scores.relatedness_table(paths, paired),
        "pair_accuracy": scores.pair_accuracy_table(paths, paired, chosen.seed),
        "neighbour_accuracy": scores.neighbour_accuracy_table(paths, yardstick, chosen.seed),
    }


def _detailed(contexts: Contexts, limit: int, seed: int) -> list[int]:
    """All contexts, or a sample that takes each word's senses in turn."""
    if len(contexts) <= limit:
        return list(range(len(contexts)))
    generator, words = random.Random(seed), list(contexts.by_word().values())
    quota = max(_DETAIL_FOR_ANY_WORD, limit // len(words))
    chosen: list[int] = []
    for indices in generator.sample(words, len(words)):
        senses: dict[str | None, list[int]] = {}
        for index in generator.sample(indices, len(indices)):
            senses.setdefault(contexts[index].sense, []).append(index)
        in_turn = [i for turn in zip_longest(*senses.values()) for i in turn if i is not None]
        chosen += in_turn[:quota]
    return sorted(chosen[:limit])
