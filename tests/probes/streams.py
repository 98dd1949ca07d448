"""A synthetic stream of states with planted structure, and ways of showing it to a probe."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import torch

from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.observer import Batch, Source

N_LAYERS, WIDTH, VOCAB, STEPS, ROWS = 2, 12, 14, 5, 4
STATES = tuple(range(N_LAYERS + 2))
SENSES = ("weight", "color", "lamp")


@dataclass(frozen=True, eq=False)
class Stream:
    #: step, row, sequence, position, token_id and sense of each token.
    tokens: pd.DataFrame
    hidden: np.ndarray  # [states, tokens, WIDTH]
    embedding: np.ndarray  # [tokens, WIDTH]
    unembedding: np.ndarray

    def subset(self, wanted):
        wanted = np.asarray(wanted)
        tokens = self.tokens[wanted].reset_index(drop=True)
        return Stream(tokens, self.hidden[:, wanted], self.embedding[wanted], self.unembedding)

    def as_one_step(self):
        row = self.tokens.step * ROWS + self.tokens.row
        sequence = self.tokens.groupby(["step", "sequence"]).ngroup()
        return replace(self, tokens=self.tokens.assign(step=0, row=row, sequence=sequence))


@cache
def stream(offset=0.0, dtype="float32"):
    """Rows of unequal length, some packed with two sequences, and a few later sinks."""
    rng = np.random.default_rng(0)
    records = []
    for step in range(STEPS):
        sequence = 0
        for row in range(ROWS):
            sense = int(rng.integers(len(SENSES)))
            for length in rng.integers(1, 9, size=1 + (row == 1)):
                ids = rng.integers(VOCAB, size=length)
                records += [(step, row, sequence, p, i, sense) for p, i in enumerate(ids)]
                sequence += 1
    tokens = pd.DataFrame(
        records, columns=["step", "row", "sequence", "position", "token_id", "sense"]
    )
    embedding = rng.normal(size=(VOCAB, WIDTH))[tokens.token_id]
    steps = rng.normal(size=(len(STATES), len(tokens), WIDTH)) + rng.normal(
        size=(len(STATES), 1, WIDTH)
    )
    steps += rng.normal(size=(len(SENSES), WIDTH))[tokens.sense]
    hidden = embedding + (steps * np.array([0.1, 0.7, 1, 2])[:, None, None]).cumsum(0)
    hidden[1:3, ((tokens.position == 0) | (tokens.index % 17 == 3)).to_numpy()] *= 30
    hidden += offset * rng.normal(size=WIDTH)
    tokens["sense"] = np.array(SENSES)[tokens.sense]
    unembedding = rng.normal(size=(VOCAB, WIDTH)).astype("float32") / (10 + offset)
    return Stream(tokens, hidden.astype(dtype), embedding.astype(dtype), unembedding)


def steps_of(data, *, masked=False, device="cpu"):
    """(batch, states) for each step. `masked` puts slots of NaN around every sequence."""
    for step, tokens in data.tokens.groupby("step"):
        index = tokens.index.to_numpy()
        keep = np.ones(len(index), bool)
        if masked:
            copies = 1 + (tokens.position == 0).to_numpy() * 2
            keep = np.concatenate([[False] * (c - 1) + [True] for c in copies] + [[False]])
            index = np.append(index.repeat(copies), index[-1])

        def tensor(values, keep=keep):
            values = torch.tensor(values)
            if values.is_floating_point():
                values[..., ~keep, :] = torch.nan
            return values.to(device)

        chosen = data.tokens.loc[index]
        senses = tokens.groupby("row").sense.first().reindex(range(tokens.row.max() + 1))
        batch = Batch(
            step=int(step),
            training=False,
            n_rows=len(senses),
            **{
                n: tensor(chosen[n].to_numpy()) for n in ("row", "position", "token_id", "sequence")
            },
            keep=tensor(keep) if masked else None,
            embedding=tensor(data.embedding[index]),
            tags={"sense": tuple(senses.fillna(SENSES[0]))},
        )
        yield batch, tensor(data.hidden[:, index])


def grid_steps_of(data, device):
    """As a watch on a GPU shows them: every row is padded, with NaN, to the same length."""
    for batch, states in steps_of(data):
        lengths = batch.row.bincount()
        slot = torch.arange(int(lengths.max()) + 1)
        keep = (slot < lengths[:, None]).flatten()
        starts = lengths.cumsum(0) - lengths
        index = (starts[:, None] + slot.minimum(lengths[:, None] - 1)).flatten()
        names = ("row", "position", "token_id", "sequence", "embedding")
        padded = {name: getattr(batch, name)[index].to(device) for name in names}
        states = torch.where(keep[:, None], states[:, index], torch.nan).to(device)
        yield replace(batch, **padded, keep=keep.to(device), slots=len(slot)), states


def source_of(data, device="cpu"):
    head = Unembedding(torch.tensor(data.unembedding).to(device))
    return Source("synthetic", N_LAYERS, WIDTH, STATES, head=head)


def show(probe, source, steps):
    leave_open(probe, source, steps).close()
    return probe


def leave_open(probe, source, steps):
    probe.start(source)
    for batch, states in steps:
        probe.begin_step(batch)
        for state in source.states:
            probe.update(state, states[state], batch)
        probe.end_step(batch, True)
    return probe


def fed(probe, data, **options):
    return show(probe, source_of(data, options.get("device", "cpu")), steps_of(data, **options))
