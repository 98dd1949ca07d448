"""What probes that keep something for each word have in common."""

from functools import cached_property

import torch
from torch import Tensor

from lenstap.core.errors import require_count
from lenstap.probes.probe import Probe
from lenstap.probes.sampling import NO_KEY, admit_words, word_keys
from lenstap.probes.stacking import Places
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals


class Admission:
    """How one step changes the words that are held. Those that hold the same words share it."""

    def __init__(self, before: Tensor | None, tokens: Tokens, spare: int, seed: int) -> None:
        # Kept so that its id, by which this is looked up, stays taken.
        self._before = before
        held = torch.full((spare + 1,), NO_KEY, device=tokens.device) if before is None else before
        #: The words now held, the slots that change hands, and each token's slot.
        self.after, taken, self.slot = admit_words(held, word_keys(tokens, seed))
        self.taken = tokens.picker(taken < spare)(taken)
        #: Takes the tokens whose word is held.
        self.pick = tokens.picker(self.slot < spare)
        self._sequence, self._spare = tokens.sequence, spare

    @cached_property
    def cells(self) -> tuple[Tensor, Tensor]:
        """A cell for each picked token, shared by one word in one text, and each cell's slot."""
        slot = self.pick(self.slot)
        word_in_text = self.pick(self._sequence) * (self._spare + 1) + slot
        ordered, order = word_in_text.sort()
        return torch.searchsorted(ordered, word_in_text), slot[order]


class WordProbe(Probe):
    """Follows up to `max_words` token ids: all of them, or beyond that a seeded sample.

    Tables have a row for each word's slot and a spare row, which takes the other tokens.
    """

    _shared = ("words",)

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

    def add(self, state: Places, totals: Totals, step: Admission, tokens: Tokens) -> None:
        raise NotImplementedError

    def add_totals(self, totals: Totals, slot: Tensor, theirs: Totals) -> None:
        """`slot` gives, for each of their slots, the one here."""
        raise NotImplementedError

    def observe(self, state: Places, tokens: Tokens) -> None:
        totals = self._held(state, tokens.device) or self.new_tables(tokens)
        before, settings = totals.get("words"), (self._max_words, self._seed)
        step = tokens.once((id(before), settings), lambda: Admission(before, tokens, *settings))
        self._totals[state] = totals = totals | {"words": step.after}
        self.clear(totals, step.taken)
        self.add(state, totals, step, tokens)

    def combine(self, mine: Totals, theirs: Totals) -> Totals:
        mine["words"], taken, slot = admit_words(mine["words"], theirs["words"][:-1])
        self.clear(mine, taken)
        self.add_totals(mine, slot, theirs)
        return mine
