"""The last step and the attribution, on models with a planted answer."""

import numpy as np
import pytest
import torch

import lenstap as lt
from lenstap.probes.last_step import AffineNorm
from tests.models import HEADS, WIDTH, tiny_model, tiny_tokenizer
from tests.studies.test_drift import CONTEXTS, run

PLANTED = [
    lt.WordInContext(f"{left} {verb} light", "light", left)
    for left in ("The suitcase", "She will")
    for verb in ("felt", "looked", "approved")
]


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "olmo"])
def test_a_norm_is_taken_apart_whatever_it_stores(family):
    trunk = tiny_model(family).base_model
    module = trunk.ln_f if family == "gpt2" else trunk.norm
    vectors = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(1)) + 2
    norm = AffineNorm.of(module, vectors)
    stored = getattr(module, "weight", torch.ones(WIDTH)).detach().double()
    torch.testing.assert_close(norm.gain, stored + (family == "gemma2"), atol=1e-5, rtol=0)
    assert norm.centred == (family in ("gpt2", "olmo"))
    rebuilt = norm.normalise(vectors) * norm.gain + norm.bias
    torch.testing.assert_close(rebuilt.float(), module(vectors).detach())
    assert AffineNorm.of(torch.nn.Tanh(), vectors) is None


@pytest.mark.parametrize("planted", ["block", "gain", "bias"])
def test_the_step_that_drowns_the_separation_is_named(planted):
    model = tiny_model("gpt_neox", seed=1)
    trunk = model.gpt_neox
    for layer in trunk.layers:  # Even attention carries the planted noun forward.
        layer.attention.query_key_value.weight.data.view(HEADS, 3, -1, WIDTH)[:, :2] = 0
    for parameter in trunk.layers[-1].parameters():
        parameter.data.zero_()
    if planted == "block":
        trunk.layers[-1].mlp.dense_4h_to_h.bias.data[0] = 1000
    elif planted == "bias":
        trunk.final_layer_norm.bias.data[0] = 1000
    else:
        trunk.embed_in.weight.data[:, 0] = 10
        trunk.final_layer_norm.weight.data[0] = 1000
    result = run(model, PLANTED, detail=0)
    steps = result.last_step.set_index("step")
    assert list(steps.index[steps["culprit"]]) == [planted]
    by_state = result.separation.query("metric == 'cosine'")["separation"]
    ends = steps["separation"][["before", "block", "bias"]]
    np.testing.assert_allclose(ends, by_state[-3:], atol=1e-9)


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("gpt2", "last"),
        ("gpt_neox", "first"),
        ("llama", "mean"),
        ("gemma2", "mean"),
        ("granite", "last"),
    ],
)
def test_shares_sum_to_each_change_with_nothing_unexplained(family, pooling):
    settings = {"residual_multiplier": 0.22} if family == "granite" else {}
    result = run(tiny_model(family, **settings), pooling=pooling)
    shares = result.attribution
    sums = shares.groupby(["word", "state"])[["identity", "separation"]].sum()
    identity = result.identity.groupby(["word", "state"])["identity"].mean()
    np.testing.assert_allclose(
        sums["identity"], identity.groupby("word").diff().dropna(), atol=1e-10
    )
    separation = result.separation.query("word == 'light' and metric == 'cosine'")["separation"]
    np.testing.assert_allclose(sums["separation"]["light"], separation.diff().dropna(), atol=1e-10)
    # The remainders make the sum exact, so they must be shown to hold nothing.
    empty = ["other", "attention_bias"] if family in ("llama", "gemma2") else ["other"]
    left_over = shares[shares["component"].isin(empty)][["identity", "separation"]]
    assert left_over.abs().max().max() < 1e-5


def test_the_only_head_that_writes_gets_the_whole_change_and_shows_its_attention():
    model, width = tiny_model("llama"), WIDTH // HEADS
    for number, layer in enumerate(model.model.layers):
        kept = layer.self_attn.o_proj.weight.data[:, 2 * width : 3 * width].clone()
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
        if number == 1:
            layer.self_attn.o_proj.weight.data[:, 2 * width : 3 * width] = kept
    result = run(model, CONTEXTS[:5])
    blocks = result.attribution.dropna(subset="layer")
    acting = blocks[(blocks[["identity", "separation"]].abs() > 1e-6).any(axis=1)]
    assert acting[["component", "layer", "head"]].to_numpy().tolist() == [["head", 1, 2]]

    model.set_attn_implementation("eager")
    token_ids = tiny_tokenizer().encode("The suitcase felt light")
    pattern = model(torch.tensor([token_ids]), output_attentions=True).attentions[1][0, 2, -1]
    rows = result.sources.query("id == 'c0' and measure == 'identity' and layer == 1 and head == 2")
    assert list(rows["token"]) == ["The", " suitcase", " felt", " light"]
    assert list(rows["in_word"]) == [False, False, False, True]
    np.testing.assert_allclose(rows["attention"], pattern.detach(), atol=1e-5)


def test_a_model_without_attention_still_sums_and_says_so():
    result = run(tiny_model("mamba"), CONTEXTS[:5])
    total = result.identity.groupby("state")["identity"].mean().diff().sum()
    assert result.attribution["identity"].sum() == pytest.approx(total)
    assert result.sources.empty and "no attention patterns" in " ".join(result.caveats)
