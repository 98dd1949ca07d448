"""Labelled texts without a word, other kinds of model, and the directions that come out."""

import numpy as np
import pandas as pd
import pytest
import torch
from concept_erasure import LeaceEraser

import lenstap as lt
from lenstap.report.page import draw_page
from tests.interventions.planted import SENSES, planted_contexts, planted_model
from tests.interventions.test_causal import CONTRAST, TOKENIZER, causal
from tests.interventions.test_causal_controls import ids
from tests.interventions.test_patch import activation
from tests.models import count_hooks, tiny_adapted, tiny_model, tiny_wordpiece

BRIEF = {"states": [1], "detail": False}


def state_one(model, tokens):
    """At the last token, as the next block receives it."""
    return model(tokens, output_hidden_states=True).hidden_states[1][0, -1]


@pytest.fixture(scope="module")
def concept():
    rows = [
        {"statement": c["text"], "label": c["sense"], "answer": f"says{c['sense']}"}
        for c in planted_contexts()
    ]
    return causal(planted_model(read=True), rows, columns={"text": "statement"})


def test_a_concept_needs_no_word_and_is_not_called_a_sense(concept):
    marked = causal(planted_model(read=True), planted_contexts(), contrast=CONTRAST)
    np.testing.assert_allclose(concept.effects.effect, marked.effects.effect, atol=1e-5)
    findings = draw_page("causal", concept.tables, concept.manifest, concept.caveats).findings
    assert findings[0] == "Yes: at state 1 the separation drives the logits for the labels (a, b)."
    assert f"{concept.verdicts.gap[1]:.2f} logits" in findings[2]
    assert f"{concept.verdicts.effect[1]:.2f} logits" in findings[3]
    assert "sense" not in " ".join([*findings, *concept.caveats])


def test_read_end_keeps_the_rest_of_the_text_as_a_suffix_would():
    model, contexts = tiny_model(), planted_contexts(8)
    longer = [c | {"text": c["text"] + " then w7"} for c in contexts]
    at_end = causal(model, longer, contrast=CONTRAST, read="end", **BRIEF)
    suffixed = causal(model, contexts, contrast=CONTRAST, suffix=" then w7", **BRIEF)
    pd.testing.assert_frame_equal(at_end.effects, suffixed.effects)
    seen = causal(model, planted_contexts(8, go_on=True), read="end", **BRIEF)
    assert seen.verdicts.readout_source[0] == "model"


@torch.no_grad()
def test_each_pair_is_read_at_its_own_two_answers():
    model, rows = tiny_model(), pd.DataFrame(planted_contexts(6)).set_index("id", drop=False)
    rows["answer"] = [f" then w{n} w1" for n in range(12)]
    result = causal(model, rows, **BRIEF)
    for pair in result.causal_pairs.itertuples():
        to, away = (ids(rows.answer[i])[0, 1] for i in (pair.donor, pair.recipient))
        donor, own = (
            model(ids(rows.text[i] + " then")).logits[0, -1].log_softmax(-1)
            for i in (pair.donor, pair.recipient)
        )
        expected = donor[to] - donor[away] - own[to] + own[away]
        assert pair.contrast_gap == pytest.approx(float(expected), abs=1e-4)
    assert "12 answer(s) have several tokens, and only the first is read." in result.caveats


@pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")
@pytest.mark.parametrize("kind", ["masked", "classifier"])
@torch.no_grad()
def test_an_encoder_sees_what_follows_the_word(kind):
    tokenizer, is_masked = tiny_wordpiece(), kind == "masked"
    model = (
        tiny_model("bert") if is_masked else tiny_model("bert", head="ForSequenceClassification")
    )
    fillers = ["the", "suitcase", "felt", "color", "looked", "team", "river", "loan"]
    rows = [
        {"text": f"light {filler} {clue}", "word": "light", "sense": label}
        for label, clue in (("LABEL_0", "bank"), ("LABEL_1", "lead"))
        for filler in fillers
    ]
    rows = pd.DataFrame(rows).assign(id=[f"c{n}" for n in range(16)]).set_index("id", drop=False)
    options = {"tokenizer": tokenizer, "suffix": " [MASK]" * is_masked, **BRIEF}
    columns = [7, 8] if is_masked else [0, 1]
    given = dict(zip(("LABEL_0", "LABEL_1"), columns, strict=True)) if is_masked else None
    result = lt.causal(model, rows, contrast=given, **options)
    tokens = {
        i: tokenizer(t + options["suffix"], return_tensors="pt").input_ids
        for i, t in rows.text.items()
    }

    def readout(pair):
        logits = model(tokens[pair.recipient]).logits[0]
        difference = float((logits[-2] if is_masked else logits)[columns].diff())
        return difference if rows.sense[pair.donor] == "LABEL_1" else -difference

    effects = []
    for pair in result.causal_pairs.itertuples():
        with lt.patch(model, 1, activation(model, 1, tokens[pair.donor])[0, 1], position=1):
            patched = readout(pair)
        effects.append(patched - readout(pair))
    assert result.effects.effect[0] == pytest.approx(np.mean(effects), abs=1e-5)
    assert result.verdicts.readout_source[0] == "given"
    assert 0 < result.verdicts.specificity_p[0] <= 1
    if is_masked:
        assert lt.causal(model, rows, **options).verdicts.readout_source[0] == "model"
        with pytest.raises(lt.InputError, match="mask token"):
            lt.causal(model, rows, tokenizer=tokenizer)


@pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")
def test_a_hand_written_model_is_tested_and_erased():
    model = tiny_adapted()
    result = causal(model, planted_contexts(8), contrast=CONTRAST, states=[1, -1], detail=False)
    assert result.effects.effect[4] == pytest.approx(result.gaps.gap[0], abs=1e-5)
    with torch.no_grad(), lt.erase(model, result.direction(1)):
        erased = model.module(ids("w1 a light"))[0]
    assert not torch.allclose(erased, model.module(ids("w1 a light"))[0])


def test_a_word_whose_answers_begin_alike_is_left_out_and_not_called_unused():
    rows = [
        c | {"answer": f"{start} says{c['sense']}"}
        for word, start in (("light", " then"), ("bank", ""))
        for c in planted_contexts(10, word=word)
    ]
    result = causal(planted_model(read=True), rows, **BRIEF)
    assert list(result.verdicts.word) == ["bank"]
    assert any("'light' cannot be tested: all its answers" in c for c in result.caveats)


@pytest.mark.parametrize("contrast", [CONTRAST, None])
def test_placebos_and_components_get_a_finding_only_where_there_is_an_effect(contrast):
    options = {"contrast": contrast, "suffix": " then", "placebos": ["bank"], "components": 1}
    result = causal(planted_model(read=True), planted_contexts(), **options, **BRIEF)
    said = " ".join(draw_page("causal", result.tables, result.manifest, ()).findings)
    assert ("placebo" in said) == ("is written" in said) == (contrast is not None)
    assert "The word itself matters" not in said


def test_steering_turns_every_step_of_a_generation(concept):
    model, prompt = planted_model(read=True), ids("w1 w2 a light")

    def generated():
        tokens = model.generate(prompt, max_new_tokens=3, do_sample=False, pad_token_id=0)
        return TOKENIZER.decode(tokens[0, 4:])

    assert generated() == "saysa saysa saysa"
    with lt.steer(model, concept.direction(1), toward="b", strength=2):
        assert generated() == "saysb saysb saysb"
    assert generated() == "saysa saysa saysa" and count_hooks(model) == 0


@torch.no_grad()
def test_strength_one_carries_the_other_mean_to_this_one(concept):
    model, direction = planted_model(read=True), concept.direction(1)
    texts = [ids(c["text"]) for c in planted_contexts(senses="a")]
    with lt.steer(model, direction, toward="b", strength=1, positions=-1):
        moved = torch.stack([state_one(model, text) for text in texts])
    torch.testing.assert_close(moved.mean(0), direction.means["b"], atol=1e-4, rtol=0)
    assert direction.basis[0] @ (direction.means["b"] - direction.means["a"]) > 0


@pytest.mark.parametrize(("per_sense", "senses"), [(8, SENSES[:2]), (20, SENSES)])
@torch.no_grad()
def test_erasure_is_leace_and_leaves_all_labels_one_mean(per_sense, senses):
    model, contexts = tiny_model(), pd.DataFrame(planted_contexts(per_sense, senses))
    direction = causal(model, contexts, **BRIEF).direction(1)

    def states(texts):
        return torch.stack([state_one(model, ids(text)) for text in texts]).double()

    new = [context["text"] for context in planted_contexts(3, seed=1)]
    labels = torch.tensor(pd.get_dummies(contexts.sense).to_numpy(float))
    oracle = LeaceEraser.fit(states(contexts.text), labels, constrain_cov_trace=False)
    with lt.erase(model, direction):
        erased, fitted = states(new), states(contexts.text)
    torch.testing.assert_close(erased, oracle(states(new)), atol=1e-4, rtol=0)
    assert (labels.T @ fitted / per_sense).std(0).max() < 1e-5


def test_directions_are_saved_with_the_results(concept, tmp_path):
    lt.save(concept, tmp_path)
    loaded, expected = lt.load_direction(tmp_path, 1), concept.direction(1)
    for name in ("basis", "means", "centre", "eraser"):
        torch.testing.assert_close(getattr(loaded, name), getattr(expected, name), atol=0, rtol=0)
    (tmp_path / "directions.safetensors").write_bytes(b"other")
    with pytest.raises(lt.InputError, match="has been changed"):
        lt.load_direction(tmp_path, 1)
    with pytest.raises(lt.InputError, match="holds no directions"):
        lt.load_direction(tmp_path / "elsewhere", 1)


def test_a_direction_that_cannot_be_used_says_why(concept):
    model, direction = planted_model(read=True), concept.direction(1)
    for cause, call in {
        "state must be one of": lambda: concept.direction(9),
        "word must be one of": lambda: concept.direction(1, word="bank"),
        "toward must be one of": lambda: lt.steer(model, direction, toward="c"),
        "finite": lambda: lt.steer(model, direction, "a", strength=float("nan")),
        "do not differ at state 0": lambda: lt.erase(model, concept.direction(0)),
        "width of 32": lambda: lt.erase(tiny_model(hidden_size=16), direction),
    }.items():
        with pytest.raises(lt.InputError, match=cause):
            call()


@pytest.mark.cuda
@torch.no_grad()
def test_steering_and_erasing_on_cuda(concept):
    logits = []
    for device in ("cpu", "cuda"):
        model, direction = planted_model(read=True).to(device), concept.direction(1)
        with lt.erase(model, direction), lt.steer(model, concept.direction(2), "b", strength=1):
            logits.append(model(ids("w1 a light").to(device)).logits.cpu())
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)
