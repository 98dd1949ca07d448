import warnings

import pandas as pd
import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

import lenstap as lt
from lenstap.studies.decisions.local import LocalModel
from lenstap.studies.decisions.readout import held_out_readout
from tests.models import count_hooks, tiny_model, tiny_tokenizer, with_activated_lora

LABELS = ["bank", "bank loan", "light?"]
TEXTS = [
    "the river bank",
    "a loan",
    "The suitcase felt surprisingly light.",
    "the river bank approved",
    "lead pipes",
    "é",
]
MESSAGES = [{"text": text, "label": LABELS[i % 3]} for i, text in enumerate(TEXTS)]
CHAT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
NEW_TOKENS = 5


def roomy(family="llama", **settings):
    return tiny_model(family, max_position_embeddings=400, **settings)


def run(model, tokenizer=None, messages=MESSAGES, **settings):
    settings = {"max_new_tokens": NEW_TOKENS, "readout": False} | settings
    return lt.decide(model, messages, tokenizer=tokenizer or tiny_tokenizer(), **settings)


def prompt_ids(result, tokenizer, text):
    return tokenizer(result.manifest["prompt"].replace("{message}", text))["input_ids"]


@torch.no_grad()
def assert_equals_naive(result, model, tokenizer, chat=False, gap=""):
    """One whole forward for each label, and for each generated token."""
    scores = result.label_scores.set_index(["id", "label"])["log_probability"]
    generated = result.predictions.query("system == 'generation'")["prediction"]
    for number, (text, found) in enumerate(zip(TEXTS, generated, strict=True), 1):
        prompt = prompt_ids(result, tokenizer, text)
        for label in LABELS:
            answer = tokenizer(f"{gap}{label}<|endoftext|>" if chat else f" {label}\n")["input_ids"]
            logits = model(torch.tensor([prompt + answer], device=model.device)).logits[0]
            each = logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(answer)), answer]
            assert scores[str(number), label] == pytest.approx(each.sum().item(), abs=1e-3)
        output = []
        while len(output) < NEW_TOKENS and 0 not in output:
            logits = model(torch.tensor([prompt + output], device=model.device)).logits
            output.append(logits[0, -1].argmax().item())
        expected = tokenizer.decode(output, skip_special_tokens=True)
        assert found == (expected if chat else expected.split("\n")[0]).strip()


@pytest.mark.parametrize(
    ("family", "chat"), [("gpt2", False), ("gpt_neox", False), ("llama", True), ("qwen2", True)]
)
def test_both_interfaces_equal_the_naive_oracle(family, chat):
    model, tokenizer = roomy(family), tiny_tokenizer(chat_template=CHAT if chat else None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", lt.LenstapWarning)
        result = run(model, tokenizer, batch_size=4)
    assert_equals_naive(result, model, tokenizer, chat)


@pytest.mark.parametrize(
    ("family", "settings"), [("bloom", {}), ("mistral", {"sliding_window": 8})]
)
def test_models_that_cannot_share_a_prefix_say_so_and_are_still_right(family, settings, tokenizer):
    model = roomy(family, **settings)
    with pytest.warns(lt.LenstapWarning, match="own forward"):
        result = run(model, readout=True)
    assert_equals_naive(result, model, tokenizer)
    assert len(result.readout) == 5


def test_flash_attention_is_never_given_a_mask_of_four_dimensions(tokenizer, monkeypatch):
    dimensions = set()

    def flash(module, query, key, value, attention_mask, **options):
        dimensions.add(getattr(attention_mask, "ndim", 2))
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, None, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", flash)
    model = roomy()
    model.config._attn_implementation = "flash_attention_2"
    with pytest.warns(lt.LenstapWarning, match="flash attention"):
        result = run(model, readout=True)
    assert dimensions == {2}
    assert_equals_naive(result, roomy(), tokenizer)


def test_an_activated_adapter_takes_part_in_both_interfaces(tokenizer):
    model = with_activated_lora(roomy(), tokenizer("Label:")["input_ids"])
    with pytest.warns(lt.LenstapWarning, match="activated adapter"):
        result = run(model)
    assert_equals_naive(result, model, tokenizer)
    with pytest.raises(AssertionError):
        assert_equals_naive(result, roomy(), tokenizer)


def test_saved_answers_are_not_reused_under_a_new_hook(tokenizer, tmp_path):
    model = roomy()
    run(model, checkpoint=tmp_path)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: -output)
    assert_equals_naive(run(model, checkpoint=tmp_path), model, tokenizer)


