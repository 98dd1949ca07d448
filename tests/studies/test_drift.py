"""The study's tables against plain transformers and brute force."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cosine as cosine_distance

import lenstap as lt
from benchmarks.drift import largest_square
from lenstap.probes.significance import TABLE_SIZE
from lenstap.studies.drift import settings, trajectories
from tests.models import FAMILIES, LAYERS, count_hooks, tiny_bridge, tiny_model, tiny_tokenizer

# Each is (left context, word, right context, sense); "quartz" has several tokens.
USES = [
    ("The suitcase felt", "light", " in the day.", "weight"),
    ("A light bulb is surprisingly", "light", "", "weight"),
    ("The café pipes felt", "light", ".", "weight"),
    ("The color looked slightly", "light", "", "color"),
    ("The river looked", "light", " to the team", "color"),
    ("She will lead the", "quartz", " team", "rock"),
    ("The bank approved a loan for", "quartz", "", "watch"),
]
CONTEXTS = [
    lt.WordInContext(f"{left} {word}{right}", word, sense, f"c{i}", start=len(left) + 1)
    for i, (left, word, right, sense) in enumerate(USES)
]
STATES = LAYERS + 2


def cos(a, b):
    return 1 - cosine_distance(a, b)


def run(model, contexts=CONTEXTS, **options):
    return lt.drift(model, contexts, tokenizer=tiny_tokenizer(), **({"permutations": 49} | options))


def plain_forward(model, text):
    """[states, tokens, d] from transformers, with state L read off the final norm's input."""
    token_ids = torch.tensor([tiny_tokenizer().encode(text)])
    norm = next(
        m for name, m in model.base_model.named_children() if "norm" in name or "ln" in name
    )
    entering = []
    with norm.register_forward_pre_hook(lambda _, args: entering.append(args[0])), torch.no_grad():
        output = model(token_ids, output_hidden_states=True)
    states = torch.cat([*output.hidden_states[:-1], *entering, output.hidden_states[-1]])
    embedding = model.get_input_embeddings().weight[token_ids[0]].detach()
    return states.double().numpy(), embedding.double().numpy(), output.logits[0], norm


def word_positions(left, word):
    tokenizer = tiny_tokenizer()
    token_ids = tokenizer.encode(f"{left} {word}")
    after_left = range(len(tokenizer.encode(left)), len(token_ids))
    return [position for position in after_left if tokenizer.decode(token_ids[position]).strip()]


def plain_words(model, pooling="last"):
    states, embeddings = [], []
    for left, word, right, _ in USES:
        hidden, embedding, *_ = plain_forward(model, f"{left} {word}{right}")
        span = word_positions(left, word)
        span = {"last": span[-1:], "first": span[:1], "mean": span}[pooling]
        states.append(hidden[:, span].mean(1))
        embeddings.append(embedding[span].mean(0))
    return np.array(states), np.array(embeddings)


def gap(vectors, measure):
    """Of "light", whose first three contexts have one sense and the next two another."""

    def mean(pairs):
        return np.mean([measure(vectors[a], vectors[b]) for a, b in pairs])

    within = (mean(combinations(range(3), 2)) + mean([(3, 4)])) / 2
    return within - mean(product(range(3), (3, 4)))


