import re

import pytest
import torch
from transformers import AutoConfig

import lenstap as lt
from lenstap.instrument.text.encoding import tokenizer_for
from tests.models import tiny_model


def test_a_half_precision_checkpoint_loads_in_float32(tmp_path):
    tiny_model().half().save_pretrained(tmp_path)
    assert lt.load_model(str(tmp_path)).dtype == torch.float32


@pytest.mark.parametrize(("kind", "cause"), [("t5", "encoder-decoder"), ("vit", "causal")])
def test_an_unsupported_model_is_refused_from_its_config(kind, cause, tmp_path):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(lt.InputError, match=cause):
        lt.load_model(str(tmp_path))


def test_missing_weights_are_refused(tmp_path):
    tiny_model("llama").model.save_pretrained(tmp_path)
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
