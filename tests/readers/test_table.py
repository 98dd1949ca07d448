import csv
import gzip
import io
import json
import subprocess
import sys

import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from lenstap import InputError, LenstapWarning
from lenstap.readers import delimited, rows, text
from lenstap.readers.rows import InputRow
from lenstap.readers.table import as_table

COLUMNS = ["text", "label"]
ROWS = [['A café, "open"; late', "NA"], ["null", "it’s"], [" two\nlines", "007"]]
seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)
cells = st.one_of(
    st.sampled_from(["null", "NA", "nan", "no", "1e3", "007", "~", "=1+1"]),
    st.text(st.sampled_from("ab é’\",;\t|\n'#:{[\\"), min_size=1, max_size=12).filter(str.strip),
)
tables = st.lists(st.lists(cells, min_size=2, max_size=2), min_size=1, max_size=5)


def cells_of(found):
    return found.parse(lambda row: [row.verbatim(column) for column in COLUMNS])[0]


def written(tmp_path, content, name="t.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@seeded
@given(
    rows=tables,
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([COLUMNS, [" Text ", "LABEL"]]),
    title=st.sampled_from([[], [["My texts, 2025"], []], [["sep=;"]]]),
    gap=st.sampled_from([[], [[]], [["", ""]]]),
)
def test_a_table_reads_the_same_however_it_was_saved(
    tmp_path_factory, rows, delimiter, encoding, line_end, header, title, gap
):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    writer.writerows([*title, header, *gap, *rows, *gap])
    content = buffer.getvalue().replace("\n", line_end).encode(encoding)
    path = written(tmp_path_factory.getbasetemp(), content)
    assert cells_of(as_table(path, COLUMNS)) == rows


@seeded
@given(rows=tables, suffix=st.sampled_from(["json", "jsonl", "yaml"]), wrapped=st.booleans())
def test_record_formats_keep_every_text(tmp_path_factory, rows, suffix, wrapped):
    records = [dict(zip(COLUMNS, row, strict=True)) for row in rows]
    document = {"version": 1, "rows": records} if wrapped else records
    content = {
        "json": json.dumps(document),
        "jsonl": "\n\n".join(map(json.dumps, records)),
        "yaml": yaml.safe_dump(document),
    }[suffix]
    path = written(tmp_path_factory.getbasetemp(), content, f"t.{suffix}")
    assert cells_of(as_table(path, COLUMNS)) == rows


@seeded
@given(
    start=st.sampled_from([b"", b"text,label\n", b'[{"text":', b"- text: ", b"\xff\xfe"]),
    rest=st.binary(max_size=40) | st.text(max_size=40).map(str.encode),
    suffix=st.sampled_from(["csv", "tsv", "json", "jsonl", "yaml", "parquet", "csv.gz"]),
)
def test_any_bytes_give_rows_or_an_error_that_names_the_file(tmp_path_factory, start, rest, suffix):
    path = written(tmp_path_factory.getbasetemp(), start + rest, f"t.{suffix}")
    try:
        assert cells_of(as_table(path, COLUMNS))
    except InputError as error:
        assert path.name in str(error)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.csv", lambda frame, path: frame.to_csv(path)),
        ("t.csv", lambda frame, path: frame.to_csv(path, sep=";", encoding="cp1252")),
        ("t.csv.gz", lambda frame, path: frame.to_csv(path)),
        ("t.json", lambda frame, path: frame.to_json(path)),
        ("t.json", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        ("t.parquet", lambda frame, path: frame.to_parquet(path)),
    ],
)
def test_what_pandas_writes(tmp_path, name, save):
    save(pd.DataFrame(ROWS, columns=COLUMNS), tmp_path / name)
    assert cells_of(as_table(tmp_path / name, COLUMNS)) == ROWS


def test_objects_in_memory():
    frame = pd.DataFrame(ROWS, columns=["Text", "label"])
    for source in (frame, frame.to_dict("records"), frame.to_dict("list")):
        assert cells_of(as_table(source, COLUMNS)) == ROWS
    gaps = as_table(pd.DataFrame({"n": [2, None], "s": [None, "x"]}), ["n"]).rows
    assert [(row.integer("n"), row.optional_text("s")) for row in gaps] == [(2, None), (None, "x")]


def test_typed_by_hand(tmp_path):
    spaced = written(tmp_path, 'text, label\n"a, b", c\n')
    assert cells_of(as_table(spaced, COLUMNS)) == [["a, b", "c"]]
    unquoted = written(tmp_path, 'text\tlabel\n"Go," she said\tx\n"Stop"\ty\n', "t.tsv")
    assert cells_of(as_table(unquoted, COLUMNS)) == [['"Go," she said', "x"], ['"Stop"', "y"]]
    bare = written(tmp_path, "- {text: null, label: no, id: 010, sense: null}", "t.yaml")
    (row,) = as_table(bare, COLUMNS).rows
    assert [row.text(column) for column in ("text", "label", "id")] == ["null", "no", "010"]
    assert row.optional_text("sense") is None


