"""Studies that report the same measure of the same input give the same number."""

from functools import cache

import numpy as np
import pytest
import torch

import lenstap as lt
from tests.models import LAYERS, tiny_model, tiny_tokenizer
from tests.probes.oracles import gap

pytestmark = pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")

CLUES = {"weight": ("suitcase", "team", "loan"), "shade": ("color", "river")}
VERBS = ("felt", "looked", "approved")
FREE = [
    {"text": f"The {clue} {verb} light", "word": "light", "sense": sense}
    for sense, clues in CLUES.items()
    for clue in clues
    for verb in VERBS
]
#: The contexts, and the groups that every study must find in them. The senses differ in size.
DESIGNS = {
    "free": (FREE, range(15)),
    "grouped": (
        [row | {"group": f"frame {n % 6}"} for n, row in enumerate(FREE)],
        [n % 6 for n in range(15)],
    ),
    "repeated": ([*FREE, FREE[0] | {"text": FREE[0]["text"] + " of day"}], [*range(15), 0]),
}
CONTRAST = {"weight": " lead", "shade": " day"}
STATES = list(range(1, LAYERS + 2))
MODEL, TOKENIZER = tiny_model("llama"), tiny_tokenizer()


def through_word(row):
    return torch.tensor([TOKENIZER(row["text"].partition("light")[0] + "light")["input_ids"]])


@cache
def plain_states(design):
    """[states, contexts, d_model] at the word, from plain hooks on one text at a time."""
    trunk, seen = MODEL.model, []
    modules = (trunk.embed_tokens, *trunk.layers, trunk.norm)
    hooks = [m.register_forward_hook(lambda _, __, out: seen.append(out[0, -1])) for m in modules]
    with torch.no_grad():
        for row in DESIGNS[design][0]:
            MODEL(through_word(row))
    for hook in hooks:
        hook.remove()
    return torch.stack(seen).unflatten(0, (-1, len(modules))).transpose(0, 1).double()


@cache
def drift(design):
    return lt.drift(MODEL, DESIGNS[design][0], tokenizer=TOKENIZER)


@cache
def tracked(design):
    return lt.DriftTracker(MODEL, DESIGNS[design][0], tokenizer=TOKENIZER).measure(0)


@cache
def verdicts(design):
    options = {"contrast": CONTRAST, "detail": False, "placebos": False, "folds": 2}
    return lt.causal(MODEL, DESIGNS[design][0], tokenizer=TOKENIZER, **options).verdicts


@cache
def watched():
    probes = lt.Separation(by="sense"), lt.Identity()
    with lt.watch(MODEL, *probes, token_ids=TOKENIZER(" light")["input_ids"]) as watch:
        for row in FREE:
            watch.tag(sense=[row["sense"]])
            MODEL(through_word(row))
    return probes


def by_state(table, column):
    cosine = table[table["metric"] == "cosine"] if "metric" in table else table
    return cosine.groupby("state")[column].mean()[STATES].to_numpy()


def assert_all_equal(expected, **found):
    for study, values in found.items():
        np.testing.assert_allclose(values, expected, atol=1e-5, err_msg=study)


@pytest.mark.parametrize("design", DESIGNS)
def test_separation(design):
    (rows, groups), result = DESIGNS[design], drift(design)
    senses = [row["sense"] for row in rows]
    expected = [gap(state.numpy(), senses, "cosine", groups)[2] for state in plain_states(design)]
    assert_all_equal(
        expected[1:],
        drift=by_state(result.separation, "separation"),
        attribution=result.attribution.groupby("state")["separation"].sum().cumsum(),
        compare_models=by_state(lt.compare_models([result, result]).by_depth, "separation"),
        tracker=by_state(tracked(design), "separation"),
        causal=by_state(verdicts(design), "separation"),
    )
    assert any("1 context(s) repeat" in c for c in result.caveats) == (design == "repeated")
    steps = result.last_step.set_index("step")["separation"]
    assert_all_equal(expected[-3:], last_step=steps[["before", "block", "bias"]])
    if design == "free":
        assert_all_equal(expected[1:], probe=by_state(watched()[0].compute(), "separation"))


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("column", ["low", "high", "p"])
def test_the_interval_and_p_of_a_separation(design, column):
    expected = by_state(drift(design).separation, column)
    assert np.isfinite(expected).all()
    assert_all_equal(expected, causal=by_state(verdicts(design), f"separation_{column}"))
    if design == "free" and column != "p":  # The probe orders its tokens otherwise.
        assert_all_equal(expected, probe=by_state(watched()[0].with_interval(), column))


