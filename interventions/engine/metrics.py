"""What a sweep reads from the last token's logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.interventions.engine.edits import Outputs

#: float32 logits [n, vocabulary] and the pair that each row belongs to [n], to values [n].
UserMetric = Callable[[Tensor, Tensor], Tensor]
#: Outputs and their prompts' places in a chunk, to values.
Readout = Callable[[Outputs, Tensor], Tensor]


def logit_difference(outputs: Outputs, answers: Tensor) -> Tensor:
    logits = outputs.logits_of(answers)
    return logits[:, 0] - logits[:, 1]


class Divergence:
    """KL(reference ‖ other), in nats, from each of some reference distributions."""

    def __init__(self, reference_logits: Tensor) -> None:
        self._log_p = reference_logits.log_softmax(-1)
        self._p = self._log_p.exp()

    def __call__(self, logits: Tensor, reference: Tensor) -> Tensor:
        reference = reference.to(logits.device)
        difference = self._log_p.index_select(0, reference).sub_(logits.log_softmax(-1))
        return difference.mul_(self._p.index_select(0, reference)).sum(-1)


def readout(
    metric: str | UserMetric, pairs: Tensor, answers: Tensor | None, clean: Outputs
) -> Readout:
    """The metric for one chunk, whose prompts are the given pairs."""
    if callable(metric):
        return lambda outputs, prompt: call_metric(metric, outputs.logits(), pairs[prompt])
    if answers is not None:
        return lambda outputs, prompt: logit_difference(outputs, answers[pairs[prompt]])
    divergence = Divergence(clean.logits())
    return lambda outputs, prompt: divergence(outputs.logits(), prompt)


def call_metric(metric: UserMetric, logits: Tensor, pair: Tensor) -> Tensor:
    values = metric(logits, pair.to(logits.device))
    if not isinstance(values, Tensor) or values.shape != (len(logits),):
        got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"metric(logits, pair) must return one value for each of its {len(logits)} rows; "
            f"got {got}"
        )
    return values.to(torch.float32)
