"""The one pass that reads every context's word at every state."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import state_sites
from lenstap.probes.last_step import AffineNorm
from lenstap.readers.contexts import Contexts
from lenstap.studies.contexts import Target, independent_groups
from lenstap.studies.drift.word_batch import word_batches

#: Larger trajectories are kept in a temporary file.
IN_MEMORY_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Each context's word at every state: float32 on the CPU, in the order of `contexts`."""

    contexts: Contexts
    targets: Sequence[Target]
    #: As `groups_of` numbers them.
    groups: Tensor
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


def labelled_words(contexts: Contexts) -> Iterator[tuple[str, list[int], list[str | None]]]:
    """Each word that has several senses, with the indices and senses of its labelled contexts."""
    for word, indices in contexts.by_word().items():
        labelled = [index for index in indices if contexts[index].sense is not None]
        senses = [contexts[index].sense for index in labelled]
        if len(set(senses)) > 1:
            yield word, labelled, senses


def groups_of(contexts: Contexts, targets: Sequence[Target]) -> Tensor:
    """The group of each labelled context among its word's, as the causal test forms them."""
    groups = torch.zeros(len(contexts), dtype=torch.long)
    for _, indices, _ in labelled_words(contexts):
        own, seen = [contexts[i] for i in indices], [targets[i] for i in indices]
        # Where the model reads all alike, the separation is 0. One group would leave it empty.
        is_blind = len(set(seen)) == 1
        found = independent_groups(own, indices if is_blind else seen, near=not is_blind)
        groups[indices] = torch.from_numpy(found)
    return groups


def read_trajectories(
    anatomy: Anatomy, contexts: Contexts, targets: Sequence[Target], pooling: str, progress: bool
) -> Trajectories:
    # Texts that the model reads alike are run once, so their states are equal to the last bit.
    twins: dict[Target, list[int]] = {}
    for index, target in enumerate(targets):
        twins.setdefault(target, []).append(index)
    owners, shape = list(twins.values()), (anatomy.n_states, len(targets), anatomy.d_model)
    states = _allocate(shape)
    one_token = pooling == "last" or all(target.first == target.last for target in targets)
    at_last = states if one_token else _allocate(shape)
    embedding, normalised, norm = _allocate(shape[1:]), _allocate(shape[1:]), None
    with tqdm(total=len(targets), desc="Trajectories", unit="text", disable=not progress) as bar:
        for number, batch in enumerate(word_batches(anatomy, list(twins), pooling)):
            looked_up, seen = batch.read_states()
            _require_same_width(anatomy, looked_up)
            rows = [row for row, index in enumerate(batch.indices) for _ in owners[index]]
            into = [owner for index in batch.indices for owner in owners[index]]
            for state, tokens in enumerate(seen):
                states[state, into] = batch.pool(tokens)[rows]
                if at_last is not states:
                    at_last[state, into] = batch.last(tokens)[rows]
            _require_finite(anatomy, contexts, states[:, into], into)
            embedding[into] = batch.pool(looked_up)[rows]
            if number == 0:
                norm = AffineNorm.of(anatomy.final_norm, seen[-2])
            if norm is not None:
                normalised[into] = batch.pool(norm.normalise(seen[-2]))[rows]
            bar.update(len(into))
    bare = None if norm is None else normalised
    return Trajectories(
        contexts, targets, groups_of(contexts, targets), states, at_last, embedding, bare, norm
    )


def _require_same_width(anatomy: Anatomy, embedding: Tensor) -> None:
    if embedding.shape[1] != anatomy.d_model:
        raise InputError(
            f"{anatomy.name} has embeddings of width {embedding.shape[1]} and states of "
            f"width {anatomy.d_model}, so identity is undefined"
        )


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
