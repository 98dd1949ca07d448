"""Every site against TransformerLens, and against the arithmetic of a block."""

import pytest
import torch

import lenstap as lt
from benchmarks import tiny_architectures
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import (
    BLOCK_SITES,
    FINAL,
    block_site,
    find_site,
    site_names,
    sites_of_kind,
)
from tests.models import FAMILIES, LAYERS, count_hooks, random_tokens, tiny_bridge, tiny_model


def kinds_of(anatomy):
    return [kind for kind in BLOCK_SITES if sites_of_kind(anatomy, kind)]


def assert_like_transformer_lens(model, bridge, tokens, tolerance):
    anatomy = Anatomy.of(model)
    with torch.no_grad():
        ours = read_sites(anatomy, [*kinds_of(anatomy), FINAL], lambda: model(tokens))
        _, theirs = bridge.run_with_cache(tokens)
    assert len(ours) >= 10 * anatomy.n_layers + 1
    assert ("blocks.0.hook_resid_mid" in ours) == ("blocks.0.hook_resid_mid" in theirs.cache_dict)
    for name, activation in ours.items():
        limit = tolerance * float(theirs[name].abs().max())
        torch.testing.assert_close(activation, theirs[name], atol=limit, rtol=0, msg=name)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_site_equals_transformer_lens(family, tmp_path):
    bridge = tiny_bridge(tmp_path, family)
    for kernel in ("sdpa", "eager"):
        model = tiny_model(family)
        model.set_attn_implementation(kernel)
        assert_like_transformer_lens(model, bridge, random_tokens(), 1e-5)
        assert count_hooks(model) == 0


@pytest.mark.pretrained
def test_every_site_of_real_gpt2_equals_transformer_lens():
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import AutoModelForCausalLM

    name = "openai-community/gpt2"
    bridge = TransformerBridge.boot_transformers(name, device="cpu").eval()
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    assert_like_transformer_lens(model, bridge, random_tokens(2, 7), 1e-5)


