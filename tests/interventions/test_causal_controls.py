"""The causal test against what should fool it, and each of its statistics against one by hand."""

import math
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from transformer_lens.tools.analysis.interchange import SubspaceInterchange, mean_difference_basis

import lenstap as lt
from tests.interventions.planted import SENSES, planted_contexts, planted_model
from tests.interventions.test_causal import CONTRAST, TOKENIZER, at, causal
from tests.interventions.test_patch import activation
from tests.models import tiny_model

DRIVES = "drives the logits"


def ids(text):
    return torch.tensor([TOKENIZER(text).input_ids])


def topical(per_sense, seed):
    """Each sense has words of its own, before the word and after it."""
    rng = np.random.default_rng(seed)

    def words(topic, count):
        return [f"w{n}" for n in rng.integers(0, 12, count) + 12 * topic]

    return [
        {"text": " ".join([*words(n, 5), "light", *words(n + 2, 6)]), "word": "light", "sense": s}
        for n, s in enumerate("ab")
        for _ in range(per_sense)
    ]


def test_untrained_models_do_not_drive_though_their_own_logits_would_say_so():
    drives, circular = 0, 0
    for seed in range(20):
        model = tiny_model(["gpt2", "gpt_neox"][seed % 2], seed=seed)
        options = {"states": [1, 2], "detail": False, "seed": seed}
        verdicts = causal(model, topical(30, seed), **options).verdicts
        assert (verdicts.separation_p < 0.05).all() and set(verdicts.readout_source) == {"text"}
        drives += (verdicts.verdict == DRIVES).any()
        if seed < 4:
            cut = [c | {"text": c["text"].split(" light")[0] + " light"} for c in topical(30, seed)]
            own = causal(model, cut, **options).verdicts
            assert set(own.verdict) == {"no independent readout"}
            circular += (own.p < 0.05).any()
    assert circular == 4
    assert drives <= stats.binom.ppf(0.95, 20, 0.05)


def test_a_reversed_contrast_has_a_gap_of_the_wrong_sign_and_no_recovery(tmp_path):
    reverse = {"a": CONTRAST["b"], "b": CONTRAST["a"]}
    result = causal(planted_model(read=True), planted_contexts(), contrast=reverse, detail=False)
    assert set(result.verdicts.verdict[1:]) == {"gap of the wrong sign"}
    assert result.effects.recovery.isna().all()
    assert "the gap has the wrong sign" in lt.save(result, tmp_path).read_text()


def test_a_dormant_direction_that_das_wakes_is_steerable_only():
    model = planted_model(read=False)
    # The logits read a coordinate that no text ever writes to.
    model.model.layers[1].self_attn.o_proj.weight.data[6, 30] = 30
    model.model.layers[0].self_attn.o_proj.weight.data[30] = 0
    options = {"contrast": CONTRAST, "suffix": " then", "folds": 2, "states": [1], "detail": False}
    result = causal(model, planted_contexts(), subspace="das", **options)
    assert result.gaps.clear.all() and result.gaps.gap[0] > 0
    assert result.verdicts.verdict[0] == "steerable only"


def test_the_text_readout_is_counted_on_the_other_folds():
    contexts = pd.DataFrame(topical(15, 0) + planted_contexts(15, "c", go_on=True))
    contexts["text"] += [
        " " + " ".join(f"w{100 + n * k % 47}" for k in range(25)) for n in range(45)
    ]
    contexts["id"] = [str(n) for n in range(45)]
    result = causal(tiny_model(), contexts, states=[1], detail=False)
    fold = result.causal_pairs.groupby("recipient").fold.first()[contexts.id].to_numpy()
    following = contexts.text.map(lambda text: set(text.split("light ")[1].split()[:20]))
    for (held_out, sense), chosen in result.contrast_tokens.groupby(["fold", "sense"]):
        sides = [
            following[(fold != held_out) & ((contexts.sense == sense) == same)] for same in (1, 0)
        ]
        own, other = (Counter(token for tokens in side for token in tokens) for side in sides)
        score = {
            t: math.log(
                (own[t] + 0.5) / (len(sides[0]) + 1) * (len(sides[1]) + 1) / (other[t] + 0.5)
            )
            for t in own
        }
        expected = sorted(score.values(), reverse=True)[:20]
        assert [score[token.strip()] for token in chosen.token] == pytest.approx(expected)


def test_a_full_stop_after_every_word_is_no_readout():
    contexts = [c | {"text": c["text"] + " w1"} for c in planted_contexts(10)]
    result = causal(planted_model(read=True), contexts, states=[1], detail=False)
    assert result.verdicts.readout_source[0] == "model"


@torch.no_grad()
def patched_logits(model, contexts, pairs, state, suffix=""):
    """[pairs, vocabulary]: what the `sense` patch adds, one forward at a time."""
    tokens, position = (
        {i: ids(t + suffix) for i, t in contexts.text.items()},
        -1 - len(suffix.split()),
    )
    states = {i: activation(model, state, tokens[i])[0, position] for i in pairs.recipient}
    changes = []
    for pair in pairs.itertuples():
        fit = pairs.recipient[pairs.fold != pair.fold].unique()
        basis = mean_difference_basis(
            torch.stack([states[i] for i in fit]), list(contexts.sense[fit])
        )
        value = SubspaceInterchange(basis)(states[pair.recipient], states[pair.donor])
        with lt.patch(model, state, value, position=position):
            patched = model(tokens[pair.recipient]).logits[0, -1]
        change = patched - model(tokens[pair.recipient]).logits[0, -1]
        changes.append(change if contexts.sense[pair.donor] == "a" else -change)
    return torch.stack(changes)


