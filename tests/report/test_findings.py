"""Each sentence of a report is printed for a table that makes it true, and not for a false one."""
# ruff: noqa: E501

import inspect
import re
from importlib import import_module

import pytest

from lenstap.interventions.causal.verdicts import DRIVES, SMALL, TOO_LITTLE, UNUSED
from lenstap.report.page import Chart
from lenstap.report.pages import corpus, decisions_findings, drift_findings
from lenstap.report.pages.drift_view import DriftView
from lenstap.studies.decisions.systems import CORRECTED
from tests.report.planted import NAN, PLANTED, changed, effects, table, whole

NEVER = whole(None, None)
SPANS = effects([0.4, 0.9], layer=0, span=["subject", "last"], clean=2.0, corrupt=0.0, n=8)
TRACE = {"patching": SPANS, "method": "trace", "span": "subject"}
ABLATED = {"patching.recovery": NAN, "ablate": "zero"}
LAST_BLOCK = {"patching.recovery": [0.1, 0.5, 1.0]}
UNSURE = {"use.low": -0.1}
NO_DOMINANCE = {"summary.context_dominance": NEVER}
NO_SEPARATION = {"last_step.separation": NAN}
MUTE = {"scores.normalised_validity": [1, 0.2]}
CORRECTING = {"summary.system": ["choice", CORRECTED, "constant"]}
FAILURE = {"step": 3, "layer": "embed", "phase": "forward", "error": "out of memory."}
CARD = {"card_bytes": 10**9, "headroom": 0.1, "length": 8}
TWO_MODELS = {"models": {name: {"n_tokens": 100} for name in "mn"}}


def words(*p):
    """A separation at state 1, for as many words as there are p-values."""
    names = [f"w{number}" for number in range(len(p))]
    return {
        "separation": table(
            word=names, metric="cosine", state=1, separation=0.2, adjusted=0.2, p=list(p), n=40
        )
    }


