import itertools
import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from transformers import AutoTokenizer

import lenstap as lt
from lenstap.cli import request
from lenstap.cli.main import main
from lenstap.instrument.text.stream import TokenBatch
from tests.instrument.store.runs import assert_planted, store

TEXTS = [f"The {'light ' * (i % 9)}bank number {i} will lead" for i in range(24)]


def lenstap(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


@pytest.fixture
def capture(tmp_path, model_folder):
    """The command's arguments, but for --out."""
    (tmp_path / "corpus.txt").write_text("\n\n".join(TEXTS))
    return ["capture", tmp_path / "corpus.txt", "--model", model_folder, "--batch-tokens", 64]


def assert_same(first, second):
    a, b = lt.load(first), lt.load(second)
    pd.testing.assert_frame_equal(a.tokens.drop(columns="rank"), b.tokens.drop(columns="rank"))
    for state in a.stored_states:
        torch.testing.assert_close(a.states(state), b.states(state))
    tables = [pd.read_csv(folder / "identity.csv") for folder in (first, second)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-6)


def test_text_json_lines_and_parquet_give_one_run_with_its_report(capture, tmp_path):
    frame = pd.DataFrame({"body": TEXTS})
    frame.to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "c.parquet")
    printed = lenstap(*capture, "--states", "0,2-3,-1", "--out", tmp_path / "text")
    run = lt.load(tmp_path / "text")
    assert f"{len(run):,} tokens" in printed and run.stored_states == (0, 2, 3, 4)
    assert "<img" in (tmp_path / "text" / "report.html").read_text()
    assert json.loads((tmp_path / "text" / "manifest.json").read_text())["results"]
    for name in ("jsonl", "parquet"):
        rest = [*capture[2:], "--states", "0,2-4", "--column", "body", "--out", tmp_path / name]
        lenstap("capture", tmp_path / f"c.{name}", *rest)
        assert_same(tmp_path / "text", tmp_path / name)


