import pandas as pd
import pytest

import lenstap as lt
from lenstap.readers.contexts import RatedPair, as_contexts
from lenstap.studies.builtin import builtin_names, read_contexts
from tests.models import shared_data
from tests.words import locate


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    return folder / next(iter(files))


def marked(context):
    start, end = context.span()
    return f"{context.text[:start]}[{context.text[start:end]}]{context.text[end:]}"


def test_every_kind_of_input_gives_the_same_contexts(tmp_path):
    rows = [
        {"text": "A light bulb is light", "word": "light", "occurrence": 2, "sense": "NA"},
        {"text": "Light rain", "word": "Light", "id": "light-1"},
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "c.csv")
    found = lt.read_contexts(tmp_path / "c.csv")
    assert [marked(context) for context in found] == ["A light bulb is [light]", "[Light] rain"]
    assert [(c.id, c.sense) for c in found] == [("light-1b", "NA"), ("light-1", None)]
    assert found.by_word() == {"light": [0, 1]}
    for source in (rows, pd.DataFrame(rows), (lt.WordInContext(**row) for row in rows), found):
        assert as_contexts(source).records() == found.records()


def test_missing_and_ambiguous_words_are_reported_with_the_other_bad_rows(tmp_path):
    content = (
        "text,word,id,start\nso light,light,a,\nslightly,light,,\nlight light,light,,\n"
        "too light,light,a,\nso light,light,,x\n"
    )
    path = write(tmp_path, {"c.csv": content})
    causes = "(?s)row 3.*not a word.*row 4.*occurs 2 times.*row 5.*already used.*row 6.*number"
    with pytest.raises(lt.InputError, match=causes):
        lt.read_contexts(path)
    with pytest.warns(lt.LenstapWarning):
        found = lt.read_contexts(path, skip_bad_rows=True)
    assert (len(found), len(found.skipped)) == (1, 4)


def test_differences_that_cannot_be_seen_are_noted():
    rows = [("so\u00a0light", "Weight"), ("so light", "weight")]
    spaces, senses = as_contexts(lt.WordInContext(t, "light", s) for t, s in rows).notes
    assert "no-break" in spaces and "row 1" in spaces and "'Weight' and 'weight'" in senses


def test_the_layout_of_the_papers_experiments(tmp_path):
    content = 'experiments:\n  - {label: bat_animal, token: "Ġbat", prompt: "A bat flew."}\n'
    (context,) = lt.read_contexts(write(tmp_path, {"e.yaml": content}))
    assert (marked(context), context.id, context.sense) == ("A [bat] flew.", "bat_animal", "animal")


def test_rawc_uses_the_surface_form_and_holds_each_sentence_once(tmp_path):
    content = (
        "word,sentence1,sentence2,same,Class,mean_relatedness,v1,v2,string\n"
        "run,He ran home.,He ran away.,True,V,3.5,M1_a,M1_b,ran\n"
        "run,He ran home.,He ran shops.,False,V,1.25,M1_a,M2_a,ran\n"
    )
    found = lt.read_contexts(write(tmp_path, {"r.csv": content}))
    assert (found.format, found.by_word()) == ("rawc", {"run": [0, 1, 2]})
    assert [context.sense for context in found] == ["M1", "M1", "M2"]
    assert found.pairs[1] == RatedPair(0, 2, 1.25, False, None, "verb")
    assert found.subset([2, 0]).pairs == (RatedPair(1, 0, 1.25, False, None, "verb"),)


def test_wic_goes_by_index_not_by_lemma(tmp_path):
    files = {
        "dev.data.txt": 'be\tV\t0-4\tBe good .\t" We were , were we ?\n',
        "dev.gold.txt": "F\n",
        "train.data.txt": "go\tN\t1-1\tA go .\tMy go .\n",
        "train.gold.txt": "T\n",
    }
    dev = lt.read_contexts(write(tmp_path, files))
    assert [marked(context) for context in dev] == ["[Be] good .", '" We were , [were] we ?']
    both = lt.read_contexts(tmp_path)
    assert [(pair.split, pair.same) for pair in both.pairs] == [("train", True), ("dev", False)]
    write(tmp_path, {"dev.gold.txt": "F\nT\n"})
    with pytest.raises(lt.InputError, match=r"has 1 rows, but .*dev.gold.txt has 2"):
        lt.read_contexts(tmp_path)


