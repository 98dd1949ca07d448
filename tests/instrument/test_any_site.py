"""Embeddings, routers, modules and features, against plain torch hooks; TransformerLens habits."""

import pytest
import torch
from torch import nn

import lenstap as lt
from tests.matrix.oracle import hooked
from tests.models import LAYERS, WIDTH, Autoencoder, random_tokens, tiny_model

TOKENS = random_tokens(2, 6)
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
close = torch.testing.assert_close


def output_of(model, module, tokens=TOKENS):
    seen = []
    with hooked((module, seen.append)), torch.no_grad():
        model(tokens)
    return seen[0]


def read_every_way(model, site, folder):
    """From a cache, after checking that hook points and a stored watch give the same."""
    [(name, cached)] = lt.cache(model, TOKENS, [site]).items()
    with lt.hook_points(model, [site]) as points:
        close(points.run_with_cache(TOKENS)[1][name], cached)
    with lt.watch(model, lt.Capture(folder), sites=[site]):
        model(TOKENS)
    close(lt.load(folder).states(site), cached.flatten(0, 1))
    return cached


@pytest.mark.parametrize(
    ("family", "site", "path"),
    [
        ("gpt2", "embed", "transformer.wte"),
        ("gpt2", "transformer.drop", None),
        ("gpt2", "transformer.h.1.mlp.act", None),
        ("bert", "bert.embeddings", None),
        ("llama", "model.layers.2.mlp.up_proj", None),
        ("llama", "model.norm", None),
        ("qwen3", "model.layers.1.self_attn.q_norm", None),
        ("opt", "model.decoder.layers.1.fc1", None),
    ],
)
def test_a_module_is_read_and_patched_as_by_a_plain_hook(family, site, path, tmp_path):
    model = tiny_model(family)
    module = model.get_submodule(path or site)
    cached = read_every_way(model, site, tmp_path / "run")
    close(cached, output_of(model, module).reshape(cached.shape))

    def change(output):
        changed = output.reshape(cached.shape).clone()
        changed[:, 2] = changed[:, 2].roll(1, -1)
        return changed.reshape(output.shape)

    with hooked((module, change)):
        expected = model(TOKENS).logits
    with lt.patch(model, site, lambda old: old.roll(1, -1), position=2):
        close(model(TOKENS).logits, expected)
    assert not torch.allclose(model(TOKENS).logits, expected)


@pytest.mark.parametrize(
    ("path", "site"),
    [("model.norm", -1), ("model.layers.1.self_attn.o_proj", "blocks.1.attn_out")],
)
def test_a_change_to_a_module_shows_at_the_site_that_it_gives(path, site):
    with lt.hook_points(tiny_model("llama"), [path, site]) as points:
        points.add_hook(path, lambda own, hook: own * 0)
        assert not points.run_with_cache(TOKENS)[1][site].any()


@pytest.mark.parametrize(
    ("family", "settings", "path", "says"),
    [
        ("mixtral", _EXPERTS, "mlp.gate", "the site 'blocks.1.router'"),
        ("mixtral", _EXPERTS | {"num_experts_per_tok": 1}, "mlp.experts.act_fn", "another order"),
        (
            "gemma3_text",
            {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 28},
            "self_attn.q_norm",
            r"gives \[2, 7, 11, 8\]",
        ),
    ],
)
def test_an_output_that_only_looks_like_a_site_is_refused(family, settings, path, says):
    with pytest.raises(lt.InputError, match=says):
        lt.cache(tiny_model(family, **settings), TOKENS, [f"model.layers.1.{path}"])


def test_tokens_in_another_order_are_refused():
    model = tiny_model("llama")
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.up_proj(x.transpose(0, 1).flatten(0, 1))).view_as(x)
    with pytest.raises(lt.InputError, match="another order"):
        lt.cache(model, TOKENS, ["model.layers.1.mlp.up_proj"])


def test_given_embeddings_are_patched_at_their_real_positions():
    model, mask = tiny_model("llama"), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    given = model.get_input_embeddings()(TOKENS)
    zeroed = given.clone()
    zeroed[0, 1] = zeroed[1, 3] = 0
    expected = model(inputs_embeds=zeroed, attention_mask=mask).logits
    with lt.patch(model, "embed", 0, position=1):
        close(model(inputs_embeds=given, attention_mask=mask).logits, expected)


def test_finding_a_module_disturbs_no_open_patch():
    model = tiny_model("llama")
    with (
        lt.patch(model, 1, torch.zeros(2, 6, WIDTH)),
        lt.patch(model, "model.layers.1.mlp.act_fn", 0),
    ):
        assert model(TOKENS).logits.std(1).max() == 0


@pytest.mark.parametrize(
    ("path", "says"),
    [
        ("lm_head", "before its head"),
        ("model.layers", "does not call it"),
        ("model.rotary_emb", r"not \[rows, tokens"),
        ("model.layers.0.nothing", "unknown site"),
    ],
)
def test_a_module_that_is_no_site_is_refused(path, says):
    with pytest.raises(lt.InputError, match=says):
        lt.cache(tiny_model("llama"), TOKENS, [path])


