"""How much of its own embedding each token keeps."""

from collections.abc import Iterator

import torch

from lenstap.probes.probe import Probe, Row, Totals
from lenstap.probes.tokens import Tokens


class Identity(Probe):
    """The mean and spread, over tokens, of the cosine between a state and the token's embedding."""

    columns = ("identity", "std", "n")

    def __init__(self) -> None:
        super().__init__()

    def measure(self, tokens: Tokens) -> Totals:
        cosine = tokens.identity * tokens.keep
        return {"sums": torch.stack([tokens.keep.double(), cosine, cosine.square()]).sum(1)}

    def summarise(self, state: int, totals: Totals) -> Iterator[Row]:
        n, total, squares = totals["sums"]
        variance = (squares / n - (total / n).square()).clamp(min=0)
        if n:
            yield {"identity": total / n, "std": variance.sqrt(), "n": int(n)}
