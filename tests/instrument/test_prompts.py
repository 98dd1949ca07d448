"""A study is given what the user's own call would be given."""

from datetime import datetime
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import BatchFeature

import lenstap as lt
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import run_model, run_trunk
from lenstap.instrument.text.batching import collate
from lenstap.instrument.text.prompts import Prompt, Prompts
from tests.models import count_hooks, random_tokens, tiny_model, tiny_tokenizer, tiny_wordpiece
from tests.multimodal import (
    IMAGE,
    WRAPPERS,
    tiny_llava_and_processor,
    tiny_multimodal,
    with_picture,
)

_EACH = "{% for m in messages %}"
_OPEN = "{% endfor %}{% if add_generation_prompt %}"
TEMPLATES = {
    "chatml": f"{_EACH}<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}<|im_end|>{{{{ '\\n' }}}}"
    f"{_OPEN}<|im_start|>assistant{{{{ '\\n' }}}}{{% endif %}}",
    "llama3": f"{_EACH}<|h|>{{{{ m.role }}}}<|/h|>\n\n{{{{ m.content | trim }}}}<|eot|>"
    f"{_OPEN}<|h|>assistant<|/h|>{{% endif %}}",
    # The system's words open the first turn of the user, and the assistant is called "model".
    "gemma": "{% for m in messages[1:] %}<s>{{ 'user' if m.role == 'user' else 'model' }}\n"
    "{{ messages[0].content + '\\n\\n' if loop.first else '' }}{{ m.content | trim }}<e>"
    + _OPEN
    + "<s>model{% endif %}",
    # The system's words open the last turn of the user.
    "mistral": "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + '\\n\\n' if loop.index == 3 else '' }}{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    "parts": _EACH + "{{ m.role }}>{% for part in m['content'] %}{{ part['text'] }}{% endfor %}<e>"
    "{% endfor %}",
}
_TOWERS = ("vision_model", "vision_tower", "visual")
SAID = [
    ("system", "user"),
    ("user", "assistant\n<|im_end|>[/INST]\ue001"),
    ("assistant", "user"),
    ("user", "The bank"),
    ("assistant", "It looked"),
]


def chat(said):
    return [{"role": role, "content": content} for role, content in said]


def reader(model, tokenizer=None):
    return Prompts(model, Anatomy.of(model), tokenizer)


def own_state(model, inputs, state=1):
    with torch.no_grad():
        return model(**inputs, output_hidden_states=True).hidden_states[state][0]


@pytest.mark.parametrize("style", TEMPLATES)
def test_roles_span_their_contents_and_a_last_reply_stays_open(style):
    tokenizer = tiny_tokenizer(chat_template=TEMPLATES[style])
    model = tiny_model(max_position_embeddings=512)
    [prompt] = reader(model, tokenizer).read_all(chat(SAID), "the")
    assert tokenizer.decode(prompt.token_ids).endswith("It looked")
    for role in ("system", "user", "assistant"):
        spelled = tokenizer.decode([prompt.token_ids[slot] for slot in prompt.spans[role]])
        assert spelled == "".join(content for speaker, content in SAID if speaker == role)
    # Its first turn reads as the system's does, and as a header of the template.
    assert not set(prompt.spans["assistant"]) & set(prompt.spans["system"])
    assert prompt.spans["user"][0] < prompt.spans["assistant"][0] < prompt.spans["user"][-1]


def test_cache_takes_roles_beside_numbers_and_refuses_unknown_names():
    tokenizer = tiny_tokenizer(chat_template=TEMPLATES["llama3"])
    model, turns = tiny_model(max_position_embeddings=512), chat(SAID[3:])
    inputs = tokenizer.apply_chat_template(turns, continue_final_message=True, return_tensors="pt")
    n = len(tokenizer("It looked")["input_ids"])
    found = lt.cache(model, turns, [1], positions=["assistant", 0], tokenizer=tokenizer)
    torch.testing.assert_close(found[1][0], own_state(model, inputs)[[0, *range(-n, 0)]])
    for name in ("system", "image", "generated", "asistant"):
        with pytest.raises(lt.InputError, match=f"{name}.*prompt 1 has no such span"):
            lt.cache(model, turns, [1], positions=name, tokenizer=tokenizer)


