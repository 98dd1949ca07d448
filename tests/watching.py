"""A recording observer and a short training loop, for the tests of `watch`."""

from contextlib import nullcontext

import torch

import lenstap as lt
from tests.models import LAYERS, random_tokens

ALL_STATES = list(range(LAYERS + 2))


class Recorder(lt.Observer):
    """Keeps everything, and fails on a call that comes twice or out of order."""

    def __init__(self):
        self.announced, self.batches, self.states, self.complete = [], {}, {}, {}
        self.sites, self.source, self.closed = {}, None, 0

    def start(self, source):
        self.source = source

    def before_forward(self, step, watched):
        self.announced.append(step)

    def begin_step(self, batch):
        assert batch.step not in self.batches
        self.batches[batch.step], self.states[batch.step] = batch, {}

    def update(self, state, hidden, batch):
        assert state not in self.states[batch.step] and batch.step not in self.complete
        assert not hidden.requires_grad and hidden.device == batch.row.device
        self.states[batch.step][state] = hidden.clone()

    def update_site(self, site, hidden, batch):
        seen = self.sites.setdefault(batch.step, {})
        assert site not in seen and not hidden.requires_grad and len(hidden) == len(batch.row)
        seen[site] = hidden.clone()

    def end_step(self, batch, complete):
        assert batch.step not in self.complete
        self.complete[batch.step] = complete

    def close(self):
        self.closed += 1

    def column(self, name, step=0):
        return getattr(self.batches[step], name).tolist()

    def assert_whole(self, steps):
        assert self.complete == dict.fromkeys(steps, True)
        assert all(list(self.states[step]) == ALL_STATES for step in steps)


def record(model, run, **options):
    recorder = Recorder()
    with lt.watch(model, recorder, **options), torch.no_grad():
        run()
    return recorder


def plain_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def train(model, loss_of=plain_loss, *, watch=None, steps=3, accumulate=1):
    """The weights and the RNG's state after a few steps with dropout on."""
    torch.manual_seed(0)
    device = next(model.parameters()).device
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9)
    with watch or nullcontext():
        for step in range(steps):
            loss_of(model, random_tokens(seed=step).to(device)).backward()
            if (step + 1) % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
    return [parameter.detach().clone() for parameter in model.parameters()], torch.get_rng_state()


def assert_equal(left, right):
    torch.testing.assert_close(left, right, atol=0, rtol=0)
