"""Sweeps of models that are patched, classify, read both ways, or live on another device."""

import numpy as np
import pandas as pd
import peft
import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import evaluating
from lenstap.interventions.engine.edits import Edits
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.execution import Execution
from lenstap.interventions.sweeps.tracing import causal_trace
from tests.interventions.test_sweep import ANSWERS, CLEAN, CORRUPT
from tests.models import WIDTH, random_tokens, tiny_adapted, tiny_model, tiny_wordpiece

pytestmark = pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")


@torch.no_grad()
def with_each_token_swapped(metric, clean, corrupt):
    """A patch before block 0 swaps one token."""
    mixed = ([*corrupt[:at], clean[at], *corrupt[at + 1 :]] for at in range(len(clean)))
    return [float(metric(torch.tensor([prompt]))) for prompt in mixed]


@pytest.mark.parametrize("position", [0, 2, 7, -2, None, "each slot", "plain hook"])
def test_a_sweep_inside_a_patch(position):
    model, push = tiny_model("llama"), torch.randn(9, WIDTH, generator=torch.Generator())
    clean, corrupt = (random_tokens(1, 9, seed=seed)[0].tolist() for seed in (0, 1))
    if position == "plain hook":
        at = (torch.arange(9) == 3)[:, None]
        block = model.model.layers[1].register_forward_hook(
            lambda _, __, out: out + (at * push)[: out.shape[1]] if out.shape[1] <= 9 else out
        )
    elif position == "each slot":
        block = lt.patch(model, 2, lambda state: state + push)
    else:
        block = lt.patch(model, 2, lambda state: state + push[0], position=position)
    with block:
        table = lt.sweep(model, clean, corrupt, answers=(1, 2))
        gap = lambda tokens: -model(tokens).logits[0, -1, 1:3].diff()  # noqa: E731
        expected = with_each_token_swapped(gap, clean, corrupt)
    np.testing.assert_allclose(table.patched[table.layer == 0], expected, atol=1e-4)
    assert position is not None or table.attrs["engine"] == "replay"


@pytest.mark.parametrize("metric", ["logit_diff", "kl"])
def test_attribution_works_in_inference_mode(metric):
    model, options = tiny_model(), {"answers": ANSWERS, "method": "attribution", "metric": metric}
    expected = lt.sweep(model, CLEAN, CORRUPT, **options)
    with torch.inference_mode():
        pd.testing.assert_frame_equal(lt.sweep(model, CLEAN, CORRUPT, **options), expected)


@pytest.mark.parametrize("family", ["llama", "bert", "distilbert"])
def test_a_classifier_is_swept_on_its_classes(family, tmp_path):
    model = tiny_model(family, head="ForSequenceClassification", pad_token_id=0, num_labels=3)
    options = {"layers": [0], "details": True, "checkpoint": tmp_path}
    by_name = lt.sweep(model, CLEAN, CORRUPT, answers=("LABEL_1", 2), **options)
    by_function = lt.sweep(model, CLEAN, CORRUPT, metric=lambda x, _: x[:, 1] - x[:, 2], **options)
    gap = lambda tokens: -model(tokens).logits[0, 1:].diff()  # noqa: E731
    for pair in range(3):
        expected = with_each_token_swapped(gap, CLEAN[pair], CORRUPT[pair])
        for result in (by_name, by_function):
            found = result.patching_pairs.query(f"pair == {pair}").patched
            np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(lt.InputError, match="one of the classes"):
        lt.sweep(model, CLEAN, CORRUPT, answers=(1, 3))


def test_an_encoder_is_read_at_its_mask_and_patched_before_the_change():
    model, tokenizer = tiny_model("bert"), tiny_wordpiece()
    clean, corrupt = ([20, tokenizer.mask_token_id, 21, last] for last in (22, 23))
    table = lt.sweep(model, clean, corrupt, answers=(30, 31), tokenizer=tokenizer, layers=[1])
    block, kept = model.bert.encoder.layer[1], []
    with torch.no_grad():
        with block.register_forward_pre_hook(lambda _, args: kept.append(args[0])):
            model(torch.tensor([clean]))
        for at in range(4):

            def write(_, args, at=at):
                args[0][:, at] = kept[0][:, at]

            with block.register_forward_pre_hook(write):
                expected = -model(torch.tensor([corrupt])).logits[0, 1, 30:32].diff()
            assert table.patched[at] == pytest.approx(float(expected), abs=1e-4)
    assert table.effect.abs().min() > 1e-4
    with pytest.raises(lt.InputError, match="exactly one mask token"):
        lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, tokenizer=tokenizer)


