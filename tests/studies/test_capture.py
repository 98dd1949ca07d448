import itertools

import pandas as pd
import pytest
import torch
from tqdm import tqdm

import lenstap as lt
from lenstap.core import ranks
from lenstap.instrument.text.encoding import encode
from lenstap.instrument.text.stream import token_batches
from lenstap.studies import capture as study
from tests.models import LAYERS, count_hooks, tiny_model, tiny_tokenizer, tiny_wordpiece

TEXTS = [f"The {'light ' * (i % 9)}bank number {i} will lead" for i in range(24)]


def capture(path, *probes, model=None, texts=TEXTS, **options):
    options = {"tokenizer": tiny_tokenizer(), "batch_tokens": 64} | options
    return lt.capture_corpus(model or tiny_model(), texts, path, *probes, **options)


def test_each_text_is_stored_as_if_it_had_run_alone_and_without_logits(tmp_path, tokenizer):
    model = tiny_model().train()
    hook = model.lm_head.register_forward_pre_hook(lambda *_: pytest.fail("logits were computed"))
    result, run = capture(tmp_path, model=model), lt.load(tmp_path)
    hook.remove()
    assert model.training and count_hooks(model) == 0
    cosines = []
    for number, text in enumerate(TEXTS):
        tokens = torch.tensor([encode(tokenizer, text)])
        final = model.eval()(tokens, output_hidden_states=True).hidden_states[-1][0]
        torch.testing.assert_close(run.states(-1, text=number), final, atol=1e-4, rtol=1e-4)
        cosines.append(torch.cosine_similarity(final, model.transformer.wte(tokens[0])))
    assert result.identity.identity.iloc[-1] == pytest.approx(torch.cat(cosines).mean().item())
    assert result.manifest["n_tokens"] == len(torch.cat(cosines)) == result.stored.tokens[0]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "concatenate": True, "length": 16}])
