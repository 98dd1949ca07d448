"""What `lt.patch` takes as a value, a site and heads, against plain hooks and plain tensors."""

import pytest
import torch
from torch.testing import assert_close

import lenstap as lt
from tests.matrix.models import MODELS
from tests.models import HEADS, WIDTH, random_tokens, tiny_adapted, tiny_model

D_HEAD = WIDTH // HEADS
PROMPTS, DONORS = [[5, 6, 7, 8, 9], [10, 11, 12]], [[15, 16, 17, 18, 19], [20, 21, 22]]
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
LEFT = torch.tensor([PROMPTS[0], [0, 0, *PROMPTS[1]]])


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama").requires_grad_(False)


def with_heads(model, tokens, values):
    """The logits when some heads of block 1 are given these values."""

    def write(_, args):
        heads = args[0].unflatten(-1, (HEADS, D_HEAD)).clone()
        for head, value in values.items():
            heads[:, :, head] = value
        return heads.flatten(2)

    with model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(write):
        return model(tokens).logits


def test_heads_take_their_values_in_the_order_given(model):
    tokens, values = random_tokens(), torch.arange(2.0 * D_HEAD).view(2, D_HEAD).sin()
    with lt.patch(model, "blocks.1.head", values, head=[3, 1]):
        logits = model(tokens).logits
    assert_close(logits, with_heads(model, tokens, {3: values[0], 1: values[1]}))


def test_a_number_is_written_to_the_heads_that_a_table_of_edges_names(model):
    tokens = random_tokens()
    with lt.patch(model, ["a1.h2", "a1.h0"], 0.5):
        logits = model(tokens).logits
    assert_close(logits, with_heads(model, tokens, {0: 0.5, 2: 0.5}))
    with pytest.raises(lt.InputError, match="names its head"), lt.patch(model, "a1.h2", 0, head=1):
        pass
    with pytest.raises(lt.InputError, match="from 0 to 1"), lt.patch(model, "a1.h2<k>", 0):
        pass


@pytest.mark.parametrize(
    ("name", "site", "head"),
    [
        ("a1.h1<v>", "blocks.1.v", 1),
        ("m0", "blocks.0.mlp_out", None),
        ("input", 0, None),
        ("embedding", 0, None),
        ("a1", "blocks.1.attn_out", None),
    ],
)
def test_the_other_names_of_edges(model, name, site, head):
    if name in ("a1.h1<v>", "m0"):
        with pytest.raises(lt.InputError, match=f"here give '{site}'"):
            lt.cache(model, random_tokens(), name)
    with lt.patch(model, site, torch.zeros_like, head=head, position=2):
        expected = model(random_tokens()).logits
    with lt.patch(model, name, 0, position=2):
        assert_close(model(random_tokens()).logits, expected)


@pytest.mark.parametrize("site", [1, "blocks.1.pattern"])
@pytest.mark.parametrize("kept", [[-2, -1], [1, 2], [0, -1], slice(1, None)])
def test_a_cache_of_some_positions_serves_as_a_whole_one(model, site, kept):
    with lt.patch(model, site, lt.cache(model, DONORS, [site]), positions=kept):
        expected = model(LEFT, attention_mask=MASK).logits
    assert not torch.allclose(expected, model(LEFT, attention_mask=MASK).logits)
    for positions in (kept, None):
        some = lt.cache(model, DONORS, [site], positions=kept)
        with lt.patch(model, site, some, positions=positions):
            assert_close(model(LEFT, attention_mask=MASK).logits, expected)


@pytest.mark.parametrize("kept", [[-2, -1], [1, 2]])
def test_positions_from_one_end_fit_prompts_of_another_length(model, kept):
    donor, tokens = lt.cache(model, DONORS[1], [1], positions=kept), torch.tensor(PROMPTS[:1])

    def write(_, __, state):
        return state.index_copy(1, torch.tensor(kept) % 5, donor[1])

    with model.model.layers[0].register_forward_hook(write):
        expected = model(tokens).logits
    with lt.patch(model, 1, donor, positions=kept):
        assert_close(model(tokens).logits, expected)


def test_a_position_that_the_cache_lacks_is_an_error(model):
    donor = lt.cache(model, DONORS, [1], positions=[1, 2])
    with pytest.raises(lt.InputError, match="lacks some"), lt.patch(model, 1, donor, position=0):
        model(LEFT, attention_mask=MASK)


def generated(model, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    lengths = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
    return torch.stack(model.generate(LEFT, attention_mask=MASK, **lengths, **options).logits)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}])
def test_a_cache_patches_the_prompt_of_a_generation(model, options):
    donor = lt.cache(model, DONORS, [1])
    with lt.patch(model, 1, donor[1][:, 1], position=1):
        expected = generated(model, **options)
    with lt.patch(model, 1, donor, position=1):
        assert_close(generated(model, **options), expected)

    shorter = lt.cache(model, [one[1:] for one in DONORS], [1])
    with pytest.raises(lt.InputError, match="not as long"), lt.patch(model, 1, shorter):
        generated(model, **options)


def test_a_cached_pattern_leaves_generated_tokens_alone(model):
    plain = generated(model)
    with lt.patch(model, "pattern", lt.cache(model, PROMPTS, ["pattern"])):
        assert_close(generated(model), plain, atol=1e-4, rtol=0)
    with lt.patch(model, "pattern", lt.cache(model, DONORS, ["pattern"])):
        cached, uncached = generated(model), generated(model, use_cache=False)
    assert_close(cached, uncached, atol=1e-4, rtol=0)
    assert not torch.allclose(cached, plain, atol=1e-2)


@pytest.mark.parametrize("family", ["gpt2", "opt", "bert", "distilbert", "roberta"])
def test_hook_points_read_a_prompt_padded_on_the_left_as_alone(family):
    model = tiny_model(family)
    with lt.hook_points(model, [1]) as points, torch.no_grad():
        logits, _ = points.run_with_cache(LEFT, attention_mask=MASK)
        assert_close(logits[1:, 2:], model(LEFT[1:, 2:]).logits, atol=1e-4, rtol=0)


def test_hook_points_refuse_left_padding_that_a_hand_written_model_would_read():
    with lt.hook_points(tiny_adapted(), [1]) as points, pytest.raises(lt.InputError, match="right"):
        points.run_with_cache(LEFT, attention_mask=MASK)


def test_a_block_that_shares_keys_is_patched_at_the_right_token_in_generate():
    model = MODELS["shared keys"].build()
    plain = generated(model)
    with lt.patch(model, "blocks.3.resid_post", 1, position=0):
        assert_close(generated(model), plain, atol=1e-4, rtol=0)
    with lt.patch(model, "blocks.3.resid_post", 1, position=4):
        moved = (generated(model)[0] - plain[0]).abs().amax(1)
    assert moved[0] > 0.1 and moved[1] < 1e-4
