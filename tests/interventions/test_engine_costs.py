"""Where a patched run starts, which way it runs, and what it holds meanwhile."""

import numpy as np
import pytest
import torch
from torch import nn

import lenstap as lt
from benchmarks import tiny_architectures
from lenstap.core import statistics
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.sweeps import tables
from tests.interventions.test_sweep import ANSWERS, CLEAN, CORRUPT
from tests.matrix.models import MODELS
from tests.models import VOCAB, WIDTH, count_hooks, random_tokens, tiny_adapted, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")


def rows_by_block(model):
    """A list that counts the rows which each block really computes."""
    blocks = Anatomy.of(model).blocks
    rows = [0] * len(blocks)
    for layer, block in enumerate(blocks):

        def counting(*args, layer=layer, forward=block.module.forward, **kwargs):
            rows[layer] += len(args[0] if args else kwargs["hidden_states"])
            return forward(*args, **kwargs)

        block.module.forward = counting
    return rows


def both_ways(model, clean=CLEAN, corrupt=CORRUPT, **options):
    """The rows of each block, as a share of those with `fast=False`, whose values must agree."""
    rows, options = rows_by_block(model), {"answers": (1, 2), "details": True} | options
    plain = lt.sweep(model, clean, corrupt, fast=False, **options).patching_pairs
    whole, hooks = np.array(rows), count_hooks(model)
    fast = lt.sweep(model, clean, corrupt, **options).patching_pairs
    np.testing.assert_allclose(fast.patched, plain.patched, atol=2e-5, rtol=1e-5)
    assert plain.effect.abs().max() > 0.01
    assert count_hooks(model) == hooks
    return (np.array(rows) - whole) / whole


UNREPLAYED = {
    "Qwen 3.5": lambda: tiny_architectures.tiny_model("qwen3_5_text"),
    "LFM2": MODELS["hybrid"].build,
    "Mamba": lambda: tiny_model("mamba"),
    "Bloom": lambda: tiny_model("bloom"),
    "BERT": lambda: tiny_model("bert", head="ForSequenceClassification", num_labels=3),
    "hand-written": tiny_adapted,
}


@pytest.mark.parametrize("name", UNREPLAYED)
def test_without_replay_a_sweep_starts_at_the_patched_block(name):
    model = UNREPLAYED[name]()
    top = Anatomy.of(model).n_layers - 2
    shares = both_ways(model, CLEAN * 4, CORRUPT * 4, layers=[top], align="end")
    assert shares[:top].max() < 0.75 < 1 <= shares[top:].min()


@pytest.mark.parametrize("site", ["resid_post", "head", "resid_mid", "mlp_out", "embed"])
def test_every_site_starts_late_enough(site):
    both_ways(tiny_adapted(), CLEAN * 2, CORRUPT * 2, site=site)


def test_a_trace_keeps_its_noise_below_the_start():
    facts = [{"subject": prompt[:2], "rest": prompt[2:]} for prompt in CLEAN]
    options = {"answers": 30, "samples": 3, "site": "mlp_out", "window": 2}
    fast, plain = (lt.causal_trace(tiny_adapted(), facts, fast=f, **options) for f in (True, False))
    np.testing.assert_allclose(fast.effect, plain.effect, atol=1e-4 * plain.effect.abs().max())


def test_blocks_that_lend_their_keys_are_not_skipped():
    shares = both_ways(MODELS["shared keys"].build(), CLEAN * 4, CORRUPT * 4, align="end")
    assert shares.min() >= 1


class Carrying(nn.Module):
    """Block 1 leaves a little for block 3, in one of several ways, beside the stream."""

    class Block(nn.Module):
        def __init__(self, layer, way, shelf):
            super().__init__()
            self.layer, self.way, self.shelf = layer, way, shelf
            self.mix = nn.Linear(WIDTH, WIDTH)

        def forward(self, x, notes, carried):
            x = x + self.mix(x.cumsum(1)).tanh()
            store = self.shelf if self.way in ("attribute", "shape") else notes
            if self.layer == 1 and self.way == "returned":
                carried = x
            elif self.layer == 1 and self.way != "skip connection":
                store["left"] = torch.ones_like(x).cumsum(1) if self.way == "shape" else x
            elif self.layer == 3:
                x = x + 0.02 * store.get("left", 0 if carried is None else carried)
            return x, carried

    def __init__(self, way):
        super().__init__()
        self.way, shelf = way, {}
        self.table, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.stack = nn.ModuleList(self.Block(layer, way, shelf) for layer in range(6))

    def forward(self, tokens):
        x, notes, carried = self.table(tokens), {}, None
        for layer, block in enumerate(self.stack):
            x, carried = block(x, notes, carried)
            if layer == 1 and self.way == "skip connection":
                notes["left"] = x
        return self.head(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["argument", "returned", "attribute", "shape", "skip connection"])
def test_state_beside_the_stream_moves_the_start_down(way, dtype):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        net = Carrying(way).to(dtype)
    model = lt.adapt(net, blocks=net.stack, embedding=net.table, unembedding=net.head)
    clean, corrupt = (random_tokens(8, 6, seed=seed) for seed in (0, 1))
    low = both_ways(model, clean, corrupt, layers=[1, 3])
    assert low[0] < 0.75 < 1 <= low[1]
    assert both_ways(model, clean, corrupt, layers=[4])[:4].max() < 0.75


