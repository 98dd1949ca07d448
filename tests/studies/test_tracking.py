import itertools
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

import lenstap as lt
from tests.models import LAYERS, tiny_model, tiny_wordpiece, with_activated_lora
from tests.watching import Recorder, assert_equal, plain_loss, train

TEXTS = {
    "The suitcase felt surprisingly light": "weight",
    "It felt light": "weight",
    "The color looked slightly light": "shade",
    "The river looked light": "shade",
}
CONTEXTS = [{"text": f"{t} to us.", "word": "light", "sense": s} for t, s in TEXTS.items()]


def oracle(model, tokenizer, state):
    """Each text by itself, through transformers' own hidden states."""
    prompts = [torch.tensor([tokenizer(text)["input_ids"]]) for text in TEXTS]
    with torch.no_grad():
        hidden = [model(p, output_hidden_states=True).hidden_states[state][0, -1] for p in prompts]
        embedding = model.get_input_embeddings()(prompts[0])[0, -1]
    cos = {
        (a, b): torch.cosine_similarity(hidden[a], hidden[b], 0).item()
        for a, b in itertools.combinations(range(4), 2)
    }
    within = cos[0, 1] + cos[2, 3]
    return {
        "identity": torch.cosine_similarity(torch.stack(hidden), embedding[None]).mean().item(),
        "context": sum(cos.values()) / 6,
        "context_across_senses": (sum(cos.values()) - within) / 4,
        "separation": within / 2 - (sum(cos.values()) - within) / 4,
        "norm": torch.stack(hidden).norm(dim=-1).mean().item(),
    }


@pytest.mark.parametrize("adapter", [None, "soft prompt", "activated"])
def test_each_measure_is_of_the_weights_at_its_step(tokenizer, adapter):
    model = tiny_model("llama")
    if adapter == "activated":
        model = with_activated_lora(model, tokenizer(" light")["input_ids"])
    if adapter == "soft prompt":
        config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = get_peft_model(model, config)
    tracker, expected = lt.DriftTracker(model, CONTEXTS, every=5, tokenizer=tokenizer), []
    assert tracker.compute().empty
    for step in (0, 3, 5):
        if tracker.update(step) is not None:
            expected.append(oracle(model.eval(), tokenizer, 2))
        assert tracker.update(step) is None
        train(model, steps=1)
    table = tracker.compute()
    assert (list(table.step.unique()), len(table)) == ([0, 5], 2 * (LAYERS + 2))
    measured = table[table.state == 2][list(expected[0])].to_dict("records")
    assert measured == [pytest.approx(values, abs=1e-5) for values in expected]
    assert measured[0] != measured[1]


def test_training_and_an_outer_watch_do_not_notice(tokenizer):
    def build():
        model = tiny_model()
        model.gradient_checkpointing_enable()
        model.transformer.h[1].register_forward_hook(lambda *_: torch.rand(1).sum() is None or None)
        return model

    model, recorder, steps = build(), Recorder(), itertools.count()
    tracker = lt.DriftTracker(model, CONTEXTS, every=1, tokenizer=tokenizer)

    def loss_of(model, tokens):
        loss = plain_loss(model, tokens)
        tracker.update(next(steps))  # Between forward and backward, with gradients waiting.
        return loss

    tracked = train(model, loss_of, watch=lt.watch(model, recorder), steps=4, accumulate=2)
    assert_equal(tracked, train(build(), steps=4, accumulate=2))
    recorder.assert_whole(range(4))
    assert tracker.compute().step.nunique() == 4


def test_contexts_without_senses_have_no_separation(tokenizer):
    contexts = [{"text": "the bank", "word": "bank"}, *CONTEXTS]
    table = lt.DriftTracker(tiny_model(), contexts, tokenizer=tokenizer).measure(7)
    assert table.groupby("word").separation.count().to_dict() == {"bank": 0, "light": LAYERS + 2}


