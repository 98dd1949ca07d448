"""Taking a norm apart: normalise, multiply by the gain, add the bias."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

#: The state before the last block, and then what each operation leaves.
STEPS = ("before", "block", "normalise", "gain", "bias")
# Long enough that epsilon is negligible, and short enough for float16 to square.
_PROBE_SIZE = 64.0
_EPSILON = 1e-5  # Torch's default, for a module that does not state its own.


@dataclass(frozen=True, eq=False)
class AffineNorm:
    """A LayerNorm (`centred`) or an RMSNorm, in float64 on the CPU."""

    gain: Tensor
    bias: Tensor
    centred: bool
    epsilon: float

    @classmethod
    def of(cls, module: nn.Module | None, like: Tensor) -> "AffineNorm | None":
        """Measure a norm module, or give None. `like` has its width, dtype and device.

        Gain and bias are measured, not read: Gemma stores the gain minus one, and OLMo none.
        """
        if module is None:
            return None
        width = like.shape[-1]
        signs = torch.ones(width, dtype=torch.float64)
        signs[1::2] = -1
        trial = torch.randn(4, width, generator=torch.Generator().manual_seed(0)) + 1
        inputs = torch.cat([torch.stack([0 * signs, _PROBE_SIZE * signs]), trial]).to(like)
        with torch.no_grad():
            outputs = module.forward(inputs[None])[0].double().cpu()
        inputs, bias = inputs.double().cpu(), outputs[0]
        epsilon = getattr(module, "eps", None) or getattr(module, "variance_epsilon", _EPSILON)
        tolerance = max(1e-4, 4 * torch.finfo(like.dtype).eps)
        for centred in (True, False):
            bare = cls(signs.abs(), 0 * bias, centred, float(epsilon)).normalise(inputs)
            gain = (outputs[1] - bias) / bare[1]
            if (bare * gain + bias - outputs).norm() <= tolerance * outputs.norm():
                return cls(gain, bias, centred, float(epsilon))
        return None

    def normalise(self, vectors: Tensor, whole: Tensor | None = None) -> Tensor:
        """Normalise without gain or bias. Parts of a `whole` share its scale, and so sum to it."""
        vectors = self._centre(vectors)
        whole = vectors if whole is None else self._centre(whole)
        return vectors / (whole.square().mean(-1, keepdim=True) + self.epsilon).sqrt()

    def _centre(self, vectors: Tensor) -> Tensor:
        vectors = vectors.cpu().double()
        return vectors - vectors.mean(-1, keepdim=True) if self.centred else vectors


def culprit(separations: dict[str, float]) -> str | None:
    """The step that loses the most separation, if there was some and the steps lose any."""
    names, values = list(separations), list(separations.values())
    if not values[0] > max(values[-1], 0):
        return None
    return names[max(range(1, len(names)), key=lambda step: values[step - 1] - values[step])]