@pytest.mark.parametrize(
    ("family", "path", "settings"),
    [
        ("mixtral", "mlp.gate", {}),
        ("gpt_oss", "mlp.router", {}),
        ("llama4_text", "feed_forward.router", {"intermediate_size_mlp": 64}),
    ],
)
def test_a_patched_router_chooses_other_experts(family, path, settings, tmp_path):
    model = tiny_model(family, **_EXPERTS, **settings)
    router = model.get_submodule(f"model.layers.1.{path}")
    inputs = []
    with router.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        plain = model(TOKENS).logits
    logits = nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None))
    close(read_every_way(model, "blocks.1.router", tmp_path / "run"), logits.view(2, 6, 4))
    with lt.patch(model, "blocks.1.router", lambda old: old.flip(-1)):
        patched = model(TOKENS).logits
    for weight in router.parameters():
        weight.data = weight.data.flip(0)
    close(patched, model(TOKENS).logits)
    assert not torch.allclose(patched, plain)


def test_scaled_outputs_are_what_the_block_adds():
    model = tiny_model("granite", residual_multiplier=0.22)
    cache, plain = lt.cache(model, TOKENS), model(TOKENS).logits
    close(cache[1] + cache["attn_out", 1] + cache["mlp_out", 1], cache[2])
    with lt.patch(model, "blocks.1.mlp_out", 1.0):
        close(lt.cache(model, TOKENS, [2])[2], cache["resid_mid", 1] + 1)
    with lt.patch(model, ["attn_out", "mlp_out"], lambda old: old):
        assert model(TOKENS).logits.equal(plain)


@pytest.mark.parametrize("site", [2, "blocks.1.head", "blocks.1.resid_mid"])
def test_a_patched_feature_keeps_the_autoencoders_error(site, tmp_path):
    model, sae = tiny_model("llama"), Autoencoder().double()
    features = lt.features(site, encode=sae.encode, decode=sae.decode)
    state = lt.cache(model, TOKENS, [site])[site]
    old = sae.encode(state.flatten(2).double())
    close(read_every_way(model, features, tmp_path / "run"), old)
    close(lt.cache(model, TOKENS, [features])[features], old)
    doubled = state + (sae.decode(2 * old) - sae.decode(old)).float().view_as(state)
    with lt.patch(model, site, doubled):
        expected = model(TOKENS).logits
    with lt.patch(model, features, lambda own: 2 * own):
        close(model(TOKENS).logits, expected)
    with lt.patch(model, features, lambda own: own):
        unchanged = model(TOKENS).logits
    assert unchanged.equal(model(TOKENS).logits) and not torch.allclose(unchanged, expected)


def test_a_run_goes_on_only_with_the_same_autoencoder(tmp_path):
    model, sae = tiny_model("llama"), Autoencoder()
    features = lt.features(2, encode=lambda x: sae.encode(x), decode=sae.decode, name="sae")

    def add():
        with lt.watch(model, lt.Capture(tmp_path, append=True), sites=[features]):
            model(TOKENS)

    add()
    add()
    sae.down.bias.data[3] += 1e-6
    with pytest.raises(lt.InputError, match="autoencoder of sae was"):
        add()
    assert lt.load(tmp_path).states("sae").shape == (24, 48)


def test_features_that_do_not_fit_are_refused():
    model, sae = tiny_model("llama"), Autoencoder()
    own = {"encode": sae.encode, "decode": sae.decode}

    def batch_top_k(states):
        found = sae.encode(states)
        return found * (found >= found.flatten().topk(4 * len(found)).values[-1])

    for sites, says in [
        ([lt.features("blocks.0.neurons", **own)], "fails on blocks.0.mlp.hook_post"),
        ([lt.features("blocks.0.pattern", **own)], "can have no features"),
        ([lt.features("mlp_out", **own)], "in every block"),
        ([lt.features(1, encode=sae.encode, decode=lambda f: f)], "decode gives 48"),
        ([lt.features(1, **own), lt.features(1, encode=abs, decode=abs)], "two sites are called"),
        ([lt.features(1, encode=batch_top_k, decode=sae.decode)], "in another batch"),
        ([sae], "lt.features"),
    ]:
        with pytest.raises(lt.InputError, match=says):
            lt.cache(model, TOKENS, sites)


@pytest.mark.parametrize("name", ["attn.hook_z", "attn.hook_pattern", "mlp.hook_post"])
def test_a_hook_may_work_in_place_under_backward(name):
    model, name = tiny_model("llama"), f"blocks.1.{name}"

    def in_place(tensor, hook):
        tensor[:, :, 1] = 0

    def gradients(hook):
        with lt.hook_points(model) as points:
            points.add_hook(name, hook)
            return points.run_with_cache(TOKENS, incl_bwd=True, return_type="loss")[1]

    expected = gradients(lambda tensor, hook: tensor.index_fill(2, torch.tensor(1), 0))
    close(gradients(in_place)["hook_embed_grad"], expected["hook_embed_grad"])


