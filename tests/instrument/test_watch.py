"""What a watch shows, how it is steered, and how it fails."""

import copy
import io
import threading
import warnings

import numpy as np
import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import evaluating
from tests.models import FAMILIES, LAYERS, count_hooks, random_tokens, tiny_bridge, tiny_model
from tests.watching import ALL_STATES, Recorder, assert_equal, record

pytestmark = pytest.mark.filterwarnings("error::lenstap.LenstapWarning")
TOKENS = random_tokens()


class Failing(lt.Observer):
    def __init__(self, method):
        setattr(self, method, self.fail)

    def fail(self, *_):
        raise OSError("no space left")


@pytest.mark.parametrize("family", FAMILIES)
def test_states_equal_transformers_own(family):
    model = tiny_model(family)
    recorder = record(model, lambda: model(TOKENS))
    recorder.assert_whole([0])

    # transformers leaves out state L, which is what enters the final norm.
    entering = []
    norm = list(dict(model.base_model.named_children()).items())
    norm = next(module for name, module in norm if name in ("ln_f", "final_layer_norm", "norm"))
    norm.register_forward_pre_hook(lambda _, args: entering.append(args[0]))
    *early, final = model(TOKENS, output_hidden_states=True).hidden_states
    expected = [hidden.flatten(0, 1) for hidden in (*early, *entering, final)]
    assert_equal(list(recorder.states[0].values()), expected)
    assert_equal(recorder.batches[0].embedding, model.get_input_embeddings()(TOKENS).flatten(0, 1))
    assert recorder.column("token_id") == TOKENS.flatten().tolist()


@pytest.mark.pretrained
def test_states_of_a_pretrained_model():
    model = lt.load_model("EleutherAI/pythia-70m", device="cpu")
    states = record(model, lambda: model(TOKENS)).states[0]
    expected = model(TOKENS, output_hidden_states=True).hidden_states
    assert_equal([states[s] for s in (*range(6), 7)], [h.flatten(0, 1) for h in expected])


@pytest.mark.parametrize("family", FAMILIES)
def test_bridge_and_plain_model_agree(family, tmp_path):
    model, bridge = tiny_model(family), tiny_bridge(tmp_path, family)

    def run_bridge():
        bridge(TOKENS)
        bridge.reset_hooks(including_permanent=True)
        bridge.run_with_cache(TOKENS)
        bridge.generate(TOKENS, max_new_tokens=3, do_sample=False, stop_at_eos=False, verbose=False)

    def run_plain():
        model(TOKENS)
        model(TOKENS)
        model.generate(TOKENS, max_new_tokens=3, do_sample=False, eos_token_id=None)

    plain, bridged = record(model, run_plain), record(bridge, run_bridge)
    bridged.assert_whole(range(5))
    torch.testing.assert_close(bridged.states, plain.states, atol=1e-4, rtol=1e-4)
    assert bridged.column("position", 4) == [10, 10, 10]


def test_no_hook_outlives_an_exception():
    model, recorder = tiny_model(), Recorder()
    model.transformer.h[0].register_forward_hook(lambda *_: None)
    with pytest.raises(KeyError), lt.watch(model, recorder):
        raise KeyError
    assert (count_hooks(model), recorder.closed) == (1, 1)


def test_copies_made_meanwhile_are_not_watched_and_end_up_clean():
    model, recorder, file = tiny_model(), Recorder(), io.BytesIO()
    with lt.watch(model, recorder):
        twin = copy.deepcopy(model)
        torch.save(model, file)
        file.seek(0)
        for each in (twin, torch.load(file, weights_only=False), model):
            each(TOKENS)
    recorder.assert_whole([0])
    assert count_hooks(twin) == 0
    assert not any(module._forward_pre_hooks_with_kwargs for module in twin.modules())
    record(twin, lambda: twin(TOKENS)).assert_whole([0])


def test_data_parallel_is_reported_at_its_first_forward():
    model, recorder = tiny_model(), Recorder()
    with lt.watch(model, recorder):
        replica = model.transformer.h[0]._replicate_for_data_parallel()
        with pytest.warns(lt.LenstapWarning, match="DataParallel is running") as caught:
            for _ in range(2):
                replica(torch.ones(1, 2, 32))
        model(TOKENS)
    assert len(caught) == 1
    recorder.assert_whole([0])


