"""A watch inside torch.compile: one graph, compiled once, and the old one back afterwards."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.backends.registry import lookup_backend

import lenstap as lt
from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import evaluating
from tests.models import random_tokens, tiny_model
from tests.watching import Recorder, plain_loss, record, train

pytestmark = pytest.mark.filterwarnings("error::lenstap.LenstapWarning")
TOKENS = random_tokens()
close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def as_in_a_fresh_process():
    torch.compiler.reset()
    torch._dynamo.config.skip_nnmodule_hook_guards = True


class Backend:
    """Counts the graphs that it compiles, and notes which of them run."""

    def __init__(self, name="eager"):
        self.inner, self.graphs, self.runs = lookup_backend(name), [], []

    def __call__(self, graph, inputs):
        number, compiled = len(self.graphs), self.inner(graph, inputs)
        self.graphs.append(graph.code)

        def run(*args):
            self.runs.append(number)
            return compiled(*args)

        return run


def wrapped(model, **options):
    return torch.compile(model, **options)


def in_place(model, **options):
    model.compile(**options)
    return model


def step_function(model, **options):
    return torch.compile(lambda tokens: model(tokens).logits, **options)


def block_by_block(model, **options):
    for block in model.transformer.h:
        block.compile(**options)
    return model


@pytest.mark.parametrize("compile_", [wrapped, in_place, step_function, block_by_block])
def test_a_model_that_is_already_warm(compile_):
    model, backend, recorder = tiny_model(use_cache=False), Backend(), Recorder()
    expected = record(model, lambda: model(TOKENS)).states[0]
    torch._dynamo.config.skip_nnmodule_hook_guards = True
    run = compile_(model, backend=backend, fullgraph=True)
    run(TOKENS)
    graphs_a_call = len(backend.runs)
    with lt.watch(model, recorder, every=2) as watch:
        for step in range(5):
            watch.tag(number=step)
            run(TOKENS)
    recorder.assert_whole([0, 2, 4])
    close(recorder.states[4], expected)
    assert (len(backend.graphs), len(backend.runs)) == (2, 6 * graphs_a_call)
    run(TOKENS)
    assert backend.graphs[backend.runs[-1]] == backend.graphs[0]


def test_watching_on_and_off_compiles_twice_in_all():
    model, backend = tiny_model(use_cache=False), Backend()
    with torch.no_grad():
        with lt.watch(model, Recorder()):
            compiled = torch.compile(model, backend=backend)
            compiled(TOKENS)
        for _ in range(3):
            compiled(TOKENS)
            record(compiled, lambda: compiled(TOKENS)).assert_whole([0])
        with evaluating(compiled):
            record(compiled, lambda: compiled(TOKENS[:1])).assert_whole([0])
    assert backend.runs == [0, 1, 0, 1, 0, 1, 0]


def test_generate_with_a_compiled_forward_and_a_static_cache():
    model, mask = tiny_model("llama", num_hidden_layers=1), torch.ones_like(TOKENS)
    mask[0, :4] = 0
    generate = partial(model.generate, TOKENS, attention_mask=mask, max_new_tokens=4)
    expected = record(model, generate)
    backend = Backend()
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    recorder = record(model, partial(generate, cache_implementation="static"))
    assert recorder.column("position", 3) == [7, 11, 11]
    close(recorder.states, expected.states)
    assert len(backend.graphs) <= 3


@pytest.mark.parametrize(("backend", "checkpointed"), [("aot_eager", True), ("inductor", False)])
def test_training(backend, checkpointed):
    def run(compile_):
        model, recorder = tiny_model("llama", num_hidden_layers=1), Recorder()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        weights, _ = train(model, compile_(plain_loss), watch=lt.watch(model, recorder))
        assert recorder.complete == {0: True, 1: True, 2: True}
        return weights, recorder.states, recorder.column("token_id", 2)

    close(run(partial(torch.compile, backend=backend, fullgraph=True)), run(lambda loss: loss))


def test_an_edit_reaches_a_warm_model_and_leaves_it_one_graph():
    model, backend = tiny_model(use_cache=False), Backend()
    compiled = torch.compile(model, backend=backend)
    plain = compiled(TOKENS).logits
    with Taps(Anatomy.of(model), ["blocks.1.hook_resid_post"]) as taps:
        taps.add_hook("blocks.1.hook_resid_post", lambda hidden, hook: hidden * 0)
        close(compiled(TOKENS).logits, model(TOKENS).logits)
        assert not torch.allclose(model(TOKENS).logits, plain)
    backend.runs.clear()
    close(compiled(TOKENS).logits, plain)
    assert len(backend.runs) == 1


def test_an_edit_under_fullgraph_says_why_it_cannot_run():
    model = tiny_model(use_cache=False)
    with (
        Taps(Anatomy.of(model), ["blocks.0.hook_resid_pre"]),
        pytest.raises(torch._dynamo.exc.Unsupported, match="cannot run under fullgraph"),
    ):
        torch.compile(model, backend="eager", fullgraph=True)(TOKENS)


def test_sites_inside_a_compiled_block():
    model, sites = tiny_model("llama", num_hidden_layers=1, use_cache=False), ["k", "neurons"]
    for watched, whole in ((sites, True), ([*sites, "pattern"], False)):
        expected = record(model, partial(model, TOKENS), sites=watched).sites
        twin = deepcopy(model)
        twin.model.layers[0].compile(backend="eager", fullgraph=whole)
        close(record(twin, partial(twin, TOKENS), sites=watched).sites, expected)


class Wide(nn.Sequential):
    """Each layer fills one of DDP's smallest buckets."""

    def forward(self, hidden):
        for layer in self:
            hidden = layer(hidden)
        return hidden


def test_ddp_may_cut_the_graph_into_buckets(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layers = Wide(nn.Embedding(400, 512), *(nn.Linear(512, 512) for _ in range(3)))
    model = lt.adapt(layers, blocks=list(layers)[1:], embedding=layers[0])
    expected = record(model, lambda: layers(TOKENS))
    backend, recorder, store = Backend("aot_eager"), Recorder(), torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
        with lt.watch(model, recorder):
            torch.compile(wrapped, backend=backend)(TOKENS).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert len(backend.graphs) > 1
    close(recorder.states, expected.states)


def test_an_eager_study_leaves_the_compiler_alone(tokenizer):
    model = tiny_model()
    lt.cache(model, TOKENS)
    lt.sweep(model, TOKENS[:1], TOKENS[1:2], answers=[(1, 2)], progress=False)
    lt.corpus(model, ["The color looked light"], tokenizer=tokenizer, progress=False)
    assert torch._dynamo.config.skip_nnmodule_hook_guards
