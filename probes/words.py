"""What probes that keep something for each word have in common."""

import torch
from torch import Tensor

from lenstap.instrument.errors import require_count
from lenstap.probes.probe import Probe, Totals, moved
from lenstap.probes.sampling import NO_KEY, admit_words, word_keys
from lenstap.probes.tokens import Tokens


class WordProbe(Probe):
    """Follows up to `max_words` token ids: all of them, or beyond that a seeded sample.

    Tables have a row for each word's slot and a spare row, which takes the other tokens.
    """

    def __init__(self, *, max_words: int, seed: int, **settings: object) -> None:
        require_count("max_words", max_words)
        require_count("seed", seed, least=0)
        self._max_words, self._seed = int(max_words), int(seed) % 2**32
        super().__init__(max_words=self._max_words, seed=self._seed, **settings)

    def new_tables(self, tokens: Tokens) -> Totals:
        """Those that must exist before the first `add`."""
        return {}

    def clear(self, totals: Totals, slots: Tensor) -> None:
        """Forget the words that have lost these slots."""
        raise NotImplementedError

    def add(self, state: int, totals: Totals, slot: Tensor, tokens: Tokens) -> None:
        raise NotImplementedError

    def add_totals(self, totals: Totals, slot: Tensor, theirs: Totals) -> None:
        """`slot` gives, for each of their slots, the one here."""
        raise NotImplementedError

    def observe(self, state: int, tokens: Tokens) -> None:
        if state not in self._totals:
            words = torch.full((self._max_words + 1,), NO_KEY, device=tokens.device)
            self._totals[state] = {"words": words} | self.new_tables(tokens)
        totals = self._totals[state] = moved(self._totals[state], tokens.device)
        self.add(state, totals, self._admit(totals, word_keys(tokens, self._seed)), tokens)

    def combine(self, mine: Totals, theirs: Totals) -> Totals:
        self.add_totals(mine, self._admit(mine, theirs["words"][:-1]), theirs)
        return mine

    def _admit(self, totals: Totals, key: Tensor) -> Tensor:
        taken, slot = admit_words(totals["words"], key)
        self.clear(totals, taken)
        return slot
