import itertools

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.watch import selection
from tests.instrument.store.runs import SOURCE, assert_planted, planted, show, store
from tests.models import FAMILIES, LAYERS, WIDTH, random_tokens, tiny_model

MASK = torch.tensor([[1] * 9, [0] * 4 + [1] * 5, [1] * 2 + [0] * 7])


class Transcript(lt.Observer):
    """Everything that an observer is told, with the tokens that are not kept taken out."""

    def __init__(self):
        self.calls = []

    def start(self, source):
        self.source = source

    def update(self, state, hidden, batch):
        keep = slice(None) if batch.keep is None else batch.keep
        names = ("row", "position", "token_id", "sequence", "embedding")
        tensors = [t[keep].clone() for t in (hidden, *(getattr(batch, name) for name in names))]
        self.calls.append(((state, batch.step, batch.training, batch.n_rows, batch.tags), tensors))

    def assert_equals(self, other):
        assert self.calls and [c[0] for c in self.calls] == [c[0] for c in other.calls]
        mine, theirs = ([c[1] for c in t.calls] for t in (self, other))
        torch.testing.assert_close(mine, theirs, rtol=0, atol=0)


@pytest.fixture(params=["compact", "masked"])
def pipeline(request, monkeypatch):
    """ "masked" keeps the unwanted tokens in the batch, as a GPU does."""
    monkeypatch.setattr(selection, "can_compact", lambda _: request.param == "compact")


@pytest.mark.parametrize("family", FAMILIES)
def test_stored_states_are_transformers_own_without_padding(family, pipeline, tmp_path):
    model, tokens = tiny_model(family), random_tokens()
    with lt.watch(model, lt.Capture(tmp_path)), torch.no_grad():
        hidden = model(tokens, attention_mask=MASK, output_hidden_states=True).hidden_states
    run, real = lt.load(tmp_path), MASK.bool()
    assert run.stored_states == tuple(range(LAYERS + 2))
    assert run.tokens.token_id.tolist() == tokens[real].tolist()
    assert run.tokens.row.tolist() == [0] * 9 + [1] * 5 + [2] * 2
    assert run.tokens.position.tolist() == [*range(9), *range(5), *range(2)]
    for state, expected in zip([*range(LAYERS), -1], hidden, strict=True):
        assert torch.equal(run.states(state), expected[real])


@pytest.mark.parametrize("tail_bytes", [1, 64e6])
def test_a_stored_run_tells_observers_exactly_what_the_watch_did(pipeline, tail_bytes, tmp_path):
    model, live, identity = tiny_model(), Transcript(), lt.Identity()
    capture = lt.Capture(tmp_path / "run", tail_bytes=tail_bytes)
    with lt.watch(model, capture, live, identity) as watch:
        watch.tag(split="naïve\n", example=[7, 8, 2**60 + 1], weight=0.5, seen=True)
        model(random_tokens() % 4, attention_mask=MASK)
        watch.tag()
        model.train()(inputs_embeds=torch.randn(2, 3, WIDTH))
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            model.eval()(random_tokens(seed=1))
    run = lt.load(tmp_path / "run")
    for opened in (run, lt.load(run.pack(tmp_path / "packed.h5"))):
        stored, again = Transcript(), lt.Identity()
        opened.feed(stored, again)
        stored.assert_equals(live)
        pd.testing.assert_frame_equal(again.compute(), identity.compute(), rtol=1e-12)
        assert opened.steps.training.tolist() == [False, True, False]
        assert opened.tokens.example[15] == 2**60 + 1 and opened.tokens.split[0] == "naïve\n"
        assert opened.tokens.example.isna().tolist() == [False] * 16 + [True] * 33


def test_embeddings_are_stored_once_for_each_token_unless_they_differ(tmp_path):
    model, tokens, live, stored = tiny_model(), random_tokens() % 3, Transcript(), Transcript()
    noise = torch.zeros(3, 9, WIDTH)
    model.transformer.wte.register_forward_hook(lambda _, __, output: output + noise)
    with lt.watch(model, lt.Capture(tmp_path), live):
        model(tokens)
        noise[2, 8] = 1
        model(tokens)
    with h5py.File(tmp_path / "index.h5") as index:
        assert index["steps"]["n_embeddings"].tolist() == [3, 4]
    lt.load(tmp_path).feed(stored)
    stored.assert_equals(live)


def test_the_unembedding_is_kept_on_request(tmp_path):
    model, tokens, probe = tiny_model("gptj"), random_tokens(), Transcript()
    with lt.watch(model, lt.Capture(tmp_path / "run", unembedding=True)), torch.no_grad():
        logits = model(tokens).logits.flatten(0, 1)
    for run in (lt.load(tmp_path / "run"), lt.load(lt.load(tmp_path / "run").pack(tmp_path / "p"))):
        run.feed(probe)
        assert isinstance(probe.source.head, Unembedding)
        torch.testing.assert_close(probe.source.head.logits(run.states(-1)), logits)
    other = lt.Capture(tmp_path / "run", unembedding=True, append=True)
    with pytest.raises(lt.InputError, match="another unembedding"):
        lt.watch(tiny_model("gptj", seed=1), other).__enter__()


