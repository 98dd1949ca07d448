"""What belongs to one call stays with it: beside other threads, and after Ctrl-C."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import any_shape, evaluating, open_pauses
from tests.models import count_hooks, random_tokens, tiny_model
from tests.watching import Recorder

PAIR = [[1, 2, 3]], [[1, 5, 3]]


@contextmanager
def open_in_another_thread(block):
    entered, go_on = threading.Event(), threading.Event()

    def hold():
        with block:
            entered.set()
            go_on.wait()

    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(hold)
        try:
            assert entered.wait(60)
            yield
        finally:
            go_on.set()
    held.result()


def test_a_study_in_another_thread_costs_a_watch_no_step():
    model, recorder = tiny_model(), Recorder()
    with lt.watch(model, recorder):
        model(random_tokens())
        with open_in_another_thread(evaluating(tiny_model())):
            model(random_tokens())
        model(random_tokens())
    recorder.assert_whole(range(3))


@pytest.mark.parametrize(
    ("block", "is_flipped"),
    [
        (evaluating, lambda: torch.get_float32_matmul_precision() == "highest"),
        (any_shape, lambda: not torch.backends.mkldnn.enabled),
    ],
)
def test_a_switch_is_put_back_by_the_last_of_overlapping_calls(block, is_flipped):
    first, second = (open_in_another_thread(block(Anatomy.of(tiny_model()))) for _ in range(2))
    torch.set_float32_matmul_precision("high")
    try:
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert is_flipped()
        assert not is_flipped()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_studies_of_one_model_in_several_threads_take_turns():
    model = tiny_model().train()

    def sweep(site):
        return lt.sweep(model, *PAIR, answers=(7, 8), site=site)["patched"].tolist()

    sites = ["head", "mlp_out", "resid_pre", "attn_out"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sweep, sites)) == list(map(sweep, sites))
    assert all(module.training for module in model.modules())


def test_ctrl_c_where_hooks_come_and_go_leaves_the_model_as_it_was():
    model, places, target = tiny_model(num_hidden_layers=1).train(), {}, None
    files = ("hooks.py", "feeds.py", "taps.py", "shortcuts.py")
    names = ("__enter__", "__exit__", "add", "_add", "remove", "_remove", "_unhook", "standing_in")

    def trace(frame, event, _):
        code = frame.f_code
        if not code.co_filename.endswith(files) or code.co_name not in names:
            return None
        place = code, frame.f_lineno
        places[place] = places.get(place, 0) + 1
        if (place, places[place]) == target:
            raise KeyboardInterrupt
        return trace

    def traced():
        places.clear()
        sys.settrace(trace)
        try:
            return lt.sweep(anatomy, *PAIR, answers=(7, 8), layers=[0], positions=[1])
        finally:
            sys.settrace(None)

    anatomy, before = Anatomy.of(model), count_hooks(model)
    traced()
    expected, targets = traced(), [(place, min(count, 3)) for place, count in places.items()]
    assert len(targets) > 30
    for target in targets:
        with pytest.raises(KeyboardInterrupt):
            traced()
        assert count_hooks(model) == before and open_pauses() == 0, target
        assert all(m.training and "forward" not in vars(m) for m in model.modules()), target
    target = None
    assert traced().equals(expected)


def test_a_tracker_in_another_thread_rewinds_no_generator(tokenizer):
    model, drawn = tiny_model(), []
    uses = [lt.WordInContext(f"{word} light", "light") for word in ("The", "She")]
    tracker = lt.DriftTracker(model, uses, tokenizer=tokenizer)
    # The hook stands for a training loop that draws meanwhile.
    model.transformer.h[0].register_forward_hook(lambda *_: drawn.append(torch.rand(4)))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(tracker.measure, 0).result()
    assert not torch.equal(torch.rand(4), drawn[0])