@pytest.mark.cuda
def test_on_a_gpu(tokenizer):
    model = roomy().cuda()
    result = run(model, readout=True)
    assert_equals_naive(result, model, tokenizer)
    on_cpu = run(model.cpu(), readout=True).readout
    assert result.readout["separation"].tolist() == pytest.approx(on_cpu["separation"], abs=1e-4)


@pytest.mark.parametrize(
    ("text", "expected"), [(" bank\n loan", "bank"), (" a<|endoftext|>b", "a")]
)
def test_generation_stops_at_a_line_break_or_the_end_token(text, expected, tokenizer, monkeypatch):
    script = iter(tokenizer(text)["input_ids"])
    model = roomy()
    generate = LocalModel.generate

    def scripted(self, batch):
        def logits(_, finals):
            return torch.eye(400)[[next(script)]]

        monkeypatch.setattr("lenstap.instrument.model.unembedding.Unembedding.logits", logits)
        return generate(self, batch)

    monkeypatch.setattr(LocalModel, "generate", scripted)
    answer = run(model, messages=MESSAGES[:1], labels=LABELS).predictions.iloc[1]
    assert (answer["prediction"], answer["output_tokens"]) == (expected, 2)


@pytest.mark.parametrize("label_length", ["sum", "mean"])
def test_the_choice_and_its_confidence_follow_the_label_scores(label_length):
    result = run(roomy(), label_length=label_length, generate=False)
    table = result.label_scores
    scores = table["log_probability"] / (table["n_tokens"] if label_length == "mean" else 1)
    best = torch.tensor(scores.to_numpy()).view(-1, 3).softmax(1).max(1)
    assert result.predictions["prediction"].tolist() == [LABELS[i] for i in best.indices]
    assert result.predictions["confidence"].tolist() == pytest.approx(best.values.tolist())
    assert result.scores["validity"].tolist() == [1]


def test_descriptions_and_examples_reach_the_prompt_even_without_a_system_turn():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHAT
    result = run(
        roomy(),
        tiny_tokenizer(chat_template=strict),
        labels=dict.fromkeys(LABELS, "") | {"bank": "By a river."},
        examples=[{"text": "a loan", "label": "bank loan"}],
    )
    prompt = result.manifest["prompt"]
    assert prompt.startswith("user: Classify")
    assert "bank: By a river." in prompt
    assert "a loan<|endoftext|>assistant: bank loan<|endoftext|>user: {message}" in prompt
    assert any("also examples" in caveat for caveat in result.caveats)


def test_the_readout_sees_the_models_own_states_and_leaves_it_as_it_was(tokenizer):
    model = roomy().train()
    result = run(model, readout=True, batch_size=4, messages=MESSAGES + MESSAGES[:1])
    assert model.training
    assert count_hooks(model) == 0
    assert result.readout["n"][0] == len(TEXTS)
    with torch.no_grad():
        prompts = [torch.tensor([prompt_ids(result, tokenizer, text)]) for text in TEXTS]
        finals = torch.stack([model.eval().model(prompt)[0][0, -1] for prompt in prompts])
    cosines = torch.cosine_similarity(finals[:, None], finals[None], dim=-1)
    same = torch.arange(6)[:, None] % 3 == torch.arange(6) % 3
    expected = cosines[same & ~torch.eye(6, dtype=torch.bool)].mean() - cosines[~same].mean()
    assert result.readout["separation"].iloc[-1] == pytest.approx(expected.item(), abs=1e-5)


