import json
import subprocess
import sys

import pandas as pd
import pytest
from click.testing import CliRunner

import lenstap as lt
from lenstap.cli.main import main
from tests.interventions.planted import WORDS, planted_contexts, planted_model, planted_tokenizer

PAIRS = pd.DataFrame(
    {
        "clean": ["w1 a light", "w2 w3 b light"],
        "corrupt": ["w1 b light", "w2 w3 a light"],
        "right": [" saysa", " saysb"],
        "wrong": [" saysb", " saysa"],
    }
)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    planted_model(read=True).save_pretrained(folder)
    planted_tokenizer().save_pretrained(folder)
    return str(folder)


def arguments(command, rows, folder, model, *flags):
    pd.DataFrame(rows).to_csv(folder / "in.csv", index=False)
    return [command, str(folder / "in.csv"), "--model", model, "--out", str(folder / "out"), *flags]


def run(*given):
    return CliRunner().invoke(main, arguments(*given))


def test_causal_writes_the_python_twins_table_and_states_the_finding(planted, tmp_path):
    flags = ["--suffix", " then", "--contrast", "a= saysa", "--contrast", "b= saysb"]
    result = run("causal", planted_contexts(), tmp_path, planted, *flags)
    assert result.exit_code == 0, result.output
    assert "at state 1 the separation drives the logits" in result.output
    columns = ["word", "state", "intervention", "readout", "effect", "recovery", "low", "high", "p"]
    expected = lt.causal(
        lt.load_model(planted),
        planted_contexts(),
        contrast={"a": "saysa", "b": "saysb"},
        suffix=" then",
    )
    written = pd.read_csv(tmp_path / "out" / "effects.csv")
    pd.testing.assert_frame_equal(written[columns], expected.effects[columns])
    assert (tmp_path / "out" / "causal.png").exists()


def test_two_ranks_give_one_processs_result_for_several_words(planted, tmp_path):
    rows = [
        c
        for n, word in enumerate(WORDS)
        for c in planted_contexts(10, word=word, seed=n, go_on=True)
    ]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    launch += ["--local-addr", "127.0.0.1", "-m", "lenstap"]
    command = arguments("causal", rows, tmp_path, planted, "--suffix", " then", "--device", "cpu")
    done = subprocess.run(launch + command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("For 4 of 4 words") == 1
    expected = lt.causal(lt.load_model(planted, device="cpu"), rows, suffix=" then").effects
    written = pd.read_csv(tmp_path / "out" / "effects.csv")
    pd.testing.assert_series_equal(written.effect, expected.effect, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        ([], "state 0 at position 1 ('w3')"),
        (["--align", "end"], "state 0 at position -2 ('b') restores the most: 100%"),
        (["--site", "head", "--direction", "noise"], "head 0 of block 0 removes the most"),
        (["--site", "head", "--by-position", "--metric", "kl"], "KL divergence"),
        (["--site", "attn_out", "--all-positions", "--method", "attribution"], "first-order"),
    ],
)
def test_patch(flags, finding, planted, tmp_path):
    result = run("patch", PAIRS, tmp_path, planted, *flags)
    assert result.exit_code == 0, result.output
    assert finding in " ".join(result.output.split())
    assert {"layer", "recovery"} <= set(pd.read_csv(tmp_path / "out" / "patching.csv"))


def test_patch_ablates_chosen_heads_with_answers_as_token_ids(planted, tmp_path):
    ids = planted_tokenizer().convert_tokens_to_ids
    rows = PAIRS[["clean"]].assign(
        corrupted=PAIRS.corrupt,
        correct_idx=ids(["saysa", "saysb"]),
        incorrect_idx=ids(["saysb", "saysa"]),
    )
    flags = ["--site", "head", "--ablate", "zero", "--head", "0", "--position", "-1"]
    result = run("patch", rows, tmp_path, planted, *flags)
    assert result.exit_code == 0, result.output
    assert "Zeroing head 0 of block" in result.output
    answers = list(zip(PAIRS.right, PAIRS.wrong, strict=True))
    options = {"answers": answers, "site": "head", "ablate": "zero", "heads": 0, "positions": -1}
    expected = lt.sweep(lt.load_model(planted), list(PAIRS.clean), details=True, **options)
    written = pd.read_csv(tmp_path / "out" / "patching.csv")
    pd.testing.assert_series_equal(written.effect, expected.patching.effect)


def test_trace_reads_facts_and_finds_the_subject(planted, tmp_path):
    facts = [
        {"prompt": f"w1 {cue} light", "subject": cue, "attribute": f"says{cue}"} for cue in "ab"
    ]
    result = run("trace", facts, tmp_path, planted, "--site", "resid_pre", "--samples", "3")
    assert result.exit_code == 0, result.output
    said = " ".join(result.output.split())
    assert "Restoring state 0 at the span 'subject' restores" in said
    first = pd.read_csv(tmp_path / "out" / "patching.csv").query("layer == 0").set_index("span")
    assert first.recovery[["start", "subject"]].to_list() == pytest.approx([0, 1], abs=1e-4)


def test_patch_reports_skipped_rows_stray_spaces_and_thin_cells(planted, tmp_path):
    rows = pd.concat([PAIRS, PAIRS.assign(right=["", " w1" * 500])])
    rows.iloc[0, :2] = "w1 a", "w1 a"
    rows.iloc[1, :2] = "w2 w3 b light ", "w2 w3 a light"
    result = run("patch", rows, tmp_path, planted, "--skip-bad-rows")
    assert result.exit_code == 0, result.output
    said = " ".join(result.output.split())
    assert "pair 2: a prompt ends with a space" in said
    assert "in the one pair that has it" in said
    assert "2 bad row(s) were skipped" in (tmp_path / "out" / "report.html").read_text()


def test_patch_names_the_row_that_does_not_fit_the_model(planted, tmp_path):
    result = run("patch", PAIRS.assign(right=[" saysa", " w1" * 500]), tmp_path, planted)
    assert result.exit_code == 2
    assert "in.csv, row 3: an answer has 500 tokens" in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "rows", "flags", "cause"),
    [
        ("causal", [{"text": "a light", "word": "light"}], [], "no senses"),
        ("causal", planted_contexts(), ["--contrast", "a"], "SENSE=TOKEN"),
        ("patch", PAIRS[["clean", "corrupt"]], [], "right"),
    ],
)
def test_bad_files_are_reported_before_the_model_loads(command, rows, flags, cause, tmp_path):
    result = run(command, rows, tmp_path, "no-such-folder/model/here", *flags)
    assert result.exit_code == 2
    assert cause in result.output


def test_demo_reports_both_studies(model_folder, tmp_path):
    result = CliRunner().invoke(main, ["demo", "--model", model_folder, "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    for table in ("identity", "context", "separation", "summary", "next_tokens", "effects"):
        assert len(pd.read_csv(tmp_path / f"{table}.csv"))
    assert json.loads((tmp_path / "manifest.json").read_text())["model"] == model_folder
    report = (tmp_path / "report.html").read_text()
    assert "reconstruction" in report
    assert "Does separation drive the logits?" in report