def test_every_states_and_first_step():
    model = tiny_model()
    recorder = record(
        model, lambda: [model(TOKENS) for _ in range(6)], every=3, states=[-1, 1], first_step=2
    )
    assert recorder.announced == [2, 3, 4, 5, 6, 7]
    assert {step: list(states) for step, states in recorder.states.items()} == {
        3: [1, LAYERS + 1],
        6: [1, LAYERS + 1],
    }


def test_conditions_combine():
    model, recorder = tiny_model(), Recorder()
    tokens = torch.tensor([[5, 6, 5, 5], [5, 5, 7, 5]])
    with lt.watch(model, recorder, token_ids=torch.tensor([5, 7]), positions=range(1, 4)) as watch:
        watch.select([[1, 1, 1, 0], [1, 1, 1, 0]])
        final = model.transformer(tokens).last_hidden_state
    assert (recorder.column("row"), recorder.column("position")) == ([0, 1, 1], [2, 1, 2])
    assert_equal(recorder.states[0][LAYERS + 1], final[[0, 1, 1], [2, 1, 2]])


def test_tags_and_mode_are_recorded():
    model, recorder = tiny_model(), Recorder()
    with lt.watch(model, recorder) as watch:
        watch.tag(split="val", label=np.array([1, 2, 3]), loss=torch.tensor(0.5))
        model(TOKENS)
        watch.tag()
        model.train()(TOKENS)
    first, second = recorder.batches.values()
    assert first.tags == {"split": ("val",) * 3, "label": (1, 2, 3), "loss": (0.5,) * 3}
    assert (first.training, second.training, second.tags) == (False, True, {})