@pytest.mark.parametrize(
    ("family", "pooling"), list(zip(FAMILIES, ("last", "mean", "first"), strict=True))
)
def test_tables_equal_brute_force(family, pooling):
    model = tiny_model(family)
    result = run(model, pooling=pooling, threshold=0.3)
    states, embeddings = plain_words(model, pooling)
    identity = np.array(
        [[cos(h, e) for h in own] for own, e in zip(states, embeddings, strict=True)]
    )
    np.testing.assert_allclose(result.identity["identity"], identity.ravel(), atol=1e-5)
    below = [next((s for s, v in enumerate(row) if v < 0.3), -1) for row in identity]
    assert list(result.summary["half_life"].fillna(-1)) == below

    assert len(result.context) == (10 + 1) * STATES
    for row in result.context.itertuples():
        a, b = states[[int(row.id_a[1]), int(row.id_b[1])], row.state]
        assert row.context == pytest.approx(cos(a, b), abs=1e-5)
    against_color = [
        np.mean([cos(states[0, s], states[j, s]) for j in (3, 4)]) for s in range(STATES)
    ]
    np.testing.assert_allclose(result.identity["context"][:STATES], against_color, atol=1e-5)
    first = result.summary.iloc[0]
    assert first["lowest_context_state"] == np.argmin(against_color)
    assert first["context_recovery"] == pytest.approx(
        against_color[-1] - min(against_color), abs=1e-5
    )

    length = np.linalg.norm
    measures = {
        "cosine": cos,
        "euclidean": lambda a, b: -length(a - b),
        "unit_euclidean": lambda a, b: -length(a / length(a) - b / length(b)),
    }
    light = result.separation.query("word == 'light'")
    assert len(light) == 3 * STATES
    for row in light.itertuples():
        expected = gap(states[:, row.state], measures[row.metric])
        assert row.separation == pytest.approx(expected, abs=1e-4)
    assert result.separation.query("word == 'quartz'")["separation"].isna().all()
    norms = result.norms.query("sense == 'color'")["norm"]
    np.testing.assert_allclose(norms, length(states[3:5], axis=-1).mean(0), rtol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_next_tokens_and_the_lens_are_read_at_the_words_last_token(family):
    model = tiny_model(family)
    result = run(model, pooling="mean")
    left, word, right, _ = USES[5]
    hidden, _, logits, norm = plain_forward(model, f"{left} {word}{right}")
    position = word_positions(left, word)[-1]
    top, output = logits[position].softmax(-1).topk(5), logits[position].log_softmax(-1)
    rows = result.next_tokens.query("id == 'c5'")
    assert list(rows["token_id"]) == top.indices.tolist()
    np.testing.assert_allclose(rows["probability"], top.values, atol=1e-5)
    with torch.no_grad():
        lens = model.lm_head(norm(torch.tensor(hidden[:-1, position]).float())).log_softmax(-1)
    lens = torch.cat([lens, output[None]])
    rows = result.lens.query("id == 'c5'")
    assert list(rows["token_id"]) == lens.argmax(-1).tolist()
    np.testing.assert_allclose(rows["kl"], (output.exp() * (output - lens)).sum(-1), atol=1e-4)


@pytest.mark.parametrize("corpus", [None, ["The river bank approved a loan.", "She felt slightly"]])
def test_adjusted_forms_use_the_baseline_that_the_manifest_names(corpus):
    model = tiny_model("gpt_neox")
    result = run(model, baseline=corpus, detail=0)
    texts = [
        (context.text, word_positions(*use[:2]))
        for context, use in zip(CONTEXTS, USES, strict=True)
    ]
    texts = [(text, []) for text in corpus] if corpus else texts
    tokens = np.concatenate(
        [np.delete(plain_forward(model, text)[0][2], [0, *word], 0) for text, word in texts]
    )
    anisotropy = np.mean([cos(a, b) for a, b in combinations(tokens, 2)])
    vectors = plain_words(model)[0][:, 2]
    z = (vectors - tokens.mean(0)) / tokens.std(0)
    assert ("other tokens" in result.manifest["baseline"]) == (corpus is None)
    assert result.baseline["n"][2] == len(tokens)
    pair = result.context.query("id_a == 'c0' and id_b == 'c3' and state == 2").iloc[0]
    adjusted = (cos(vectors[0], vectors[3]) - anisotropy) / (1 - anisotropy)
    assert pair["context_adjusted"] == pytest.approx(adjusted, abs=1e-5)
    assert pair["context_z_scored"] == pytest.approx(cos(z[0], z[3]), abs=1e-5)
    row = result.separation.query("word == 'light' and metric == 'cosine' and state == 2").iloc[0]
    assert row["adjusted"] == pytest.approx(gap(vectors, cos) / (1 - anisotropy), abs=1e-5)
    assert row["z_scored"] == pytest.approx(gap(z, cos), abs=1e-5)


def test_context_dominance_is_the_first_state_with_context_below_identity():
    result = run(tiny_model("llama"), detail=0)
    assert result.summary["context_dominance_z_scored"].notna().any()
    for form in ("", "_adjusted", "_z_scored"):
        below = result.identity.query(f"context{form} < identity - 1e-6")
        expected = below.groupby("id")["state"].min().reindex(result.summary["id"])
        assert list(result.summary[f"context_dominance{form}"].fillna(-1)) == list(
            expected.fillna(-1)
        )


def test_a_bridge_gives_the_plain_models_tables(tmp_path):
    plain, bridged = run(tiny_model()), run(tiny_bridge(tmp_path))
    for name in ("identity", "last_step", "lens", "attribution", "sources"):
        pd.testing.assert_frame_equal(bridged.tables[name], plain.tables[name], atol=1e-4)


def test_a_model_in_training_is_left_as_it_was():
    model = tiny_model().train()
    hooks, rng = count_hooks(model), torch.get_rng_state()
    result = run(model)
    assert model.training and model.config._attn_implementation == "sdpa"
    assert count_hooks(model) == hooks and torch.equal(rng, torch.get_rng_state())
    pd.testing.assert_frame_equal(result.identity, run(model.eval()).identity)


def test_trajectories_kept_on_disk_give_the_same_tables(monkeypatch):
    expected = run(tiny_model(), pooling="mean")
    monkeypatch.setattr(trajectories, "IN_MEMORY_BYTES", 0)
    for name, table in run(tiny_model(), pooling="mean").tables.items():
        pd.testing.assert_frame_equal(table, expected.tables[name])


def test_many_contexts_have_their_pairs_and_details_sampled_but_not_their_summary():
    contexts = [lt.WordInContext(f"{n} felt light", "light", "ab"[n % 6 == 0]) for n in range(60)]
    model = tiny_model()
    whole, sampled = run(model, contexts), run(model, contexts, max_pairs=100, detail=16)
    assert len(whole.context) == 60 * 59 // 2 * STATES
    shared = sampled.context.merge(whole.context)
    assert len(shared.drop_duplicates()) == len(sampled.context) == 100 * STATES
    assert list(sampled.lens.drop_duplicates("id")["sense"].value_counts()) == [8, 8]
    pd.testing.assert_frame_equal(sampled.summary, whole.summary)
    assert "100 of the 1,770 pairs" in " ".join(sampled.caveats)


def test_the_projection_is_the_principal_components_of_unit_states():
    model = tiny_model()
    states = plain_words(model)[0][:5]
    units = states / np.linalg.norm(states, axis=-1, keepdims=True)
    rows = run(model).projection.query("word == 'light'")
    for prefix, centred in (("", units - units.mean((0, 1))), ("apart_", units - units.mean(0))):
        u, s, _ = np.linalg.svd(centred.reshape(5 * STATES, -1), full_matrices=False)
        plane = rows[[f"{prefix}x", f"{prefix}y"]].to_numpy()
        expected = u[:, :2] * s[:2]
        np.testing.assert_allclose(plane @ plane.T, expected @ expected.T, atol=1e-4)


def test_caveats():
    texts = ["light rain", "so light to lift", "so light in color"]
    contexts = [lt.WordInContext(t, "light", s) for t, s in zip(texts, "aab", strict=True)]
    result = run(tiny_model().bfloat16(), contexts)
    said = " ".join(result.caveats)
    for expected in ("Few contexts", "opens the text in 'light-1'", "Low precision: bfloat16"):
        assert expected in said
    assert "agree up to the word: 'light-2', 'light-3'" in said
    assert (result.context.query("id_a == 'light-2'")["context"] == 1).all()
    said = " ".join(run(tiny_model(), detail=0).caveats)
    assert not any(text in said for text in ("left context", "precision", "agree up to"))


def test_senses_that_a_causal_model_reads_alike_have_a_separation_of_zero():
    ends = {"loan": "money", "team": "money", "river": "shore", "day": "shore"}
    rows = [
        lt.WordInContext(f"The bank of the {end}", "bank", sense) for end, sense in ends.items()
    ]
    table = run(tiny_model(), rows, detail=0).separation
    assert table["separation"].tolist() == [0] * 3 * STATES
    assert table["p"].tolist() == [1] * 3 * STATES


def test_bad_input(monkeypatch):
    model = tiny_model()
    long = [lt.WordInContext("so " * count + "light", "light") for count in (200, 2, 300)]
    with pytest.raises(lt.InputError, match=r"(?s)row 1.*context length.*row 3.*context length"):
        run(model, long)
    with pytest.warns(lt.LenstapWarning, match="skipped 2"):
        assert list(run(model, long, skip_bad_rows=True).summary["id"]) == ["light-2"]
    for option in ({"pooling": "max"}, {"threshold": float("nan")}, {"detail": -1}):
        with pytest.raises(lt.InputError, match=next(iter(option))):
            run(model, **option)
    model.transformer.h[1].mlp.c_proj.bias.data[0] = torch.inf
    with pytest.raises(lt.InputError, match=r"state 2 .* is not finite"):
        run(model)
    monkeypatch.setattr(settings, "MAX_CONTEXTS", 6)
    with pytest.raises(lt.InputError, match="over the limit of 6"):
        run(model)


@pytest.mark.cuda
def test_a_gpu_gives_the_cpus_tables():
    expected, found = run(tiny_model()), run(tiny_model().cuda())
    for name in ("identity", "context", "last_step", "attribution"):
        pd.testing.assert_frame_equal(found.tables[name], expected.tables[name], atol=1e-3)


def test_five_thousand_contexts_build_no_table_of_all_pairs():
    assert 0 < largest_square(5000) <= TABLE_SIZE


def test_a_context_without_a_sense_is_compared_with_all_and_counts_for_no_sense():
    model, extra = tiny_model(), lt.WordInContext("A loan felt light", "light", id="extra")
    result = run(model, [*CONTEXTS[:5], extra], detail=0)
    expected = run(model, CONTEXTS[:5], detail=0).identity["context"]
    np.testing.assert_allclose(result.identity["context"][:-STATES], expected, atol=1e-6)
    with_all = result.context.query("id_b == 'extra'").groupby("state")["context"].mean()
    np.testing.assert_allclose(result.identity["context"][-STATES:], with_all, atol=1e-9)
