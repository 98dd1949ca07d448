"""How much of a word's occurrences one fixed vector could stand for."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lenstap.core.errors import require_count
from lenstap.probes.formulas import maximum_explainable_variance
from lenstap.probes.probe import Row
from lenstap.probes.sampling import NO_KEY, merge_sample, new_sample, offer, sampled, token_keys
from lenstap.probes.stacking import Place, Places
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals
from lenstap.probes.words import Admission, WordProbe

# The baseline's pool holds this many samples of a word's size.
_BASELINE_DRAWS = 16


class ExplainableVariance(WordProbe, stackable=True):
    """Ethayarajh's maximum explainable variance, averaged over words.

    Each word keeps a seeded sample of `max_occurrences`. The measure falls as a sample grows, so
    the baseline that `minus_baseline` subtracts is that of equally many random tokens.
    """

    columns = ("explainable_variance", "minus_baseline", "n_words")
    takes_sites = True

    def __init__(
        self,
        *,
        min_occurrences: int = 5,
        max_occurrences: int = 20,
        max_words: int = 128,
        seed: int = 0,
    ) -> None:
        require_count("min_occurrences", min_occurrences, least=2)
        require_count("max_occurrences", max_occurrences, least=min_occurrences)
        self._least, self._most = min_occurrences, int(max_occurrences)
        super().__init__(max_words=max_words, seed=seed, max_occurrences=self._most)

    def new_tables(self, tokens: Tokens) -> Totals:
        occurrences = new_sample("occurrences", self._max_words, self._most, tokens.hidden)
        return occurrences | new_sample("pool", 1, _BASELINE_DRAWS * self._most, tokens.hidden)

    def clear(self, totals: Totals, slots: Tensor) -> None:
        totals["occurrences_keys"].index_fill_(-2, slots, NO_KEY)

    def add(self, state: Places, totals: Totals, step: Admission, tokens: Tokens) -> None:
        key = token_keys(tokens, self._seed)
        offer(totals, "occurrences", step.slot, key, tokens)
        offer(totals, "pool", torch.zeros_like(step.slot), key, tokens)

    def add_totals(self, totals: Totals, slot: Tensor, theirs: Totals) -> None:
        merge_sample(totals, theirs, "occurrences", slot)
        merge_sample(totals, theirs, "pool", slot.new_zeros(1))

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        sizes = (totals["occurrences_keys"][:-1] != NO_KEY).sum(1)
        slots = (sizes >= self._least).nonzero()[:, 0].tolist()
        words = [sampled(totals, "occurrences", slot) for slot in slots]
        if not words:
            return
        pool = sampled(totals, "pool")
        baselines = {n: _of_random_tokens(pool, n) for n in set(map(len, words))}
        raw = torch.stack([maximum_explainable_variance(word) for word in words]).mean()
        baseline = torch.stack([baselines[len(word)] for word in words]).mean()
        yield {"explainable_variance": raw, "minus_baseline": raw - baseline, "n_words": len(words)}


def _of_random_tokens(pool: Tensor, n: int) -> Tensor:
    return maximum_explainable_variance(pool[: len(pool) // n * n].unflatten(0, (-1, n))).mean()
