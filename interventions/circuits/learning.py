"""One ranking of all edges, learned so that its top keeps the model's output at every size.

Training one ranking at random sizes is the idea of Matryoshka attribution (arXiv:2609.25518).
The loss is the KL divergence from the whole model. A task's own metric is never trained on, since
a search can make a circuit give any answer.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import LenstapError
from lenstap.core.statistics import Array
from lenstap.interventions.circuits.chunks import PairRuns
from lenstap.interventions.circuits.graph import Edges
from lenstap.interventions.circuits.rewiring import Rewiring
from lenstap.interventions.circuits.scoring import Scorer

# An edge's logit starts at this multiple of the logarithm of its estimate.
_SHARPNESS = 3
# As a share of the largest estimate. An estimate of 0 would have no logarithm.
_LEAST_ESTIMATE = 1e-9
_FEWEST_EDGES = 20
_RATE, _MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.1, 0.9, 0.999, 1e-8
_STEPS_BETWEEN_SAVES = 50
_BISECTIONS = 24


def learned_scores(
    scorer: Scorer, edges: Edges, estimate: Array, pairs: Sequence[int], steps: int, seed: int
) -> Array:
    """A positive score for each edge, which starts at the size of its estimate."""
    size = np.abs(estimate)
    start = _SHARPNESS * np.log(size.clip((size.max() or 1) * _LEAST_ESTIMATE))
    state = torch.zeros(3, len(edges), dtype=torch.float32)
    state[0] = torch.from_numpy(start)
    learner = _Learner(scorer, edges, pairs, seed)
    experiment = [scorer.task.signature(), "learned", list(pairs), seed]
    for first in range(0, steps, _STEPS_BETWEEN_SAVES):
        unit = first, min(first + _STEPS_BETWEEN_SAVES, steps)
        label = f"learning, from step {first} of {steps}"
        advance = partial(learner.advance, state)
        (state,) = scorer.journal.map(advance, [unit], experiment=experiment, label=label)
    return (state[0].double() / _SHARPNESS).exp().numpy()


def soft_top(logits: Tensor, size: float) -> Tensor:
    """sigmoid(logits − t), with t such that it sums to `size`. The gradient passes through t."""
    fixed, margin = logits.detach(), math.log(len(logits))
    low, high = fixed.min() - margin, fixed.max() + margin
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        too_many = (fixed - middle).sigmoid().sum() > size
        low, high = middle.where(too_many, low), high.where(too_many, middle)
    # To keep the sum, t moves by the mean of the logits' moves, weighted by the sigmoid's slopes.
    slope = (fixed - low).sigmoid() * (low - fixed).sigmoid()
    return (logits - low - (slope * (logits - fixed)).sum() / slope.sum()).sigmoid()


class _Learner:
    def __init__(self, scorer: Scorer, edges: Edges, pairs: Sequence[int], seed: int) -> None:
        self._wiring, self._task = wiring, task = scorer.wiring, scorer.task
        self._rewiring, self._pairs, self._seed = Rewiring(wiring, edges), pairs, seed
        self._recorded: dict[int, PairRuns] = {}
        anatomy = task.anatomy
        # Half of the budget keeps pairs' runs: the sites, keys, values and clean distribution.
        vectors = len(wiring.sites) + 2 * anatomy.n_layers + 1
        token_bytes = vectors * anatomy.d_model * anatomy.dtype.itemsize
        read_bytes = 4 * 4 * anatomy.vocab_size * task.tail
        total = sum(len(task.clean[run]) * token_bytes + read_bytes for run in task.runs_of(pairs))
        self._room = 2 * wiring.engine.how_many(total // len(pairs)) - 1

    def advance(self, state: Tensor, steps: tuple[int, int]) -> Tensor:
        """Adam's steps, on the logits and its two running means [3, edges].

        torch's own optimizer would fire the hooks that a user has on every optimizer.
        """
        state = to_device(state, self._task.anatomy.device).clone()
        logits, mean, square = state
        for step in range(*steps):
            slope = self._gradient(logits, *self._draw(step, len(logits)))
            mean.lerp_(slope, 1 - _MEAN_DECAY)
            square.lerp_(slope.square(), 1 - _SQUARE_DECAY)
            spread = (square / (1 - _SQUARE_DECAY ** (step + 1))).sqrt() + _EPSILON
            logits -= _RATE / (1 - _MEAN_DECAY ** (step + 1)) * mean / spread
        if not state.isfinite().all():
            raise LenstapError(
                "the search's gradients are not finite; if they overflow, use float32"
            )
        return state

    def _draw(self, step: int, n_edges: int) -> tuple[int, float]:
        """A pair, each in turn, and a size that is log-uniform up to half of the edges."""
        epoch, turn = divmod(step, len(self._pairs))
        generator = np.random.default_rng([self._seed, epoch])
        order, shares = generator.permutation(self._pairs), generator.random(len(self._pairs))
        fewest = min(_FEWEST_EDGES, n_edges / 8)
        return int(order[turn]), float(fewest * (n_edges / 2 / fewest) ** shares[turn])

    def _gradient(self, logits: Tensor, pair: int, size: float) -> Tensor:
        chunk = self._recorded.get(pair)
        if chunk is None:
            chunk = PairRuns.of(self._wiring, self._task, [pair], clean_writes=False)
            if len(self._recorded) < self._room:
                self._recorded[pair] = chunk
        if not len(chunk.live[0]):
            return torch.zeros_like(logits)
        with torch.enable_grad():
            logits = logits.clone().requires_grad_()
            outputs = self._rewiring.run(chunk, soft_top(logits, size))
            return torch.autograd.grad(chunk.divergence(outputs).sum(), logits)[0]
