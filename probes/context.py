"""How alike one word is in different texts."""

from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor

from lenstap.core.errors import require_count
from lenstap.instrument.model.running import cpu_by_default
from lenstap.instrument.observer import Source
from lenstap.probes import formulas
from lenstap.probes.baseline import Baseline, fingerprint_of
from lenstap.probes.probe import Row
from lenstap.probes.sampling import token_id_of
from lenstap.probes.stacking import Place, Places
from lenstap.probes.tokens import Picker, Tokens, sums_by
from lenstap.probes.totals import Totals
from lenstap.probes.words import Admission, WordProbe

MAX_WORDS = 1024
# Totals with this prefix have a row for each word.
_BY_WORD = "word_"


class _AcrossTexts(WordProbe):
    """Mean cosines between a word's occurrences in different sequences, exactly."""

    def __init__(self, *, min_texts: int, max_words: int, seed: int, **settings: object) -> None:
        require_count("min_texts", min_texts, least=2)
        self._min_texts = min_texts
        super().__init__(max_words=max_words, seed=seed, **settings)

    def clear(self, totals: Totals, slots: Tensor) -> None:
        for name, table in totals.items():
            if name.startswith(_BY_WORD):
                table.index_fill_(totals["word_counts"].ndim - 2, slots, 0)

    def directions(
        self, state: Places, tokens: Tokens, pick: Picker
    ) -> Iterator[tuple[str, Tensor]]:
        yield "raw", pick(tokens.unit)

    def extras(self, tokens: Tokens, by_cell: Picker) -> Totals:
        return {}

    def add(self, state: Places, totals: Totals, step: Admission, tokens: Tokens) -> None:
        (cell, slot), directed = step.cells, step.pick(tokens.directed)
        cell = torch.where(directed, cell, len(slot))

        def in_text(values: Tensor) -> Tensor:
            return sums_by(cell, values, len(slot) + 1)[..., :-1, :]

        repeats = in_text(directed.double()[..., None])
        counts = torch.cat([repeats, repeats.clamp(max=1), repeats.square()], -1)
        extras = self.extras(tokens, lambda values: in_text(step.pick(values)[..., None])[..., 0])
        self._add_sums(totals, slot, {"word_counts": counts} | extras)
        for form, unit in self.directions(state, tokens, step.pick):
            summed = in_text(unit)
            same_text = formulas.length(summed).square()
            sums = {f"word_{form}": summed, f"word_{form}_same_text": same_text}
            self._add_sums(totals, slot, sums)
            del summed, sums  # As large as the state, and the next form needs the room.

    def add_totals(self, totals: Totals, slot: Tensor, theirs: Totals) -> None:
        sums = {n: t[:-1] if n.startswith(_BY_WORD) else t for n, t in theirs.items()}
        del sums["words"]
        self._add_sums(totals, slot, sums)

    def _add_sums(self, totals: Totals, slot: Tensor, sums: Totals) -> None:
        # A stack's tables have their states first.
        axis = (totals | sums)["word_counts"].ndim - 2
        for name, new in sums.items():
            if not name.startswith(_BY_WORD):
                totals[name] = totals.get(name, 0) + new
                continue
            if name not in totals:
                shape = (*new.shape[:axis], self._max_words + 1, *new.shape[axis + 1 :])
                totals[name] = new.new_zeros(shape)
            totals[name].index_add_(axis, slot, new)

    def _common_words(self, totals: Totals) -> Tensor:
        """The slots of the words that were seen in enough texts, in order of token id."""
        slots = (totals["word_counts"][:-1, 1].round() >= self._min_texts).nonzero()[:, 0]
        return slots[token_id_of(totals["words"][slots]).argsort()]

    def _similarity(self, totals: Totals, slots: Tensor, form: str) -> Tensor:
        n, _, same_text_pairs = totals["word_counts"][slots].T
        unit_sum, same_text = totals[f"word_{form}"], totals[f"word_{form}_same_text"]
        return formulas.self_similarity(unit_sum[slots], n, same_text[slots], same_text_pairs)

    def _measures(self, state: Place, totals: Totals, slots: Tensor) -> Totals:
        raise NotImplementedError

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        if len(slots := self._common_words(totals)):
            measures = self._measures(state, totals, slots)
            yield {name: each.mean() for name, each in measures.items()} | {"n_words": len(slots)}

    @cpu_by_default()
    def by_token(self) -> pd.DataFrame:
        """The values that `compute` averages, for each token id, with its `n` occurrences."""
        rows = []
        for state, totals in self.totals().items():
            slots = self._common_words(totals)
            columns = {
                "token_id": token_id_of(totals["words"][slots]),
                "n": totals["word_counts"][slots, 0].long(),
            } | self._measures(state, totals, slots)
            values = zip(*(column.tolist() for column in columns.values()), strict=True)
            rows += [(state, dict(zip(columns, row, strict=True))) for row in values]
        return self._table(rows, "token_id", "n", *self.columns[:-1])