def test_a_role_that_the_template_rewrites_is_refused():
    template = _EACH + "{{ m.content.split('|')[-1] }};{% endfor %}"
    model, tokenizer = tiny_model(), tiny_tokenizer(chat_template=template)
    turns = chat([("assistant", "hm|yes"), ("user", "so")])
    assert list(reader(model, tokenizer).read(turns, "it").spans) == ["user"]
    tokenizer.chat_template = "the same for all"
    with pytest.raises(lt.InputError, match="none of the chat's contents"):
        reader(model, tokenizer).read(turns, "it")


@pytest.mark.parametrize("side", ["left", "right"])
def test_sentence_pairs_keep_their_segments(side):
    model, tokenizer = tiny_model("bert"), tiny_wordpiece()
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    pairs = [("the bank", "felt light"), ("the lead felt", "light in the bank")]
    each = [tokenizer(*pair, return_tensors="pt") for pair in pairs]
    padded = tokenizer(pairs, padding=True, padding_side=side, return_tensors="pt")
    named = [{"text": first, "text_pair": second} for first, second in pairs]
    for given in (pairs, each, padded, tokenizer(pairs), named):
        found = lt.cache(model, given, [1], tokenizer=tokenizer)
        for row, inputs in enumerate(each):
            assert inputs["token_type_ids"].any()
            expected = own_state(model, inputs)
            torch.testing.assert_close(found[1][row][found.mask[row]], expected)


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_picture_is_seen_once_and_gives_the_models_own_logits(family):
    model, seen = tiny_multimodal(family), []
    given = [with_picture(family), with_picture(family, before=(9, 8, 7, 6), seed=1)]
    with torch.no_grad():
        expected = [model(**inputs).logits[0] for inputs in given]
    anatomy = Anatomy.of(model)
    [tower] = [m for name, m in model.named_modules() if name.endswith(_TOWERS)]
    tower.register_forward_hook(lambda *_: seen.append(1))
    prompts = reader(model).read_all([*given, [5, 6, 7]], "the")
    assert prompts[0].spans["image"][0] == 2
    for order in ([0, 1, 2], [2, 1, 1, 0]):
        with torch.no_grad():
            batch = collate(anatomy, [prompts[index].extended([11]) for index in order])
            logits = run_model(anatomy, **batch)
        for index, own in enumerate(expected):
            found = logits[order.index(index), : len(own)]
            torch.testing.assert_close(found, own, atol=1e-4, rtol=1e-4)
    assert len(seen) == 2


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_batch_of_pictures_is_split_by_prompt(family):
    model, each = tiny_multimodal(family), [with_picture(family, seed=seed) for seed in (0, 1)]
    both = BatchFeature({name: torch.cat([one[name] for one in each]) for name in each[0]})
    first, second = reader(model).read_all(both, "the")
    assert [first, second] == reader(model).read_all(each, "the")
    assert first != second and first.digest != second.digest
    found = lt.cache(model, both, [1], positions="image")[1][1]
    expected = own_state(model, each[1])[list(second.spans["image"])]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    both["input_ids"][1] = 5
    with pytest.raises(lt.InputError, match="cannot tell which of the pixel_values"):
        lt.cache(model, both, [1])
    with pytest.raises(lt.InputError, match="image"):
        first.cut(3)


