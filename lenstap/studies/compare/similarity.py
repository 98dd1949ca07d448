"""How alike two streams of states are, from sums that do not grow with the stream."""

import torch
from torch import Tensor

from lenstap.probes.formulas import context

_MOVED_TOKENS = 10
# A token that is seen less often than this may have moved in one odd context alone.
_FEWEST_OCCURRENCES = 3


class Similarity:
    """One state of two checkpoints, token by token. All sums are in float64."""

    def __init__(self, width: int, n_ids: int, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.float64, device=device)

        #: Of a with a, b with b, and a with b.
        self._products, self._sums = zeros(3, width, width), zeros(2, width)
        #: The count and the summed cosine of each token id. The last is for unknown ids.
        self._by_token = zeros(n_ids + 1, 2)
        self._first_squares = zeros()
        self._shift: Tensor | None = None
        self._differ = torch.zeros((), dtype=torch.bool, device=device)

    @staticmethod
    def bytes_held(width: int, n_ids: int) -> int:
        return 8 * (3 * width**2 + 2 * n_ids)

    def add(self, a: Tensor, b: Tensor, token_id: Tensor, position: Tensor) -> None:
        """States [n, width], and which tokens they are, all on the device of the sums."""
        both = torch.stack([a.double(), b.double()])
        cosine = context(both[0], both[1])
        counted = torch.stack([torch.ones_like(cosine), cosine], dim=1)
        self._by_token.index_add_(0, token_id % len(self._by_token), counted)
        self._differ |= (both[0] != both[1]).any()
        # Sums about a point near the mean lose no digits when the mean is taken off.
        self._shift = both.mean(1, keepdim=True) if self._shift is None else self._shift
        both -= self._shift
        self._sums += both.sum(1)
        for total, (left, right) in zip(self._products, ((0, 0), (1, 1), (0, 1)), strict=True):
            total.addmm_(both[left].T, both[right])
        self._first_squares += (both[0].square().sum(1) * (position == 0)).sum()

    @property
    def n_tokens(self) -> int:
        return int(self._by_token[:, 0].sum())

    @property
    def differ(self) -> bool:
        return bool(self._differ)

    @property
    def first_token_share(self) -> float:
        """About how much of the first checkpoint's variance the texts' first tokens hold."""
        return float(self._first_squares / self._products[0].trace())

    def measures(self) -> dict[str, float]:
        n, (sum_a, sum_b) = self.n_tokens, self._sums
        aa, bb, ab = (
            total - torch.outer(left, right) / n
            for total, left, right in zip(
                self._products, (sum_a, sum_b, sum_a), (sum_a, sum_b, sum_b), strict=True
            )
        )
        return {
            "cosine": float(self._by_token[:, 1].sum() / n),
            "cka": float(ab.square().sum() / (aa.norm() * bb.norm())),
            "effective_rank_a": _effective_rank(aa),
            "effective_rank_b": _effective_rank(bb),
        }

    def moved(self) -> list[dict[str, float]]:
        """The tokens whose mean cosine is lowest."""
        count, total = self._by_token[:-1].cpu().T
        seen = (count >= count.max().clamp(1, _FEWEST_OCCURRENCES)).nonzero()[:, 0]
        lowest = seen[(total / count)[seen].argsort(stable=True)[:_MOVED_TOKENS]]
        return [
            {"token_id": at, "n": int(count[at]), "cosine": float(total[at] / count[at])}
            for at in lowest.tolist()
        ]


def _effective_rank(scatter: Tensor) -> float:
    """exp of the entropy of the centred states' singular values (Roy and Vetterli 2007)."""
    if not scatter.isfinite().all():
        return torch.nan
    squares = torch.linalg.eigvalsh(scatter)
    # The root would magnify rounding in directions that hold nothing.
    singular = squares[squares > squares[-1] * len(squares) * torch.finfo(squares.dtype).eps].sqrt()
    return float(torch.special.entr(singular / singular.sum()).sum().exp()) if len(singular) else 0
