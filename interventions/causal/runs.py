"""One word's prompts in the engine: their states at the word, and runs that change them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.engine.edits import Edits, Outputs, Recording, pick
from lenstap.interventions.engine.engine import Engine

#: Some contexts, by number, whose baseline is recorded as one.
Chunk = list[int]


class WordRuns:
    """`position` is each prompt's word, and `numbers` are the states that are read and patched."""

    def __init__(
        self, engine: Engine, prompts: Sequence[Prompt], position: Tensor, numbers: Sequence[int]
    ) -> None:
        self.engine, self.prompts, self.position, self.numbers = engine, prompts, position, numbers
        anatomy = engine.anatomy
        self.sites = [state_sites(anatomy.n_layers)[number] for number in numbers]
        self.chunks = self.split(range(len(prompts)))
        self._baselines: dict[tuple[int, ...], Recording] = {}
        #: [states, contexts, d_model] at the word, and each context's unpatched outputs.
        self.states, self.outputs = self._read()
        if not self.states.isfinite().all():
            raise LenstapError(
                f"{anatomy.name} gives states that are not finite in {anatomy.dtype}, before any "
                "patch; if they overflow, use float32"
            )

    def signature(self) -> list[object]:
        return [[prompt.digest for prompt in self.prompts], self.position.tolist(), self.numbers]

    def split(self, contexts: Sequence[int]) -> list[Chunk]:
        lengths = [len(self.prompts[context]) for context in contexts]
        chunks = self.engine.chunks(lengths, len(self.sites))
        return [[contexts[index] for index in chunk] for chunk in chunks]

    def baseline(self, chunk: Chunk) -> Recording:
        """Kept for as long as the budget allows.

        Chunks are visited in rounds, so the newest makes way: the oldest is needed sooner.
        """
        key = tuple(chunk)
        if key not in self._baselines:
            room = self.engine.baseline_tokens(len(self.sites)) - self._tokens(key)
            while self._baselines and sum(map(self._tokens, self._baselines)) > room:
                self._baselines.popitem()
            prompts = [self.prompts[context] for context in chunk]
            self._baselines[key] = self.engine.record(prompts, self.sites)
        return self._baselines[key]

    def forget(self) -> None:
        self._baselines.clear()

    def edits(self, chunk: Chunk, index: int, place: Tensor, added: Tensor) -> Edits:
        """Cells that each add a vector at the word of `chunk[place]`, at the index-th state."""
        position = self.position[chunk][place]
        own = pick(self.baseline(chunk).activations[self.sites[index]], place, position)
        return Edits.one_each(place, position, (own + to_device(added, own.device)).to(own.dtype))

    def nudged(
        self, chunk: Chunk, index: int, place: Tensor, added: Tensor
    ) -> Iterator[tuple[Tensor, Outputs]]:
        """Those cells' indices and outputs. A cell that cannot differ is left out."""
        edits = self.edits(chunk, index, place, added)
        return self.engine.run(self.baseline(chunk), self.sites[index], edits)

    def slopes(
        self, chunk: Chunk, place: Tensor, read: Callable[[Outputs, Tensor], Tensor], count: int
    ) -> Tensor:
        """[states, count, cells, d_model]: the gradient at the word of `count` readouts.

        One backward pass over the word and what follows it serves every state.
        """
        baseline = self.baseline(chunk)
        slopes = torch.zeros(len(self.sites), count, len(place), self.states.shape[-1])
        with torch.enable_grad(), self.tapped() as seen:
            edits = self.edits(chunk, 0, place, torch.zeros((), requires_grad=True))
            for cells, outputs in self.engine.run_together(baseline, {self.sites[0]: edits}):
                assert outputs.place is not None
                row, slot = outputs.place.T
                for readout, total in enumerate(read(outputs, cells).sum(0)):
                    # Not backward(), which would write to the gradients of the user's model.
                    found = torch.autograd.grad(total, seen, retain_graph=True)
                    at_word = stacked_on_cpu([pick(slope, row, slot) for slope in found])
                    slopes[:, readout, cells] = at_word
        return slopes

    @contextmanager
    def tapped(self) -> Iterator[list[Tensor]]:
        """A list that holds each state of the batch that the engine ran last."""
        seen = [torch.zeros(())] * len(self.sites)

        def keep(index: int, tensor: Tensor, hook: object) -> None:
            seen[index] = tensor

        with Taps(self.engine.anatomy, self.sites) as taps:
            for index, site in enumerate(self.sites):
                taps.hook_dict[site].add_hook(partial(keep, index))
            yield seen

    def _tokens(self, chunk: Sequence[int]) -> int:
        return len(chunk) * max(len(self.prompts[context]) for context in chunk)

    def _read(self) -> tuple[Tensor, Outputs]:
        states = torch.empty(len(self.sites), len(self.prompts), self.engine.anatomy.d_model)
        outputs = []
        # Backwards, so that the baseline that is made last is the first one needed again.
        for chunk in reversed(self.chunks):
            baseline, word = self.baseline(chunk), (torch.arange(len(chunk)), self.position[chunk])
            at_word = stacked_on_cpu(
                [pick(baseline.activations[site], *word) for site in self.sites]
            )
            states[:, chunk] = at_word
            outputs.append(baseline.outputs)
            del baseline  # It may have to go before the next one is made.
        order = torch.tensor([c for chunk in reversed(self.chunks) for c in chunk]).argsort()
        return states, Outputs(torch.cat([part.rows for part in outputs])[order], outputs[0].head)


def stacked_on_cpu(states: Sequence[Tensor]) -> Tensor:
    """In float32, with one wait, though the blocks may lie on several devices."""
    return torch.stack([state.to(states[0].device, torch.float32) for state in states]).cpu()
