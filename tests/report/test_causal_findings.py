"""Each sentence of the causal test's page, with a planted case for it and one against."""

from math import nan

import numpy as np
import pandas as pd
import pytest

from lenstap.interventions.causal.verdicts import COPYING, DRIVES, NOT_FINITE
from lenstap.report.page import draw_page
from lenstap.report.pages import causal_findings as say
from tests.interventions.planted import planted_contexts, planted_model
from tests.interventions.test_causal import CONTRAST, causal

ROW = {
    "verdict": DRIVES,
    "by_construction": False,
    "reason": "its own reason",
    "readout_source": "given",
    "accuracy": [0.6, 0.9],
    "accuracy_chance": 0.5,
    "separation_p": 0.001,
    "p": 0.001,
    "specificity_p": 0.002,
    "effect": [1.0, 2.0],
    "low": 0.5,
    "high": 2.5,
    "recovery": 0.4,
    "share_of_full": 0.8,
}
GAP = {"gap": 5.0, "low": 4.0, "high": 6.0, "clear": True, "advice": "give more groups"}
UNUSED = {"verdict": "separated but not used"}
LOSING, WINNING = {"placebos": [0.1] * 18 + [2.5]}, {"placebos": [0.1] * 19}


def tables(word="bat", *, placebos=(), labels="ab", gap=(), writer_p=None, **columns):
    """Two states of one word. Placebos are at the second."""
    found = {
        "verdicts": pd.DataFrame({"state": [1, 2]} | ROW | columns),
        "gaps": pd.DataFrame([GAP | dict(gap)]),
        "contrast_tokens": pd.DataFrame({"sense": list(labels)}),
    }
    if placebos:
        nouns = range(len(placebos))
        found["placebos"] = pd.DataFrame({"state": 2, "placebo": nouns, "effect": placebos})
    if writer_p:
        row = {"state": 2, "role": "writer", "component": "a0.h1", "effect": 0.5, "p": writer_p}
        found["components"] = pd.DataFrame([row])
    return {name: table.assign(word=word) for name, table in found.items()}


def of_word(marked=True, suffix="", predicts="next", subspace="means", **case):
    manifest = {"marked": marked, "suffix": suffix, "predicts": predicts, "subspace": subspace}
    return list(say.of_word(tables(**case), manifest))


def overall(cases):
    each = [tables(f"w{number}", **case) for number, case in enumerate(cases)]
    names = {name for own in each for name in own}
    joined = {name: pd.concat([own[name] for own in each if name in own]) for name in names}
    return list(say.overall(joined, {"marked": True}))


def mixed(verdict, **columns):
    return {"verdict": [verdict, DRIVES], **columns}


