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
from tests.models import LAYERS, count_hooks, tiny_model, tiny_tokenizer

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
