import gc
import json
import warnings
from functools import lru_cache

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import BatchEncoding

import lenstap as lt
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import block_site
from lenstap.interventions.engine import packing
from lenstap.studies.builtin import read_contexts
from tests.models import (
    count_hooks,
    random_tokens,
    shared_data,
    tiny_bridge,
    tiny_model,
)

CLEAN = [[5, 6, 7, 8, 9, 10], [11, 12, 13, 14], [20, 21, 22, 23, 24, 25, 26]]
CORRUPT = [[5, 6, 70, 8, 9, 10], [110, 12, 13, 14], [20, 21, 22, 23, 240, 25, 260]]
ANSWERS = [(30, 31), (32, 33), (34, 35)]
REPLAYED = [
    "gpt2",
    "gpt_neox",
    "llama",
    "qwen2",
    "qwen3",
    "mistral",
    "gemma2",
    "phi",
    "opt",
    "gptj",
]


anatomy_of = lru_cache(maxsize=1)(Anatomy.of)


@torch.no_grad()
def oracle(model, row, site, clean=CLEAN, corrupt=CORRUPT, *, noise=False):
    """The logits of one cell and pair, from a whole unbatched forward of the model."""
    source, target = torch.tensor([clean[row.pair]]), torch.tensor([corrupt[row.pair]])
    if noise:
        source, target = target, source
    name, head = block_site(site, row.layer), getattr(row, "head", None)
    anatomy, position = anatomy_of(model), getattr(row, "position", None)
    value = read_sites(anatomy, [name], lambda: model(source))[name]
    value = value if head is None else value[:, :, head]
    value = value if position is None else value[:, position]
    with lt.patch(anatomy, name, value, position=position, head=head):
        return model(target).logits[0, -1]


def assert_equals_oracle(model, site, clean=CLEAN, corrupt=CORRUPT, **options):
    result = lt.sweep(model, clean, corrupt, answers=ANSWERS, site=site, details=True, **options)
    rows = result.patching_pairs
    rows = rows.iloc[:: 1 + len(rows) // 30]
    noise = options.get("direction") == "noise"
    expected = []
    for row in rows.itertuples():
        logits = oracle(model, row, site, clean, corrupt, noise=noise)
        expected.append(float(logits[ANSWERS[row.pair][0]] - logits[ANSWERS[row.pair][1]]))
    np.testing.assert_allclose(rows.patched, expected, atol=1e-4)
    assert rows.effect.abs().max() > 0.01
    return result


@pytest.mark.parametrize("family", REPLAYED)
def test_replay_equals_the_plain_forward(family):
    model = tiny_model(family)
    for site in ("resid_pre", "head", "mlp_out"):
        assert assert_equals_oracle(model, site).manifest["engine"] == "replay"
    assert count_hooks(model) == 0
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mistral", {"sliding_window": 3}, "window of 3"),
        ("mamba", {}, "keys and values"),
        ("bloom", {}, "keys and values"),
        ("mpt", {}, "differ from an ordinary forward"),
    ],
)
def test_it_falls_back_and_says_so(family, settings, cause):
    with pytest.warns(lt.LenstapWarning, match=cause):
        result = assert_equals_oracle(tiny_model(family, **settings), "resid_pre")
    assert result.manifest["engine"] == "hooked"
    assert cause in result.caveats[0]


def neo(window):
    kinds = [[["global", "local"], 1]]
    return tiny_model("gpt_neo", window_size=window, num_hidden_layers=2, attention_types=kinds)


def test_cells_that_share_a_row_stay_inside_gpt_neos_window():
    prompts = [random_tokens(3, 12, seed=seed).tolist() for seed in (0, 1)]
    assert assert_equals_oracle(neo(23), "resid_pre", *prompts).manifest["engine"] == "replay"
    with pytest.warns(lt.LenstapWarning, match="under twice the longest prompt"):
        assert_equals_oracle(neo(22), "resid_pre", *prompts)


def test_a_metric_that_is_not_finite_is_not_called_a_missing_gap(tmp_path):
    with pytest.warns(lt.LenstapWarning, match="not finite"):
        result = lt.sweep(
            tiny_model(),
            CLEAN,
            CORRUPT,
            metric=lambda logits, pair: logits[:, 1] * torch.nan,
            details=True,
        )
    assert "same mean" not in " ".join(result.caveats)
    assert "not finite on some prompts" in lt.save(result, tmp_path).read_text()