#: For each page: words of a sentence, the changes that make it true, and those that make it false.
# fmt: off
CASES = {
    "patch": [
        ("Patching state 2 restores the most: 80% of the gap.", {}, {"patching.recovery": 0.3}),
        ("Patching state 1 restores", {"site": "resid_pre"}, {}),
        ("between states 1 and 2", {"site": "resid_mid"}, {}),
        ("the MLP output of block 1", {"site": "mlp_out"}, {}),
        ("state 3 removes the most: 130%", {"direction": "noise"}, {}),
        ("80% of the gap, which could be chance", {"patching.low": -1.0}, {"patching.low": NAN}),
        ("No place restores any", {"patching.recovery": 0.0}, {}),
        ("No place stands out: each restores 30%", {"patching.recovery": 0.3}, {}),
        ("on the clean prompts, 2, and on the corrupt ones, 0.", {}, ABLATED),
        ("That is so in any model", LAST_BLOCK, LAST_BLOCK | {"site": "mlp_out"}),
        ("'subject' restores 40% of the gap, the most at", TRACE, TRACE | {"patching.recovery": [0, 1.0]}),
        ("in the 2 pairs that have it", {"patching.n": [8, 2, 8]}, {}),
        ("2 of the 3 places", {}, {"patching.recovery": 0.0}),
        ("state 3 works the other way, by 30%", {}, LAST_BLOCK),
        ("Zeroing state 2 changes the logit difference the most", ABLATED, ABLATED | {"patching.effect": 1.0}),
        ("No place stands out: each ablation", ABLATED | {"patching.effect": 1.0}, ABLATED),
        ("state 3 works the other way, to -0.6", ABLATED, ABLATED | {"patching.effect": [1, 2, 1.0]}),
        ("No ablation changes", ABLATED | {"patching.effect": 0.0}, ABLATED),
        ("there is no gap", {"patching.recovery": NAN}, {}),
        ("not finite", {"patching.recovery": NAN, "patching.effect": NAN}, {"patching.recovery": NAN}),
    ],
    "edges": [
        ("head 1 of block 0 to the logits matters most", {}, {"edges.recovery": 0.3}),
        ("restores an estimated 80%", {"method": "eap-ig"}, {}),
        ("alone removes 130%", {"direction": "noise"}, {}),
        ("of the gap, which could be chance", {"edges.low": -1.0}, {}),
        ("No edge restores any", {"edges.recovery": 0.0}, {}),
        ("No edge stands out", {"edges.recovery": 0.3}, {}),
        ("is 2 on the clean prompts and 0 on", {}, {"edges.recovery": NAN}),
        ("2 of the 3 edges", {}, {"edges.recovery": 0.3}),
        ("MLP to the logits works the other way, by 30%", {}, {"edges.recovery": [0, 0.8, 0]}),
        ("have the same metric", {"edges.recovery": NAN}, {"edges.recovery": NAN, "edges.effect": NAN}),
        ("No edge has a finite", {"edges.recovery": NAN, "edges.effect": NAN}, {}),
    ],
    "circuit": [
        ("8 of the model's 40 edges keeps 80%", {}, {"faithfulness.faithfulness": NAN}),
        ("interval 70% to 90%", {}, {"faithfulness.low": NAN}),
        ("choosing it, but that is not clearly more", {"faithfulness.random_high": 0.75}, {}),
        ("3 head(s), and undoes 60% of the KL", {}, {"faithfulness.kl_kept": NAN}),
        ("passes 100%", {"faithfulness.low": 1.1}, {}),
        ("The given circuit of 8", {"method": "given"}, {}),
        ("had no part in choosing it", {}, {"method": "given"}),
        ("the same heads and MLPs, keeps 10%", {}, {"faithfulness.random": NAN}),
        ("runs from block 0's MLP to key head 2", {}, {"edges": 0}),
        ("does not tell the clean", {"faithfulness.faithfulness": NAN}, {}),
    ],
    "compare": [
        ("No state is finite", {"similarity.cosine": NAN}, {}),
        ("Nothing turned", {"similarity.cosine": 1.0}, {"similarity.cosine": NAN}),
        ("turned most at state 2", {}, {"similarity.cosine": 0.5}),
        ("turned alike at every state", {"similarity.cosine": 0.5}, {}),
        ("changed most at state 1, where CKA is 0.600", {}, {"similarity.cka": 1.0}),
        ("CKA is 1 at every state", {"similarity.cka": 1.0}, {"similarity.cka": NAN}),
        ("at state 3, from 9.0 to 5.0", {}, {"similarity.effective_rank_b": 9.0}),
        ("turned most are ' bank' (0.400)", {}, {"moved.cosine": 1.0}),
        ("from 3.000 to 2.500 nats a token (-0.5). The KL", {}, {"output": None}),
        ("(-0.5), which could be chance", {"output.high": 0.1}, {}),
        ("on one text alone", {"output.low": NAN}, {}),
        ("predictions have not changed", {"output.kl": 0.0, "output.difference": 0.0}, {"output.difference": 0.0}),
        ("The loss is unknown", {"output.difference": NAN}, {}),
        ("cannot be said", {"use.by_construction": True}, {"use.verdict_b": TOO_LITTLE}),
        ("Neither model", {"use.verdict_a": UNUSED, "use.verdict_b": UNUSED}, {"use.verdict_a": SMALL, "use.verdict_b": UNUSED}),
        ("no clearly different effect", UNSURE, {}),
        ("no clearly different share", {"use.recovery_low": -0.1}, {"use.recovery_low": NAN}),
        ("a larger effect than in the base, above all at state 1", {}, {"use.recovery_low": 1e-7}),
        ("a smaller effect", {"use.difference": -1.0, "use.verdict_a": DRIVES, "use.verdict_b": TOO_LITTLE}, {}),
        ("That effect is how far", {}, {"use.by_construction": True}),
    ],
    "corpus": [
        ("Nothing could be measured", {"anisotropy.without_sinks": NAN}, {}),
        ("n: nothing could be measured", TWO_MODELS, {}),
        ("most alike at state 2", {}, {"anisotropy.without_sinks": 0.4}),
        ("is 0.40 at every state", {"anisotropy.without_sinks": 0.4}, {}),
        ("number 7, supplies 60%", {}, {"anisotropy.without_sinks": 0.001}),
        ("No single dimension", {"rogue_dimensions.share": 0.02}, {"rogue_dimensions.share": NAN}),
        ("40.0 times as long as other tokens', at state 1", {}, {"norms.sink_norm": NAN}),
        ("no longer resemble themselves by state 1", {}, {"half_life.n": [10, 90, 1, 1]}),
        ("resemble themselves to the last state", {"half_life.n": [10, 90, 1, 1]}, {}),
        ("later pieces by state 1, whole words by state 2", {}, {"half_life.state": whole(1, None, 1, 1)}),
        ("Context takes over for 50% of 2", {}, {"words": 0}),
        ("That share is 100% once", {}, {"words.context_dominance_adjusted": NEVER}),
        ("Position, and not context", {}, {"words.context_dominance_adjusted": NEVER}),
        ("turned, and not lost, at 2 of the 2 states", {}, {"rotation.rotated": 0.4}),
        ("at least 80% of held-out tokens, against at most 3%", {}, {"rotation.shuffled": NAN}),
        ("that shows no turn", {"rotation.unmapped": 0.7}, {}),
        ("no more than half of the held-out tokens at 1 of", {"rotation.rotated": [1, 1, 0.9, 0.2]}, {}),
        ("at least 80% of held-out tokens at every state", {"rotation.cosine": 0.5}, {}),
    ],
    "drift": [
        ("ratings is best at state 2, at 0.600, and ends at 0.500; on nouns", {}, {"relatedness.spearman": NAN}),
        ("ratings is 0.300 at every state", {"relatedness.spearman": 0.3}, {}),
        ("scores 0.900, which is as good", {"neighbour_accuracy.majority": 0.9}, {}),
        ("Separation is left out", {"separation.separation": NAN}, {}),
        ("never lie further apart", {"separation.separation": 0.0}, {"separation.separation": NAN}),
        ("“bank” lie furthest apart at state 2.", {}, {"separation.p": 0.4}),
        ("The labels lie", {"marked": False}, {}),
        ("equally far apart at every state", {"separation.separation": 0.2}, {}),
        ("at state 2, but that could be chance: shuffling", {"separation.p": 0.4}, {}),
        ("6 texts are too few", {"separation.p": 0.4, "separation.n": 6}, {"separation.p": 0.4}),
        ("chance among so many words", words(0.04, *[0.5] * 19), words(*[0.04] * 5, *[0.5] * 15)),
        ("For 1 of the words", words(0.001, 0.5), words(0.5, 0.5)),
        ("at 2 of the 4 states, first at state 1", {}, {"separation.p": NAN}),
        ("own embedding at state 1:", {}, {"summary.half_life": NEVER}),
        ("in 1 of the 2 texts, at state 1", {"summary.half_life": whole(1, None)}, {}),
        ("never loses its likeness", {"summary.half_life": NEVER}, {"summary.half_life": NEVER, "summary.final_identity": NAN}),
        ("from text to text at state 2", {}, {"identity.context": 1.0}),
        ("between texts is 1.000 at every state", {"identity.context": 1.0}, {"identity.context": NAN}),
        ("Position, and not context", {"summary.context_dominance": whole(0, 0)}, NO_DOMINANCE),
        ("Position, and not", {"summary.context_dominance": whole(0, 0)}, {"summary.context_dominance": whole(0, None)}),
        ("Context takes over at state 2", {}, NO_DOMINANCE),
        ("Context takes over only once", NO_DOMINANCE, {}),
        ("Context never takes over", NO_DOMINANCE | {"summary.context_dominance_adjusted": NEVER}, NO_DOMINANCE),
        ("The final norm's gain does most", {}, {"last_step.separation": 0.2}),
        ("between them rises from 0.500 to 0.950", NO_SEPARATION, NO_SEPARATION | {"last_step.between": 0.5}),
        ("That fall remains", {}, {"separation.adjusted": 0.5}),
        ("That fall vanishes", {"separation.adjusted": 0.5}, {"separation.adjusted": [0, NAN, 0, 0.5]}),
        ("No separation is lost", {"last_step.separation": 0.2}, {"last_step.separation": 0.0}),
        ("Head 3 of block 0 adds the most separation", {}, {"attribution.separation": 0.0}),
        ("The MLP of block 1 removes the most identity", {}, {"attribution.identity": NAN}),
        ("looks most at “river” (60%)", {}, {"sources.attention": 0.0}),
        ("its next token at state 1", {}, {"lens.output_rank": [9, 1, 9, 1.0]}),
        ("its next token only at state 2", {"lens.output_rank": [9, 9, 1, 1.0]}, {"lens.output_rank": NAN}),
    ],
    "comparison": [
        ("furthest apart 50% of the way through m", {}, {"models.peak_separation": -0.1}),
        ("which could be chance", {}, {"models.peak_separation": NAN}),
        ("No model has", dict.fromkeys(["models.half_life", "models.lowest_context", "models.peak_separation"], NAN), {}),
        ("within a label", {"marked": False}, {}),
        ("own embedding 25% of the way through m (state 1)", {}, {"models.half_life": NAN}),
        ("text to text 75% of the way", {}, {"models.lowest_context": NAN}),
    ],
    "windows": [
        ("changes most at state 1 (word bank), where it rises from 0.1 to 0.4", {}, {"windows.separation": 0.1}),
        ("it falls from 0.5", {"value": "identity"}, {}),
        ("changes alike everywhere", {"windows.separation": [0, 0, 1, 1.0]}, {}),
        ("is everywhere as it was", {"windows.separation": 0.1}, {"windows.separation": NAN}),
        ("both a first and a last window", {"windows": 2}, {}),
        ("two contexts that share one. This page shows identity", {"windows.separation": NAN}, {}),
        ("This page shows", {"windows.separation": NAN}, {"windows.separation": NAN, "windows.identity": NAN}),
        ("(the first measured), and uses that from step 10 on", {}, {"windows.used": False}),
        ("not been shown to use", {"windows.used": [False, True, False, False]}, {}),
        ("Cosine does not separate", {"windows.separated": False}, {"windows.verdict": None}),
        ("Separated means", {}, {"windows.verdict": None}),
    ],
    "decisions": [
        ("label) beats generation", {}, {"paired.p": 0.3}),
        ("is not clearly better than generation", {"paired.p": 0.3}, {}),
        ("only 20% of what it writes is a label: show it examples", MUTE, {}),
        ("begin its answer", MUTE | {"n_examples": 2}, MUTE),
        ("try a larger model", MUTE | {"n_examples": 2, "answer_prefix": "A:"}, MUTE | {"n_examples": 2}),
        ("Nothing here is clearly better", {"summary.p": 0.3}, {}),
        ("Nothing here", {"summary.over_constant": -0.1}, {}),
        ("Only fixed choice", {"summary.p": [0.01, 0.3, NAN]}, {}),
        ("Here fixed choice (90.0%, p = 0.001) and generation", {}, {"summary.p": NAN}),
        ("takes its accuracy from 90.0% to 70.0%", CORRECTING, {}),
        ("leaves its accuracy as it is", CORRECTING | {"summary.accuracy": 0.5}, CORRECTING),
        ("puts 80.0% of its probability", {}, {"summary.label_probability": NAN}),
        ("answers it would not give", {"summary.label_probability": 0.2}, {}),
        ("Every answer is exactly", {"invalid": 0, "scores.validity": 1.0}, {}),
        ("misses the exact format in 20 of 100", {}, {"scores.validity": 1.0}),
        ("95% sure of its answer, and is right 90%", {}, {"scores.calibration_error": NAN}),
        ("80.0% of held-out messages right at its best (state 2)", {}, {"readout.accuracy": NAN}),
        ("right at every state", {"readout.accuracy": 0.5}, {}),
        ("At no state", {"readout.separation_p": 0.3}, {"readout.separation_p": NAN}),
        ("others at state 1, and most so at state 2", {}, {"readout.separation_p": 0.3}),
    ],
    "capture": [
        ("50 tokens of c.txt at 2 of the model's 4 states, 2.0 MB", {}, {"keep": "last"}),
        ("the mean of each of 50 texts", {"keep": "mean"}, {}),
        ("and 1 other site", {"stored.state": whole(1, None)}, {}),
        ("lt.load('r')", {}, {"run": "s"}),
        ("its text's topic", {"tags": ["topic"]}, {}),
        ("2 of its 5 batches", {"resumed_steps": 2}, {}),
        ("own embedding at state 2,", {}, {"identity.identity": NAN}),
        ("at every stored state", {"identity.identity": 0.5}, {}),
    ],
    "check": [
        ("can capture and patch m. 2 of 2", {}, {"can_patch": False}),
        ("its patches cannot be trusted", {"can_patch": False}, {}),
        ("cannot be trusted to capture", {"can_patch": False, "can_capture": False}, {"can_patch": False}),
        ("replay (limited): slow", {"checks.status": ["passed", "limited"]}, {}),
        ("has the sites q, k", {"sites": ["q", "k"]}, {}),
    ],
    "memory": [
        ("No step was profiled", {"totals": 0}, {}),
        ("Step 3 failed in embed (forward): out of memory.", {"failure": FAILURE}, {}),
        ("to spare is 4 × 8 tokens", CARD | {"largest_batch": 4}, CARD | {"largest_batch": 0}),
        ("Not even one row", CARD | {"largest_batch": 0}, CARD),
        ("in train mode with LoRA of rank 4", {"mode": "train", "batch": 1, "length": 8, "lora": 4}, {}),
        ("were reserved", {"totals.reserved_bytes": 9999}, {}),
        (", gradients", {"memory.gradient_bytes": 10}, {}),
        ("holds most is blocks.0", {}, {"memory.parameter_bytes": [9000, 1000]}),
        ("keeps growing from step to step in blocks.0", {"memory.growth_bytes": [0, 64]}, {}),
        ("lenstap's own buffers", {"memory.layer": ["embed", "lenstap"]}, {}),
    ],
}
# fmt: on
_FINDERS = {
    "corpus": corpus.findings,
    "decisions": decisions_findings.findings,
    "drift": lambda *both: drift_findings.findings(DriftView(*both)),
}


