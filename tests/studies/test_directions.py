"""Directions from means, and steering and erasing with any vector."""

import numpy as np
import pytest
import torch

import lenstap as lt
from lenstap.report.page import draw_page
from lenstap.studies.steering import directions as module
from tests.interventions.planted import SENSES, planted_contexts, planted_model, planted_tokenizer
from tests.models import LAYERS, WIDTH, random_tokens, tiny_model, tiny_tokenizer

TOKENIZER = planted_tokenizer()
VECTOR = torch.arange(WIDTH).sin()


def directions(model, rows, **options):
    return lt.directions(model, rows, **{"tokenizer": TOKENIZER} | options)


def finding(found):
    return draw_page(found.kind, found.tables, found.manifest, ()).findings[0]


@torch.no_grad()
def hidden(model, token_ids):
    return model(torch.as_tensor(token_ids).view(1, -1), output_hidden_states=True).hidden_states


@pytest.mark.parametrize("memory_mb", [None, 0.01])
def test_the_means_are_those_of_the_assistants_own_tokens(memory_mb):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}"
    model, tokenizer = tiny_model(), tiny_tokenizer(chat_template=template)
    rows, expected = [], {"x": [], "y": []}
    for n, reply in enumerate(["The bank", "The light day", "She", "The team will lead"] * 2):
        asked, label = "The river" + " bank" * n, "xy"[n % 2]
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
        rows.append({"text": turns, "label": label})
        before, own = tokenizer.encode(f"u:{asked}<|endoftext|>a:"), tokenizer.encode(reply)
        expected[label].append(hidden(model, before + own)[2][0, len(before) :].mean(0))
    found = directions(model, rows, positions="assistant", tokenizer=tokenizer, memory_mb=memory_mb)
    means = {label: torch.stack(own).mean(0) for label, own in expected.items()}
    assert list(found) == list(range(LAYERS + 2))
    torch.testing.assert_close(found[2].means, means, atol=1e-4, rtol=0)
    torch.testing.assert_close(found[2].step("x"), means["x"] - means["y"], atol=1e-4, rtol=0)
    gap = found[2].project(means["y"]) - found[2].project(means["x"])
    assert gap == pytest.approx(float((means["x"] - means["y"]).norm()), rel=1e-4)


def test_a_planted_concept_is_found_where_it_is_and_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_TESTED_PER_LABEL", 30)
    model, rows = planted_model(read=True), planted_contexts(40, SENSES)
    found = directions(model, rows, states=[0, 1])
    embedded, separated = found.accuracy.itertuples()
    assert embedded.accuracy == pytest.approx(1 / 3) and not len(found[0].basis)
    assert 0.7 < separated.low < separated.accuracy <= separated.high
    assert found.manifest["tested"] == 90 and finding(found).startswith("At 1 of 2 states")
    with lt.erase(model, found[1]):
        after = directions(model, rows, states=[1])[1].means
    assert torch.stack(list(after.values())).std(0).max() < 1e-5
    lt.save(found, tmp_path)
    torch.testing.assert_close(lt.load_direction(tmp_path, 1).step("c"), found[1].step("c"))
    assert found[-3] is found[1]


def test_random_labels_stay_at_chance_though_each_context_has_copies():
    """Tested on its own copies, or on what it was fitted on, a direction would look good."""
    model, tables = tiny_model(), []
    for seed in range(10):
        tokens = random_tokens(16, 4, seed=seed).tolist()
        rows = [
            {"text": [copy, *ids], "label": "xy"[n % 2], "group": n}
            for n, ids in enumerate(tokens)
            for copy in range(1, 5)
        ]
        found = directions(model, rows, states=[1], seed=seed)
        tables.append(found.accuracy.iloc[0])
    assert np.mean([row.accuracy for row in tables]) < 0.6
    assert sum(row.low > 0.5 for row in tables) <= 1 and finding(found).startswith("No state")
    leaky = directions(model, [row | {"group": n} for n, row in enumerate(rows)], states=[1])
    assert leaky.accuracy.low[0] > 0.5