@pytest.mark.parametrize("swapped", [False, True])
def test_a_gap_that_may_be_zero_is_named(swapped):
    answers = [ANSWERS[0]] * 6 + [ANSWERS[0][:: -1 if swapped else 1]] * 5
    result = lt.sweep(tiny_model(), CLEAN[:1] * 11, CORRUPT[:1] * 11, answers=answers, details=True)
    assert any("includes zero" in caveat for caveat in result.caveats) == swapped


def test_soft_capped_logits():
    assert_equals_oracle(tiny_model("gemma2", final_logit_softcapping=1.5), "resid_pre")


def test_the_self_check_catches_a_wrong_replay(monkeypatch):
    right = packing.Slots.mask
    monkeypatch.setattr(packing.Slots, "mask", lambda *args: torch.zeros_like(right(*args)))
    with pytest.warns(lt.LenstapWarning, match="differ from an ordinary forward"):
        assert_equals_oracle(tiny_model("llama"), "resid_pre")


@pytest.mark.parametrize(
    ("site", "options"),
    [
        ("resid_post", {}),
        ("attn_out", {"direction": "noise"}),
        ("attn_out", {"by_position": False}),
        ("head", {"by_position": True}),
        ("resid_pre", {"align": "end"}),
        ("resid_pre", {"memory_mb": 0.01}),
        ("head", {"fast": False}),
    ],
)
def test_options(site, options):
    assert_equals_oracle(tiny_model("llama"), site, **options)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_counterbalanced_prompts(direction):
    clean = [CLEAN[0], CORRUPT[0], [9, 8, 7, 6, 5, 10]]
    corrupt = [*clean[1:], clean[0]]
    assert_equals_oracle(tiny_model(), "resid_pre", clean, corrupt, direction=direction)


def test_prompts_of_unequal_length_align_at_the_end():
    corrupt = [[3, *CORRUPT[0]], CORRUPT[1][1:], CORRUPT[2]]
    with pytest.warns(lt.LenstapWarning, match="pair 1 have 6 and 7 tokens"):
        result = assert_equals_oracle(tiny_model(), "resid_pre", CLEAN, corrupt)
    counts = result.patching.query("layer == 0").set_index("position").n
    assert counts.to_dict() == {-7: 1, -6: 2, -5: 2, -4: 2, -3: 3, -2: 3, -1: 3}


def test_recovery_is_a_ratio_of_means_within_its_interval():
    result = lt.sweep(tiny_model(), CLEAN, CORRUPT, answers=ANSWERS, details=True)
    means = result.patching_pairs.groupby(["layer", "position"]).mean(numeric_only=True)
    table = result.patching
    expected = (means.patched - means.corrupt) / (means.clean - means.corrupt)
    np.testing.assert_allclose(table.recovery, expected, atol=1e-9)
    shared = table[table.n == 3]
    assert ((shared.low <= shared.effect) & (shared.effect <= shared.high)).all()
    assert (shared.high > shared.low).any()
    assert table[table.n == 1].low.isna().all()


def test_kl_and_the_users_own_metric():
    model = tiny_model()
    kl = lt.sweep(model, CLEAN, CORRUPT, metric="kl", layers=[1], details=True).patching_pairs
    own = lt.sweep(
        model,
        CLEAN,
        CORRUPT,
        metric=lambda logits, pair: logits.softmax(-1).amax(-1) + pair,
        layers=[1],
        details=True,
    ).patching_pairs
    for row, own_value in zip(kl.itertuples(), own.patched, strict=True):
        patched = oracle(model, row, "resid_pre").softmax(-1)
        clean = model(torch.tensor([CLEAN[row.pair]])).logits[0, -1].softmax(-1).detach()
        assert row.patched == pytest.approx(float(clean @ (clean / patched).log()), abs=1e-4)
        assert own_value == pytest.approx(float(patched.max()) + row.pair, abs=1e-5)


@pytest.mark.parametrize("site", ["resid_pre", "head", "mlp_out"])
def test_attribution_is_the_limit_of_small_exact_patches(site):
    model = tiny_model("llama").requires_grad_(site == "head")
    table = model.get_input_embeddings().weight.data
    table[70] = table[7] + 0.002 * table[70]
    arguments = (model, CLEAN[:1], CORRUPT[:1])
    exact = lt.sweep(*arguments, answers=ANSWERS[0], site=site).effect
    estimate = lt.sweep(*arguments, answers=ANSWERS[0], site=site, method="attribution").effect
    np.testing.assert_allclose(estimate, exact, atol=0.03 * exact.abs().max())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_a_bridge_gives_the_plain_models_table(family, tmp_path):
    bridge = tiny_bridge(tmp_path, family)
    for site in ("resid_pre", "head", "attn_out", "mlp_out"):
        plain = lt.sweep(tiny_model(family), CLEAN, CORRUPT, answers=ANSWERS, site=site)
        bridged = lt.sweep(bridge, CLEAN, CORRUPT, answers=ANSWERS, site=site)
        np.testing.assert_allclose(bridged.patched, plain.patched, atol=1e-4)


