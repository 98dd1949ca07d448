from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom, spearmanr
from transformer_lens.tools.analysis.interchange import SubspaceInterchange, mean_difference_basis

import lenstap as lt
from lenstap.interventions.causal import das
from tests.interventions.planted import (
    SENSES,
    WORDS,
    planted_contexts,
    planted_model,
    planted_tokenizer,
)
from tests.interventions.test_patch import activation
from tests.models import count_hooks, tiny_model

TOKENIZER = planted_tokenizer()
CONTRAST = {"a": "saysa", "b": "saysb"}


def causal(model, contexts, **options):
    return lt.causal(model, contexts, tokenizer=TOKENIZER, **options)


def at(result, state, readout="contrast"):
    table = result.effects
    return table[(table.state == state) & (table.readout == readout)].set_index("intervention")


def with_answers(contexts):
    return [context | {"answer": f"says{context['sense']}"} for context in contexts]


@pytest.mark.parametrize(
    ("source", "contexts", "contrast"),
    [
        ("given", with_answers(planted_contexts(go_on=True)), CONTRAST),
        ("answers", with_answers(planted_contexts(go_on=True)), None),
        ("text", planted_contexts(go_on=True), None),
    ],
)
def test_a_read_direction_is_found_and_an_equally_separated_unread_one_is_not(
    source, contexts, contrast
):
    read, unread = (
        causal(planted_model(read=read), contexts, contrast=contrast, suffix=" then", states=[0, 1])
        for read in (True, False)
    )
    assert set(read.verdicts.readout_source) == {source}
    assert list(read.verdicts.accuracy) == list(unread.verdicts.accuracy) == [0.5, 1]
    assert read.verdicts.share_of_full[1] == pytest.approx(1, rel=0.1)
    assert read.verdicts.separation[1] == pytest.approx(unread.verdicts.separation[1])
    assert list(read.verdicts.verdict[:2]) == ["not separated", "drives the logits"]
    assert list(unread.verdicts.verdict[:2]) == ["not separated", "separated but not used"]
    assert unread.gaps.clear.all()
    shares = at(read, 1).recovery
    assert shares["sense"] == pytest.approx(shares["full"], rel=0.1)
    assert shares["erase"] == pytest.approx(shares["full"] / 2, rel=0.2)
    assert shares[["rest", "random", "shuffled", "magnitude"]].abs().max() < shares["sense"] / 4


def test_an_output_that_ignores_the_sense_has_no_recovery_and_says_why():
    model = planted_model(read=False)
    model.model.layers[1].self_attn.o_proj.weight.data.zero_()
    result = causal(model, planted_contexts(), contrast=CONTRAST)
    assert result.verdicts.verdict[1] == "separated but not used"
    assert at(result, 1).recovery.isna().all()
    assert at(result, 1).note.str.contains("cannot be told from zero").all()


