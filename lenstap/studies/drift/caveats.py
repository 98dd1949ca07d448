"""What a reader must know before trusting a drift study."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd
import torch
from torch import Tensor

from lenstap.core.units import dtype_name
from lenstap.readers.contexts import Contexts
from lenstap.studies.contexts import Target
from lenstap.studies.drift.trajectories import labelled_words

FEW_CONTEXTS = 10
FEW_BASELINE_TOKENS = 1000


def input_caveats(contexts: Contexts, targets: Sequence[Target], causal: bool) -> Iterator[str]:
    """`targets` hold the tokens that the model reads."""
    yield from contexts.notes
    if contexts.skipped:
        yield f"{len(contexts.skipped)} bad row(s) were skipped. The first: {contexts.skipped[0]}."
    sense = "sense" if contexts.marked else "label"
    sizes = {word: min(Counter(senses).values()) for word, _, senses in labelled_words(contexts)}
    if not sizes and not contexts.pairs:
        lacking = "No word has contexts of" if contexts.marked else "The texts do not have"
        yield f"{lacking} two {sense}s, so there is no separation to measure."
    if few := [word for word, size in sizes.items() if size < FEW_CONTEXTS]:
        which = f" for {_some(few)}" if contexts.marked else ""
        yield (
            f"Few contexts: a {sense} has fewer than {FEW_CONTEXTS}{which}. Separation then "
            f"describes these sentences, wording and all, and not the {sense}s in general. It is "
            f"undefined with one context a {sense}, and six contexts cannot reach significance."
        )
    if causal and contexts.marked:
        yield from _unseen_clues(contexts, targets)
    spelled = {
        word: {targets[i].through_word[targets[i].first :] for i in indices}
        for word, indices in contexts.by_word().items()
    }
    mixed = [word for word, spellings in spelled.items() if len(spellings) > 1]
    if mixed and contexts.marked:
        yield (
            f"The same word has different tokens (by case, inflection or a leading space) for "
            f"{_some(mixed)}. Such contexts may differ before any context is read, which shows as "
            "context dominance at state 0."
        )
    elif mixed:
        yield (
            "Texts without a word are read at their last token, and these end in different ones. "
            "Separation at state 0 comes from that token alone; ending all alike removes it."
        )


def _unseen_clues(contexts: Contexts, targets: Sequence[Target]) -> Iterator[str]:
    if first := [i for i, target in enumerate(targets) if target.first <= target.opening]:
        at_0 = any(targets[i].first == 0 for i in first)
        sink = " Position 0 is also an attention sink, with a huge norm." if at_0 else ""
        yield (
            f"No left context: the word opens the text in {_some([contexts[i].id for i in first])}"
            f". A causal model has read nothing there that could tell its senses apart.{sink}"
        )
    twins: dict[object, list[int]] = {}
    for index, target in enumerate(targets):
        twins.setdefault(target.prompt, []).append(index)
    if alike := [contexts[i].id for group in twins.values() if len(group) > 1 for i in group]:
        equal = sum(targets[p.a].prompt == targets[p.b].prompt for p in contexts.pairs)
        pairs = f" This holds for {equal} of the {len(contexts.pairs)} pairs." if equal else ""
        yield (
            f"Some texts agree up to the word: {_some(alike)}. A causal model cannot see what "
            f"follows a word, so their states are equal.{pairs} An encoder such as BERT can."
        )


def group_caveats(contexts: Contexts, groups: Tensor) -> Iterator[str]:
    joined = sum(
        len({contexts[i].group or i for i in indices}) - len(groups[indices].unique())
        for _, indices, _ in labelled_words(contexts)
    )
    if joined:
        yield (
            f"{joined} context(s) repeat or nearly repeat another, and were grouped with it. "
            "Separation leaves out the pairs inside a group."
        )


def pooling_caveats(targets: Sequence[Target], pooling: str) -> Iterator[str]:
    if count := sum(target.last > target.first for target in targets):
        how = "as the mean of them" if pooling == "mean" else f"at the {pooling} one"
        yield f"In {count} context(s) the word has several tokens, and is read {how}."


def precision_caveats(dtype: torch.dtype) -> Iterator[str]:
    if torch.finfo(dtype).bits < 32:
        yield (
            f"Low precision: {dtype_name(dtype)} rounds each activation by up to "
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


def attribution_caveats(tables: Mapping[str, pd.DataFrame], post_norm: bool) -> Iterator[str]:
    if (attribution := tables.get("attribution")) is None:
        return
    size = attribution["identity"].abs()
    if post_norm:
        yield (
            "This model's blocks normalise the stream after each addition. Heads and MLPs are "
            'followed through those norms; what the norms do to the earlier stream is "other".'
        )
    elif size[attribution["component"] == "other"].sum() > 0.02 * size.sum():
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