def test_the_readout_finds_a_planted_state_and_is_held_out():
    generator = torch.Generator().manual_seed(0)
    truth = torch.arange(120) % 4
    # So many dimensions that means fitted on the tested messages would classify noise.
    vectors = torch.randn(3, 120, 600, generator=generator)
    vectors[0] = 1.0
    vectors[2] += torch.randn(4, 600, generator=generator)[truth]
    table = held_out_readout(vectors, [str(t) for t in truth.tolist()], range(120), seed=0)
    assert table["accuracy"][0] == 0.25
    assert table["accuracy"][1] < 0.4
    assert table["accuracy"][2] == 1
    assert (table["separation_p"] < 0.05).tolist() == [False, False, True]


def test_a_group_is_never_split_over_folds():
    twins = torch.randn(1, 40, 600, generator=torch.Generator().manual_seed(0)).repeat(1, 2, 1)
    labels = list("abcd") * 20
    assert held_out_readout(twins, labels, list(range(40)) * 2, seed=0)["accuracy"][0] < 0.5
    assert held_out_readout(twins, labels, range(80), seed=0)["accuracy"][0] > 0.7


def test_a_failing_system_costs_only_its_rows():
    def hosted(text, labels):
        if text == TEXTS[1]:
            raise TimeoutError("no reply")
        if text == TEXTS[2]:
            return {"label": "bank"}
        return {"prediction": next(iter(labels)), "input_tokens": 9, "output_tokens": 1}

    with pytest.warns(lt.LenstapWarning, match="2 of 6 messages.*no reply"):
        result = run(roomy(), systems={"hosted": hosted}, prices={"hosted": (1, 1)})
    rows = result.predictions.query("system == 'hosted'")
    assert (rows["kind"] == "failed").tolist() == [False, True, True, False, False, False]
    score = result.scores.set_index("system").loc["hosted"]
    assert (score["n"], score["accuracy"], score["latency_n"]) == (6, 2 / 6, 4)
    assert pd.isna(score["cost"])


