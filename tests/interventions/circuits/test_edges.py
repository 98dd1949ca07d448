import numpy as np
import pytest
import torch
from scipy import stats

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import evaluating
from lenstap.interventions.circuits import scoring
from lenstap.interventions.circuits.components import Interchange, components
from lenstap.interventions.circuits.graph import Graph
from lenstap.interventions.circuits.wiring import Wiring, receiving_sites
from lenstap.interventions.engine.engine import Engine
from tests.interventions.circuits import rewired
from tests.models import WIDTH, count_hooks, random_tokens, tiny_adapted, tiny_bridge, tiny_model

pytestmark = pytest.mark.filterwarnings(
    "ignore:The interval of the gap", "ignore:Intervals from only"
)

CLEAN = random_tokens(4, 7)
CORRUPT = torch.cat([CLEAN[:, :2], random_tokens(4, 2, seed=1), CLEAN[:, 4:]], dim=1)
ANSWERS = random_tokens(4, 2, seed=2)
TASK = {"clean": CLEAN, "corrupt": CORRUPT, "answers": ANSWERS}


def difference(logits):
    chosen = logits[:, -1].gather(1, ANSWERS)
    return chosen[:, 0] - chosen[:, 1]


@torch.no_grad()
def plain_effects(model, table, source=CLEAN, target=CORRUPT):
    """[edges, pairs]."""
    (_, new), (logits, old) = rewired.run(model, source), rewired.run(model, target)

    def patched(sender, receiver):
        change = old.moved(new, [sender])
        return rewired.run(model, target, lambda name, _: change if name == receiver else None)[0]

    edges = zip(table.sender, table.receiver, strict=True)
    return torch.stack([difference(patched(*edge)) - difference(logits) for edge in edges]).numpy()


@pytest.mark.parametrize("family", rewired.PATHS)
def test_exact_edges_equal_plain_hooks(family):
    model = rewired.model_of(family)
    table = lt.edges(model, **TASK)
    assert count_hooks(model) == 0
    kinds = table.receiver.str.replace(r"\.h\d+", "", regex=True) + table.sender.str[0]
    sample = table.groupby(kinds).sample(1, random_state=0)
    expected = plain_effects(model, sample).mean(1)
    np.testing.assert_allclose(sample.effect, expected, atol=1e-5)
    assert np.abs(expected).max() > 0.01