@pytest.mark.parametrize(
    "tags", [{"step": 1}, {"a/b": 1}, {"a": None}, {"a": {}}, {"a": [[1]]}, {"a": [1, "x"]}]
)
def test_bad_tags_are_refused_at_once(tags):
    with pytest.raises(lt.InputError, match="tag"):
        lt.watch(tiny_model(), Recorder()).tag(**tags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every"),
        ({"states": [LAYERS + 2]}, "0 to 4"),
        ({"states": 3}, "list"),
        ({"token_ids": []}, "empty"),
        ({"token_ids": "light"}, "list"),
        ({"token_ids": [400]}, "vocabulary of 400"),
        ({"positions": [0.5]}, "positions"),
        ({"sites": []}, "empty"),
        ({"heads": [0]}, "a site that has heads"),
        ({"sites": ["head"], "heads": [4]}, "0 to 3"),
        ({"on_error": "ignore"}, "on_error"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(lt.InputError, match=message):
        lt.watch(tiny_model(), Recorder(), **options)


def test_bad_observers():
    for observers in ((), (Recorder,), (Recorder(),) * 2):
        with pytest.raises(lt.InputError, match="observer"):
            lt.watch(tiny_model(), *observers)


def test_a_watch_says_what_it_lacks():
    model = tiny_model()
    with pytest.warns(lt.LenstapWarning, match="no forward call"):
        record(model, lambda: tiny_model()(TOKENS))
    with pytest.warns(lt.LenstapWarning, match="none of the 1 forward calls"):
        record(model, lambda: model(TOKENS), every=5, first_step=1)
    with pytest.warns(lt.LenstapWarning, match="selected no token"):
        record(model, lambda: model(TOKENS), positions=[50])
    dropping = tiny_model("opt", layerdrop=1.0).train()
    with pytest.warns(lt.LenstapWarning, match="missed states in 1 of 1"):
        record(dropping, lambda: dropping(TOKENS))


def test_a_failed_forward_is_an_incomplete_step():
    model = tiny_model()

    def run():
        handle = model.transformer.h[1].register_forward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(TOKENS)
        handle.remove()
        model(TOKENS)

    with pytest.warns(lt.LenstapWarning, match="1 of 2"):
        assert record(model, run).complete == {0: False, 1: True}


@pytest.mark.parametrize("method", ["before_forward", "begin_step", "update", "end_step", "close"])
def test_a_failing_observer(method):
    model, recorder = tiny_model(), Recorder()
    with pytest.raises(OSError, match="no space"), lt.watch(model, Failing(method), recorder):
        model(TOKENS)
    assert (count_hooks(model), recorder.closed) == (0, 1)
    assert list(recorder.complete) == list(recorder.batches)

    recorder = Recorder()
    with (
        pytest.warns(lt.LenstapWarning, match="Failing failed.*no space") as caught,
        lt.watch(model, Failing(method), recorder, on_error="warn"),
    ):
        model(TOKENS)
        model(TOKENS)
    assert len(caught) == 1
    recorder.assert_whole([0, 1])


def test_a_failure_to_close_does_not_hide_the_users_error():
    with (
        pytest.warns(lt.LenstapWarning, match="failed to close"),
        pytest.raises(KeyError),
        lt.watch(tiny_model(), Failing("close")),
    ):
        raise KeyError


@pytest.mark.parametrize(
    "mistake", [lambda w: w.tag(label=[1, 2]), lambda w: w.select(torch.ones(2, 9))]
)
def test_a_selection_that_does_not_fit_costs_only_its_steps(mistake):
    model, recorder = tiny_model(), Recorder()
    with pytest.raises(lt.InputError, match="3"), lt.watch(model, Recorder()) as watch:
        mistake(watch)
        model(TOKENS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with lt.watch(model, recorder, on_error="warn") as watch:
            mistake(watch)
            for tokens in (TOKENS, TOKENS, TOKENS[:2]):
                model(tokens)
    recorder.assert_whole([2])
    first, summary = (str(warning.message) for warning in caught)
    assert "skips step 0" in first and "2 of 3" in summary


def test_entering_again_goes_on_counting():
    model, recorder = tiny_model(), Recorder()
    watch = lt.watch(model, recorder)
    for _ in range(2):
        with watch:
            model(TOKENS)
            with pytest.raises(lt.InputError, match="already open"), watch:
                pass
        model(TOKENS)
    recorder.assert_whole([0, 1])
    assert (watch.step, recorder.closed, count_hooks(model)) == (2, 2, 0)


def test_nested_watches_count_for_themselves():
    model, outer = tiny_model(), Recorder()
    with lt.watch(model, outer):
        model(TOKENS)
        inner = record(model, lambda: model(TOKENS[:1]))
        model(TOKENS)
    outer.assert_whole([0, 1, 2])
    assert_equal(inner.states[0], outer.states[1])


def test_our_own_forwards_are_hidden_from_an_outer_watch():
    model, outer = tiny_model(), Recorder()
    with lt.watch(model, outer):
        with evaluating(model):
            inner = record(model, lambda: model(TOKENS))
            model.transformer.h[0](torch.ones(1, 2, 32))
        model(TOKENS)
    inner.assert_whole([0])
    outer.assert_whole([0])
    assert outer.announced == [0]


def test_a_logit_lens_is_not_mistaken_for_the_final_state():
    model = tiny_model()
    expected = record(model, lambda: model(TOKENS)).states
    norm = model.transformer.ln_f

    class Lens(lt.Observer):
        def update(self, state, hidden, batch):
            norm(hidden + 1)

    model.transformer.h[0].register_forward_hook(lambda _, args, out: norm(out) is None or None)
    recorder = Recorder()
    with lt.watch(model, Lens(), recorder):
        model(TOKENS)
    assert_equal(recorder.states, expected)


def test_a_loop_in_another_thread_is_seen():
    model = tiny_model()
    thread = threading.Thread(target=model, args=(TOKENS,))
    record(model, lambda: (thread.start(), thread.join())).assert_whole([0])


def test_skipped_steps_run_no_tensor_operation():
    model = tiny_model()

    def operations():
        with torch.profiler.profile() as profile:
            model(TOKENS, attention_mask=torch.ones_like(TOKENS))
        return [event.name for event in profile.events()]

    with lt.watch(model, Recorder(), every=10):
        watched, skipped = operations(), operations()
    assert skipped == operations() != watched


def test_a_model_without_its_head():
    trunk = Anatomy.of(tiny_model("llama")).trunk
    assert list(record(trunk, lambda: trunk(TOKENS)).states[0]) == ALL_STATES
