"""Named positions where only a forward call is seen: in lt.watch and lt.patch."""

from datetime import datetime

import pytest
import torch

import lenstap as lt
from lenstap.core.errors import InputError
from lenstap.instrument.text.chat import Chat, render, render_with_roles
from lenstap.instrument.text.encoding import role_positions
from tests.models import tiny_model, tiny_tokenizer

LEFT = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
IDS = torch.tensor([[0, 0, 7, 8, 9], [3, 4, 5, 6, 7]])
WAYS = {
    "cache": {},
    "no cache": {"use_cache": False},
    "static": {"cache_implementation": "static"},
    "chunks": {"prefill_chunk_size": 3},
    "beams": {"num_beams": 2},
    "samples": {"do_sample": True, "num_return_sequences": 2},
}
_EACH = "{% for m in messages %}"
_SPOKEN = "{% for m in messages if m.role != 'system' %}"
_SYSTEM = "and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
TEMPLATES = {
    "chatml": (
        ["<|im_start|>", "<|im_end|>"],
        _EACH + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ),
    "llama3": (
        ["<|head|>", "<|body|>", "<|eot|>"],
        "{{ bos_token }}<|head|>system<|body|>\n\nToday: {{ strftime_now('%d %b %Y') }}\n\n"
        "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}<|eot|>"
        + _SPOKEN
        + "<|head|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}",
    ),
    "gemma": (
        ["<sot>", "<eot>"],
        "{{ bos_token }}" + _SPOKEN + "<sot>{{ 'user' if m.role == 'user' else 'model' }}{{ '\n' }}"
        "{% if loop.first " + _SYSTEM + "{{ m.content | trim }}<eot>\n{% endfor %}"
        "{% if add_generation_prompt %}<sot>model\n{% endif %}",
    ),
    "mistral": (
        ["</s>"],
        "{{ bos_token }}" + _SPOKEN + "{% if m.role == 'user' %}[INST] {% if loop.first "
        + _SYSTEM + "{{ m.content }} [/INST]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
    ),
}  # fmt: skip
TURNS = (("user", "the assistant said"), ("assistant", "user\nno"), ("user", "a cat"))


class Seen(lt.Observer):
    def __init__(self):
        self.tokens = set()

    def update(self, state, hidden, batch):
        self.tokens |= set(zip(batch.sequence.tolist(), batch.position.tolist(), strict=True))

    def of(self, sequence):
        return sorted(position for own, position in self.tokens if own == sequence)


def chat_model(style):
    tokenizer, (markers, template) = tiny_tokenizer(padding_side="left"), TEMPLATES[style]
    tokenizer.add_special_tokens({"additional_special_tokens": markers})
    tokenizer.chat_template, tokenizer.pad_token = template, tokenizer.eos_token
    return tiny_model("llama", vocab_size=len(tokenizer)), tokenizer


def encoded(tokenizer, *texts):
    return tokenizer(list(texts), add_special_tokens=False, padding=True, return_tensors="pt")


def spans_of(tokenizer, turns, **options):
    """The text, and its roles as found from the messages themselves."""
    text, ranges = render_with_roles(tokenizer, Chat(turns), **options)
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    return text, role_positions(ranges, offsets["offset_mapping"])


def watched(model, tokenizer, positions, inputs):
    with lt.watch(model, seen := Seen(), states=[1], positions=positions, tokenizer=tokenizer):
        model(**inputs)
    return seen


def generate(model, ids=IDS, mask=LEFT, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 4, "eos_token_id": None, "pad_token_id": 0} | options
    return model.generate(ids, attention_mask=mask, **options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["prompt", "generated"])
def test_a_patch_of_prompt_or_generated_equals_a_plain_hook(name, way):
    model, push = tiny_model("llama"), torch.randn(32, generator=torch.Generator().manual_seed(1))
    options = {"output_logits": True, "return_dict_in_generate": True}

    def plain(_, args):
        chosen = (torch.arange(args[0].shape[1]) >= 5) == (name == "generated")
        return (args[0] + push * chosen[:, None], *args[1:])

    same = {} if way in ("static", "chunks") else WAYS[way]
    with model.model.layers[1].register_forward_pre_hook(plain):
        expected = generate(model, **same | {"use_cache": False}, **options).logits
    with lt.patch(model, 1, lambda state: state + push, positions=name):
        found = generate(model, **WAYS[way], **options).logits
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found[-1], generate(model, **WAYS[way], **options).logits[-1])


@pytest.mark.parametrize("way", ["cache", "no cache", "static", "chunks"])
def test_a_watch_of_generated_and_a_number(way):
    model = tiny_model("llama")
    with lt.watch(model, seen := Seen(), positions=["generated", 0]):
        generate(model, **WAYS[way])
    assert (seen.of(0), seen.of(1)) == ([0, 3, 4, 5], [0, 5, 6, 7])


def test_what_a_forward_cannot_show_is_refused_by_name():
    model = tiny_model()
    for name in ("subject", "image"):
        with pytest.raises(InputError, match=name):
            lt.watch(model, Seen(), positions=name)
    with pytest.raises(InputError, match=r"'user'.*no chat template"):
        lt.watch(model, Seen(), positions="user", tokenizer=tiny_tokenizer())
    past = model(IDS).past_key_values
    with pytest.raises(InputError, match=r"'generated'.*outside"):  # noqa: SIM117
        with lt.patch(model, 1, 0.0, positions="generated"):
            model(IDS[:, :1], past_key_values=past)
    with pytest.warns(match="generated"), lt.patch(model, 1, 0.0, positions="generated"):
        model(IDS)


