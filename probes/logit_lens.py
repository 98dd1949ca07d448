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
    columns = torch.empty(len(Lens._fields), *states.shape[:2], dtype=torch.float64)
    for number, state in enumerate(states[:-1]):
        if norm is not None:
            state = norm.forward(state[None].to(device, anatomy.dtype))[0]
        columns[:, number] = _read(head.logits(state).log_softmax(-1), output, weights, answer)
    columns[:, -1] = _read(output, output, weights, answer)
    token_id, probability, entropy, kl, output_rank = columns
    return Lens(token_id.long(), probability, entropy, kl, output_rank.long())


def _read(log_p: Tensor, output: Tensor, weights: Tensor, answer: Tensor) -> Tensor:
    best, token_id = log_p.max(-1)
    entropy = -log_p.exp().mul_(log_p).sum(-1)
    kl = (output - log_p).mul_(weights).sum(-1).clamp(min=0)
    rank = 1 + (log_p > log_p.gather(1, answer)).count_nonzero(-1)
    return torch.stack(
        [column.cpu().double() for column in (token_id, best.exp(), entropy, kl, rank)]
    )
