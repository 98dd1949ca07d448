from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, BertConfig, LlamaConfig, Phi3Config, Qwen3MoeConfig

import lenstap as lt
from lenstap.core.units import format_size, parse_size
from lenstap.instrument.memory.estimate import largest_batch
from lenstap.instrument.memory.workload import Workload
from lenstap.studies.profiling import profile_steps
from tests.models import CONTEXT, tiny_model
from tests.profiling import nbytes

DEFAULTS = {"batch": 4, "length": 64, "mode": "train", "optimizer": "adamw"}
DEFAULTS |= {"checkpointing": False, "autocast": None}


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("gpt2", "float32", {}),
        ("gemma3_text", "float32", {"mode": "inference"}),
        ("gpt2", "float32", {"checkpointing": True, "optimizer": "sgd"}),
        ("gpt_neox", "float32", {"autocast": "bfloat16", "optimizer": "fused-adamw"}),
        ("llama", "bfloat16", {"lora": 4, "lora_targets": "all-linear"}),
        ("gpt2", "float32", {"freeze": ["embedding", "blocks.0"]}),
        ("bert", "float32", {}),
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


SMALL = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}


def assert_as_measured(estimate, config, settings):
    model, work = AutoModelForCausalLM.from_config(config), Workload(**settings)
    measured = profile_steps(model, work, steps=2, sublayers=False, seed=0, progress=False)
    assert estimate.peak_bytes == pytest.approx(measured.totals.peak_bytes[0], rel=0.02)
    for column in ("saved_bytes", "gradient_bytes"):
        expected = measured.memory[column].sum()
        assert estimate.memory[column].sum() == pytest.approx(expected, rel=0.02)


def test_grouped_queries_in_float32_hold_every_score_on_a_gpu():
    config, settings = LlamaConfig(**SMALL), DEFAULTS | {"length": 256}
    estimate, scores = lt.estimate_memory(config, **settings), 4 * 4 * 256 * 256 * 4
    with sdpa_kernel(SDPBackend.MATH):
        assert_as_measured(estimate, config, settings)
    assert estimate.memory.saved_bytes.max() > scores and "math kernel" in estimate.caveats[-1]
    for fused in (
        lt.estimate_memory(config, **settings, dtype="bfloat16"),
        lt.estimate_memory(config, **settings | {"autocast": "bfloat16"}),
        lt.estimate_memory(LlamaConfig(**SMALL | {"num_key_value_heads": 4}), **settings),
    ):
        assert fused.memory.saved_bytes.max() < scores and len(fused.caveats) == 1


@pytest.mark.parametrize("checkpointing", [False, True])
def test_experts_are_estimated_in_float32(checkpointing):
    config = Qwen3MoeConfig(**SMALL, **EXPERTS)
    settings = DEFAULTS | {"checkpointing": checkpointing}
    assert_as_measured(lt.estimate_memory(config, device="cpu", **settings), config, settings)


@pytest.mark.parametrize(
    ("config", "split", "whole", "cached_heads"),
    [
        # The table and the head (51 of 101 rows each), attention, the MLP; and then the norms.
        (LlamaConfig(**SMALL, tie_word_embeddings=True), 51 + 48 + 96, 3 * 32, 1),
        (Phi3Config(**SMALL), 2 * 51 + 48 + 96, 3 * 32, 2),  # It gathers its heads.
        (Qwen3MoeConfig(**SMALL, **EXPERTS), 2 * 51 + 48 + 4 * 72, 3 * 32 + 2 * 8 + 4 * 32, 1),
    ],
)
def test_one_of_two_ranks_holds_its_share(config, split, whole, cached_heads):
    if not {"embedding_rowwise"} <= set(AutoModelForCausalLM.from_config(config).tp_plan.values()):
        split += 50  # Some releases of transformers leave an untied table whole.
    table = lt.estimate_memory(config, tensor_parallel=2, length=8).memory
    assert table.parameter_bytes.sum() == table.gradient_bytes.sum() == 4 * (32 * split + whole)
    table = lt.estimate_memory(config, tensor_parallel=2, length=8, mode="inference").memory
    assert table.kv_cache_bytes.sum() == 4 * 2 * 8 * 8 * cached_heads
    assert table.query("layer == 'head'").retained_bytes.sum() == 4 * 8 * 101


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


