"""From the final state to logits, always in float32."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lenstap.core.errors import InputError

if TYPE_CHECKING:
    from lenstap.instrument.model.anatomy import Anatomy

# Vocabulary rows at a time: a half-precision matrix is never widened whole, and on a CPU blocks
# that stay in the cache are faster than one product.
_BLOCK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Unembedding:
    """An unembedding. Half precision would round Pythia's logits, near 840, to steps of 0.5."""

    weight: Tensor  # [vocabulary, d_model]
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None

    @classmethod
    def of(cls, anatomy: "Anatomy") -> "Unembedding":
        weight = getattr(anatomy.unembedding, "weight", None)
        if not isinstance(weight, Tensor):
            raise InputError(f"{anatomy.name} has no unembedding: load it as a causal LM")
        bias = getattr(anatomy.unembedding, "bias", None)

        def setting(name: str) -> float | None:
            value: float | None = getattr(anatomy.config, name, None)
            return value

        scale = (setting("logit_scale") or 1.0) * (setting("lm_head_multiplier") or 1.0)
        return cls(
            weight.detach(),
            None if bias is None else bias.detach(),
            scale / (setting("logits_scaling") or 1.0),
            setting("final_logit_softcapping") or setting("logits_soft_cap"),
        )

    def logits(self, final: Tensor) -> Tensor:
        """[..., d_model] to [..., vocabulary]."""
        final = final.to(self.weight.device, torch.float32)
        columns = final.reshape(-1, final.shape[-1]).T
        raw = torch.cat([(rows.float() @ columns).T for rows in self.weight.split(_BLOCK_ROWS)], 1)
        return self._finish(raw.view(*final.shape[:-1], len(self.weight)), self.bias)

    def logits_of(self, final: Tensor, token_ids: Tensor) -> Tensor:
        """[n, d_model] and [n, k] to [n, k], without the rest of the vocabulary."""
        token_ids = token_ids.to(self.weight.device)
        final = final.to(self.weight.device, torch.float32)
        needed, columns = token_ids.unique(return_inverse=True)
        raw = (final @ self.weight[needed].float().T).gather(1, columns)
        return self._finish(raw, None if self.bias is None else self.bias[token_ids])

    def _finish(self, raw: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            raw = raw + bias.float()
        if self.scale != 1.0:
            raw = raw * self.scale
        return torch.tanh(raw / self.soft_cap) * self.soft_cap if self.soft_cap else raw
