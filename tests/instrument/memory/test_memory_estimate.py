import numpy as np
import pytest
import torch
from transformers import BertConfig, LlamaConfig

import lenstap as lt
from lenstap.core.units import format_size, parse_size
from lenstap.instrument.memory.estimate import largest_batch
from lenstap.instrument.memory.workload import Workload
from lenstap.studies.profiling import profile_steps
from tests.models import CONTEXT, tiny_model

DEFAULTS = {"batch": 4, "length": 64, "mode": "train", "optimizer": "adamw"}
DEFAULTS |= {"checkpointing": False, "autocast": None}


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("gpt2", "float32", {}),
        ("gpt2", "float32", {"checkpointing": True, "optimizer": "sgd"}),
        ("gpt_neox", "float32", {"autocast": "bfloat16", "optimizer": "fused-adamw"}),
        ("llama", "bfloat16", {}),
        ("llama", "float32", {"mode": "inference"}),
        ("qwen2", "float32", {"mode": "generate"}),
    ],
)
def test_the_estimate_agrees_with_the_measurement(family, dtype, settings):
    model, settings = tiny_model(family).to(getattr(torch, dtype)), DEFAULTS | settings
    estimate = lt.estimate_memory(model.config, dtype=dtype, device="cpu", **settings)
    work = Workload(**settings)
    measured = profile_steps(model, work, steps=2, sublayers=False, seed=0, progress=False)
    assert estimate.peak_bytes == pytest.approx(measured.totals.peak_bytes[0], rel=0.1)
    ours, theirs = (r.memory.set_index(["layer", "phase"]) for r in (estimate, measured))
    assert ours.parameter_bytes.sum() == theirs.parameter_bytes.sum()
    for column in (
        "gradient_bytes",
        "optimizer_bytes",
        "saved_bytes",
        "kv_cache_bytes",
        "peak_bytes",
    ):
        expected = theirs[column]["blocks.1"].to_dict()
        assert ours[column]["blocks.1"].to_dict() == pytest.approx(expected, rel=0.1)
    assert set(estimate.memory.source) == {"estimate"}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_on_a_gpu_attention_is_linear_in_length_even_with_dropout(checkpointing):
    def doubling(device):
        config, peaks = tiny_model(num_hidden_layers=1, vocab_size=8).config, []
        for length in (CONTEXT // 2, CONTEXT):
            table = lt.estimate_memory(
                config, length=length, device=device, checkpointing=checkpointing, optimizer="none"
            ).memory
            peaks.append(
                table.query("layer == 'blocks.0' and phase != 'backward'").peak_bytes.max()
            )
        return peaks[1] / peaks[0]

    assert doubling("cuda") == pytest.approx(2, rel=0.02)
    assert doubling("cpu") > 2.3


def test_the_largest_batch_fits_and_one_more_does_not():
    config = tiny_model(num_hidden_layers=1).config
    largest = lt.estimate_memory(config, card="50MiB", headroom=0.2).largest_batch
    fits, fails = (lt.estimate_memory(config, batch=largest + k).peak_bytes for k in (0, 1))
    assert fits <= 40 * 2**20 < fails
    assert lt.estimate_memory(config, card="1KiB").largest_batch == 0


def test_the_search_equals_trying_every_batch():
    rng = np.random.default_rng(0)
    for _ in range(300):
        levels, slopes = rng.integers(0, 3000, (5, 4)), rng.integers(1, 90, (5, 4))
        slopes[0] = 0
        room = int(rng.integers(2000, 9000))

        def highs(batch, levels=levels, slopes=slopes):
            return (levels + slopes * batch).max(axis=1)

        fitting = next(n for n in range(1, 10_000) if highs(n).max() > room) - 1
        assert largest_batch(highs, room, known=int(rng.integers(1, 200))) == fitting


def test_a_7b_config_needs_no_weights():
    rng = torch.get_rng_state()
    estimate = lt.estimate_memory(LlamaConfig(), length=2048, dtype="bfloat16", mode="generate")
    # Llama 2 7B has this many parameters, and 32 layers of keys and values that are 4096 wide.
    assert estimate.memory.parameter_bytes.sum() == 6_738_415_616 * 2
    assert estimate.memory.kv_cache_bytes.sum() == 32 * 2 * 2048 * 4096 * 2
    assert torch.equal(torch.get_rng_state(), rng)


def test_it_works_without_gradients_around_it_and_leaves_the_config_alone():
    config = tiny_model(num_hidden_layers=1).config
    before = config.to_json_string()
    with torch.no_grad():
        assert lt.estimate_memory(config, dtype=torch.bfloat16).memory.saved_bytes.sum() > 0
    assert config.to_json_string() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch": 0}, "batch must be"),
        ({"length": CONTEXT + 1}, "over .* context"),
        ({"mode": "eval"}, "mode must be"),
        ({"mode": "inference", "checkpointing": True}, "applies to mode 'train'"),
        ({"dtype": "int4"}, "dtype must be"),
        ({"card": "24"}, "with its unit"),
        ({"card": float("nan")}, "with its unit"),
        ({"headroom": 1}, "headroom"),
        ({"device": "tpu"}, "device must be"),
        ({"model": BertConfig()}, "both directions"),
        ({"model": 7}, "expected a hub name"),
        ({"model": LlamaConfig(quantization_config={"bits": 4})}, "quantised"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(lt.InputError, match=message):
        lt.estimate_memory(**{"model": tiny_model(num_hidden_layers=1).config} | settings)


def test_sizes_are_read_and_written_with_units():
    sizes = [parse_size("card", text) for text in ("24GiB", " 1.5 gb", "512MiB", 77)]
    assert sizes == [24 * 2**30, 1_500_000_000, 2**29, 77]
    assert [format_size(n) for n in (0, 1023, 1536, 2**30)] == ["0 B", "1023 B", "1.5 KiB", "1 GiB"]
