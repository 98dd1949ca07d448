from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import spearmanr

import lenstap as lt
from lenstap.readers.contexts import RatedPair, as_contexts
from lenstap.studies.drift.scores import best_threshold
from tests.models import tiny_model
from tests.studies.test_drift import run

NOUNS = ("suitcase", "color", "river", "team", "bank", "loan", "day", "pipes")


def contexts_of(word="light"):
    return [
        lt.WordInContext(f"The {noun} felt {word}", word, "ab"[n % 3 == 0], f"{word}{n}")
        for n, noun in enumerate(NOUNS)
    ]


def cosines_at(result, state):
    return result.context.query(f"state == {state}")["context"].to_numpy()


def test_relatedness_is_spearmans_correlation_with_ties():
    generator = np.random.default_rng(0)
    pairs = [
        RatedPair(a, b, float(generator.integers(5)), kind=("noun", "verb")[a % 2])
        for a, b in [*combinations(range(8), 2), (0, 0), (1, 1)]
    ]
    result = run(tiny_model("llama"), replace(as_contexts(contexts_of()), pairs=tuple(pairs)))
    ratings, nouns = np.array([p.rating for p in pairs]), [p.kind == "noun" for p in pairs]
    row, cosines = result.relatedness.iloc[2], cosines_at(result, 2)
    assert row["spearman"] == pytest.approx(spearmanr(cosines, ratings).statistic)
    assert row["spearman_noun"] == pytest.approx(
        spearmanr(cosines[nouns], ratings[nouns]).statistic
    )
    assert np.isnan(result.relatedness["spearman"][0])  # A rotary model starts all alike.


@pytest.mark.parametrize("seed", range(5))
def test_no_threshold_beats_the_chosen_one(seed):
    generator = np.random.default_rng(seed)
    scores, same = generator.integers(6, size=20) / 6, generator.random(20) < seed / 4
    best = max(((scores > cut) == same).mean() for cut in [-1, *scores])
    assert ((scores > best_threshold(scores, same)) == same).mean() == best


def test_the_threshold_is_chosen_on_train_alone():
    model, contexts = tiny_model(), as_contexts(contexts_of())
    ends = list(combinations(range(8), 2))
    cosines = cosines_at(run(model, contexts, detail=0), 2)
    high = cosines > np.median(cosines)
    pairs = [
        RatedPair(a, b, same=bool(above) != flipped, split=split)
        for split, flipped in (("train", False), ("dev", False), ("test", True))
        for (a, b), above in zip(ends, high, strict=True)
    ]
    table = run(model, replace(contexts, pairs=tuple(pairs)), detail=0).pair_accuracy
    assert table.query("state == 2").set_index("split")["accuracy"].to_dict() == {
        "dev": 1,
        "test": 0,
    }


def test_without_a_train_split_no_word_scores_itself():
    contexts = as_contexts(contexts_of() + contexts_of("lead"))
    pairs = (RatedPair(0, 1, same=True), RatedPair(2, 3, same=True), RatedPair(8, 9, same=False))
    table = run(tiny_model(), replace(contexts, pairs=pairs), detail=0).pair_accuracy
    assert set(table["split"]) == {"cross-validated"} and (table["accuracy"] == 0).all()


def test_nearest_neighbours_come_from_train():
    contexts = replace(as_contexts(contexts_of()), splits=("train",) * 4 + ("test",) * 4)
    result = run(tiny_model(), contexts, detail=0)
    senses = {context.id: context.sense for context in contexts}
    for row in result.neighbour_accuracy[1:].itertuples():
        across = result.context.query(f"state == {row.state} and id_a < 'light4' <= id_b")
        nearest = across.loc[across.groupby("id_b")["context"].idxmax()]
        assert row.accuracy == (nearest["id_a"].map(senses) == nearest["id_b"].map(senses)).mean()
        assert row.n == 4
