import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel

import lenstap as lt
from lenstap.instrument.text.loading import tokenizer_for
from tests.models import random_tokens, save_tiny, tiny_model


def test_a_half_precision_checkpoint_loads_in_float32(tmp_path):
    tiny_model().half().save_pretrained(tmp_path)
    assert lt.load_model(str(tmp_path)).dtype == torch.float32


@pytest.mark.parametrize(("kind", "cause"), [("t5", "encoder-decoder"), ("vit", "causal")])
def test_an_unsupported_model_is_refused_from_its_config(kind, cause, tmp_path):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(lt.InputError, match=cause):
        lt.load_model(str(tmp_path))


def test_missing_weights_are_refused(tmp_path):
    model = tiny_model("llama")
    kept = {name: weight for name, weight in model.state_dict().items() if "lm_head" not in name}
    model.save_pretrained(tmp_path, state_dict=kept)
    with pytest.raises(lt.InputError, match="partly random"):
        lt.load_model(str(tmp_path))


def test_an_unknown_model_or_device_is_named(tmp_path):
    with pytest.raises(lt.InputError, match="cannot load model"):
        lt.load_model(str(tmp_path / "absent"))
    with pytest.raises(lt.InputError, match="device 'abacus'"):
        lt.load_model(str(tmp_path), device="abacus")


def test_a_folder_without_a_tokenizer_says_so(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(lt.InputError, match="no tokenizer"):
        tokenizer_for(lt.load_model(str(tmp_path)))


@pytest.mark.pretrained
def test_results_record_the_hub_commit():
    model = lt.load_model("EleutherAI/pythia-70m")
    table = lt.sweep(model, [1, 2], [3, 2], answers=(4, 5), layers=[5])
    assert re.fullmatch("[0-9a-f]{40}", table.attrs["revision"])
    model(random_tokens(1, 3)).logits.sum().backward()
    torch.optim.SGD(model.parameters(), lr=1e-6).step()
    assert lt.sweep(model, [1, 2], [3, 2], answers=(4, 5), layers=[5]).attrs["revision"] is None


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("llama", ""),
        ("gpt2", "ForSequenceClassification"),
        ("bert", "ForMaskedLM"),
        ("roberta", ""),
        ("distilbert", "ForTokenClassification"),
    ],
)
def test_a_model_comes_with_the_head_that_it_was_saved_with(family, head, tmp_path):
    saved, tokens = tiny_model(family, head=head), random_tokens(1)
    loaded = lt.load_model(save_tiny(tmp_path, family, head=head), device="cpu")
    assert type(loaded) is type(saved)
    assert torch.equal(loaded(tokens)[0], saved(tokens)[0])


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_an_adapter_folder_comes_on_top_of_its_base(task, tmp_path):
    base, folder, tokens = (
        save_tiny(tmp_path / "base", "llama"),
        tmp_path / "lora",
        random_tokens(1),
    )
    plain = (
        AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
        if task == "SEQ_CLS"
        else lt.load_model(base, device="cpu")
    )
    untuned = plain(tokens).logits
    settings = peft.LoraConfig(task_type=task, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(plain, settings).eval()
    tuned.save_pretrained(folder)
    loaded = lt.load_model(folder, device="cpu")
    assert torch.equal(loaded(tokens).logits, tuned(tokens).logits)
    assert not torch.allclose(loaded(tokens).logits, untuned, atol=1e-2)
    assert loaded.config.name_or_path == str(folder)
    assert tokenizer_for(loaded)(" light").input_ids == tokenizer_for(plain)(" light").input_ids

    weights = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), folder / "adapter_model.safetensors")
    with pytest.raises(lt.InputError, match=r"cannot load the adapter.*missing"):
        lt.load_model(folder)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(lt.InputError, match="the base of the adapter"):
        lt.load_model(folder)


def test_a_folder_has_no_revisions_and_mps_no_float64(model_folder):
    with pytest.raises(lt.InputError, match="folder, which has no revision 'step1000'"):
        lt.load_model(model_folder, revision="step1000")
    with pytest.raises(lt.InputError, match="MPS has no float64"):
        lt.load_model(model_folder, device="mps")


@pytest.mark.cuda
def test_weights_go_straight_to_the_gpu(model_folder, monkeypatch):
    def staged(*_, **__):
        raise AssertionError("the whole model was built elsewhere, and then moved")

    monkeypatch.setattr(PreTrainedModel, "to", staged)
    model, tokens = lt.load_model(model_folder, device="cuda"), random_tokens()
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    expected = lt.load_model(model_folder, device="cpu")(tokens).logits
    torch.testing.assert_close(model(tokens.cuda()).logits.cpu(), expected, atol=1e-4, rtol=0)


def test_device_auto_lets_accelerate_place_the_model(model_folder):
    placed, plain = (lt.load_model(model_folder, device=device) for device in ("auto", "cpu"))
    found = placed(random_tokens().to(placed.device)).logits.cpu()
    torch.testing.assert_close(found, plain(random_tokens()).logits, atol=1e-4, rtol=0)
