"""What a reader must know before trusting a drift study."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd
import torch

from lenstap.instrument.text.words import Target
from lenstap.readers.contexts import Contexts
from lenstap.studies.drift.separation import labelled_words

FEW_CONTEXTS = 10
FEW_BASELINE_TOKENS = 1000


def input_caveats(contexts: Contexts, targets: Sequence[Target], bos: bool) -> Iterator[str]:
    yield from contexts.notes
    if contexts.skipped:
        yield f"{len(contexts.skipped)} bad row(s) were skipped. The first: {contexts.skipped[0]}."
    sizes = {word: min(Counter(senses).values()) for word, _, senses in labelled_words(contexts)}
    if not sizes and not contexts.pairs:
        yield "No word has contexts of two senses, so there is no separation to measure."
    if few := [word for word, size in sizes.items() if size < FEW_CONTEXTS]:
        yield (
            f"Few contexts: a sense has fewer than {FEW_CONTEXTS} for {_some(few)}. Separation "
            "then describes these sentences, wording and all, and not the senses in general. "
            "It is undefined with one context a sense, and six contexts cannot reach significance."
        )
    if first := [c.id for c, t in zip(contexts, targets, strict=True) if t.first <= bos]:
        sink = "" if bos else " Position 0 is also an attention sink, with a huge norm."
        yield (
            f"No left context: the word opens the text in {_some(first)}. A causal model has "
            f"read nothing there that could tell its senses apart.{sink}"
        )
    twins: dict[tuple[int, ...], list[int]] = {}
    for index, target in enumerate(targets):
        twins.setdefault(target.through_word, []).append(index)
    if alike := [contexts[i].id for group in twins.values() if len(group) > 1 for i in group]:
        equal = sum(targets[p.a].through_word == targets[p.b].through_word for p in contexts.pairs)
        pairs = f" This holds for {equal} of the {len(contexts.pairs)} pairs." if equal else ""
        yield (
            f"Some texts agree up to the word: {_some(alike)}. A causal model cannot see what "
            f"follows a word, so their states are equal.{pairs}"
        )
    spelled = {
        word: {targets[i].through_word[targets[i].first :] for i in indices}
        for word, indices in contexts.by_word().items()
    }
    if mixed := [word for word, spellings in spelled.items() if len(spellings) > 1]:
        yield (
            f"The same word has different tokens (by case, inflection or a leading space) for "
            f"{_some(mixed)}. Such contexts may differ before any context is read, which shows as "
            "context dominance at state 0."
        )


def pooling_caveats(targets: Sequence[Target], pooling: str) -> Iterator[str]:
    if count := sum(target.last > target.first for target in targets):
        how = "as the mean of them" if pooling == "mean" else f"at the {pooling} one"
        yield f"In {count} context(s) the word has several tokens, and is read {how}."


def precision_caveats(dtype: torch.dtype) -> Iterator[str]:
    if torch.finfo(dtype).bits < 32:
        yield (
            f"Low precision: {str(dtype).removeprefix('torch.')} rounds each activation by up to "
            f"{torch.finfo(dtype).eps / 2:.2%}, which can blur small separations and reorder next "
            "tokens. Use float32 for figures that you report."
        )


def baseline_caveats(table: pd.DataFrame, source: str) -> Iterator[str]:
    if table.empty:
        yield f"Adjusted and z-scored forms are empty: {source} give no baseline. Pass a corpus."
    elif (count := int(table["n"].min())) < FEW_BASELINE_TOKENS:
        yield (
            f"Adjusted and z-scored forms rest on only {count} tokens, from {source}, and are "
            "rough. A baseline corpus of ordinary text (--baseline) makes them comparable."
        )


def attribution_caveats(tables: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    if (attribution := tables.get("attribution")) is None:
        return
    size = attribution["identity"].abs()
    if size[attribution["component"] == "other"].sum() > 0.02 * size.sum():
        yield (
            "This model's blocks do more than add attention and MLP outputs to the stream. "
            'What those do not explain is the component "other" of the attribution.'
        )
    if tables["sources"].empty:
        yield "This model shows no attention patterns by head, so no source tokens are listed."


def sampling_caveats(detailed: int, contexts: int, pairs: int, all_pairs: int) -> Iterator[str]:
    if 0 < detailed < contexts:
        yield (
            f"The lens, attribution and trajectory picture use {detailed} of the {contexts} "
            "contexts, drawn evenly from the senses; --detail raises that. The attribution sums "
            "to the change in that sample."
        )
    if pairs < all_pairs:
        yield (
            f"The context table lists a random {pairs:,} of the {all_pairs:,} pairs. Cosine "
            "separation and each context's summary still use all of them."
        )


def _some(names: Sequence[str | None]) -> str:
    shown = ", ".join(map(repr, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