def test_meaningless_labels_give_false_verdicts_in_at_most_5_percent_of_runs():
    models = planted_model(read=True), tiny_model(num_hidden_layers=2)
    runs, false_verdicts, false_effects = 200, 0, 0
    for seed in range(runs):
        contexts = pd.DataFrame(planted_contexts(12, seed=seed))
        # A stream of its own, or the labels would echo the test's own shuffles.
        contexts["sense"] = np.random.default_rng([seed, 1]).permutation(contexts.sense.to_numpy())
        verdicts = causal(models[seed % 2], contexts, seed=seed, detail=False, fast=False).verdicts
        false_verdicts += (verdicts.verdict != "not separated").any()
        false_effects += (verdicts.p < 0.05).any()
    print(f"of {runs} runs: {false_verdicts} false verdicts, {false_effects} false effects")
    fewest, most = binom.interval(0.99, runs, 0.05)
    assert fewest <= false_verdicts <= most
    assert false_effects <= most


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("suffix", ["", " then w7"])
@torch.no_grad()
def test_effects_equal_unbatched_patches_through_transformer_lens(family, suffix):
    model, state = tiny_model(family), 2
    contexts = pd.DataFrame(planted_contexts(5)).set_index("id", drop=False)
    result = causal(model, contexts, contrast=CONTRAST, suffix=suffix)
    tokens = {i: torch.tensor([TOKENIZER(t + suffix).input_ids]) for i, t in contexts.text.items()}
    position = -1 - len(suffix.split())
    states = {i: activation(model, state, ids)[0, position] for i, ids in tokens.items()}
    fold = result.causal_pairs.groupby("recipient").fold.first()
    rows = []
    for pair in result.causal_pairs.itertuples():
        own, other = states[pair.recipient], states[pair.donor]
        held_in = fold.index[fold != pair.fold]
        fitted = torch.stack([states[i] for i in held_in])
        basis = mean_difference_basis(fitted, list(contexts.sense[held_in]))
        swap = SubspaceInterchange(basis)
        values = {
            "none": own,
            "full": other,
            "sense": swap(own, other),
            "rest": swap(other, own),
            "erase": swap(own, fitted.mean(0)),
            "direction": other * own.norm() / other.norm(),
            "magnitude": own * other.norm() / own.norm(),
            "double": SubspaceInterchange(basis, 2.0)(own, other),
        }
        donor = model(tokens[pair.donor]).logits[0, -1].softmax(-1)
        sign = 1 if contexts.sense[pair.donor] == "a" else -1
        for name, value in values.items():
            with lt.patch(model, state, value, position=position):
                patched = model(tokens[pair.recipient]).logits[0, -1]
            kl = donor @ (donor.log() - patched.log_softmax(-1))
            rows.append((name, sign * float(patched[3] - patched[4]), -float(kl)))
    means = pd.DataFrame(rows, columns=["name", "contrast", "kl"]).groupby("name").mean()
    expected = (means - means.loc["none"]).drop("none")
    for readout in ("contrast", "kl"):
        doubled = result.dose.query("state == @state and readout == @readout and strength == 2")
        effects = {**at(result, state, readout).effect, "double": doubled.effect.item()}
        np.testing.assert_allclose(
            [effects[n] for n in expected.index], expected[readout], atol=1e-4
        )


def test_states_that_are_fixed_by_construction_are_marked():
    model, contexts = planted_model(read=True), planted_contexts()
    later = causal(model, contexts, contrast=CONTRAST, suffix=" then")
    assert list(later.verdicts.by_construction) == [False, False, True, True]
    assert (at(later, 2).effect == 0).all()
    assert list(later.verdicts.verdict[2:]) == ["no path to the readout"] * 2
    given = causal(model, contexts, contrast=CONTRAST, detail=False)
    assert list(given.verdicts.by_construction) == [False, False, True, True]
    assert at(later, 2).note.str.startswith("zero by construction").all()
    learned = causal(model, contexts)
    assert list(learned.verdicts.verdict[1:]) == ["no independent readout"] * 3
    assert at(learned, 3).note.str.startswith("high by construction").all()
    for readout in ("contrast", "kl"):
        assert at(learned, 3, readout).recovery["full"] == pytest.approx(1, abs=1e-4)
    first = learned.contrast_tokens.groupby(["fold", "sense"]).token.first()
    assert list(first) == ["saysa", "saysb"] * 5


def test_six_contexts_get_no_verdict():
    result = causal(planted_model(read=True), planted_contexts(3), contrast=CONTRAST)
    assert (result.verdicts.verdict == "too little data").all()
    assert (result.effects.p > 0.2).all()
    assert "cannot reach significance" in result.caveats[0]