def test_one_text_a_label_gives_a_direction_without_an_accuracy():
    found = directions(tiny_model(), planted_contexts(1), positions="prompt")
    assert len(found[1].basis) == 1 and found.accuracy.accuracy.isna().all()
    assert finding(found).startswith("Too few") and "first token" in found.caveats[-1]


@torch.no_grad()
def test_a_vector_steers_and_the_default_strength_is_not_silent(recwarn):
    model, tokens = tiny_model(), random_tokens(1)
    plain = hidden(model, tokens)[2]
    with lt.steer(model, VECTOR.numpy(), state=2, strength=0.5):
        torch.testing.assert_close(hidden(model, tokens)[2], plain + VECTOR / 2)
    direction = lt.Direction.of(VECTOR, 2)
    for block in (lt.steer(model, VECTOR, state=2), lt.steer(model, direction, positions=-1)):
        with block:
            torch.testing.assert_close(hidden(model, tokens)[2][0, -1], plain[0, -1] + VECTOR)
    assert not [one for one in recwarn if one.category is lt.LenstapWarning]
    with pytest.warns(lt.LenstapWarning, match="can ruin"), lt.steer(model, direction):
        torch.testing.assert_close(hidden(model, tokens)[2], plain + VECTOR)


def test_erasing_everywhere_leaves_no_state_a_component():
    model, tokens = tiny_model(), random_tokens(1)
    for options, clean in (({"state": 1}, [1]), ({"everywhere": True}, range(LAYERS + 1))):
        with lt.erase(model, VECTOR, **options):
            along = [float((state @ VECTOR).abs().max()) for state in hidden(model, tokens)]
        assert [n for n, size in enumerate(along) if size < 1e-4] == list(clean)


def test_the_causal_test_takes_a_direction_or_a_vector_as_it_is(tmp_path):
    model, rows = planted_model(read=True), planted_contexts()
    direction = directions(model, planted_contexts(senses=SENSES, seed=1))[1]
    options = {"contrast": {"a": "saysa", "b": "saysb"}, "tokenizer": TOKENIZER}
    options |= {"checkpoint": tmp_path, "detail": False}
    unit = torch.eye(WIDTH)
    given, read, unread = (
        lt.causal(model, rows, subspace=subspace, states=states, **options)
        for subspace, states in ((direction, None), (unit[3] - unit[4], [1]), (unit[20], [1]))
    )
    assert list(given.verdicts.verdict) == list(read.verdicts.verdict) == ["drives the logits"]
    assert unread.verdicts.verdict[0] != "drives the logits"
    assert abs(unread.verdicts.effect[0]) < 0.05 * read.verdicts.effect[0]
    assert unread.direction(1).basis.abs().equal(unit[20:21])
    with pytest.raises(lt.InputError, match="placebos each fit"):
        lt.causal(model, rows, subspace=direction, placebos=["w1", "w2"], **options)
    options = {"tokenizer": TOKENIZER, "components": True, "states": [1]}
    three = lt.causal(model, planted_contexts(10, SENSES), subspace=unit[3], **options)
    assert three.verdicts.effect[0] > 0


def test_what_cannot_give_or_be_a_direction_says_why():
    model, rows = tiny_model(), planted_contexts(4)
    found = directions(model, rows)
    for cause, call in {
        "needs two labels": lambda: directions(model, rows[:4]),
        "several words": lambda: directions(model, rows + planted_contexts(4, word="bank")),
        "row 1.*no such span": lambda: directions(model, rows, positions="assistant"),
        "no token at": lambda: directions(model, rows, positions=30),
        "a vector's state": lambda: lt.steer(model, VECTOR, strength=1),
        "not zero": lambda: lt.erase(model, 0 * VECTOR, state=1),
        "finite": lambda: lt.erase(model, VECTOR / 0, state=1),
        "width of 5": lambda: lt.erase(model, VECTOR[:5], state=1),
        "of state 1, not 2": lambda: lt.erase(model, found[1], state=2),
        "one state's Direction": lambda: lt.erase(model, found),
        "toward must be": lambda: lt.steer(model, found[1], strength=1),
    }.items():
        with pytest.raises(lt.InputError, match=cause):
            call()
