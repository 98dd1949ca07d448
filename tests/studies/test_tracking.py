import itertools

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

import lenstap as lt
from tests.models import LAYERS, tiny_model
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
        "separation": within / 2 - (sum(cos.values()) - within) / 4,
        "norm": torch.stack(hidden).norm(dim=-1).mean().item(),
    }


@pytest.mark.parametrize("soft_prompt", [False, True])
def test_each_measure_is_of_the_weights_at_its_step(tokenizer, soft_prompt):
    model = tiny_model("llama")
    if soft_prompt:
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
        model.activation_checkpointing_enable()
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
