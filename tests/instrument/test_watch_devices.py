"""No hook waits for a device. The meta device has no values, so any read on it fails."""

from contextlib import contextmanager

import pytest
import torch

import lenstap as lt
from lenstap.instrument.watch import selection
from tests.models import LAYERS, random_tokens, tiny_model
from tests.watching import Recorder, assert_equal, plain_loss, record, train

TOKENS = random_tokens(2, 5)
MASK = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
SQUARE = torch.ones(5, 5, dtype=torch.bool).tril() & MASK.bool()[:, None, None]
OPTIONS = {"token_ids": TOKENS[:, 1:].flatten(), "positions": [0, 1, 3]}


def run_blocks(model, tokens, mask):
    """Without transformers' own mask building, which does wait for the device."""
    trunk = model.transformer
    hidden = trunk.wte(tokens)
    for block in trunk.h:
        hidden = block(hidden.to(block.ln_1.weight.device), attention_mask=mask)
    trunk.ln_f(hidden)


class Leaving(Exception):
    """Skips the summary at the end of a watch, which does read one value."""


@pytest.mark.parametrize("mask", [None, SQUARE])
def test_no_hook_reads_a_value(mask):
    model, recorder = tiny_model().to("meta"), Recorder()
    with pytest.raises(Leaving), lt.watch(model, recorder, **OPTIONS) as watch:
        watch.select(MASK)
        for _ in range(2):
            run_blocks(model, TOKENS.to("meta"), None if mask is None else mask.to("meta"))
        raise Leaving
    recorder.assert_whole([0, 1])


def test_the_batch_follows_the_states_to_their_device():
    model = tiny_model()
    model.transformer.h[1:].to("meta")
    model.transformer.ln_f.to("meta")
    states = record(model, lambda: run_blocks(model, TOKENS, None), **OPTIONS).states[0]
    assert [hidden.device.type for hidden in states.values()] == ["cpu"] * 2 + ["meta"] * LAYERS
    assert {len(hidden) for hidden in states.values()} == {4}


def assert_same_tokens(marked, compacted):
    keep = marked.batches[0].keep.cpu()
    assert marked.batches[0].position.cpu()[keep].tolist() == compacted.column("position")
    kept = {state: hidden.cpu()[keep] for state, hidden in marked.states[0].items()}
    torch.testing.assert_close(kept, compacted.states[0], atol=1e-4, rtol=1e-4)


def test_marking_tokens_equals_dropping_them(monkeypatch):
    model = tiny_model()
    compacted = record(model, lambda: model(TOKENS, attention_mask=MASK), **OPTIONS)
    monkeypatch.setattr(selection, "can_compact", lambda device: False)
    assert_same_tokens(
        record(model, lambda: model(TOKENS, attention_mask=MASK), **OPTIONS), compacted
    )
    with pytest.warns(lt.LenstapWarning, match="selected no token"):
        record(model, lambda: (torch.inference_mode()(model)(TOKENS), model(TOKENS)), positions=[9])


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_no_hook_synchronises():
    model, recorder = tiny_model(), Recorder()
    on_cpu = record(model, lambda: run_blocks(model, TOKENS, SQUARE), **OPTIONS)
    model, tokens, mask = model.cuda(), TOKENS.cuda(), SQUARE.cuda()
    run_blocks(model, tokens, mask)
    with lt.watch(model, recorder, lt.Identity(), **OPTIONS) as watch, no_synchronisation():
        watch.select(MASK)
        run_blocks(model, tokens, mask)
    assert_same_tokens(recorder, on_cpu)


@pytest.mark.cuda
def test_a_model_spread_over_devices():
    model = tiny_model()
    on_cpu = record(model, lambda: run_blocks(model, TOKENS, None), **OPTIONS)
    second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    model.cuda().transformer.h[1:].to(second)
    model.transformer.ln_f.to(second)
    spread = record(model, lambda: run_blocks(model, TOKENS.cuda(), None), **OPTIONS)
    assert_same_tokens(spread, on_cpu)


@pytest.mark.cuda
def test_training_on_a_gpu_is_unchanged():
    def build():
        model = tiny_model(attn_implementation="eager").cuda()
        model.gradient_checkpointing_enable()
        return model

    model, recorder = build(), Recorder()
    assert_equal(train(model, plain_loss, watch=lt.watch(model, recorder)), train(build()))
    recorder.assert_whole(range(3))


@pytest.mark.cuda(real=True)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_on_a_gpu(mode):
    model, tokens = tiny_model(use_cache=False).cuda(), TOKENS.cuda()
    compiled = torch.compile(model, mode=mode)

    def run(module):
        return record(model, lambda: [module(tokens + step).logits.sum() for step in range(4)])

    torch.testing.assert_close(run(compiled).states, run(model).states, atol=1e-3, rtol=1e-3)
