"""What the causal test may claim: not by copying or a random head, and of the word or not."""

import numpy as np
import pandas as pd
import pytest
import torch

import lenstap as lt
from lenstap.interventions.causal.placebos import _NOUNS
from lenstap.report.page import draw_page
from tests.interventions.planted import (
    OUTPUT,
    SENSES,
    planted_contexts,
    planted_model,
    planted_tokenizer,
)
from tests.interventions.test_causal import CONTRAST, causal
from tests.models import tiny_model, tiny_wordpiece

DRIVES = "drives the logits"
BRIEF = {"states": [1], "detail": False}


def ending_in(**words):
    return [
        {"text": f"w{n} w{n + 50} {word}", "label": label}
        for n in range(10, 26)
        for label, word in words.items()
    ]


def test_a_patched_token_in_the_readout_is_dropped_or_withholds_the_verdict():
    model, rows = tiny_model(initializer_range=0.02), ending_in(a="w1", b="w2")
    given = causal(model, rows, contrast={"a": "w1", "b": "w2"}, **BRIEF).verdicts.iloc[0]
    assert given.effect > 0 and max(given.p, given.specificity_p, given.separation_p) < 0.05
    answered = [row | {"answer": row["text"][-2:]} for row in rows]
    for found in (given, causal(model, answered, **BRIEF).verdicts.iloc[0]):
        assert found.verdict == "no independent readout" and "copying" in found.reason

    wider = causal(model, rows, contrast={"a": ["w1", "w3"], "b": ["w2", "w4"]}, **BRIEF)
    others = causal(model, rows, contrast={"a": "w3", "b": "w4"}, **BRIEF)
    pd.testing.assert_frame_equal(wider.verdicts, others.verdicts)
    assert [any("copying" in c for c in r.caveats) for r in (wider, others)] == [True, False]

    later = causal(model, rows, contrast={"a": "w1", "b": "w2"}, suffix=" then", **BRIEF)
    assert "copying" not in later.verdicts.reason[0]


def test_the_text_readout_takes_no_patched_token():
    rows = [
        row | {"text": f"{row['text']} {word} says{row['label']}", "word": word, "lemma": "it"}
        for row in ending_in(a="w1", b="w2")
        for word in [row["text"][-2:]]
    ]
    result = causal(tiny_model(), [row | {"occurrence": 1} for row in rows], **BRIEF)
    assert set(result.contrast_tokens.token) == {"saysa", "saysb"}


@torch.no_grad()
def test_a_head_must_beat_random_heads():
    settings = {"num_hidden_layers": 2, "num_key_value_heads": 4, "pad_token_id": 399}
    labels = {"id2label": dict(enumerate("ab")), "head": "ForSequenceClassification"}
    model = tiny_model("llama", **settings, **labels)
    model.model.load_state_dict(planted_model(read=True).model.state_dict())

    def judged(weight):
        model.score.weight.copy_(weight)
        return causal(model, planted_contexts(12), placebos=False, **BRIEF).verdicts.iloc[0]

    reading = torch.zeros(2, 32)
    reading[:, OUTPUT] = torch.eye(2, 3)
    assert judged(reading).verdict == DRIVES
    generator = torch.Generator().manual_seed(0)
    random = pd.DataFrame(judged(torch.randn(2, 32, generator=generator)) for _ in range(12))
    # Half of them move the right way, which was all that a classifier once had to show.
    assert ((random.p < 0.05) & (random.effect > 0)).sum() >= 4
    assert (random.verdict == DRIVES).sum() <= 2
    assert random.specificity_p.min() < 0.3 < 0.7 < random.specificity_p.max()


@pytest.fixture(scope="module")
def with_nouns():
    """The planted tokenizer, with the default placebos in the place of its last fillers."""
    tokenizer = planted_tokenizer()
    vocabulary = {word: n for word, n in tokenizer.get_vocab().items() if n < 370}
    vocabulary |= {noun: 370 + n for n, noun in enumerate(_NOUNS.split())}
    backend = tokenizer.backend_tokenizer
    backend.model = type(backend.model)(vocabulary, "w0")
    return tokenizer


@pytest.mark.parametrize("word_matters", [True, False])
@torch.no_grad()
def test_placebos_run_by_default_and_tell_the_word_from_its_contexts(with_nouns, word_matters):
    model = planted_model(read=True)
    # A large constant at a token shrinks what its norm passes on, and so its effect.
    model.model.embed_tokens.weight[slice(370, None) if word_matters else 6, -1] = 16
    options = {"contrast": CONTRAST, "tokenizer": with_nouns, "detail": False}
    result = lt.causal(model, planted_contexts(12), **options)
    assert set(result.placebos.state) == {1} and len(result.placebos) == 19
    assert list(result.verdicts.placebo_rank.dropna()) == [1 if word_matters else 20]
    headline = draw_page("causal", result.tables, result.manifest, ()).findings[0]
    assert ("It is the word's sense" in headline) == word_matters
    assert ("contexts may be enough" in headline) != word_matters


