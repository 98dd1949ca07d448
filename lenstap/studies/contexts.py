"""Labelled texts as one model reads them, and which of them count as independent."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from sklearn.feature_extraction.text import HashingVectorizer

from lenstap.instrument.text.words import WordInContext

Indices = NDArray[np.int64]

# A word, or one character of the scripts from Thai upward, which mostly put no space between words.
_WORD = r"[^\W\u0e00-\U0010ffff]+|\S"
# Two passages nearly repeat each other if they share this many pairs of neighbouring words, and
# those are this share of all the pairs in either.
_FEWEST_SHARED, _LEAST_SHARE = 4, 0.5
_ROWS_AT_ONCE = 256


def independent_groups(
    contexts: Sequence[WordInContext], seen: Sequence[Hashable], *, near: bool = True
) -> Indices:
    """Each context's group, numbered from 0: the user's, joined wherever contexts repeat.

    Contexts repeat if `seen`, which is what the model has read at the word, is equal. With `near`,
    so do near-duplicates among the contexts that have no group.
    """
    first: dict[Hashable, int] = {}
    links = [
        (index, first.setdefault(key, index))
        for index, (context, own) in enumerate(zip(contexts, seen, strict=True))
        for key in (("seen", own), ("group", context.group))
        if key[1] is not None
    ]
    if near and (free := [n for n, context in enumerate(contexts) if context.group is None]):
        links += [(free[a], free[b]) for a, b in _near_duplicates([contexts[n] for n in free])]
    return _components(np.array(links, dtype=np.int64).reshape(-1, 2), len(contexts))


def _near_duplicates(contexts: Sequence[WordInContext]) -> Iterator[tuple[int, int]]:
    """Links between texts that are alike up to the word, after it, or as a whole.

    Alike texts with several labels share a template, and so do all the texts of one label. Neither
    kind is a set of copies.
    """
    labels = np.array([str(context.sense) for context in contexts])
    sizes, ends = Counter(labels), [(c.text, c.span()[1]) for c in contexts]
    passages = [text for text, _ in ends], [t[:at] for t, at in ends], [t[at:] for t, at in ends]
    for texts in passages if contexts[0].marked else passages[:1]:
        cluster = _alike(texts)
        for number in np.flatnonzero(np.bincount(cluster) > 1):
            first, *others = members = np.flatnonzero(cluster == number)
            if len(set(labels[members])) == 1 and len(members) < sizes[labels[first]]:
                yield from ((first, other) for other in others)


def _alike(texts: Sequence[str]) -> Indices:
    """Clusters of near-duplicates. What half of the texts share counts for nothing."""
    reader = HashingVectorizer(token_pattern=_WORD, ngram_range=(2, 2), binary=True, norm=None)
    holds = csr_array(reader.transform(texts))
    held, column, counts = np.unique(holds.indices, return_inverse=True, return_counts=True)
    holds = csr_array((holds.data, column, holds.indptr), shape=(len(texts), len(held)))
    holds = holds[:, counts < len(texts) / 2]
    sizes, links = holds.sum(1), []
    for start in range(0, len(texts), _ROWS_AT_ONCE):
        shared = (holds[start : start + _ROWS_AT_ONCE] @ holds.T).tocoo()
        ends = np.stack([shared.row + start, shared.col], axis=1)
        least = np.maximum(_FEWEST_SHARED, _LEAST_SHARE * (sizes[ends].sum(1) - shared.data))
        links.append(ends[shared.data >= least])
    return _components(np.concatenate(links), len(texts))


def _components(links: Indices, count: int) -> Indices:
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(count, count))
    numbers: Indices = connected_components(graph, directed=False)[1].astype(np.int64)
    return numbers