def test_an_estimate_leaves_another_threads_work_alone():
    model, positions, seen = tiny_model("llama"), torch.tensor([[0, 1, 2, 0, 1, 2]]), []

    def work():
        packed = model(positions + 5, position_ids=positions, use_cache=False).logits
        return packed, torch.nn.init.ones_(torch.zeros(2)), torch.rand(2)

    def meanwhile(module, *_):
        if not seen:
            seen.append(None)
            with ThreadPoolExecutor(1) as thread:
                seen.append(thread.submit(work).result())

    torch.manual_seed(0)
    expected = work(), torch.rand(2)
    for register in (
        torch.nn.modules.module.register_module_module_registration_hook,
        torch.nn.modules.module.register_module_forward_pre_hook,
    ):
        seen.clear()
        torch.manual_seed(0)
        with register(meanwhile):
            lt.estimate_memory(model.config, length=8, mode="inference")
        torch.testing.assert_close((seen[1], torch.rand(2)), expected)


def test_lora_on_a_7b_model_trains_the_published_number_of_weights():
    estimate = lt.estimate_memory(LlamaConfig(num_hidden_layers=2), dtype="bfloat16", lora=8)
    # peft reports 4,194,304 for all 32 blocks, and keeps them in float32. Adam holds two moments.
    trained = 4_194_304 // 16 * 4
    assert estimate.memory.gradient_bytes.sum() == trained
    assert estimate.memory.optimizer_bytes.sum() == pytest.approx(2 * trained, abs=100)


def test_freezing_by_layer_or_by_name_spares_gradients_and_saved_tensors():
    model = tiny_model("llama", num_hidden_layers=2)
    freeze = ["embedding", "blocks.0", "blocks.1.attn", "*norm.weight"]
    table = lt.estimate_memory(model.config, freeze=freeze).memory
    trained = [*model.model.layers[1].mlp.parameters(), model.lm_head.weight]
    assert table.gradient_bytes.sum() == nbytes(trained)
    assert table.query("layer == 'blocks.0'").saved_bytes.tolist() == [0]


def test_an_adapter_folder_trains_its_adapter_whether_measured_or_estimated(model_folder, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True)
    tuned = peft.get_peft_model(lt.load_model(model_folder, device="cpu"), settings)
    tuned.save_pretrained(tmp_path)
    trained = nbytes(p for p in tuned.parameters() if p.requires_grad)
    loaded, work = lt.load_model(tmp_path, device="cpu"), Workload(**DEFAULTS)
    measured = profile_steps(loaded, work, steps=1, sublayers=False, seed=0, progress=False)
    for result in (measured, lt.estimate_memory(tmp_path)):
        assert result.memory.gradient_bytes.sum() == trained


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("gpt2", "ForSequenceClassification"),
        ("roberta", "ForTokenClassification"),
        ("llama", ""),
    ],
)
def test_the_estimate_has_the_head_that_was_saved(family, head):
    model = tiny_model(family, head=head, num_hidden_layers=1, num_labels=1 + (family != "gpt2"))
    model.config.architectures = [type(model).__name__]
    table = lt.estimate_memory(model.config, batch=2, length=8).memory
    assert table.parameter_bytes.sum() == table.gradient_bytes.sum() == nbytes(model.parameters())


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
        ({"model": BertConfig(), "mode": "generate"}, "does not generate"),
        ({"lora": 0}, "lora must be"),
        ({"lora_targets": "c_attn"}, "goes with lora"),
        ({"lora": 2, "lora_targets": ["c_attn", "q_prj"]}, "'q_prj' ends the name of no module"),
        ({"lora": 2, "lora_targets": "mlp"}, "cannot add LoRA"),
        ({"freeze": "blocks.7"}, "matches no layer"),
        ({"freeze": [3]}, "a list of names"),
        ({"freeze": "*"}, "every weight is frozen"),
        ({"tensor_parallel": 0}, "tensor_parallel must be"),
        ({"tensor_parallel": 2}, "no tensor-parallel plan for gpt2"),
        ({"tensor_parallel": 4, "model": LlamaConfig(**SMALL)}, "does not divide the 2 key"),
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