def test_identity_of_a_word():
    states = plain_states("free")
    assert_all_equal(
        torch.cosine_similarity(states[1:], states[:1], dim=-1).mean(1),
        drift=by_state(drift("free").identity, "identity"),
        tracker=by_state(tracked("free"), "identity"),
        probe=by_state(watched()[1].compute(), "identity"),
    )


def test_identity_of_a_corpus(tmp_path):
    texts = [row["text"] for row in FREE]
    with lt.watch(MODEL, probe := lt.Identity()):
        for row in FREE:
            MODEL(through_word(row))
    stored = lt.capture_corpus(MODEL, texts, tmp_path / "run", tokenizer=TOKENIZER)
    streamed = lt.corpus(MODEL, texts, tokenizer=TOKENIZER).identity.query("sinks == 'included'")
    assert_all_equal(
        by_state(probe.compute(), "identity"),
        corpus=by_state(streamed, "identity"),
        capture=by_state(stored.identity, "identity"),
    )


def test_context():
    result, table = drift("free"), tracked("free")
    over_pairs, across = by_state(result.context, "context"), by_state(result.identity, "context")
    assert_all_equal(over_pairs, tracker=by_state(table, "context"))
    assert_all_equal(across, tracker=by_state(table, "context_across_senses"))
    assert np.abs(over_pairs - across).min() > 1e-4


def classifier():
    """Its labels are digits, and none is its own class's number."""
    labels = {"id2label": {0: "1", 1: "2", 2: "0"}, "pad_token_id": 0}
    return tiny_model("llama", head="ForSequenceClassification", **labels)


@pytest.mark.parametrize(
    ("build", "answers", "outputs"),
    [
        (lambda: MODEL, (" lead", " day"), TOKENIZER(" lead day")["input_ids"]),
        (lambda: MODEL, (17, 30), (17, 30)),
        (classifier, (0, 1), (0, 1)),
        (classifier, ("0", "1"), (2, 0)),
    ],
    ids=["texts", "token ids", "class numbers", "class labels"],
)
def test_an_answer_names_the_same_output_in_a_sweep_and_the_causal_test(build, answers, outputs):
    model, rows = build(), {str(n): row | {"id": str(n)} for n, row in enumerate(FREE)}
    answer, output = (dict(zip(CLUES, each, strict=True)) for each in (answers, outputs))
    options = {"states": [2], "folds": 2, "detail": False, "placebos": False}
    result = lt.causal(model, list(rows.values()), contrast=answer, tokenizer=TOKENIZER, **options)
    ids = result.causal_pairs[["donor", "recipient"]].drop_duplicates().to_numpy()
    pairs = [(rows[donor], rows[recipient]) for donor, recipient in ids]

    def lead(read, first, second):
        logits = model(through_word(read)).logits.flatten(0, -2)[-1]
        return (logits[output[first["sense"]]] - logits[output[second["sense"]]]).item()

    swept = lt.sweep(
        model,
        *([pair[side]["text"] for pair in pairs] for side in (0, 1)),
        answers=[(answer[a["sense"]], answer[b["sense"]]) for a, b in pairs],
        layers=[2],
        positions=[-1],
        tokenizer=TOKENIZER,
    ).iloc[0]
    expected = np.mean([lead(a, a, b) - lead(b, a, b) for a, b in pairs])
    assert_all_equal(
        expected, sweep=swept["clean"] - swept["corrupt"], causal=result.gaps["gap"][0]
    )
    full = result.effects.query("intervention == 'full'")["effect"].iloc[0]
    assert_all_equal(swept["effect"], causal=full)
