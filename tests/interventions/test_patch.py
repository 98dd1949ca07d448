import gc
import weakref
from functools import cache

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformer_lens.hook_points import HookPoint

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import block_site, find_site
from tests.models import (
    FAMILIES,
    LAYERS,
    WIDTH,
    count_hooks,
    random_tokens,
    tiny_adapted,
    tiny_bridge,
    tiny_model,
)

INNER_SITES = ["blocks.1.hook_attn_out", "blocks.1.hook_mlp_out", "blocks.1.attn.hook_z"]


def activation(model, site, tokens):
    seen = []
    with lt.patch(model, site, lambda old: seen.append(old) or old), torch.no_grad():
        model(tokens)
    return seen[0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("site", [0, 2, LAYERS, LAYERS + 1, *INNER_SITES])
def test_a_self_patch_changes_nothing_and_another_patch_does(family, site):
    model, tokens = tiny_model(family), random_tokens()
    expected, own = model(tokens).logits, activation(model, site, tokens)
    with lt.patch(model, site, own):
        assert torch.equal(model(tokens).logits, expected)
    with lt.patch(model, site, own.roll(1, 0)):
        assert (model(tokens).logits - expected).abs().amax((1, 2)).min() > 0.01
    assert torch.equal(model(tokens).logits, expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("state", [LAYERS, LAYERS + 1])
def test_a_full_last_patch_gives_the_donors_logits(family, state):
    model, donor, recipient = tiny_model(family), random_tokens(3, 4), random_tokens(3, 7, seed=1)
    with lt.patch(model, state, activation(model, state, donor)[:, -1], position=-1):
        patched = model(recipient).logits
    torch.testing.assert_close(patched[:, -1], model(donor).logits[:, -1])
    assert torch.equal(patched[:, :-1], model(recipient).logits[:, :-1])


@pytest.mark.parametrize("site", ["blocks.1.hook_resid_pre", *INNER_SITES])
def test_sites_are_those_of_transformer_lens(site, bridges):
    bridge, model, tokens = bridges("llama"), tiny_model("llama"), random_tokens()
    expected = bridge.run_with_hooks(tokens, fwd_hooks=[(site, lambda old, hook: old.flip(-1))])
    with lt.patch(model, site, lambda old: old.flip(-1)):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)
    with lt.patch(bridge, site, lambda old: old.flip(-1)):
        torch.testing.assert_close(bridge(tokens), expected)


def test_one_query_head_under_grouped_query_attention():
    model, ablated, tokens = tiny_model("llama"), tiny_model("llama"), random_tokens()
    ablated.model.layers[1].self_attn.o_proj.weight.data[:, 24:32] = 0
    with lt.patch(model, "blocks.1.attn.hook_z", torch.zeros(()), head=3):
        torch.testing.assert_close(model(tokens).logits, ablated(tokens).logits)


@pytest.mark.parametrize("position", [1, -2, [2, 0]])
def test_positions_count_real_tokens(position):
    model, tokens = tiny_model("llama"), random_tokens(2, 6)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]])
    with lt.patch(model, 1, torch.ones(WIDTH), position=position):
        batched = model(tokens, attention_mask=mask).logits
    for row, real in enumerate(mask.bool()):
        own = position[row] if isinstance(position, list) else position
        with lt.patch(model, 1, torch.ones(WIDTH), position=own):
            alone = model(tokens[row, real][None]).logits[0]
        torch.testing.assert_close(batched[row, real], alone, atol=1e-4, rtol=1e-4)


def test_a_kv_cache_does_not_move_the_position():
    model, tokens = tiny_model(), random_tokens(1, 6)
    with lt.patch(model, 1, torch.ones(WIDTH), position=4):
        whole = model(tokens).logits[:, 3:]
        cache = model(tokens[:, :3]).past_key_values
        torch.testing.assert_close(model(tokens[:, 3:], past_key_values=cache).logits, whole)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_patch(reentrant):
    tokens, mask = random_tokens(2, 5), torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
    plain, checkpointed = tiny_model("llama").train(), tiny_model("llama").train()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def loss(model, mask):
        return model(tokens, attention_mask=mask, use_cache=False).logits[:, -1].sum()

    for model in (plain, checkpointed):
        with lt.patch(model, "blocks.1.hook_attn_out", torch.ones(WIDTH), position=1):
            for _ in range(2):
                first = loss(model, mask)
                with torch.no_grad():
                    loss(model, mask.flip(0))
                first.backward()
    for ours, expected in zip(checkpointed.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad)


