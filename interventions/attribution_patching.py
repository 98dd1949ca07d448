"""Attribution patching: every cell estimated from one gradient, taken by TransformerLens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformer_lens.tools.analysis.attribution_patching import cache_activation_and_gradient

from lenstap.instrument.anatomy import Anatomy
from lenstap.instrument.sites import block_site
from lenstap.instrument.taps import Taps
from lenstap.interventions.edits import Baseline, Edits, Outputs
from lenstap.interventions.hooked import HookedRunner
from lenstap.interventions.metrics import Readout


class _LastToken(Taps):
    """Returns each prompt's outputs, in place of logits for every position."""

    def __init__(self, anatomy: Anatomy, sites: Sequence[str], baseline: Baseline) -> None:
        super().__init__(anatomy, sites)
        self._baseline = baseline

    def forward(self, tokens: object) -> Outputs:  # type: ignore[override]
        # A frozen model builds no graph until something in it asks for a gradient.
        root = (block_site("resid_pre", 0), lambda tensor, hook: tensor.detach().requires_grad_())
        runner = HookedRunner(self.anatomy, self._baseline.outputs.head)
        return runner.forward(self._baseline.prompts, [root])


def gradients(
    anatomy: Anatomy, baseline: Baseline, sites: Sequence[str], readout: Readout
) -> dict[str, Tensor]:
    """Of each prompt's metric, [prompt, position, width] by site."""
    prompts = torch.arange(len(baseline.prompts))

    def total(outputs: Any) -> Tensor:
        return readout(outputs, prompts).sum()

    with torch.enable_grad(), _LastToken(anatomy, sites, baseline) as taps:
        cache = cache_activation_and_gradient(
            taps,
            prompts,
            total,
            list(sites),
        )
    return {
        site: torch.zeros_like(baseline.activations[site]) if found is None else found.flatten(2)
        for site, found in cache.gradients.items()
    }


def first_order_effects(edits: Edits, activation: Tensor, gradient: Tensor) -> Tensor:
    change = (edits.values - edits.overwritten(activation)).float()
    effects = (change * edits.overwritten(gradient)).sum(-1).cpu()
    return torch.zeros(len(edits.prompt)).index_add(0, edits.cell, effects)
