"""The wrappers that join a language model to a vision tower."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.unembedding import Unembedding
from tests.models import HEADS, LAYERS, WIDTH
from tests.multimodal import WRAPPERS, tiny_multimodal, with_picture


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_loads_whole_and_is_watched_with_its_picture(family, tmp_path):
    saved = tiny_multimodal(family)
    saved.save_pretrained(tmp_path / "model")
    model = lt.load_model(tmp_path / "model", device="cpu")
    anatomy = Anatomy.of(model)
    assert type(model) is type(saved)
    assert (anatomy.n_layers, anatomy.d_model, anatomy.n_heads) == (LAYERS, WIDTH, HEADS)

    with torch.no_grad():
        plain = saved(**with_picture(family), output_hidden_states=True)
        other = saved(**with_picture(family, seed=1))
        with lt.watch(model, lt.Capture(tmp_path / "run")):
            model(**with_picture(family))
    assert not torch.allclose(other.logits[0, -1], plain.logits[0, -1], atol=1e-3)
    run = lt.load(tmp_path / "run")
    assert run.tokens.token_id.tolist() == [5, 6, -1, -1, -1, -1, 7, 8, 9]
    for state in range(LAYERS):
        torch.testing.assert_close(run.states(state), plain.hidden_states[state][0])
    logits = Unembedding.of(anatomy).logits(run.states(-1))
    torch.testing.assert_close(logits, plain.logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_a_wrappers_language_model_still_loads_alone(family, tmp_path):
    AutoModelForCausalLM.from_config(tiny_multimodal(family).config).save_pretrained(tmp_path)
    model = lt.load_model(tmp_path, device="cpu")
    assert type(model).__name__.endswith("ForCausalLM") and Anatomy.of(model).n_layers == LAYERS


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_an_adapter_gets_its_base_as_it_was_trained(auto, tmp_path):
    tiny_multimodal("qwen3_5").save_pretrained(tmp_path / "base")
    settings = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = get_peft_model(auto.from_pretrained(tmp_path / "base"), settings).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    tokens = torch.tensor([[5, 6, 7]])
    loaded = lt.load_model(tmp_path / "adapter", device="cpu")
    torch.testing.assert_close(loaded(input_ids=tokens).logits, tuned(input_ids=tokens).logits)
