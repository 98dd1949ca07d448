import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.running import evaluating
from lenstap.interventions.circuits import learning
from lenstap.interventions.circuits.chunks import PairRuns, wiring_for
from lenstap.interventions.circuits.given import given_edges
from lenstap.interventions.circuits.graph import Graph
from lenstap.interventions.circuits.rewiring import Rewiring
from lenstap.interventions.engine.execution import Execution
from lenstap.interventions.engine.task import Task
from tests.interventions.circuits import rewired
from tests.models import random_tokens, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:The interval of the gap")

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
        return writes.moved(corrupt, [s for s in senders if (s, receiver) not in inside])

    logits, _ = rewired.run(model, CLEAN, outside)
    return (difference(logits) - difference(low)) / (difference(high) - difference(low))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gptj"])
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


@pytest.mark.parametrize("family", ["gemma3_text", "olmo2", "granite", "llama4_text"])
def test_a_given_circuit_equals_plain_hooks_from_the_empty_to_the_full(family):
    model = rewired.model_of(family)
    every = lt.edges(model, CLEAN, CORRUPT, answers=(3, 4), method="eap-ig", steps=1)
    some = every.sample(frac=0.7, random_state=0)
    empty, part, full = (
        lt.circuit(model, CLEAN[:1], CORRUPT[:1], answers=(3, 4), edges=edges).faithfulness.iloc[0]
        for edges in (every.head(0), some, every)
    )
    assert [empty.faithfulness, empty.kl_kept] == pytest.approx([0, 0], abs=1e-4)
    assert [full.faithfulness, full.kl_kept] == pytest.approx([1, 1], abs=1e-4)
    assert part.faithfulness == pytest.approx(float(plain_faithfulness(model, some)[0]), abs=1e-3)
    assert 0.02 < abs(part.kl_kept) < 0.98 and (empty.n_heads, full.n_heads) == (0, 12)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "olmo2", "llama4_text"])
def test_a_circuit_that_leaves_parts_idle_equals_plain_hooks(family):
    model = rewired.model_of(family)
    every = lt.edges(model, CLEAN, CORRUPT, answers=(3, 4), method="eap-ig", steps=1)
    some = every[~every.sender.isin(["m1", "a0.h1"]) & ~every.receiver.str.match(r"a1.*<k|a2.h0")]
    for fast in (True, False):
        tested = lt.circuit(model, CLEAN[:1], CORRUPT[:1], answers=(3, 4), edges=some, fast=fast)
        expected = float(plain_faithfulness(model, tested.edges)[0])
        assert min(abs(expected), abs(expected - 1)) > 0.01
        assert tested.faithfulness.faithfulness[0] == pytest.approx(expected, abs=1e-3)


def test_heads_with_a_gate_have_no_circuits():
    model = tiny_model("qwen3_5_text", layer_types=["full_attention"] * 3)
    with pytest.raises(lt.InputError, match="more than its queries, keys and values"):
        lt.circuit(model, CLEAN, CORRUPT, sizes=[5], **SMALL)


