import json

import numpy as np
import pandas as pd
import pytest
import torch

import lenstap as lt
from lenstap.interventions.circuits.graph import Graph
from tests.interventions.circuits import rewired
from tests.models import random_tokens, tiny_model

CLEAN = random_tokens(2, 6)
CORRUPT = torch.cat([CLEAN[:, :1], random_tokens(2, 3, seed=1), CLEAN[:, 4:]], dim=1)
SMALL = {"answers": (3, 4), "leaders": 20}


def difference(logits):
    return logits[:, -1, 3] - logits[:, -1, 4]


@torch.no_grad()
def plain_faithfulness(model, edges):
    """For each pair: a receiver loses what its senders outside the circuit have changed."""
    inside = set(zip(edges.sender, edges.receiver, strict=True))
    (high, _), (low, corrupt) = rewired.run(model, CLEAN), rewired.run(model, CORRUPT)
    parallel = model.config.model_type in ("gpt_neox", "gptj")

    def outside(receiver, writes):
        own_block = f"a{receiver[1:]}." if parallel and receiver[0] == "m" else "none"
        senders = [name for name in writes if not name.startswith(own_block)]
        return sum(corrupt[s] - writes[s] for s in senders if (s, receiver) not in inside)

    logits, _ = rewired.run(model, CLEAN, outside)
    return (difference(logits) - difference(low)) / (difference(high) - difference(low))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gptj", "llama"])
def test_faithfulness_equals_plain_hooks_on_the_pair_that_did_not_choose(family):
    model = tiny_model(family)
    result = lt.circuit(model, CLEAN, CORRUPT, sizes=[60, 25], **SMALL)
    gaps = (difference(model(CLEAN).logits) - difference(model(CORRUPT).logits)).detach()
    held_out = int((gaps - result.manifest["clean"] + result.manifest["corrupt"]).abs().argmin())
    for row in result.faithfulness.itertuples():
        edges = result.edges[result.edges["size"] <= row.size]
        assert len(edges) == row.n_edges <= row.size
        assert row.n_edges <= row.random_edges
        expected = float(plain_faithfulness(model, edges)[held_out])
        assert row.faithfulness == pytest.approx(expected, abs=1e-3)
    other = slice(1 - held_out, 2 - held_out)
    exact = lt.edges(model, CLEAN[other], CORRUPT[other], answers=(3, 4), direction="noise")
    leading = result.scores.effect.notna()
    assert leading.sum() == 20
    np.testing.assert_allclose(result.scores.effect[leading], exact.effect[leading], atol=1e-5)