def test_the_jackknife_follows_one_that_refits_and_patches_again():
    model = tiny_model("llama", num_hidden_layers=2, initializer_range=0.1)
    contexts = pd.DataFrame(planted_contexts(10)).set_index("id", drop=False)
    result = causal(model, contexts, contrast=CONTRAST, states=[1], detail=False)
    pairs = result.causal_pairs

    def effects(pairs):
        logits = patched_logits(model, contexts, pairs, 1)
        return (logits[:, 3] - logits[:, 4]).numpy()

    exact = np.array([effects(pairs[pairs.set != part]).mean() for part in range(10)])
    each = effects(pairs)
    fixed = np.array([each[pairs.set != part].mean() for part in range(10)])
    ours = result.replicates.effect.to_numpy()
    assert np.abs(ours - exact).mean() < np.abs(fixed - exact).mean() / 4
    row = result.verdicts.iloc[0]
    margin = stats.t.ppf(0.975, 9) * 3 * exact.std()
    assert (row.high - row.effect, row.effect - row.low) == pytest.approx((margin,) * 2, rel=0.15)


def test_a_model_without_a_backward_pass_keeps_its_effects_and_says_what_it_loses():
    def refuse(slope):
        raise RuntimeError("derivative is not implemented")

    def without_gradient(module, inputs, output):
        if output.requires_grad:
            output.register_hook(refuse)

    model, options = tiny_model(), {"contrast": CONTRAST, "states": [1], "detail": False}
    whole = causal(model, planted_contexts(8), **options)
    model.transformer.ln_f.register_forward_hook(without_gradient)
    with warnings.catch_warnings(action="ignore", category=lt.LenstapWarning):
        result = causal(model, planted_contexts(8), **options)
    assert result.verdicts.effect[0] == pytest.approx(whole.verdicts.effect[0], abs=1e-5)
    assert np.isfinite(result.verdicts.low[0])
    assert [any("too narrow" in c for c in r.caveats) for r in (whole, result)] == [False, True]


def test_specificity_is_the_effects_rank_among_all_pairs_of_tokens():
    model, contexts = tiny_model(), pd.DataFrame(planted_contexts(8)).set_index("id", drop=False)
    pairs = causal(model, contexts, states=[0], detail=False).causal_pairs
    mean = patched_logits(model, contexts, pairs, 2).mean(0)
    order = mean.argsort().tolist()
    for first, second in ((-1, 0), (300, 150), (100, 350)):
        a, b = order[first], order[second]
        found = causal(
            model, contexts, contrast={"a": a, "b": b}, states=[2], detail=False
        ).verdicts
        expected = ((mean[:, None] - mean) >= mean[a] - mean[b]).float().mean()
        assert found.specificity_p[0] == pytest.approx(
            float(expected), abs=0.05 if first > 0 else 0.005
        )


@pytest.mark.parametrize(("family", "suffix"), [("gpt2", ""), ("llama", " then")])
def test_a_placebos_effect_is_that_of_texts_that_hold_it(family, suffix):
    model, contexts = tiny_model(family), pd.DataFrame(planted_contexts(6))
    options = {"contrast": CONTRAST, "suffix": suffix, "states": [0, 2], "detail": False}
    nouns = ["bank", "seal", "lead w7"]
    result = causal(model, contexts, placebos=nouns, **options)
    for noun in nouns:
        swapped = contexts.assign(text=contexts.text.str.replace("light", noun), word=noun)
        expected = causal(model, swapped, **options).verdicts.effect
        np.testing.assert_allclose(
            result.placebos.query("placebo == @noun").effect, expected, atol=1e-4
        )
    beaten_by = (result.placebos.query("state == 2").effect >= result.verdicts.effect[1]).sum()
    assert result.verdicts.placebo_rank[1] == 1 + beaten_by


@pytest.mark.parametrize("senses", [SENSES[:2], SENSES])
@torch.no_grad()
def test_the_probe_and_its_accuracy_are_scikit_learns(senses):
    model, contexts = tiny_model(), pd.DataFrame(planted_contexts(12, senses))
    result = causal(model, contexts, subspace="probe", states=[2], folds=2)
    states = np.stack([activation(model, 2, ids(text))[0, -1].double() for text in contexts.text])
    states = (states - states.mean(0)) / states.var(0).mean() ** 0.5
    fold = result.causal_pairs.groupby("recipient").fold.first()[contexts.id].to_numpy()
    right = [
        LogisticRegression()
        .fit(states[fold != f], contexts.sense[fold != f])
        .predict(states[fold == f])
        == contexts.sense[fold == f]
        for f in (0, 1)
    ]
    assert result.verdicts.accuracy[0] == pytest.approx(pd.concat(right).mean())
    weights, basis = (
        LogisticRegression().fit(states, contexts.sense).coef_,
        result.direction(2).basis,
    )
    assert basis.shape == (len(senses) - 1, 32)
    np.testing.assert_allclose(weights @ basis.T.numpy() @ basis.numpy(), weights, atol=0.01)


def test_components_name_the_planted_writer_and_reader(tmp_path):
    options = {"contrast": CONTRAST, "suffix": " then", "detail": False}
    result = causal(planted_model(read=True), planted_contexts(), components=True, **options)
    table, whole = result.components.set_index("component"), at(result, 1).effect["sense"]
    assert set(table.state) == {1}
    assert set(table.index[table.effect > whole / 10]) == {"a0.h0", "a1.h0<v>"}
    assert list(table.groupby("role").effect.sum()) == pytest.approx([whole] * 2, rel=0.1)
    assert table.share.sum() == pytest.approx(1)
    assert "read above all by value head 0 of block 1" in lt.save(result, tmp_path).read_text()
