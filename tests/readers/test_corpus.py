import gzip
import json
import tracemalloc

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lenstap as lt
from lenstap import InputError, LenstapWarning
from lenstap.readers import corpus
from lenstap.readers.corpus import as_corpus, read_corpus

TEXTS = [" = Café = ", "null", 'She said, "no"']
lines = st.text(st.sampled_from('ab é’",\t\u2028\x85'), max_size=10).map(lambda s: f"text {s}")


@settings(derandomize=True, deadline=None, database=None)
@given(
    texts=st.lists(lines, min_size=1, max_size=5),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    line_end=st.sampled_from(["\n", "\r\n", "\n \n"]),
)
def test_a_text_file_gives_its_lines(tmp_path_factory, texts, encoding, line_end):
    path = tmp_path_factory.getbasetemp() / "c.txt"
    path.write_bytes(line_end.join(texts).encode(encoding))
    found = read_corpus(path)
    assert list(found) == list(found) == texts and len(found) == len(texts)


def test_every_format_gives_the_same_texts_and_digest(tmp_path):
    frame = pd.DataFrame({"n": range(3), "Body": TEXTS})
    frame.to_parquet(tmp_path / "c.parquet")
    frame.to_csv(tmp_path / "c.csv")
    frame.to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "array.jsonl", orient="records")
    (tmp_path / "c.txt.gz").write_bytes(gzip.compress("\n".join(TEXTS).encode("utf-16")))
    for path in tmp_path.iterdir():
        found = read_corpus(path, "text" if ".txt" in path.name else "body")
        assert (list(found), found.digest) == (TEXTS, as_corpus(TEXTS).digest), path
    assert as_corpus(["ab", "c"]).digest != as_corpus(["a", "bc"]).digest


def test_running_text_is_the_file(tmp_path):
    (tmp_path / "c.txt").write_text(" \n a \n\nb\n")
    assert list(read_corpus(tmp_path / "c.txt").with_blanks()) == [" ", " a ", "", "b"]


def test_bad_rows_are_found_before_any_text_is_used(tmp_path):
    path = tmp_path / "c.jsonl"
    path.write_text('{"text": "a"}\n{"text": \n{"body": "b"}\n{"text": ["c"]}\n{"text": "d"}\n')
    with pytest.raises(InputError, match=r"(?s)row 2: is not valid.*row 3: has no field.*row 4"):
        read_corpus(path)
    with pytest.warns(LenstapWarning, match="3 bad rows"):
        assert list(read_corpus(path, skip_bad_rows=True)) == ["a", "d"]


def test_refusals(tmp_path, monkeypatch):
    (tmp_path / "blank.txt").write_text("\n \n")
    (tmp_path / "long.txt").write_text("a\n" + "b" * 101)
    monkeypatch.setattr(corpus, "MAX_LINE_CHARACTERS", 100)
    for name, cause in [("blank.txt", "empty"), ("long.txt", "row 2.*limit"), ("no", "not exist")]:
        with pytest.raises(InputError, match=cause):
            read_corpus(tmp_path / name)


