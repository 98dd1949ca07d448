"""The block in which studies run a model, and what counts as rounding there."""

from types import SimpleNamespace

import peft
import pytest
import torch
import torch._dynamo

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.rounding import is_rounding, relative_error, tolerance
from lenstap.instrument.model.running import evaluating, is_compiled, run_model
from tests.models import random_tokens, tiny_adapted, tiny_model
from tests.stand_in import tf32


def switches():
    backends = torch.backends
    return [s.fp32_precision for s in (backends.cuda.matmul, backends.mkldnn.matmul)]


@pytest.mark.parametrize("way", ["older", "newer"])
def test_reduced_precision_is_off_inside_and_back_after(way):
    before = switches()
    try:
        if way == "older":
            torch.set_float32_matmul_precision("medium")
        else:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        users = switches()
        with evaluating(tiny_model()):
            assert switches() == ["ieee", "ieee"] and not torch.backends.cuda.matmul.allow_tf32
        assert switches() == users
        assert way == "newer" or torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = (
            before
        )


@pytest.mark.cuda
def test_tf32_does_not_reach_a_study():
    model, tokens = tiny_model().cuda(), random_tokens().cuda()
    exact = model(tokens).logits
    with tf32():
        with evaluating(model):
            assert torch.equal(model(tokens).logits, exact)
        assert not torch.equal(model(tokens).logits, exact)


@pytest.mark.cuda
def test_a_hand_written_forward_keeps_the_users_default_device():
    anatomy, tokens, seen = Anatomy.of(tiny_adapted().cuda()), random_tokens().cuda(), []
    anatomy.trunk.register_forward_pre_hook(lambda *_: seen.append(torch.zeros(1).device.type))
    with torch.device("cuda"), evaluating(anatomy):
        run_model(anatomy, tokens)
        seen.append(torch.zeros(1).device.type)
    assert seen == ["cuda", "cpu"]


def test_the_compilers_stance_changes_only_for_a_compiled_model():
    eager, part, whole, function = (tiny_model() for _ in range(4))
    part.transformer.h[0] = torch.compile(part.transformer.h[0], backend="eager")
    whole.compile(backend="eager")
    function.forward = torch.compile(function.forward, backend="eager")
    assert [is_compiled(model) for model in (eager, part, whole, function)] == [0, 1, 1, 1]
    for model, stance in ((eager, "default"), (part, "force_eager"), (eager, "default")):
        with evaluating(model):
            assert torch._dynamo.eval_frame._stance.stance == stance


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_model_with_a_learned_prompt_is_not_studied_untuned(kind):
    model = peft.get_peft_model(tiny_model(), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(lt.InputError, match=r"(prompt|prefix) tuning.*untuned"):
        lt.sweep(model, [1, 2], [3, 2], answers=(4, 5))
    with lt.watch(model.eval(), norms := lt.Norms(), states=[-1]):
        tuned = model(random_tokens(1), output_hidden_states=True).hidden_states[-1]
    assert norms.compute().n.item() == tuned.shape[1]


def test_the_tolerance_follows_the_dtype_and_the_model():
    calm, touchy, prompt = tiny_model(), tiny_model(), random_tokens(1)[0].tolist()

    touchy.transformer.h[1].register_forward_hook(lambda _, __, out: torch.sin(3e3 * out))
    calm, touchy, half = map(Anatomy.of, (calm, touchy, tiny_model().bfloat16()))
    assert tolerance(calm, prompt) == tolerance(touchy) == 1e-4
    assert [is_rounding(model, 1e-3, prompt) for model in (calm, touchy, half)] == [0, 1, 1]
    assert not any(is_rounding(model, 0.1, prompt) for model in (calm, touchy, half))
    assert relative_error(torch.tensor([3.0, 5.0]), torch.tensor([3.0, 4.0])) == pytest.approx(0.2)
    assert relative_error(torch.tensor([torch.nan]), torch.ones(1)) == torch.inf


def test_8_bit_layers_that_depend_on_the_batch_are_named():
    model = tiny_model("llama")
    layer = model.model.layers[0].mlp.up_proj
    layer.__class__ = type("Linear8bitLt", (torch.nn.Linear,), {})
    layer.state = SimpleNamespace(threshold=0.0)
    assert not Anatomy.of(model).depends_on_batch
    layer.state.threshold = 6.0
    with pytest.warns(lt.LenstapWarning, match="8-bit"), evaluating(Anatomy.of(model)):
        pass


@pytest.mark.parametrize("other", [1, 2, 4, 8])
def test_rounding_is_allowed_for_in_whichever_direction_it_is_magnified(other):
    model, prompt = tiny_model(), random_tokens(1)[0].tolist()
    for table in (model.transformer.wte, model.transformer.wpe):
        table.weight.data[:, other] = table.weight.data[:, 0]
    assert not is_rounding(Anatomy.of(model), 1e-3, prompt)

    def magnify(_, inputs, out):
        return out + 1e4 * (inputs[0][..., 0] - inputs[0][..., other])[..., None]

    model.transformer.h[0].register_forward_hook(magnify)
    assert is_rounding(Anatomy.of(model), 1e-3, prompt)