def test_all_bad_rows_come_together_or_are_skipped(tmp_path):
    path = written(tmp_path, 'Title\ntext,label\na,1\nb,c,2\n\n,3\n"open,4\ne,5\n')
    found = as_table(path, COLUMNS)
    with pytest.raises(InputError) as caught:
        found.parse(lambda row: row.text("text"))
    for expected in ("3 bad rows", "row 4: has 3 cells", "row 6: text is empty", "row 7: a quote"):
        assert expected in str(caught.value)
    with pytest.warns(LenstapWarning, match="skipped 3 bad rows"):
        values, skipped = found.parse(lambda row: row.text("text"), skip_bad_rows=True)
    assert values == ["a", "e"] and len(skipped) == 3
    with pytest.raises(InputError, match="no good one"):
        found.parse(lambda row: row.text("absent"), skip_bad_rows=True)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "text,label\n", "holds no rows"),
        ("t.csv", "text;lable\na;b\n", "no column named label; its columns are 'text', 'lable'"),
        ("t.csv", "text,label,Text\na,b,c\n", "2 columns named text"),
        ("t.xlsx", b"PK\x03\x04\x14\0\0\0\x08\0rest", "save the table as CSV"),
        ("t.json", '[{"text": "a",}]', "not valid JSON"),
        ("t.json", '{"a": [{"text": 1}], "b": [{"text": 2}]}', "several lists"),
        ("t.yaml", "- text: a\n  label: b\n  text: c\n", "is a dash missing"),
        ("t.yaml", "- !!python/object/apply:builtins.len [[]]", "not valid YAML"),
        ("t.parquet", "text", "as Parquet"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        as_table(written(tmp_path, content, name), COLUMNS)


def test_numbers():
    def row(value):
        return InputRow({"n": value}, "here")

    assert [row(v).number("n") for v in ("0,5", "1.234", "−2", "NA", "")] == [
        *(0.5, 1.234, -2),
        *(None, None),
    ]
    assert row("2.0").integer("n") == 2
    for value, cause in [("1,234", "thousands"), ("1.000", "thousands"), ("2.5", "whole")]:
        with pytest.raises(InputError, match=cause):
            row(value).integer("n")


def test_limits(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(text.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        as_table(tmp_path / "huge.csv", COLUMNS)
    monkeypatch.setattr(rows, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="limit of 2 rows"):
        as_table(written(tmp_path, "text,label\n" + "a,b\n" * 3), COLUMNS)
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        as_table(written(tmp_path, gzip.compress(b"a,b\n" * 1000), "t.csv.gz"), COLUMNS)


def test_reading_imports_neither_torch_nor_pandas():
    script = (
        "import sys, lenstap.readers.corpus, lenstap.studies.builtin as builtin\n"
        "builtin.read_contexts('builtin:light')\n"
        "assert not {'torch', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [
        ("Où est l’été? À côté, déjà", "cp1252"),
        ("€5 ±2 °C „Größe“", "cp1252"),
        ("→ ← ★ ♠ §§ \x01\x85", "utf-8"),
        ("Ã© â€™", "utf-8"),
        ("a\u00a0b \x1b[0m\x07", "utf-8"),
        ("Это 我去银行了 🙂", "utf-16-le"),
    ],
)
@pytest.mark.parametrize("block", [16, 2**18])
def test_text_is_kept_wherever_a_block_ends(tmp_path, monkeypatch, cell, encoding, block):
    monkeypatch.setattr(text, "_BLOCK", block)
    content = "text\tlabel\r\n" + "plain\ta\r\n" * 3 + f"{cell}\tb\r\n" * 9
    found = as_table(written(tmp_path, content.encode(encoding), "t.tsv"), COLUMNS)
    assert cells_of(found) == [["plain", "a"]] * 3 + [[cell, "b"]] * 9


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [
        ("я был дома", "windows-1251"),
        ("私は銀行に行った", "cp932"),
        ("我去银行", "gb18030"),
        ("£5", "windows-1252"),
    ],
)
def test_an_encoding_that_is_not_utf_is_read_and_named(tmp_path, cell, encoding):
    path = written(tmp_path, f"text,label\n{cell},b\n".encode(encoding))
    with pytest.warns(LenstapWarning, match=f"(?i)t.csv is read as {encoding}"):
        assert cells_of(as_table(path, COLUMNS)) == [[cell, "b"]]


def test_a_later_block_must_agree_with_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 32)
    content = ("text,label\n" + "été,b\n" * 20).encode() + b"\xe9t\xe9,b\n"
    with pytest.raises(InputError, match="row 22: is not utf-8"):
        as_table(written(tmp_path, content), COLUMNS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "text,label\n" + "a,b\n" * 4),
        ("t.jsonl", '{"text": "a", "label": "b"}\n' * 4),
        ("t.json", json.dumps([{"text": "a", "label": "b"}] * 4)),
        ("t.json", json.dumps({"data": {"rows": [{"text": "a", "label": "b", "n": [1] * 9}] * 4}})),
        ("t.yaml", "rows:\n" + "  - {text: a, label: b}\n" * 4),
    ],
)
def test_too_many_rows_are_refused_before_one_is_built(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(rows, "MAX_ROWS", 4)
    assert len(as_table(written(tmp_path, content, name), COLUMNS).rows) == 4
    monkeypatch.setattr(rows, "MAX_ROWS", 3)
    monkeypatch.setattr(InputRow, "__init__", None)
    with pytest.raises(InputError, match="limit of 3 rows"):
        as_table(tmp_path / name, COLUMNS)


def test_unclosed_quotes_are_read_in_linear_time():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    lines = Counted(['a","b\n', "c,d\n"] * 200)
    assert list(delimited._records(lines, {})) == [None, ["c", "d"]] * 200
    assert lines.reads <= 2 * len(lines)


def test_small_files_that_unfold_without_end_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="aliases unfold"):
        as_table(written(tmp_path, "&a {x: *a}\n", "t.yaml"), COLUMNS)
    frame = pd.DataFrame({"text": ["x" * 1000] * 1000, "label": "a"})
    monkeypatch.setattr(text, "MAX_BYTES", 500_000)
    for repeated in (frame, frame.astype("category")):
        repeated.to_parquet(tmp_path / "t.parquet")
        with pytest.raises(InputError, match="over the limit"):
            as_table(tmp_path / "t.parquet", COLUMNS)
