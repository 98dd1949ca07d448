"""Where the intents separate, read at the token from which both interfaces start to answer."""

import random
from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lenstap.core.statistics import wilson_interval
from lenstap.instrument.model.sites import state_sites
from lenstap.probes.separations import number_labels
from lenstap.probes.significance import separation_with_interval
from lenstap.studies.decisions.local import LocalModel
from lenstap.studies.decisions.questions import Questions
from lenstap.studies.decisions.task import Message

FOLDS = 5
#: Their states are held in memory, so more messages than this are sampled.
MOST_MESSAGES = 1000


def readout_by_state(
    local: LocalModel,
    questions: Questions,
    messages: Sequence[Message],
    batch_size: int,
    seed: int,
    progress: bool,
) -> pd.DataFrame:
    """How well each state tells the labels apart, at the prompt's last token.

    A message that is repeated counts once, or it could be fitted on its own copy.
    """
    distinct = list({tokens: index for index, tokens in enumerate(questions.tokens)}.values())
    chosen = set(random.Random(seed).sample(distinct, min(len(distinct), MOST_MESSAGES)))
    batches = [[i for i in batch if i in chosen] for batch in local.batches("readout", batch_size)]
    anatomy, batches = local.runner.anatomy, list(filter(None, batches))
    parts = [
        local.runner.last_states([questions.tokens[index] for index in batch])
        for batch in tqdm(batches, "readout", disable=not progress, leave=False)
    ]
    # Back in the order of the input, so that the folds do not depend on the batches.
    order = torch.tensor([index for batch in batches for index in batch]).argsort()
    vectors = torch.cat(parts, 1)[:, order]
    used = [messages[index] for index in sorted(chosen)]
    groups = [(m.group, None if m.group else m.id) for m in used]
    table = held_out_readout(vectors, [m.label for m in used], groups, seed=seed)
    table.insert(1, "site", state_sites(anatomy.n_layers))
    return table


def held_out_readout(
    vectors: Tensor, labels: Sequence[str], groups: Sequence[object], *, seed: int
) -> pd.DataFrame:
    """Cosine separation and nearest-mean accuracy at each state of [states, n, d] vectors."""
    n = len(labels)
    truth, fold = number_labels("labels", labels, n), _folds(labels, groups, seed)
    right = torch.zeros(len(vectors), dtype=torch.long)
    for held_out in (fold == number for number in fold.unique() if (fold != number).any()):
        for state, points in enumerate(vectors):
            guess = nearest_mean(points[~held_out], truth[~held_out], points[held_out])
            right[state] += (guess == truth[held_out]).sum()
    gaps = separation_with_interval(vectors, labels, groups, seed=seed)
    table = gaps[["state", "separation", "low", "high", "p"]].rename(
        columns={name: f"separation_{name}" for name in ("low", "high", "p")}
    )
    low, high = zip(*(wilson_interval(count, n) for count in right.tolist()), strict=True)
    return table.assign(n=n, accuracy=right.numpy() / n, accuracy_low=low, accuracy_high=high)


def nearest_mean(fitting: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Give each query the label whose mean is nearest.

    Dimensions are standardised on `fitting`, so that a few large ones cannot decide alone.
    """
    fitting, queries, classes = fitting.double(), queries.double(), labels.unique()
    centre, spread = fitting.mean(0), fitting.std(0, correction=0)
    # A dimension that varies only by rounding says nothing.
    scale = torch.where(spread > 1e-5 * fitting.square().mean().sqrt(), 1 / spread, 0)
    means = torch.stack([fitting[labels == label].mean(0) for label in classes])
    distances = torch.cdist((queries - centre) * scale, (means - centre) * scale)
    nearest: Tensor = classes[distances.argmin(1)]
    return nearest


def _folds(labels: Sequence[str], groups: Sequence[object], seed: int) -> Tensor:
    """Each message's fold. Groups stay whole, and each fold has its share of every label."""
    label_of = dict(zip(groups, labels, strict=True))
    shuffled = random.Random(seed).sample(list(label_of), len(label_of))
    dealt = sorted(shuffled, key=label_of.__getitem__)
    fold_of = {group: place % FOLDS for place, group in enumerate(dealt)}
    return torch.tensor([fold_of[group] for group in groups])
