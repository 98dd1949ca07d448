"""Each column against a planted answer or an independent count."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lenstap as lt
from benchmarks.memory import independent_peak
from tests.models import FAMILIES, LAYERS, VOCAB, WIDTH, random_tokens, tiny_bridge, tiny_model
from tests.profiling import MIB, in_backward_of, nbytes, profiled, rows, spike, train

pytestmark = pytest.mark.filterwarnings("error::lenstap.LenstapWarning")
BLOCKS = [f"blocks.{index}" for index in range(LAYERS)]
HIDDEN_BYTES = random_tokens().numel() * WIDTH * 4


@pytest.mark.parametrize("sublayers", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_gradients_and_optimizer_state_are_exact(family, sublayers):
    model = tiny_model(family).train()
    optimizer = torch.optim.AdamW(model.parameters())
    loop = partial(train, optimizer=optimizer, steps=2)
    table = profiled(model, loop, sublayers=sublayers).compute()
    assert set(table.source) == {"storage"}
    assert table.parameter_bytes.sum() == table.gradient_bytes.sum() == nbytes(model.parameters())
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    assert table.optimizer_bytes.sum() == nbytes(state)
    block = (model.transformer.h if family == "gpt2" else model.base_model.layers)[1]
    by_layer = table.groupby("layer").parameter_bytes.sum()
    assert by_layer.filter(like="blocks.1").sum() == nbytes(block.parameters())
    if sublayers:
        assert by_layer["blocks.1.mlp"] == nbytes(block.mlp.parameters())


@pytest.mark.parametrize("tied", [True, False])
def test_tied_weights_count_once(tied):
    table = rows(profiled(tiny_model(tie_word_embeddings=tied)))
    assert table.parameter_bytes["head", "forward"] == (0 if tied else VOCAB * WIDTH * 4)


def test_shared_blocks_count_once_and_slices_of_a_flat_buffer_each():
    model = tiny_model()
    model.transformer.h[2].mlp = model.transformer.h[0].mlp
    parameters = list(model.parameters())
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(parameters), parameters)
    held = rows(profiled(model)).parameter_bytes
    assert held.sum() == nbytes(parameters)
    assert held["blocks.1", "forward"] == nbytes(model.transformer.h[1].parameters())
    shared = nbytes(model.transformer.h[0].mlp.parameters())
    assert held["blocks.2", "forward"] == held["blocks.1", "forward"] - shared


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_short_lived_allocation_is_found_in_its_block(phase):
    model = tiny_model()
    inner = model.transformer.h[1].mlp.c_fc
    if phase == "forward":
        inner.register_forward_hook(spike(32 * MIB))
    else:
        in_backward_of(inner, spike(32 * MIB))
    memory = profiled(model, sublayers=True)
    peaks = rows(memory).peak_bytes
    found = [("blocks.1", phase), ("blocks.1.mlp", phase)]
    assert peaks[found].tolist() == pytest.approx([32 * MIB] * 2, rel=0.02)
    assert peaks.drop(found).max() < MIB
    assert rows(memory).retained_bytes.max() < MIB
    total = memory.result().totals.iloc[0]
    assert (total.layer, total.phase) == ("blocks.1.mlp", phase)


def test_views_and_resized_outputs_are_counted_at_their_real_size():
    model, outside = tiny_model(), torch.zeros(8 * MIB)

    def look(*_):
        torch.ops.aten._unsafe_view(outside[1:].add_(1), [-1, 1])

    def resize(*_):
        torch.neg(outside, out=torch.empty(0))

    model.transformer.h[0].register_forward_hook(look)
    model.transformer.h[2].register_forward_pre_hook(resize)
    peaks = rows(profiled(model)).peak_bytes
    assert peaks["blocks.0", "forward"] < MIB
    assert peaks["blocks.2", "forward"] == pytest.approx(32 * MIB, rel=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_bytes_equal_what_saved_tensor_hooks_see(family):
    model, tokens, seen = tiny_model(family).train(), random_tokens(), {}

    def pack(tensor):
        seen[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(tokens, labels=tokens, use_cache=False)
    for weight in (*model.parameters(), *model.buffers()):
        seen.pop(weight.untyped_storage().data_ptr(), None)
    expected = sum(storage.nbytes() for storage in seen.values())
    assert profiled(model).compute().saved_bytes.sum() == pytest.approx(expected, rel=0.005)


def checkpointed(model, reentrant, by):
    if by == "transformers":
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model
    for block in model.transformer.h:
        forward = block.forward

        def wrapped(hidden, *args, forward=forward, **kwargs):
            run = lambda x: forward(x, *args, **kwargs)  # noqa: E731
            return checkpoint(run, hidden, use_reentrant=reentrant)

        block.forward = wrapped
    return model


@pytest.mark.parametrize("sublayers", [False, True])
@pytest.mark.parametrize("by", ["transformers", "user"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_saves_only_inputs_and_shows_the_recomputation(reentrant, by, sublayers):
    plain = rows(profiled(tiny_model().train()))
    model = checkpointed(tiny_model().train(), reentrant, by)
    table = rows(profiled(model, sublayers=sublayers))
    for block in BLOCKS:
        saved = plain.saved_bytes[block, "forward"]
        assert saved > 20 * HIDDEN_BYTES
        assert table.saved_bytes[block, "forward"] == pytest.approx(HIDDEN_BYTES, rel=0.01)
        assert table.peak_bytes[block, "recompute"] == pytest.approx(saved, rel=0.15)
        assert table.peak_bytes[block, "backward"] >= table.peak_bytes[block, "recompute"]
    assert "recompute" not in plain.index.get_level_values("phase")
    assert table.gradient_bytes.sum() == plain.gradient_bytes.sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_after_a_recomputation_is_not_taken_for_it(reentrant):
    model = checkpointed(tiny_model().train(), reentrant, "transformers")
    model.transformer.h[1].mlp.c_fc.weight.register_hook(spike(32 * MIB))
    peaks = rows(profiled(model)).peak_bytes
    assert peaks.idxmax() == ("blocks.1", "backward")
    assert peaks.drop([("blocks.1", "backward")]).max() < MIB


def test_a_frozen_model_saves_nothing_and_has_no_backward():
    model = tiny_model().requires_grad_(False)
    table = profiled(model, lambda model: [model(random_tokens()) for _ in range(3)]).compute()
    assert set(table.phase) == {"forward"}
    assert table.saved_bytes.sum() == table.gradient_bytes.sum() == 0
    assert table.parameter_bytes.sum() == nbytes(model.parameters())
    assert set(table.steps) == {3}


def test_backward_stops_at_the_first_layer_that_trains():
    model = tiny_model().requires_grad_(False)
    model.transformer.h[1].requires_grad_(True)
    table = rows(profiled(model))
    assert ("blocks.0", "backward") not in table.index
    assert table.saved_bytes["blocks.0", "forward"] == 0 < table.saved_bytes["blocks.2", "forward"]
    assert table.gradient_bytes.sum() == nbytes(model.transformer.h[1].parameters())


def test_lora_has_gradients_for_its_adapters_only():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    table = rows(profiled(model))
    assert table.gradient_bytes.sum() == nbytes(p for p in model.parameters() if p.requires_grad)
    assert table.parameter_bytes.sum() == nbytes(model.parameters())
    assert table.peak_bytes["loss", "forward"] > 0


def test_a_bridge_is_profiled_like_its_model(tmp_path):
    bridge = tiny_bridge(tmp_path)
    table = rows(profiled(bridge, lambda model: model(random_tokens()).sum().backward()))
    block = nbytes(tiny_model().transformer.h[0].parameters())
    assert table.parameter_bytes["blocks.1", "forward"] == block
    assert table.peak_bytes["blocks.1", "backward"] > 0


def test_generation_shows_the_cache_and_is_no_leak():
    model, tokens = tiny_model("llama"), random_tokens()
    settings = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    table = rows(profiled(model, lambda model: model.generate(tokens, **settings)))
    # Keys and values of 2 heads with 8 dimensions, for every token but the last.
    cache = 2 * len(tokens) * 2 * 8 * (tokens.shape[1] + 11) * 4
    assert [table.kv_cache_bytes[block, "forward"] for block in BLOCKS] == [cache] * LAYERS
    assert not table.growing.any()


def own_loss(model, optimizer, tokens):
    logits = model(tokens, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("own", [False, True])
def test_the_total_agrees_with_torch_profiler(own):
    model, tokens = tiny_model(hidden_size=64, vocab_size=2000).train(), random_tokens(8, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    step = partial(own_loss if own else train, model, optimizer, tokens=tokens)
    step()
    total = profiled(model, lambda _: step(), optimizer=optimizer).result().totals.peak_bytes[0]
    assert total == pytest.approx(independent_peak(model, optimizer, step), rel=0.05)


class Hoarder(lt.Observer):
    def __init__(self):
        self.kept = []

    def update(self, state, hidden, batch):
        self.kept.append(torch.empty(MIB, dtype=torch.uint8))


def test_other_observers_buffers_are_on_lenstaps_line(tmp_path):
    alone = rows(profiled(tiny_model()))
    table = rows(profiled(tiny_model(), train, Hoarder(), lt.Capture(tmp_path), lt.Identity()))
    own = ("lenstap", "forward")
    assert table.buffer_bytes[own] == pytest.approx((LAYERS + 2) * MIB, rel=0.02)
    assert table.peak_bytes.drop([own]).equals(alone.peak_bytes.drop([own]))


def test_one_backward_pass_covers_two_forward_calls():
    def loop(model):
        first, second = (model(random_tokens(seed=seed)).logits.sum() for seed in (0, 1))
        (first + second).backward()

    timeline = profiled(tiny_model(), loop).result().timeline
    assert len(timeline.query("layer == 'blocks.1' and phase == 'backward'")) == 2
