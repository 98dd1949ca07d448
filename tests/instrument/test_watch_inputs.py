"""Tokens and positions, for each way of feeding a model."""

import pytest
import torch
import transformers
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model
from torch.nn.attention.flex_attention import create_block_mask

import lenstap as lt
from lenstap.instrument.watch.layout import CallReader, layout_of
from tests.models import LAYERS, random_tokens, tiny_model
from tests.watching import assert_equal, record

pytestmark = pytest.mark.filterwarnings("error::lenstap.LenstapWarning")
TOKENS = random_tokens(2, 5)
LEFT = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
FINAL = LAYERS + 1


def square(mask):
    return torch.ones(5, 5, dtype=torch.bool).tril() & mask.bool()[:, None, None]


def additive(allowed):
    return torch.zeros(allowed.shape).masked_fill(~allowed, torch.finfo(torch.float32).min)


@pytest.mark.parametrize("mask", [LEFT, LEFT.flip(1)], ids=["left", "right"])
@pytest.mark.parametrize("form", [lambda m: m, square, lambda m: additive(square(m))])
def test_padding_is_dropped_and_positions_count_real_tokens(mask, form):
    model, outputs = tiny_model("llama"), []
    recorder = record(model, lambda: outputs.append(model.model(TOKENS, form(mask))))
    assert recorder.column("position") == [0, 1, 2, 0, 1, 2, 3, 4]
    assert recorder.column("sequence") == recorder.column("row") == [0] * 3 + [1] * 5
    assert recorder.column("token_id") == TOKENS[mask.bool()].tolist()
    assert_equal(recorder.states[0][FINAL], outputs[0].last_hidden_state[mask.bool()])


def test_flex_attentions_mask():
    def allowed(row, head, query, key):
        return (key <= query) & LEFT[row, key].bool()

    mask = create_block_mask(allowed, 2, None, 5, 5, device="cpu")
    call = CallReader(tiny_model("llama").model)((TOKENS, mask), {})
    assert_equal(layout_of(call, TOKENS).real, LEFT.bool())


def test_eos_is_a_token_even_when_it_also_pads(tokenizer):
    model = tiny_model()
    inputs = tokenizer([" light<|endoftext|> bank", " lead"], padding=True, return_tensors="pt")
    light, bank, lead = tokenizer(" light bank lead")["input_ids"]
    assert record(model, lambda: model(**inputs)).column("token_id") == [light, 0, bank, lead]


@pytest.mark.parametrize("by", ["positions", "mask"])
def test_packed_sequences(by):
    model, sequence = tiny_model("llama"), torch.tensor([0, 0, 1, 1, 1])
    given = {
        "positions": {"position_ids": torch.tensor([[0, 1, 0, 1, 2]])},
        "mask": {"attention_mask": (sequence == sequence[:, None]).tril()[None, None]},
    }[by]
    packed = record(model, lambda: model(TOKENS, use_cache=False, **given))
    assert packed.column("position") == [0, 1, 0, 1, 2] * 2
    assert packed.column("sequence") == [0, 0, 1, 1, 1, 2, 2, 3, 3, 3]
    alone = record(model, lambda: model(TOKENS[:1, 2:]))
    torch.testing.assert_close(packed.states[0][FINAL][2:5], alone.states[0][FINAL])


def test_inputs_embeds():
    model = tiny_model()
    vectors = torch.randn(2, 5, 32)
    recorder = record(model, lambda: model(inputs_embeds=vectors))
    assert recorder.column("token_id") == [-1] * 10
    assert_equal(recorder.batches[0].embedding, vectors.flatten(0, 1))

    def with_an_image():
        embedded = model.transformer.wte(TOKENS)
        embedded[0, 1] = 7.0
        model(inputs_embeds=embedded)

    expected = TOKENS.flatten().tolist()
    expected[1] = -1
    assert record(model, with_an_image).column("token_id") == expected


@pytest.mark.parametrize(
    ("config", "virtual"), [(PromptTuningConfig, [-1, -1]), (PrefixTuningConfig, [])]
)
def test_virtual_tokens(config, virtual):
    model = get_peft_model(tiny_model("llama"), config(task_type="CAUSAL_LM", num_virtual_tokens=2))
    recorder = record(model, lambda: model(TOKENS[:1], LEFT[:1]))
    assert recorder.column("token_id") == virtual + TOKENS[0, 2:].tolist()
    assert recorder.column("position")[-3:] == [2, 3, 4]


@pytest.mark.parametrize(
    ("family", "settings", "cache"),
    [
        ("gpt2", {}, "dynamic"),
        ("gpt_neox", {}, "dynamic"),
        ("bloom", {}, "dynamic"),
        ("mamba", {}, None),
        ("llama", {}, "static"),
        ("llama", {"attn_implementation": "eager"}, "static"),
        ("mistral", {"sliding_window": 4}, "static"),
        ("mistral", {"sliding_window": 4}, "dynamic"),
        ("gemma2", {"sliding_window": 4}, "static"),
    ],
)
def test_generate_with_left_padding(family, settings, cache):
    model, made = tiny_model(family, **settings), []
    options = {"max_new_tokens": 5, "eos_token_id": None, "cache_implementation": cache}
    recorder = record(
        model, lambda: made.append(model.generate(TOKENS, attention_mask=LEFT, **options)), every=2
    )
    recorder.assert_whole([0, 2, 4])
    assert recorder.column("position", 0) == [0, 1, 2, 0, 1, 2, 3, 4]
    assert recorder.column("token_id", 0) == TOKENS[LEFT.bool()].tolist()
    assert recorder.column("position", 4) == [6, 8]
    assert recorder.column("token_id", 4) == made[0][:, 8].tolist()
    whole = record(model, lambda: model(made[0][:1, 2:]))
    torch.testing.assert_close(
        recorder.states[4][FINAL][0], whole.states[0][FINAL][6], atol=1e-4, rtol=1e-4
    )


def test_a_cache_filled_before_the_watch_began():
    model = tiny_model()
    cache = model(TOKENS).past_key_values
    recorder = record(model, lambda: model(TOKENS[:, :2], cache))
    assert recorder.column("position") == [5, 6, 5, 6]


def test_a_hand_written_loop_never_guesses_its_tokens():
    model = tiny_model()
    trunk = model.transformer

    def run():
        for hidden in [trunk.wte(TOKENS), trunk.wte(TOKENS + 1)]:
            for block in trunk.h:
                hidden = block(hidden, attention_mask=square(LEFT))
            trunk.ln_f(hidden)

    recorder = record(model, run)
    recorder.assert_whole([0, 1])
    assert recorder.column("token_id", 0) == recorder.column("token_id", 1) == [-1] * 8


def test_continuous_batching_gives_each_token_its_place_in_its_own_text(tmp_path):
    model, prompts = tiny_model("llama"), [[5, 6, 7], [8, 9, 10, 11]]
    options = {
        "generation_config": transformers.GenerationConfig(max_new_tokens=2, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=8, max_batch_tokens=32
        ),
    }
    with lt.watch(model, lt.Capture(tmp_path / "run"), states=[0]):
        done = model.generate_batch(prompts, progress_bar=False, **options).values()
    texts = [[*one.prompt_ids, *one.generated_tokens][:-1] for one in done]
    tokens = lt.load(tmp_path / "run").tokens
    seen = sorted(zip(tokens["position"], tokens["token_id"], strict=True))
    assert seen == sorted(place for text in texts for place in enumerate(text))
    # The new tokens stand at 3 and 4, side by side, and are still two sequences.
    assert tokens[tokens["step"] == tokens["step"].max()]["sequence"].nunique() == 2