@pytest.mark.parametrize("style", TEMPLATES)
def test_roles_from_ids_are_those_of_the_messages(style):
    model, tokenizer = chat_model(style)
    marker = TEMPLATES[style][0][0]
    system = (("system", "be a user"),) if style in ("chatml", "llama3") else ()
    chats = [
        spans_of(tokenizer, (*system, *TURNS)),
        spans_of(tokenizer, TURNS[:2]),
        spans_of(tokenizer, TURNS[:2], ask=False, now=datetime(2020, 5, 1)),
        spans_of(tokenizer, (("user", f"say {marker}assistant\n now"), *TURNS[1:])),
    ]
    inputs = encoded(tokenizer, *(text for text, _ in chats))
    for role in ("user", "assistant", *(role for role, _ in system)):
        seen = watched(model, tokenizer, role, inputs)
        assert [seen.of(n) for n in range(4)] == [list(own.get(role, ())) for _, own in chats]


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_message_that_opens_a_turn_is_refused(style):
    model, tokenizer = chat_model(style)
    opening = render(tokenizer, Chat((("user", "XX"),))).partition("XX")[2]
    text = render(tokenizer, Chat((("user", f"a{opening}b"),)))
    with pytest.raises(InputError, match=r"'assistant'.*markers"):
        watched(model, tokenizer, "assistant", encoded(tokenizer, text))
    with pytest.raises(InputError, match=r"'user'.*does not begin"):
        watched(model, tokenizer, "user", encoded(tokenizer, "no chat"))


def test_turns_of_another_kind_are_refused_and_a_cut_chat_is_not():
    model, tokenizer = chat_model("chatml")
    tool = render(tokenizer, Chat((*TURNS[:2], ("tool", "7"), TURNS[2])))
    twice = render(tokenizer, Chat((("system", "be good"), *TURNS[:2])), ask=False) * 2
    for text in (tool, twice):
        with pytest.raises(InputError, match="a tool's turn, several chats"):
            watched(model, tokenizer, "assistant", encoded(tokenizer, text))
    text, spans = spans_of(tokenizer, TURNS)
    cut = encoded(tokenizer, text.removesuffix("istant\n"))
    assert watched(model, tokenizer, "user", cut).of(0) == list(spans["user"])


@pytest.mark.parametrize("style", TEMPLATES)
def test_an_end_marker_at_a_chats_end_is_content_only_if_the_template_shows_that(style):
    """Without white space after the template's own marker, the ids are those of filler."""
    model, tokenizer = chat_model(style)
    text, spans = spans_of(tokenizer, (TURNS[0], ("assistant", "no<|endoftext|>")), ask=False)
    expected = list(spans["assistant"])[: None if text.endswith("\n") else -1]
    assert watched(model, tokenizer, "assistant", encoded(tokenizer, text)).of(0) == expected
    text, spans = spans_of(tokenizer, TURNS[:2], ask=False)
    filled = encoded(tokenizer, text + 2 * tokenizer.eos_token)
    assert watched(model, tokenizer, "assistant", filled).of(0) == list(spans["assistant"])


@pytest.mark.parametrize("style", ["gemma", "mistral"])
def test_a_system_message_inside_the_users_turn_is_refused(style):
    model, tokenizer = chat_model(style)
    text, spans = spans_of(tokenizer, (("system", "be good"), *TURNS))
    inputs = encoded(tokenizer, text)
    for role in ("system", "user"):
        with pytest.raises(InputError, match=role):
            watched(model, tokenizer, role, inputs)
    assert watched(model, tokenizer, "assistant", inputs).of(0) == list(spans["assistant"])
    both = watched(model, tokenizer, ["system", "user"], inputs).of(0)
    assert {*spans["system"], *spans["user"]} <= set(both) and spans["assistant"][0] not in both


@pytest.mark.parametrize("way", ["cache", "no cache", "chunks"])
def test_the_assistant_goes_on_into_generated_tokens(way):
    model, tokenizer = chat_model("chatml")
    chats = [spans_of(tokenizer, TURNS), spans_of(tokenizer, TURNS[:1])]
    inputs = encoded(tokenizer, *(text for text, _ in chats))
    word = tokenizer.encode(" cat", add_special_tokens=False)[-1:]
    with lt.watch(model, seen := Seen(), positions="assistant", tokenizer=tokenizer):
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        generate(model, ids, mask, prefix_allowed_tokens_fn=lambda *_: word, **WAYS[way])
    for row, (length, (_, spans)) in enumerate(zip(mask.sum(1).tolist(), chats, strict=True)):
        assert seen.of(row) == [*spans.get("assistant", ()), *range(length, length + 3)]


def test_roles_in_a_checkpointed_packed_training_step():
    model, tokenizer = chat_model("chatml")
    chats = [spans_of(tokenizer, turns, ask=False) for turns in (TURNS[:2], TURNS)]
    rows = [encoded(tokenizer, text)["input_ids"][0] for text, _ in chats]
    packed = {"input_ids": torch.cat(rows)[None], "use_cache": False}
    packed["position_ids"] = torch.cat([torch.arange(len(row)) for row in rows])[None]
    scale = torch.ones(packed["input_ids"].shape[1], 1)
    scale[[*chats[0][1]["assistant"], *(len(rows[0]) + n for n in chats[1][1]["assistant"])]] = -1

    def gradient():
        model.zero_grad()
        model(**packed).logits.square().mean().backward()
        return model.model.embed_tokens.weight.grad.clone()

    with model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * scale):
        expected = gradient()
    model.train().gradient_checkpointing_enable()
    with lt.patch(model, "blocks.0.mlp_out", torch.neg, positions="assistant", tokenizer=tokenizer):
        torch.testing.assert_close(gradient(), expected)
    assert not torch.allclose(gradient(), expected)