@pytest.fixture
def findings(kind, monkeypatch):
    """Gives the page's sentences after some changes, and draws nothing."""
    module = import_module(f"lenstap.report.pages.{kind}")
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if function.__annotations__.get("return") is Chart:
            monkeypatch.setattr(module, name, lambda *_, **__: None)
    find = _FINDERS.get(kind, lambda *both: module.page(*both).findings)
    return lambda changes: " ".join(find(*changed(kind, changes)))


@pytest.mark.parametrize(
    ("kind", "words", "true", "false"),
    [pytest.param(k, *case, id=f"{k}: {case[0]}") for k, cases in CASES.items() for case in cases],
)
def test_a_sentence_is_printed_only_when_it_is_true(words, true, false, findings):
    assert words in findings(true)
    assert words not in findings(false)


@pytest.mark.parametrize("kind", PLANTED)
@pytest.mark.parametrize("value", [NAN, 0.0, 1.0])
def test_no_sentence_has_a_hole_where_a_table_is_missing_or_constant(kind, value, findings):
    for name, planted in PLANTED[kind][0].items():
        if kind != "decisions" or name == "readout":  # Its other tables count answers.
            columns = planted.select_dtypes(float)
            said = findings({f"{name}.{column}": value for column in columns})
            assert said and not re.search(r"\bnan\b|<NA>|None", said), name