def test_a_result_without_a_separation_says_why(tokenizer):
    for contexts, is_empty in ((CONTEXTS[1:3], True), (CONTEXTS, False)):
        tracker = lt.DriftTracker(tiny_model(), contexts, tokenizer=tokenizer)
        tracker.measure(0)
        assert any("two contexts of one sense" in c for c in tracker.result().caveats) == is_empty


def test_bad_contexts_are_refused_before_training(tokenizer):
    with pytest.raises(lt.InputError, match="'lead' is not a word"):
        lt.DriftTracker(tiny_model(), [{"text": "the bank", "word": "lead"}], tokenizer=tokenizer)


def test_the_report_draws_state_against_step(tokenizer, tmp_path):
    model = tiny_model()
    tracker = lt.DriftTracker(model, CONTEXTS, tokenizer=tokenizer)
    for step in (0, 100):
        tracker.update(step)
        train(model, steps=1)
    page = lt.save(tracker.result(value="identity"), tmp_path).read_text()
    assert "Between steps 0 and 100, identity changes most" in page
    assert (tmp_path / "state_by_step.png").exists()


ANSWERED = [
    {"text": f"The {clue} {verb} light", "word": "light", "sense": clue, "answer": answer}
    for clue, answer in (("color", " day"), ("team", " lead"))
    for verb in ("looked", "felt", "of", "bank")
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_causal_test_is_that_of_the_steps_weights_and_goes_unnoticed(device, tokenizer):
    options, steps = {"states": [1], "folds": 2}, itertools.count()
    model = tiny_model(num_hidden_layers=2).to(device)
    tracker = lt.DriftTracker(model, ANSWERED, every=9, tokenizer=tokenizer, causal=options)

    def loss_of(model, tokens):
        loss = plain_loss(model, tokens)
        tracker.update(8 + next(steps))  # Once: with the first step's gradients waiting.
        return loss

    plain = tiny_model(num_hidden_layers=2).to(device)
    assert_equal(train(model, loss_of, steps=2, accumulate=2), train(plain, steps=2, accumulate=2))
    wanted = lt.causal(tiny_model(num_hidden_layers=2), ANSWERED, tokenizer=tokenizer, **options)
    table = tracker.compute()
    assert table.used.notna().tolist() == [False, True, False, False]
    assert table.effect[1] == pytest.approx(wanted.verdicts.effect.item(), abs=1e-4)


def test_what_the_causal_test_cannot_do_is_refused_before_training(tokenizer):
    track = partial(lt.DriftTracker, tiny_model(), tokenizer=tokenizer)
    with pytest.raises(lt.InputError, match="has no senses"):
        track([{"text": "the bank", "word": "bank"}], causal=True)
    with pytest.raises(lt.InputError, match="fold'"):
        track(ANSWERED, causal={"fold": 2})


def test_an_encoders_word_sees_what_follows_it():
    model, tokenizer = tiny_model("bert"), tiny_wordpiece()
    texts = ["the light of day", "the light team will lead the bank"]
    contexts = [{"text": text, "word": "light"} for text in texts]
    table = lt.DriftTracker(model, contexts, tokenizer=tokenizer).measure(0)
    with torch.no_grad():
        a, b = (model.base_model(**tokenizer(t, return_tensors="pt"))[0][0, 2] for t in texts)
    assert table.context.iloc[-1] == pytest.approx(torch.cosine_similarity(a, b, 0).item(), 1e-5)


def test_a_distinction_is_separated_before_it_is_used(tmp_path, monkeypatch):
    """The example's language has a known answer: the verb follows the sense from step 160."""
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/made_up_language.py"))
    found = example["tracker"].compute().groupby("step")[["separated", "used"]].any()
    assert not found.separated[0] and found.separated.loc[120:].all()
    assert not found.used.loc[120:160].all() and found.used.loc[240:].all()
    effect = example["tracker"].compute().groupby("step").effect.max()
    assert effect.loc[:160].max() < 1 < effect.loc[240:].min()
    assert "and uses that from step" in Path("out/language/report.html").read_text()
    assert Path("out/language/separated_and_used.png").exists()
