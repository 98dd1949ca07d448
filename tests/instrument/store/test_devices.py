"""The path from a device: on CUDA where there is one, and with a device that lags on the CPU."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

import lenstap as lt
from lenstap.core import devices
from lenstap.core.devices import Download, Readback, to_device
from lenstap.instrument.watch import selection
from tests.instrument.store.runs import SOURCE, planted, planted_batch
from tests.instrument.store.test_capture import MASK, Transcript
from tests.models import FAMILIES, random_tokens, tiny_model


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Strict(lt.Capture):
    """Fails on any synchronisation in its own hooks. The model's forward may do as it likes."""

    def begin_step(self, batch):
        with never_waiting():
            super().begin_step(batch)

    def update(self, state, hidden, batch):
        with never_waiting():
            super().update(state, hidden, batch)

    def end_step(self, batch, complete):
        with never_waiting():
            super().end_step(batch, complete)


def assert_replays(path, live):
    stored = Transcript()
    lt.load(path).feed(stored)
    live.calls = [(labels, [tensor.cpu() for tensor in tensors]) for labels, tensors in live.calls]
    stored.assert_equals(live)


@pytest.mark.parametrize("lags", [False, True])
def test_only_kept_tokens_cross_and_the_loop_never_waits_for_a_device(lags, tmp_path, monkeypatch):
    waited_on, sent, wait, start = set(), [], Readback.wait, Download.start
    monkeypatch.setattr(selection, "can_compact", lambda _: False)
    monkeypatch.setattr(Readback, "arrived", lambda _: not lags)
    monkeypatch.setattr(Readback, "wait", lambda d: waited_on.add(threading.get_ident()) or wait(d))
    monkeypatch.setattr(Download, "start", lambda d, rows=None: sent.append(start(d, rows)) or d)
    model, live = tiny_model(), Transcript()
    with lt.watch(model, lt.Capture(tmp_path), live, positions=[1, 4]):
        model(random_tokens(), attention_mask=MASK)
    # Tokens, embeddings and five states.
    assert [len(download.wait()) for download in sent] == [5] * 7
    assert not (lags and threading.get_ident() in waited_on)
    assert_replays(tmp_path, live)


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_states_are_stored_exactly_and_no_hook_waits(family, dtype, tmp_path):
    model, live = tiny_model(family).to("cuda", dtype), Transcript()
    with lt.watch(model, Strict(tmp_path), live) as watch, torch.no_grad():
        model(random_tokens().cuda())
        model(random_tokens(seed=1).cuda(), attention_mask=MASK.cuda())
        watch.select(MASK.flip(0))
        model(random_tokens(seed=2).cuda())
    assert_replays(tmp_path, live)


