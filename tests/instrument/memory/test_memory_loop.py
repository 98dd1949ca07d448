"""The loop's results stay the same, nothing outlives the watch, and long runs are understood."""

import copy
import gc
import threading
import traceback
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.hooks import RemovableHandle

import lenstap as lt
from lenstap.instrument.memory.graph import NewNodes
from tests.models import FAMILIES, count_hooks, random_tokens, tiny_model
from tests.profiling import (
    MIB,
    in_backward_of,
    leak,
    modes,
    out_of_memory,
    profiled,
    rows,
    train,
)

pytestmark = pytest.mark.filterwarnings("error:.*([Mm]emory|out of sight):lenstap.LenstapWarning")


def traces(model):
    shared = (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
    leave = torch.inference_mode.__exit__
    return count_hooks(model), modes(), [len(hooks) for hooks in shared], leave


@pytest.mark.parametrize("setting", ["plain", "autocast", "reentrant", "nonreentrant", "selective"])
@pytest.mark.parametrize("family", FAMILIES)
def test_training_is_bit_equal(family, setting):
    def run(watching):
        model = tiny_model(family).train()
        if setting.endswith("reentrant"):
            model.gradient_checkpointing_enable({"use_reentrant": setting == "reentrant"})
        if setting == "selective":
            policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
            model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": policy})
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        torch.manual_seed(0)
        with watching(model):
            for step in range(4):
                tokens = random_tokens(seed=step)
                with torch.autocast("cpu", torch.bfloat16, enabled=setting == "autocast"):
                    loss = model(tokens, labels=tokens, use_cache=False).loss
                loss.backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return [*model.parameters(), torch.get_rng_state()]

    plain, watched = run(nullcontext), run(lambda m: lt.watch(m, lt.Memory(sublayers=True)))
    assert all(map(torch.equal, plain, watched))


def test_autograd_still_catches_a_change_in_place():
    model = tiny_model()
    with pytest.raises(RuntimeError, match="inplace operation"), lt.watch(model, lt.Memory()):
        loss = model(random_tokens()).logits.sum()
        model.transformer.h[0].mlp.c_fc.weight.detach().add_(1)
        loss.backward()


def test_skipped_steps_run_without_a_dispatch_mode_or_graph_hooks(monkeypatch):
    model, seen, walks = tiny_model(), [], []
    model.transformer.h[0].mlp.register_forward_hook(lambda *_: seen.append(modes()))
    in_backward_of(model.transformer.h[0].mlp, lambda _: seen.append(modes()))
    behind = NewNodes.behind
    monkeypatch.setattr(NewNodes, "behind", lambda *a: walks.append(len(seen)) or behind(*a))
    memory = profiled(model, partial(train, steps=4), every=3)
    assert seen == [1, 1, 0, 0, 0, 0, 1, 1]
    assert not set(walks) & {2, 3, 4, 5}
    assert set(memory.compute().steps) == {2}


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward", "optimizer", "loop"])
def test_nothing_outlives_an_exception(where, error):
    def fail(*_):
        raise error

    model = tiny_model()
    optimizer = torch.optim.SGD(model.parameters())
    if where == "forward":
        model.transformer.h[1].mlp.register_forward_hook(fail)
    elif where == "backward":
        in_backward_of(model.transformer.h[1].mlp, fail)
    elif where == "optimizer":
        optimizer.register_step_pre_hook(fail)
    before = traces(model)
    with pytest.raises(error), lt.watch(model, lt.Memory()):
        train(model, optimizer if where != "loop" else None)
        fail()
    assert traces(model) == before


def test_a_graph_can_be_used_after_the_watch():
    model, memory = tiny_model(), lt.Memory()
    with lt.watch(model, memory):
        loss = model(random_tokens()).logits.sum()
    loss.backward()
    assert set(memory.compute().phase) == {"forward"}
    assert traces(model)[:2] == (0, 0)


def test_the_users_dispatch_mode_nests_as_usual():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            loss = model(random_tokens()).logits.sum()
        loss.backward()
        return counter.get_total_flops()

    model, counted = tiny_model(), []
    memory = profiled(model, lambda m: counted.extend([flops(m), flops(m), flops(m)]), every=2)
    assert counted == [flops(model)] * 3
    assert rows(memory).peak_bytes["blocks.0", "backward"] > 0
    assert modes() == 0


@pytest.mark.parametrize("every", [1, 2, 3])
def test_inference_mode_between_training_steps(every):
    def loop(model):
        for _ in range(3):
            train(model)
            with torch.inference_mode():
                model(random_tokens())
            assert torch.ones(2).sum() == 2

    assert rows(profiled(tiny_model(), loop, every=every)).peak_bytes["blocks.0", "backward"] > 0
    assert modes() == 0


@pytest.mark.parametrize(("every", "gradients"), [(1, False), (2, False), (2, True)])
def test_inference_mode_switched_off_after_a_step_without_an_optimizer(every, gradients):
    def loop(model):
        train(model)
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            model(random_tokens())
        assert torch.ones(2).sum() == 2

    profiled(tiny_model(), loop, every=every)
    assert modes() == 0


def test_dispatch_modes_see_the_backward_of_a_forward_with_inference_mode_switched_off():
    counted = []

    def loop(model):
        with torch.inference_mode(False):
            loss = model(random_tokens()).logits.sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        counted.append(counter.get_total_flops())

    loop(tiny_model())
    assert rows(profiled(tiny_model(), loop)).peak_bytes["blocks.0", "backward"] > 0
    assert counted[1] == counted[0] > 0


@pytest.mark.filterwarnings("ignore:the watch saw no forward")
def test_a_model_that_moves_to_its_device_inside_the_watch():
    def loop(model):
        model.load_state_dict(tiny_model().state_dict(), assign=True)
        model.tie_weights()
        train(model)

    model = tiny_model().to("meta")
    memory = profiled(model, loop)
    assert memory.result().manifest["device"] == "cpu"
    assert rows(memory).peak_bytes.equals(rows(profiled(tiny_model())).peak_bytes)
    with pytest.warns(lt.LenstapWarning, match="has left cpu"), lt.watch(model, memory):
        model.to("meta")
        memory.before_forward(1, watched=True)


def test_generation_on_another_thread():
    left = []

    def generate(model):
        with torch.no_grad():
            model(random_tokens())
        left.append(modes())

    def loop(model):
        thread = threading.Thread(target=generate, args=(model,))
        thread.start()
        thread.join()

    assert rows(profiled(tiny_model(), loop)).peak_bytes["blocks.0", "forward"] > 0
    assert left == [0]


def test_a_copy_and_its_optimizer_are_not_profiled():
    def loop(model):
        model(random_tokens())
        twin = copy.deepcopy(model)
        train(twin, torch.optim.AdamW(twin.parameters()))

    table = profiled(tiny_model(), loop).compute()
    assert set(table.phase) == {"forward"}
    assert table.optimizer_bytes.sum() == 0


def test_a_compiled_model_stays_compiled():
    model, graphs = tiny_model(), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    compiled = torch.compile(model, backend=backend)
    tokens = random_tokens()
    memory, losses = lt.Memory(), []
    with pytest.warns(lt.LenstapWarning, match="out of sight"), lt.watch(compiled, memory, every=2):
        # A compiled call restores the dispatch keys that it found, whatever hooks did meanwhile.
        for runner in (model, compiled, compiled, compiled, compiled):
            losses.append(runner(tokens, labels=tokens, use_cache=False).loss)
            losses[-1].backward()
            if len(losses) == 3:
                torch.optim.SGD(model.parameters(), lr=0).step()
        assert modes() == 0
    assert graphs
    torch.testing.assert_close(losses, losses[:1] * 5)
    assert rows(memory).steps["blocks.1", "backward"] == 3


def test_allocations_out_of_sight_are_reported():
    model = tiny_model()

    def like_a_compiled_kernel(_, __, output):
        with torch.utils._python_dispatch._disable_current_modes():
            return output.clone()

    model.transformer.h[1].register_forward_hook(like_a_compiled_kernel)
    with pytest.warns(lt.LenstapWarning, match="out of sight"):
        assert "too low" in profiled(model).result().caveats[0]


def test_a_fault_in_the_profiler_does_not_end_the_loop(monkeypatch):
    model = tiny_model()
    with lt.watch(model, memory := lt.Memory()):
        train(model)
        monkeypatch.setattr(NewNodes, "behind", lambda *_: 1 / 0)
        with pytest.warns(lt.LenstapWarning, match="stopped at step 1: division by zero"):
            train(model, steps=2)
        assert modes() == 0
    assert set(memory.compute().steps) == {1}
    assert count_hooks(model) == 0


def varying(model, lengths):
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for length in lengths:
        tokens = random_tokens(4, length)
        output = model(tokens, labels=tokens)  # Alive until the next step has its own.
        output.loss.backward()
        optimizer.step()
        losses.append(output.loss.detach())


@pytest.mark.parametrize("lengths", [[9] * 7, [30, 5, 20, 9, 40, 7, 12]])
def test_a_planted_leak_is_flagged_in_its_block(lengths):
    model = tiny_model()
    model.transformer.h[1].mlp.register_forward_hook(leak(MIB))
    with pytest.warns(lt.LenstapWarning, match="blocks.1 keeps growing"):
        table = profiled(model, partial(varying, lengths=lengths)).compute()
    assert set(table.layer[table.growing]) == {"blocks.1"}
    assert 4 * MIB <= table.growth_bytes.sum() <= 7 * MIB


def test_a_tensor_that_is_concatenated_to_is_flagged():
    model, kept = tiny_model(), [torch.empty(0)]

    def hook(_, __, output):
        kept[0] = torch.cat([kept[0], output.detach().flatten()])

    model.transformer.h[2].register_forward_hook(hook)
    with pytest.warns(lt.LenstapWarning, match="blocks.2 keeps growing"):
        profiled(model, partial(train, steps=6))


def test_longer_and_longer_batches_are_no_leak():
    assert (
        not profiled(tiny_model(), partial(varying, lengths=range(5, 45, 5)))
        .compute()
        .growing.any()
    )


def test_state_does_not_grow_with_the_steps():
    def size():
        gc.collect()
        kinds = Counter(map(type, gc.get_objects()))
        ours = {k: n for k, n in kinds.items() if "instrument.memory" in str(k.__module__)}
        return Counter(ours), kinds[RemovableHandle], len(memory.result().timeline)

    model, sizes = tiny_model(num_hidden_layers=1), []
    with lt.watch(model, memory := lt.Memory()):
        for steps in (10, 2, 30):
            train(model, steps=steps)
            sizes.append(size())
    assert sizes[2] == sizes[1]
    assert set(memory.compute().steps) == {42}


def test_compute_inside_the_block_and_a_second_watch():
    model, memory = tiny_model(), lt.Memory()
    with lt.watch(model, memory):
        train(model)
        assert rows(memory).steps["blocks.0", "backward"] == 1
    with lt.watch(model, memory):
        train(model)
    assert set(memory.compute().steps) == {2}
    with pytest.raises(lt.InputError, match="another model"), lt.watch(tiny_model(), memory):
        pass


@pytest.mark.filterwarnings("ignore:the watch missed")
@pytest.mark.parametrize("caught", [False, True])
@pytest.mark.parametrize("phase", ["forward", "recompute", "backward"])
def test_the_profile_survives_running_out_of_memory(phase, caught):
    model, memory = tiny_model().train(), lt.Memory()
    model.gradient_checkpointing_enable()
    part = model.transformer.h[1].mlp.c_fc
    with pytest.raises(torch.OutOfMemoryError) if not caught else nullcontext() as raised:  # noqa: SIM117
        with lt.watch(model, memory):
            train(model)
            if phase == "backward":
                part.weight.register_hook(out_of_memory)
            else:
                again = torch._C._current_graph_task_id
                part.register_forward_hook(
                    lambda *_: out_of_memory() if phase == "forward" or again() >= 0 else None
                )
            with suppress(torch.OutOfMemoryError) if caught else nullcontext():
                train(model)
    failure = memory.failure
    assert (failure.step, failure.layer, failure.phase) == (1, "blocks.1", phase)
    if not caught:
        assert "out of memory" in failure.error
        assert raised.value.__notes__ == [f"lenstap: blocks.1 was running ({phase}, step 1)"]
        # torch 2.11 leaves a failed checkpoint's hooks on for as long as its frame lives.
        traceback.clear_frames(raised.tb)
    assert rows(memory).steps["blocks.0", "forward"] == 2
    assert memory.result().timeline.layer.iloc[-1] == "blocks.1"
    assert modes() == 0


@pytest.mark.filterwarnings("ignore:the watch missed")
def test_a_real_allocation_failure_is_named_in_a_skipped_step_too():
    model, memory = tiny_model(), lt.Memory()
    with lt.watch(model, memory, every=10):
        train(model)
        hook = model.transformer.h[2].mlp.register_forward_hook(lambda *_: torch.empty(2**60))
        with pytest.raises(RuntimeError, match=r"blocks\.2 was running"):
            train(model)
        hook.remove()
        train(model, steps=9)
    assert (memory.failure.step, memory.failure.layer) == (1, "blocks.2")
    assert set(memory.compute().steps) == {2}


def test_bad_arguments_are_refused(tmp_path):
    model = tiny_model()
    with pytest.raises(lt.InputError, match="torch optimizer"):
        lt.Memory(model)
    with pytest.raises(lt.InputError, match="source must be"):
        lt.Memory(source="nvml")
    with pytest.raises(lt.LenstapError, match="seen no step"):
        lt.Memory().compute()
    with pytest.raises(lt.InputError, match="on CUDA"):
        profiled(model, source="allocator")
    profiled(model, train, lt.Capture(tmp_path))
    with pytest.raises(lt.InputError, match="stored run"):
        lt.load(tmp_path).feed(lt.Memory())
    assert count_hooks(model) == 0