def test_a_block_that_stands_in_the_stack_twice_is_skipped_only_below_the_patch():
    net = tiny_adapted().module
    net.stack = nn.Sequential(*net.stack[:2], *net.stack[:2])
    ends = {"embedding": net.table, "final_norm": net.norm, "unembedding": net.head}
    both_ways(lt.adapt(net, blocks=net.stack, **ends), CLEAN * 3, CORRUPT * 3)


def long_pair(length, changed):
    clean = random_tokens(1, length)
    return clean, clean.index_fill(1, torch.tensor([changed]), 0)


@pytest.mark.parametrize(
    ("changed", "options", "engine"),
    [
        (1, {"site": "head"}, "hooked"),
        (-3, {"site": "head", "layers": [1]}, "hooked"),
        (-30, {"site": "resid_pre"}, "replay"),
    ],
)
def test_a_long_prompt_is_replayed_only_if_that_repays_the_self_check(changed, options, engine):
    model = tiny_model("llama", max_position_embeddings=400)
    table = lt.sweep(model, *long_pair(400, changed), answers=(1, 2), **options)
    assert table.attrs["engine"] == engine
    assert not any("ordinary" in caveat for caveat in table.attrs["caveats"])


def test_early_cells_of_a_replayed_prompt_run_the_ordinary_way_from_their_block():
    model, masks = tiny_model("llama", max_position_embeddings=400), []
    model.model.forward = lambda forward=model.model.forward, **inputs: (
        masks.append(inputs["attention_mask"].shape) or forward(**inputs)
    )
    positions = [*range(1, 9), *range(380, 400)]
    shares = both_ways(model, *long_pair(400, 0), positions=positions, layers=[1])
    assert 0 < max(shape[2] for shape in masks if len(shape) == 4) < 300
    assert shares[0] < 0.5


@pytest.mark.parametrize("options", [{}, {"ablate": "mean"}, {"method": "attribution"}])
def test_a_pair_that_outgrows_the_budget_is_recorded_a_few_blocks_at_a_time(options, monkeypatch):
    model, held = tiny_model("llama", num_hidden_layers=8), []
    pairs = [random_tokens(2, 100, seed=seed) for seed in (0, 1)]
    options = options | {"answers": (1, 2), "site": "mlp_out", "positions": [0, -1]}
    expected = lt.sweep(model, *pairs, **options)
    for name in ("record", "read"):

        def noting(*args, method=getattr(Engine, name)):  # noqa: B008
            run = method(*args)
            held.append(sum(t.nbytes for t in (*run.activations.values(), *run.streams.values())))
            return run

        monkeypatch.setattr(Engine, name, noting)
    table = lt.sweep(model, *pairs, memory_mb=0.2, **options)
    assert max(held) <= 0.2 * 2**20 / 4
    np.testing.assert_allclose(table.patched, expected.patched, atol=1e-4)


def test_keys_and_values_that_outgrow_the_budget_are_not_kept():
    model = tiny_model("gpt2", num_hidden_layers=12, max_position_embeddings=400)
    options = {"answers": (1, 2), "positions": slice(-40, None), "layers": [11]}
    with pytest.warns(lt.LenstapWarning, match="keys and values takes memory_mb=3"):
        lt.sweep(model, *long_pair(400, -40), memory_mb=2, **options)
    assert lt.sweep(model, *long_pair(400, -40), memory_mb=3, **options).attrs["engine"] == "replay"


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_a_long_answer_is_read_a_stretch_at_a_time(method, monkeypatch):
    model, logits, sizes = tiny_model(), Unembedding.logits, []
    options = {"answers": [([list(range(1, 61))], [list(range(2, 62))])], "method": method}
    expected = lt.sweep(model, CLEAN[:1], CORRUPT[:1], layers=[1], **options)

    def noting(head, final):
        sizes.append(final.shape[:-1].numel())
        return logits(head, final)

    monkeypatch.setattr(Unembedding, "logits", noting)
    table = lt.sweep(model, CLEAN[:1], CORRUPT[:1], layers=[1], memory_mb=1, **options)
    assert max(sizes) <= 20
    np.testing.assert_allclose(table.effect, expected.effect, atol=2e-4)


def test_a_summary_in_parts_equals_the_whole(monkeypatch):
    whole = lt.sweep(tiny_model(), CLEAN, CORRUPT, answers=ANSWERS)
    monkeypatch.setattr(tables, "_VALUES_AT_ONCE", 12)
    parts = lt.sweep(tiny_model(), CLEAN, CORRUPT, answers=ANSWERS)
    assert parts.index.equals(whole.index)
    np.testing.assert_allclose(parts.select_dtypes("number"), whole.select_dtypes("number"))


def test_an_interval_drawn_in_parts_equals_the_whole(monkeypatch):
    values = np.random.default_rng(0).normal(size=(3, 50))
    whole = statistics.ratio_interval(values, np.ones(50), 0)
    monkeypatch.setattr(statistics, "_BLOCK", 15_000)
    np.testing.assert_allclose(statistics.ratio_interval(values, np.ones(50), 0), whole)