class SelfSimilarity(_AcrossTexts, stackable=True):
    """Ethayarajh's self-similarity, averaged over the words seen in `min_texts` sequences.

    `minus_baseline` subtracts the anisotropy of the same stream.
    """

    columns = ("self_similarity", "minus_baseline", "n_words")
    takes_sites = True

    def __init__(self, *, min_texts: int = 5, max_words: int = MAX_WORDS, seed: int = 0) -> None:
        super().__init__(min_texts=min_texts, max_words=max_words, seed=seed)

    def extras(self, tokens: Tokens, by_cell: Picker) -> Totals:
        return tokens.direction_sums()

    def _measures(self, state: Place, totals: Totals, slots: Tensor) -> Totals:
        similarity = self._similarity(totals, slots, "raw")
        anisotropy = formulas.mean_pairwise_cosine(totals["unit_sum"], totals["n"])
        return {"self_similarity": similarity, "minus_baseline": similarity - anisotropy}


class Context(_AcrossTexts, stackable=True):
    """Context beside identity, averaged over words. `summary` gives dominance and the phases.

    With a `baseline` from `lt.Moments`, context also comes adjusted and z-scored.
    """

    def __init__(
        self,
        *,
        baseline: Baseline | None = None,
        min_texts: int = 2,
        max_words: int = MAX_WORDS,
        seed: int = 0,
    ) -> None:
        self._baseline = baseline
        forms = ("", "_adjusted", "_z_scored") if baseline else ("",)
        self.columns = (*(f"context{form}" for form in forms), "identity", "n_words")
        fingerprint = fingerprint_of(baseline)
        super().__init__(min_texts=min_texts, max_words=max_words, seed=seed, baseline=fingerprint)

    def start(self, source: Source) -> None:
        if self._baseline:
            self._baseline.require_covers(source)
        super().start(source)

    def directions(
        self, state: Places, tokens: Tokens, pick: Picker
    ) -> Iterator[tuple[str, Tensor]]:
        yield from super().directions(state, tokens, pick)
        if self._baseline:
            yield "z", formulas.unit(self._baseline.z_scored(state, pick(tokens.vectors)))

    def extras(self, tokens: Tokens, by_cell: Picker) -> Totals:
        return {"word_identity": by_cell(tokens.identity)}

    def _measures(self, state: Place, totals: Totals, slots: Tensor) -> Totals:
        measures = {
            "context": self._similarity(totals, slots, "raw"),
            "identity": totals["word_identity"][slots] / totals["word_counts"][slots, 0],
        }
        if self._baseline:
            anisotropy = self._baseline.anisotropy_at(state)
            adjusted = formulas.anisotropy_adjusted(measures["context"], anisotropy)
            z_scored = self._similarity(totals, slots, "z")
            measures |= {"context_adjusted": adjusted, "context_z_scored": z_scored}
        return measures

    @cpu_by_default()
    def summary(self, *, threshold: float = formulas.HALF_LIFE_THRESHOLD) -> pd.DataFrame:
        """For each token id: half-life, context dominance layer and the three phases."""
        return summarise_words(self.by_token(), len(self.totals()), threshold)


def summarise_words(by_token: pd.DataFrame, n_states: int, threshold: float) -> pd.DataFrame:
    """`Context.summary`, from its `by_token` table of so many states."""
    forms = [name for name in by_token if name.startswith("context")]
    dominance = [name.replace("context", "context_dominance") for name in forms]
    names = ["token_id", "half_life", *dominance, *formulas.Phases._fields]
    wide = by_token.pivot(index="token_id", columns="state").dropna()
    # A state with no finite token has no column, and the others alone would mislead.
    if wide.empty or len(wide["identity"].columns) < n_states:
        return pd.DataFrame(columns=names)
    states = torch.tensor([*wide["identity"].columns, formulas.NEVER])
    identity, *contexts = (torch.tensor(wide[n].to_numpy(float).T) for n in ("identity", *forms))
    lowest_state, lowest, recovery = formulas.three_phases(contexts[0])
    reached = [
        formulas.half_life(identity, threshold),
        *(formulas.context_dominance(context, identity) for context in contexts),
        lowest_state,
    ]
    layers = [formulas.state_column(states[index]) for index in reached]
    columns = [wide.index.to_numpy(), *layers, lowest.numpy(), recovery.numpy()]
    return pd.DataFrame(dict(zip(names, columns, strict=True)))