def test_a_watch_sees_the_patched_state():
    model, seen = tiny_model(), {}

    class Keep(lt.Observer):
        def update(self, state, hidden, batch):
            seen[state] = hidden.clone()

    with lt.watch(model, Keep()), lt.patch(model, 2, torch.ones(WIDTH)):
        model(random_tokens())
    assert (seen[2] == 1).all()


def test_no_hook_outlives_an_exception():
    model = tiny_model()
    with pytest.raises(lt.InputError, match=r"shape \(5,\)"), lt.patch(model, 1, torch.ones(5)):
        model(random_tokens())
    assert count_hooks(model) == 0


def test_a_patch_that_changes_nothing_says_so():
    model, value = tiny_model(), torch.ones(WIDTH)
    with pytest.warns(lt.LenstapWarning, match="not called"), lt.patch(model, 1, value):
        pass
    with pytest.warns(match="position 50"), lt.patch(model, 1, value, position=50):
        model(random_tokens())


@pytest.mark.parametrize(
    ("site", "options", "cause"),
    [
        (99, {}, "0 to 4"),
        ("blocks.7.hook_resid_pre", {}, "blocks are 0 to 2"),
        ("nowhere", {}, "unknown site"),
        (1, {"head": 0}, "hook_z"),
        ("blocks.0.attn.hook_z", {"head": 4}, "0 to 3"),
        (1, {"position": 1.5}, "whole number"),
    ],
)
def test_bad_arguments_name_the_cause(site, options, cause):
    with pytest.raises(lt.InputError, match=cause), lt.patch(tiny_model(), site, abs, **options):
        pass


TOKENS = random_tokens(2, 6)
LEFT = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]])


@pytest.mark.parametrize("kind", ["q", "k", "v", "pattern", "neurons"])
@pytest.mark.parametrize("family", FAMILIES)
def test_inner_patches_equal_transformer_lens(family, kind, bridges):
    site, model = block_site(kind, 1), tiny_model(family)
    hook = (site, lambda old, hook: old.roll(1, 1 if kind == "pattern" else 2))
    expected = bridges(family).run_with_hooks(TOKENS, fwd_hooks=[hook])
    assert (expected - model(TOKENS).logits).abs().max() > 0.01
    with lt.patch(model, site, lambda old: hook[1](old, None)):
        torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    with lt.patch(bridges(family), site, lambda old: hook[1](old, None)):
        torch.testing.assert_close(bridges(family)(TOKENS), expected)