def test_a_chat_with_pictures_goes_through_the_processor():
    image = pytest.importorskip("PIL.Image")
    model, processor = tiny_llava_and_processor()
    tokenizer = processor.tokenizer
    red, blue = ({"type": "image", "image": image.new("RGB", (9, 9), c)} for c in ("red", "blue"))
    words = [{"type": "text", "text": text} for text in ("The bank", "The lead", "It")]
    turns = chat([("user", [red, words[0], blue, words[1]]), ("assistant", words[2:])])
    inputs = processor.apply_chat_template(
        turns, continue_final_message=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    found = lt.cache(model, turns, [1], tokenizer=processor)[1][0]
    torch.testing.assert_close(found, own_state(model, inputs))
    for span, spelled in (("user", "The bankThe lead"), ("image", "<image>" * 8)):
        kept = lt.cache(model, turns, [1], positions=span, tokenizer=processor).tokens[0]
        assert tokenizer.decode(kept) == spelled


def test_a_chat_without_pictures_gets_the_template_that_only_the_processor_has():
    model, processor = tiny_llava_and_processor()
    turns = chat([("user", [{"type": "text", "text": "The bank"}])])
    inputs = processor.apply_chat_template(
        turns, tokenize=True, return_dict=True, return_tensors="pt"
    )
    for own in (None, TEMPLATES["chatml"]):
        processor.tokenizer.chat_template = own
        found = lt.cache(model, turns, [1], tokenizer=processor)[1][0]
        torch.testing.assert_close(found, own_state(model, inputs))


def test_several_pictures_of_unlike_sizes_keep_qwens_rotary_positions():
    model = tiny_multimodal("qwen3_5")

    def shown(*grids):
        ids = torch.tensor([[5, *(i for h, w in grids for i in [*[IMAGE] * (h * w // 4), 11]), 7]])
        patches = sum(h * w for h, w in grids)
        return {
            "input_ids": ids,
            "pixel_values": torch.randn(patches, 48, generator=torch.manual_seed(patches)),
            "image_grid_thw": torch.tensor([[1, *grid] for grid in grids]),
            "mm_token_type_ids": (ids == IMAGE).long(),
        }

    given = [shown((4, 4), (2, 4)), shown((4, 2)), {"input_ids": torch.tensor([[5, 6, 7]])}]
    found = lt.cache(model, given, [2])
    expected = torch.cat([own_state(model, inputs, 2) for inputs in given])
    torch.testing.assert_close(found[2][found.mask], expected, atol=1e-4, rtol=1e-4)


def test_a_reward_model_scores_the_finished_chat_or_text():
    model = tiny_model(
        "llama", head="ForSequenceClassification", pad_token_id=1, max_position_embeddings=128
    )
    tokenizer = tiny_tokenizer(chat_template=TEMPLATES["llama3"])
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", tokenizer.eos_token_id)]
    )
    for given, own in (
        (chat(SAID[3:]), tokenizer.apply_chat_template(chat(SAID[3:]), return_tensors="pt")),
        ("The bank", tokenizer("The bank", return_tensors="pt")),
    ):
        options = {"site": "mlp_out", "ablate": "zero", "tokenizer": tokenizer}
        found = lt.sweep(model, [given], answers=(0, 1), **options)["clean"][0]
        logits = model(**own).logits[0].detach()
        assert found == pytest.approx(float(logits[0] - logits[1]), abs=1e-4)


def test_pixels_that_reach_the_language_model_another_way_are_given_every_time():
    model, inputs = tiny_multimodal("llava"), with_picture("llava")
    anatomy, pixels = Anatomy.of(model), []
    merge = model.model.forward

    def passing_on(*args, pixel_values=None, **kwargs):
        pixels.append(pixel_values is not None)
        return merge(*args, pixel_values=pixel_values, **kwargs, deeper=pixels[-1])

    model.model.forward = passing_on
    run_trunk(anatomy, **collate(anatomy, reader(model).read_all(inputs, "the")))
    assert pixels[-1]


def test_splicing_keeps_other_inputs_and_spans_in_step():
    per_token = {"token_type_ids": (0, 0, 1, 1), "position_ids": (3, 4, 5, 6)}
    prompt = Prompt((5, 6, 7, 8), per_token, spans={"a": (0, 1), "b": (2, 3)})
    spliced = prompt.spliced(1, 2, [9, 9]).extended([4])
    assert spliced.token_ids == (5, 9, 9, 7, 8, 4)
    assert spliced.per_token["token_type_ids"] == (0, 0, 0, 1, 1, 1)
    assert spliced.per_token["position_ids"] == (3, 4, 5, 6, 7, 8)
    assert spliced.spans == {"a": (0,), "b": (3, 4)}
    assert prompt.cut(3).spans["b"] == (2,)


def test_collections_of_prompts():
    prompts, texts = reader(tiny_model(), tiny_tokenizer()), ["The bank", "It looked light"]
    expected = prompts.read_all(texts, "the")
    rows = [{"input_ids": list(prompt.token_ids), "label": "x"} for prompt in expected]
    ids = pd.Series([np.array(prompt.token_ids) for prompt in expected])
    of_ids = (rows, ids, pd.DataFrame(rows), [torch.tensor([p.token_ids]) for p in expected])
    for given in (tuple(texts), pd.Series(texts), np.array(texts), iter(texts), *of_ids):
        assert prompts.read_all(given, "the") == expected


def test_a_data_sets_rows_do_not_pass_for_spans():
    prompts, row = reader(tiny_model(), tiny_tokenizer()), {"text": "The bank", "label": "money"}
    with pytest.raises(lt.InputError, match="one of its columns"):
        prompts.read_all(pytest.importorskip("datasets").Dataset.from_list([row]), "the")
    with pytest.warns(lt.LenstapWarning, match="text, label are joined"):
        prompts.read_all([row], "the")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([], "empty list"),
        ([[]], "prompt 1 is empty"),
        (pd.DataFrame({"text": ["a"]}), "must be texts"),
        ({"input_ids": [[5]], "pixel_values": torch.ones(1, 3)}, "pixel_values"),
        ({"input_ids": [[5]], "inputs_embeds": torch.ones(1, 1, 3)}, "inputs_embeds"),
        ({"input_ids": [[5]], "token_type_ids": [[0, 0]]}, "token_type_ids.*shaped"),
        ([{"input_ids": [5], "token_type_ids": [0]}, [5]], "some prompts have token_type_ids"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "position_ids.*packed"),
        ([{"role": "user", "content": [{"type": "image"}]}], "processor"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "attention_mask.*gaps"),
        ({"input_ids": [5, 6, 7], "attention_mask": [0, 0, -1e9]}, "attention_mask.*ones"),
        ({"input_ids": [5, 6, 7], "is_causal": False}, "is_causal"),
        ({"messages": chat(SAID[3:]), "tools": [{"name": "search"}]}, "tools"),
        ([{"role": "assistant", "content": "a", "reasoning_content": "b"}], "reasoning_content"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(given, cause):
    with pytest.raises(lt.InputError, match=cause):
        lt.cache(tiny_model(), given, [1], tokenizer=tiny_tokenizer())


def test_a_long_text_may_not_change_the_rotary_frequencies_of_a_short_one():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model, long = tiny_model("llama", rope_parameters=rope), random_tokens(1, 12)
    for study in (partial(lt.cache, sites=[1]), lt.corpus):
        with pytest.raises(lt.InputError, match="LongRoPE"):
            study(model, [[5, 6, 7, 8, 9, 10, 11, 12], *long.tolist()])
    expected = own_state(model, {"input_ids": long})
    torch.testing.assert_close(lt.cache(model, long, [1])[1][0], expected)
    # Nor may a long text be cut after its word.
    tokenizer, text = tiny_tokenizer(), "The bank" + " light" * 9
    tracker = lt.DriftTracker(model, [{"text": text, "word": "bank"}], tokenizer=tokenizer)
    norm = own_state(model, tokenizer(text, return_tensors="pt"), 2)[1].norm()
    assert tracker.measure(0)["norm"][2] == pytest.approx(float(norm), rel=1e-4)


def test_padding_without_a_mask_gets_a_warning():
    with pytest.warns(lt.LenstapWarning, match="pad token"):
        ids = torch.tensor([[5, 6, 7, 8], [5, 0, 0, 0]])
        lt.cache(tiny_model(), ids, [1], tokenizer=tiny_tokenizer())


def test_prompts_of_unlike_length_run_apart_and_come_back_in_order():
    model, widths = tiny_model(max_position_embeddings=128), []
    prompts = [random_tokens(1, length, seed=length)[0].tolist() for length in (3, 100, 5)]
    with model.transformer.wte.register_forward_hook(lambda *call: widths.append(call[2].shape[1])):
        found = lt.cache(model, prompts, [1, "pattern"])
    assert widths == [5, 100]
    for row, prompt in enumerate(prompts):
        alone, n = lt.cache(model, prompt, [1, "pattern"]), len(prompt)
        torch.testing.assert_close(found[np.int64(1)][row, :n], alone[1][0])
        torch.testing.assert_close(found["pattern", 1][row, :, :n, :n], alone["pattern", 1][0])
        assert not found[1][row, n:].any() and not found["pattern", 1][row, :, :, n:].any()


def test_an_activated_adapter_acts_and_leaves_no_hook_behind():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=["v_proj"],
        init_lora_weights=False,
        alora_invocation_tokens=[7, 8],
    )
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8, 9]])}
    expected, hooks = own_state(model, inputs), count_hooks(model)
    with model.disable_adapter():
        assert not torch.allclose(own_state(model, inputs), expected, atol=1e-3)
    torch.testing.assert_close(lt.cache(model, inputs, [1])[1][0], expected)
    assert count_hooks(model) == hooks


def test_the_autocast_that_accelerate_puts_around_a_forward_is_left_out():
    model, tokens = tiny_model(), random_tokens()
    expected = lt.cache(model, tokens, [-1])[-1]
    model._original_forward = model.forward
    model.forward = mixed = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert torch.equal(lt.cache(model, tokens, [-1])[-1], expected)
    assert model.forward is mixed


class TestCorpus:
    CHATS = (chat(SAID[3:]), chat([("user", "The lead"), ("assistant", "It felt light")]))

    def stored(self, path, corpus=CHATS, template=TEMPLATES["llama3"], **options):
        tokenizer = tiny_tokenizer(chat_template=template)
        model = tiny_model(max_position_embeddings=128)
        lt.capture_corpus(model, corpus, path, states=[1], tokenizer=tokenizer, **options)
        tokens = lt.load(path).tokens.sort_values(["text", "offset", "position"])
        return [tokenizer.decode(own.token_id.tolist()) for _, own in tokens.groupby("text")]

    @pytest.mark.parametrize("length", [None, 7])
    def test_roles_are_stored_wherever_rows_are_cut(self, tmp_path, length):
        found = self.stored(tmp_path / "run", positions="assistant", length=length)
        assert found == ["It looked", "It felt light"]

    def test_token_ids_are_stored_as_they_are_without_a_tokenizer(self, tmp_path):
        model, rows = tiny_model(), [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
        lt.capture_corpus(model, rows, tmp_path / "run", states=[1])
        expected = [own_state(model, {"input_ids": torch.tensor([r["input_ids"]])}) for r in rows]
        torch.testing.assert_close(lt.load(tmp_path / "run").states(1), torch.cat(expected))

    def test_a_role_beside_a_number(self, tmp_path):
        assert self.stored(tmp_path / "run", positions=["user", -1]) == ["The bank>", "The lead>"]

    def test_the_last_token_is_the_last_turns(self, tmp_path):
        assert self.stored(tmp_path / "run", keep="last")[1] == " light"

    @pytest.mark.parametrize("corpus", [CHATS, ["plain text"]])
    def test_a_role_that_nobody_has_is_refused_before_anything_is_written(self, tmp_path, corpus):
        with pytest.raises(lt.InputError, match="'system'"):
            self.stored(tmp_path / "run", corpus, positions="system")
        assert not (tmp_path / "run").exists()

    def test_a_resumed_run_keeps_the_date_of_its_first_day(self, tmp_path, monkeypatch):
        template = "{{ strftime_now('%B') }} " + TEMPLATES["llama3"]
        for month in (5, 9):
            clock = type("Clock", (datetime,), {"now": lambda m=month: datetime(2030, m, 1)})
            monkeypatch.setattr("lenstap.studies.capture_plan.datetime", clock)
            monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
            assert self.stored(tmp_path / "run", template=template)[0].startswith("May")


def test_tf32_is_inherited_again_after_a_study():
    backends = torch.backends
    backends.cuda.matmul.fp32_precision, backends.fp32_precision = "none", "tf32"
    try:
        lt.cache(tiny_model(), [[5, 6, 7]], [1])
        assert backends.cuda.matmul.fp32_precision == "tf32"
        backends.fp32_precision = "ieee"
        assert backends.cuda.matmul.fp32_precision == "ieee"
    finally:
        backends.fp32_precision = "none"


def test_a_sharded_model_finishes_its_forward_and_trains_on(tmp_path):
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, tokens = tiny_model("llama"), random_tokens()
    anatomy, expected = Anatomy.of(model), model.model(tokens)[0]
    distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        finished = []
        model.register_forward_hook(lambda *call: finished.append(call[2].logits.shape[1]))
        with torch.no_grad():
            torch.testing.assert_close(run_trunk(anatomy, tokens)[0], expected)
            read_sites(anatomy, [0], lambda: run_trunk(anatomy, tokens), stop_early=True)
        assert finished == [1, 1]
        model(tokens, labels=tokens).loss.backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
    finally:
        distributed.destroy_process_group()
