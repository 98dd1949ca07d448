"""Watching sites inside a block, and the loops in which a token is easily misread."""

import pickle

import pytest
import torch

import lenstap as lt
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import BLOCK_SITES, every_site, find_site
from tests.models import LAYERS, count_hooks, random_tokens, tiny_adapted, tiny_model
from tests.watching import Recorder, assert_equal, plain_loss, record, train

pytestmark = pytest.mark.filterwarnings("error::lenstap.LenstapWarning")
TOKENS = random_tokens(2, 6)
RIGHT = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
GREEDY = {"do_sample": False, "pad_token_id": 399}


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt", "bert", "distilbert", "hand-written"])
def test_a_watch_shows_every_site_at_the_real_tokens(family):
    by_hand = family == "hand-written"
    model = tiny_adapted() if by_hand else tiny_model(family)
    anatomy, real = Anatomy.of(model), (torch.ones_like(RIGHT) if by_hand else RIGHT).bool()

    def run():
        model.module(TOKENS) if by_hand else model(TOKENS, attention_mask=RIGHT)

    names = every_site(anatomy)
    assert len(names) == len(BLOCK_SITES) * LAYERS + 2
    recorder, whole = record(model, run, sites=names), read_sites(anatomy, names, run)
    recorder.assert_whole([0])
    assert [site.name for site in recorder.source.named] == list(recorder.sites[0])
    assert len(recorder.sites[0]) == len(names) - LAYERS - 2
    for name, hidden in recorder.sites[0].items():
        assert_equal(hidden, find_site(anatomy, name).by_token(whole[name])[real])
    at = {kind: whole[f"blocks.1.{name}"] for kind, name in BLOCK_SITES.items()}
    values = at["v"].repeat_interleave(at["q"].shape[2] // at["v"].shape[2], 2)
    torch.testing.assert_close(torch.einsum("bhqk,bkhd->bqhd", at["pattern"], values), at["head"])
    middle = at["resid_pre"] + at["attn_out"]
    if anatomy.post_norm:
        middle = anatomy.blocks[1].parts["ln1"](middle)
    torch.testing.assert_close(middle, at["resid_mid"])


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_is_bit_equal_with_every_site_watched(kernel, reentrant):
    def build():
        model = tiny_model("llama", attention_dropout=0.1, attn_implementation=kernel)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    model, recorder = build(), Recorder()
    watch = lt.watch(model, recorder, sites=[*BLOCK_SITES, -1])
    assert_equal(train(model, plain_loss, watch=watch, steps=2), train(build(), steps=2))
    recorder.assert_whole(range(2))
    rows = recorder.sites[1]["blocks.2.attn.hook_pattern"].sum(-1)
    torch.testing.assert_close(rows, torch.ones_like(rows))


def test_heads_and_states_are_chosen_together():
    model = tiny_model("llama")
    options = {"sites": ["blocks.1.head", "blocks.1.pattern", "blocks.0.neurons"], "states": [2]}
    every = record(model, lambda: model(TOKENS), **options)
    some = record(model, lambda: model(TOKENS), heads=[-1, 1], **options)
    assert list(some.states[0]) == [2] and some.source.states == (2,)
    neurons, pattern, head = some.source.named
    assert (neurons.width, pattern.width, head.shape, head.heads) == (64, None, (2, 8), (1, 3))
    for name in (pattern.name, head.name):
        assert_equal(some.sites[0][name], every.sites[0][name][:, [1, 3]])


def test_an_observer_of_the_first_release_gets_states_only():
    seen = []

    class Released(lt.Observer):
        def update(self, state, hidden, batch):
            seen.append(state)

    model = tiny_model()
    with pytest.warns(match="update_site"), lt.watch(model, Released(), sites=["head", 1]):
        model(TOKENS)
    assert seen == [1]
    source = lt.Source("old", 1, 4, (0,))
    del vars(source)["named"]
    assert pickle.loads(pickle.dumps(source)).named == ()


def test_a_pattern_during_generate_is_the_whole_texts():
    model, made, name = tiny_model("llama"), [], "blocks.1.attn.hook_pattern"
    options = {"attention_mask": RIGHT.flip(1), "max_new_tokens": 2, "eos_token_id": None}
    steps = record(model, lambda: made.append(model.generate(TOKENS, **options)), sites=name).sites
    whole = record(model, lambda: model(made[0][1:, 2:7]), sites=name).sites
    torch.testing.assert_close(steps[1][name][1, :, 2:], whole[0][name][-1])


def test_a_pattern_is_refused_where_none_is_formed():
    model = tiny_model("llama")
    model.set_attn_implementation("flex_attention")
    with pytest.raises(lt.InputError, match="sdpa"), lt.watch(model, Recorder(), sites="pattern"):
        pass
    assert count_hooks(model) == 0


def test_an_interrupt_inside_attention_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tiny_model("llama")
    model.model.layers[1].self_attn.q_proj.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        record(model, lambda: model(TOKENS), sites="pattern")
    assert not torch.overrides.has_torch_function((TOKENS,))


@pytest.mark.parametrize(
    ("positions", "padded", "packed"),
    [
        (-1, [5, 3], [1, 3]),
        (slice(1, -1), [1, 2, 3, 4, 1, 2], [1, 2]),
        ([0, 2, 5], [0, 2, 5, 0, 2], [0, 0, 2]),
        ([0, -2], [0, 4, 0, 2], [0, 0, 2]),
    ],
)
def test_positions_count_from_each_sequences_end(positions, padded, packed):
    model = tiny_model("llama")
    for mask in (RIGHT, RIGHT.flip(1)):
        recorder = record(model, lambda mask=mask: model(TOKENS, mask), positions=positions)
        assert recorder.column("position") == padded
        assert recorder.column("length") == [[6, 4][row] for row in recorder.column("row")]
    given = {"position_ids": torch.tensor([[0, 1, 0, 1, 2, 3]]), "use_cache": False}
    recorder = record(model, lambda: model(TOKENS[:1], **given), positions=positions)
    assert recorder.column("position") == packed
    assert recorder.column("length") == [[2, 4][number] for number in recorder.column("sequence")]


def test_a_block_that_stands_twice_gives_both_states():
    model, outputs = tiny_model("llama", use_cache=False), []
    layers = model.model.layers
    layers[2] = layers[1]
    layers[1].register_forward_hook(lambda _, args, output: outputs.append(output.flatten(0, 1)))
    states = record(model, lambda: model(TOKENS)).states[0]
    assert_equal([states[2], states[3]], outputs)
    with lt.patch(model, 3, torch.ones(())):
        patched = record(model, lambda: model(TOKENS)).states[0]
    assert patched[2].equal(states[2]) and (patched[3] == 1).all()


def test_a_block_that_a_loop_runs_again_is_reported():
    model = tiny_model("llama", use_cache=False)
    first, second = model.model.layers[:2]
    second.register_forward_pre_hook(lambda _, args: first.mlp(args[0]) is None or None)
    with pytest.warns(lt.LenstapWarning, match="blocks.0.hook_mlp_out again"):
        record(model, lambda: model(TOKENS), sites="mlp_out")


def test_a_hook_added_inside_the_watch_is_seen():
    model, recorder, read = tiny_model("llama"), Recorder(), []
    model.model.layers[2].register_forward_pre_hook(lambda _, args: read.append(args[0]))
    with lt.watch(model, recorder), torch.no_grad():
        model.model.layers[1].register_forward_hook(lambda _, args, output: output + 1)
        model(TOKENS)
    assert_equal(recorder.states[0][2], read[0].flatten(0, 1))


@pytest.mark.parametrize("filler", [399, None], ids=["own pad", "pads with eos"])
def test_a_finished_row_shows_what_it_would_alone(filler):
    model = tiny_model("llama")
    end = int(model.generate(TOKENS, max_new_tokens=2, **GREEDY)[0, -1])

    def tokens_of_first_row(prompts):
        options = {"eos_token_id": end, "pad_token_id": filler or end, "max_new_tokens": 6}
        options["attention_mask"] = torch.ones_like(prompts)
        batches = record(model, lambda: model.generate(prompts, **options)).batches.values()
        return len(batches), torch.cat([batch.token_id[batch.row == 0] for batch in batches])

    (steps, together), (fewer, alone) = map(tokens_of_first_row, (TOKENS, TOKENS[:1]))
    assert fewer + 2 < steps and together.equal(alone)


def test_each_beam_can_be_traced_to_its_text():
    model = tiny_model("llama")
    options = {"num_beams": 3, "max_new_tokens": 5, "eos_token_id": None, **GREEDY}
    with pytest.warns(lt.LenstapWarning, match="parent_row"):
        recorder = record(model, lambda: model.generate(TOKENS, **options), states=[LAYERS])
    texts, moved = TOKENS.repeat_interleave(3, 0), False
    for step in range(1, 5):
        batch = recorder.batches[step]
        parents = list(batch.tags["parent_row"])
        texts = torch.cat([texts[parents], batch.token_id[:, None]], 1)
        moved |= step > 1 and parents != list(range(6))
    whole = record(model, lambda: model(texts), states=[LAYERS], positions=-1)
    assert moved
    torch.testing.assert_close(recorder.states[4], whole.states[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama", "opt"])
def test_left_padding_warns_exactly_where_it_changes_states(family, recwarn):
    model = tiny_model(family)
    padded = record(model, lambda: model(TOKENS[1:], attention_mask=RIGHT[1:].flip(1)))
    alone = record(model, lambda: model(TOKENS[1:, 2:]))
    differs = not torch.allclose(padded.states[0][2], alone.states[0][2], atol=1e-3)
    assert differs == (family in ("gpt2", "bert"))
    assert differs == any("position_ids" in str(caught.message) for caught in recwarn)


@pytest.mark.cuda
@pytest.mark.parametrize("by", ["positions", "mask"])
def test_few_chosen_tokens_take_few_slots_on_a_gpu(by, stand_in):
    def watched(device):
        model, recorder = tiny_model("llama").to(device), Recorder()
        inputs = TOKENS.to(device), RIGHT.to(device)
        options = {"positions": [-1, 4]} if by == "positions" else {}
        with lt.watch(model, recorder, sites=[2, "v", "pattern"], heads=1, **options) as watch:
            watch.select(torch.arange(6).expand(2, 6) % 4 == 0 if by == "mask" else None)
            with stand_in.counting() as count, torch.no_grad():
                model(*inputs)
        assert not [place for place in count.waits_at if "watch/" in place or "hooks/" in place]
        return recorder

    on_gpu, on_cpu = watched("cuda"), watched("cpu")
    keep = on_gpu.batches[0].keep.cpu()
    assert keep.tolist().count(True) == 3 and len(keep) == 4
    for name, hidden in on_gpu.sites[0].items():
        torch.testing.assert_close(hidden.cpu()[keep], on_cpu.sites[0][name], atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
def test_a_watch_launches_few_operations_at_any_depth(stand_in):
    def added(layers):
        model = tiny_model(num_hidden_layers=layers).cuda()
        inputs = {"input_ids": TOKENS.cuda(), "attention_mask": RIGHT.cuda()}
        with stand_in.counting() as plain:
            model(**inputs)
        with lt.watch(model, lt.Observer()), stand_in.counting() as watched:
            model(**inputs)
        assert watched.waits == plain.waits
        return watched.operations - plain.operations

    assert added(1) == added(4) <= 16