def test_an_interrupted_overwrite_resumes_without_the_flag(capture, tmp_path, monkeypatch):
    calls, run = itertools.count(), TokenBatch.run

    def interrupt(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        run(*arguments)

    out = ["--out", tmp_path / "run"]
    lenstap(*capture, "--out", tmp_path / "whole")
    lenstap(*capture, "--store-dtype", "float16", *out)
    assert "store-dtype" in lenstap(*capture, *out, exit_code=2)
    assert "states must be" in lenstap(*capture, *out, "--overwrite", "--states", 9, exit_code=2)
    no_room = ["--overwrite", "--bos", "--length", 1]
    assert "at least 2" in lenstap(*capture, *out, *no_room, exit_code=2)
    assert lt.load(tmp_path / "run").states(0).dtype == torch.float16
    monkeypatch.setattr(TokenBatch, "run", interrupt)
    lenstap(*capture, *out, "--overwrite", exit_code=130)
    assert len(lt.load(tmp_path / "run").steps) == 2
    assert "already stored" in lenstap(*capture, *out)
    assert_same(tmp_path / "whole", tmp_path / "run")


def test_a_large_corpus_is_known_by_its_texts_and_not_by_its_date(capture, tmp_path, monkeypatch):
    monkeypatch.setattr(request, "_SMALL_BYTES", 1)
    command = [*capture, "--out", tmp_path / "run"]
    lenstap(*command)
    os.utime(tmp_path / "corpus.txt", (1, 1))
    assert "already stored" in lenstap(*command)
    (tmp_path / "corpus.txt").write_text("\n".join(TEXTS[1:]))
    assert "corpus was" in lenstap(*command, exit_code=2)
    assert lt.load(tmp_path / "run").tokens.text.nunique() == len(TEXTS)


def test_two_ranks_give_the_rows_and_probe_values_of_one(capture, tmp_path):
    lenstap(*capture, "--out", tmp_path / "one")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    local = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    script = tmp_path / "command.py"
    script.write_text("from lenstap.cli.main import main\nmain()\n")
    command = [*torchrun, *local, script, *capture, "--device", "cpu", "--out", tmp_path / "two"]
    subprocess.run(list(map(str, command)), check=True, timeout=240)
    run = lt.load(tmp_path / "two")
    assert set(run.tokens["rank"]) == {0, 1} and run.index_is_current
    assert_same(tmp_path / "one", tmp_path / "two")


def test_bad_input_is_reported_before_the_model_loads(capture, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("mine")
    absent = ["--model", tmp_path / "mine", "--out"]
    printed = lenstap("capture", tmp_path / "empty.txt", *absent, tmp_path / "out", exit_code=2)
    assert "empty.txt" in printed and not (tmp_path / "out").exists()
    for flags in ([], ["--overwrite"]):
        assert "notes.txt" in lenstap(*capture[:2], *absent, tmp_path / "mine", *flags, exit_code=2)
    assert "0,4-6" in lenstap(*capture, "--states", "6-4", exit_code=2)


def test_no_advice_or_flag_replaces_a_training_run(capture, tmp_path):
    store(tmp_path / "run", range(3))
    (tmp_path / "run" / "notes.txt").write_text("three days of training")
    for flags in ([], ["--overwrite"]):
        printed = lenstap(*capture, "--out", tmp_path / "run", *flags, exit_code=2)
        assert "never replaces" in printed and "--overwrite" not in printed
    assert_planted(lt.load(tmp_path / "run"), range(3))


def test_a_table_gives_one_tagged_row_for_each_text_at_named_sites(capture, tmp_path):
    pd.DataFrame({"statement": TEXTS, "label": [0, 1] * 12}).to_csv(tmp_path / "c.csv", index=False)
    flags = ["--columns", "text=statement", "--keep", "last", "--sites", "blocks.1.neurons"]
    printed = lenstap(
        "capture", tmp_path / "c.csv", *capture[2:], *flags, "--out", tmp_path / "run"
    )
    run = lt.load(tmp_path / "run")
    assert "last token of 24 texts" in printed and "at 1 site," in printed
    assert run.tokens.sort_values("text").label.tolist() == [0, 1] * 12
    assert run.stored_states == () and run.stored_sites == ("blocks.1.mlp.hook_post",)
    assert "blocks.1.mlp.hook_post" in lenstap("inspect", tmp_path / "run")


def test_a_wide_range_of_positions_stays_a_range(capture, tmp_path):
    lenstap(*capture, "--positions", "1-999999", "--states", 0, "--out", tmp_path / "run")
    run = lt.load(tmp_path / "run")
    assert run.recipe["positions"] == [{"start": 1, "stop": 1_000_000, "step": 1}]
    assert run.tokens.position.min() == 1
    assert (tmp_path / "run" / "manifest.json").stat().st_size < 10_000


def test_rows_and_paths_under_the_home_folder(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model").symlink_to(model_folder)
    file, flags = tmp_path / "ids.json", ["--model=~/model", "--states", 1, "--out=~/run"]
    file.write_text(json.dumps({"train": [[5, 6, 7], [8]], "test": [[9, 10]]}))
    assert "--rows train" in lenstap("capture", "~/ids.json", *flags, exit_code=2)
    lenstap("capture", "~/ids.json", "--rows", "test", *flags)
    assert lt.load(tmp_path / "run").tokens.token_id.to_list() == [9, 10]
    said = lenstap("capture", "~/ids.json", "--rows", "train", *flags, exit_code=2)
    assert "for a different rows" in said


def test_positions_take_the_name_of_a_role(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}.{% endfor %}"
    tokenizer.save_pretrained(folder)
    turns = [{"role": "user", "content": " bank"}, {"role": "assistant", "content": " lead light"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    flags = [tmp_path / "chats.jsonl", "--model", folder, "--out", tmp_path / "run"]
    assert "asistant" in lenstap("capture", *flags, "--positions", "asistant", exit_code=2)
    lenstap("capture", *flags, "--positions", "assistant")
    assert tokenizer.decode(lt.load(tmp_path / "run").tokens.token_id.to_list()) == " lead light"
