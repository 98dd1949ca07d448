"""How much of its own embedding each token keeps."""

from collections.abc import Iterator

import torch

from lenstap.probes.probe import Probe, Row
from lenstap.probes.stacking import Place
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals


class Identity(Probe, stackable=True):
    """The mean and spread, over tokens, of the cosine between a state and the token's embedding."""

    columns = ("identity", "std", "n")
    bytes_per_number = 8

    def __init__(self) -> None:
        super().__init__()

    def measure(self, tokens: Tokens) -> Totals:
        cosine = tokens.identity if tokens.has_sinks else tokens.identity * tokens.keep
        return {"sums": torch.stack([tokens.keep.double(), cosine, cosine.square()], -2).sum(-1)}

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        n, total, squares = totals["sums"]
        variance = (squares / n - (total / n).square()).clamp(min=0)
        if n:
            yield {"identity": total / n, "std": variance.sqrt(), "n": int(n)}
