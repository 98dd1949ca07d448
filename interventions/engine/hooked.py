"""Patched runs the ordinary way: one whole hooked forward for each cell."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import read_position, run_model, run_trunk
from lenstap.instrument.model.sites import FINAL, Site, block_site, find_site
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.text.batching import by_length, collate
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.engine.edits import (
    Outputs,
    Patches,
    Recording,
    by_token,
    first_positions,
    fitted,
    pick,
    prompts_of,
)

SiteHook = tuple[str, Callable[..., Tensor | None]]
#: Rows and slots of a batch.
ReadSlots = tuple[Tensor, Tensor]


def keeper(store: dict[str, Tensor], site: str) -> SiteHook:
    def keep(tensor: Tensor, hook: object) -> None:
        store[site] = by_token(site, tensor).clone(memory_format=torch.contiguous_format).flatten(2)

    return site, keep


@dataclass(frozen=True, eq=False)
class HookedRunner:
    """Right for any model. Without a head, it reads the logits that the model itself returns."""

    anatomy: Anatomy
    head: Unembedding | None
    tail: int = 1
    mask_token_id: int | None = None
    #: Pad no further than the longest prompt, as somebody else's hooks may expect.
    exact_width: bool = False
    #: As in `Outputs`.
    most_tokens: int | None = None

    @cached_property
    def site(self) -> Callable[[str], Site]:
        """Finds a site once, since every batch asks again."""
        return lru_cache(None)(partial(find_site, self.anatomy))

    def with_hooks(self, hooks: Sequence[SiteHook], forward: Callable[[], Any]) -> Any:
        """Call `forward` with TransformerLens hooks in place, each of which must fire once."""
        fired: list[str] = []
        sites = {name: self.site(name) for name, _ in hooks}
        with Taps(self.anatomy, sites.values(), first=True) as taps:
            for site, point in taps.hook_dict.items():
                point.add_hook(lambda tensor, hook, site=site: fired.append(site))
            for site, function in hooks:
                taps.hook_dict[sites[site].name].add_hook(function)
            result = forward()
        for site in taps.hook_dict:
            if fired.count(site) != 1:
                raise LenstapError(
                    f"{site} was reached {fired.count(site)} times in one forward of "
                    f"{self.anatomy.name}, so it cannot be patched"
                )
        return result

    def record(
        self,
        prompts: Sequence[Prompt],
        sites: Sequence[str],
        noise: Tensor | None = None,
        cache: Any = None,
    ) -> Recording:
        activations: dict[str, Tensor] = {}
        outputs = self.forward(prompts, [keeper(activations, site) for site in sites], noise, cache)
        return Recording(prompts, activations, outputs, noise=noise)

    def run(
        self,
        baseline: Recording,
        patches: Patches,
        max_tokens: int,
        around: Callable[[Tensor], AbstractContextManager[object]] = nullcontext,
    ) -> Iterator[tuple[Tensor, Outputs]]:
        """`around` encloses each forward, and is given the baseline's rows that it repeats."""
        prompt, first = prompts_of(patches), first_positions(patches)
        for batch in by_length(baseline.lengths[prompt].tolist(), max_tokens):
            cells = torch.tensor(batch)
            parts = {site: edits.cells(cells) for site, edits in patches.items()}
            hooks = [(site, e.hook(site, e.cell, e.position)) for site, e in parts.items()]
            prompts = [baseline.prompts[index] for index in prompt[cells].tolist()]
            noise = None if baseline.noise is None else pick(baseline.noise, prompt[cells])
            place = torch.stack([torch.arange(len(cells)), first[cells]], dim=1)
            with around(prompt[cells]):
                outputs = self.forward(prompts, hooks, noise)
            yield cells, replace(outputs, place=place)

    def outputs(self, rows: Tensor, place: Tensor | None = None) -> Outputs:
        return Outputs(rows, self.head, place, self.most_tokens)

    def last_read(self, prompt: Prompt) -> int:
        return read_position(self.anatomy, prompt.token_ids, self.mask_token_id)

    def read_at(self, row: Tensor, first: Tensor, last: Tensor) -> ReadSlots:
        """The rows and slots of each run's last `tail` tokens, from `first` at the earliest."""
        if self.tail == 1:
            return row, last
        slot = (last[:, None] + torch.arange(1 - self.tail, 1)).maximum(first[:, None])
        return row[:, None].expand_as(slot), slot

    def forward(
        self,
        prompts: Sequence[Prompt],
        hooks: Sequence[SiteHook],
        noise: Tensor | None = None,
        cache: Any = None,
    ) -> Outputs:
        anatomy = self.anatomy
        batch = collate(anatomy, prompts, max(map(len, prompts)) if self.exact_width else None)
        last = torch.tensor([self.last_read(prompt) for prompt in prompts])
        read = self.read_at(torch.arange(len(prompts)), torch.zeros_like(last), last)
        with Hooks() as noising:
            if noise is not None:
                added = fitted(noise.mT, batch["input_ids"].shape[1]).mT
                # Pictures join after the embedding. Per-layer inputs would take the noise past
                # every state that can be restored.
                if has_per_layer_inputs(anatomy) or any(prompt.media for prompt in prompts):
                    first = block_site("resid_pre", 0)
                    hooks = [(first, lambda tensor, hook: tensor + added.to(tensor)), *hooks]
                else:
                    noising.after(anatomy.embedding, lambda _, output: output + added.to(output))
            if self.head is None:
                return self.outputs(self._own_logits(batch, hooks, read))
            kept: dict[str, Tensor] = {}
            inputs = {} if cache is None else with_cache(cache)
            forward = partial(run_trunk, anatomy, **batch, **inputs)
            self.with_hooks([*hooks, keeper(kept, FINAL)], forward)
        return self.outputs(pick(kept[FINAL], *read))

    def _own_logits(
        self, batch: dict[str, Tensor], hooks: Sequence[SiteHook], read: ReadSlots
    ) -> Tensor:
        anatomy, grid, narrowed = self.anatomy, batch["input_ids"].shape, []

        def narrow(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args and args[0].shape[:-1] == grid:
                narrowed.append(True)
                return (pick(args[0], *read).view(grid[0], self.tail, -1),), kwargs
            return None

        with Hooks() as narrowing:
            if anatomy.unembedding is not None and anatomy.predicts != "classes":
                narrowing.before(anatomy.unembedding, narrow)
            logits: Tensor = self.with_hooks(hooks, partial(run_model, anatomy, **batch))
        if anatomy.predicts == "classes":
            return logits
        if narrowed:
            return logits.squeeze(1)
        if logits.shape[:-1] != grid:
            raise LenstapError(f"{anatomy.name} must return logits for every token to be patched")
        return pick(logits, *read)


def has_per_layer_inputs(anatomy: Anatomy) -> bool:
    """Whether every block is given the tokens again, beside the stream, as in Gemma 4."""
    return bool(getattr(anatomy.config, "hidden_size_per_layer_input", 0))


def with_cache(cache: Any) -> dict[str, Any]:
    return {"past_key_values": cache, "use_cache": True}
