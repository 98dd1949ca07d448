"""Each self-check must be able to fail, so each gets a planted fault."""

from functools import partial

import pandas as pd
import pytest
import torch
import transformers
from click.testing import CliRunner

import lenstap as lt
from lenstap.cli.main import main
from lenstap.instrument.model.loading import load_config
from tests.models import (
    ENCODERS,
    FAMILIES,
    HEADS,
    WIDTH,
    count_hooks,
    save_tiny,
    tiny_adapted,
    tiny_bridge,
    tiny_model,
)


def troubles(model):
    checks = lt.check(model).checks
    return checks[checks.status != "passed"].set_index("check").status.to_dict()


@pytest.mark.parametrize("family", [*FAMILIES, "qwen2", "opt", "nanochat"])
def test_common_families_pass_everything(family):
    assert troubles(tiny_model(family)) == {}


@pytest.mark.parametrize("is_hooked", [False, True])
def test_the_model_is_left_as_it_was(is_hooked):
    model = tiny_model().train()
    model(torch.tensor([[1]]), output_hidden_states=is_hooked)  # transformers adds its own hooks.
    hooks, rng = count_hooks(model), torch.get_rng_state()
    assert lt.check(model).can_patch
    assert model.training and count_hooks(model) == hooks
    assert torch.equal(torch.get_rng_state(), rng)
    states = model(torch.tensor([[1]]), output_hidden_states=True).hidden_states
    assert len(states) == model.config.num_hidden_layers + 1


def test_a_bridge(tmp_path):
    assert lt.check(tiny_bridge(tmp_path)).can_patch


def test_a_recurrent_model_is_right_but_limited():
    assert troubles(tiny_model("mamba")) == dict.fromkeys(
        ("sublayers", "inner_sites", "fast_replay"), "limited"
    )


@pytest.mark.parametrize(
    ("make", "limits"),
    [
        *((partial(tiny_model, family), ["fast_replay"]) for family in ENCODERS),
        (partial(tiny_model, "bert", head="ForSequenceClassification"), ["fast_replay"]),
        (partial(tiny_model, "llama", head="ForSequenceClassification", num_labels=1), []),
        (partial(tiny_model, "llama", head=""), ["logits", "fast_replay"]),
        (tiny_adapted, ["fast_replay"]),
    ],
)
def test_other_kinds_of_model_are_right(make, limits):
    assert troubles(make()) == dict.fromkeys(limits, "limited")


def test_a_map_that_skips_a_block():
    gpt = tiny_adapted().module
    mine = lt.adapt(gpt, blocks=gpt.stack[::2], embedding=gpt.table, final_norm=gpt.norm)
    assert troubles(mine)["states"] == "failed"


@pytest.mark.parametrize("order", ["kqv", "qvk", "heads"])
def test_a_projection_that_is_laid_out_otherwise(order):
    """The model computes the same, but its columns are not where the table of sites says."""
    model = tiny_model()
    for block in model.transformer.h:
        columns = torch.arange(3 * WIDTH).view(3, HEADS, -1)
        moved = columns.flip(1) if order == "heads" else columns[["qkv".index(c) for c in order]]
        projection, moved = block.attn.c_attn, moved.flatten()
        projection.weight.data, projection.bias.data = (
            projection.weight[:, moved],
            projection.bias[moved],
        )
        back = moved.argsort()
        projection.register_forward_hook(lambda _, __, out, back=back: out[..., back])
    assert troubles(model)["inner_sites"] == "failed"


def test_an_encoder_that_ignores_its_mask():
    model = tiny_model("bert")
    for block in model.bert.encoder.layer:
        block.register_forward_pre_hook(lambda _, args: (args[0], None, *args[2:]))
    assert troubles(model)["padding"] == "failed"


def test_a_model_that_reads_to_its_right():
    model = tiny_model()
    model.transformer.drop.register_forward_hook(lambda _, __, out: out + out.mean(1, keepdim=True))
    assert troubles(model)["padding"] == "failed"
    assert not lt.check(model).can_capture


def test_a_change_after_the_last_block():
    model = tiny_model()
    model.transformer.register_forward_hook(
        lambda _, __, out: setattr(
            out, "hidden_states", out.hidden_states and out.hidden_states[::-1]
        )
    )
    assert troubles(model)["states"] == "failed"


def test_logits_that_bypass_the_stream():
    model, kept = tiny_model(), {}
    model.transformer.wte.register_forward_hook(lambda _, __, out: kept.update(embedding=out))
    model.lm_head.register_forward_pre_hook(
        lambda _, args: args[0] + 5 * kept["embedding"][:, -args[0].shape[1] :]
    )
    result = lt.check(model)
    assert (result.can_capture, result.can_patch) == (True, False)
    assert troubles(model)["full_patch"] == "failed"


def test_a_model_that_answers_differently_each_time():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _, __, out: out + torch.randn_like(out))
    found = troubles(model)
    assert found["states"] == found["self_patch"] == found["fast_replay"] == "failed"


def test_half_precision_is_limited_and_not_wrong():
    assert troubles(tiny_model().bfloat16()) == {"precision": "limited"}


def test_several_residual_streams_are_refused_before_loading(tmp_path):
    transformers.AutoConfig.for_model("deepseek_v4").save_pretrained(tmp_path)
    with pytest.raises(lt.InputError, match="4 residual streams"):
        load_config(str(tmp_path))


def test_the_command(model_folder, tmp_path):
    def run(model, out):
        return CliRunner().invoke(main, ["check", model, "--out", str(tmp_path / out)])

    done = run(model_folder, "good")
    assert done.exit_code == 0 and "can capture and patch" in done.output
    assert set(pd.read_csv(tmp_path / "good" / "checks.csv").status) == {"passed"}
    assert "can capture and patch" in (tmp_path / "good" / "report.html").read_text()

    done = run(save_tiny(tmp_path / "nan", layer_norm_epsilon=-1e9), "bad")
    assert done.exit_code == 1 and "infinite or NaN" in done.output