@pytest.fixture(scope="module")
def bridges(tmp_path_factory):
    return cache(lambda family: tiny_bridge(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("kind", ["k", "head", "pattern"])
@pytest.mark.parametrize(
    ("options", "heads", "slots"),
    [
        ({"head": 1, "position": -1}, [1], [5]),
        ({"head": [0, 1], "position": 2}, [0, 1], [2]),
        ({"head": slice(1, 2), "positions": [0, slice(-2, None)]}, [1], [0, 4, 5]),
        ({"head": 0, "position": slice(3, None)}, [0], [3, 4, 5]),
    ],
)
def test_only_the_chosen_heads_and_tokens_change(kind, options, heads, slots):
    model, name = tiny_model("llama"), block_site(kind, 1)
    by_token = find_site(Anatomy.of(model), name).by_token
    own, donor = lt.cache(model, TOKENS, name), lt.cache(model, TOKENS.flip(0), name)
    chosen = (slice(None), torch.tensor(slots)[:, None], torch.tensor(heads))
    for value, written in ((donor, donor[name]), (lambda old: 2 * old, 2 * own[name])):
        expected = by_token(own[name].clone())
        expected[chosen] = by_token(written)[chosen]
        with lt.patch(model, name, value, **options):
            assert by_token(lt.cache(model, TOKENS, name)[name]).equal(expected)


def test_a_short_name_patches_every_block():
    model, ablated = tiny_model("llama"), tiny_model("llama")
    for layer in ablated.model.layers:
        layer.mlp.down_proj.weight.data.zero_()
    with lt.patch(model, "neurons", torch.zeros(())):
        assert model(TOKENS).logits.equal(ablated(TOKENS).logits)


@pytest.mark.parametrize("position", [1, -1])
def test_a_function_patches_each_sequence_of_a_packed_row(position):
    model, given = tiny_model("llama"), torch.tensor([[0, 1, 0, 1, 2, 3]])
    with lt.patch(model, 1, lambda old: -old, position=position):
        packed = model(TOKENS[:1], position_ids=given, use_cache=False).logits
        alone = torch.cat([model(part).logits for part in TOKENS[:1].split([2, 4], 1)], 1)
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_patch_for_each_prompt_serves_each_of_its_beams(beams):
    model, values = tiny_model("llama"), 5 * torch.eye(2, WIDTH)

    def generate(rows, position):
        with lt.patch(model, 1, values[rows], position=position):
            return model.generate(TOKENS[rows], max_new_tokens=4, num_beams=beams, pad_token_id=0)

    together = generate([0, 1], [5, 6])
    assert together.equal(torch.cat([generate([0], 5), generate([1], 6)]))
    assert not together.equal(model.generate(TOKENS, max_new_tokens=4, num_beams=beams))


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_generate_equals_whole_forwards(family):
    model, text = tiny_model(family), TOKENS[:1]
    with lt.patch(model, 1, lambda old: -old, positions=[0, 7]):
        made = model.generate(
            text, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
        )
        whole = model(made.sequences).logits[:, 5:-1]
    torch.testing.assert_close(torch.stack(made.logits, 1), whole, atol=1e-4, rtol=1e-4)


def late_gradients(reentrant, site, device="cpu"):
    """Of patched and plain forwards, with one backward pass after the block."""
    model, push = tiny_model("llama").train().to(device), torch.ones((), requires_grad=True)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def loss(mask):
        return model(TOKENS.to(device), mask.to(device), use_cache=False).logits[:, -1].sum()

    before = loss(LEFT)
    with lt.patch(model, site, lambda old: 3 * old * push.to(device), position=1):
        inside = loss(LEFT) + 2 * loss(LEFT.flip(0))
        before.backward()
    hooks = count_hooks(model)
    (inside + loss(LEFT)).backward()
    assert count_hooks(model) == hooks <= 1  # transformers' own, for checkpointing.
    return [push.grad, *(parameter.grad.cpu() for parameter in model.parameters())]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("site", [1, LAYERS, "blocks.1.resid_mid", "blocks.1.pattern"])
def test_checkpointing_repeats_each_forward_with_its_own_patch(reentrant, site):
    torch.testing.assert_close(late_gradients(reentrant, site), late_gradients(None, site))


@pytest.mark.cuda
def test_a_late_backward_on_a_gpu():
    on_gpu, on_cpu = late_gradients(False, "v", "cuda"), late_gradients(None, "v")
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-2, rtol=1e-3)


def test_a_late_backward_that_cannot_be_right_says_so():
    model = tiny_model("llama", use_cache=False).train()
    with lt.patch(model, 1, lambda old: old + 1):
        logits = checkpoint(lambda: model(TOKENS).logits, use_reentrant=False)
    with pytest.raises(lt.LenstapError, match="backward inside"):
        logits.sum().backward()
    model.gradient_checkpointing_enable()
    with lt.hook_points(model, "attn_out") as points:
        points.add_hook("blocks.1.hook_attn_out", lambda old, hook: old + 1)
        logits = model(TOKENS).logits
    with pytest.warns(lt.LenstapWarning, match="backward inside"):
        logits.sum().backward()


def test_hook_points_are_transformer_lenss_own(bridges):
    model, name = tiny_model("llama"), "blocks.1.attn.hook_v"
    plain, weights = model(TOKENS).logits, list(model.state_dict())
    hooks = [(name, lambda old, hook: old * hook.layer() / 2)]
    with lt.hook_points(model) as points:
        assert type(points.hook_dict[name]) is HookPoint
        assert model(TOKENS).logits.equal(plain)
        patched = points.run_with_hooks(TOKENS, fwd_hooks=hooks)
        gradients = []
        points.add_hook(name, lambda gradient, hook: gradients.append(gradient), dir="bwd")
        model(TOKENS).logits.sum().backward()
    expected = bridges("llama").run_with_hooks(TOKENS, fwd_hooks=hooks)
    torch.testing.assert_close(patched, expected, atol=1e-4, rtol=1e-4)
    inputs = model.model.layers[1].input_layernorm(lt.cache(model, TOKENS, 1)[1])
    by_hand = torch.einsum("bshd,bsm->hdm", gradients[0], inputs).flatten(0, 1)
    torch.testing.assert_close(by_hand, model.model.layers[1].self_attn.v_proj.weight.grad)
    assert count_hooks(model) == 0 and list(model.state_dict()) == weights


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", ["resid_post", "head", "pattern"])
def test_a_cache_reaches_the_same_tokens_of_a_left_padded_batch(kind, device):
    model, name = tiny_model("llama").to(device), block_site(kind, 1)
    donors, prompts = [[11, 12, 13, 14, 15], [16, 17, 18]], [[21, 22, 23, 24, 25], [26, 27, 28]]
    tokens = torch.tensor([prompts[0], [0, 0, *prompts[1]]], device=device)
    for where in ({}, {"position": -1}, {"positions": [0, 2]}):
        with lt.patch(model, name, lt.cache(model, donors, name), **where):
            together = model(tokens, attention_mask=(tokens != 0).long()).logits[1, 2:]
        with lt.patch(model, name, lt.cache(model, donors[1], name), **where):
            alone = model(tokens[1:, 2:]).logits[0]
        torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)


