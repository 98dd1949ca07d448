"""Ordinary forwards that start at the patched block, for cells that are not replayed.

The blocks below hand their input on, and the last of them returns what it gave in the baseline.
That is wrong where a skipped block leaves anything else for a later one, as Gemma 4's leave their
keys. So each start is tried first, and one that fails gives way to a lower one.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from lenstap.instrument.hooks.hooks import Hooks, hidden_input, hidden_output
from lenstap.instrument.model.rounding import relative_error
from lenstap.instrument.model.running import ordinary_tokens, run_trunk
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.engine.edits import Outputs, Patches, Recording, pick
from lenstap.interventions.engine.hooked import HookedRunner
from lenstap.interventions.engine.shortcuts import Forward, extra_outputs, hand_on, standing_in

# A trial repeats the same kernels on the same shapes, so even half precision must agree.
_SAME = 1e-5


class RestartRunner:
    """Right for any model.

    Args:
        trials: Batches of prompts, on which a start must give the whole forward's outputs.
        cells: How many cells a block has. With none, every forward is whole.
    """

    def __init__(
        self, hooked: HookedRunner, trials: Sequence[Sequence[Prompt]], cells: float
    ) -> None:
        self.hooked, self.anatomy = hooked, hooked.anatomy
        self._trials, self._cells = trials, cells
        self._is_sound: dict[int, bool] = {}
        self._extra_outputs: dict[int, int | None] = {}

    def record(
        self, prompts: Sequence[Prompt], sites: Sequence[str], noise: Tensor | None = None
    ) -> Recording:
        with self.keeping(self.starts_for(sites)) as streams:
            return replace(self.hooked.record(prompts, sites, noise), streams=streams)

    def run(
        self, baseline: Recording, patches: Patches, max_tokens: int
    ) -> Iterator[tuple[Tensor, Outputs]]:
        first = min(map(self._first_block, patches))
        start = max((block for block in baseline.streams if block <= first), default=0)
        skipping = partial(self._skipping, start, baseline.streams)
        return self.hooked.run(baseline, patches, max_tokens, skipping)

    def starts_for(self, sites: Sequence[str]) -> set[int]:
        """The blocks at which patches of these sites can start. New ones are tried here."""
        if not self._cells:
            return set()
        wanted, depth = set(map(self._first_block, sites)), self.anatomy.n_layers
        rows = sum(map(len, self._trials))
        # A trial runs the blocks from its start on, and shares a whole forward with the others.
        paying = {k for k in wanted if self._cells * k > rows * (depth - k + depth / len(wanted))}
        if untried := paying - self._is_sound.keys():
            sound = untried
            for prompts in self._trials:
                sound = self._sound_among(sound, prompts)
            self._is_sound |= {start: start in sound for start in untried}
        known = [start for start, is_sound in self._is_sound.items() if is_sound]
        return {max((start for start in known if start <= k), default=0) for k in wanted} - {0}

    @contextmanager
    def keeping(self, starts: set[int]) -> Iterator[dict[int, Tensor]]:
        """After one forward, the dict holds what the block before each start returned."""
        streams: dict[int, Tensor] = {}
        blocks, called = [block.module for block in self.anatomy.blocks], list[nn.Module]()

        def keep(module: nn.Module, _: object, output: Any) -> None:
            self._extra_outputs[len(called)] = extra_outputs(output)
            called.append(module)
            if len(called) in starts:
                streams[len(called)] = hidden_output(output).clone()

        with Hooks() as hooks:
            for module in set(blocks) if starts else ():
                hooks.after(module, partial(keep, module))
            yield streams
        if called != blocks:
            streams.clear()

    def _sound_among(self, starts: set[int], prompts: Sequence[Prompt]) -> set[int]:
        if not starts:
            return starts
        sound, rows = set(), torch.arange(len(prompts))
        with self.keeping(starts) as streams:
            expected = self.hooked.forward(prompts, []).rows
        self._run_decoy(len(prompts) + 1, len(prompts[0]))
        # From the top down, so that no skipped block has run since.
        for start in sorted(streams, reverse=True):
            try:
                with self._skipping(start, streams, rows):
                    found = self.hooked.forward(prompts, []).rows
            except torch.OutOfMemoryError:
                raise
            except Exception:  # A block may fail in any way at all on what it does not find.
                continue
            if relative_error(found, expected) <= _SAME:
                sound.add(start)
        return sound

    def _run_decoy(self, rows: int, length: int) -> None:
        """Whatever blocks keep between calls must be another batch's, or a trial would pass."""
        tokens = ordinary_tokens(self.anatomy, rows, length)
        try:
            run_trunk(self.anatomy, tokens[:, :2].contiguous(), torch.ones_like(tokens[:, :2]))
        except Exception:  # A hand-written model may take one length only.
            run_trunk(self.anatomy, tokens, torch.ones_like(tokens))

    def _skipping(
        self, start: int, streams: dict[int, Tensor], rows: Tensor
    ) -> AbstractContextManager[None]:
        """For one forward of these rows of the baseline."""
        if not start:
            return nullcontext()
        calls = count()  # One module may stand in the stack several times.

        def stand_in(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if (layer := next(calls)) >= start:
                return forward(*args, **kwargs)
            hidden = hidden_input(args, kwargs)
            if layer == start - 1:
                hidden = pick(streams[start][:, : hidden.shape[1]], rows)
            return hand_on(self._extra_outputs[layer], hidden)

        skipped = {block.module for block in self.anatomy.blocks[:start]}
        return standing_in({module: partial(stand_in, module.forward) for module in skipped})

    def _first_block(self, site: str) -> int:
        return self.hooked.site(site).restart(self.anatomy)[1]
