import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

import lenstap as lt
from lenstap.cli.main import main
from lenstap.studies.look import lens as lenses
from lenstap.studies.look import study
from tests.models import HEADS, WIDTH, tiny_bridge, tiny_model, tiny_tokenizer, tiny_wordpiece
from tests.multimodal import tiny_llava_and_processor

TEXT = "The bank looked light in the day"
IDS = tiny_tokenizer().encode(TEXT)
MODELS = {
    "gpt2": {},
    "gpt_neox": {},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gemma3_text": {"sliding_window": 4},
    "granite": {"residual_multiplier": 0.22, "logits_scaling": 8.0, "embedding_multiplier": 12.0},
}


def look(model, prompt=TEXT, **options):
    return lt.look(model, prompt, tokenizer=tiny_tokenizer(), **options)


def grid(view, column):
    return torch.tensor(view.tokens.pivot(index="state", columns="position", values=column).values)


def close(got, expected, atol=1e-5):
    np.testing.assert_allclose(np.asarray(got, float), np.asarray(expected, float), atol=atol)


def final_norm(model):
    trunk, names = model.base_model, ("ln_f", "norm", "final_layer_norm")
    return next(getattr(trunk, n) for n in names if hasattr(trunk, n))


@torch.no_grad()
def plain(model, ids=IDS):
    """The L + 2 states, and the model's output."""
    before = []
    with final_norm(model).register_forward_pre_hook(lambda _, args: before.append(args[0])):
        output = model(torch.tensor([ids]), output_hidden_states=True)
    *first, last = output.hidden_states
    return torch.cat([*first, *before, last]), output.logits[0]


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text"])
@torch.no_grad()
def test_the_lens_and_the_measures_are_plain_torchs_at_every_position(family, monkeypatch):
    monkeypatch.setattr(lenses, "_LOGITS_AT_ONCE", 4000)
    model, vector = tiny_model(family, **MODELS[family]), torch.arange(WIDTH).sin()
    view, (states, _) = look(model, answers=(5, 9), directions=vector), plain(model)
    logits = model.lm_head(torch.cat([final_norm(model)(states[:-1]), states[-1:]]))
    probs, embedding = logits.softmax(-1), model.get_input_embeddings().weight[IDS]
    top = probs.transpose(0, 1).topk(5)
    close(view.predictions.prob, top.values.flatten())
    names = [tiny_tokenizer().decode(token_id) for token_id in top.indices.flatten()]
    whole = [bool(name) and "\ufffd" not in name for name in names]
    assert view.predictions.token[whole].tolist() == np.array(names, object)[whole].tolist() != []
    assert view.tokens.top.tolist() == view.predictions.token[::5].tolist()
    close(grid(view, "top_prob"), probs.amax(-1))
    close(grid(view, "output_prob"), probs[:, range(len(IDS)), probs[-1].argmax(-1)])
    close(grid(view, "logit_diff"), logits[..., 5] - logits[..., 9])
    close(grid(view, "identity"), torch.cosine_similarity(states, embedding, dim=-1))
    close(grid(view, "norm"), states.norm(dim=-1), 1e-4)
    close(grid(view, "projection"), states @ vector / vector.norm(), 1e-4)
    assert "".join(view.text.token) == TEXT


