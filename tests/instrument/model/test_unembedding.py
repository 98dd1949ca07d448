"""The head must give the model's own logits, whatever it is made of."""

import accelerate
import peft
import pytest
import torch
from torch import nn

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import final_state, read_position, run_model
from lenstap.instrument.model.unembedding import Unembedding
from tests.models import ENCODERS, VOCAB, random_tokens, tiny_adapted, tiny_model
from tests.stand_in import tf32

CLASSES, TAGS = "ForSequenceClassification", "ForTokenClassification"


class Packed(nn.Module):
    """A weight-only 8-bit layer, whose `weight` is not its matrix."""

    def __init__(self, layer):
        super().__init__()
        self.in_features, self.step = layer.in_features, layer.weight.detach().abs().max() / 127
        self.weight = nn.Parameter((layer.weight / self.step).to(torch.int8), requires_grad=False)

    def forward(self, hidden):
        return hidden @ (self.weight * self.step).T


def quantised():
    model = tiny_model("llama")
    model.lm_head = Packed(model.lm_head)
    return model


def lora(family, *targets, **more):
    settings = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, **more)
    return peft.get_peft_model(tiny_model(family), settings).eval()


MODELS = {
    "soft cap": lambda: tiny_model("gemma2", final_logit_softcapping=1.5),
    "scale": lambda: tiny_model("cohere"),
    "narrow": lambda: tiny_model("opt", word_embed_proj_dim=16),
    "transform": lambda: tiny_model("modernbert-decoder", pad_token_id=0, cls_token_id=0),
    "lora": lambda: lora("llama", "lm_head"),
    "dora": lambda: lora("llama", "lm_head", use_dora=True),
    "lora in a transform": lambda: lora("distilbert", "vocab_transform"),
    "quantised": quantised,
    "offloaded": lambda: accelerate.cpu_offload(tiny_model("llama"), torch.device("cpu")),
    "offloaded transform": lambda: accelerate.cpu_offload(tiny_model("bert"), torch.device("cpu")),
    "reward": lambda: tiny_model("llama", head=CLASSES, num_labels=1, pad_token_id=0),
    "tags": lambda: tiny_model("bert", head=TAGS),
    "hand-written": tiny_adapted,
    **{family: lambda family=family: tiny_model(family) for family in ENCODERS},
    **{f"{f} classes": lambda f=f: tiny_model(f, head=CLASSES, num_labels=3) for f in ENCODERS},
}


@pytest.mark.parametrize("kind", MODELS)
def test_logits_are_the_models_own(kind):
    model, tokens = MODELS[kind](), random_tokens()
    anatomy, expected = Anatomy.of(model), model(tokens)[0].detach()
    head, final = Unembedding.of(anatomy), final_state(anatomy, tokens).detach()
    slot = read_position(anatomy, tokens[0].tolist(), mask_token_id=int(tokens[0, 4]))
    if expected.ndim == 3:
        assert slot == (4 if anatomy.predicts == "mask" else 8)
        expected = expected[:, slot]
    final = final[:, slot].requires_grad_()
    torch.testing.assert_close(head.logits(final), expected, atol=2e-5, rtol=0)
    chosen = random_tokens(3, 2) % expected.shape[1]
    some = head.logits_of(final, chosen)
    torch.testing.assert_close(some, expected.gather(1, chosen), atol=2e-5, rtol=0)
    (gradient,), step = torch.autograd.grad(some.sum(), final), 1e-3 * torch.randn_like(final)
    change = (head.logits_of(final + step, chosen) - head.logits_of(final - step, chosen)).sum()
    assert change.item() == pytest.approx(2 * (gradient * step).sum().item(), rel=0.05, abs=1e-4)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("family", ["gpt_neox", "bert"])
def test_a_half_precision_head_computes_in_float32(family):
    model = tiny_model(family).bfloat16()
    head, final = Unembedding.of(Anatomy.of(model)), torch.randn(5, 32).bfloat16()
    with torch.autocast("cpu"):
        found = head.logits(final)
    exact = model.float().cls if family == "bert" else model.float().get_output_embeddings()
    torch.testing.assert_close(found, exact(final.float()), atol=1e-5, rtol=0)


def test_dropout_in_an_adapter_that_is_training_stays_out():
    model = lora("llama", "lm_head", lora_dropout=0.5)
    expected = Unembedding.of(Anatomy.of(model)).weight
    assert torch.equal(Unembedding.of(Anatomy.of(model.train())).weight, expected)
    assert all(module.training for module in model.modules())


def test_a_head_that_misses_something_is_refused():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + torch.arange(VOCAB) / 4000)
    with pytest.raises(lt.InputError, match="more than its head"):
        Unembedding.of(Anatomy.of(model))


@pytest.mark.parametrize(
    "make", [lambda: tiny_model(head=""), lambda: tiny_adapted(unembedding=None)]
)
def test_no_head_is_refused(make):
    anatomy = Anatomy.of(make())
    for wants_logits in (Unembedding.of, lambda a: run_model(a, random_tokens())):
        with pytest.raises(lt.InputError, match="has no unembedding"):
            wants_logits(anatomy)


def test_where_logits_are_read():
    with pytest.raises(lt.InputError, match=r"exactly one mask token.*one has 2"):
        read_position(Anatomy.of(tiny_model("bert")), [4, 9, 4], mask_token_id=4)
    model, tokens = tiny_model(head=CLASSES, pad_token_id=0), [5, 6, 7, 0, 0]
    anatomy = Anatomy.of(model)
    final = final_state(anatomy, torch.tensor([tokens]))[:, read_position(anatomy, tokens)]
    expected = model(torch.tensor([tokens])).logits
    torch.testing.assert_close(Unembedding.of(anatomy).logits(final), expected)


@pytest.mark.cuda
def test_on_a_gpu_it_ignores_tf32_and_never_waits():
    final, chosen = torch.randn(3, 32), random_tokens(3, 2)
    expected = Unembedding.of(Anatomy.of(tiny_model("bert"))).logits(final)
    head, final = Unembedding.of(Anatomy.of(tiny_model("bert").cuda())), final.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with tf32():
            whole, some = head.logits(final), head.logits_of(final, chosen)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(whole.cpu(), expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(some.cpu(), expected.gather(1, chosen), atol=2e-5, rtol=0)
