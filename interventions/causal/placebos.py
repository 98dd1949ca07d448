"""Is it the word's sense, or only its context? Other nouns take the word's place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.rounding import is_rounding, relative_error
from lenstap.instrument.model.running import run_trunk
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.text.batching import collate
from lenstap.instrument.text.encoding import encode_after
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.causal.contrast import Contrast
from lenstap.interventions.causal.design import Design
from lenstap.interventions.causal.fits import SUBSPACES
from lenstap.interventions.causal.nudges import project
from lenstap.interventions.causal.runs import Chunk, WordRuns, stacked_on_cpu
from lenstap.interventions.engine.edits import Edits, Outputs, pick
from lenstap.interventions.engine.journal import Journal

# With 19 of them, a word that comes first has p = 0.05.
_COUNT = 19
_NOUNS = (
    "thing object item piece part unit place area group person house table road paper window "
    "door box city story idea book room wall chair garden letter picture village office hand"
)


def placebo_tokens(tokenizer: Any, wanted: Any, words: Sequence[str]) -> dict[str, list[int]]:
    """The user's nouns, or the 19 of ours with the fewest tokens that are not being tested."""
    nouns = _NOUNS.split() if wanted is True else wanted
    is_list = isinstance(nouns, Iterable) and not isinstance(nouns, str)
    if not (is_list and all(isinstance(noun, str) and noun.strip() for noun in nouns)):
        raise InputError(f"placebos must be True, False or a list of words; got {wanted!r}")
    tested = {word.lower() for word in words}
    nouns = [noun.strip() for noun in nouns if noun.strip().lower() not in tested]
    tokens = {noun: encode_after(tokenizer, "a", f" {noun}") for noun in nouns}
    known = [noun for noun, ids in tokens.items() if ids and tokenizer.unk_token_id not in ids]
    if not known or (wanted is not True and len(known) < len(tokens)):
        raise InputError("placebos must be words that the tokenizer knows, and not those tested")
    known.sort(key=lambda noun: len(tokens[noun]))
    return {noun: tokens[noun] for noun in known[: _COUNT if wanted is True else None]}


