"""Encoders, classifiers, models without a head, hand-written and offloaded ones."""

import pytest
import torch
from accelerate import dispatch_model

from tests.models import LAYERS, VOCAB, random_tokens, tiny_adapted, tiny_model
from tests.profiling import MIB, in_backward_of, nbytes, profiled, rows, spike

pytestmark = pytest.mark.filterwarnings("error::lenstap.LenstapWarning")

BERT, ROBERTA = (f"{name}.encoder.layer.1.intermediate" for name in ("bert", "roberta"))
# The family, its head, a module inside block 1, and the modules that make up the head.
MODELS = [
    ("bert", "ForMaskedLM", BERT, ["cls.predictions.transform"]),
    ("bert", "ForSequenceClassification", BERT, ["bert.pooler.dense", "classifier"]),
    ("bert", "", "encoder.layer.1.intermediate", ["pooler"]),
    ("roberta", "ForMaskedLM", ROBERTA, ["lm_head.dense", "lm_head.layer_norm"]),
    ("distilbert", "ForTokenClassification", "distilbert.transformer.layer.1.ffn", ["classifier"]),
    ("llama", "ForSequenceClassification", "model.layers.1.mlp", ["score"]),
    ("gpt2", "", "h.1.mlp", []),
    ("adapted", None, "module.stack.1.think", ["module.head"]),
]


@pytest.mark.parametrize(("family", "head", "inner", "head_parts"), MODELS)
def test_each_part_of_any_model_answers_for_its_own_memory(family, head, inner, head_parts):
    model = tiny_adapted() if family == "adapted" else tiny_model(family, head=head, pad_token_id=0)
    head_parts = [model.get_submodule(name) for name in head_parts]
    in_backward_of(model.get_submodule(inner), spike(8 * MIB))
    for part in head_parts[-1:]:
        part.register_forward_hook(spike(4 * MIB))

    def loop(model):
        for _ in range(2):
            output = model(random_tokens())[0]
            spike(2 * MIB)()
            output.square().mean().backward()

    table = rows(profiled(model, loop))
    expected = {("blocks.1", "backward"): 8, ("loss", "forward"): 2}
    expected |= {("head", "forward"): 4} if head_parts else {}
    assert (table.peak_bytes / MIB).round().loc[lambda peaks: peaks > 0].to_dict() == expected
    assert table.parameter_bytes.sum() == nbytes(model.parameters())
    assert table.gradient_bytes.sum() == nbytes(p for p in model.parameters() if p.grad is not None)
    own = nbytes(p for part in head_parts for p in part.parameters())
    # A masked model's head also has a bias for each token.
    own += 4 * VOCAB if head == "ForMaskedLM" else 0
    assert table.parameter_bytes.get(("head", "forward"), 0) == own
    assert all(table.saved_bytes[f"blocks.{block}", "forward"] > 0 for block in range(LAYERS))
    assert set(table.steps) == {2}


@pytest.mark.cuda
def test_offloaded_weights_count_only_while_they_are_on_the_device():
    model = tiny_model("llama")
    homes = {"model": 0, "lm_head": "cpu"}
    dispatch_model(model, homes)
    with torch.no_grad():
        table = rows(profiled(model, lambda model: model(random_tokens().cuda())))
    assert set(table.device) == {"cuda:0"}
    assert table.parameter_bytes.sum() == nbytes(model.model.parameters())
    assert table.peak_bytes["head", "forward"] > model.lm_head.weight.nbytes