def test_default_placebos_need_a_marked_word_that_drives_and_never_fail(with_nouns):
    def run(contexts, *, read=True, **options):
        options = {"contrast": CONTRAST, "tokenizer": with_nouns, "suffix": " then"} | options
        return lt.causal(planted_model(read=read), contexts, **options, **BRIEF)

    contexts = planted_contexts(12)
    assert run(contexts, placebos=False).placebos is None
    assert run(contexts, read=False).placebos is None
    assert run(pd.DataFrame(contexts).drop(columns="word")).placebos is None
    unknown = run(contexts, tokenizer=planted_tokenizer(unk_token="w0"))
    assert unknown.placebos is None and any("No placebos were run" in c for c in unknown.caveats)


def test_a_mask_token_that_is_marked_gets_no_placebos():
    rows = [
        {"text": f"{filler} {clue} [MASK]", "word": "[MASK]", "sense": clue}
        for filler in ("the", "felt", "team", "river")
        for clue in ("bank", "lead")
    ]
    options = {"contrast": {"bank": 7, "lead": 8}, "tokenizer": tiny_wordpiece(), "folds": 2}
    result = lt.causal(tiny_model("bert"), rows, **options, **BRIEF)
    assert any("no placebo can replace" in caveat for caveat in result.caveats)


def test_placebos_are_right_where_a_token_is_looked_up_in_later_blocks_too():
    model, seen = tiny_model(), {}
    model.transformer.wte.register_forward_hook(lambda _, ids, __: seen.update(ids=ids[0]))
    model.transformer.h[1].mlp.register_forward_hook(
        lambda _, __, out: out + model.transformer.wte.weight[seen["ids"]]
    )
    contexts = pd.DataFrame(planted_contexts(6))
    options = {"contrast": CONTRAST, "fast": False, "states": [2], "detail": False}
    found = causal(model, contexts, placebos=["bank", "seal"], **options).placebos.effect
    expected = [
        causal(model, contexts.replace("light", noun, regex=True), **options).verdicts.effect[0]
        for noun in ("bank", "seal")
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "options", "advice"),
    [
        (lambda rows: rows.groupby("sense").head(4), {}, "about forty contexts"),
        (lambda rows: rows.assign(group=rows.index // 5), {}, "more groups"),
        (lambda rows: rows.assign(text=rows.text[rows.index // 5 * 5].array), {}, "do not repeat"),
        (lambda rows: rows, {"max_per_sense": 4}, "raise max_per_sense"),
    ],
)
def test_advice_names_what_would_add_independent_sets(change, options, advice):
    contexts = change(pd.DataFrame(planted_contexts(20)))
    found = causal(planted_model(read=True), contexts, contrast=CONTRAST, **options, **BRIEF)
    assert found.verdicts.verdict[0] == "too little data" and advice in found.verdicts.reason[0]


def test_reasons_name_the_gate_and_claim_one_pair_of_several_labels():
    contrast = {sense: f"says{sense}" for sense in SENSES}
    options = {"contrast": contrast, "states": [0, 1], "detail": False, "placebos": False}
    found = causal(planted_model(read=True), planted_contexts(12, SENSES), **options).verdicts
    assert list(found.verdict) == ["not separated", DRIVES]
    assert "not separated by cosine" in found.reason[0]
    assert "at least one pair of the 3 labels" in found.reason[1]


def test_an_encoders_last_states_have_no_path_from_the_word_to_its_class():
    model = tiny_model("bert", head="ForSequenceClassification", id2label={0: "bank", 1: "lead"})
    fillers = ("the", "felt", "team", "river")
    rows = [
        {"text": f"{first} {second} {label}", "label": label}
        for first in fillers
        for second in fillers
        for label in ("bank", "lead")
    ]
    found = lt.causal(model, rows, tokenizer=tiny_wordpiece(), states=[0, -2, -1]).verdicts
    assert list(found.verdict == "no path to the readout") == [False, True, True]


def test_a_negative_state_counts_back_from_the_models_last(tmp_path):
    options = {"contrast": CONTRAST, "detail": False, "placebos": False, "components": -3}
    result = causal(planted_model(read=True), planted_contexts(4), states=[-3, -1], **options)
    assert [result.direction(state).state for state in (-3, -1, 3)] == [1, 3, 3]
    assert set(result.components.state) == {1}
    lt.save(result, tmp_path)
    assert lt.load_direction(tmp_path, -1).state == 3
    with pytest.raises(lt.InputError, match=r"one of \[1, 3\]; got state 2"):
        result.direction(-2)
    with pytest.raises(lt.InputError, match=r"got state -5"):
        result.direction(-5)