def test_a_planted_circuit_is_found_and_a_random_one_fails():
    model = tiny_model("llama")
    with torch.no_grad():  # Only head 2 of block 1 writes.
        for layer, block in enumerate(model.model.layers):
            block.mlp.down_proj.weight.zero_()
            block.self_attn.o_proj.weight *= (torch.arange(32) // 8 == 2) & (layer == 1)
    clean = random_tokens(12, 6)
    corrupt = torch.cat([random_tokens(12, 5, seed=1), clean[:, 5:]], dim=1)
    result = lt.circuit(model, clean, corrupt, sizes=[3], metric="kl", steps=20)
    assert set(result.edges.sender + " " + result.edges.receiver) == {
        "a1.h2 logits",
        "input a1.h1<k>",
        "input a1.h1<v>",
    }
    row = result.faithfulness.iloc[0]
    assert [row.low, row.kl_kept, row.n_heads] == pytest.approx([1, 1, 1], abs=1e-3)
    # Drawn around the same head, the random circuit does a part of the task.
    assert 0 < row.random < row.random_high < 0.9


@pytest.fixture(scope="module")
def many():
    clean = random_tokens(16, 4)
    corrupt = torch.cat([clean[:, :1], random_tokens(16, 1, seed=1), clean[:, 2:]], dim=1)
    return tiny_model("llama"), clean, corrupt


@pytest.fixture(scope="module")
def found(many):
    return lt.circuit(*many, answers=(3, 4), sizes=[15, 40], steps=60)


def test_learning_keeps_more_of_the_output_than_the_estimates_it_starts_from(many, found):
    start = lt.circuit(*many, answers=(3, 4), sizes=[15, 40], steps=0)
    np.testing.assert_allclose(start.scores.score, start.scores.estimate.abs(), 1e-4, 1e-6)
    assert found.faithfulness.kl_kept.iloc[1] > start.faithfulness.kl_kept.iloc[1] + 0.05


def test_swapped_answers_give_the_same_circuit_and_a_checkpoint_resumes(
    many, found, tmp_path, monkeypatch
):
    options = {"answers": (4, 3), "sizes": [15, 40], "checkpoint": tmp_path}
    lt.circuit(*many, steps=50, **options)
    advance, ran = learning._Learner.advance, []
    monkeypatch.setattr(
        learning._Learner, "advance", lambda *call: ran.append(call[-1]) or advance(*call)
    )
    swapped = lt.circuit(*many, steps=60, **options)
    assert ran == [(50, 60)]
    same = ["sender", "receiver", "score", "helps", "size"]
    pd.testing.assert_frame_equal(swapped.edges[same], found.edges[same], rtol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_the_masks_gradient_equals_finite_differences(family):
    task = Task.of(rewired.model_of(family).double(), CLEAN, CORRUPT, metric="kl")
    with evaluating(task.anatomy):
        wiring = wiring_for(task, Execution())
        rewiring, chunk = Rewiring(wiring, wiring.graph.between()), PairRuns.of(wiring, task, [0])
        generator = torch.Generator().manual_seed(0)
        logits, way = torch.randn(2, wiring.graph.n_edges, generator=generator).double()

        def loss(logits):
            return chunk.divergence(rewiring.run(chunk, learning.soft_top(logits, 120))).sum()

        with torch.enable_grad():
            (slope,) = torch.autograd.grad(loss(logits.requires_grad_()), logits)
        expected = (loss(logits + 0.01 * way) - loss(logits - 0.01 * way)) / 0.02
        assert float(learning.soft_top(logits, 120).sum()) == pytest.approx(120, abs=0.01)
    assert float(slope @ way) == pytest.approx(float(expected), rel=0.02)


def test_a_circuit_is_tested_again_from_its_result_its_table_and_its_files(many, found, tmp_path):
    def tested(edges, **options):
        table = lt.circuit(*many, answers=(3, 4), edges=edges, **options).faithfulness
        return table[["faithfulness", "kl_kept", "n_edges"]].to_numpy()

    expected = tested(found)
    assert list(expected[:, 2]) == list(found.faithfulness.n_edges) and expected[1, 0] != 0
    found.to_json(tmp_path / "circuit.json")
    found.edges.to_csv(tmp_path / "edges.csv")
    for edges in (found.edges[["sender", "receiver"]], tmp_path, str(tmp_path / "edges.csv")):
        np.testing.assert_allclose(tested(edges), expected[1:], atol=1e-5)
    packed = tmp_path / "packed.json.gz"
    packed.write_bytes(gzip.compress((tmp_path / "circuit.json").read_bytes()))
    for edges in (found, found.scores, packed):
        np.testing.assert_allclose(tested(edges, sizes=[15, 40]), expected, atol=1e-5)
    with pytest.raises(lt.InputError, match="n_layers=3; this one has 2"):
        lt.circuit(tiny_model(num_hidden_layers=2), CLEAN, CORRUPT, metric="kl", edges=packed)


@pytest.mark.parametrize(
    ("name", "saved_as"),
    [
        ("EDGES.CSV", {"encoding": "utf-16"}),
        ("edges.csv", {"encoding": "utf-8-sig", "sep": ";", "decimal": ","}),
        ("edges.tsv.gz", {"sep": "\t"}),
    ],
)
def test_a_table_saved_by_a_spreadsheet_is_the_same_circuit(found, name, saved_as, tmp_path):
    columns, graph = ["sender", "receiver", "score", "helps"], Graph(**found.manifest["graph"])
    found.edges[columns].to_csv(tmp_path / name, index=False, **saved_as)
    read = given_edges(tmp_path / name, graph, every_scored=False)
    pd.testing.assert_frame_equal(read, found.edges[columns])


@pytest.mark.parametrize("direction", ["denoise", "noise"])
@pytest.mark.parametrize("task", [{"metric": "kl"}, {"answers": (3, 4)}, {"answers": (4, 3)}])
def test_a_table_of_edge_effects_keeps_which_edges_help(direction, task, found, many):
    effects = lt.edges(*many, receivers=["logits"], direction=direction, **task)
    gap = effects.attrs["clean"] - effects.attrs["corrupt"]
    expected = effects.effect * gap * (1 if direction == "denoise" else -1) >= 0
    for table in (effects, pd.DataFrame(effects.to_dict()), effects[:1]):
        read = given_edges(table, Graph(**found.manifest["graph"]), every_scored=False)
        assert read.helps.tolist() == expected[: len(table)].tolist()


def test_a_given_table_loses_edges_outside_its_graph_and_says_which_lead_nowhere():
    ends = ("input", "logits"), ("input", "m0"), ("m0", "logits")
    edges = table_of(*ends, in_graph=[True, True, False], score=-1.0, estimate=-1.0)
    result = lt.circuit(tiny_model(), CLEAN, CORRUPT, metric="kl", edges=edges)
    assert result.edges[["receiver", "helps"]].to_numpy().tolist() == [["logits", True]]
    assert any("1 of the 2 given edges lie on no path" in text for text in result.caveats)


def table_of(*edges, **columns):
    return pd.DataFrame(list(edges), columns=["sender", "receiver"]).assign(**columns)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"edges": table_of(("m1", "m0"))}, "no edge from 'm1' to 'm0'"),
        ({"edges": table_of(("m0", "m1"), ("m0", "m1"))}, "m0->m1 twice"),
        ({"edges": table_of(("m0", "m1")), "sizes": [1]}, "not every edge has a finite"),
        ({"edges": table_of(("m0", "m1"), score=1), "sizes": [2]}, "only 1 edges"),
        ({"edges": table_of(("m0", "m1"), score=0), "sizes": [1]}, "every score is 0"),
        ({"edges": table_of(("m0", "m1"), in_graph="no")}, "true or false; got 'no'"),
        ({"edges": table_of(("m0", "m1")), "steps": 3}, "no search; drop steps"),
        ({"edges": pd.DataFrame({"sender": ["m0"]})}, "no column 'receiver'"),
        ({"edges": [("m0", "m1")]}, "got list"),
        ({"edges": "absent.json"}, "cannot read absent.json"),
        ({"edges": __file__}, "is no circuit"),
        ({"method": "learned", "leaders": 3}, 'leaders belongs to method="exact"'),
        ({"steps": 3, "exact_pairs": 1}, 'steps belongs to method="learned"'),
        ({"groups": "ab"}, "1 groups for 2 pairs"),
        ({"groups": [1, 1]}, "two or more different pairs, or groups"),
        ({"sizes": []}, "empty"),
        ({"sizes": [0]}, "at least 1"),
        ({"sizes": [9999]}, "262 edges"),
    ],
)
def test_bad_arguments_name_their_cause(change, reason):
    with pytest.raises(lt.InputError, match=reason):
        lt.circuit(tiny_model(), CLEAN, CORRUPT, answers=(3, 4), **change)