def test_a_jacobian_lens_reads_as_in_transformer_lens(tmp_path):
    matrices = torch.randn(2, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
    fitted = JacobianLens(dict(enumerate(matrices)), n_prompts=1, d_model=WIDTH)
    theirs = fitted.readout(tiny_bridge(tmp_path), torch.tensor([IDS]), return_full_logits=True)
    view = look(tiny_model(), lens=fitted)
    for layer, logits in theirs.lens_logits.items():
        ours = view.predictions[view.predictions.state == layer + 1]
        close(ours.prob, logits.softmax(-1).topk(5).values.flatten())
    assert len(theirs.lens_logits) == 3
    assert not torch.allclose(grid(view, "top_prob")[1], grid(look(tiny_model()), "top_prob")[1])
    assert grid(view, "top_prob")[0].isnan().all()
    assert "The lens has no matrix for state 0." in view.caveats
    by_state = look(tiny_model(), lens={1: matrices[0], 2: matrices[1].numpy()})
    pd.testing.assert_frame_equal(by_state.tokens, view.tokens)


@pytest.mark.parametrize("family", MODELS)
def test_the_attribution_adds_up_with_nothing_left_over(family):
    model = tiny_model(family, **MODELS[family])
    view, (_, logits) = look(model, answers=(5, 9), read=-2), plain(model)
    shares = view.attribution.set_index("component").logit
    close(shares.sum(), logits[-2, 5] - logits[-2, 9])
    names = [[*(f"a{n}.h{head}" for head in range(HEADS)), f"m{n}"] for n in range(3)]
    assert shares.index.tolist() == ["embedding", *np.ravel(names), "biases"]
    assert not view.caveats


@torch.no_grad()
def test_a_heads_and_an_mlps_share_are_their_writes_through_the_frozen_norm():
    model, seen = tiny_model(), {}
    block, width = model.transformer.h[1], WIDTH // HEADS
    block.attn.c_proj.register_forward_pre_hook(lambda _, args: seen.update(z=args[0][0, -1]))
    block.mlp.register_forward_hook(lambda *args: seen.update(mlp=args[2][0, -1]))
    states, logits = plain(model)
    right, wrong = logits[-1].topk(2).indices
    reader = (model.lm_head.weight[right] - model.lm_head.weight[wrong]) * final_norm(model).weight
    scale = (states[-2, -1].var(correction=0) + 1e-5).sqrt()
    head = seen["z"][width : 2 * width] @ block.attn.c_proj.weight[width : 2 * width]
    expected = [(write - write.mean()) @ reader / scale for write in (head, seen["mlp"])]
    close(look(model).attribution.set_index("component").logit[["a1.h1", "m1"]], expected, 1e-6)
    close(
        look(model, answers=int(wrong)).manifest["logit_diff"],
        logits[-1, wrong] - logits[-1, right],
    )


def test_a_side_of_several_answers_counts_by_their_mean():
    view, logits = look(tiny_model(), answers=([5, 6], 9)), plain(tiny_model())[1][-1]
    close(view.attribution.logit.sum(), logits[5:7].mean() - logits[9])
    for alone in (torch.tensor(5), [5]):
        close(look(tiny_model(), answers=alone).attribution.logit.sum(), logits[5] - logits.max())


def test_soft_capping_is_stated_and_the_sum_is_of_the_logits_before_it():
    model = tiny_model("gemma2", final_logit_softcapping=0.2)
    view, (states, capped) = look(model, answers=(5, 9)), plain(model)
    raw = model.lm_head(states[-1, -1]).detach()
    close(view.attribution.logit.sum(), raw[5] - raw[9])
    close(view.manifest["logit_diff"], capped[-1, 5] - capped[-1, 9])
    assert abs(view.manifest["logit_diff"] - view.attribution.logit.sum()) > 1e-3
    assert "soft-caps its logits at 0.2" in view.caveats[0]


def test_a_push_shows_in_the_states_and_as_other():
    model = tiny_model()
    with lt.steer(model, torch.arange(WIDTH).sin(), state=2, strength=1):
        view, (_, logits) = look(model, answers=(5, 9)), plain(model)
    close(view.attribution.logit.sum(), logits[-1, 5] - logits[-1, 9])
    assert view.attribution.component.iloc[-1] == "other"
    assert "what block 1 does" in view.caveats[0]


@torch.no_grad()
def test_attention_is_the_models_own_and_a_long_prompt_keeps_the_strongest(monkeypatch):
    model = tiny_model("llama")
    whole = look(model).attention
    monkeypatch.setattr(study, "MOST_WEIGHTS", 3 * HEADS * 4)
    monkeypatch.setattr(study, "FEWEST_KEYS", 2)
    cut = look(model)
    model.set_attn_implementation("eager")
    own = torch.cat(model(torch.tensor([IDS]), output_attentions=True).attentions)
    assert whole.iloc[:, :4].values.tolist() == own.nonzero().tolist()
    close(whole.weight, own[own > 0])
    close(cut.attention.weight.sort_values(), own[:, :, -2:].topk(2).values.flatten().sort().values)
    assert f"last 2 of {len(IDS)} tokens" in cut.caveats[0]
    assert "the 2 largest attention weights" in cut.caveats[1]


def test_a_generation_is_the_models_own_and_its_span_can_be_chosen():
    model = tiny_model("llama")
    ids = model.generate(torch.tensor([IDS]), max_new_tokens=4, do_sample=False)
    view = look(model, max_new_tokens=4, positions="generated")
    assert view.text.token_id.tolist() == ids[0].tolist()
    assert view.text.span.tolist() == [""] * len(IDS) + ["generated"] * 4
    close(grid(view, "norm"), grid(look(model, ids), "norm")[:, -4:])
    pd.testing.assert_frame_equal(view.attribution, look(model).attribution, atol=1e-5)


def test_each_direction_has_a_column_and_a_fitted_one_keeps_to_its_state():
    model, vector = tiny_model(), torch.arange(WIDTH).cos()
    view = look(model, directions={"one": lt.Direction.of(vector, 2), "all": -vector})
    one = grid(view, "projection_one")
    close(one[2], -grid(view, "projection_all")[2])
    assert one.isnan().all(1).tolist() == [True, True, False, True, True]


def test_a_model_without_a_head_or_a_tokenizer_still_has_states_and_attention():
    view = lt.look(tiny_model(head=""), [5, 6, 7])
    assert view.text.token.tolist() == ["<5>", "<6>", "<7>"]
    assert (view.attribution.empty, view.attention.empty) == (True, False)
    assert "no unembedding" in view.caveats[0]


def test_the_finding_ranks_heads_and_mlps_and_says_so():
    view = look(tiny_model())
    logit = view.attribution.dropna(subset="layer").logit
    said = lt.show(view).findings[1].partition("Of the heads and MLPs, ")[2]
    assert f"adds most ({logit.max():.2f})" in said
    assert f"removes most ({-logit.min():.2f})" in said


def test_of_several_masks_the_first_is_read():
    tokenizer = tiny_wordpiece()
    ids = [5, tokenizer.mask_token_id, 6, tokenizer.mask_token_id, 7]
    assert lt.look(tiny_model("bert"), ids, tokenizer=tokenizer).manifest["read"] == 1


def test_the_first_state_that_is_not_finite_is_named():
    model = tiny_model()
    model.transformer.h[1].mlp.c_proj.bias.data[0] = torch.inf
    with pytest.raises(lt.InputError, match="first at state 2 of position 3"):
        look(model, positions=slice(3, None))


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"prompt": [TEXT, TEXT, TEXT]}, "one prompt, and got 3"),
        ({"prompt": ""}, "is empty"),
        ({"answers": (" bank", " zqzq")}, "must be one token"),
        ({"read": 99}, "read must be from 0"),
        ({"positions": 99}, "no token at position 99"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"lens": "tuned"}, "lens must be a JacobianLens"),
        ({"lens": torch.eye(WIDTH)}, r"shape \(\d+,\)"),
        ({"lens": {9: torch.eye(WIDTH)}}, "has state 9"),
        ({"lens": JacobianLens({2: torch.eye(WIDTH)}, n_prompts=1, d_model=WIDTH)}, "block 2"),
        ({"directions": torch.ones(3)}, "width of 3"),
    ],
)
def test_bad_input_is_refused_by_name(options, says):
    with pytest.raises(lt.InputError, match=says):
        look(tiny_model(), **options)


