"""The logit lens: what the model would predict if it stopped at each state."""

from typing import NamedTuple

import torch
from torch import Tensor

from lenstap.instrument.anatomy import Anatomy
from lenstap.instrument.head import Head


class Lens(NamedTuple):
    """Each [states, n]."""

    token_id: Tensor
    probability: Tensor
    #: In nats, as is `kl`, the divergence KL(the model's output || this state's prediction).
    entropy: Tensor
    kl: Tensor
    #: Where the model's own top token stands in this state's prediction, from 1.
    output_rank: Tensor


def logit_lens(anatomy: Anatomy, states: Tensor) -> Lens:
    """For [L + 2, n, d] states. Each is normalised by its own scale, and the last not again."""
    head, norm = Head.of(anatomy), anatomy.final_norm
    device = head.weight.device
    output = head.logits(states[-1]).log_softmax(-1)
    answer, weights = output.argmax(-1, keepdim=True), output.exp()
    rows = []
    for state in states[:-1]:
        if norm is not None:
            state = norm.forward(state[None].to(device, anatomy.dtype))[0]
        rows.append(_read(head.logits(state).log_softmax(-1), output, weights, answer))
    rows.append(_read(output, output, weights, answer))
    return Lens(*(torch.stack(column).cpu() for column in zip(*rows, strict=True)))


def _read(log_p: Tensor, output: Tensor, weights: Tensor, answer: Tensor) -> tuple[Tensor, ...]:
    best, token_id = log_p.max(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)
    kl = (weights * (output - log_p)).sum(-1).clamp(min=0)
    return token_id, best.exp(), entropy, kl, 1 + (log_p > log_p.gather(1, answer)).sum(-1)
