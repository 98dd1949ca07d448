"""`lt.drift`: everything that is measured on the trajectories of marked words."""

import random
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Real
from typing import Any, ClassVar

import pandas as pd

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.core.result import Result
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.text.encoding import tokenizer_for, uses_bos
from lenstap.probes.formulas import HALF_LIFE_THRESHOLD
from lenstap.readers.contexts import Contexts
from lenstap.readers.corpus import as_corpus
from lenstap.studies.builtin import load_contexts
from lenstap.studies.drift import caveats, curves, scores, settings
from lenstap.studies.drift.baseline import corpus_sample, measure_baseline, own_sample
from lenstap.studies.drift.components import attribution_table, sources_table
from lenstap.studies.drift.curves import projection_table
from lenstap.studies.drift.predictions import lens_table, next_tokens_table
from lenstap.studies.drift.separation import last_step_table, separation_table
from lenstap.studies.drift.trajectories import trace
from lenstap.studies.drift.writes import read_writes
from lenstap.studies.targets import locate_all

_DETAIL_FOR_ANY_WORD = 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DriftResult(Result):
    """The tables are described in docs/drift.md. One that does not apply is None."""

    kind: ClassVar[str] = "drift"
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
    skip_bad_rows: bool = False,
    progress: bool = False,
) -> DriftResult:
    """Follow marked words through every state of a model.

        result = lt.drift(model, "builtin:light")
        result.separation

    Args:
        contexts: A path, "builtin:NAME", a DataFrame, dicts or `WordInContext`s.
        pooling: Read a word of several tokens at the "last", the "first" or as their "mean".
        threshold: The identity that defines the half-life.
        baseline: A corpus (a path or texts) for the adjusted and z-scored forms. By default
            they use the other tokens of the contexts. About `baseline_tokens` are sampled.
        detail: The lens, attribution and projection use at most this many contexts; 0 skips them.
        max_pairs: Beyond this many pairs, the context table holds a sample of each word's.
    """
    require_choice("pooling", pooling, settings.POOLINGS)
    if not isinstance(threshold, Real) or not -1 <= float(threshold) <= 1:
        raise InputError(f"threshold is a cosine, from -1 to 1; got {threshold!r}")
    require_count("baseline_tokens", baseline_tokens, 2)
    require_count("detail", detail, 0)
    require_count("max_pairs", max_pairs)
    require_count("permutations", permutations)
    require_count("seed", seed, 0)
    seed = int(seed)
    read = load_contexts(contexts, skip_bad_rows=skip_bad_rows)
    settings.require_within_limit(read)
    corpus = None if baseline is None else as_corpus(baseline, skip_bad_rows=skip_bad_rows)
    anatomy, tokenizer = Anatomy.of(model), tokenizer_for(model, tokenizer)
    bos = uses_bos(tokenizer, bos)
    read, targets = locate_all(anatomy, tokenizer, read, bos=bos, skip_bad_rows=skip_bad_rows)
    if corpus is None:
        source = "the other tokens of the texts"
        sample = own_sample(targets, tokens=baseline_tokens, seed=seed)
    else:
        source = f"the texts of {corpus.name}"
        sample = corpus_sample(
            corpus, tokenizer, anatomy, bos=bos, tokens=baseline_tokens, seed=seed
        )
    chosen = _detailed(read, detail, seed)
    notes = [*caveats.input_caveats(read, targets, bos), *caveats.pooling_caveats(targets, pooling)]
    notes += caveats.precision_caveats(anatomy.dtype)

    tables: dict[str, Any] = {}
    with evaluating(model):
        paths = trace(anatomy, read, targets, pooling, progress)
        yardstick, tables["baseline"] = measure_baseline(anatomy, sample, progress)
        notes += caveats.baseline_caveats(tables["baseline"], source)
        if anatomy.unembedding is not None:
            tables["next_tokens"] = next_tokens_table(anatomy, tokenizer, paths)
            if chosen:
                tables["lens"] = lens_table(anatomy, tokenizer, paths, chosen, progress)
        if chosen:
            writes = read_writes(anatomy, [targets[index] for index in chosen], pooling, progress)
            shares = tables["attribution"] = attribution_table(anatomy, paths, chosen, writes)
            tables["sources"] = sources_table(tokenizer, paths, chosen, writes, shares)
            notes += caveats.attribution_caveats(shares, tables["sources"])
            del writes

    pairs, n_pairs = curves.choose_pairs(read, max_pairs, seed)
    notes += caveats.sampling_caveats(len(chosen), len(read), len(pairs), n_pairs)
    each, paired = (
        curves.context_curves(paths, yardstick),
        curves.pair_curves(paths, pairs, yardstick),
    )
    identity = paths.by_state(paths.labels(), **each)
    return DriftResult(
        summary=curves.summary_table(paths, each, threshold),
        identity=identity,
        context=paths.by_state(curves.pair_labels(read, pairs), **paired),
        separation=separation_table(
            paths, yardstick, permutations=permutations, seed=seed, progress=progress
        ),
        norms=curves.norms_table(identity),
        last_step=last_step_table(paths),
        projection=projection_table(paths, chosen),
        relatedness=scores.relatedness_table(paths, paired),
        pair_accuracy=scores.pair_accuracy_table(paths, paired, seed),
        neighbour_accuracy=scores.neighbour_accuracy_table(paths, yardstick, seed),
        **tables,
        caveats=tuple(notes),
        manifest=make_manifest(
            anatomy,
            read.records(),
            seed=seed,
            bos=bos,
            format=read.format,
            n_contexts=len(read),
            pooling=pooling,
            threshold=float(threshold),
            baseline=source,
            baseline_hash=corpus and corpus.digest,
            baseline_tokens=int(baseline_tokens),
            detail=int(detail),
            max_pairs=int(max_pairs),
            permutations=int(permutations),
        ),
    )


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
