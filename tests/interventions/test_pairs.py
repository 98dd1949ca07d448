"""What the arguments of a patching study mean: answers, groups and the options of execution."""

import inspect
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AttentionInterface

import lenstap as lt
from lenstap.core import ranks
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.pairs import Pairs
from tests.models import tiny_model

CLEAN, CORRUPT = [[5, 6, 7, 8], [9, 10, 11, 12]], [[5, 60, 7, 8], [90, 10, 11, 12]]
pytestmark = pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")


def classifier(**settings):
    return tiny_model("bert", head="ForSequenceClassification", **settings)


def test_one_pair_of_answers_serves_every_prompt():
    for answers in ((30, 31), [(30, 31)], [(30, 31), (30, 31)]):
        assert Pairs.read(tiny_model(), CLEAN, CORRUPT, answers=answers).answers == [
            ([(30,)], [(31,)])
        ] * len(CLEAN)


def test_answers_come_in_any_collection():
    model, answers = tiny_model(), [(1, 2), (3, 4)]
    for given in (answers, iter(answers), pd.DataFrame(answers), pd.Series(answers)):
        pairs = Pairs.read(model, [[5], [6]], None, answers=given)
        assert pairs.answers == [([(1,)], [(2,)]), ([(3,)], [(4,)])]


@pytest.mark.parametrize(
    ("prompt", "answers", "fault"),
    [
        ("the river", ("bank", " light"), "no leading space"),
        ("the river ", ("bank", "light"), "ends with a space"),
        ("the river", (" bank", " light"), None),
        ("from 1732 to 17", ("3", "1"), None),
    ],
)
def test_a_misplaced_space_is_named(prompt, answers, fault, tokenizer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Pairs.read(tiny_model(), prompt, None, answers=answers, tokenizer=tokenizer)
    assert [fault in str(one.message) for one in caught] == [True] * bool(fault)


def test_a_number_is_a_classs_number_and_a_text_its_label():
    model = classifier(id2label={0: "1", 1: "2", 2: "3"})
    with pytest.warns(lt.LenstapWarning, match="class number 1, whose label is '2'"):
        pairs = Pairs.read(model, CLEAN, CORRUPT, answers=[(1, "1"), ("0", "3")])
    assert pairs.answers == [([(1,)], [(0,)]), ([(0,)], [(2,)])]


@pytest.mark.parametrize(
    "head", [{"num_labels": 3, "problem_type": "multi_label_classification"}, {"num_labels": 1}]
)
def test_independent_labels_get_their_sigmoid(head):
    model = classifier(**head)
    with torch.no_grad():
        p, q = (model(torch.tensor(side)).logits.sigmoid() for side in (CLEAN, CORRUPT))
    table = lt.sweep(model, CLEAN, CORRUPT, metric="prob", answers=0, layers=[0])
    np.testing.assert_allclose(table.clean, p[:, 0].mean(), atol=1e-6)
    divergence = (p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()).sum(1).mean()
    table = lt.sweep(model, CLEAN, CORRUPT, metric="kl", layers=[0])
    np.testing.assert_allclose(table.corrupt, divergence, rtol=1e-2)


def test_a_regression_has_no_probability():
    model = classifier(num_labels=1, problem_type="regression")
    with pytest.raises(lt.InputError, match="regression"):
        lt.sweep(model, CLEAN, CORRUPT, metric="prob", answers=0)


def test_copies_mirrors_and_labels_join_groups():
    a, b, c, d, e = ([token] for token in range(1, 6))
    pairs = Pairs.read(tiny_model(), [a, b, c, d, a], [b, a, d, e, b])
    assert pairs.groups() == [[0, 1, 4], [2], [3]]
    assert pairs.groups(["x", "y", "z", "y", "w"]) == [[0, 1, 3, 4], [2]]
    with pytest.raises(lt.InputError, match="2 groups for 5 pairs"):
        pairs.groups([1, 2])
    labels = torch.tensor([0, torch.nan, 1, torch.nan, 0])
    for spelled in (labels, list(labels), labels.numpy(), labels[:, None].tolist()):
        assert pairs.groups(spelled) == [[0, 1, 3, 4], [2]]
    for unordered in (dict.fromkeys(range(5), "x"), set(range(5)), 5):
        with pytest.raises(lt.InputError, match="a label for each pair"):
            pairs.groups(unordered)
    with pytest.warns(lt.LenstapWarning, match="2 of 4 pairs repeat"):
        lt.sweep(tiny_model(), CLEAN * 2, CORRUPT * 2, answers=(30, 31), layers=[2])


@pytest.mark.parametrize("study", ["sweep", "causal_trace", "edges", "circuit"])
def test_the_options_of_execution_are_shown(study):
    study = getattr(lt, study)
    for name in ("memory_mb", "fast", "checkpoint", "progress", "split_ranks"):
        assert name in inspect.signature(study).parameters and f"{name}: " in study.__doc__
    with pytest.raises(TypeError, match=f"{study.__name__}.*'memory'"):
        study(None, None, memory=1)


@pytest.mark.parametrize("size", [float("inf"), float("nan"), 0, "1GB", 1e308])
def test_a_budget_is_a_finite_number(size):
    with pytest.raises(lt.InputError, match="memory_mb"):
        lt.sweep(tiny_model(), CLEAN, CORRUPT, answers=(30, 31), memory_mb=size)


def test_a_checkpoint_may_begin_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lt.sweep(tiny_model(), CLEAN, CORRUPT, answers=(30, 31), layers=[2], checkpoint="~/work")
    assert list((tmp_path / "work").rglob("*.npz"))


@pytest.mark.parametrize("value", [{"a": torch.ones(2), "value": torch.arange(3)}, [1, "é", None]])
def test_the_journal_gives_back_named_tensors_and_plain_values(value, tmp_path):
    for compute in (lambda _: value, lambda _: pytest.fail("computed again")):
        (found,) = Journal(None, tmp_path).map(compute, [0], experiment="x", label="")
        assert repr(found) == repr(value)


@pytest.mark.parametrize("study", ["sweep", "edges"])
def test_a_checkpoint_tells_metrics_apart_that_agree_on_random_logits(study, tmp_path):
    model = tiny_model(num_hidden_layers=1)

    def effects(prompts, **options):
        top = model(torch.tensor(prompts)).logits[:, -1].argmax(-1)

        def accuracy(logits, pair):
            return (logits.argmax(-1) == top[pair]).float()

        return getattr(lt, study)(model, CLEAN, CORRUPT, metric=accuracy, **options).effect

    first = effects(CLEAN, checkpoint=tmp_path)
    assert effects(CORRUPT, checkpoint=tmp_path).equals(effects(CORRUPT))
    assert not first.equals(effects(CORRUPT))


@pytest.mark.parametrize("change", [{"answers": (31, 30)}, {"model": tiny_model(seed=1)}])
def test_ranks_must_agree_on_the_whole_experiment(change, monkeypatch):
    sent = []

    def gather(value):
        sent.append(value)
        if len(sent) == 1:
            raise KeyboardInterrupt
        return sent

    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    monkeypatch.setattr(ranks, "gather", gather)
    call = {"model": tiny_model(), "clean": CLEAN, "corrupt": CORRUPT, "answers": (30, 31)}
    with pytest.raises(KeyboardInterrupt):
        lt.sweep(**call, split_ranks=True)
    with pytest.raises(lt.InputError, match="different work"):
        lt.sweep(**call | change, split_ranks=True)


def test_an_unknown_kernel_never_gets_a_4d_mask(monkeypatch):
    masks = []

    def kernel(module, query, key, value, attention_mask, **_):
        masks.append(attention_mask)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        return mixed.transpose(1, 2).contiguous(), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", kernel)
    model = tiny_model("llama")
    expected = lt.sweep(model, CLEAN, CORRUPT, answers=(30, 31))
    model.config._attn_implementation = "flash_attention_2"
    with pytest.warns(lt.LenstapWarning, match="4-D mask"):
        table = lt.sweep(model, CLEAN, CORRUPT, answers=(30, 31))
    assert masks and all(mask is None or mask.ndim == 2 for mask in masks)
    np.testing.assert_allclose(table.patched, expected.patched, atol=1e-4)
