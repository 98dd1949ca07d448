"""How alike unrelated tokens are, and which dimensions make them so."""

from collections.abc import Iterator

import torch

from lenstap.core.errors import require_count
from lenstap.probes.formulas import mean_pairwise_cosine, rogue_shares
from lenstap.probes.probe import Probe, Row
from lenstap.probes.stacking import Place
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals


class Anisotropy(Probe, stackable=True):
    """The mean cosine between distinct tokens: all, without position 0, and without any sink."""

    columns = ("anisotropy", "without_first", "without_sinks", "n", "n_sinks")
    takes_sites = True

    def __init__(self) -> None:
        super().__init__()

    def measure(self, tokens: Tokens) -> Totals:
        n, unit_sums = tokens.counts_by_kind(), tokens.unit_sums_by_kind()
        return {"n": _nested(n[..., None])[..., 0], "unit_sum": _nested(unit_sums)}

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        n = totals["n"]
        values = mean_pairwise_cosine(totals["unit_sum"], n)
        if n[0]:
            yield dict(zip(self.columns, (*values, int(n[0]), int(n[0] - n[2])), strict=True))


class RogueDimensions(Probe, stackable=True):
    """The `top` dimensions of each state by their share of the anisotropy."""

    columns = ("rank", "share", "dimension")
    key_columns = ("rank",)
    takes_sites = True

    def __init__(self, *, top: int = 5) -> None:
        require_count("top", top)
        self._top = top
        super().__init__()

    def measure(self, tokens: Tokens) -> Totals:
        squares = tokens.unit_square_sums_by_kind().sum(-2)
        return tokens.direction_sums() | {"unit_square_sum": squares}

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        if totals["n"] > 1:
            shares = rogue_shares(totals["unit_sum"], totals["unit_square_sum"])
            for rank, dimension in enumerate(shares.argsort(descending=True)[: self._top], 1):
                yield {"rank": rank, "dimension": dimension, "share": shares[dimension]}


def _nested(by_kind: torch.Tensor) -> torch.Tensor:
    """All tokens, those after position 0, and those that are no sink."""
    nested = by_kind.cumsum(-2).flip(-2)
    return nested.expand(*nested.shape[:-2], 3, -1).contiguous()
