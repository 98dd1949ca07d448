"""What probes cost on a GPU: operations, waits and memory."""

from dataclasses import replace

import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.probes.composite import Together
from lenstap.studies.corpus.probes import Survey, by_state, half_lives
from tests.models import random_tokens, tiny_model
from tests.probes.streams import fed, grid_steps_of, leave_open, source_of, stream

pytestmark = pytest.mark.cuda
TOKENS = random_tokens(4, 16)
MASK = (torch.arange(16) < torch.tensor([[16], [9], [12], [16]])).long()


def counted_step(stand_in, model, *observers):
    """The second forward, in which totals are added to."""
    tokens, mask = TOKENS.cuda(), MASK.cuda()
    with lt.watch(model, *observers) if observers else torch.no_grad(), torch.no_grad():
        for _ in range(2):
            with stand_in.counting() as count:
                model(tokens, attention_mask=mask, use_cache=False)
    return count


def test_operations_beside_those_of_a_model_of_twelve_blocks(stand_in, tokenizer):
    model = tiny_model(num_hidden_layers=12).cuda()
    bare = counted_step(stand_in, model)
    counted_step(stand_in, model, survey := Survey())
    defaults = Together(by_state(survey.baseline(), True, 0) | half_lives(tokenizer, 0.1))
    for probe, most in ((lt.Identity(), 0.5), (defaults, 3)):
        count = counted_step(stand_in, model, probe)
        assert 0 < count.operations - bare.operations <= most * bare.operations
        assert count.waits == bare.waits


def test_next_tokens_unembed_only_the_tokens_that_are_shown(monkeypatch):
    model, probe, rows, logits = tiny_model().cuda(), lt.NextTokens(), [], Unembedding.logits
    with lt.watch(model, probe, positions=[10]), torch.no_grad():
        monkeypatch.setattr(Unembedding, "logits", lambda h, x: rows.append(len(x)) or logits(h, x))
        wanted = model(TOKENS.cuda(), attention_mask=MASK.cuda()).logits[[0, 2, 3], 10]
    assert rows == [3]
    top = wanted.softmax(-1).mean(0).topk(5).values.tolist()
    assert probe.compute().probability.tolist() == pytest.approx(top, rel=1e-4)


def test_groups_share_out_the_batch_and_do_not_repeat_it():
    class Slots(lt.Probe):
        columns = ("slots", "tokens")

        def measure(self, tokens):
            return {"slots": torch.ones_like(tokens.position).sum(), "tokens": tokens.keep.sum()}

        def summarise(self, state, totals):
            yield totals

    model, probe = tiny_model().cuda(), lt.Grouped(Slots(), by="kind")
    with lt.watch(model, probe, states=[1]) as watch, torch.no_grad():
        watch.tag(kind=["a", "b", "a", "c"])
        model(TOKENS.cuda(), attention_mask=MASK.cuda())
    table = probe.compute()
    assert (table.slots.tolist(), table.tokens.tolist()) == ([32, 16, 16], [28, 9, 16])


def test_intra_sentence_needs_a_few_copies_of_a_state():
    data = stream()
    batch, states = next(grid_steps_of(data, "cuda"))
    hidden, probe = states[1].repeat(1, 100), lt.IntraSentence()
    probe.start(replace(source_of(data), d_model=hidden.shape[1]))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    probe.update(1, hidden, batch)
    assert torch.cuda.max_memory_allocated() - before < 9 * hidden.nbytes


def test_finished_windows_leave_the_device():
    data, probe, levels = stream(), lt.Windowed(lt.Context(), steps=1), []
    for step in list(grid_steps_of(data, "cuda")):
        leave_open(probe, source_of(data), [step])
        levels.append(torch.cuda.memory_allocated())
    assert max(levels) - levels[0] < probe.part(0).n_bytes / 2
    wanted = fed(probe.empty(), data).compute()
    assert probe.compute().context.tolist() == pytest.approx(wanted.context.tolist())