def test_a_resumed_run_has_the_rows_and_probe_values_of_an_unbroken_one(options, tmp_path):
    whole, resumed, model, calls = lt.Anisotropy(), lt.Anisotropy(), tiny_model(), itertools.count()
    expected = capture(tmp_path / "whole", whole, **options)

    def interrupt(*_):
        if next(calls) == 3:
            raise KeyboardInterrupt

    model.transformer.h[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        capture(tmp_path / "broken", resumed, model=model, **options)
    result = capture(tmp_path / "broken", resumed, model=model, **options)
    again = capture(tmp_path / "broken", model=model, **options)

    assert result.manifest["resumed_steps"] == 3
    assert next(calls) == expected.manifest["n_steps"] + 1
    a, b = lt.load(tmp_path / "whole"), lt.load(tmp_path / "broken")
    pd.testing.assert_frame_equal(a.tokens, b.tokens)
    assert all(torch.equal(a.states(state), b.states(state)) for state in a.stored_states)
    pd.testing.assert_frame_equal(resumed.compute(), whole.compute(), rtol=1e-10)
    for other in (result, again):
        pd.testing.assert_frame_equal(other.identity, expected.identity, rtol=1e-10)


def test_batches_that_a_rank_of_an_earlier_job_stored_as_well_are_told(tmp_path, monkeypatch):
    capture(tmp_path, max_tokens=30)
    run = lt.load(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(ranks, "rank", lambda: 1)
        run.feed(lt.Capture(tmp_path, resume=True, recipe=run.recipe), steps=[0])
    with pytest.raises(lt.LenstapError, match=r"twice, from ranks \[0, 1\]"):
        capture(tmp_path, max_tokens=30)


@pytest.mark.parametrize("state", range(LAYERS + 1))
def test_blocks_after_the_last_wanted_state_do_not_run(state, tmp_path, recwarn):
    model, ran = tiny_model(), set()
    for layer, block in enumerate(model.transformer.h):
        block.register_forward_hook(lambda *_, layer=layer: ran.add(layer))
    capture(tmp_path / "some", model=model, states=[state], positions=[1, 2])
    capture(tmp_path / "all")
    assert ran == set(range(state))
    assert not [warning for warning in recwarn if warning.category is lt.LenstapWarning]
    expected = lt.load(tmp_path / "all").states(state, position=[1, 2])
    assert torch.equal(lt.load(tmp_path / "some").states(state), expected)


def test_a_run_does_not_go_on_with_anything_changed(tmp_path):
    capture(tmp_path)
    for change, named in [
        ({"texts": [*TEXTS[:-1], "another"]}, "corpus"),
        ({"model": tiny_model(seed=1)}, "weights"),
        ({"batch_tokens": 32}, "batch_tokens"),
        ({"states": [1]}, "states"),
        ({"bos": True}, "bos"),
    ]:
        with pytest.raises(lt.InputError, match=f"different run: {named} was"):
            capture(tmp_path, **change)
    with pytest.raises(lt.InputError, match="at most 128 tokens"):
        capture(tmp_path, length=129)


def test_a_probe_of_logits_reads_stored_steps_without_a_stored_unembedding(tmp_path):
    live, stored = lt.NextTokens(), lt.NextTokens()
    capture(tmp_path, live)
    capture(tmp_path, stored)
    assert len(live.compute()) == 5
    pd.testing.assert_frame_equal(stored.compute(), live.compute(), rtol=1e-6)


@pytest.mark.parametrize(
    ("rank", "expected"),
    [(0, ["meet", "meet", "meet"]), (1, [1, 3, "meet", 5, 7, "meet", 9, 11, "meet"])],
)
def test_ranks_meet_on_the_way_however_much_each_has_left(rank, expected, tokenizer, monkeypatch):
    events = []
    monkeypatch.setattr(study, "_BATCHES_BETWEEN_MEETINGS", 2)
    monkeypatch.setattr(ranks, "world_size", lambda: 2)
    monkeypatch.setattr(ranks, "rank", lambda: rank)
    monkeypatch.setattr(ranks, "gather", lambda _: events.append("meet"))
    batches = token_batches([" light"] * 13, tokenizer, length=4, batch_tokens=1)
    for batch in study._own_share(batches, set(range(0, 13, 2)), tqdm(disable=True)):
        events.append(batch.number)
    assert events == expected


ROWS = [
    {"text": text, "label": i % 3, "position": f"p{i}", "Source ID": i / 2}
    for i, text in enumerate(TEXTS)
]


def test_other_columns_follow_their_texts_through_sorting_splitting_and_resuming(tmp_path):
    rows, model, calls = (
        [*ROWS[:5], ROWS[5] | {"text": " "}, *ROWS[5:]],
        tiny_model(),
        itertools.count(),
    )
    hook = model.transformer.h[0].register_forward_pre_hook(
        lambda *_: 1 / (next(calls) - 20) and None
    )
    options = {"texts": rows, "model": model, "length": 8, "batch_tokens": 2, "states": [1]}
    with pytest.raises(ZeroDivisionError):
        capture(tmp_path / "split", **options)
    hook.remove()
    result = capture(tmp_path / "split", **options)
    capture(tmp_path / "sorted", texts=rows, states=[0])
    assert result.manifest["resumed_steps"] == 20 and "'position' is position_" in result.caveats[0]
    for name in ("split", "sorted"):
        table = lt.load(tmp_path / name).tokens
        assert table.text.nunique() == len(TEXTS) and (table.label == table.text % 3).all()
        assert table.position_.tolist() == [f"p{i}" for i in table.text]
        assert (table.source_id == table.text / 2).all()
    with pytest.raises(lt.InputError, match="tags was"):
        capture(tmp_path / "sorted", texts=[row | {"label": 0} for row in rows], states=[0])
    joined = capture(tmp_path / "joined", texts=rows, concatenate=True, states=[0])
    assert "label" not in lt.load(tmp_path / "joined").tokens and "several" in joined.caveats[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("keep", ["last", "mean"])
def test_one_row_for_each_text_is_its_last_token_or_its_mean(keep, device, tmp_path, tokenizer):
    model, norms, rows = tiny_model(), lt.Norms(), ROWS[:9]
    expected, clipped = [], 0
    for row in rows:
        own = encode(tokenizer, row["text"])
        seen, clipped = own[-15:] if keep == "last" else own[:15], clipped + (len(own) > 15)
        tokens = torch.tensor([[tokenizer.bos_token_id, *seen]])
        hidden = model(tokens, output_hidden_states=True).hidden_states[2][0].detach()
        expected.append(hidden[-1] if keep == "last" else hidden[1:].mean(0))
    options = {"keep": keep, "bos": True, "length": 16, "states": [2], "sites": "blocks.0.head"}
    result = capture(tmp_path, norms, model=model.to(device), texts=rows, **options)
    run = lt.load(tmp_path)
    order = run.tokens.sort_values("text")
    assert order.label.tolist() == [row["label"] for row in rows]
    torch.testing.assert_close(run.states(2, order), torch.stack(expected), atol=1e-4, rtol=1e-4)
    assert run.states("blocks.0.head").ndim == 3 and (result.identity is None) == (keep == "mean")
    assert 0 < clipped < len(rows) and f"{clipped} texts were longer than 16" in result.caveats[-1]


def test_an_encoders_last_token_and_mean_leave_out_its_special_tokens(tmp_path):
    model, tokenizer = tiny_model("bert"), tiny_wordpiece()
    tokens = tokenizer(TEXTS[1], return_tensors="pt")
    hidden = model(**tokens, output_hidden_states=True).hidden_states[1][0].detach()
    for keep, expected in (("last", hidden[-2]), ("mean", hidden[1:-1].mean(0))):
        capture(tmp_path / keep, model=model, tokenizer=tokenizer, texts=TEXTS[:3], keep=keep)
        found = lt.load(tmp_path / keep).states(1, text=1)
        torch.testing.assert_close(found[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "first"}, "keep must be"),
        ({"keep": "mean", "concatenate": True}, "a row for each text"),
        ({"keep": "last", "positions": [0]}, "takes no positions"),
        ({"sites": ["pattern"]}, "cannot be stored"),
    ],
)
def test_what_cannot_be_kept_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(lt.InputError, match=message):
        capture(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_corpus_that_changes_after_its_check_is_not_stored(tmp_path):
    (file := tmp_path / "corpus.txt").write_text("\n".join(TEXTS))
    checked = lt.read_corpus(file)
    file.write_text("\n".join([*TEXTS, "one more"]))
    with pytest.raises(lt.InputError, match="has changed"):
        capture(tmp_path / "run", texts=checked)
    assert not list(tmp_path.glob("run/shard-*"))