def test_cached_gradients_are_those_of_the_models_own_loss():
    model, kept = tiny_model("llama"), []
    with hooked((model.model.layers[0], kept.append)):
        loss = model(TOKENS, labels=TOKENS).loss
    (expected,) = torch.autograd.grad(loss, kept)
    with lt.hook_points(model.requires_grad_(False)) as points:
        found, cache = points.run_with_cache(TOKENS, incl_bwd=True, return_type="loss")
        with pytest.raises(lt.InputError, match="return_type"):
            points.run_with_cache(TOKENS, incl_bwd=True)
    close(found, loss)
    close(cache["blocks.0.hook_resid_post_grad"], expected)
    assert cache["pattern", -1].shape == (2, 4, 6, 6)


def test_hook_points_take_every_spelling_of_a_site():
    model, sae, path = tiny_model("qwen3"), Autoencoder(), "model.layers.1.self_attn.q_norm"
    features = lt.features(1, encode=sae.encode, decode=sae.decode)
    sites = [features, "embed", "blocks.2.head", "pattern", path]
    for site in sites:
        with lt.patch(model, site, lambda own: own / 2):
            expected = model(TOKENS).logits
        with lt.hook_points(model, sites) as points:
            close(
                points.run_with_hooks(TOKENS, fwd_hooks=[(site, lambda x, hook: x / 2)]), expected
            )
    with lt.hook_points(model, sites) as points:
        last = points.run_with_cache(TOKENS, names_filter=sites[::2], pos_slice=-1)[1]
    expected = lt.cache(model, TOKENS, sites[::2], positions=-1)
    close(last.cache_dict, expected.cache_dict)
    assert last.tokens.equal(expected.tokens) and features in last and "embed" not in last


def test_a_model_that_works_in_place_changes_no_hooks_tensor():
    model = tiny_model("falcon")
    with lt.hook_points(model, "mlp_out") as points:
        plain = points.run_with_cache(TOKENS)[1]
        points.run_with_cache(TOKENS, incl_bwd=True, return_type="loss")
    mlp, seen = model.transformer.h[1].mlp, []
    with hooked((mlp, lambda output: seen.append(output.clone()))):
        model(TOKENS)
    close(plain["mlp_out", 1], seen[0])


def test_hook_points_ignore_nothing_silently():
    with lt.hook_points(tiny_model("llama"), ["head"]) as points:
        with pytest.raises(lt.InputError, match="no stop_at_layer"):
            points(TOKENS, stop_at_layer=1)
        with pytest.raises(lt.InputError, match="no hook point"):
            points.add_hook("embed", print)
        with pytest.warns(lt.LenstapWarning, match="no hook point"):
            points.run_with_cache(TOKENS, names_filter="blocks.1.attn.hook_result")
    with pytest.raises(lt.InputError, match="has ended"):
        points.run_with_cache(TOKENS)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_the_caches_methods_work_or_say_why_not(family):
    model = tiny_model(family)
    cache = lt.cache(model, TOKENS)
    close(cache.decompose_resid().sum(0), cache[LAYERS], atol=1e-4, rtol=0)
    halves = 2 if family == "gpt2" else 1
    assert len(cache.accumulated_resid(incl_mid=True)) == halves * LAYERS + 1
    close(cache.stack_activation("head")[1], cache["z", 1])
    with lt.patch(model, 1, cache.apply_slice_to_batch_dim([1])):
        patched = model(TOKENS[:1]).logits
    close(patched, model(TOKENS[1:]).logits, atol=1e-4, rtol=0)
    for call in (
        cache.stack_head_results,
        lambda: cache.accumulated_resid(apply_ln=True),
        lt.cache(model, TOKENS, [0]).decompose_resid,
    ):
        with pytest.raises(lt.InputError, match="needs"):
            call()


def test_parts_that_do_not_add_up_get_a_warning():
    model = tiny_model("llama")
    with hooked((model.model.layers[1], lambda stream: 2 * stream)):
        cache = lt.cache(model, TOKENS)
    with pytest.warns(lt.LenstapWarning, match="block 1 does more"):
        cache.decompose_resid()


def test_the_default_sites_leave_out_a_pattern_that_is_never_formed():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True, norm_first=True)
    net = nn.Sequential(nn.Embedding(400, WIDTH), layer)
    mine = lt.adapt(net, blocks=[layer], embedding=net[0], parts={"attn": "self_attn"}, n_heads=2)
    assert "blocks.0.hook_attn_out" in lt.cache(mine, TOKENS)
    with pytest.raises(lt.LenstapError, match="formed 0 patterns"):
        lt.cache(mine, TOKENS, ["pattern"])
