import gzip
import json

import pytest

from lenstap import InputError
from lenstap.readers.prompt_pairs import read_prompt_pairs
from tests.models import shared_data

CLEAN, CORRUPT = "Ann met Bo. Bo waved to", "Ann met Bo. Cy waved to"


def read(tmp_path, name, content, **options):
    text = content if isinstance(content, str) else json.dumps(content)
    data = gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()
    (tmp_path / name).write_bytes(data)
    return read_prompt_pairs(tmp_path / name, **options)[0]


@pytest.mark.parametrize(
    ("name", "content", "answers"),
    [
        ("ours.csv", f"clean,corrupt,right,wrong\n{CLEAN},{CORRUPT},12,7\n", ("12", "7")),
        (
            "eap.csv",
            f",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n3,{CLEAN},{CORRUPT},x,12,7",
            (12, 7),
        ),
        (
            "bias.csv",
            f"clean,corrupted,clean_answer_idx,corrupted_answer_idx,label\n{CLEAN},{CORRUPT},12,7,0",
            (12, 7),
        ),
        (
            "auto.json",
            {
                "seq_labels": ["a", "b"],
                "prompts": [
                    {"clean": CLEAN, "corrupt": CORRUPT, "answers": [" Ann"]}
                    | {"wrong_answers": [" Bo", " Cy"]}
                ],
            },
            (" Ann", [" Bo", " Cy"]),
        ),
        (
            "features.json",
            {"clean_prefix": CLEAN, "patch_prefix": CORRUPT}
            | {"clean_answer": " Ann", "patch_answer": " Bo", "case": "x"},
            (" Ann", " Bo"),
        ),
    ],
)
def test_the_fields_layouts_load_as_they_are(tmp_path, name, content, answers):
    (pair,) = read(tmp_path, name, content)
    assert (pair.clean, pair.corrupt, pair.answers) == (CLEAN, CORRUPT, answers)


def test_columns_choose_among_the_files_own_and_ids_stay_ids(tmp_path):
    content = f"clean,corrupted,Hard One,correct_idx,incorrect_idx\n{CLEAN},x,{CORRUPT},12,7\n"
    columns = {"corrupt": "hard one", "right": "incorrect_idx", "wrong": "correct_idx"}
    (pair,) = read(tmp_path, "p.csv", content, columns=columns)
    assert (pair.corrupt, pair.answers) == (CORRUPT, (7, 12))


def test_greater_thans_index_is_a_year(tmp_path):
    lasted = "It lasted from the year {} to the year 14".format
    (pair,) = read(
        tmp_path, "p.csv", f"clean,corrupted,correct_idx\n{lasted(1496)},{lasted(1401)},96"
    )
    later, earlier = pair.answers
    assert (later, earlier[:2], len(earlier)) == (["97", "98", "99"], ["00", "01"], 97)


def test_regions_become_spans_and_where_picks_rows(tmp_path):
    rows = [
        {"task": task, "split": split, "base": ["A", "", " cat"], "src": ["A", " big", " dog"]}
        | {"base_label": " purrs", "src_label": " barks"}
        for task, split in (("pets", "train"), ("pets", "test"), ("other", "test"))
    ]
    content = "\n".join(map(json.dumps, rows))
    (pair,) = read(tmp_path, "p.jsonl.gz", content, where={"task": "pets", "split": "test"})
    assert pair.clean == {"region 0": "A", "region 1": "", "region 2": " cat"}
    assert (pair.answers, pair.origin[-5:]) == ((" purrs", " barks"), "row 2")
    with pytest.raises(InputError, match="task=pest; there are pets, other"):
        read(tmp_path, "p.jsonl.gz", content, where={"task": "pest"})


def test_a_fact_is_cut_at_the_subject_that_its_template_means(tmp_path):
    fact = {"subject": "Ely", "attribute": "England", "template": "In Ely news, {} is in"}
    (pair,) = read(tmp_path, "facts.json", [fact | {"prompt": "In Ely news, Ely is in"}])
    assert pair.clean == {"start": "In Ely news,", "subject": " Ely", "relation": " is in"}
    assert (pair.corrupt, pair.answers) == (None, (" England",))


@pytest.mark.parametrize(
    ("content", "columns", "cause"),
    [
        ("clean,corrupt\na,b", None, "no column named right or wrong"),
        ("clean,corrupted,correct_idx\na,b,12", None, "no column named wrong"),
        ("clean,corupt,right,wrong\na,b,c,d", None, "no column named corrupt"),
        ("clean,corrupt,correct_idx,incorrect_idx\na,b, Ann,7", None, "row 2: .*not a number"),
        ("clean,corrupt,right,wrong\na,b,c,c", None, "both 'c'"),
        ("clean,corrupt,right,wrong\na,b,c,d", {"right": "gold"}, "no column named gold"),
        ("clean,corrupt,gold,wrong\na,b,c,d", {"gold": "right"}, "name comes first"),
    ],
)
def test_refusals(tmp_path, content, columns, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "p.csv", content, columns=columns)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("eap-ig/prompts/ioi.csv", 1000),
        ("eap-ig/prompts/greater-than.csv", 1000),
        ("eap-ig/prompts/gender-bias.csv", 986),
        ("causalgym/pairs.jsonl.gz", 29 * 500),
        ("rome-known-1000/known_1000.json", 1209),
    ],
)
def test_the_published_files_load_without_a_bad_row(name, count):
    assert len(read_prompt_pairs(shared_data(name))[0]) == count


def test_a_file_typed_with_spaces_must_quote_its_answers(tmp_path):
    start = f"clean, corrupt, right, wrong\n{CLEAN}, {CORRUPT}, "
    (pair,) = read(tmp_path, "p.csv", start + '" Ann", "Bo"\n')
    assert (pair.corrupt, pair.answers) == (CORRUPT, (" Ann", "Bo"))
    for answers in ("Ann, Bo", " Ann,  Bo"):
        with pytest.raises(InputError, match=r'row 2: right may .* quotes, as " Ann" or "Ann"'):
            read(tmp_path, "p.csv", start + answers)
    (pair,) = read(tmp_path, "p.csv", "clean, corrupt, correct_idx, incorrect_idx\na, b, 12, 7")
    assert pair.answers == (12, 7)