def test_noising_and_its_intervals():
    model = tiny_model()
    table = lt.edges(model, **TASK, senders="a0.h1", receivers=["a2.h3", "m1"], direction="noise")
    assert list(table.receiver) == ["m1", "a2.h3<q>", "a2.h3<k>", "a2.h3<v>"]
    effects = plain_effects(model, table, CORRUPT, CLEAN)
    interval = stats.ttest_1samp(effects, 0, axis=1).confidence_interval()
    np.testing.assert_allclose([table.low, table.high], interval, atol=1e-4)
    gap = (difference(model(CLEAN).logits) - difference(model(CORRUPT).logits)).detach().numpy()
    ratio = effects.mean(1) / gap.mean()
    np.testing.assert_allclose(table.recovery, 1 + ratio, atol=1e-4)
    linearised = (effects - ratio[:, None] * gap) / gap.mean()
    margin = stats.ttest_1samp(linearised, 0, axis=1).confidence_interval().high
    np.testing.assert_allclose(table.recovery_high - table.recovery, margin, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_exact_edges_equal_transformer_lens_direct_paths(family, tmp_path):
    from transformer_lens.patching import get_act_patch_direct_path

    bridge = tiny_bridge(tmp_path, family)
    table = lt.edges(tiny_model(family), **TASK, senders=["a0.h2"])
    with torch.no_grad():
        (_, clean), (logits, corrupt) = map(bridge.run_with_cache, (CLEAN, CORRUPT))
        for kind in "qkv":
            expected = get_act_patch_direct_path(
                bridge, CORRUPT, clean, corrupt, lambda x: difference(x).mean(), 0, 2, kind, False
            )
            ours = table.effect[table.receiver.str.endswith(f"<{kind}>")]
            expected = expected[1:].flatten() - difference(logits).mean()
            np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gptj", "granite", "olmo2", "llama4_text"])
def test_eap_ig_equals_plain_gradients(family):
    model, steps = rewired.model_of(family).requires_grad_(False), 2
    with torch.inference_mode():
        table = lt.edges(model, **TASK, method="eap-ig", steps=steps)
    (_, clean), (_, corrupt) = rewired.run(model, CLEAN), rewired.run(model, CORRUPT)
    extra = {name: torch.zeros(4, 7, WIDTH, requires_grad=True) for name in set(table.receiver)}
    for share in (0.25, 0.75):
        embedding = corrupt["input"] + share * (clean["input"] - corrupt["input"])
        logits, _ = rewired.run(model, CLEAN, lambda name, _: extra[name], embedding)
        (difference(logits).mean() / steps).backward()
    expected = [
        (corrupt.moved(clean, [sender]) * extra[receiver].grad).sum()
        for sender, receiver in zip(table.sender, table.receiver, strict=True)
    ]
    np.testing.assert_allclose(table.effect, expected, atol=1e-5)


def test_the_inputs_edges_add_up_to_the_gap_with_ragged_pairs_and_long_answers():
    model = tiny_model("llama")
    clean, corrupt = ([row[at:].tolist() for at, row in enumerate(x)] for x in (CLEAN, CORRUPT))
    corrupt[3] = clean[3]
    answers = [([5, 6], [7]), ([8], [9, 10, 11]), (3, 4), (5, 6)]
    table = lt.edges(
        model, clean, corrupt, answers=answers, senders="input", method="eap-ig", steps=40
    )
    assert table.recovery.sum() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("method", ["exact", "eap-ig"])
def test_budget_engine_and_resuming_change_nothing(method, tmp_path, monkeypatch):
    model = tiny_model("llama")
    task = TASK | {"senders": ["a0.h0", "m1"], "receivers": ["a2.h1", "logits"], "method": method}
    whole = lt.edges(model, **task, checkpoint=tmp_path)
    small = lt.edges(model, **task, memory_mb=0.01, fast=False)
    np.testing.assert_allclose(small.select_dtypes(float), whole.select_dtypes(float), atol=1e-4)
    monkeypatch.setattr(scoring.PairRuns, "of", None)
    assert lt.edges(model, **task, checkpoint=tmp_path).equals(whole)


def test_a_checkpoint_notices_a_change_that_no_weight_shows(tmp_path):
    model, task = tiny_model(), TASK | {"senders": "m0", "receivers": "logits"}
    earlier = lt.edges(model, **task, checkpoint=tmp_path)
    model.transformer.h[0].mlp.act = torch.nn.Tanh()
    fresh = lt.edges(model, **task)
    assert lt.edges(model, **task, checkpoint=tmp_path).equals(fresh)
    assert not np.allclose(fresh.effect, earlier.effect)


def test_a_hand_written_model_has_edges_once_its_norms_are_named():
    with pytest.raises(lt.InputError, match="given ln1"):
        lt.edges(tiny_adapted(), **TASK)
    parts = {"ln1": "before_mixing", "attn.qkv": "fused", "attn.o": "merge"}
    model = tiny_adapted(parts=parts | {"ln2": "before_thinking", "mlp": "think"})
    # The last MLP has one reader, so its edge is its whole effect.
    whole = lt.sweep(model, **TASK, site="mlp_out", layers=[2], by_position=False).effect
    np.testing.assert_allclose(lt.edges(model, **TASK, senders="m2").effect, whole, atol=1e-5)
    assert abs(whole[0]) > 1e-3


def test_an_adapter_counts_as_its_merged_weights():
    from peft import LoraConfig, get_peft_model

    modules = ["q_proj", "v_proj", "o_proj"]
    tuned = get_peft_model(
        tiny_model("llama"), LoraConfig(target_modules=modules, init_lora_weights=False)
    ).eval()
    adapted = lt.edges(tuned, **TASK, senders=["a0.h1"])
    merged = lt.edges(tuned.merge_and_unload(), **TASK, senders=["a0.h1"])
    np.testing.assert_allclose(adapted.effect, merged.effect, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("opt", "one MLP module"),
        ("bloom", "an MLP cannot run alone"),
    ],
)
def test_blocks_that_do_not_add_up_are_refused(family, reason):
    with pytest.raises(lt.InputError, match=reason):
        lt.edges(tiny_model(family), **TASK, fast=False)


