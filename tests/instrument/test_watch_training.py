"""Watched training is the same training, and each forward is seen once."""

import gc
import weakref
from functools import partial

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM

import lenstap as lt
from tests.models import FAMILIES, random_tokens, tiny_model
from tests.watching import Recorder, assert_equal, plain_loss, train

pytestmark = pytest.mark.filterwarnings("error::lenstap.LenstapWarning")
both_kinds = pytest.mark.parametrize("reentrant", [True, False])


class Multiplying(Recorder):
    """Does the kind of arithmetic that autocast and selective checkpointing act on."""

    def update(self, state, hidden, batch):
        assert (hidden.float().T @ hidden.float()).dtype == torch.float32
        super().update(state, hidden, batch)


def assert_unchanged(build, loss_of=plain_loss, *, steps=3, **options):
    model, recorder = build(), Multiplying()
    before = [parameter.detach().clone() for parameter in model.parameters()]
    watched = train(model, loss_of, watch=lt.watch(model, recorder), steps=steps, **options)
    assert_equal(watched, train(build(), loss_of, steps=steps, **options))
    assert not all(map(torch.equal, before, watched[0]))
    recorder.assert_whole(range(steps))
    assert recorder.announced == list(range(steps))
    return recorder


def by_hand(model, tokens, run_block=lambda block, hidden: block(hidden)):
    trunk = model.transformer
    hidden = trunk.wte(tokens)
    hidden += trunk.wpe(torch.arange(tokens.shape[1]))
    for block in trunk.h:
        hidden = run_block(block, hidden)
    return model.lm_head(trunk.ln_f(hidden)).logsumexp(-1).mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_accumulation(family):
    assert_unchanged(partial(tiny_model, family), steps=4, accumulate=2)


@both_kinds
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_checkpointing(family, reentrant):
    def build():
        model = tiny_model(family)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert_unchanged(build)


@both_kinds
def test_a_checkpoint_of_the_whole_model(reentrant):
    def loss_of(model, tokens):
        one = torch.ones((), requires_grad=True)
        return checkpoint(lambda x: x * plain_loss(model, tokens), one, use_reentrant=reentrant)

    assert_unchanged(tiny_model, loss_of)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_hand_written_loop_over_the_blocks(reentrant):
    options = (
        {} if reentrant is None else {"run_block": partial(checkpoint, use_reentrant=reentrant)}
    )
    recorder = assert_unchanged(tiny_model, partial(by_hand, **options))
    tokens = random_tokens(seed=0)
    assert recorder.column("token_id") == tokens.flatten().tolist()
    assert_equal(recorder.batches[0].embedding, tiny_model().transformer.wte(tokens).flatten(0, 1))


def test_selective_checkpointing_never_replays_an_observers_product():
    saved = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def loss_of(model, tokens):
        return checkpoint(plain_loss, model, tokens, use_reentrant=False, context_fn=saved)

    assert_unchanged(partial(tiny_model, "llama"), loss_of)


def test_autocast():
    def loss_of(model, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return plain_loss(model, tokens)

    assert_unchanged(tiny_model, loss_of)


@pytest.mark.parametrize(
    "config",
    [
        partial(LoraConfig, target_modules=["q_proj", "embed_tokens"], lora_dropout=0.1),
        partial(PromptTuningConfig, num_virtual_tokens=2),
        partial(PrefixTuningConfig, num_virtual_tokens=2),
    ],
    ids=["lora", "prompt", "prefix"],
)
def test_peft(config):
    def build():
        torch.manual_seed(1)
        return get_peft_model(tiny_model("llama"), config(task_type="CAUSAL_LM"))

    assert_unchanged(build)


def test_a_checkpoint_saved_meanwhile_loads_in_plain_transformers(tmp_path):
    model = tiny_model()
    with lt.watch(model, Recorder()):
        train(model)
        model.save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_equal(loaded.state_dict(), model.state_dict())


def test_no_graph_is_kept():
    model, recorder, saved = tiny_model().train(), Recorder(), weakref.WeakSet()

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved.add(self)

    with (
        lt.watch(model, recorder),
        torch.autograd.graph.saved_tensors_hooks(Saved, lambda box: box.tensor),
    ):
        for step in range(50):
            loss = plain_loss(model, random_tokens(1, 4, seed=step))
        assert saved
        del loss
        gc.collect()
        assert not saved
    recorder.assert_whole(range(50))
