import json
import warnings

import matplotlib
import numpy as np
import pandas as pd
import pytest

import lenstap as lt
from lenstap.report import style
from lenstap.report.folder import Names
from lenstap.report.page import figure_bytes
from lenstap.report.saving import redraw
from lenstap.report.text import columns_of
from tests.report.samples import HOSTILE, SCRIPT, contents, hostile_decisions, numbers


def test_several_results_share_one_flat_folder(tmp_path):
    report = lt.save([numbers(1.0, seed=np.int64(3), gap=np.nan), numbers(2.0)], tmp_path)
    assert set(contents(tmp_path)) == {"manifest.json", "report.html", "values.csv", "values_2.csv"}
    assert pd.read_csv(tmp_path / "values_2.csv")["x"].tolist() == [2.0]
    manifest = json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert (manifest["model"], manifest["seed"], manifest["format_version"]) == ("tiny", 3, 1)
    assert {"revision", "versions", "dtype"} <= set(manifest)
    assert manifest["input_hash"] != numbers(1.0).manifest["input_hash"]
    assert report.read_text().count("Mind it.") == 2


def test_other_results_are_replaced_only_on_request(tmp_path):
    lt.save([numbers(1.0), numbers(2.0)], tmp_path)
    lt.save([numbers(1.0), numbers(2.0)], tmp_path)
    before = contents(tmp_path)
    with pytest.raises(lt.InputError, match="other results"):
        lt.save(numbers(3.0), tmp_path)
    assert contents(tmp_path) == before
    lt.save(numbers(3.0), tmp_path, overwrite=True)
    assert set(contents(tmp_path)) == {"manifest.json", "report.html", "values.csv"}


def test_a_users_files_are_never_replaced(tmp_path):
    (tmp_path / "Values.csv").write_text("mine")
    lt.save(numbers(), tmp_path, overwrite=True)
    assert (tmp_path / "Values.csv").read_text() == "mine"
    assert (tmp_path / "values_2.csv").exists()
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(lt.InputError, match="not written by lenstap"):
        lt.save(numbers(), tmp_path, overwrite=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"figures": ["../mine.png"]}, "damaged"), ({"format_version": 2}, "upgrade")],
)
def test_a_manifest_is_not_trusted(tmp_path, change, cause):
    (tmp_path / "mine.png").write_text("mine")
    path = lt.save(numbers(), tmp_path / "out").with_name("manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(lt.InputError, match=cause):
        redraw(path.parent)
    assert (tmp_path / "mine.png").exists()


def test_a_figure_that_fails_does_not_cost_the_tables(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lenstap.report.saving.draw_page", lambda *_: 1 / 0)
        lt.save(numbers(4.5), tmp_path)
    assert redraw(tmp_path)[0].tables[0].frame["x"].tolist() == [4.5]


def test_an_edited_table_is_drawn_with_a_caveat(tmp_path):
    lt.save(numbers(), tmp_path)
    (tmp_path / "values.csv").write_text("x\n7\n")
    assert "values.csv has been changed" in redraw(tmp_path)[0].caveats[-1]


def test_an_edited_table_that_cannot_be_drawn_is_named(tmp_path):
    lt.save(hostile_decisions(), tmp_path)
    summary = tmp_path / "summary.csv"
    summary.write_bytes(summary.read_bytes().partition(b"\n")[0] + b"\n")
    with pytest.raises(lt.InputError, match=r"summary\.csv has been changed"):
        redraw(tmp_path)


@pytest.mark.parametrize(("suffix", "magic"), [("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_figures_change_format_and_leave_the_users_style_alone(tmp_path, suffix, magic):
    result = lt.score_decisions([{"system": "$a$", "label": "b", "prediction": "b"}])
    lt.save(result, tmp_path)
    report = (tmp_path / "report.html").read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        before = dict(matplotlib.rcParams)
        redraw(tmp_path, suffix)
        assert dict(matplotlib.rcParams) == before
    assert (tmp_path / f"scores.{suffix}").read_bytes().startswith(magic)
    assert not list(tmp_path.glob("*.png"))
    assert (tmp_path / "report.html").read_bytes() == report


def test_labels_are_neither_mathematics_nor_missing_glyphs():
    texts = [*HOSTILE, r"\$", "a\nb\ud800"]
    with style.styled(), warnings.catch_warnings():
        warnings.simplefilter("error")
        figure, axes = style.new_figure()
        for text in texts:
            axes[0, 0].plot([0], label=style.label(text))
        axes[0, 0].set_title(style.label(HOSTILE[-1]))
        assert len(axes[0, 0].legend().get_texts()) == len(texts)
        assert figure_bytes(figure, "png").startswith(b"\x89PNG")
    assert style.label("é\U0010fffd") == r"é\U0010fffd"


def test_file_names_stay_in_their_folder_and_apart(tmp_path):
    names = Names(tmp_path, [])
    taken = [names.take(text, "png") for text in ("../../up", "UP", "con", "", "光", "a" * 300)]
    assert taken == ["up.png", "UP_2.png", "con_.png", "unnamed.png", "光.png", "a" * 50 + ".png"]


def test_a_small_number_is_never_shown_as_zero():
    frame = pd.DataFrame({"p": [0.5, 2e-7, 0.0, None], "n": [1.0, 12345678.0, None, 2.0]})
    p, n = columns_of(frame, rows=9, width=20)
    assert (p.cells, n.cells) == (["0.500", "2e-07", "0.000", ""], ["1", "12345678", "", "2"])


def test_a_notebook_gets_the_same_report():
    shown = lt.show(hostile_decisions())
    assert list(shown.figures) == ["scores", "confusion", "calibration"]
    html = shown._repr_html_()
    assert html.count("<img") == 3
    assert SCRIPT not in html
    assert "\x1b" not in html + repr(shown)


def test_only_results_can_be_saved(tmp_path):
    with pytest.raises(lt.InputError, match="got DataFrame"):
        lt.save(pd.DataFrame({"x": [1]}), tmp_path)


def test_a_disk_that_fills_while_overwriting_leaves_the_old_results(tmp_path):
    resource = pytest.importorskip("resource")

    def scored(count):
        labels = ["yes", "no"] * count
        return lt.score_decisions([{"system": "a", "label": x, "prediction": x} for x in labels])

    lt.save(scored(1), tmp_path)
    before, larger = {path: path.read_bytes() for path in tmp_path.iterdir()}, scored(5000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            lt.save(larger, tmp_path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
