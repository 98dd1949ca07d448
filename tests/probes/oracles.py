"""Every measure by brute force in float64: pair by pair, with nothing from lenstap."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import softmax

from tests.probes.streams import STATES


def cos(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def mean(values):
    values = list(values)
    return np.mean(values) if values else np.nan


def cosines(h):
    units = h / np.linalg.norm(h, axis=1, keepdims=True)
    return units @ units.T


def anisotropy_of(h):
    return mean(cosines(h)[np.triu_indices(len(h), 1)])


def texts(tokens):
    return tokens.groupby(["step", "sequence"]).ngroup().to_numpy()


def sinks(data, state):
    norm, text = np.linalg.norm(data.hidden[state].astype(float), axis=1), texts(data.tokens)
    median = [np.quantile(norm[text == t], 0.5, method="lower") for t in text]
    return (data.tokens.position == 0).to_numpy() | (norm > 5 * np.array(median))


def by_state(rows_of):
    def oracle(data, **options):
        return pd.DataFrame(
            {"state": state, **row}
            for state in STATES
            for row in rows_of(data, state, data.hidden[state].astype(float), **options)
        )

    return oracle


def without_sinks(oracle):
    def narrowed(data, **options):
        tables = [oracle(data.subset(~sinks(data, s)), **options) for s in STATES]
        return pd.concat(t[t.state == s] for s, t in zip(STATES, tables, strict=True))

    return narrowed


def split(oracle, column, key):
    def apart(data):
        keys = key(data.tokens)
        return pd.concat(
            oracle(data.subset(keys == k)).assign(**{column: k}) for k in sorted(set(keys))
        )

    return apart


def identities(data, state):
    pairs = zip(data.hidden[state].astype(float), data.embedding.astype(float), strict=True)
    return np.array([cos(h, e) for h, e in pairs])


@by_state
def identity(data, state, h):
    values = identities(data, state)
    yield {"identity": values.mean(), "std": values.std(), "n": len(h)}


@by_state
def anisotropy(data, state, h):
    sink = sinks(data, state)
    yield {
        "anisotropy": anisotropy_of(h),
        "without_first": anisotropy_of(h[data.tokens.position > 0]),
        "without_sinks": anisotropy_of(h[~sink]),
        "n": len(h),
        "n_sinks": sink.sum(),
    }


@by_state
def rogue_dimensions(data, state, h):
    units = h / np.linalg.norm(h, axis=1, keepdims=True)
    parts = np.mean([a * b for a, b in combinations(units, 2)], 0)
    for rank, dimension in enumerate(np.argsort(-parts)[:3], 1):
        yield {"rank": rank, "dimension": dimension, "share": parts[dimension] / parts.sum()}


@by_state
def norms(data, state, h):
    norm, sink = np.linalg.norm(h, axis=1), sinks(data, state)
    yield {
        "norm": norm.mean(),
        "without_sinks": mean(norm[~sink]),
        "sink_norm": mean(norm[sink]),
        "n": len(h),
        "n_sinks": sink.sum(),
        "n_later_sinks": (sink & (data.tokens.position > 0)).sum(),
    }


@by_state
def moments(data, state, h):
    h = h[~sinks(data, state)]
    yield {
        "mean_length": np.linalg.norm(h.mean(0)),
        "spread": np.sqrt(h.var(0).sum()),
        "anisotropy": anisotropy_of(h),
        "n": len(h),
    }


def corpus_statistics(data, state):
    h = data.hidden[state].astype(float)[~sinks(data, state)]
    return anisotropy_of(h), h.mean(0), h.std(0)


def across_texts(data, h, min_texts):
    """Mean cosine by word, over its pairs from different texts."""
    text, table = texts(data.tokens), cosines(h)
    return {
        word: mean(table[i, j] for i, j in combinations(rows, 2) if text[i] != text[j])
        for word, rows in data.tokens.groupby("token_id").indices.items()
        if len(set(text[rows])) >= min_texts
    }


@by_state
def self_similarity(data, state, h):
    words = across_texts(data, h, 5)
    raw = mean(words.values())
    yield {"self_similarity": raw, "minus_baseline": raw - anisotropy_of(h), "n_words": len(words)}


@by_state
def context_by_token(data, state, h):
    base, centre, spread = corpus_statistics(data, state)
    z_scored, identity = across_texts(data, (h - centre) / spread, 2), identities(data, state)
    for word, context in across_texts(data, h, 2).items():
        yield {
            "token_id": word,
            "context": context,
            "context_adjusted": (context - base) / (1 - base),
            "context_z_scored": z_scored[word],
            "identity": identity[data.tokens.token_id == word].mean(),
        }


def context(data):
    words = context_by_token(data).drop(columns="token_id").groupby("state")
    return words.mean().assign(n_words=words.size()).reset_index()


@by_state
def intra_sentence(data, state, h):
    text = texts(data.tokens)
    sentences = [h[text == t] for t in set(text) if (text == t).sum() > 1]
    raw = mean(mean(cos(token, s.mean(0)) for token in s) for s in sentences)
    yield {
        "intra_sentence": raw,
        "minus_baseline": raw - anisotropy_of(h),
        "n_sequences": len(sentences),
    }


def first_share(vectors):
    squares = np.linalg.svd(vectors, compute_uv=False) ** 2
    return squares[0] / squares.sum()


@by_state
def explainable_variance(data, state, h):
    words = [h[rows] for rows in data.tokens.groupby("token_id").indices.values() if len(rows) >= 5]
    yield {"explainable_variance": mean(map(first_share, words)), "n_words": len(words)}


def gap(vectors, senses, metric, groups=None):
    """(within, between, separation): means over senses, of means over pairs across groups."""
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    points = vectors if metric == "euclidean" else units
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    values, senses = cosines(vectors) if metric == "cosine" else distances, np.asarray(senses)
    groups = np.arange(len(senses)) if groups is None else np.asarray(groups)
    means = {True: [], False: []}
    for a in np.unique(senses):
        for b in np.unique(senses):
            pairs = (senses[:, None] == a) & (senses == b) & (groups[:, None] != groups)
            if pairs.any():
                means[bool(a == b)].append(values[pairs].mean())
    within, between = mean(np.array(means[True])), mean(np.array(means[False]))
    return within, between, within - between if metric == "cosine" else between - within


@by_state
def separation(data, state, h):
    base, centre, spread = corpus_statistics(data, state)
    senses = data.tokens.sense
    gaps = {metric: gap(h, senses, metric) for metric in ("cosine", "euclidean", "unit_euclidean")}
    within, between = (np.array(gaps["cosine"][:2]) - base) / (1 - base)
    gaps["cosine_adjusted"] = within, between, within - between
    gaps["cosine_z_scored"] = gap((h - centre) / spread, senses, "cosine")
    for metric, values in gaps.items():
        named = dict(zip(("within", "between", "separation"), values, strict=True))
        yield {"metric": metric, **named, "standard_error": 0.0, "exact": True}


@by_state
def next_tokens(data, state, h):
    if state == STATES[-1]:
        probability = softmax(h @ data.unembedding.T.astype(float), axis=1).mean(0)
        for rank, token_id in enumerate(np.argsort(-probability)[:5], 1):
            yield {"rank": rank, "token_id": token_id, "probability": probability[token_id]}


def half_life(data, by=None):
    trajectories = np.stack([identities(data, state) for state in STATES], 1)
    tokens = data.tokens.assign(
        state=[next((s for s in STATES if row[s] < 0.1), np.inf) for row in trajectories],
        position=[0 if p == 0 else 2 ** int(np.log2(p)) for p in data.tokens.position],
        frequency=[
            10 ** (len(str(n)) - 1) for n in data.tokens.groupby("token_id").step.transform("size")
        ],
        everything=0,
    )
    table = tokens.groupby([by or "everything", "state"]).size().rename("n").reset_index()
    table["share"] = table.n / table.groupby(by or "everything").n.transform("sum")
    table["state"] = table.state.replace(np.inf, np.nan)
    return table.drop(columns="everything", errors="ignore")
