"""Identity, context and norms by state, and what sums them up for each context."""

import math
import random
from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from lenstap.probes import formulas
from lenstap.probes.baseline import Baseline
from lenstap.probes.formulas import unit
from lenstap.probes.separations import number_labels
from lenstap.readers.contexts import Contexts, RatedPair
from lenstap.studies.drift.trajectories import Trajectories, labelled_words

#: However many words share `max_pairs`, each may have those of six contexts.
_PAIRS_FOR_ANY_WORD = 15
_PAIRS_AT_ONCE = 4096


def context_with_other_senses(contexts: Contexts, vectors: Tensor) -> Tensor:
    """For [n, d] vectors, each context's mean cosine with its word's contexts of other senses.

    Without a sense, or a second one, it is the mean with all the word's other contexts.
    """
    means = torch.empty(len(vectors), dtype=torch.float64)
    labelled = {word: (indices, senses) for word, indices, senses in labelled_words(contexts)}
    for word, members in contexts.by_word().items():
        indices, senses = labelled.get(word, ([], []))
        if len(indices) < len(members):
            means[members] = formulas.context_with_others(vectors[members])
        if indices:
            sense = number_labels("senses", senses, len(senses))
            means[indices] = formulas.context_with_others(vectors[indices], sense)
    return means


def context_curves(paths: Trajectories, baseline: Baseline) -> dict[str, Tensor]:
    """Each context's identity, context and norm, as [states, n]."""
    raw, z_scored = torch.empty(2, *paths.states.shape[:2], dtype=torch.float64)
    for state, vectors in enumerate(paths.states):
        raw[state] = context_with_other_senses(paths.contexts, vectors)
        z_scored[state] = context_with_other_senses(
            paths.contexts, baseline.z_scored(state, vectors)
        )
    return {
        "identity": torch.stack(
            [formulas.identity(state.double(), paths.embedding) for state in paths.states]
        ),
        **_context_columns(raw, z_scored, baseline),
        "norm": torch.stack([state.norm(dim=-1).double() for state in paths.states]),
    }


def summary_table(paths: Trajectories, curves: dict[str, Tensor], threshold: float) -> pd.DataFrame:
    identity, states = curves["identity"], formulas.state_column
    phases = formulas.three_phases(curves["context"])
    table = paths.labels()
    table["half_life"] = states(formulas.half_life(identity, threshold))
    for form in ("", "_adjusted", "_z_scored"):
        dominance = formulas.context_dominance(curves[f"context{form}"], identity)
        table[f"context_dominance{form}"] = states(dominance)
    return table.assign(
        final_identity=identity[-1].numpy(),
        lowest_context_state=states(
            torch.where(phases.lowest.isnan(), formulas.NEVER, phases.lowest_state)
        ),
        lowest_context=phases.lowest.numpy(),
        context_recovery=phases.recovery.numpy(),
        position=[target.last for target in paths.targets],
        n_tokens=[target.last - target.first + 1 for target in paths.targets],
        text=[context.text for context in paths.contexts],
    )


def norms_table(identity: pd.DataFrame) -> pd.DataFrame:
    groups = identity.groupby(["word", "sense", "state", "site"], sort=False, dropna=False)
    return groups["norm"].agg(norm="mean", std="std", n="size").reset_index()


