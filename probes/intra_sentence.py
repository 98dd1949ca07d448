"""How alike the tokens of one sequence are."""

from collections.abc import Iterator

import torch

from lenstap.probes.formulas import intra_sentence_similarity, mean_pairwise_cosine
from lenstap.probes.probe import Probe, Row, Totals
from lenstap.probes.tokens import Tokens


class IntraSentence(Probe):
    """Ethayarajh's intra-sentence similarity, averaged over sequences of two tokens or more.

    `minus_baseline` subtracts the anisotropy of the same stream.
    """

    columns = ("intra_sentence", "minus_baseline", "n_sequences")

    def __init__(self) -> None:
        super().__init__()

    def measure(self, tokens: Tokens) -> Totals:
        n, vector_sum, unit_sum = tokens.sums_by_sequence()
        similarity = torch.where(n > 1, intra_sentence_similarity(vector_sum, unit_sum, n), 0)
        return {
            "sum": similarity.sum(),
            "n_sequences": (n > 1).sum(),
            "n": n.sum(),
            "unit_sum": unit_sum.sum(0),
        }

    def summarise(self, state: int, totals: Totals) -> Iterator[Row]:
        if n_sequences := totals["n_sequences"]:
            mean = totals["sum"] / n_sequences
            baseline = mean_pairwise_cosine(totals["unit_sum"], totals["n"])
            yield dict(zip(self.columns, (mean, mean - baseline, n_sequences), strict=True))