def test_a_training_model_is_left_as_it_was():
    model = tiny_model()
    expected = lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS)
    model.train()
    state = torch.get_rng_state()
    pd.testing.assert_frame_equal(lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS), expected)
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)


def test_it_resumes_after_an_interruption(tmp_path):
    model = tiny_model()
    forward = model.transformer.ln_f.forward
    run = lambda **options: lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, **options)  # noqa: E731
    expected = run()

    def interrupt(*_, **__):
        if list(tmp_path.rglob("*.npz")):
            raise KeyboardInterrupt
        return forward(*_, **__)

    model.transformer.ln_f.forward = interrupt
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path)
    del model.transformer.ln_f.forward
    assert count_hooks(model) == 0
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.npz")}
    pd.testing.assert_frame_equal(run(checkpoint=tmp_path), expected)
    assert saved == {path: path.stat().st_mtime_ns for path in saved}

    next(iter(saved)).write_bytes(b"torn")
    with pytest.warns(lt.LenstapWarning, match="damaged"):
        pd.testing.assert_frame_equal(run(checkpoint=tmp_path), expected)
    model.transformer.h[1].mlp.c_fc.weight.data *= 2
    pd.testing.assert_frame_equal(run(checkpoint=tmp_path), run())


def test_a_checkpoint_tells_two_lambdas_apart(tmp_path):
    first, second = (
        lt.sweep(tiny_model(), CLEAN, CORRUPT, metric=metric, checkpoint=tmp_path)
        for metric in (lambda logits, _: logits[:, 1], lambda logits, _: logits[:, 2])
    )
    assert not np.allclose(first.patched, second.patched)


def test_texts_and_bos(tokenizer):
    model, texts = tiny_model(), ("The suitcase felt light", "The color felt light")
    options = {"answers": (" bank", " lead"), "tokenizer": tokenizer}
    plain, prefixed = (lt.sweep(model, *texts, bos=bos, **options) for bos in (None, True))
    assert (plain.attrs["bos"], prefixed.attrs["bos"]) == (False, True)
    assert list(prefixed.token[:3]) == ["<|endoftext|>", *plain.token[:2]]


def test_no_gap_leaves_recovery_empty():
    with pytest.warns(lt.LenstapWarning, match="same mean metric"):
        assert lt.sweep(tiny_model(), CLEAN, CLEAN, answers=ANSWERS).recovery.isna().all()


