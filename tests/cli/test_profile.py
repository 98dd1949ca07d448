import json
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

import lenstap as lt
from lenstap.cli.main import main
from tests.models import WIDTH, tiny_model
from tests.profiling import MIB, leak, nbytes, out_of_memory, profiled, train


def profile(model, out, *flags):
    return CliRunner().invoke(main, ["profile", "--model", str(model), "--out", str(out), *flags])


def test_profile_writes_tables_figures_and_a_trace(model_folder, tmp_path):
    result = profile(model_folder, tmp_path, "--device", "cpu", "--checkpointing", "--sublayers")
    assert result.exit_code == 0, result.output
    assert "Memory on cpu peaks at" in result.output
    table = pd.read_csv(tmp_path / "memory.csv")
    assert table.parameter_bytes.sum() == nbytes(tiny_model().parameters())
    assert {"forward", "recompute", "backward", "optimizer"} <= set(table.phase)
    assert {path.stem for path in tmp_path.glob("*.png")} == {"memory_layers", "memory_timeline"}

    events = json.loads((tmp_path / "memory_trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert "blocks.1.mlp recompute" in {event["name"] for event in slices}
    assert all(a["ts"] + a["dur"] == b["ts"] and a["dur"] > 0 for a, b in pairwise(slices))
    highest = max(event["args"]["bytes"] for event in events if event["ph"] == "C")
    assert highest == pd.read_csv(tmp_path / "totals.csv").peak_bytes[0]


def test_an_estimate_for_one_tensor_parallel_rank(tmp_path):
    (config := tiny_model("llama", num_hidden_layers=1).config).save_pretrained(tmp_path)
    out, flags = tmp_path / "out", ("--tensor-parallel", "2")
    assert "goes with --estimate" in profile(tmp_path, out, *flags).stderr
    assert profile(tmp_path, out, "--estimate", *flags).exit_code == 0
    share, whole = (lt.estimate_memory(config, tensor_parallel=n).peak_bytes for n in (2, 1))
    assert pd.read_csv(out / "totals.csv").peak_bytes[0] == share < whole


def test_estimate_needs_only_the_config(model_folder, tmp_path):
    config = tmp_path / "config.json"
    config.write_text((Path(model_folder) / "config.json").read_text())
    result = profile(
        config, tmp_path / "out", "--estimate", "--card", "1GiB", "--mode", "inference"
    )
    assert result.exit_code == 0, result.output
    largest = lt.estimate_memory(config, card="1GiB", mode="inference").largest_batch
    assert f"is {largest} × 128 tokens" in " ".join(result.output.split())
    assert set(pd.read_csv(tmp_path / "out" / "memory.csv").source) == {"estimate"}
    flags = ("--estimate", "--card", "1GiB", "--mode", "inference", "--device", "cpu")
    assert "for a different device" in profile(config, tmp_path / "out", *flags).stderr


def test_lora_and_frozen_layers_from_the_command(model_folder, tmp_path):
    flags = ("--lora", "2", "--lora-targets", "c_fc, c_attn", "--freeze", "blocks.[01]")
    result = profile(model_folder, tmp_path, "--estimate", *flags)
    assert result.exit_code == 0, result.output
    assert "with LoRA of rank 2" in " ".join(result.output.split())
    gradients = pd.read_csv(tmp_path / "memory.csv").query("gradient_bytes > 0")
    numbers = 2 * (WIDTH + 4 * WIDTH) + 2 * (WIDTH + 3 * WIDTH)
    assert dict(zip(gradients.layer, gradients.gradient_bytes, strict=True)) == {
        "blocks.2": 4 * numbers
    }


def test_running_out_of_memory_still_gives_the_report(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(GPT2MLP, "forward", out_of_memory)
    result = profile(model_folder, tmp_path, "--device", "cpu")
    assert result.exit_code == 1
    assert "failed in blocks.0 (forward)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--card", "24GiB"], "goes with --estimate"),
        (["--estimate", "--card", "big"], "with its unit"),
        (["--length", "999"], "context of 128"),
        (["--mode", "generate", "--checkpointing"], "applies to mode"),
    ],
)
def test_bad_flags_write_nothing(flags, message, model_folder, tmp_path):
    result = profile(model_folder, tmp_path / "out", *flags)
    assert result.exit_code == 2
    assert message in " ".join(result.output.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:memory allocated in")
def test_a_profile_from_python_saves_with_its_leak(tmp_path):
    model = tiny_model()
    model.transformer.h[1].register_forward_hook(leak(MIB))
    memory = profiled(model, lambda model: train(model, steps=5))
    assert "in blocks.1 (by 4 MiB)" in lt.save(memory.result(), tmp_path).read_text()
    memory.save_trace(tmp_path / "new" / "trace.json")
    assert json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
