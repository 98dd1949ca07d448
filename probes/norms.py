"""The length of the residual stream, with its attention sinks set apart."""

from collections.abc import Iterator

import torch

from lenstap.probes.probe import Probe, Row
from lenstap.probes.stacking import Place
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals


class Norms(Probe, stackable=True):
    """Mean Euclidean norm: of all tokens, of those that are no sink, and of the sinks.

    `n_later_sinks` counts the sinks that are not at position 0.
    """

    columns = ("norm", "without_sinks", "sink_norm", "n", "n_sinks", "n_later_sinks")
    takes_sites = True

    def __init__(self) -> None:
        super().__init__()

    def measure(self, tokens: Tokens) -> Totals:
        keep, sink = tokens.keep, tokens.sink
        among = torch.stack([keep, keep & ~sink, sink, sink & (tokens.position != 0)], -2).double()
        return {"n": among.sum(-1), "sum": (among @ tokens.norm[..., None])[..., 0]}

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        means, (n, _, n_sinks, n_later) = totals["sum"] / totals["n"], totals["n"].long()
        if n:
            yield dict(zip(self.columns, (*means[:3], n, n_sinks, n_later), strict=True))