@pytest.mark.cuda
@pytest.mark.parametrize("masked", [False, True])
def test_cuda_copies_follow_a_busy_stream_whose_memory_is_reused(masked, tmp_path):
    capture, stream, steps = lt.Capture(tmp_path), torch.cuda.Stream(), range(20)
    batches = [planted_batch(step) for step in steps]
    values = [[planted(step, state).cuda() for state in SOURCE.states] for step in steps]
    for index, batch in enumerate(batches):
        columns = (t.cuda() for t in (batch.row, batch.position, batch.token_id, batch.sequence))
        keep = (batch.position % 2 == 1).cuda() if masked else None
        batches[index] = lt.Batch(batch.step, False, 1, *columns, keep=keep)
    torch.cuda.synchronize()
    capture.start(SOURCE)
    with torch.cuda.stream(stream), never_waiting():
        for batch, states in zip(batches, values, strict=True):
            capture.begin_step(batch)
            for state, value in enumerate(states):
                torch.cuda._sleep(5_000_000)
                hidden = value.clone()
                capture.update(state, hidden, batch)
                hidden.fill_(torch.nan)
            capture.end_step(batch, True)
    capture.close()
    kept = slice(1, None, 2) if masked else slice(None)
    for state in SOURCE.states:
        expected = torch.cat([planted(step, state)[kept] for step in steps])
        assert torch.equal(lt.load(tmp_path).states(state), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("lags", [False, True])
def test_cuda_counts_and_holds_only_the_tokens_that_it_keeps(lags, stand_in, tmp_path):
    stand_in.lags, slots, states = lags, 512, tuple(range(10))
    count, hidden = torch.arange(slots, device="cuda"), torch.randn(slots, 64, device="cuda")
    capture = lt.Capture(tmp_path, tail_bytes=4 * hidden.nbytes, tail_seconds=1e3)
    capture.start(lt.Source("planted", 8, 64, states))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for step in range(30):
        batch = lt.Batch(step, False, 1, count * 0, count, count, count * 0, keep=count % 64 == 1)
        capture.begin_step(batch)
        for state in states:
            capture.update(state, hidden, batch)
        capture.end_step(batch, True)
    capture.close()
    assert torch.cuda.max_memory_allocated() - before < 2 * hidden.nbytes
    # A step keeps 21 kB, and a shard is sealed at 262 kB, as on the CPU.
    assert len(list(tmp_path.glob("shard-*"))) == 3
    assert torch.equal(lt.load(tmp_path).states(9), hidden[1::64].cpu().repeat(30, 1))


@pytest.mark.cuda
@pytest.mark.parametrize("masked", [False, True])
def test_cuda_steps_of_any_size_cross_through_one_pinned_buffer(masked, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "PINNED_BYTES", 1000)  # It ends in the middle of a row.
    pinned, empty = [], torch.empty

    def noting(*shape, **options):
        made = empty(*shape, **options)
        pinned.extend([made.nbytes] if options.get("pin_memory") else [])
        return made

    model, live, tokens = tiny_model().cuda(), Transcript(), random_tokens().cuda()
    mask = MASK.cuda() if masked else None
    monkeypatch.setattr(torch, "empty", noting)
    with lt.watch(model, lt.Capture(tmp_path), live), torch.no_grad():
        for _ in range(3):
            model(tokens, attention_mask=mask)
    assert pinned == [1000] and lt.load(tmp_path).states(0).nbytes > 3 * 1000
    assert_replays(tmp_path, live)


@pytest.mark.cuda
def test_cuda_states_arrive_while_the_interpreter_is_exiting(tmp_path, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    model, live = tiny_model().cuda(), Transcript()
    with lt.watch(model, lt.Capture(tmp_path), live), torch.no_grad():
        model(random_tokens().cuda(), attention_mask=MASK.cuda())
    assert_replays(tmp_path, live)


@pytest.mark.cuda
def test_cuda_step_that_keeps_no_token_is_not_stored(tmp_path):
    model = tiny_model().cuda()
    with lt.watch(model, lt.Capture(tmp_path), token_ids=[3]), torch.no_grad():
        for token in (2, 3):
            model(torch.full((1, 4), token).cuda())
    assert lt.load(tmp_path).steps.step.tolist() == [1]


@pytest.mark.cuda
def test_cuda_upload_never_reads_the_users_pinned_buffer_later():
    class Late(TorchFunctionMode):
        """Notes what a copy that does not block will go on to read."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            read_later.extend(args[:1] if (kwargs or {}).get("non_blocking") else ())
            return function(*args, **kwargs or {})

    buffer, read_later = torch.ones(4).pin_memory(), []
    torch.cuda._sleep(50_000_000)
    with Late():
        moved = to_device(buffer, torch.device("cuda"))
    buffer.zero_()
    assert [values.tolist() for values in (moved, *read_later)] == [[1.0] * 4] * 2
    to_device(buffer.requires_grad_(), torch.device("cuda")).sum().backward()
    assert buffer.grad.tolist() == [1.0] * 4


@pytest.mark.cuda
def test_cuda_overflow_is_found_without_a_wait(tmp_path):
    model = tiny_model().cuda()
    model.transformer.ln_f.register_forward_hook(lambda _, __, output: output * 1e6)
    with (
        pytest.raises(lt.LenstapError, match="overflows"),
        lt.watch(model, Strict(tmp_path, dtype="float16")),
    ):
        model(random_tokens().cuda(), attention_mask=MASK.cuda())


@pytest.mark.cuda
@pytest.mark.parametrize("second", ["cpu", "cuda:1"])
def test_cuda_model_spread_over_devices(second, tmp_path):
    if second != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    model, live = tiny_model().transformer.cuda(), Transcript()
    model.ln_f.to(second).register_forward_pre_hook(lambda _, args: (args[0].to(second),))
    with lt.watch(model, lt.Capture(tmp_path), live), torch.no_grad():
        model(random_tokens().cuda(), attention_mask=MASK.cuda())
    assert_replays(tmp_path, live)


@pytest.mark.cuda
def test_cuda_corpus_capture_agrees_with_the_cpu(tmp_path, tokenizer):
    texts, identity = [f"The {'light ' * i}bank" for i in range(12)], {}
    for device in ("cpu", "cuda"):
        model, path = tiny_model().to(device), tmp_path / device
        result = lt.capture_corpus(model, texts, path, tokenizer=tokenizer, batch_tokens=32)
        identity[device] = result.identity.identity.tolist()
    on_cpu, on_gpu = lt.load(tmp_path / "cpu"), lt.load(tmp_path / "cuda")
    assert on_gpu.tokens.equals(on_cpu.tokens)
    assert identity["cuda"] == pytest.approx(identity["cpu"], abs=1e-3)
    torch.testing.assert_close(on_gpu.states(-1), on_cpu.states(-1), atol=1e-3, rtol=1e-3)