def test_a_group_is_tested_or_chooses_as_a_whole(many):
    model, clean, _ = many
    result = lt.circuit(*many, answers=(3, 4), sizes=[5], steps=0, groups=[0, 1] * 8)
    with torch.no_grad():
        by_group = difference(model(clean).logits).view(8, 2).mean(0)
    assert (by_group - result.manifest["clean"]).abs().min() < 1e-5


@pytest.mark.parametrize(("groups", "split"), [([0] * 14 + [1] * 2, (2, 14)), ([0, 1] * 8, (3, 8))])
def test_a_large_group_passes_neither_half_nor_screen_pairs(many, groups, split):
    for seed in (0, 3):  # One for each order of the two groups.
        options = {"sizes": [5], "steps": 0, "screen_pairs": 3, "seed": seed}
        manifest = lt.circuit(*many, metric="kl", groups=groups, **options).manifest
        assert (manifest["choosing_pairs"], manifest["held_out_pairs"]) == split


def test_leaders_rank_by_their_exact_effects_above_all_other_edges(many):
    scores = lt.circuit(*many, metric="kl", sizes=[5], leaders=30, exact_pairs=2).scores
    leaders, rest = scores[scores.effect.notna()], scores[scores.effect.isna()]
    assert leaders.score.equals(leaders.effect)
    assert leaders.estimate.abs().min() >= rest.estimate.abs().max() > leaders.effect.abs().min()
    assert leaders.score.abs().min() > rest.score.abs().max() > 0
    assert (rest.score / rest.estimate).std() < 1e-9


