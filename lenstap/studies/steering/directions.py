"""The direction between labels at every state, from their means, in one pass over the contexts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil, floor
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_count
from lenstap.core.result import Result
from lenstap.core.statistics import wilson_interval
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import IndicesLike, Positions
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import any_shape, entry_point, evaluating, run_trunk
from lenstap.instrument.text.batching import by_length, collate, rotary_switch
from lenstap.instrument.text.prompts import Prompt
from lenstap.instrument.watch.watch import resolve_states
from lenstap.interventions.causal.design import make_design, members
from lenstap.interventions.causal.direction import Direction, oriented
from lenstap.interventions.causal.subspaces import mean_subspaces
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.readers.contexts import Contexts
from lenstap.studies.builtin import read_contexts
from lenstap.studies.causal.inputs import check_senses
from lenstap.studies.causal.result import DIRECTIONS, counted_from_start, directions_file
from lenstap.studies.contexts import ContextReader, Indices, Target, as_read, independent_groups

_FOLDS = 5
# Only the tested contexts' states are kept, so this bounds the memory.
_TESTED_PER_LABEL = 200
# A forward holds about this many vectors of the model's width for each token.
_WORKING_VECTORS = 32
# Larger forwards are no faster.
_BATCH_TOKENS = 2048


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DirectionsResult(Result, Mapping[int, Direction]):
    """Each state's `Direction`, by the state's number."""

    kind = "directions"
    #: state, accuracy, low, high, chance, length, relative_length
    accuracy: pd.DataFrame
    directions: tuple[Direction, ...]

    def __getitem__(self, state: int) -> Direction:
        number = counted_from_start(state, self.manifest["n_layers"])
        return {direction.state: direction for direction in self.directions}[number]

    def __iter__(self) -> Iterator[int]:
        return (direction.state for direction in self.directions)

    def __len__(self) -> int:
        return len(self.directions)

    @property
    def attachments(self) -> dict[str, bytes]:
        return {DIRECTIONS: directions_file(self.directions)}


@execution_options("memory_mb", "progress")
@entry_point
def directions(
    model: Any,
    contexts: Any,
    *,
    positions: IndicesLike = None,
    states: Iterable[int] | None = None,
    columns: Mapping[str, str] | None = None,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
    **options: Unpack[ExecutionOptions],
) -> DirectionsResult:
    """Find the direction between the labels' mean states, at every state.

        found = lt.directions(model, chats, positions="assistant")
        found.accuracy, found[16]

    Args:
        contexts: Labelled texts or chats, as for `lt.causal`.
        positions: The tokens to average in each context: numbers, slices or names of spans. By
            default the last token of its word or, without one, of its text.
        states: Only these.
        columns: Other names for the table's columns, as in {"text": "statement"}.
        seed: Of the folds in which the accuracy is tested. The directions use every context.
    """
    how, anatomy = Execution(**options), Anatomy.of(model)
    require_count("seed", seed, least=0)
    numbers = resolve_states(states, anatomy.n_states)
    wanted = None if positions is None else Positions.of(positions)
    contexts = read_contexts(contexts, columns=columns, skip_bad_rows=skip_bad_rows)
    contexts = check_senses(contexts, None, skip_bad_rows=skip_bad_rows)
    reader = ContextReader(model, anatomy, tokenizer, bos)
    contexts, targets = reader.locate_all(contexts, skip_bad_rows=skip_bad_rows)
    word, labels, label = _labels(contexts)
    slots = [_slots(target, wanted) for target in targets]
    prompts = [target.prompt for target in (targets if wanted else as_read(anatomy, targets))]
    group = independent_groups(contexts, list(zip(prompts, map(tuple, slots), strict=True)))
    caveats = [*contexts.notes, "Whatever else differs between the labels' texts is in it too."]
    try:
        fold = make_design(label, group, _FOLDS, seed).fold
        tested = _sample(label, seed)
    except InputError:
        fold, tested = torch.zeros(len(label), dtype=torch.long), []
        caveats.append("A label has only one independent context, so none could be held out.")

    # A part is one label in one fold.
    part, n_parts = fold * len(labels) + torch.tensor(label), _FOLDS * len(labels)
    sums = torch.zeros(len(numbers), n_parts, anatomy.d_model, dtype=torch.float64)
    kept, place = dict[int, Tensor](), set(tested)
    with evaluating(anatomy), any_shape(anatomy):
        for batch, pooled in _pooled_states(anatomy, prompts, slots, numbers, how):
            if not (finite := pooled.isfinite().all(2).all(0)).all():
                culprit = contexts[batch[int(finite.int().argmin())]]
                raise culprit.error(f"its states are not finite in {anatomy.dtype}")
            sums += members(part[batch], n_parts) @ pooled.double()
            kept |= {n: pooled[:, row].clone() for row, n in enumerate(batch) if n in place}

    counts = part.bincount(minlength=n_parts).view(_FOLDS, -1, 1)
    found, rows = [], []
    for index, state in enumerate(numbers):
        own = sums[index].view(_FOLDS, len(labels), -1)
        found.append(direction := _from_sums(word, state, labels, own.sum(0), counts.sum(0)))
        # Each tested context goes to the nearest of the means that the other folds give.
        elsewhere = (own.sum(0) - own) / (counts.sum(0) - counts)
        guess = np.array(
            [int((elsewhere[fold[n]] - kept[n][index]).norm(dim=1).argmin()) for n in tested]
        )
        right = guess * bool(len(direction.basis)) == label[tested]
        length = float(direction.step(labels[-1]).norm())
        rows.append(
            {"state": state, **_accuracy(right, label[tested], group[tested])}
            | {"chance": 1 / len(labels), "length": length}
            | {"relative_length": length / max(float(direction.centre.norm()), 1e-30)}
        )
    if anatomy.causal and any(own[0] == 0 for own in slots):
        caveats.append(
            "A text's first token is among those that were read. Its state is often huge and can "
            "swamp a mean; positions=slice(1, None) leaves it out."
        )
    if contexts.skipped:
        caveats.append(f"{len(contexts.skipped)} bad row(s) were skipped.")
    settings = {"positions": wanted and wanted.as_json(), "bos": reader.added_bos, "seed": seed}
    settings |= {"labels": labels, "contexts": len(contexts), "tested": len(tested)}
    return DirectionsResult(
        accuracy=pd.DataFrame(rows),
        directions=tuple(found),
        caveats=tuple(caveats),
        manifest=make_manifest(anatomy, contexts.records(), **settings),
    )


def _labels(contexts: Contexts) -> tuple[str, list[str], Indices]:
    """The word, its labels in order of their names, and each context's by number."""
    word, *others = contexts.by_word()
    if others:
        raise InputError(
            f"{contexts.name} has several words, such as {word!r} and {others[0]!r}; give one "
            "word's contexts, or give them all one lemma"
        )
    labels, label = np.unique([str(context.sense) for context in contexts], return_inverse=True)
    if len(labels) < 2:
        raise InputError(f"a direction needs two labels, but {contexts.name} has only {labels[0]}")
    return word, labels.tolist(), label


