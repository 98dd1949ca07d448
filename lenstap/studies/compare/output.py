"""How two checkpoints' predictions of the next token differ, from sums over the rows."""

import math

import numpy as np
import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.core.statistics import jackknife_interval
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.studies.sources import TokenStates

_BYTES_PER_LOGIT = 48
# The tokens of a row are not independent, so whole rows are dealt into this many parts.
_PARTS = 50


class OutputChange:
    """Each model's loss, and the KL from the first to the second, in nats for a token."""

    def __init__(self, a: Anatomy, b: Anatomy, budget_bytes: int) -> None:
        self._heads, self._final = [_head(a), _head(b)], a.n_states - 1
        widest = max(len(head.weight) for head in self._heads)
        self._at_once = max(1, budget_bytes // (_BYTES_PER_LOGIT * widest))
        #: For each part: its tokens, both losses and the KL.
        self._sums, self._n_rows = torch.zeros(_PARTS, 4, dtype=torch.float64), 0

    def add(self, a: TokenStates, b: TokenStates) -> None:
        """From whole rows."""
        row = self._n_rows + (a.position == 0).cumsum(0)
        self._n_rows = int(row[-1])
        followed = (a.position[1:] > 0).nonzero()[:, 0]
        for at in followed.split(self._at_once) if len(followed) else ():
            self._sums.index_add_(0, row[at] % _PARTS, self._scores(a, b, at).cpu())

    def measures(self) -> dict[str, float]:
        parts = self._sums[self._sums[:, 0] > 0]
        whole = parts.sum(0)
        _, loss_a, loss_b, kl = (whole / whole[0]).tolist()
        change, bounds = loss_b - loss_a, [math.nan, math.nan]
        if len(parts) > 1:
            n, first, second, _ = (whole - parts).T.numpy()
            bounds = list(map(float, jackknife_interval(np.array(change), (second - first) / n)))
        found = {"loss_a": loss_a, "loss_b": loss_b, "difference": change}
        return found | {"low": bounds[0], "high": bounds[1], "kl": kl, "n": int(whole[0])}

    def _scores(self, a: TokenStates, b: TokenStates, at: Tensor) -> Tensor:
        """[n, 4]: 1, both losses and the KL."""
        finals = (side.states[self._final] for side in (a, b))
        first, second = (
            head.logits(final[to_device(at, final.device)]).double().log_softmax(-1)
            for head, final in zip(self._heads, finals, strict=True)
        )
        second, target = second.to(first.device), to_device(a.token_id[at + 1, None], first.device)
        # The second may know more tokens, to which the first gives no weight. Fewer make it inf.
        shared = torch.nn.functional.pad(
            second, (0, first.shape[1] - second.shape[1]), value=-torch.inf
        )
        kl = (first - shared).mul_(first.exp()).masked_fill_(first == -torch.inf, 0).sum(-1)
        losses = (-log_p.gather(1, target)[:, 0] for log_p in (first, second))
        return torch.stack([torch.ones_like(kl), *losses, kl], 1)


def _head(anatomy: Anatomy) -> Unembedding:
    if anatomy.predicts != "next":
        raise InputError(f"{anatomy.name} does not predict the next token")
    with evaluating(anatomy):
        return Unembedding.of(anatomy)
