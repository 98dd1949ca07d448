"""The allocator source: its logic against a fake allocator, and the real thing on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import lenstap as lt
from benchmarks.memory import independent_peak
from lenstap.instrument.memory import recorder
from lenstap.instrument.memory.meter import AllocatorMeter
from tests.models import LAYERS, random_tokens, tiny_model
from tests.profiling import MIB, in_backward_of, leak, modes, profiled, rows, spike, train

CPU, OTHER_CARD = torch.device("cpu"), torch.device("meta")


class FakeAllocator:
    """Stands in for torch.cuda. Time stands still unless a test moves it."""

    def __init__(self):
        self.level = {CPU: 100 * MIB, OTHER_CARD: 7 * MIB}
        self.peak = dict(self.level)
        self.resets = self.waits = self.milliseconds = 0
        self.is_busy = False

    def take(self, size, device=CPU):
        self.level[device] += size
        self.peak[device] = max(self.peak[device], self.level[device])

    def spike(self, size, device=CPU):
        return lambda *_: self.take(size, device) or self.take(-size, device)

    def memory_stats_as_nested_dict(self, device):
        allocated = {"current": self.level[device], "peak": self.peak[device]}
        reserved = {"peak": self.peak[device] + 2 * MIB}
        return {"allocated_bytes": {"all": allocated}, "reserved_bytes": {"all": reserved}}

    def reset_peak_memory_stats(self, device):
        self.resets += 1
        self.peak[device] = self.level[device]

    def current_stream(self, device):
        return device

    def Event(fake, enable_timing):
        class Event:
            def record(self, stream):
                self.time, self.stream = fake.milliseconds, stream

            def query(self):
                return not fake.is_busy

            def synchronize(self):
                fake.waits += fake.is_busy

            def elapsed_time(self, end):
                assert enable_timing and self.stream == end.stream
                return end.time - self.time

        return Event()


@pytest.fixture
def fake(monkeypatch):
    fake = FakeAllocator()
    monkeypatch.setattr(recorder, "meter_for", lambda *_: AllocatorMeter([CPU, OTHER_CARD]))
    for name in (
        "memory_stats_as_nested_dict",
        "reset_peak_memory_stats",
        "current_stream",
        "Event",
    ):
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    return fake


def test_peaks_and_totals_come_from_the_allocator_of_each_device(fake):
    model, seen = tiny_model(), []
    blocks = model.transformer.h
    fake.spike(900 * MIB)()  # Before the watch, and so no part of it.
    blocks[0].mlp.register_forward_hook(lambda *_: fake.take(3 * MIB) or seen.append(modes()))
    blocks[1].mlp.register_forward_hook(fake.spike(20 * MIB))
    blocks[1].mlp.register_forward_hook(fake.spike(50 * MIB, OTHER_CARD))
    in_backward_of(blocks[2].mlp, fake.spike(9 * MIB))
    memory = profiled(model)
    peaks = rows(memory).peak_bytes
    assert (peaks[peaks > 0] // MIB).to_dict() == {
        ("blocks.0", "forward"): 3,
        ("blocks.1", "forward"): 20,
        ("blocks.2", "backward"): 9,
    }
    totals = memory.result().totals
    assert (totals.peak_bytes // MIB).tolist() == [123, 57]
    assert (totals.reserved_bytes // MIB).tolist() == [125, 59]
    assert set(totals.source) == set(memory.compute().source) == {"allocator"}
    assert "peak counters were reset" in memory.result().caveats[-1]
    assert seen == [0]


def test_observers_share_is_taken_out_of_the_blocks(fake):
    class Hoarder(lt.Observer):
        def update(self, state, hidden, batch):
            fake.spike(30 * MIB)()
            fake.take(MIB)

    model = tiny_model()
    model.transformer.h[1].register_forward_hook(fake.spike(5 * MIB))
    table = rows(profiled(model, train, Hoarder()))
    own = ("lenstap", "forward")
    assert table.peak_bytes[own] == 30 * MIB
    assert table.buffer_bytes[own] == (LAYERS + 2) * MIB
    assert table.peak_bytes.drop([own]).sum() == table.peak_bytes["blocks.1", "forward"] == 5 * MIB


def test_times_come_from_events_and_the_loop_never_waits(fake):
    model = tiny_model()
    model.transformer.h[2].register_forward_hook(
        lambda *_: setattr(fake, "milliseconds", fake.milliseconds + 250)
    )
    fake.is_busy = True
    memory = profiled(model, partial(train, steps=3))
    assert fake.waits == 0
    seconds = rows(memory).seconds
    assert seconds.sum() == seconds["blocks.2", "forward"] == 0.25
    assert set(memory.compute().steps) == {3}


def test_skipped_steps_leave_the_peak_counters_alone(fake):
    model = tiny_model()
    with lt.watch(model, lt.Memory(), every=10):
        train(model, torch.optim.SGD(model.parameters()))
        resets = fake.resets
        train(model, steps=3)
    assert fake.resets == resets


def test_growth_in_the_allocator_is_traced_to_its_layer(fake):
    model = tiny_model()
    model.transformer.h[1].register_forward_hook(leak(MIB))
    model.transformer.h[1].register_forward_hook(lambda *_: fake.take(MIB))
    with pytest.warns(lt.LenstapWarning, match="blocks.1 keeps growing"):
        table = profiled(model, partial(train, steps=9)).compute()
    assert set(table.layer[table.growing]) == {"blocks.1"}
    assert modes() == 0


def gpt2_on_cuda():
    sizes = {"vocab_size": 50257, "hidden_size": 768, "num_attention_heads": 12}
    model = tiny_model(num_hidden_layers=12, initializer_range=0.02, **sizes).cuda().train()
    return model, torch.optim.AdamW(model.parameters()), random_tokens(8, 128).cuda()


@pytest.mark.cuda
@pytest.mark.parametrize("source", ["allocator", "storage"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_cuda_finds_a_short_lived_allocation(phase, source):
    model = tiny_model().cuda()
    train(model)  # cuBLAS takes its workspaces.
    inner, hook = model.transformer.h[1].mlp, spike(64 * MIB, "cuda")
    inner.register_forward_hook(hook) if phase == "forward" else in_backward_of(inner, hook)
    table = rows(profiled(model, source=source))
    assert set(table.source) == {source}
    assert table.peak_bytes["blocks.1", phase] == pytest.approx(64 * MIB, rel=0.02)
    assert table.peak_bytes.drop([("blocks.1", phase)]).max() < 4 * MIB
    assert table.seconds["blocks.1", phase] > 0


@pytest.mark.cuda(real=True)
def test_cuda_total_and_estimate_agree_with_the_allocator():
    others = torch.cuda.memory_allocated()
    model, optimizer, tokens = gpt2_on_cuda()
    step = partial(train, model, optimizer, tokens=tokens)
    step()
    expected = independent_peak(model, optimizer, step)
    totals = profiled(model, lambda _: step()).result().totals
    assert totals.peak_bytes[0] == pytest.approx(expected, rel=0.05)
    assert totals.reserved_bytes[0] >= totals.peak_bytes[0]
    estimate = lt.estimate_memory(model.config, batch=8, length=128)
    assert estimate.peak_bytes == pytest.approx(expected - others, rel=0.1)


@pytest.mark.cuda
def test_cuda_results_are_unchanged():
    models = [tiny_model(attn_implementation="eager").cuda() for _ in range(2)]
    loops = [partial(train, optimizer=torch.optim.SGD(m.parameters()), steps=2) for m in models]
    loops[0](models[0])
    profiled(models[1], loops[1])
    assert all(map(torch.equal, *(model.parameters() for model in models)))


@pytest.mark.cuda
def test_cuda_storage_source_keeps_the_users_peak_counter():
    model = tiny_model().cuda()
    spike(256 * MIB, "cuda")()
    profiled(model, source="storage")
    assert torch.cuda.max_memory_allocated() >= 256 * MIB


@pytest.mark.cuda
def test_cuda_leak_and_out_of_memory_are_named():
    model, memory = tiny_model().cuda(), lt.Memory()
    model.transformer.h[1].register_forward_hook(leak(MIB, "cuda"))
    with pytest.raises(torch.OutOfMemoryError), lt.watch(model, memory):
        with pytest.warns(lt.LenstapWarning, match="blocks.1 keeps growing"):
            train(model, steps=12)
        model.transformer.h[2].mlp.register_forward_hook(spike(2**42, "cuda"))
        train(model)
    assert (memory.failure.layer, memory.failure.phase) == ("blocks.2", "forward")
    assert rows(memory).steps["blocks.0", "forward"] == 13


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_on_backwards_own_thread_blames_the_block_itself(reentrant, stand_in):
    model = tiny_model().cuda().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for parameter in model.transformer.h[1].parameters():
        parameter.register_hook(spike(32 * MIB, "cuda"))
    # A new thread numbers its nodes as backward's does at first, and then draws ahead.
    with ThreadPoolExecutor(1) as thread:
        peaks = rows(thread.submit(profiled, model, partial(train, steps=3)).result()).peak_bytes
    assert peaks.idxmax() == ("blocks.1", "backward")
    assert peaks.drop([("blocks.1", "backward")]).max() < MIB
