"""Patched runs the ordinary way: one whole hooked forward for each cell."""

from collections.abc import Callable, Iterator, Sequence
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
from lenstap.interventions.engine.edits import Edits, Outputs, Prompt, Recording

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

    def __init__(self, anatomy: Anatomy, head: Unembedding | None) -> None:
        self.anatomy, self.head = anatomy, head

    def record(self, prompts: Sequence[Prompt], sites: Sequence[str]) -> Recording:
        activations: dict[str, Tensor] = {}
        outputs = self.forward(prompts, [keeper(activations, site) for site in sites])
        return Recording(prompts, activations, outputs)

    def run(
        self, baseline: Recording, site: str, edits: Edits, max_tokens: int
    ) -> Iterator[tuple[Tensor, Outputs]]:
        for batch in by_length(baseline.lengths[edits.prompt].tolist(), max_tokens):
            cells = torch.tensor(batch)
            part = edits.cells(cells)
            prompts = [baseline.prompts[index] for index in part.prompt.tolist()]
            yield cells, self.forward(prompts, [(site, part.hook(part.cell, part.position))])

    def forward(
        self, prompts: Sequence[Prompt], hooks: Sequence[SiteHook], cache: Any = None
    ) -> Outputs:
        token_ids, mask = pad_right(prompts, self.anatomy.device)
        last = torch.arange(len(prompts)), torch.tensor([len(prompt) - 1 for prompt in prompts])
        inputs: dict[str, Any] = {"input_ids": token_ids, "attention_mask": mask}
        inputs |= {"use_cache": False} if cache is None else with_cache(cache)
        if self.head is None:
            return Outputs(self._own_logits(inputs, hooks, last), None)
        kept: dict[str, Tensor] = {}
        run_hooked(
            self.anatomy, [*hooks, keeper(kept, FINAL)], partial(self.anatomy.trunk, **inputs)
        )
        return Outputs(kept[FINAL][last], self.head)

    def _own_logits(
        self, inputs: dict[str, Any], hooks: Sequence[SiteHook], last: tuple[Tensor, Tensor]
    ) -> Tensor:
        with Hooks() as narrowing:
            if self.anatomy.unembedding is not None:
                narrowing.before(
                    self.anatomy.unembedding,
                    lambda args, kwargs: ((args[0][last][:, None],), kwargs),
                )
            result = run_hooked(self.anatomy, hooks, partial(self.anatomy.model, **inputs))
        logits: Tensor = result.logits
        return logits[:, 0] if logits.shape[1] == 1 else logits[last]


def with_cache(cache: Any) -> dict[str, Any]:
    return {"past_key_values": cache, "use_cache": True}