def choose_pairs(contexts: Contexts, max_pairs: int, seed: int) -> tuple[Sequence[RatedPair], int]:
    """A data set's own pairs, or each word's: all, or a sample. Also how many there are."""
    if contexts.pairs:
        return contexts.pairs, len(contexts.pairs)
    words = [indices for indices in contexts.by_word().values() if len(indices) > 1]
    counts = [len(indices) * (len(indices) - 1) // 2 for indices in words]
    pairs, generator, total = [], random.Random(seed), sum(counts)
    for indices, count in zip(words, counts, strict=True):
        quota = count if total <= max_pairs else max_pairs // len(words)
        numbers = generator.sample(range(count), min(count, max(quota, _PAIRS_FOR_ANY_WORD)))
        pairs += [RatedPair(indices[a], indices[b]) for a, b in sorted(map(_nth_pair, numbers))]
    return pairs, total


def pair_curves(
    paths: Trajectories, pairs: Sequence[RatedPair], baseline: Baseline
) -> dict[str, Tensor]:
    """Each pair's raw, adjusted and z-scored context, as [states, pairs]."""
    raw, z_scored = torch.empty(2, paths.n_states, len(pairs), dtype=torch.float64)
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        ends = torch.tensor([(pair.a, pair.b) for pair in pairs[part]]).T
        for state, vectors in enumerate(paths.states):
            raw[state, part] = formulas.context(*vectors[ends].double())
            z_scored[state, part] = formulas.context(*baseline.z_scored(state, vectors[ends]))
    return _context_columns(raw, z_scored, baseline)


def pair_labels(contexts: Contexts, pairs: Sequence[RatedPair]) -> pd.DataFrame:
    rows = []
    for pair in pairs:
        a, b = contexts[pair.a], contexts[pair.b]
        labelled = a.sense == b.sense if a.sense and b.sense else None
        rows.append((a.id, b.id, a.lemma, labelled if pair.same is None else pair.same))
    table = pd.DataFrame(rows, columns=["id_a", "id_b", "word", "same_sense"])
    return table.astype({"same_sense": "boolean"})


def _context_columns(raw: Tensor, z_scored: Tensor, baseline: Baseline) -> dict[str, Tensor]:
    # Equal states must tie at exactly 1, or rounding would rank them.
    raw, z_scored = raw.round(decimals=12), z_scored.round(decimals=12)
    adjusted = formulas.anisotropy_adjusted(raw, baseline.anisotropy[:, None])
    return {"context": raw, "context_adjusted": adjusted, "context_z_scored": z_scored}


def _nth_pair(number: int) -> tuple[int, int]:
    """Pairs in the order (0, 1), (0, 2), (1, 2), (0, 3), ..., without listing them."""
    b = (1 + math.isqrt(1 + 8 * number)) // 2
    return number - b * (b - 1) // 2, b


def projection_table(paths: Trajectories, indices: Sequence[int]) -> pd.DataFrame | None:
    """Principal components of unit states, fitted on all states at once and without the senses.

    `x` and `y` show the whole path, most of which all contexts share. `apart_x` and `apart_y`
    show what is left after taking away each state's mean, which is how contexts differ.
    """
    tables = []
    for members in paths.contexts.subset(indices).by_word().values():
        chosen = [indices[member] for member in members]
        if len(chosen) > 1:
            units = unit(paths.states[:, chosen])
            x, y, kept = _plane(units - units.mean((0, 1)))
            apart_x, apart_y, apart_kept = _plane(units - units.mean(1, keepdim=True))
            table = paths.by_state(paths.labels(chosen), x=x, y=y, apart_x=apart_x, apart_y=apart_y)
            tables.append(table.assign(variance_shown=kept, apart_variance_shown=apart_kept))
    return pd.concat(tables, ignore_index=True) if tables else None


def _plane(centred: Tensor) -> tuple[Tensor, Tensor, float]:
    """[states, n, d] to two [states, n], and the share of the variance that they hold."""
    points = centred.flatten(0, 1)
    few = len(points) < points.shape[1]
    variances, axes = torch.linalg.eigh(points @ points.T if few else points.T @ points)
    top = axes[:, [-1, -2]]
    plane = top * variances[[-1, -2]].clamp(min=0).sqrt() if few else points @ top
    # An axis's sign is arbitrary; let each run the way that the paths go.
    plane = plane.unflatten(0, centred.shape[:2])
    plane = plane * torch.where(plane[-2, 0] >= plane[0, 0], 1, -1)
    return plane[..., 0], plane[..., 1], float(variances[-2:].sum() / variances.sum())