def _slots(target: Target, wanted: Positions | None) -> list[int]:
    if wanted is None:
        return [target.last]
    try:
        slots = wanted.among(len(target.prompt), target.prompt.spans, "the text")
    except InputError as error:
        raise target.context.error(str(error)) from None
    if not slots:
        raise target.context.error(f"the text has no token at the positions {wanted}")
    return slots


def _sample(label: Indices, seed: int) -> list[int]:
    order = np.random.default_rng(seed).permutation(len(label))
    return [int(n) for one in set(label) for n in order[label[order] == one][:_TESTED_PER_LABEL]]


def token_bytes(anatomy: Anatomy, kept_states: int = 0) -> int:
    """About what one token costs in a forward of which so many states are kept."""
    return 4 * anatomy.d_model * (_WORKING_VECTORS + kept_states)


def batches_to_read(
    anatomy: Anatomy, lengths: Sequence[int], kept_states: int, budget: int
) -> Iterator[list[int]]:
    """The numbers of texts of these lengths, in batches for `states_at` within so many bytes."""
    most = min(budget // token_bytes(anatomy, kept_states), _BATCH_TOKENS)
    for batch in by_length(lengths, most):
        for _, side in groupby(batch, lambda n: lengths[n] > rotary_switch(anatomy)):
            yield list(side)


def states_at(
    anatomy: Anatomy,
    prompts: Sequence[Prompt],
    slots: Sequence[Sequence[int]],
    states: Sequence[int],
) -> list[Tensor]:
    """Each of these states, as [tokens, d_model], at every prompt's slots in turn."""
    inputs = collate(anatomy, prompts)
    rows, columns = torch.tensor([(row, slot) for row, own in enumerate(slots) for slot in own]).T
    read = read_sites(
        anatomy, states, lambda: run_trunk(anatomy, **inputs), (rows, columns), stop_early=True
    )
    return list(read.values())


def _pooled_states(
    anatomy: Anatomy,
    prompts: Sequence[Prompt],
    slots: Sequence[Sequence[int]],
    states: Sequence[int],
    how: Execution,
) -> Iterator[tuple[list[int], Tensor]]:
    """Batches of contexts, each with its [states, contexts, d_model] means over their slots."""
    lengths, budget = list(map(len, prompts)), how.device_bytes(anatomy.device)
    batches = list(batches_to_read(anatomy, lengths, len(states), budget))
    for batch in tqdm(batches, desc="Directions", disable=not how.progress, leave=False):
        own = [slots[n] for n in batch]
        shares = torch.block_diag(*(torch.full((1, len(s)), 1 / len(s)) for s in own))
        read = states_at(anatomy, [prompts[n] for n in batch], own, states)
        yield batch, torch.stack([(to_device(shares, x.device) @ x.float()).cpu() for x in read])


def _from_sums(word: str, state: int, labels: list[str], sums: Tensor, counts: Tensor) -> Direction:
    """Erasing projects it out. LEACE would need the covariance, and so more than the means."""
    means, centre = (sums / counts).float(), (sums.sum(0) / counts.sum()).float()
    basis = oriented(mean_subspaces(means, torch.arange(len(labels))[None], len(labels))[0], means)
    by_label = dict(zip(labels, means, strict=True))
    return Direction(word, state, basis, by_label, centre, basis.repeat(2, 1, 1))


def _accuracy(right: Any, label: Indices, group: Indices) -> dict[str, float]:
    """Labels weigh equally. The interval counts a group as one trial, and unequal ones as fewer."""
    if not len(label):
        return dict.fromkeys(("accuracy", "low", "high"), np.nan)
    weight = 1 / np.bincount(label)[label]
    accuracy, by_group = float(np.average(right, weights=weight)), np.bincount(group, weight)
    trials = round(by_group.sum() ** 2 / (by_group**2).sum())
    hits = round(accuracy * trials, 6)
    low, high = wilson_interval(floor(hits), trials)[0], wilson_interval(ceil(hits), trials)[1]
    return {"accuracy": accuracy, "low": low, "high": high}