@pytest.mark.parametrize("search", [{"steps": 2}, {"leaders": 5}])
@pytest.mark.parametrize("task", [{"metric": "kl"}, {"answers": (3, 4)}, {"answers": (4, 3)}])
def test_an_edge_that_the_task_needs_exports_as_positive(task, search, tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    with torch.no_grad():  # The embedding alone reaches the logits.
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.layers[0].self_attn.o_proj.weight.zero_()
    prompts = [[5, 7], [6, 7]], [[5, 9], [6, 9]]
    lt.circuit(model, *prompts, sizes=[1], **task, **search).to_json(tmp_path / "one.json")
    edge = json.loads((tmp_path / "one.json").read_text())["edges"]["input->logits"]
    assert edge["in_graph"] and edge["score"] > 0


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
    planted = {
        ("input", "a0.h0<q>"): 9,  # Large, but nothing in the circuit reads that head.
        ("m1", "logits"): -5,
        ("input", "m1"): 4,
        ("a1.h0", "logits"): 3,  # Chosen, but nothing feeds it.
    }
    table = graph.table(edges := graph.between())
    scores = np.array([planted.get(edge, 0) for edge in table.itertuples(index=False)])
    grown = graph.growth(edges, scores, 3)
    assert list(scores[grown]) == [-5, 4, 3]
    assert list(scores[grown[graph.on_a_path(edges[grown])]]) == [-5, 4]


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
    assert graph["edges"][f"{first.sender}->{first.receiver}"]["score"] == first.score * (
        1 if result.manifest["corrupt"] > result.manifest["clean"] else -1
    )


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
        return lt.circuit(model, clean, corrupt, answers=(20, 21), sizes=[6], steps=2)

    expected = found()
    parts = ["embed_tokens", "rotary_emb", "layers.0", "layers.1", "norm"]
    homes = {f"model.{part}": int(at >= parts.index(first_there)) for at, part in enumerate(parts)}
    dispatch_model(model, homes | {"lm_head": 1})
    for name, table in found().tables.items():
        pd.testing.assert_frame_equal(table, expected.tables[name], atol=1e-4)


def test_budget_and_engine_change_no_test_of_ragged_pairs_with_long_answers(many, found):
    rows = random_tokens(4, 7).tolist()
    clean = [row[at:] for at, row in enumerate(rows)]
    corrupt = [[*row[:at], 9, *row[at + 1 :]] for row, at in zip(clean, (5, 0, 2, 3), strict=True)]
    task = {"answers": [([5, 6], [7]), ([8], [9, 10, 11]), (3, 4), (5, 6)], "edges": found}
    replayed = lt.circuit(many[0], clean, corrupt, **task)
    plain = lt.circuit(many[0], clean, corrupt, **task, fast=False, memory_mb=0.01)
    assert (replayed.manifest["engine"], plain.manifest["engine"]) == ("replay", "hooked")
    pd.testing.assert_frame_equal(replayed.faithfulness, plain.faithfulness, atol=1e-3, rtol=1e-3)
