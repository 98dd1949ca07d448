"""From the final state to logits: in float32, and checked against the model."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.model import running
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.architectures import HeadStep
from lenstap.instrument.model.lockstep import is_shard, together
from lenstap.instrument.model.rounding import tolerance
from lenstap.instrument.model.tensor_parallel import SplitRows
from lenstap.instrument.model.weights import device_of, fetched, is_sharded, plain, shape_of

# Vocabulary rows at a time: a half-precision matrix is never widened whole, and on a CPU blocks
# that stay in the cache are faster than one product.
_BLOCK_ROWS = 2048
# A power of two, so exact in any dtype, and large enough that a bias costs the weights no digits.
_PROBE_LENGTH = 256

_faithful: WeakKeyDictionary[Anatomy, bool] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Unembedding:
    """A model's head. Half precision would round Pythia's logits, near 840, to steps of 0.5."""

    #: [logits, width], with any adapter merged in. Under tensor parallelism it is `SplitRows`.
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None
    #: What the head does to the final state before the matrix, as BERT's does.
    transform: HeadStep | None = None

    @classmethod
    def of(cls, anatomy: Anatomy) -> "Unembedding":
        """The head as it is now. The first call for an anatomy tries it on a few tokens."""
        running.require_head(anatomy)
        *before, last = anatomy.head_steps
        assert isinstance(last, nn.Module)

        def setting(name: str) -> float | None:
            return getattr(anatomy.config, name, None) if anatomy.predicts == "next" else None

        scale = (setting("logit_scale") or 1.0) * (setting("lm_head_multiplier") or 1.0)
        head = cls(
            *_matrix(last, anatomy),
            scale=scale / (setting("logits_scaling") or 1.0),
            soft_cap=setting("final_logit_softcapping") or setting("logits_soft_cap"),
            transform=partial(_transform, before) if before else None,
        )
        if anatomy not in _faithful:
            _faithful[anatomy] = _gives_models_logits(head, anatomy)
        if not _faithful[anatomy]:
            raise InputError(
                f"the logits of {anatomy.name} are more than its head applied to the final state, "
                "so they cannot be read from states"
            )
        return head

    def logits(self, final: Tensor) -> Tensor:
        """[..., d_model] to [..., logits]."""
        with running.full_precision():
            hidden, weight = self._hidden(final), self.weight
            if isinstance(weight, SplitRows):
                return self._finish(cast(SplitRows, weight).times(hidden, _product), self.bias)
            return self._finish(_product(weight, hidden), self.bias)

    def logits_of(self, final: Tensor, token_ids: Tensor) -> Tensor:
        """[n, d_model] and [n, k] to [n, k], without the rest of the vocabulary."""
        token_ids = to_device(token_ids, self.weight.device)
        if token_ids.shape[1] * self.weight.shape[1] > 4 * len(self.weight):
            return self.logits(final).gather(1, token_ids)  # Less memory than k rows for each.
        with running.full_precision():
            raw = (self.weight[token_ids].float() * self._hidden(final)[:, None]).sum(-1)
            return self._finish(raw, None if self.bias is None else self.bias[token_ids])

    def log_normaliser(self, final: Tensor) -> Tensor:
        """[n, d_model] to [n]: the logits' logsumexp. On a CPU they are never put together."""
        if isinstance(self.weight, SplitRows) or self.weight.is_cuda:
            return self.logits(final).logsumexp(-1)
        with running.full_precision():
            hidden, blocks = self._hidden(final), self.weight.split(_BLOCK_ROWS)
            biases = [None] * len(blocks) if self.bias is None else self.bias.split(_BLOCK_ROWS)
            parts = [
                self._finish(hidden @ rows.float().T, bias).logsumexp(-1)
                for rows, bias in zip(blocks, biases, strict=True)
            ]
            return torch.stack(parts).logsumexp(0)

    def _hidden(self, final: Tensor) -> Tensor:
        hidden = final if self.transform is None else self.transform(final.float())
        return hidden.to(self.weight.device, torch.float32)

    def _finish(self, raw: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            raw = raw + bias.float()
        if self.scale != 1.0:
            raw = raw * self.scale
        return torch.tanh(raw / self.soft_cap) * self.soft_cap if self.soft_cap else raw


def _product(weight: Tensor, hidden: Tensor) -> Tensor:
    columns = hidden.reshape(-1, hidden.shape[-1]).T
    # On a GPU each block costs a launch, and float32 needs no widening.
    whole = weight.is_cuda and weight.dtype == torch.float32
    blocks = weight.split(len(weight) if whole else _BLOCK_ROWS)
    raw = torch.cat([(rows.float() @ columns).T for rows in blocks], 1)
    return raw.view(*hidden.shape[:-1], len(weight))


def _matrix(layer: nn.Module, anatomy: Anatomy) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that a linear layer amounts to."""
    inner: Any = getattr(layer, "original_component", layer)  # A bridge wraps the layer.
    sharded = any(is_shard(m, w) for m in layer.modules() for w in m.parameters(recurse=False))
    with together(anatomy.outermost) if sharded else nullcontext():
        if type(inner).forward is not nn.Linear.forward or _is_quantised(inner.weight):
            return _matrix_by_running(layer, anatomy)
        with fetched(inner):
            weight, bias = inner.weight, inner.bias
            if weight.shape != shape_of(weight):
                raise InputError(f"the unembedding of {anatomy.name} is sharded, and out of reach")
            by_rows = hasattr(weight, "placements") and weight.placements[-1].is_shard(0)
            matrix = cast(Tensor, SplitRows(weight)) if by_rows else plain(weight)
            return matrix, None if bias is None else plain(bias)


def _matrix_by_running(layer: nn.Module, anatomy: Anatomy) -> tuple[Tensor, Tensor]:
    """Adapters and quantisers keep weights in many forms, but each can be run on unit vectors."""
    width = getattr(layer, "in_features", anatomy.d_model)
    with running.undisturbed(layer):
        units = torch.eye(width + 1, width, dtype=anatomy.dtype, device=device_of(layer))
        bias = layer(units[-1:]).float()
        columns = [layer(part * _PROBE_LENGTH).float() - bias for part in units[:-1].split(512)]
    return torch.cat([part.T for part in columns], 1).div_(_PROBE_LENGTH), bias[0]


def _is_quantised(weight: Any) -> bool:
    packed = hasattr(weight, "__tensor_flatten__") and not hasattr(weight, "device_mesh")
    return packed or not weight.is_floating_point()


def _transform(steps: Sequence[HeadStep], hidden: Tensor) -> Tensor:
    for step in steps:
        weights = dict(step.named_parameters()) if isinstance(step, nn.Module) else {}
        if not isinstance(step, nn.Module) or not weights:
            hidden = step(hidden)
            continue
        hidden, wants_gradient = hidden.to(device_of(step)), torch.is_grad_enabled()
        with running.undisturbed(step), torch.set_grad_enabled(wants_gradient):
            if is_sharded(step) or any(w.is_meta or _is_quantised(w) for w in weights.values()):
                own = next((w.dtype for w in weights.values() if w.is_floating_point()), None)
                hidden = step(hidden.to(own or hidden.dtype)).float()
            else:
                widened = {name: weight.detach().float() for name, weight in weights.items()}
                hidden = torch.func.functional_call(step, widened, (hidden,))
    return hidden


def _gives_models_logits(head: Unembedding, anatomy: Anatomy) -> bool:
    """False only on evidence. Inside a user's loop, the model may not be ours to run."""
    in_study = running.open_pauses() > 0
    if not in_study and is_sharded(anatomy.model):
        return True
    with running.undisturbed(anatomy.model):
        token_ids = running.ordinary_tokens(anatomy, 1, 4)
        try:
            with running.keeping_final(anatomy) as kept:
                own = running.run_model(anatomy, token_ids).float()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # An open patch or a user's hook may fit only the user's own batches.
            return True
        if anatomy.predicts == "classes":
            final = kept[0][:, running.read_position(anatomy, token_ids[0].tolist())]
        else:  # Some hand-written models unembed only their last token.
            final, own = kept[0][:, -1], own.reshape(-1, own.shape[-1])[-1:]
        try:
            ours = head.logits(final).to(own.device)
        except RuntimeError:  # The final state is not even as wide as the head's input.
            return False
        if ours.shape != own.shape:
            return False
        size = own.norm()
        if own.shape[1] < 64:  # A few logits may all be near 0 by chance.
            terms = head._hidden(final) * head.weight[:].float() * head.scale
            size = size + terms.norm().to(size.device)
        return bool((ours - own).norm() <= tolerance(anatomy) * size)
