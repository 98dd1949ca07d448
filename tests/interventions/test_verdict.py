from dataclasses import replace
from math import nan

import pytest
import torch

import lenstap as lt
from lenstap.interventions.causal.verdicts import Evidence, Interval, verdict
from tests.interventions.planted import SENSES, planted_contexts, planted_model
from tests.interventions.test_causal import CONTRAST, causal
from tests.models import tiny_model

CONVINCING = Evidence(
    sets=20,
    readout_source="text",
    separation_p=0.001,
    has_path=True,
    gap=2.0,
    gap_is_clear=True,
    sense=Interval(0.8, 0.6, 1.0),
    recovery=Interval(0.4, 0.3, 0.5),
    p=0.001,
    specificity_p=0.002,
    full=Interval(1.0, 0.7, 1.3),
    full_p=0.001,
    controls=(0.01, -0.05),
)
NO_GAP = {"gap_is_clear": False, "recovery": Interval(nan, nan, nan)}
TINY = {"sense": Interval(0.08, 0.07, 0.09), "recovery": Interval(0.04, 0.02, 0.06)}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "drives the logits"),
        ({"specificity_p": nan}, "drives the logits"),
        ({"sets": 7}, "too little data"),
        ({"separation_p": 0.05}, "not separated"),
        ({"has_path": False}, "no path to the readout"),
        ({"readout_source": "model"}, "no independent readout"),
        ({"gap": -2.0, "sense": Interval(-0.8, -1, -0.6)}, "gap of the wrong sign"),
        ({"sense": Interval(-0.8, -1, -0.6)}, "too little data"),
        ({"sense": Interval(nan, nan, nan)}, "too little data"),
        ({"p": 0.3}, "too little data"),
        ({"controls": (0.0, -0.9)}, "too little data"),
        ({"specificity_p": 0.2}, "not specific"),
        (TINY, "small effect"),
        (TINY | {"p": 0.3}, "separated but not used"),
        (TINY | {"specificity_p": 0.3}, "separated but not used"),
        ({"full": Interval(0.0, -0.1, 0.1), "full_p": 0.9}, "steerable only"),
        ({"full": Interval(0.05, 0.04, 0.06)}, "steerable only"),
        ({"full": Interval(0.5, -0.5, 1.5), "full_p": 0.4}, "too little data"),
        (NO_GAP, "too little data"),
        (TINY | NO_GAP | {"p": 0.9}, "too little data"),
        (TINY | NO_GAP | {"p": 0.9, "readout_source": "given"}, "separated but not used"),
        (NO_GAP | {"p": 0.9, "readout_source": "given"}, "too little data"),
    ],
)
def test_each_condition_alone_changes_the_verdict(change, expected):
    assert verdict(replace(CONVINCING, **change))[0] == expected


def test_a_verdict_without_specificity_says_so():
    assert "untrained" in verdict(replace(CONVINCING, specificity_p=nan))[1]
    assert "untrained" not in verdict(CONVINCING)[1]


def test_das_where_the_means_span_less_than_the_full_rank():
    contexts = planted_contexts(8, SENSES)
    # Two lengths give state 0, which holds only the position, two distinct means for three senses.
    for context in contexts:
        words = context["text"].split()[-4:]
        context["text"] = " ".join(["w9"] * (context["sense"] == "a") + words)
    result = causal(tiny_model(num_hidden_layers=1), contexts, subspace="das", folds=2, states=[0])
    assert result.effects.effect.notna().all()


def test_an_overflow_before_any_patch_is_named():
    model = planted_model(read=True)
    model.model.layers[0].self_attn.o_proj.weight.data[3, 0] = torch.inf
    with pytest.raises(lt.LenstapError, match="not finite"):
        causal(model, planted_contexts(3), fast=False)


def test_an_overflow_at_the_readout_gives_no_verdict(tmp_path):
    model = planted_model(read=True)
    model.lm_head.weight.data[3] = torch.nan
    result = causal(model, planted_contexts(), contrast=CONTRAST, fast=False)
    assert result.verdicts.verdict[1] == "too little data"
    assert result.effects.p.isna()[result.effects.state == 1].all()
    assert "not finite" in result.verdicts.note[1]
    assert lt.save(result, tmp_path).exists()


def test_words_without_a_verdict_are_not_reported_as_a_null_result(tmp_path):
    contexts = [c for word in ("light", "bank") for c in planted_contexts(3, word=word)]
    report = lt.save(causal(planted_model(read=True), contexts), tmp_path).read_text()
    assert "no verdict on any of the 2 words" in report
    assert "For 0 of 2" not in report