def test_the_command_writes_the_python_twins_tables(model_folder, tmp_path):
    fitted = JacobianLens({0: torch.eye(WIDTH).flip(0)}, n_prompts=1, d_model=WIDTH)
    fitted.save(str(tmp_path / "lens.pt"))
    rows = [{"text": f"{a} {b}", "label": b} for a in TEXT.split() for b in ("bank", "light")]
    found = lt.directions(tiny_model(), rows, tokenizer=tiny_tokenizer())
    lt.save(found, tmp_path / "found")
    command = ["look", TEXT, "--model", model_folder, "--out", str(tmp_path / "out")]
    flags = ["--answer", " bank", "--against", " light", "--max-new-tokens", "2", "--device", "cpu"]
    flags += ["--lens", str(tmp_path / "lens.pt"), "--directions", str(tmp_path / "found")]
    said = CliRunner().invoke(main, command + flags)
    assert said.exit_code == 0, said.output
    options = {"answers": (" bank", " light"), "max_new_tokens": 2}
    view = look(tiny_model(), lens=fitted, directions=found, **options)
    for name, columns in (("tokens", ["top_prob", "projection"]), ("attribution", ["logit"])):
        close(pd.read_csv(tmp_path / "out" / f"{name}.csv")[columns], view.tables[name][columns])
    (tmp_path / "lens.pt").write_text("no lens")
    said = CliRunner().invoke(main, [*command, *flags, "--overwrite"])
    assert (said.exit_code, "is no saved JacobianLens" in said.output) == (2, True)


def test_the_command_takes_a_chat_with_a_picture_and_continues_it(tmp_path):
    model, processor = tiny_llava_and_processor()
    model.save_pretrained(tmp_path / "model"), processor.save_pretrained(tmp_path / "model")
    Image.new("RGB", (16, 16), "red").save(picture := tmp_path / "red.png")
    flags = ["--model", str(tmp_path / "model"), "--out", str(tmp_path / "out"), "--device", "cpu"]
    flags += ["--image", str(picture), "--system", "The river", "--max-new-tokens", "2"]
    said = CliRunner().invoke(main, ["look", TEXT, *flags])
    assert said.exit_code == 0, said.output
    inputs = processor(
        Image.open(picture), f"system>The river<e>user><image>{TEXT}<e>", return_tensors="pt"
    )
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    own = model.generate(**inputs, **options)
    text, tokens = (pd.read_csv(tmp_path / "out" / f"{name}.csv") for name in ("text", "tokens"))
    assert text.token_id.tolist() == own.sequences[0].tolist()
    last = tokens[tokens.state == tokens.state.max()]
    close(last.top_prob[-3:-1], torch.cat(own.logits).softmax(-1).amax(-1))
    assert last.identity.isna().tolist() == (text.span == "image").tolist() != [False] * len(text)