def test_a_corpus_is_streamed(tmp_path):
    path = tmp_path / "c.jsonl"
    path.write_text((json.dumps({"text": "word " * 2000}) + "\n") * 3000)
    tracemalloc.start()
    count = sum(1 for _ in read_corpus(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < path.stat().st_size / 5


def test_a_cell_that_reads_text_is_not_taken_for_the_header(tmp_path):
    path = tmp_path / "c.csv"
    path.write_text("id,type,content\n1,text,Hello\n2,text,More\n3,image,A cat\n")
    with pytest.raises(InputError, match="no column named text; its columns are 'id', 'type'"):
        read_corpus(path)
    for title in ("My texts, 2025", "My texts,", "sep=,"):
        path.write_text(f"{title}\nid,text\n1,Hello\n")
        assert list(read_corpus(path)) == ["Hello"]


def test_a_tsv_of_one_column_keeps_its_commas(tmp_path):
    pd.DataFrame({"text": [*TEXTS, "Well, yes"]}).to_csv(tmp_path / "c.tsv", sep="\t", index=False)
    assert list(read_corpus(tmp_path / "c.tsv")) == [*TEXTS, "Well, yes"]


def test_the_keys_of_a_dict_are_no_corpus():
    with pytest.raises(InputError, match="got dict"):
        as_corpus({"text": TEXTS})


@pytest.mark.parametrize("name", ["train.jsonl.00", "train.jsonl.txt", "train"])
def test_json_lines_are_known_under_any_name(tmp_path, name):
    (tmp_path / name).write_text('{"body": "It was light", "url": "x"}\n' * 2)
    assert list(read_corpus(tmp_path / name, columns={"text": "body"})) == ["It was light"] * 2
    with pytest.raises(InputError, match="no column named bdy"):
        read_corpus(tmp_path / name, "bdy")
    with pytest.warns(LenstapWarning, match="looks like JSON Lines"):
        read_corpus(tmp_path / name)


def test_a_column_is_never_ignored_in_silence(tmp_path):
    (tmp_path / "c.txt").write_text("id\tbody\n1\tHello\n")
    assert list(read_corpus(tmp_path / "c.txt", "body")) == ["Hello"]
    with pytest.warns(LenstapWarning, match="no column 'passage'"):
        read_corpus(tmp_path / "c.txt", "passage")


def test_a_wrong_column_is_named_before_the_rest_is_read(tmp_path):
    (tmp_path / "c.jsonl").write_text('{"body": "a"}\n' * 30_000 + "\0")
    with pytest.raises(InputError, match="no column named text; its columns are 'body'"):
        read_corpus(tmp_path / "c.jsonl")


@pytest.mark.parametrize("edit", [lambda t: t[:-1], lambda t: [*t, "x"], lambda t: [*t[:-1], "x"]])
def test_nothing_of_a_file_that_changed_after_its_check_is_used(tmp_path, edit):
    texts, path, seen = [f"text {n}" for n in range(9000)], tmp_path / "c.txt", []
    path.write_text("\n".join(texts))
    found = read_corpus(path)
    path.write_text("\n".join(edit(texts)))
    with pytest.raises(InputError, match="has changed"):
        seen.extend(text for text in found)
    assert seen and seen == texts[: len(seen)]
    path.write_text("\r\n".join(texts))
    assert list(found) == texts


def test_other_columns_are_tags_of_one_type_in_every_format(tmp_path):
    columns = {"n": [1, 2, 3], "zip": ["007", "1", "2"], "x": [0.5, 1, None], "s": ["a", "b", None]}
    frame = pd.DataFrame({"text": ["one", " ", "two"], **columns})
    frame.to_csv(tmp_path / "c.csv")
    frame.assign(nested=[[1]] * 3).to_parquet(tmp_path / "c.parquet")
    frame.to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    for source in (*tmp_path.iterdir(), frame):
        found = as_corpus(source, tags=True)
        first, second = found.tags()
        assert first == {"n": 1, "zip": "007", "x": 0.5, "s": "a"} and type(first["n"]) is int
        assert (second["zip"], second["s"], pd.isna(second["x"])) == ("2", "", True)
    changed = as_corpus(frame.assign(n=4), tags=True)
    assert changed.digest == found.digest and changed.full_digest != found.full_digest


def test_conversations_are_found_without_naming_their_column(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    pd.DataFrame({"messages": [turns]}).to_parquet(tmp_path / "c.parquet")
    (tmp_path / "c.json").write_text(json.dumps([{"id": "a", "conversations": shared}]))
    (tmp_path / "c.jsonl").write_text(json.dumps({"messages": turns}))
    for source in (*tmp_path.iterdir(), pd.read_parquet(tmp_path / "c.parquet"), [turns]):
        assert [chat.messages for chat in as_corpus(source)] == [turns]
    with pytest.raises(InputError, match="row 2: turn 2 of the chat needs"):
        as_corpus([turns, [turns[0], {"role": "assistant"}]])


def test_a_markdown_fence_is_no_row_and_a_totals_row_is_named(tmp_path):
    (path := tmp_path / "pasted.csv").write_text("```csv\ntext,n\nOne,1\nTotal,1\n```\nEnjoy!\n")
    with pytest.warns(lt.LenstapWarning, match="row 4: 'Total' is read as a text"):
        assert list(lt.read_corpus(path)) == ["One", "Total"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "packed"),
        ({"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f"}]}, "tools"),
    ],
)
def test_a_row_is_refused_if_another_column_changes_what_the_model_reads(row, cause):
    with pytest.raises(lt.InputError, match=cause):
        as_corpus([row])