def test_every_bfloat16_comes_back_bit_for_bit_and_as_a_number_in_h5py(tmp_path):
    values = torch.arange(2**16).to(torch.uint16).view(torch.bfloat16).reshape(-1, SOURCE.d_model)
    count, capture = torch.arange(len(values)), lt.Capture(tmp_path)
    batch = lt.Batch(0, False, 1, count * 0, count, count, count * 0)
    capture.start(SOURCE)
    capture.begin_step(batch)
    for state in SOURCE.states:
        capture.update(state, values, batch)
    capture.end_step(batch, True)
    capture.close()
    assert torch.equal(lt.load(tmp_path).states(1).view(torch.int16), values.view(torch.int16))
    with h5py.File(tmp_path / "index.h5") as index:
        np.testing.assert_array_equal(index["states/1"][:], values.float().numpy())


def test_a_dtype_that_changes_between_steps_loses_nothing(tmp_path):
    capture, dtypes = lt.Capture(tmp_path / "a"), (torch.bfloat16, torch.float16, torch.float32)
    capture.start(SOURCE)
    for step, dtype in enumerate(dtypes):
        show(capture, step, dtype=dtype)
    capture.close()
    run = lt.load(tmp_path / "a")
    expected = torch.cat([planted(step).to(dtype).float() for step, dtype in enumerate(dtypes)])
    assert torch.equal(run.states(0), expected)
    assert torch.equal(run.states(0, [0]), expected[:1])
    assert torch.equal(lt.load(run.pack(tmp_path / "a.h5")).states(0), expected)
    with h5py.File(tmp_path / "a" / "index.h5") as index:
        np.testing.assert_array_equal(index["states/0"][:], expected)


def test_an_overflow_is_an_error_and_the_steps_before_it_stay(tmp_path):
    capture = lt.Capture(tmp_path, dtype=torch.float16)
    capture.start(SOURCE)
    show(capture, 0)
    show(capture, 1, scale=1e6)
    with pytest.raises(lt.LenstapError, match=r"state 0 of step 1 overflows.*bfloat16"):
        capture.close()
    assert torch.equal(lt.load(tmp_path).states(2), planted(0, 2).half())


def test_neither_padding_nor_the_models_own_infinity_counts_as_overflow(pipeline, tmp_path):
    model = tiny_model()

    def spoil(_, __, output):
        output[~MASK.bool()], output[0, 0, 0] = 1e9, torch.inf

    model.transformer.ln_f.register_forward_hook(spoil)
    with lt.watch(model, lt.Capture(tmp_path, dtype="float16")), torch.no_grad():
        model(random_tokens(), attention_mask=MASK)
    assert lt.load(tmp_path).states(-1).isinf().sum() == 1


def test_a_later_change_in_place_does_not_reach_the_store(tmp_path):
    model = tiny_model()
    with lt.watch(model, lt.Capture(tmp_path)), torch.inference_mode():
        final = model.transformer(random_tokens()).last_hidden_state
        expected = final.flatten(0, 1).clone()
        final.zero_()
    assert torch.equal(lt.load(tmp_path).states(-1), expected)


def test_a_forward_that_fails_is_dropped_whole(tmp_path):
    model, calls = tiny_model(), itertools.count()
    model.transformer.h[2].register_forward_pre_hook(lambda *_: 1 / (next(calls) - 1) and None)
    with pytest.warns(lt.LenstapWarning), lt.watch(model, lt.Capture(tmp_path)):
        model(random_tokens())
        with pytest.raises(ZeroDivisionError):
            model(random_tokens())
        model(random_tokens())
    assert lt.load(tmp_path).steps.step.tolist() == [0, 2]
    assert lt.load(tmp_path).states(0).shape == (54, WIDTH)


def test_steps_without_a_selected_token_leave_no_rows(pipeline, tmp_path):
    model = tiny_model()
    with lt.watch(model, lt.Capture(tmp_path), token_ids=[5], states=[1]):
        for tokens in ([[1, 2]], [[5, 1, 5]], [[3]], [[2, 5]]):
            model(torch.tensor(tokens))
    table = lt.load(tmp_path).tokens
    assert table[["step", "position"]].to_numpy().tolist() == [[1, 0], [1, 2], [3, 1]]


def test_the_size_limit_ends_on_a_whole_step_with_a_warning_and_holds_on_append(tmp_path):
    with pytest.warns(lt.LenstapWarning, match="steps from 4 on are not stored"):
        run = store(tmp_path, range(30), max_bytes=60_000, tail_bytes=64e6)
    assert_planted(run, range(4))
    assert run.describe()["bytes"].sum() <= 60_000
    with pytest.warns(lt.LenstapWarning, match="max_bytes"):
        assert_planted(store(tmp_path, [5], max_bytes=60_000, append=True), range(4))


