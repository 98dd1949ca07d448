"""Patched runs the ordinary way: one whole hooked forward for each cell."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import FINAL
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.text.batching import by_length, pad_right
from lenstap.interventions.engine.edits import (
    Outputs,
    Patches,
    Prompt,
    Recording,
    first_positions,
    prompts_of,
)

SiteHook = tuple[str, Callable[..., Tensor | None]]


def run_hooked(anatomy: Anatomy, hooks: Sequence[SiteHook], forward: Callable[[], Any]) -> Any:
    """Call `forward` with TransformerLens hooks in place, each of which must fire once."""
    fired: list[str] = []
    with Taps(anatomy, dict.fromkeys(site for site, _ in hooks), first=True) as taps:
        for site, point in taps.hook_dict.items():
            point.add_hook(lambda tensor, hook, site=site: fired.append(site))
        for site, function in hooks:
            taps.hook_dict[site].add_hook(function)
        result = forward()
    for site in taps.hook_dict:
        if fired.count(site) != 1:
            raise LenstapError(
                f"{site} was reached {fired.count(site)} times in one forward of {anatomy.name}, "
                "so it cannot be patched"
            )
    return result


def keeper(store: dict[str, Tensor], site: str) -> SiteHook:
    def keep(tensor: Tensor, hook: object) -> None:
        store[site] = tensor.flatten(2).clone()

    return site, keep


class HookedRunner:
    """Right for any model. Without a head, it reads the logits that the model itself returns."""

    def __init__(self, anatomy: Anatomy, head: Unembedding | None, tail: int = 1) -> None:
        self.anatomy, self.head, self.tail = anatomy, head, tail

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
        self, baseline: Recording, patches: Patches, max_tokens: int
    ) -> Iterator[tuple[Tensor, Outputs]]:
        prompt, first = prompts_of(patches), first_positions(patches)
        for batch in by_length(baseline.lengths[prompt].tolist(), max_tokens):
            cells = torch.tensor(batch)
            parts = {site: edits.cells(cells) for site, edits in patches.items()}
            hooks = [(site, part.hook(part.cell, part.position)) for site, part in parts.items()]
            prompts = [baseline.prompts[index] for index in prompt[cells].tolist()]
            noise = None if baseline.noise is None else baseline.noise[prompt[cells]]
            place = torch.stack([torch.arange(len(cells)), first[cells]], dim=1)
            yield cells, replace(self.forward(prompts, hooks, noise), place=place)

    def read_at(self, row: Tensor, first: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and slots that are read, of runs that begin at the slots `first`."""
        if self.tail == 1:
            return row, first + length - 1
        slot = first[:, None] + (length[:, None] + torch.arange(-self.tail, 0)).clamp_min(0)
        return row[:, None].expand_as(slot), slot

    def forward(
        self,
        prompts: Sequence[Prompt],
        hooks: Sequence[SiteHook],
        noise: Tensor | None = None,
        cache: Any = None,
    ) -> Outputs:
        token_ids, mask = pad_right(prompts, self.anatomy.device)
        length = torch.tensor([len(prompt) for prompt in prompts])
        read = self.read_at(torch.arange(len(prompts)), torch.zeros_like(length), length)
        inputs: dict[str, Any] = {"input_ids": token_ids, "attention_mask": mask}
        inputs |= {"use_cache": False} if cache is None else with_cache(cache)
        with Hooks() as noising:
            if noise is not None:
                added = noise[:, : token_ids.shape[1]]
                noising.after(self.anatomy.embedding, lambda _, output: output + added.to(output))
            if self.head is None:
                return Outputs(self._own_logits(inputs, hooks, read), None)
            kept: dict[str, Tensor] = {}
            forward = partial(self.anatomy.trunk, **inputs)
            run_hooked(self.anatomy, [*hooks, keeper(kept, FINAL)], forward)
        return Outputs(kept[FINAL][read], self.head)

    def _own_logits(
        self, inputs: dict[str, Any], hooks: Sequence[SiteHook], last: tuple[Tensor, Tensor]
    ) -> Tensor:
        shape = len(last[0]), self.tail, -1
        with Hooks() as narrowing:
            if self.anatomy.unembedding is not None:
                narrowing.before(
                    self.anatomy.unembedding,
                    lambda args, kwargs: (
                        (args[0][last].view(*shape),),
                        kwargs,
                    ),
                )
            result = run_hooked(self.anatomy, hooks, partial(self.anatomy.model, **inputs))
        logits: Tensor = result.logits
        return logits.squeeze(1) if self.anatomy.unembedding is not None else logits[last]


def with_cache(cache: Any) -> dict[str, Any]:
    return {"past_key_values": cache, "use_cache": True}
