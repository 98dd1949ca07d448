"""How alike the tokens of one sequence are."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lenstap.probes.formulas import intra_sentence_similarity, mean_pairwise_cosine
from lenstap.probes.probe import Probe, Row
from lenstap.probes.stacking import Place
from lenstap.probes.tokens import Tokens, sums_by
from lenstap.probes.totals import Totals


class IntraSentence(Probe, stackable=True):
    """Ethayarajh's intra-sentence similarity, averaged over sequences of two tokens or more.

    `minus_baseline` subtracts the anisotropy of the same stream.
    """

    columns = ("intra_sentence", "minus_baseline", "n_sequences")
    takes_sites = True

    def __init__(self) -> None:
        super().__init__()

    def measure(self, tokens: Tokens) -> Totals:
        row, spare = tokens.once("sequences", lambda: _number_sequences(tokens))
        directed = tokens.directed
        row = torch.where(directed, row, spare)
        n, vector_sum, unit_sum = (
            sums_by(row, values, spare + 1)[..., :spare, :]
            for values in (directed.double()[..., None], tokens.vectors, tokens.unit)
        )
        counted = n[..., 0] > 1
        similarity = intra_sentence_similarity(vector_sum, unit_sum, n[..., 0])
        sums = {
            "sum": torch.where(counted, similarity, 0.0).sum(-1),
            "n_sequences": counted.sum(-1),
        }
        return sums | tokens.direction_sums()

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        if n_sequences := totals["n_sequences"]:
            mean = totals["sum"] / n_sequences
            baseline = mean_pairwise_cosine(totals["unit_sum"], totals["n"])
            yield dict(zip(self.columns, (mean, mean - baseline, n_sequences), strict=True))


def _number_sequences(tokens: Tokens) -> tuple[Tensor, int]:
    """Each token's sequence among those of several slots, and the number that the others get.

    Where counting them would wait, there is room for as many as there could be.
    """
    sequence = tokens.sequence
    starts = sequence.diff(prepend=sequence[:1] - 1, append=sequence[-1:] + 1) != 0
    alone = starts[:-1] & starts[1:]
    count = (starts[:-1] & ~alone).cumsum(0)
    spare = int(count[-1]) if tokens.can_count else len(sequence) // 2
    return torch.where(alone, spare, count - 1), spare