def test_append_renumbers_and_resume_skips(tmp_path):
    store(tmp_path, [0, 1])
    with pytest.warns(lt.LenstapWarning, match="already holds some"):
        assert_planted(store(tmp_path, range(4), resume=True), range(4))
    assert store(tmp_path, [0, 2], append=True).steps.step.tolist() == [0, 1, 2, 3, 4, 6]
    assert store(tmp_path, [50], append=True).steps.step.tolist()[-1] == 50


def test_a_step_number_that_goes_back_never_lands_on_a_stored_one(tmp_path):
    store(tmp_path, [2, 3])
    assert store(tmp_path, [0, 1, 0, 1], resume=True).steps.step.tolist() == list(range(6))


def test_one_capture_serves_two_watches_from_any_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, capture = tiny_model(), lt.Capture("run")
    monkeypatch.chdir(tmp_path.parent)
    for _ in range(2):
        with lt.watch(model, capture):
            model(random_tokens())
    assert lt.load(tmp_path / "run").steps.step.tolist() == [0, 1]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_other_results_are_refused_and_left_as_they_were(tmp_path):
    store(tmp_path / "run", [0], recipe={"data": "a"})
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "run.json").write_text('{"mine": 1}')
    before = [contents(tmp_path / name) for name in ("run", "other")]
    for name, options, message in [
        ("run", {}, "already holds a run"),
        ("run", {"resume": True, "recipe": {"data": "b"}}, "data was 'a' and is now 'b'"),
        ("run", {"append": True, "dtype": "float16"}, "dtype was None"),
        ("other", {"append": True}, r"other files \(run.json\)"),
        ("other/run.json", {}, "is a file"),
    ]:
        with pytest.raises(lt.InputError, match=message):
            store(tmp_path / name, [1], **options)
    assert [contents(tmp_path / name) for name in ("run", "other")] == before


def test_a_run_without_steps_opens_and_may_be_begun_again(tmp_path):
    run = store(tmp_path, [], dtype="float16")
    assert len(run) == 0 and run.states(0).shape == (0, SOURCE.d_model) and run.verify() == {}
    run.feed(lt.Identity())
    assert_planted(store(tmp_path, [3]), [3])


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"max_bytes": "1GB"},
        {"tail_seconds": 0},
        {"tail_bytes": float("nan")},
        {"append": True, "resume": True},
        {"recipe": {"a": object()}},
    ],
)
def test_bad_options_are_named(options, tmp_path):
    with pytest.raises(lt.InputError, match=next(iter(options))):
        lt.Capture(tmp_path, **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_sites_of_any_width_come_back_by_either_name(device, tmp_path):
    model, seen = tiny_model().to(device), {}
    block = model.transformer.h[1]
    block.mlp.c_proj.register_forward_pre_hook(lambda _, given: seen.update(neurons=given[0]))
    block.attn.c_proj.register_forward_pre_hook(lambda _, given: seen.update(head=given[0]))
    sites = {"states": [1], "sites": ["neurons", "blocks.1.head"], "heads": [1]}
    with lt.watch(model, lt.Capture(tmp_path / "run"), **sites), torch.no_grad():
        model(random_tokens().to(device), attention_mask=MASK.to(device))
    neurons = seen["neurons"].cpu()[MASK.bool()]
    head = seen["head"].cpu()[MASK.bool()].view(16, model.config.n_head, -1)[:, [1]]
    run = lt.load(tmp_path / "run")
    run.feed(lt.Capture(tmp_path / "copy"))
    for opened in (run, lt.load(run.pack(tmp_path / "run.h5")), lt.load(tmp_path / "copy")):
        assert torch.equal(opened.states("blocks.1.mlp.hook_post"), neurons)
        assert torch.equal(opened.states("head"), head)
        assert torch.equal(opened.states("blocks.1.hook_resid_pre"), opened.states(1))
    with h5py.File(tmp_path / "run" / "index.h5") as index:
        np.testing.assert_array_equal(index["sites/blocks.1.attn.hook_z"][:], head)
    states, columns = next(iter(run.batches("neurons")))
    assert len(states) == LAYERS
    assert torch.equal(states["blocks.1.mlp.hook_post"], neurons[columns["index"]])
    for name, message in (("neurons", "several blocks"), ("mlp_out", "no site 'mlp_out'")):
        with pytest.raises(lt.InputError, match=message):
            run.states(name)
    for change, message in (({"heads": [0]}, r"at heads \[1\]"), ({"sites": "pattern"}, "cannot")):
        with pytest.raises(lt.InputError, match=message):
            lt.watch(model, lt.Capture(tmp_path / "run", append=True), **sites | change).__enter__()


def test_negative_positions_count_from_the_true_end_whatever_was_kept(tmp_path):
    model = tiny_model()
    with lt.watch(model, lt.Capture(tmp_path), positions=slice(5)), torch.no_grad():
        final = model(random_tokens(), attention_mask=MASK, output_hidden_states=True)
    run, final = lt.load(tmp_path), final.hidden_states[-1]
    # The first row has nine tokens, so its last was not stored.
    assert torch.equal(run.states(-1, position=-1), final[[1, 2], [8, 1]])
    assert torch.equal(
        run.states(-1, position=slice(3, -1), row=[0, 1]), final[[0, 0, 1], [3, 4, 7]]
    )
