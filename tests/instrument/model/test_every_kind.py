"""Every job on every kind of model, against the model's own forward with plain torch hooks."""

from contextlib import nullcontext
from functools import cache

import accelerate
import numpy as np
import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from tests.instrument.model.test_unembedding import CLASSES, lora, quantised
from tests.models import (
    ENCODERS,
    LAYERS,
    random_tokens,
    tiny_adapted,
    tiny_model,
    tiny_tokenizer,
    tiny_wordpiece,
)

KINDS = {
    **{family: lambda family=family: tiny_model(family) for family in ENCODERS},
    "encoder classifier": lambda: tiny_model("distilbert", head=CLASSES, num_labels=3),
    "decoder classifier": lambda: tiny_model("llama", head=CLASSES, num_labels=3, pad_token_id=0),
    "headless": lambda: tiny_model("gpt_neox", head=""),
    "hand-written": tiny_adapted,
    "lora on the head": lambda: lora("llama", "q_proj", "lm_head"),
    "quantised head": quantised,
    "offloaded": lambda: accelerate.cpu_offload(tiny_model("llama"), torch.device("cpu")),
}
MASK = 4
pytestmark = [
    pytest.mark.parametrize("kind", KINDS),
    pytest.mark.filterwarnings("ignore:.*ordinary hooked forwards"),
]


@cache
def subject(kind):
    """What lenstap is given, what the user calls, its tokenizer, and its second block."""
    model = KINDS[kind]()
    anatomy = Anatomy.of(model)
    tokenizer = tiny_tokenizer() if anatomy.causal else tiny_wordpiece()
    return model, model.module if anatomy.adapted else model, tokenizer, anatomy.blocks[1].module


def through(kind, token_ids, edit=lambda state: state):
    """State 2 and the model's output, with that state edited."""
    _, called, _, block = subject(kind)
    seen = []

    def hook(_, __, state):
        seen.append(state)
        return edit(state)

    with block.register_forward_hook(hook), torch.no_grad():
        output = called(torch.as_tensor(token_ids).view(-1, len(token_ids[0])))[0]
    return seen[0], output


def test_a_watch_stores_probes_and_profiles(kind, tmp_path):
    model, called, *_ = subject(kind)
    tokens, norms, memory = random_tokens(2, 6), lt.Norms(), lt.Memory()
    state, plain = through(kind, tokens)
    with lt.watch(model, lt.Capture(tmp_path / "run"), norms, memory):
        output = called(tokens)[0]
    run = lt.load(tmp_path / "run")
    assert torch.equal(output, plain) and torch.equal(run.states(2), state.flatten(0, 1))
    assert run.tokens.token_id.tolist() == tokens.flatten().tolist()
    assert norms.compute().n.tolist() == [12] * (LAYERS + 2)
    if kind in ENCODERS:
        assert torch.equal(run.states(-1), run.states(-2))
    layers = memory.compute()
    assert {f"blocks.{n}" for n in range(LAYERS)} <= set(layers.layer)


def test_a_corpus_is_stored_and_measured_as_if_text_by_text(kind, tmp_path):
    model, _, tokenizer, _ = subject(kind)
    texts = ["the bank", "She will lead the team to the river"]
    expected = torch.cat([through(kind, [tokenizer.encode(text)])[0][0] for text in texts])
    lt.capture_corpus(model, texts, tmp_path / "run", tokenizer=tokenizer)
    torch.testing.assert_close(lt.load(tmp_path / "run").states(2), expected, atol=2e-5, rtol=0)
    cache = lt.cache(model, texts[1], sites=[2], tokenizer=tokenizer)
    cached = cache["blocks.1.hook_resid_post"][0]
    torch.testing.assert_close(cached, expected[-len(cached) :], atol=2e-5, rtol=0)


def test_drift(kind):
    model, _, tokenizer, _ = subject(kind)
    texts = ["the bank approved a loan", "river bank in the day"]
    contexts = [lt.WordInContext(text, "bank") for text in texts]
    result = lt.drift(model, contexts, tokenizer=tokenizer)
    encoded = [tokenizer.encode(text) for text in texts]
    bank = tokenizer.encode(" bank", add_special_tokens=False)[0]
    a, b = (through(kind, [ids])[0][0, ids.index(bank)] for ids in encoded)
    assert result.context.context[2] == pytest.approx(
        torch.cosine_similarity(a, b, 0).item(), abs=1e-5
    )


def test_patches_and_sweeps(kind):
    model, called, tokenizer, _ = subject(kind)
    clean, corrupt = (random_tokens(2, 6) % 50 + 5).index_fill(1, torch.tensor(3), MASK)[:, None]
    donor, one_each = through(kind, clean)[0], torch.eye(6, dtype=torch.bool)[..., None]
    expected = through(kind, corrupt.expand(6, -1), lambda s: torch.where(one_each, donor, s))[1]
    with lt.patch(model, 2, donor[:, 2], position=2), torch.no_grad():
        torch.testing.assert_close(called(corrupt)[0][0], expected[2], atol=2e-5, rtol=0)

    refusal = pytest.raises(lt.InputError, match="no unembedding")
    with refusal if kind == "headless" else nullcontext():
        table = lt.sweep(model, clean, corrupt, answers=(1, 2), layers=[2], tokenizer=tokenizer)
        logits = expected[:, 3 if kind in ENCODERS else -1] if expected.ndim == 3 else expected
        np.testing.assert_allclose(table.patched, logits[:, 1] - logits[:, 2], atol=1e-4)