LAYOUTS = [
    ("gpt2", {}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("llama", {}),
    ("bloom", {}),
    ("opt", {}),
    ("phi3", {}),
    ("gemma2", {"attn_logit_softcapping": None}),
    ("falcon", {}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("falcon", {"multi_query": False, "parallel_attn": False}),
    ("codegen", {"rotary_dim": 4}),
]


@pytest.mark.parametrize(("family", "settings"), LAYOUTS)
def test_sites_obey_a_blocks_arithmetic(family, settings):
    model, tokens = tiny_model(family, **settings), random_tokens()
    anatomy = Anatomy.of(model)
    kinds = kinds_of(anatomy)
    read = read_sites(anatomy, kinds, lambda: model(tokens))
    at = {kind: read[block_site(kind, 1)] for kind in kinds}
    values = at["v"].repeat_interleave(at["q"].shape[2] // at["v"].shape[2], 2)
    torch.testing.assert_close(torch.einsum("bhqk,bkhd->bqhd", at["pattern"], values), at["head"])
    if "resid_mid" in at:
        torch.testing.assert_close(at["resid_pre"] + at["attn_out"], at["resid_mid"])

    # A query moves only its own row of its head's pattern, and a key only its column's group.
    def moved(kind):
        name, where = block_site(kind, 1), tuple(torch.tensor([[0], [4], [-1]]))
        with Taps(anatomy, [name], first=True) as taps:
            taps.add_hook(name, lambda x, hook: x.index_put(where, x[1, 2, 0]))
            after = read_sites(anatomy, block_site("pattern", 1), lambda: model(tokens))
        return (after[block_site("pattern", 1)] - at["pattern"]).abs().amax(-1) > 1e-5

    expected = torch.zeros_like(moved("q"))
    assert moved("v").equal(expected)
    expected[0, -1, 4] = True
    assert moved("q").equal(expected)
    expected[0, -(at["q"].shape[2] // at["k"].shape[2]) :, 4:] = True
    assert moved("k").equal(expected)


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_gradients_at_every_site_match_finite_differences(family, kernel):
    model, tokens = tiny_model(family).double(), random_tokens(2, 5)
    model.set_attn_implementation(kernel)
    anatomy = Anatomy.of(model)
    for kind in BLOCK_SITES:
        name, seen = block_site(kind, 1), []
        with Taps(anatomy, [name]) as taps:
            taps.add_hook(name, lambda x, hook, seen=seen: seen.append(x))
            (gradient,) = torch.autograd.grad(model(tokens).logits[:, -1, 7].sum(), seen)
            step = 1e-2 * gradient / gradient.norm()
            ends = [
                taps.run_with_hooks(tokens, fwd_hooks=[(name, lambda x, hook, by=by: x + by)])
                for by in (step, -step)
            ]
        slope = (ends[0] - ends[1])[:, -1, 7].sum().item() / 2e-2
        assert slope == pytest.approx(gradient.norm().item(), rel=1e-2), kind


@pytest.mark.parametrize("family", ["llama", "olmo2", "opt"])
def test_resid_mid_is_the_whole_stream(family):
    model, (clean, other) = tiny_model(family), random_tokens(2)[:, None]
    anatomy, name = Anatomy.of(model), "blocks.1.hook_resid_mid"
    donor = read_sites(anatomy, name, lambda: model(other))[name]
    with Taps(anatomy, name) as taps:
        patched = taps.run_with_hooks(clean, fwd_hooks=[(name, lambda x, hook: donor)])
    assert patched.equal(model(other).logits)


def test_gemma_4_adds_an_embedding_of_its_own_after_resid_mid():
    model, (clean, other) = tiny_architectures.tiny_model("gemma4_text"), random_tokens(2)[:, None]
    donor = lt.cache(model, other, ["blocks.1.resid_mid", 2])

    def leaving():
        with lt.patch(model, "blocks.1.resid_mid", donor):
            return lt.cache(model, clean, 2)[2]

    assert not torch.allclose(leaving(), donor[2], atol=1e-3)
    model.model.layers[1].hidden_size_per_layer_input = 0
    assert leaving().equal(lt.cache(model, other, 2)[2])


def test_reading_at_tokens_and_stopping_early():
    model, tokens, ran = tiny_model("llama"), random_tokens(), []
    anatomy, sites = Anatomy.of(model), [1, "blocks.1.pattern", "blocks.0.k"]
    whole = read_sites(anatomy, sites, lambda: model(tokens))
    model.model.layers[2].register_forward_pre_hook(lambda *_: ran.append(True))
    at = torch.tensor([0, 2]), torch.tensor([3, -1])
    state, pattern, keys = read_sites(
        anatomy, sites, lambda: model(tokens), at, stop_early=True
    ).values()
    assert not ran and count_hooks(model) == 1
    assert state.equal(whole["blocks.0.hook_resid_post"][at])
    assert keys.equal(whole["blocks.0.attn.hook_k"][at]) and keys.shape == (2, 2, 8)
    assert pattern.equal(whole["blocks.1.attn.hook_pattern"][at[0], :, at[1]])


def test_names():
    assert site_names([0, -1, "blocks.1.hook_out", 2, "blocks.0.head"], 2) == (
        "blocks.0.hook_resid_pre",
        FINAL,
        "blocks.1.hook_resid_post",
        "blocks.0.attn.hook_z",
    )
    assert site_names("neurons", 2) == ("blocks.0.mlp.hook_post", "blocks.1.mlp.hook_post")


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("blocks.0.hook_resid_mid", "side by side"),
        ("head", "every block"),
        ("blocks.0.nothing", "unknown site"),
        (f"blocks.{LAYERS}.q", "does not exist"),
        (LAYERS + 2, "states must be"),
        (True, "states must be"),
    ],
)
def test_a_site_that_is_not_there_is_refused(site, message):
    with pytest.raises(lt.InputError, match=message):
        find_site(Anatomy.of(tiny_model("gpt_neox")), site)
