"""What is read from the logits of a run. Every readout is differentiable."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.utils.checkpoint import checkpoint

from lenstap.core import ranks
from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, warn
from lenstap.interventions.engine.edits import Outputs

#: float32 logits [n, vocabulary] and the pair that each row belongs to [n], to values [n].
UserMetric = Callable[[Tensor, Tensor], Tensor]
#: Outputs and their prompts' places in a chunk, to values.
Readout = Callable[[Outputs, Tensor], Tensor]

_NO_GRADIENT = (
    "this method needs the metric's gradient, and it has none, as after argmax, a comparison, "
    "detach or numpy; use a smooth metric, or exact patches"
)


def answer_score(
    outputs: Outputs, token_ids: Tensor, weights: Tensor, *, in_logs: bool, sigmoid: bool = False
) -> Tensor:
    """The weighted sum of some answers' probabilities, or of their logarithms.

    `token_ids` is [n, tail, answers], with -1 where nothing is read; `weights` is [n, answers].
    With `sigmoid`, each class has a probability of its own.
    """
    if in_logs and token_ids.shape[1] == 1:
        # The weights sum to zero, so the softmax's normaliser cancels: no vocabulary is needed.
        scores = outputs.logits_of(token_ids[:, 0].clamp_min(0))
    else:
        rows = outputs.rows.reshape(*token_ids.shape[:2], -1)

        def log_p_of(rows: Tensor, token_ids: Tensor) -> Tensor:
            logits = replace(outputs, rows=rows).logits()
            log_p = logsigmoid(logits) if sigmoid else logits.log_softmax(-1)
            token_ids = to_device(token_ids, log_p.device)
            return log_p.gather(2, token_ids.clamp_min(0)).where(token_ids >= 0, 0).sum(1)

        # A long answer is read a stretch at a time, and autograd must not keep them all.
        stretch = max(1, (outputs.most_tokens or rows.shape[:2].numel()) // max(len(rows), 1))
        recomputes = rows.requires_grad and stretch < rows.shape[1]
        read = partial(checkpoint, log_p_of, use_reentrant=False) if recomputes else log_p_of
        pieces = map(read, rows.split(stretch, 1), token_ids.split(stretch, 1))
        scores = torch.stack(list(pieces)).sum(0)
    return ((scores if in_logs else scores.exp()) * to_device(weights, scores.device)).sum(-1)


class Divergence:
    """KL(reference ‖ other), in nats, from each of some reference distributions.

    With `sigmoid`, each class is a yes or no of its own, and their divergences are summed.
    """

    def __init__(self, reference_logits: Tensor, *, sigmoid: bool = False) -> None:
        self._sigmoid = sigmoid
        self._log_p = self._log_probabilities(reference_logits.detach())
        self._p = self._log_p.exp()

    def __call__(self, logits: Tensor, reference: Tensor) -> Tensor:
        reference = to_device(reference, logits.device)
        log_q, p = self._log_probabilities(logits), self._p.index_select(0, reference)
        terms = self._log_p.index_select(0, reference).sub_(log_q).mul_(p)
        # q − p sums to zero, but cancels the softmaxes' rounding, which would swamp a small KL.
        return terms.sub_(p).add_(log_q.detach().exp()).sum(-1)

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        if self._sigmoid:
            return logsigmoid(torch.cat([logits, -logits], dim=-1))
        return logits.log_softmax(-1)


def call_metric(metric: UserMetric, logits: Tensor, pair: Tensor) -> Tensor:
    pair = to_device(pair, logits.device)
    with ranks.company.get().jointly("the metric"):
        try:
            values = metric(logits, pair)
        except RuntimeError as error:
            if not logits.requires_grad:
                raise
            metric(logits.detach(), pair)  # If it fails here too, the gradient is not the cause.
            raise InputError(_NO_GRADIENT) from error
    if not isinstance(values, Tensor) or values.shape != (len(logits),):
        got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"metric(logits, pair) must return one value for each of its {len(logits)} rows; "
            f"got {got}"
        )
    if logits.requires_grad:
        _require_gradient(values, logits)
    return values.to(torch.float32)


def _require_gradient(values: Tensor, logits: Tensor) -> None:
    try:
        (slope,) = torch.autograd.grad(values.sum(), logits, retain_graph=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(_NO_GRADIENT) from error
    if not slope.any():  # No error, since a smooth metric may be flat on some prompts.
        warn(
            "The metric's gradient is zero on a whole batch of prompts, as after sign or round, "
            "so their estimates are zero. Use a smooth metric, or exact patches."
        )
