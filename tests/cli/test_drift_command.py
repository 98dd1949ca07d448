import json

import pandas as pd
import pytest
from click.testing import CliRunner

import lenstap as lt
from lenstap.cli.main import main
from lenstap.report.page import draw_page
from lenstap.report.pages import drift_findings
from lenstap.report.pages.drift_view import DriftView
from tests.models import LAYERS, save_tiny, tiny_model, tiny_tokenizer

HOSTILE = "<b>$x_{$</b>"
COLUMNS = {
    "identity": ["id", "word", "sense", "state", "site", "identity"],
    "context": ["id_a", "id_b", "state", "context"],
    "separation": ["word", "state", "metric", "within", "between", "separation"],
    "summary": ["id", "half_life", "context_dominance", "final_identity"],
    "relatedness": ["state", "spearman"],
}


def drift(*arguments):
    return CliRunner().invoke(main, ["drift", *map(str, arguments)])


def test_a_rated_file_gives_every_table_and_figure(tmp_path, model_folder):
    nouns = {"M1_a": "suitcase", "M1_b": "loan", f"{HOSTILE}_a": "color", f"{HOSTILE}_b": "day"}
    rows = [
        {"word": "light", "v1": a, "v2": b, "mean_relatedness": len(nouns[a] + nouns[b]) % 5}
        | {"sentence1": f"The {nouns[a]} felt light", "sentence2": f"The {nouns[b]} felt light"}
        for a in nouns
        for b in nouns
        if a < b
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "rated.csv", sep=";")
    (tmp_path / "corpus.txt").write_text("She will lead the team to the river bank.")
    out = tmp_path / "out"
    options = ("--baseline", tmp_path / "corpus.txt", "--threshold", -1, "--out", out)
    result = drift(tmp_path / "rated.csv", "--model", model_folder, *options)
    assert result.exit_code == 0, result.output
    for name, columns in COLUMNS.items():
        assert set(columns) <= set(pd.read_csv(out / f"{name}.csv"))
    assert pd.read_csv(out / "summary.csv", dtype=str, keep_default_na=False)["half_life"][0] == ""
    figures = "trajectories scores separation identity adjusted last_step attribution sources lens"
    assert {path.stem for path in out.glob("*.png")} == {f"drift_{f}" for f in figures.split()}
    assert "corpus.txt" in json.loads((out / "manifest.json").read_text())["baseline"]
    report = (out / "report.html").read_text()
    assert "Top five next tokens" in report and HOSTILE not in report


def test_models_are_lined_up_by_relative_depth(tmp_path, model_folder):
    deeper = save_tiny(tmp_path / "deeper", "llama", num_hidden_layers=2 * LAYERS)
    out = tmp_path / "out"
    models = ("--model", model_folder, "--model", deeper)
    result = drift("builtin:lead-bank", *models, "--detail", 0, "--out", out)
    assert result.exit_code == 0, result.output
    table = pd.read_csv(out / "by_depth.csv")
    assert list(table[table["depth"].round(2) == 0.33]["state"]) == [1, 2]
    own = pd.read_csv(out / "identity_2.csv").groupby("state")["identity"].mean()
    assert list(table[table["model"] == deeper]["identity"]) == pytest.approx(list(own))
    assert (out / "models_identity.png").exists()


def test_bad_rows_are_reported_before_any_model_is_looked_for(tmp_path):
    (tmp_path / "c.csv").write_text(
        "text,word\nslightly,light\nso light,light\nlight light,light\n"
    )
    result = drift(tmp_path / "c.csv", "--model", tmp_path / "none", "--out", tmp_path / "out")
    assert result.exit_code == 2 and not (tmp_path / "out").exists()
    assert "c.csv, row 2" in result.output and "c.csv, row 4" in result.output


@pytest.mark.parametrize(
    "uses",
    [
        [("light", None)],
        [("so light", "a"), ("so light", "a"), ("so light", "b"), ("so light", None)],
        [(f"{left} {word}", sense) for word in "abcde" for left, sense in ("xa", "ya", "zb")],
    ],
)
def test_the_page_has_no_hole_for_scant_or_odd_input(uses):
    contexts = [lt.WordInContext(text, text.split()[-1], sense) for text, sense in uses]
    result = lt.drift(tiny_model(), contexts, tokenizer=tiny_tokenizer(), permutations=9)
    page = draw_page(result.kind, result.tables, result.manifest, result.caveats)
    assert page.figures and page.findings
    assert not any(hole in text for text in page.findings for hole in ("nan", "<NA>", "None"))


def test_the_findings_count_states():
    result = lt.drift(tiny_model(), "builtin:light", tokenizer=tiny_tokenizer(), detail=0)

    def findings(peak, takeover):
        separation = result.separation.assign(separation=lambda t: 0.1 + 0.4 * (t.state == peak))
        summary = result.summary.assign(context_dominance=takeover)
        tables = result.tables | {"separation": separation, "summary": summary}
        return " ".join(drift_findings.findings(DriftView(tables, result.manifest)))

    inner, outer = findings(2, 1), findings(LAYERS + 1, 0)
    assert "apart at state 2" in inner and "reaches 0.500 there and ends at 0.10." in inner
    assert "Context takes over at state 1:" in inner
    assert "apart at state 4" in outer and "reaches 0.500 there." in outer
    assert "Position, and not context" in outer and "Context takes over" not in outer