def test_three_senses_and_several_words():
    model = planted_model(read=True)
    contexts = [
        context
        for seed, word in enumerate(WORDS)
        for context in planted_contexts(12, SENSES, word=word, seed=seed, go_on=True)
    ]
    lonely = {"text": "w1 a w2", "word": "w2", "sense": "a"}
    result = causal(model, [*contexts, lonely], suffix=" then", states=[1], detail=False)
    first = result.verdicts[result.verdicts.state == 1]
    assert list(first.word) == list(WORDS)
    assert (first.verdict == "drives the logits").all()
    assert any("'w2' cannot be tested" in caveat for caveat in result.caveats)
    across = result.across_words.query("state == 1 and readout == 'contrast'")
    assert across.spearman.item() == pytest.approx(spearmanr(first.separation, first.recovery)[0])


def test_groups_and_duplicates_stay_in_one_set_and_fold():
    contexts = pd.DataFrame(planted_contexts(24))
    contexts["group"] = [f"g{n % 24 // 2}" if n % 24 < 12 else f"h{n // 2}" for n in range(48)]
    contexts.loc[47, "text"] = contexts.text[40]
    pairs = causal(planted_model(read=True), contexts, states=[0], detail=False).causal_pairs
    place = pairs.groupby("recipient")[["set", "fold"]].first().loc[contexts.id]
    assert (place.groupby(contexts.group.to_numpy()).nunique() == 1).all().all()
    assert place.set.iloc[47] == place.set.iloc[40]
    assert list(place.set[pairs.donor]) == list(pairs.set)
    both_ways = set(zip(pairs.recipient, pairs.donor, strict=True))
    assert both_ways == {(donor, recipient) for recipient, donor in both_ways}
    sense = contexts.set_index("id").sense
    assert (sense[pairs.donor].to_numpy() != sense[pairs.recipient].to_numpy()).all()


def test_sampling_windows_and_words_without_left_context():
    bare = {"text": "light w1", "word": "light", "sense": "a"}
    contexts = [*planted_contexts(), bare]
    model = planted_model(read=True)
    result = causal(model, contexts, max_per_sense=10, window=3)
    assert result.gaps.contexts[0] == 20
    assert any("1 context(s) start with 'light'" in caveat for caveat in result.caveats)
    cut = [c | {"text": " ".join(c["text"].split()[-3:])} for c in contexts]
    pd.testing.assert_frame_equal(causal(model, cut, max_per_sense=10).effects, result.effects)


@pytest.mark.parametrize("options", [{"memory_mb": 0.1}, {"fast": False}])
def test_how_it_is_computed_does_not_change_the_result(options):
    model, contexts = tiny_model("gpt_neox"), planted_contexts(8)
    run = partial(causal, model, contexts, suffix=" then", states=[1, 3])
    expected, actual = (run(**how).effects[["effect", "low", "high"]] for how in ({}, options))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_the_budget_has_no_say_in_what_das_learns(monkeypatch):
    monkeypatch.setattr(das, "_STEPS", 3)
    options = {"contrast": CONTRAST, "subspace": "das", "folds": 2, "states": [1], "detail": False}
    ample, tight = (
        causal(tiny_model("llama"), planted_contexts(8), memory_mb=memory_mb, **options)
        for memory_mb in (None, 0.4)
    )
    np.testing.assert_allclose(tight.effects.effect, ample.effects.effect, atol=1e-4)
    torch.testing.assert_close(
        tight.direction(1).basis, ample.direction(1).basis, atol=1e-4, rtol=0
    )


def test_without_detail_and_under_inference_mode_the_verdicts_are_the_same():
    run = partial(causal, tiny_model(), planted_contexts(12, go_on=True))
    whole = run().verdicts
    with torch.inference_mode():
        brief = run(detail=False).verdicts
    extra = ["accuracy", "kl_recovery"]
    assert brief[extra].isna().all(axis=None)
    pd.testing.assert_frame_equal(brief.drop(columns=extra), whole.drop(columns=extra), atol=1e-5)


