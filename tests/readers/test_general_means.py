"""Paths, keys, lists and sides, which work alike in every reader."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import yaml

import lenstap as lt
from lenstap import InputError, LenstapWarning
from lenstap.readers.corpus import as_corpus

CHAT = [{"role": "user", "content": "It's light"}]
SAVERS = {
    "t.json": lambda rows, path: path.write_text(json.dumps(rows)),
    "t.jsonl": lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))),
    "t.yaml": lambda rows, path: path.write_text(yaml.safe_dump(rows, sort_keys=False)),
    "t.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    "t.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
}


@pytest.fixture(params=SAVERS)
def saved(request, tmp_path):
    """Saves rows in each format in turn."""

    def save(*rows):
        SAVERS[request.param](list(rows), tmp_path / request.param)
        return tmp_path / request.param

    return save


def typed(tmp_path, content, name="t.csv"):
    (tmp_path / name).write_text(content)
    return tmp_path / name


def pairs_of(path, **options):
    return lt.read_prompt_pairs(path, **options)[0]


def test_a_dotted_path_reaches_into_objects_and_lists(saved):
    path = saved(
        {"Item": {"Says": ["A light", "A lamp"], "part": "dev"}, "a.b": " x"},
        {"Item": {"Says": ["No light", "No lamp"], "part": "test"}, "a.b": " y"},
    )
    assert list(lt.read_corpus(path, "item.says.-1")) == ["A lamp", "No lamp"]
    contexts = lt.read_contexts(path, columns={"text": "item.says.0", "label": "item.part"})
    assert [(c.text, c.sense) for c in contexts] == [("A light", "dev"), ("No light", "test")]
    columns = {"clean": "item.says.0", "right": "a.b"}
    (pair,) = pairs_of(path, columns=columns, where={"item.part": "test"})
    assert (pair.clean, pair.answers) == ("No light", (" y",))
    with pytest.raises(InputError, match=r"item\.says\.2"):
        lt.read_corpus(path, "item.says.2")


def test_rows_picks_one_of_several_lists(tmp_path):
    parts = {"train": [{"text": "a"}], "Test": [{"text": "b"}], "more": {"texts": ["c", "007"]}}
    for path in (typed(tmp_path, json.dumps(parts), name) for name in ("t.json", "t.yaml")):
        with pytest.raises(InputError, match="choose one with --rows train"):
            lt.read_corpus(path)
        assert list(lt.read_corpus(path, columns={"rows": "test"})) == ["b"]
        contexts = lt.read_contexts(path, columns={"rows": "more.texts"})
        assert [context.text for context in contexts] == ["c", "007"]
        (pair,) = pairs_of(path, columns={"rows": "train", "clean": "text"}, with_answers=False)
        assert pair.clean == "a"
        with pytest.raises(InputError, match=r"asks for dev, but .* train, test, more"):
            lt.read_corpus(path, columns={"rows": "dev"})
    with pytest.raises(InputError, match="is a single list"):
        lt.read_corpus(typed(tmp_path, "text\na\n"), columns={"rows": "test"})


def test_token_ids_of_a_corpus_lose_their_padding(saved):
    path = saved({"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]})
    assert list(lt.read_corpus(path)) == [(5, 6)]


def test_token_ids_in_memory():
    ids, wanted = [[5, 6], [7, 8]], [(5, 6), (7, 8)]
    for source in (
        ids,
        np.array(ids),
        [{"tokens": row} for row in ids],
        {"input_ids": ids},
        [{"input_ids": np.array([row])} for row in ids],
    ):
        assert list(as_corpus(source)) == wanted
    assert as_corpus(ids).digest != as_corpus(["[5, 6]", "[7, 8]"]).digest
    for row, cause in [
        ({"input_ids": [5, -100]}, "-100, which is not a token id"),
        ({"input_ids": [5], "pixel_values": [[0.5]]}, "pixel_values, which a corpus cannot"),
        ({"tokens": ["a", "b"]}, "not a list of token ids"),
        ({"input_ids": [5, 6], "token_type_ids": [0, 1]}, "cannot carry"),
    ]:
        with pytest.raises(InputError, match=cause):
            as_corpus([row])


def test_a_corpus_is_of_texts_or_of_token_ids():
    with pytest.raises(InputError, match="mixes texts and token ids"):
        as_corpus(["a", [5, 6]])


def test_a_no_break_space_in_a_pair_is_kept_and_warned_of(tmp_path):
    with pytest.warns(LenstapWarning, match="row 2: right holds a no-break"):
        (pair,) = pairs_of(typed(tmp_path, "clean,right\nAnn met,\u00a0Bo\n"))
    assert pair.answers == ("\u00a0Bo",)


def test_prompts_of_token_ids_have_answers_of_token_ids(saved):
    path = saved({"clean": [3, 4], "corrupt": [3, 5], "right": 7, "wrong": [8, 9]})
    if path.suffix == ".csv":
        with pytest.warns(LenstapWarning, match="read as text; for token ids, name it"):
            assert pairs_of(path)[0].clean == "[3, 4]"
        path.write_text('clean_ids,corrupt_ids,right,wrong\n"[3, 4]","[3, 5]",7,"[8, 9]"\n')
    (pair,) = pairs_of(path)
    assert (pair.clean, pair.corrupt, pair.answers) == ([3, 4], [3, 5], (7, [8, 9]))


def test_lists_spans_and_chats_read_alike_in_every_format(saved):
    spans = {"name": "Ann", "rest": " met"}
    row = {"clean": spans, "corrupt": ["Bo", " met"], "right": [" a", " b's"], "wrong": [" c"]}
    (pair,) = pairs_of(path := saved(row | {"messages": CHAT}))
    assert (pair.clean, pair.corrupt) == (spans, {"region 0": "Bo", "region 1": " met"})
    assert pair.answers == ([" a", " b's"], " c")
    assert [chat.messages for chat in lt.read_corpus(path)] == [CHAT]
    assert lt.read_contexts(path)[0].chat.messages == CHAT


@pytest.mark.parametrize("text", ["[1, 2]", '["a", "b"]', '{"a": "b"}', "[MASK]", '[{"role": 1}]'])
def test_a_text_in_brackets_stays_text(saved, text):
    path = saved({"text": text, "right": "[1]"}, {"text": "plain", "right": "{}"})
    assert list(lt.read_corpus(path)) == [text, "plain"]
    assert lt.read_contexts(path)[0].text == text
    found = pairs_of(path, columns={"clean": "text"})
    assert [(pair.clean, *pair.answers) for pair in found] == [(text, "[1]"), ("plain", "{}")]


def test_numpys_spelling_of_a_list_is_not_read_as_one_answer(tmp_path):
    with pytest.raises(InputError, match="right looks like a list"):
        pairs_of(typed(tmp_path, "clean,right\nAnn met,[' Bo' ' Cy']\n"))


@pytest.mark.parametrize(
    ("delimiter", "cells", "tags"),
    [
        (",", ["0.5", "NA", "2", "-inf"], [0.5, math.nan, 2.0, -math.inf]),
        (";", ["0,5", "", "1,234"], [0.5, math.nan, 1.234]),
        (";", ["1,234"], None),
        ("\t", ["3,5", "4,1"], None),
        (",", ["NA", "EU"], None),
        (",", ["NA", "none"], None),
        (",", ["007", "NA"], None),
    ],
)
def test_a_tag_is_a_number_only_among_numbers(tmp_path, delimiter, cells, tags):
    path = typed(
        tmp_path, "".join(f"{a}{delimiter}{b}\n" for a, b in [("text", "x"), *enumerate(cells)])
    )
    assert repr([row["x"] for row in lt.read_corpus(path, tags=True).tags()]) == repr(tags or cells)


@pytest.mark.parametrize(
    ("prompt", "subject", "parts"),
    [
        ("The port of {} is in", "Ely", ("The port of", " Ely", " is in")),
        ("A Nigerian left Niger, in", "Niger", ("A Nigerian left", " Niger", ", in")),
        ("An apple from Apple is", "Apple", ("An apple from", " Apple", " is")),
        ("In Python, {} is a", "Python", ("In", " Python", ", {} is a")),
        ("我去北京看", "北京", ("我去", "北京", "看")),
    ],
)
def test_a_subject_fills_its_slot_or_is_a_whole_word(tmp_path, prompt, subject, parts):
    row = {"prompt": prompt, "subject": subject, "answer": " x"}
    assert tuple(pairs_of(typed(tmp_path, json.dumps(row), "t.json"))[0].clean.values()) == parts


@pytest.mark.parametrize("stray", ["1,234", "#DIV/0!", "1 200"])
def test_a_cell_that_turns_numbers_into_text_is_named(tmp_path, stray):
    path = typed(tmp_path, f"text;x\na;1\nb;{stray}\nc;2\n")
    with pytest.warns(LenstapWarning, match=f"x is mostly numbers, .* its '{stray}'"):
        assert [row["x"] for row in lt.read_corpus(path, tags=True).tags()] == ["1", stray, "2"]


def test_a_subject_that_is_only_part_of_a_word_is_warned_of(tmp_path):
    with pytest.warns(LenstapWarning, match="only part of a word"):
        pairs_of(typed(tmp_path, "prompt,subject,answer\nBerlins Fluss ist die,Berlin, Spree\n"))


def test_nested_facts_and_counterfactuals(saved):
    fact = {"prompt": "{} is in", "subject": "Ely", "target_true": {"str": "England"}}
    (pair,) = pairs_of(saved({"case": 1, "requested_rewrite": fact}))
    assert ("".join(pair.clean.values()), pair.answers) == ("Ely is in", (" England",))
    path = saved({"prompt": "a", "flip": {"prompt": "b", "key": [1]}})
    assert pairs_of(path, columns={"corrupt": "flip"}, with_answers=False)[0].corrupt == "b"


def test_each_side_of_a_row_is_a_labelled_text_in_the_rows_group(saved):
    wanted = [("Tea? Yes", "positive"), ("Tea? No", "negative")]
    sides = {"positive": {"ask": "Tea?", "say": " Yes"}, "negative": {"ask": "Tea?", "say": " No"}}
    found = lt.read_contexts(saved(sides, sides))
    assert [(c.text, c.sense) for c in found] == wanted * 2 and "ask + say" in found.notes[-1]
    assert found[0].group == found[1].group != found[2].group == found[3].group
    columns = {"text": "q", "positive": "a", "negative": "b"}
    path = saved({"q": "Tea?", "a": " Yes", "b": " No"}, {"q": "Ink?", "a": " Yes", "b": ""})
    with pytest.warns(LenstapWarning, match="negative is empty"):
        found = lt.read_contexts(path, columns=columns, skip_bad_rows=True)
    assert [(c.text, c.sense) for c in found] == wanted
    (context,) = lt.read_contexts(saved({"text": "Tea?", "positive": "1", "negative": "0"}))
    assert (context.text, context.sense) == ("Tea?", None)


def test_what_unfolds_without_end_is_refused_and_plain_aliases_load(tmp_path):
    lists = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    merges = lists.replace("[x]", "{x: y}").replace("[*", "{<<: [*").replace("]\n", "]}\n")
    for name, content, cause in [
        ("t.yaml", lists, "aliases unfold"),
        ("t.yaml", merges, "aliases unfold"),
        ("t.yaml", "- " * 3000 + "a", "nested too deeply"),
        ("t.jsonl", '{"messages":' * 600 + "1" + "}" * 600, "nested too deeply|holds a dict"),
        ("t.json", "[" * 100_000, "not valid JSON"),
    ]:
        with pytest.raises(InputError, match=cause):
            lt.read_corpus(typed(tmp_path, content, name))
    path = typed(tmp_path, "- &one {text: a}\n- {<<: *one, n: 2}\n", "t.yaml")
    assert list(lt.read_corpus(path)) == ["a", "a"]


def test_read_contexts_takes_a_built_in_name():
    assert len(lt.read_contexts("builtin:light")) == 6