HEADLINES = [
    ("Yes: at states 1–2 the separation drives", {}, {"by_construction": [False, True]}),
    ("Yes", {}, UNUSED),
    ("the given direction drives", {"subspace": "given 1f"}, {}),
    ("at state 2 no placebo does as much, which by chance holds for 1 word in 20", WINNING, LOSING),
    ("It is the word's sense", WINNING, LOSING),
    ("It is the word's sense", WINNING, {"placebos": [0.1] * 5}),
    ("It is the word's sense", WINNING, {"placebos": [2.0] * 19}),
    ("It is the word's sense", WINNING, {"placebos": [nan] * 19}),
    ("It is the word's sense", WINNING, {"placebos": [0.1] * 18 + [nan]}),
    ("contexts may be enough", LOSING, WINNING),
    ("among so few that could be chance", {"placebos": [0.1] * 5}, WINNING),
    ("Without placebos", {}, LOSING),
    ("Without placebos", {}, {"marked": False}),
    ("at least one pair", {"labels": "abc"}, {}),
    ("(p = 0.04), so it could be chance", {"p": 0.04}, {"p": [0.04, 0.001]}),
    ("could be chance", {"specificity_p": 0.03}, {}),
    ("untrained model might pass", {"specificity_p": nan}, {}),
    ("no verdict on the senses of 'bat' (a, b): its own", {"verdict": "too little data"}, UNUSED),
    ("by copying", {"verdict": "no independent readout", "reason": COPYING}, {}),
    ("no independent readout", {"verdict": "not separated", "readout_source": "model"}, {}),
    ("fixed by construction", {"by_construction": True}, {"by_construction": [False, True]}),
    ("(a, b), since its own reason", {"verdict": "gap of the wrong sign"}, UNUSED),
    ("No state is shown to drive", UNUSED, mixed("separated but not used")),
    (
        "at states 1–2 the senses are not separated by cosine",
        {"verdict": "not separated"},
        {"verdict": ["not separated", DRIVES], "by_construction": [False, True]},
    ),
]
DETAILS = [
    ("taken after ' in'", {"suffix": " in"}, {}),
    ("the classes that stand for each sense.", {"predicts": "classes"}, {}),
    ("taken at the mask", {"predicts": "mask", "suffix": " [MASK]."}, {}),
    ("taken at the last token", {}, {"predicts": "classes"}),
    ("the contexts' answers", {"readout_source": "answers"}, {}),
    ("which the model never sees", {"readout_source": "text"}, {}),
    ("from the model's own logits", {"readout_source": "model"}, {}),
    ("is 5.00 logits (4.00 to 6.00).", {}, {"gap": {"clear": False}}),
    ("The gap", {}, {"gap": {"gap": nan}}),
    ("or give more groups", {"gap": {"clear": False}}, {}),
    ("At state 2, giving", {}, {"verdict": [DRIVES, "not specific"]}),
    ("moves the readout", {}, UNUSED | {"effect": nan}),
    ("40% of the gap", {}, {"recovery": nan}),
    ("80% of the whole state's", {}, {"share_of_full": nan}),
    ("that could be chance", UNUSED | {"p": 0.3}, UNUSED),
    ("under a tenth", mixed("small effect"), {}),
    ("can steer", mixed("steerable only"), {}),
    ("other outputs as much", mixed("not specific"), {}),
    ("hardly moves this readout", mixed("separated but not used"), {}),
    ("At state 1 the senses are not separated by cosine", mixed("not separated"), {}),
    ("too little data", mixed("too little data"), mixed("too little data", reason=NOT_FINITE)),
    ("not finite", mixed("too little data", reason=[NOT_FINITE, ""]), mixed("too little data")),
    ("60% to 90% of held-out contexts, by state", {}, {"accuracy": 0.5}),
    ("right about 50% of held-out contexts, against", {"accuracy": 0.5}, {}),
    ("A probe", {}, {"accuracy": nan}),
    ("is 2.00 logits, against 0.10 for a typical placebo", WINNING, WINNING | UNUSED),
    ("ranks 2 of 20", LOSING, WINNING),
    ("written above all by head 1 of block 0", {"writer_p": 0.01}, {"writer_p": 0.5}),
    ("written by no one head", {"writer_p": 0.5}, {"writer_p": 0.01}),
]
TOO_FEW = {"verdict": "too little data"}
ACROSS_WORDS = [
    ("For 2 of 2 words", [{}, {}, TOO_FEW], [{}, UNUSED]),
    ("For 0 of", [UNUSED] * 2, [{"by_construction": True}] * 2),
    ("some state, which could be chance", [{}, *[UNUSED] * 9], [{}] * 3 + [UNUSED] * 7),
    ("no verdict on 1 of the 2 words; for 'w1', its own reason", [{}, TOO_FEW], [{}, UNUSED]),
    ("no verdict on any", [TOO_FEW] * 2, [{}, TOO_FEW]),
    ("Without placebos", [{}, {}], [WINNING, LOSING]),
    ("In 2 of those 3 the word", [WINNING, WINNING, LOSING], [WINNING, LOSING, LOSING]),
    ("so it is the word's sense", [WINNING] * 2, [LOSING] * 2),
    ("so it is the word's sense", [WINNING] * 3 + [LOSING] * 7, [WINNING] + [LOSING] * 9),
    ("In 1, the senses' contexts may be enough", [WINNING, LOSING], [WINNING] * 2),
]


@pytest.mark.parametrize(("words", "true", "false"), HEADLINES)
def test_a_headline_is_printed_only_where_it_holds(words, true, false):
    assert words in of_word(**true)[0]
    assert words not in of_word(**false)[0]


@pytest.mark.parametrize(("words", "true", "false"), DETAILS)
def test_a_later_sentence_is_printed_only_where_it_holds(words, true, false):
    assert words in " ".join(of_word(**true)[1:])
    assert words not in (said := " ".join(of_word(**false)[1:])) and "nan" not in said


@pytest.mark.parametrize(("words", "true", "false"), ACROSS_WORDS)
def test_a_sentence_across_words_is_printed_only_where_it_holds(words, true, false):
    assert words in " ".join(overall(true))
    assert words not in " ".join(overall(false))


def test_a_panel_with_nothing_to_show_says_why():
    options = {"contrast": CONTRAST, "states": [1], "detail": False}
    result = causal(planted_model(read=True), planted_contexts(10), **options)

    def notes(**missing):
        own = result.tables | {"verdicts": result.verdicts.assign(**missing)}
        figure = draw_page("causal", own, result.manifest, ()).figures[0].figure
        return [text.get_text() for ax in figure.axes for text in ax.texts]

    assert notes() == ["Nothing to show: no probe is fitted without detail"]
    assert notes(accuracy=1.0) == []
    assert len(notes(**dict.fromkeys(["separation", "effect", "share_of_full"], np.nan))) == 4