@pytest.mark.parametrize("kind", ["hand-written", "offloaded"])
def test_other_models_are_swept(kind):
    if kind == "offloaded":
        from accelerate import cpu_offload

        model = cpu_offload(tiny_model("llama"), execution_device=torch.device("cpu"))
        forward = lambda tokens: tiny_model("llama")(tokens).logits  # noqa: E731
    else:
        model = tiny_adapted()
        forward = model.module
    rows = lt.sweep(model, CLEAN, CORRUPT, answers=(1, 2), layers=[0], details=True).patching_pairs

    def gap(tokens):
        logits = forward(tokens)
        return -(logits if torch.is_tensor(logits) else logits[0])[0, -1, 1:3].diff()

    expected = with_each_token_swapped(gap, CLEAN[1], CORRUPT[1])
    np.testing.assert_allclose(rows.query("pair == 1").patched, expected, atol=1e-4)


def test_a_checkpoint_knows_adapters_patches_and_single_neurons(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model, seen = peft.get_peft_model(tiny_model("llama"), config).eval(), []

    def check():
        fresh, kept = (
            lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, layers=[1], checkpoint=folder).patched
            for folder in (None, tmp_path)
        )
        np.testing.assert_array_equal(kept, fresh)
        assert not any(np.allclose(fresh, earlier) for earlier in seen)
        seen.append(fresh)

    check()
    with model.disable_adapter():
        check()
    with lt.patch(model, "blocks.0.attn.hook_z", torch.zeros_like, head=1):
        check()
    mlp = model.base_model.model.model.layers[0].mlp
    with mlp.register_forward_hook(lambda _, __, output: output / 2):
        check()
    mlp.down_proj.weight.data[:, 1] = 0
    check()


def test_ranks_share_the_units_and_each_gets_the_whole_table(monkeypatch):
    from lenstap.core import ranks

    model, shares, other_plan = tiny_model(), [], None
    run = lambda **how: lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, fast=False, **how)  # noqa: E731
    expected = run()

    def gather(share):
        if isinstance(share, tuple):
            return [share, other_plan or share]
        shares.append(share)
        if len(shares) == 1:  # Rank 1 takes its turn while rank 0 waits for it.
            monkeypatch.setattr(ranks, "rank", lambda: 1)
            pd.testing.assert_frame_equal(run(split_ranks=True), expected)
        return shares

    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    monkeypatch.setattr(ranks, "gather", gather)
    pd.testing.assert_frame_equal(run(split_ranks=True), expected)
    assert [list(share) for share in shares] == [[0, 2], [1]]
    other_plan = "another", []
    with pytest.raises(lt.InputError, match="different work"):
        run(split_ranks=True)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options",
    [
        {"site": "pattern", "ablate": "mean"},
        {"site": "k", "answers": [([[30, 31]], [32, 33])] * 3, "metric": "prob_diff"},
        {"site": "mlp_out", "trace": True, "window": 2},
    ],
)
def test_cuda_gives_the_cpus_values(options):
    options = {"answers": ANSWERS, "layers": [1]} | options

    def run(device, trace=False, **options):
        model = tiny_model("llama").to(device)
        if not trace:
            return lt.sweep(model, CLEAN, CORRUPT, **options)
        facts = [{"subject": prompt[:2], "rest": prompt[2:]} for prompt in CLEAN]
        return causal_trace(model, facts, samples=2, **options | {"answers": 30})

    on_cpu, on_gpu = (run(device, **options) for device in ("cpu", "cuda"))
    assert on_gpu.attrs["engine"] == "replay"
    np.testing.assert_allclose(on_gpu.effect, on_cpu.effect, atol=1e-3 * on_cpu.effect.abs().max())


