from math import nan
from types import SimpleNamespace

import pytest
import torch

import lenstap as lt
from lenstap.interventions.causal.estimates import verdict
from tests.interventions.planted import SENSES, planted_contexts, planted_model
from tests.interventions.test_causal import CONTRAST, causal
from tests.models import tiny_model


@pytest.mark.parametrize(
    ("effect", "low", "high", "p", "expected"),
    [
        (0.01, -0.03, 0.05, 0.9, "separated but not used"),
        (1.5, -0.5, 3.5, 0.3, "too little data"),
        (-1.5, -2.0, -1.0, 0.001, "too little data"),
        (1.5, 1.0, 2.0, 0.001, "drives the logits"),
        (nan, nan, nan, nan, "too little data"),
    ],
)
def test_without_a_gap_not_used_needs_an_interval_that_rules_out_an_effect(
    effect, low, high, p, expected
):
    nothing = SimpleNamespace(effect=0.0, recovery=0.0, recovery_low=0.0)
    rows = {(n, r): nothing for n in ("sense", "random", "shuffled") for r in ("contrast", "kl")}
    rows["sense", "contrast"] = SimpleNamespace(
        effect=effect, low=low, high=high, p=p, recovery=nan
    )
    assert verdict(20, 0.001, rows)[0] == expected


@pytest.mark.parametrize(
    ("low", "high", "p", "expected"),
    [
        (0.02, 0.06, 0.001, "separated but not used"),
        (-0.05, 0.4, 0.3, "too little data"),
        (-0.5, -0.3, 0.001, "too little data"),
        (0.3, 0.5, 0.001, "drives the logits"),
    ],
)
def test_with_a_gap_the_recoverys_interval_decides(low, high, p, expected):
    rows = {(name, "contrast"): SimpleNamespace(effect=0.0) for name in ("random", "shuffled")}
    middle = (low + high) / 2
    rows["sense", "contrast"] = SimpleNamespace(
        effect=middle, recovery=middle, recovery_low=low, recovery_high=high, p=p
    )
    assert verdict(20, 0.001, rows)[0] == expected


def test_das_where_the_means_span_less_than_the_full_rank():
    contexts = planted_contexts(8, SENSES)
    # Two lengths give state 0, which holds only the position, two distinct means for three senses.
    for context in contexts:
        words = context["text"].split()[-4:]
        context["text"] = " ".join(["w9"] * (context["sense"] == "a") + words)
    result = causal(tiny_model(num_hidden_layers=1), contexts, subspace="das", folds=2)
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
    assert "too little data to judge any of the 2 words" in report
    assert "For 0 of 2" not in report
