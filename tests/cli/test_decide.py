import sys

import pandas as pd
import pytest
from click.testing import CliRunner

from lenstap.cli.main import main
from tests.models import save_tiny
from tests.report.samples import contents, hostile_decisions


def lenstap(*args):
    return CliRunner().invoke(main, list(map(str, args)), color=True)


def test_run_with_a_system_from_a_file_then_score_its_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = save_tiny(tmp_path / "model", "llama", max_position_embeddings=1024)
    (tmp_path / "mine.py").write_text(
        "def first(text, labels):\n"
        "    return {'prediction': [*labels][0], 'input_tokens': 1e6, 'output_tokens': 0}\n"
    )
    ran = lenstap(
        *("decide", "run", "builtin:pairs", "--model", model, "--max-new-tokens", 3),
        *("--system", "mine=mine.py:first", "--price", "mine=2,9"),
    )
    assert ran.exit_code == 0, ran.output
    assert "always giving the commonest label (25.0%)" in ran.stdout
    out = tmp_path / "out" / "decide-run"
    scores = pd.read_csv(out / "scores.csv", index_col="system")
    assert scores.index.tolist() == ["choice", "generation", "mine"]
    assert scores.loc["mine", ["n", "accuracy", "cost"]].tolist() == [24, 0.25, 48]
    assert (out / "readout.png").exists()
    assert lenstap("decide", "score", out / "predictions.csv", "--price", "mine=2,9").exit_code == 0
    again = pd.read_csv(tmp_path / "out" / "decide-score" / "scores.csv", index_col="system")
    pd.testing.assert_frame_equal(again, scores)


def test_score_prints_text_as_text_and_report_redraws_the_same_files(tmp_path):
    hostile_decisions().predictions.to_json(tmp_path / "answers.json", orient="records")
    out = tmp_path / "out"
    scored = lenstap("decide", "score", tmp_path / "answers.json", "--out", out)
    assert scored.exit_code == 0, scored.output
    assert "\x1b[2J" not in scored.output
    assert r"\x1b[2J" in scored.output
    before = contents(out)
    for drawn in (*out.glob("*.png"), out / "report.html"):
        drawn.unlink()
    assert lenstap("report", out).stdout == scored.stdout
    assert contents(out) == before


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["missing.csv"], "missing.csv"),
        (["builtin:pairs", "--price", "choice=1"], "two numbers"),
        (["builtin:pairs", "--price", "other=1,2"], "the systems are"),
        (["builtin:pairs", "--no-generate", "--price", "generation=1,2"], "the systems are"),
        (["builtin:pairs", "--system", "x=nowhere.py:f"], "cannot import"),
        (["builtin:pairs", "--system", "json:loads"], "name of its own"),
    ],
)
def test_bad_input_is_reported_before_the_model(tmp_path, monkeypatch, args, cause):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = lenstap("decide", "run", *args, "--model", tmp_path, "--out", tmp_path / "out")
    assert (result.exit_code, cause in result.stderr) == (2, True), result.output
    assert not (tmp_path / "out").exists()