def test_a_cache_of_other_lengths_is_refused_unless_it_holds_one_token():
    model, donors = tiny_model(), [[11, 12, 13], [14, 15]]
    uneven = lt.cache(model, donors, -1)
    with pytest.raises(lt.InputError, match="not as long"), lt.patch(model, -1, uneven):
        model(TOKENS[:2, :3])
    with lt.patch(model, -1, lt.cache(model, donors, -1, positions=-1), position=-1):
        patched = model(TOKENS[:2]).logits[1, -1]
    torch.testing.assert_close(patched, model(torch.tensor(donors[1:])).logits[0, -1])


@pytest.mark.parametrize("build", [lambda: tiny_model("bert"), tiny_adapted])
def test_encoders_and_hand_written_models_are_patched(build):
    model = build()
    donor = lt.cache(model, TOKENS.flip(0))
    with lt.patch(model, "blocks.1.resid_mid", donor), lt.hook_points(model, -1) as points:
        _, seen = points.run_with_cache(TOKENS)
    assert seen["ln_final.hook_out"].equal(donor[-1])


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_cache_holds_each_prompt_as_it_is_alone(family):
    model, prompts = tiny_model(family), [[5, 6, 7], [8, 9, 10, 11, 12], [13, 14]]
    together = lt.cache(model, prompts, batch_size=2)
    last = lt.cache(model, prompts, ["pattern", 2], positions=-1)
    assert together.mask.sum(1).tolist() == [3, 5, 2] and last.tokens.tolist() == [[7], [12], [14]]
    for row, prompt in enumerate(prompts):
        n, hidden = len(prompt), model(torch.tensor([prompt]), output_hidden_states=True)
        torch.testing.assert_close(together[2][row, :n], hidden.hidden_states[2][0])
        torch.testing.assert_close(last[2][row, 0], hidden.hidden_states[2][0, -1])
        alone = lt.cache(model, prompt, "pattern")["pattern", -1][0]
        torch.testing.assert_close(together["pattern", -1][row, :, :n, :n], alone)
        torch.testing.assert_close(last["pattern", 2][row, :, 0, :n], alone[:, -1])
        assert not together["head", 0][row, n:].any()
    with pytest.raises(lt.InputError, match="prompt 3 has no token at position 2"):
        lt.cache(model, prompts, positions=2)


@pytest.mark.cuda
def test_a_cache_of_texts_on_a_gpu(tokenizer):
    texts = ["The color looked light", " bank"]
    on_cpu = lt.cache(tiny_model(), texts, ["q", "pattern"], tokenizer=tokenizer)
    moved = lt.cache(
        tiny_model().cuda(), texts, ["q", "pattern"], tokenizer=tokenizer, device="cpu"
    )
    torch.testing.assert_close(moved.cache_dict, on_cpu.cache_dict, atol=1e-4, rtol=1e-4)


def test_a_function_that_keeps_its_input_does_not_keep_the_graph_for_good():
    model, seen = tiny_model(), []
    with lt.patch(model, "blocks.1.mlp_out", lambda old, seen=seen: seen.append(old) or old):
        model(TOKENS)
    kept = weakref.ref(seen[0])
    del seen
    gc.collect()
    assert kept() is None