def test_das_finds_a_read_direction_that_the_means_miss():
    model = planted_model(read=True)
    # A far larger separation that nothing reads, whose size varies from text to text.
    first = model.model.layers[0].self_attn.o_proj.weight.data
    first[20, :2], first[20, 9] = torch.tensor([20.0, -20.0]), 40
    options = {"contrast": CONTRAST, "suffix": " then", "folds": 2, "states": [1]}
    means, learned = (
        causal(model, planted_contexts(), subspace=k, **options) for k in ("means", "das")
    )
    assert at(learned, 1).effect["sense"] > 1.5 * at(means, 1).effect["sense"] > 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_it_resumes_without_repeating_finished_work(tmp_path, tmp_path_factory):
    model, contexts, calls = tiny_model(), planted_contexts(8), []
    handle = model.transformer.ln_f.register_forward_hook(lambda *_: calls.append(1))
    expected = causal(model, contexts, checkpoint=tmp_path_factory.mktemp("unbroken")).effects
    whole = len(calls)

    def interrupt(*_):
        if len(list(tmp_path.rglob("*.npz"))) == 3:
            raise KeyboardInterrupt

    with model.transformer.ln_f.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        causal(model, contexts, checkpoint=tmp_path)
    calls.clear()
    pd.testing.assert_frame_equal(causal(model, contexts, checkpoint=tmp_path).effects, expected)
    assert len(calls) == whole - 3
    handle.remove()
    assert count_hooks(model) == 0


@pytest.mark.parametrize(
    ("contexts", "options", "cause"),
    [
        (planted_contexts(1), {}, "two independent contexts"),
        (planted_contexts(4, "a"), {}, "two senses"),
        ([{"text": "w1 light", "word": "light"}], {}, "no senses"),
        ([*planted_contexts(3), {"text": "w1 light", "word": "light"}], {}, "sense is empty"),
        (planted_contexts(3), {"contrast": {"a": "w1"}}, "each sense"),
        (planted_contexts(3), {"contrast": {"a": "w1 w2", "b": "w3"}}, "one token"),
        (planted_contexts(3), {"contrast": {"a": "w1", "b": "w1"}}, "same tokens"),
        (planted_contexts(3), {"suffix": " w1" * 200}, "context length"),
        (planted_contexts(3), {"folds": 1}, "at least 2"),
        (planted_contexts(3), {"read": "start"}, "read must be one of"),
        (planted_contexts(3), {"states": [9]}, "states must be"),
        (planted_contexts(3), {"placebos": "w1"}, "list of words"),
        (planted_contexts(3), {"placebos": ["w1"], "subspace": "das"}, "means or probe"),
        (planted_contexts(3), {"components": 4}, "only to states 0 to 3"),
        (
            planted_contexts(3) + with_answers(planted_contexts(1, word="bank")),
            {},
            "answer is empty",
        ),
        ([c | {"answer": "w1"} for c in planted_contexts(3)], {}, "same token"),
    ],
)
def test_bad_input_names_the_cause(contexts, options, cause):
    with pytest.raises(lt.InputError, match=cause):
        causal(tiny_model(), contexts, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("subspace", ["probe", "das"])
def test_cuda_gives_the_cpus_effects(subspace, monkeypatch):
    monkeypatch.setattr(das, "_STEPS", 2)
    options = {"subspace": subspace, "folds": 2, "states": [1], "suffix": " then"}
    options |= {"placebos": ["bank"], "components": True} if subspace == "probe" else {}
    on_cpu, on_gpu = (
        causal(planted_model(read=True).to(device), planted_contexts(10, go_on=True), **options)
        for device in ("cpu", "cuda")
    )
    for name in {"verdicts", "placebos", "components"} & set(on_cpu.tables):
        numbers = (r.tables[name].filter(["effect", "low", "high"]) for r in (on_cpu, on_gpu))
        np.testing.assert_allclose(*numbers, rtol=0.02, atol=1e-3)
    assert list(on_gpu.verdicts.verdict) == list(on_cpu.verdicts.verdict)
    assert at(on_gpu, 1).effect["sense"] == pytest.approx(at(on_cpu, 1).effect["sense"], rel=0.02)