def test_low_precision_is_named_when_it_swamps_the_gap():
    model = tiny_model()
    table = model.get_input_embeddings().weight.data
    table[70] = table[7] + 0.02 * table[70]
    with warnings.catch_warnings():
        warnings.simplefilter("error", lt.LenstapWarning)
        lt.sweep(model, CLEAN[0], CORRUPT[0], answers=ANSWERS[0])
    with pytest.warns(lt.LenstapWarning, match="In bfloat16"):
        lt.sweep(model.bfloat16(), CLEAN[0], CORRUPT[0], answers=ANSWERS[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"corrupt": CORRUPT[:2]}, "3 clean prompts and 2"),
        ({"answers": None}, "needs answers"),
        ({"answers": ANSWERS[:2]}, "2 answers for 3"),
        ({"answers": [([], " bank")] * 3}, "empty set"),
        ({"corrupt": None}, "needs corrupt prompts"),
        ({"ablate": "zero", "direction": "denoise"}, "cannot denoise"),
        ({"subspace": torch.ones(5)}, r"\[rank, 32\]"),
        ({"subspace": {(0, 0): torch.ones(32)}}, "no entry for the cell"),
        ({"heads": [0]}, "a site that has heads"),
        ({"site": "head", "heads": [4]}, "heads must be from 0 to 3"),
        ({"neurons": [0]}, 'needs site="neurons"'),
        ({"positions": [2, 7]}, "positions must be from 0 to 6"),
        ({"positions": "subject"}, "no span is called 'subject'"),
        ({"clean": [{"a": prompt} for prompt in CLEAN]}, "must name the same spans"),
        ({"site": "pattern", "corrupt": [[1], [2], [3]], "align": "end"}, "same number of tokens"),
        ({"clean": [[5], [], [6]]}, "clean prompt 2 is empty"),
        ({"clean": [[5], [9999], [6]]}, "outside the model's"),
        ({"clean": random_tokens(3, 200)}, "context length"),
        ({"site": "resid"}, "unknown site"),
        ({"layers": [3]}, "0 to 2"),
        ({"metric": lambda logits, pair: logits.mean()}, "one value for each"),
    ],
)
def test_bad_input_names_the_cause(options, cause, tokenizer):
    arguments = {"clean": CLEAN, "corrupt": CORRUPT, "answers": ANSWERS} | options
    with pytest.raises(lt.InputError, match=cause):
        lt.sweep(tiny_model(), tokenizer=tokenizer, **arguments)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{}, {"site": "head"}, {"method": "attribution"}, {"metric": "kl"}]
)
def test_cuda_gives_the_cpus_table(options):
    on_cpu, on_gpu = (
        lt.sweep(tiny_model("llama").to(device), CLEAN, CORRUPT, answers=ANSWERS, **options)
        for device in ("cpu", "cuda")
    )
    assert on_gpu.attrs["engine"] == on_cpu.attrs["engine"]
    np.testing.assert_allclose(on_gpu.patched, on_cpu.patched, atol=1e-3)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("site", "matrix"),
    [
        ("resid_pre", "resid_pre_layer_by_position"),
        ("head", "head_out_all_positions_layer_by_head"),
        *((site, site) for site in ("q", "k", "v", "pattern")),
    ],
)
def test_the_published_ioi_matrices(site, matrix):
    reference = json.loads(shared_data("ioi-gpt2-small/reference.json").read_text())
    by_head = json.loads(shared_data("ioi-gpt2-small/qkv_patching.json").read_text())
    expected = np.array((reference | by_head["heads_layer_by_head"])[matrix])
    # The four further grids are held at blocks that have known heads, to keep the suite short.
    layers = [8, 9, 11] if site == matrix else range(12)
    table = lt.sweep(
        lt.load_model("openai-community/gpt2"),
        reference["clean_prompts"],
        reference["corrupt_prompts"],
        answers=reference["answers_correct_incorrect"],
        site=site,
        layers=layers,
        bos=True,
    )
    assert table.attrs["engine"] == "replay"
    np.testing.assert_allclose(table.recovery, expected[layers].ravel(), atol=1e-4, rtol=0)


@pytest.mark.pretrained
def test_a_model_that_magnifies_rounding_stays_on_the_fast_path():
    model = lt.load_model("EleutherAI/pythia-70m")
    texts = [context.text + " in" for context in read_contexts("builtin:light-causal")]
    for text in sorted(texts, key=len)[-8:]:
        table = lt.sweep(model, text, text.replace("light", "dark"), metric="kl", layers=[5])
        assert table.attrs["engine"] == "replay"


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizers_padding_is_removed(side):
    def encoded(prompts):
        def padded(rows):
            tensors = [torch.tensor(row) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)

        masks = [[1] * len(prompt) for prompt in prompts]
        return BatchEncoding({"input_ids": padded(prompts), "attention_mask": padded(masks)})

    model = tiny_model()
    pd.testing.assert_frame_equal(
        lt.sweep(model, encoded(CLEAN), encoded(CORRUPT), answers=ANSWERS),
        lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS),
    )


@pytest.mark.parametrize(
    ("clean", "cause"),
    [
        ({"attention_mask": CLEAN}, "clean has no input_ids"),
        ({"input_ids": CLEAN, "attention_mask": [1, 1, 1]}, "shaped as its input_ids"),
    ],
)
def test_a_malformed_encoding_is_refused(clean, cause):
    with pytest.raises(lt.InputError, match=cause):
        lt.sweep(tiny_model(), clean, CORRUPT, answers=ANSWERS)


@pytest.mark.parametrize("options", [{}, {"fast": False}, {"method": "attribution"}])
def test_activations_are_freed_without_the_garbage_collector(options):
    def activations():
        return sum(type(held) is torch.Tensor and held.ndim >= 3 for held in gc.get_objects())

    model = tiny_model()
    gc.collect()
    gc.disable()
    try:
        before = activations()
        lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, **options)
        assert activations() == before
    finally:
        gc.enable()
