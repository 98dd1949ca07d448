import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lenstap import InputError, WordInContext
from tests.models import tiny_tokenizer
from tests.words import locate

WORDS = ["light", "slightly", "lights", "twilight", "café", "cafés", "naïve", "Zürich", "🙂a"]
REAL = ["openai-community/gpt2", "EleutherAI/pythia-160m"]


@pytest.fixture(
    scope="module",
    params=["left", "right", *(pytest.param(name, marks=pytest.mark.pretrained) for name in REAL)],
)
def any_tokenizer(request):
    if request.param in REAL:
        return AutoTokenizer.from_pretrained(request.param, padding_side="left")
    return tiny_tokenizer(padding_side=request.param)


@settings(derandomize=True, deadline=None, database=None)
@given(
    before=st.lists(st.sampled_from(WORDS), max_size=5),
    word=st.sampled_from(WORDS[:-1]),
    after=st.lists(st.sampled_from(WORDS), max_size=3),
    gap=st.sampled_from([" ", ", ", " — "]),
    form=st.sampled_from(["NFC", "NFD"]),
    by_start=st.booleans(),
    bos=st.booleans(),
)
def test_the_located_tokens_are_those_that_the_word_adds_to_its_prefix(
    any_tokenizer, before, word, after, gap, form, by_start, bos
):
    prefix = unicodedata.normalize(form, "".join(other + gap for other in before))
    through = prefix + unicodedata.normalize(form, word)
    text = through + "".join(gap + other for other in after)
    which = {"start": len(prefix)} if by_start else {"occurrence": before.count(word) + 1}
    target = locate(any_tokenizer, WordInContext(text, word, **which), bos=bos)

    def token_ids(piece):
        return (*[any_tokenizer.bos_token_id] * bos, *any_tokenizer.encode(piece))

    assert target.token_ids == token_ids(text)
    assert target.through_word == token_ids(through)
    # A lone space before a rare word may be a token of its own, and is then no part of the word.
    assert target.token_ids[: target.first] in (token_ids(prefix.rstrip(" ")), token_ids(prefix))
    assert any_tokenizer.decode(target.token_ids[target.first]).strip(" ")


@pytest.mark.parametrize(
    ("text", "word", "which", "span"),
    [
        ("slightly light", "light", {}, (9, 14)),
        ("a light bulb is light", "light", {"occurrence": 2}, (16, 21)),
        ("Light rain", "light", {}, (0, 5)),
        ("Light is light", "light", {}, (9, 14)),
        ("Light is light", "light", {"occurrence": 1}, (0, 5)),
        ("Light is light", "light", {"occurrence": 2}, (9, 14)),
        ("cafe\u0301 cafe", "cafe", {}, (6, 10)),
        ("the bank's door", "bank", {}, (4, 8)),
        ("in New York", "New York", {}, (3, 11)),
        ("use c++ (a lot)", "c++", {}, (4, 7)),
        ("은행나무 옆 은행에서도 봤다", "은행", {}, (7, 9)),
        ("我去银行了", "银行", {}, (2, 4)),
    ],
)
def test_spans(text, word, which, span):
    assert WordInContext(text, word, **which).span() == span


@pytest.mark.parametrize(
    ("text", "which", "cause"),
    [
        ("slightly", {}, r"not a word of.*give start \(1\)"),
        ("a light bulb is light", {}, "occurs 2 times"),
        ("so light", {"occurrence": 0}, "counted from 1"),
        ("so light", {"occurrence": 2}, "occurs 1 time"),
        ("so light", {"start": 2}, "where the text has ' ligh'"),
        ("light light", {"start": 0, "occurrence": 2}, "disagree"),
    ],
)
def test_a_word_that_cannot_be_pinned_down_is_refused(text, which, cause):
    with pytest.raises(InputError, match=f"f.csv, row 3: .*{cause}"):
        WordInContext(text, "light", origin="f.csv, row 3", **which).span()


def test_a_word_that_shares_its_token_is_refused(tokenizer):
    with pytest.raises(InputError, match="no tokens of its own"):
        locate(tokenizer, WordInContext("felt slightly", "light", start=6))