def test_coarsewsd_by_file_word_or_root_with_indices_that_miss(tmp_path):
    files = {
        "bat/test.data.txt": "2\ta  b bat or bat\n3\t1\u00a02 bat or bat\n0\tthe bat\n",
        "bat/test.gold.txt": "0\n1\n0\n",
        "bat/train.data.txt": "0\tbat wings\n",
        "bat/train.gold.txt": "1\n",
        "bat/classes_map.txt": '{"0": "bat_club", "1": "bat_bat_(animal)"}',
    }
    test = lt.read_contexts(write(tmp_path, files))
    assert list(map(marked, test)) == ["a  b [bat] or bat", "1\u00a02 bat or [bat]", "the [bat]"]
    for path in (tmp_path, tmp_path / "bat"):
        found = lt.read_contexts(path)
        assert found.splits == ("train", "test", "test", "test")
        assert (found[0].id, found[0].sense) == ("bat-train-1", "bat_(animal)")
    write(tmp_path, {"bat/train.data.txt": "1\tbat or bat\n"})
    with pytest.raises(lt.InputError, match="row 1: word 1 is not 'bat', which occurs 2 times"):
        lt.read_contexts(tmp_path)
    with pytest.raises(lt.InputError, match="expected word, part of speech"):
        lt.read_contexts(tmp_path / "bat", format="wic")


@pytest.mark.parametrize(
    ("name", "words", "pairs"),
    [("raw-c/raw-c.csv", 112, 672), ("wic", 1635, 5428 + 638), ("coarsewsd-20", 10, 0)],
)
def test_the_published_data_sets_load_without_a_bad_row(name, words, pairs):
    found = lt.read_contexts(shared_data(name))
    assert (len(found.by_word()), len(found.pairs)) == (words, pairs)
    assert len({context.id for context in found}) == len(found)


def test_built_in_contexts_say_where_they_come_from():
    for name in builtin_names():
        assert "model-labelled" in read_contexts(name).notes[0]
    assert "reconstruction" in read_contexts("builtin:light").notes[0]
    with pytest.raises(lt.InputError, match=r"choose from .*builtin:lead-bank"):
        read_contexts("builtin:dark")


def test_labelled_texts_need_no_word_and_may_use_other_names(tmp_path, tokenizer):
    content = "Statement,label,next,country\nThe bank is wet.,1, so,A\nThe lead is dry.,0,,B\n"
    path = write(tmp_path, {"c.csv": content})
    found = lt.read_contexts(path, columns={"text": "statement", "answer": "next"})
    assert [(c.sense, c.answer, c.id) for c in found] == [
        ("1", " so", "concept-1"),
        ("0", None, "concept-2"),
    ]
    assert not found.marked and "last token" in found.notes[0]
    assert locate(tokenizer, found[0]).through_word == tuple(tokenizer.encode(found[0].text))
    assert as_contexts(list(found)).records() == found.records()
    other = as_contexts(pd.read_csv(path), columns={"text": "statement", "sense": "country"})
    assert [context.sense for context in other] == ["A", "B"]


@pytest.mark.parametrize(
    ("content", "columns", "cause"),
    [
        ("text,word\nso light,\n", None, "word is empty"),
        ("text,wrd,start\nso light,light,3\n", None, "need a word"),
        ("text,word,start\nso light,light,1e30\n", None, "where the text has ''"),
        ("text,word\nso light,light\n", {"sense": "kind"}, "no column named kind"),
        ("statement\nso light\n", {"statement": "text"}, "name comes first"),
    ],
)
def test_a_slip_is_not_taken_for_a_table_without_words(tmp_path, content, columns, cause):
    with pytest.raises(lt.InputError, match=cause):
        lt.read_contexts(write(tmp_path, {"c.csv": content}), columns=columns)


def test_an_answer_whose_space_cannot_show_is_refused_under_any_name(tmp_path):
    content = 'text, label, next\nThe cat, one, " is"\nThe cats, two, are\n'
    path = write(tmp_path, {"c.csv": content})
    with pytest.warns(lt.LenstapWarning, match=r'row 3: answer may .* as " are" or "are"'):
        found = lt.read_contexts(path, columns={"answer": "next"}, skip_bad_rows=True)
    assert [(context.sense, context.answer) for context in found] == [("one", " is")]


def test_stray_spaces_in_a_published_layout(tmp_path):
    lines = "go \tN \t1-1\tA\u00a0go .\tMy go .\ngo\tN\t1-1\tOne go .\tNo go .\n"
    found = lt.read_contexts(write(tmp_path, {"dev.data.txt": lines}))
    assert found.by_word() == {"go": [0, 1, 2, 3]}
    assert found.pairs[0] == RatedPair(0, 1, None, None, "dev", "noun")
    assert "1 text(s) hold a leading, no-break" in found.notes[0]