def test_a_block_that_scales_its_stream_is_refused():
    model = tiny_model("llama")
    block = model.model.layers[1]
    block.forward = lambda *args, _forward=block.forward, **kw: 0.9 * _forward(*args, **kw)
    with pytest.raises(lt.InputError, match="block 1's input, heads and MLP do not add up"):
        lt.edges(model, **TASK)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"senders": ["a9.h0"]}, "no sender 'a9.h0'"),
        ({"receivers": ["input"]}, "no receiver 'input'"),
        ({"senders": ["m2"], "receivers": ["m0"]}, "no edge joins"),
        ({"corrupt": CORRUPT[:, 1:]}, "pair 1 have 7 and 6 tokens"),
        ({"corrupt": CLEAN}, "equals its clean one"),
    ],
)
def test_bad_arguments_name_their_cause(change, reason):
    with pytest.raises(lt.InputError, match=reason):
        lt.edges(tiny_model(), **TASK | change)


def test_edges_inside_a_patch_are_refused():
    model = tiny_model()
    with (
        lt.patch(model, "blocks.0.attn.hook_z", torch.zeros(())),
        pytest.raises(lt.InputError, match="open patch"),
    ):
        lt.edges(model, **TASK)


def test_gpt2_has_the_published_number_of_edges():
    assert Graph(12, 12, 12, False, 768).n_edges == 32_491


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_writers_and_readers_of_a_subspace_equal_plain_hooks(family):
    model, state, donor = tiny_model(family), 2, torch.tensor([1, 0, 3, 2])
    anatomy, at = Anatomy.of(model), torch.tensor([3, 4, 2, 5])
    noise = torch.randn(4, WIDTH, 2, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(noise).Q.mT

    def readout(outputs, pairs):
        return -outputs.logits_of(ANSWERS[pairs]).diff()[:, 0]

    interchange = Interchange(CLEAN.tolist(), at, torch.arange(4), donor, state, basis, readout)
    with evaluating(anatomy):
        engine = Engine(anatomy, CLEAN.tolist(), sites=receiving_sites(anatomy))
        wiring = Wiring(engine, CLEAN[0].tolist())
        found = components(wiring, interchange, engine.journal, experiment=None)
        logits, writes = rewired.run(model, CLEAN)

        def part(sender):
            change = writes[sender][donor, at[donor]] - writes[sender][range(4), at]
            inside = (basis.mT @ basis @ change[..., None])[..., 0]
            return torch.zeros(4, 7, WIDTH).index_put((torch.arange(4), at), inside)

        def effect(change, readers):
            moved, _ = rewired.run(
                model, CLEAN, lambda name, _: change if name in readers else None
            )
            return difference(moved) - difference(logits)

        whole = sum(map(part, found.writers))
        written = [effect(part(name), found.readers) for name in found.writers]
        read = [effect(whole, [name]) for name in found.readers]
    assert (found.writers[-1], found.readers[0]) == ("m1", "a2.h0<q>")
    np.testing.assert_allclose(found.written, torch.stack(written), atol=1e-5)
    np.testing.assert_allclose(found.read, torch.stack(read), atol=1e-5)
    shares = [
        (part(name) * whole).sum((1, 2)) / whole.square().sum((1, 2)) for name in found.writers
    ]
    np.testing.assert_allclose(found.share, torch.stack(shares), atol=1e-4)
