import pytest
import torch

import lenstap as lt
from tests.models import (
    FAMILIES,
    LAYERS,
    WIDTH,
    count_hooks,
    random_tokens,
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
def test_sites_are_those_of_transformer_lens(site, tmp_path):
    bridge, model, tokens = tiny_bridge(tmp_path, "llama"), tiny_model("llama"), random_tokens()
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
    patch = lt.patch(checkpointed, "blocks.1.hook_attn_out", torch.ones(WIDTH), position=1)
    with pytest.raises(lt.InputError, match="each padded forward"), patch:
        (loss(checkpointed, mask) + loss(checkpointed, mask.flip(0))).backward()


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
