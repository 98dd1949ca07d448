"""What probes that keep something for each word have in common."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lenstap.core.errors import require_count
from lenstap.instrument.observer import Batch
from lenstap.probes.probe import Probe, Totals, moved
from lenstap.probes.sampling import NO_KEY, admit_words, token_keys, word_keys
from lenstap.probes.tokens import Tokens


@dataclass(frozen=True, eq=False)
class Admission:
    """How one step changes the words that are held. Every state of the step can share it."""

    batch: Batch
    before: Tensor | None
    after: Tensor
    #: The slots that change hands, and then each token's slot and sampling key.
    taken: Tensor
    slot: Tensor
    key: Tensor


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

    def add(self, state: int, totals: Totals, step: Admission, tokens: Tokens) -> None:
        raise NotImplementedError

    def add_totals(self, totals: Totals, slot: Tensor, theirs: Totals) -> None:
        """`slot` gives, for each of their slots, the one here."""
        raise NotImplementedError

    def reset(self) -> None:
        super().reset()
        self._admission: Admission | None = None

    def observe(self, state: int, tokens: Tokens) -> None:
        totals = moved(self._totals.get(state) or self.new_tables(tokens), tokens.device)
        step = self._admission
        if step is None or step.batch is not tokens.batch or step.before is not totals.get("words"):
            step = self._admission = self._admit(totals.get("words"), tokens)
        self._totals[state] = totals = totals | {"words": step.after}
        self.clear(totals, step.taken)
        self.add(state, totals, step, tokens)

    def end_step(self, batch: Batch, complete: bool) -> None:
        self._admission = None

    def combine(self, mine: Totals, theirs: Totals) -> Totals:
        mine["words"], taken, slot = admit_words(mine["words"], theirs["words"][:-1])
        self.clear(mine, taken)
        self.add_totals(mine, slot, theirs)
        return mine

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_admission": None}

    def _admit(self, before: Tensor | None, tokens: Tokens) -> Admission:
        spare = self._max_words
        held = torch.full((spare + 1,), NO_KEY, device=tokens.device) if before is None else before
        after, taken, slot = admit_words(held, word_keys(tokens, self._seed))
        taken = tokens.picker(taken < spare)(taken)
        return Admission(tokens.batch, before, after, taken, slot, token_keys(tokens, self._seed))