class Placebos:
    """Each placebo gets a subspace of its own, and the word's pairs and readout.

    Placebos of one length share a baseline, over which their embeddings are patched, so the text
    before the word is computed once for all of them.
    """

    def __init__(
        self,
        word: WordRuns,
        first: Tensor,
        states: Sequence[int],
        design: Design,
        contrast: Contrast,
        subspace: str,
    ) -> None:
        self._word, self._first, self._states, self._design = word, first, states, design
        self._contrast, self._subspace = contrast, subspace
        self._embedding = state_sites(word.engine.anatomy.n_layers)[0]
        self._shares = False
        self._latest: tuple[object, WordRuns] | None = None

    def effects(self, nouns: Mapping[str, Sequence[int]], journal: Journal) -> dict[str, Tensor]:
        """Each noun's mean `sense` effect, [states]."""
        about = [part.signature() for part in (self._word, self._design, self._contrast)]
        about.append([self._first.tolist(), self._states, self._subspace])
        units = list(nouns.values())
        self._shares = self._embedding_is_all(units[0][-1])
        found = journal.map(self._effect, units, experiment=about, label="Placebos")
        return dict(zip(nouns, found, strict=True))

    def _effect(self, tokens: Sequence[int]) -> Tensor:
        design, runs = self._design, self._runs(tokens)
        embedded = torch.empty(len(runs.prompts), len(tokens), runs.states.shape[-1])
        states = torch.empty_like(runs.states)
        before = torch.empty(len(embedded), self._contrast.n_outputs)
        for chunk in runs.chunks:
            embedded[chunk] = self._embed(runs, chunk, tokens)
            for context, state, logits in self._unpatched(runs, chunk, embedded):
                states[:, context], before[context] = state, logits
        totals = torch.zeros(len(states), dtype=torch.float64)
        chosen = [runs.numbers.index(number) for number in self._states]
        fit = partial(SUBSPACES[self._subspace], labels=design.fitting[0], n_senses=design.n_senses)
        bases = {index: fit(states[index]) for index in chosen}
        for chunk in runs.chunks:
            pairs, place = design.pairs_into(chunk)
            recipient, donor = design.recipient[pairs], design.donor[pairs]
            fold, key = design.fold[recipient], self._contrast.key
            for index, basis in bases.items():
                own = states[index, recipient]
                added = project(states[index, donor] - own, basis[fold])
                if not added.any():
                    continue
                patched = self._patched(runs, chunk, place, embedded, index, own + added)
                for cells, outputs in patched:
                    change = self._contrast.logits(outputs).cpu() - before[recipient[cells]]
                    ends = fold[cells], key[donor[cells]], key[recipient[cells]]
                    totals[index] += self._contrast.toward(change, *ends)[:, 0].sum()
        return totals[chosen] / len(design.donor)

    def _prompts(self, tokens: Sequence[int], contexts: Iterable[int]) -> list[Prompt]:
        word = self._word
        first, stop = self._first.tolist(), (word.position + 1).tolist()
        return [word.prompts[c].spliced(first[c], stop[c], tokens) for c in contexts]

    def _runs(self, tokens: Sequence[int]) -> WordRuns:
        key = len(tokens) if self._shares else tokens
        if self._latest is None or self._latest[0] != key:
            self._latest = None  # Frees the old baselines before the new ones are made.
            position, numbers = self._first + len(tokens) - 1, sorted({0, *self._states})
            prompts = self._prompts(tokens, range(len(position)))
            self._latest = key, WordRuns(self._word.engine, prompts, position, numbers)
        return self._latest[1]

    def _embedding_is_all(self, token: int) -> bool:
        """Whether a token acts only through state 0. Gemma 3n also looks it up in every block."""
        engine, prompt, at = self._word.engine, self._word.prompts[0], self._word.position[:1]
        other = prompt.spliced(int(at), int(at) + 1, [token])
        own, real = (WordRuns(engine, [one], at, [0]) for one in (prompt, other))
        swapped = own.nudged([0], 0, torch.tensor([0]), real.states[0] - own.states[0])
        errors = [relative_error(outputs.rows, real.outputs.rows) for _, outputs in swapped]
        return bool(errors) and is_rounding(engine.anatomy, errors[0], prompt.token_ids)

    def _embed(self, runs: WordRuns, chunk: Chunk, tokens: Sequence[int]) -> Tensor:
        """[contexts, tokens, d]: state 0 of the placebo, which may depend on its position."""
        anatomy = runs.engine.anatomy
        forward = partial(run_trunk, anatomy, **collate(anatomy, self._prompts(tokens, chunk)))
        at = self._slots(torch.arange(len(chunk)), self._first[chunk], len(tokens))
        [found] = read_sites(anatomy, [self._embedding], forward, at, stop_early=True).values()
        return found.cpu().float().view(len(chunk), len(tokens), -1)

    def _unpatched(
        self, runs: WordRuns, chunk: Chunk, embedded: Tensor
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Contexts, their states at the placebo, and their logits of the pool."""
        edits = self._swap(runs, chunk, torch.arange(len(chunk)), embedded)
        baseline, parts = runs.baseline(chunk), []
        with runs.tapped() as seen:
            for cells, outputs in runs.engine.run_together(baseline, {self._embedding: edits}):
                assert outputs.place is not None
                row, slot = outputs.place.T
                states = stacked_on_cpu(
                    [pick(state, row, slot + embedded.shape[1] - 1) for state in seen]
                )
                logits = self._contrast.logits(outputs).cpu()
                parts.append((torch.tensor(chunk)[cells], states, logits))
        return parts

    def _patched(
        self,
        runs: WordRuns,
        chunk: Chunk,
        place: Tensor,
        embedded: Tensor,
        index: int,
        values: Tensor,
    ) -> Iterator[tuple[Tensor, Outputs]]:
        baseline, site = runs.baseline(chunk), runs.sites[index]
        position = runs.position[chunk][place]
        patches = {site: Edits.one_each(place, position, values.to(baseline.activations[site]))}
        is_last = runs.engine.is_causal and bool((position == baseline.lengths[place] - 1).all())
        # Where the placebo is one token at the very end, nothing below the patch can matter.
        if not (is_last and embedded.shape[1] == 1):
            swap = self._swap(runs, chunk, place, embedded)
            if index == 0:
                swap.values.unflatten(0, (len(place), -1))[:, -1] = patches[site].values
            patches[self._embedding] = swap
        return runs.engine.run_together(baseline, patches)

    def _swap(self, runs: WordRuns, chunk: Chunk, place: Tensor, embedded: Tensor) -> Edits:
        """Cells that put the placebo's embeddings over the baseline's."""
        count, like = embedded.shape[1], runs.baseline(chunk).activations[self._embedding]
        cell, position = self._slots(torch.arange(len(place)), self._first[chunk][place], count)
        values = embedded[chunk][place].flatten(0, 1).to(like)
        return Edits(place, cell, position, torch.zeros_like(cell), values)

    @staticmethod
    def _slots(row: Tensor, first: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return row.repeat_interleave(count), (first[:, None] + torch.arange(count)).flatten()