@pytest.mark.cuda
def test_a_batch_waits_for_the_device_once_at_any_depth(stand_in):
    waits = []
    for depth in (2, 5):
        anatomy = Anatomy.of(tiny_model("llama", num_hidden_layers=depth).to("cuda"))
        with evaluating(anatomy):
            engine, site = Engine(anatomy, CLEAN), "blocks.0.hook_resid_pre"
            values = torch.ones(3, WIDTH, device="cuda")
            with stand_in.counting() as count:
                baseline = engine.record(CLEAN, [site])
                edits = Edits.one_each(torch.arange(3), torch.tensor([1, 2, 3]), values)
                assert len(list(engine.run(baseline, site, edits))) == 1
        assert engine.name == "replay"
        waits.append(count.waits)
    assert waits[0] == waits[1] <= 3, count.waits_at


@pytest.mark.cuda
def test_cuda_meets_few_shapes():
    def shapes(device):
        model, seen = tiny_model(num_hidden_layers=1).to(device), set()
        forward = model.transformer.h[0].attn.forward

        def noting(hidden, **inputs):
            seen.add((*hidden.shape, getattr(inputs["attention_mask"], "shape", None)))
            return forward(hidden, **inputs)

        model.transformer.h[0].attn.forward = noting
        anatomy, site = Anatomy.of(model), "blocks.0.hook_resid_pre"
        prompts = [list(range(1, length)) for length in range(10, 18)]
        with evaluating(anatomy):
            engine = Engine(anatomy, prompts)
            seen.clear()
            for prompt in prompts:
                position = torch.tensor([len(prompt) - 5, len(prompt) - 1])
                edits = Edits.one_each(position * 0, position, torch.ones(2, WIDTH, device=device))
                list(engine.run(engine.record([prompt], [site]), site, edits))
        return len(seen)

    assert shapes("cpu") == 16
    assert shapes("cuda") <= 3


@pytest.mark.cuda
def test_the_default_budget_follows_free_memory_and_is_kept_on_resuming(stand_in, tmp_path):
    def budget(free_mb, folder=None):
        stand_in.capacity = torch.cuda.memory_allocated() + free_mb * 2**20
        return Execution(checkpoint=folder).device_bytes(torch.device("cuda")) // 2**20

    assert [budget(free) for free in (3000, 40000)] == [1024, 16384]
    assert [budget(free, tmp_path) for free in (4100, 4000, 40000, 2000)] == [2048, 2048, 2048, 512]


def test_a_cell_whose_mask_would_not_fit_runs_the_ordinary_way():
    model, masks = tiny_model("llama"), []
    clean = torch.arange(1, 121)[None]
    corrupt = clean.index_fill(1, torch.tensor([0]), 200)
    options = {"answers": (30, 31), "positions": [1, 60, 115], "layers": [1]}
    expected = lt.sweep(model, clean, corrupt, **options)
    forward = model.model.forward

    def noting(*args, **kwargs):
        masks.extend([] if kwargs["attention_mask"] is None else [kwargs["attention_mask"]])
        return forward(*args, **kwargs)

    model.model.forward = noting
    table = lt.sweep(model, clean, corrupt, memory_mb=0.1, **options)
    assert 0 < max(mask.nbytes for mask in masks if mask.ndim == 4) < 0.1 * 2**20 / 4
    np.testing.assert_allclose(table.patched, expected.patched, atol=1e-4)


def test_a_few_cells_inside_a_patch_are_not_worth_a_trial_of_every_position():
    model = tiny_model()
    with lt.patch(model, 1, lambda state: state * 1.1):
        few = lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, positions=-1)
        every = lt.sweep(model, CLEAN, CORRUPT, answers=ANSWERS, align="end")
    assert (few.attrs["engine"], every.attrs["engine"]) == ("hooked", "replay")
    np.testing.assert_allclose(few.patched, every.query("position == -1").patched, atol=1e-4)
