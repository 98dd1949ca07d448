"""Patching prompts that are more than token ids, against the model's own forward."""

import numpy as np
import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from tests.models import tiny_model
from tests.multimodal import IMAGE_SLOTS, tiny_multimodal, with_picture

pytestmark = pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")
IMAGE = list(range(2, 2 + IMAGE_SLOTS))


@torch.no_grad()
def patched(model, source, target, layer, positions):
    """The logit difference, with a block's input taken from the other run by plain hooks."""
    block, seen = Anatomy.of(model).blocks[layer].module, []

    def swap(_, args):
        seen.append(args[0].clone())
        seen[-1][:, positions] = seen[0][:, positions]
        return (seen[-1], *args[1:])

    with block.register_forward_pre_hook(swap):
        model(**source)
        logits = model(**target).logits[0, -1]
    return float(logits[30] - logits[31])


@pytest.mark.parametrize(
    ("family", "engine"),
    [("idefics3", "replay"), ("llava", "replay"), ("gemma3", "hooked"), ("qwen3_5", "hooked")],
)
def test_two_pictures_are_swept_with_one_pass_of_the_tower_each(family, engine):
    model, passes = tiny_multimodal(family), []
    red, blue = with_picture(family), with_picture(family, seed=1)
    tower = model.model.visual if family == "qwen3_5" else model.get_encoder("image")
    with tower.register_forward_hook(lambda *_: passes.append(1)):
        table = lt.sweep(model, red, blue, answers=(30, 31))
    assert (len(passes), table.attrs["engine"]) == (2, engine)
    assert "pixel_values" in table.attrs["other_inputs"]
    rows = table.iloc[::2]
    expected = [patched(model, red, blue, row.layer, [row.position]) for row in rows.itertuples()]
    np.testing.assert_allclose(rows.patched, expected, atol=1e-4)
    table = lt.sweep(model, red, blue, answers=(30, 31), positions=["image", -1], layers=[0, 1])
    assert table.span.tolist() == ["image", "-1"] * 2
    np.testing.assert_allclose(table.recovery[:2], [1, 0], atol=1e-3)
    assert table.patched[2] == pytest.approx(patched(model, red, blue, 1, IMAGE), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "other"), [("token_type_ids", [0, 1, 4, 5]), ("position_ids", [3, 4, 5, 6])]
)
def test_prompts_that_differ_only_beside_their_ids(name, other):
    model, ids = tiny_model(), torch.tensor([[5, 6, 7, 8]])
    clean = {"input_ids": ids, name: torch.tensor([[0, 1, 2, 3]])}
    corrupt = {"input_ids": ids, name: torch.tensor([other])}
    table = lt.sweep(model, clean, corrupt, answers=(30, 31))
    expected = [patched(model, clean, corrupt, r.layer, [r.position]) for r in table.itertuples()]
    np.testing.assert_allclose(table.patched, expected, atol=1e-4)


def test_a_checkpoint_and_a_manifest_know_the_picture(tmp_path):
    model, red = tiny_multimodal(), with_picture()

    def run(seed, **options):
        clean, corrupt = [red, red, red], [with_picture(seed=s) for s in (1, seed, 1)]
        return lt.sweep(model, clean, corrupt, answers=(30, 31), layers=[1], **options)

    first, second = run(2, checkpoint=tmp_path), run(3, checkpoint=tmp_path)
    assert second.equals(run(3)) and not second.equals(first)
    assert first.attrs["input_hash"] != second.attrs["input_hash"]


def test_a_trace_hides_a_picture():
    table = lt.causal_trace(
        tiny_multimodal(),
        with_picture(),
        span="image",
        answers=30,
        site="resid_pre",
        layers=[0],
        samples=2,
    )
    assert abs(table.corrupt[0] / table.clean[0] - 1) > 0.01
    np.testing.assert_allclose(table.recovery, [1, 0], atol=1e-3)


def test_the_edges_from_a_picture_add_up_to_the_gap():
    model, red, blue = tiny_multimodal(), with_picture(), with_picture(seed=1)
    options = {"answers": (30, 31), "senders": ["input"], "method": "eap-ig", "steps": 32}
    table = lt.edges(model, red, blue, **options)
    own = [patched(model, inputs, inputs, 0, []) for inputs in (red, blue)]
    assert table.effect.sum() == pytest.approx(own[0] - own[1], rel=0.05)


def test_a_chats_turns_are_spans_and_its_default_is_a_cell_for_each_token(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}|{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    clean, corrupt = (
        [[{"role": "system", "content": "The team"}, {"role": "user", "content": f"The{word}"}]]
        for word in (" bank", " light")
    )
    options = {"answers": (30, 31), "layers": [0], "tokenizer": tokenizer}
    assert "position" in lt.sweep(tiny_model(), clean, corrupt, **options)
    table = lt.sweep(tiny_model(), clean, corrupt, positions=["user", "system"], **options)
    assert table.span.tolist() == ["system", "user"]
    np.testing.assert_allclose(table.recovery, [0, 1], atol=1e-3)
    with pytest.raises(lt.InputError, match="no span is called 'generated'"):
        lt.sweep(tiny_model(), clean, corrupt, positions="generated", **options)
