import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lenstap as lt
from lenstap.report.sheets import read_sheet, write_sheet


def round_trip(frame, folder):
    pieces, types = write_sheet(frame)
    (folder / "t.csv").write_bytes(b"".join(pieces))
    return read_sheet(folder / "t.csv", types)


def plain_cells(values):
    content = b"".join(write_sheet(pd.DataFrame({"x": values}))[0])
    return [row[0] for row in csv.reader(io.StringIO(content.decode(), newline=""))][1:]


@pytest.mark.parametrize("rows_at_once", [3, 100])
def test_text_stays_text_and_numbers_keep_every_bit(rows_at_once, tmp_path, monkeypatch):
    monkeypatch.setattr("lenstap.report.sheets.ROWS_AT_ONCE", rows_at_once)
    frame = pd.DataFrame(
        {
            "id": ["007", "1e3", "-0", "1.50"],
            "=word": ["null", "NA", "True", ""],
            "sense": ["nan", None, " light", "\r\n"],
            "double": [0.1 + 0.2, -5e-324, np.inf, np.nan],
            "single": np.array([0.1, -1e-30, 3, np.nan], dtype="float32"),
            "count": [2**62 + 1, -1, 0, 1],
            "state": pd.array([2**62 + 1, None, 0, 1], dtype="Int64"),
            "flag": [True, False, True, False],
            "maybe": pd.array([True, None, False, True], dtype="boolean"),
        }
    )
    pd.testing.assert_frame_equal(round_trip(frame, tmp_path), frame, check_exact=True)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.text("'=+-@\t\r\n\x00 ,;\"1.ea\ufeff") | st.text(), min_size=1, max_size=4))
def test_any_text_comes_back(tmp_path_factory, texts):
    frame = pd.DataFrame({"x": texts})
    assert round_trip(frame, tmp_path_factory.getbasetemp())["x"].tolist() == texts


def test_formulas_are_disarmed_and_nothing_else_is_touched():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=1", "\r=1", "  =1", "'=1", "-inf"]
    assert plain_cells(formulas) == [f"'{text}" for text in formulas]
    harmless = ["-5", "+1.5e3", "'s", "a=b", " light"]
    assert plain_cells(harmless) == harmless
    assert plain_cells([-1.5, -np.inf, 2.0, np.nan]) == ["-1.5", "-inf", "2.0", ""]


def test_a_named_index_and_a_table_without_rows_survive(tmp_path):
    indexed = pd.DataFrame({"x": [1.5]}, index=pd.Index([3], name="state"))
    assert round_trip(indexed, tmp_path).to_dict("list") == {"state": [3], "x": [1.5]}
    assert list(round_trip(pd.DataFrame(columns=["a", "b"]), tmp_path)) == ["a", "b"]


@pytest.mark.parametrize(("content", "cause"), [("y\n1\n", "'x'"), ("x\nab\n", "ab"), ("", "read")])
def test_a_damaged_table_is_named(tmp_path, content, cause):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(lt.InputError, match=f"t.csv.*{cause}"):
        read_sheet(tmp_path / "t.csv", {"x": "float64"})