def test_a_planted_circuit_is_found_and_a_random_one_fails():
    model = tiny_model("llama")
    with torch.no_grad():  # Only head 2 of block 1 writes.
        for layer, block in enumerate(model.model.layers):
            block.mlp.down_proj.weight.zero_()
            block.self_attn.o_proj.weight *= (torch.arange(32) // 8 == 2) & (layer == 1)
    clean = random_tokens(12, 6)
    corrupt = torch.cat([random_tokens(12, 5, seed=1), clean[:, 5:]], dim=1)
    result = lt.circuit(model, clean, corrupt, sizes=[3], metric="kl")
    assert set(result.edges.sender + " " + result.edges.receiver) == {
        "a1.h2 logits",
        "input a1.h1<k>",
        "input a1.h1<v>",
    }
    row = result.faithfulness.iloc[0]
    assert row.low == pytest.approx(1, abs=1e-3)
    assert row.random_high < 0.5


def test_a_leaders_score_is_its_exact_effect_moved_as_the_estimates_are_by_more_pairs():
    model, clean, corrupt = tiny_model(), random_tokens(6, 4), random_tokens(6, 4, seed=1)
    options = {"answers": (3, 4), "sizes": [5], "leaders": 262, "exact_pairs": 1}
    few = lt.circuit(model, clean, corrupt, screen_pairs=1, **options).scores
    more = lt.circuit(model, clean, corrupt, screen_pairs=3, **options).scores
    np.testing.assert_allclose(few.score, few.effect, atol=1e-6)
    np.testing.assert_allclose(more.score, few.effect + more.estimate - few.estimate, atol=1e-5)
    assert (more.estimate - few.estimate).abs().max() > 0.01


def test_a_mirrored_pair_is_never_held_out_from_its_twin():
    model = tiny_model()
    clean, corrupt = torch.cat([CLEAN, CORRUPT]), torch.cat([CORRUPT, CLEAN])
    with pytest.raises(lt.InputError, match="two or more different pairs"):
        lt.circuit(model, clean[::2], corrupt[::2], sizes=[5], **SMALL)
    for seed in range(3):  # A pair and its mirror have opposite gaps.
        with pytest.warns(lt.LenstapWarning, match="same mean metric"):
            lt.circuit(model, clean, corrupt, sizes=[5], answers=(3, 4), leaders=0, seed=seed)


def test_growth_starts_at_the_logits_and_dead_ends_are_dropped():
    graph = Graph(2, 1, 1, False, 8)
    scores = np.zeros(graph.edges.shape)
    planted = {
        ("input", "a0.h0<q>"): 9,  # Large, but nothing in the circuit reads that head.
        ("m1", "logits"): -5,
        ("input", "m1"): 4,
        ("a1.h0", "logits"): 3,  # Chosen, but nothing feeds it.
    }
    for (sender, receiver), score in planted.items():
        scores[graph.senders.index(sender), graph.receivers.index(receiver)] = score
    assert sorted(scores[graph.circuit(scores, 3)]) == [-5, 4]


def test_export_gives_each_head_its_own_keys_and_values(tmp_path):
    result = lt.circuit(tiny_model("llama"), CLEAN, CORRUPT, sizes=[30, 80], **SMALL)
    result.to_json(tmp_path / "small.json", size=30)
    graph = json.loads((tmp_path / "small.json").read_text())
    assert graph["cfg"] == {"n_layers": 3, "n_heads": 4, "d_model": 32, "parallel_attn_mlp": False}
    assert len(graph["edges"]) == Graph(3, 4, 4, False, 32).n_edges
    expected = set()
    for edge in result.edges[result.edges["size"] == 30].itertuples():
        names = [edge.receiver]
        if edge.receiver.endswith(("<k>", "<v>")):
            group = 2 * int(edge.receiver[4])
            names = [f"{edge.receiver[:4]}{head}{edge.receiver[5:]}" for head in (group, group + 1)]
        expected |= {f"{edge.sender}->{name}" for name in names}
    assert {name for name, edge in graph["edges"].items() if edge["in_graph"]} == expected
    first = result.edges[~result.edges.receiver.str.contains("<")].dropna().iloc[0]
    assert graph["edges"][f"{first.sender}->{first.receiver}"]["score"] == -first.score


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"sizes": []}, "empty"), ({"sizes": [0]}, "at least 1"), ({"sizes": [9999]}, "262 edges")],
)
def test_bad_sizes_name_their_cause(change, reason):
    with pytest.raises(lt.InputError, match=reason):
        lt.circuit(tiny_model(), CLEAN, CORRUPT, **SMALL | change)


@pytest.mark.cuda
def test_cuda_gives_the_cpus_circuit():
    model = tiny_model("llama", num_hidden_layers=2)
    cpu = lt.circuit(model, CLEAN, CORRUPT, sizes=[20], **SMALL)
    cuda = lt.circuit(model.cuda(), CLEAN, CORRUPT, sizes=[20], **SMALL)
    for name, table in cpu.tables.items():
        numbers = cuda.tables[name].select_dtypes("number")
        np.testing.assert_allclose(numbers, table.select_dtypes("number"), atol=1e-3)


@pytest.mark.parametrize("first_there", ["layers.1", "norm"])
def test_blocks_on_two_devices_give_the_same_circuit(first_there, stand_in):
    from accelerate import dispatch_model

    model = tiny_model("llama", num_hidden_layers=2)
    clean, corrupt = [[5, 6, 7], [8, 9, 10]], [[5, 16, 7], [18, 9, 10]]

    def found():
        return lt.circuit(model, clean, corrupt, answers=(20, 21), sizes=[6])

    expected = found()
    parts = ["embed_tokens", "rotary_emb", "layers.0", "layers.1", "norm"]
    homes = {f"model.{part}": int(at >= parts.index(first_there)) for at, part in enumerate(parts)}
    dispatch_model(model, homes | {"lm_head": 1})
    for name, table in found().tables.items():
        pd.testing.assert_frame_equal(table, expected.tables[name], atol=1e-4)