def test_an_interrupted_run_repeats_no_finished_work(tmp_path, monkeypatch):
    asked = []

    def hosted(text, labels):
        asked.append(text)
        if len(asked) == 4:
            raise KeyboardInterrupt
        return "bank"

    model, settings = roomy(), {"systems": {"hosted": hosted}, "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        run(model, **settings)
    with monkeypatch.context() as patch:
        patch.delattr(LocalModel, "label_log_probabilities")
        patch.setattr(LocalModel, "generate", None)
        resumed = run(model, **settings)
    assert asked == TEXTS[:4] + TEXTS[3:]
    unbroken = run(model, systems={"hosted": hosted})
    pd.testing.assert_frame_equal(
        resumed.predictions.drop(columns="latency"), unbroken.predictions.drop(columns="latency")
    )
    other = run(roomy(seed=1), **settings)
    assert not other.label_scores.equals(resumed.label_scores)


def test_a_resumed_run_asks_again_only_where_a_system_failed(tmp_path):
    asked, down = [], {TEXTS[1], TEXTS[4]}

    def hosted(text, labels):
        asked.append(text)
        if text in down:
            raise TimeoutError("no reply")
        return "bank"

    model, settings = roomy(), {"checkpoint": tmp_path, "generate": False}
    for expected, failures in [(TEXTS, 2), ([TEXTS[1], TEXTS[4]], 1), ([TEXTS[4]], 0), ([], 0)]:
        asked.clear()
        with warnings.catch_warnings(action="ignore"):
            result = run(model, systems={"hosted": hosted}, **settings)
        own = result.predictions.query("system == 'hosted'")
        assert (asked, own["error"].count(), own["text"].tolist()) == (expected, failures, TEXTS)
        down.discard(TEXTS[1] if failures == 2 else TEXTS[4])


def test_a_mended_answer_is_kept_though_the_first_run_was_interrupted(tmp_path):
    asked, trouble = [], {TEXTS[0]: TimeoutError, TEXTS[3]: KeyboardInterrupt}

    def hosted(text, labels):
        asked.append(text)
        if text in trouble:
            raise trouble[text]
        return "bank"

    model, settings = roomy(), {"checkpoint": tmp_path, "generate": False}
    with pytest.raises(KeyboardInterrupt):
        run(model, systems={"hosted": hosted}, **settings)
    trouble = {TEXTS[4]: TimeoutError}
    for expected in ([*TEXTS[3:], TEXTS[0]], [TEXTS[4]]):
        asked.clear()
        with pytest.warns(lt.LenstapWarning, match="failed on 1 of 6"):
            run(model, systems={"hosted": hosted}, **settings)
        assert asked == expected


def test_logits_that_are_not_finite_put_no_known_probability_on_the_labels(monkeypatch):
    def overflowed(_, batch):
        return torch.full((len(batch), len(LABELS)), torch.nan)

    monkeypatch.setattr(LocalModel, "label_log_probabilities", overflowed)
    result = run(roomy(), generate=False)
    assert result.summary["label_probability"].isna().all()
    assert "probability on the allowed labels" not in " ".join(lt.show(result).findings)


def test_an_answer_prefix_opens_the_answer_and_each_examples():
    model, tokenizer = roomy(), tiny_tokenizer(chat_template=CHAT)
    examples = [{"text": "lead", "label": "bank"}]
    result = run(model, tokenizer, answer_prefix="Label: ", examples=examples)
    assert "assistant: Label: bank<|endoftext|>" in result.manifest["prompt"]
    assert result.manifest["prompt"].endswith("assistant:\nLabel:")
    assert_equals_naive(result, model, tokenizer, chat=True, gap=" ")


def test_an_encoder_is_refused():
    with pytest.raises(lt.InputError, match="cannot write a label"):
        run(tiny_model("bert"))


def test_an_edited_system_is_asked_afresh(tmp_path):
    model, settings = roomy(), {"checkpoint": tmp_path, "generate": False}
    run(model, systems={"mine": lambda text, labels: "bank"}, **settings)
    edited = run(model, systems={"mine": lambda text, labels: "light?"}, **settings)
    assert set(edited.predictions.query("system == 'mine'").prediction) == {"light?"}


def test_a_message_that_is_too_long_is_named_or_skipped():
    messages = [*MESSAGES, {"text": "the " * 400, "label": "bank"}]
    with pytest.raises(lt.InputError, match=r"7.*context length of 400"):
        run(roomy(), messages=messages)
    with pytest.warns(lt.LenstapWarning):
        assert run(roomy(), messages=messages, skip_bad_rows=True).scores["n"].tolist() == [6, 6]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"systems": {"choice": lambda text, labels: ""}}, "another name"),
        ({"systems": {"x": lambda text: ""}}, r"take \(text, labels\)"),
        ({"labels": LABELS[:2]}, "not among"),
        ({"labels": [*LABELS, "bank"]}, "twice"),
        ({"messages": MESSAGES[:1]}, "two labels"),
        ({"task": "four-way"}, "no row with any"),
        ({"label_length": "max"}, "label_length"),
    ],
)
def test_bad_requests_are_refused(settings, cause):
    with pytest.raises(lt.InputError, match=cause):
        run(roomy(), **settings)


def test_batches_are_full_and_no_larger_than_asked(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        LocalModel, "generate", lambda _, batch: sizes.append(len(batch)) or [("", 1)] * len(batch)
    )
    run(roomy(), messages=MESSAGES * 2, batch_size=5)
    assert sizes == [5, 5, 2]
