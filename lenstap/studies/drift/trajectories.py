"""The one pass that reads every context's word at every state."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.text.words import Target
from lenstap.probes.last_step import AffineNorm
from lenstap.readers.contexts import Contexts
from lenstap.studies.drift.word_batch import WordBatch, word_batches

#: Larger trajectories are kept in a temporary file.
IN_MEMORY_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Float32 on the CPU, in the order of `contexts`."""

    contexts: Contexts
    targets: Sequence[Target]
    states: Tensor  # [L + 2, n, d], pooled over the word's tokens
    #: The same at the word's last token, which is the one that predicts what follows the word.
    at_last: Tensor
    embedding: Tensor  # [n, d]
    #: State L after the final norm's normalisation alone, if that norm can be taken apart.
    normalised: Tensor | None
    final_norm: AffineNorm | None

    @property
    def n_states(self) -> int:
        return len(self.states)

    def labels(self, indices: Sequence[int] | None = None) -> pd.DataFrame:
        chosen = self.contexts if indices is None else [self.contexts[i] for i in indices]
        rows = [(context.id, context.lemma, context.sense) for context in chosen]
        return pd.DataFrame(rows, columns=["id", "word", "sense"])

    def by_state(self, labels: pd.DataFrame, **columns: Tensor) -> pd.DataFrame:
        """A row for each label and state, from columns that are [states, labels]."""
        table = labels.loc[labels.index.repeat(self.n_states)].reset_index(drop=True)
        table["state"] = np.tile(np.arange(self.n_states), len(labels))
        self.name_sites(table)
        return table.assign(**{name: v.T.flatten().numpy() for name, v in columns.items()})

    def name_sites(self, table: pd.DataFrame) -> pd.DataFrame:
        sites = np.array(state_sites(self.n_states - 2), dtype=object)
        table.insert(table.columns.get_loc("state") + 1, "site", sites[table["state"].astype(int)])
        return table


def trace(
    anatomy: Anatomy, contexts: Contexts, targets: Sequence[Target], pooling: str, progress: bool
) -> Trajectories:
    # Texts that the model reads alike are run once, so their states are equal to the last bit.
    twins: dict[Target, list[int]] = {}
    for index, target in enumerate(targets):
        twins.setdefault(target, []).append(index)
    owners, sites = list(twins.values()), state_sites(anatomy.n_layers)
    shape = (len(sites), len(targets), anatomy.d_model)
    states = _allocate(shape)
    one_token = pooling == "last" or all(target.first == target.last for target in targets)
    at_last = states if one_token else _allocate(shape)
    embedding, normalised, norm = _allocate(shape[1:]), _allocate(shape[1:]), None
    with tqdm(total=len(targets), desc="Trajectories", unit="text", disable=not progress) as bar:
        for number, batch in enumerate(word_batches(anatomy, list(twins), pooling)):
            seen = batch.read(sites)
            rows = [row for row, index in enumerate(batch.indices) for _ in owners[index]]
            into = [owner for index in batch.indices for owner in owners[index]]
            for state, tokens in enumerate(seen.values()):
                states[state, into] = batch.pool(tokens)[rows]
                if at_last is not states:
                    at_last[state, into] = batch.last(tokens)[rows]
            _require_finite(anatomy, contexts, states[:, into], into)
            embedding[into] = batch.pool(_embeddings(anatomy, batch))[rows]
            if number == 0:
                norm = AffineNorm.of(anatomy.final_norm, seen[sites[-2]])
            if norm is not None:
                normalised[into] = batch.pool(norm.normalise(seen[sites[-2]]))[rows]
            bar.update(len(into))
    bare = None if norm is None else normalised
    return Trajectories(contexts, targets, states, at_last, embedding, bare, norm)


def _embeddings(anatomy: Anatomy, batch: WordBatch) -> Tensor:
    places = zip(batch.row.tolist(), batch.position.tolist(), strict=True)
    token_ids = [batch.targets[row].token_ids[position] for row, position in places]
    looked_up: Tensor = anatomy.embedding(torch.tensor([token_ids], device=anatomy.device))[0]
    if looked_up.shape[1] != anatomy.d_model:
        raise InputError(
            f"{anatomy.name} has embeddings of width {looked_up.shape[1]} and states of "
            f"width {anatomy.d_model}, so identity is undefined"
        )
    return looked_up


def _require_finite(anatomy: Anatomy, contexts: Contexts, states: Tensor, rows: list[int]) -> None:
    for state, row in (~states.isfinite().all(-1)).nonzero()[:1].tolist():
        raise contexts[rows[row]].error(
            f"state {state} of {anatomy.name} is not finite in {anatomy.dtype}; "
            "if that is half precision, use float32"
        )


def _allocate(shape: tuple[int, ...]) -> Tensor:
    if 4 * math.prod(shape) <= IN_MEMORY_BYTES:
        return torch.empty(shape, dtype=torch.float32)
    with tempfile.TemporaryFile() as file:
        # Writing it out makes a full disk an OSError now, not a bus error later.
        for _ in range(shape[0]):
            file.write(bytes(4 * math.prod(shape[1:])))
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=shape))
