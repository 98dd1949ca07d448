"""The step that `lenstap profile` measures, and that an estimate traces."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.instrument.model.anatomy import Anatomy


def enable_checkpointing(model: Any, **settings: Any) -> None:
    # transformers has renamed this, and warns of the older name.
    newer = getattr(model, "activation_checkpointing_enable", None)
    (newer or model.gradient_checkpointing_enable)(settings or None)


@dataclass(frozen=True, kw_only=True)
class Workload:
    batch: int
    length: int
    mode: str
    optimizer: str
    checkpointing: bool
    autocast: str | None

    def __post_init__(self) -> None:
        require_count("batch", self.batch)
        require_count("length", self.length)
        require_choice("mode", self.mode, ("train", "inference", "generate"))
        require_choice("optimizer", self.optimizer, ("adamw", "fused-adamw", "sgd", "none"))
        require_choice("autocast", self.autocast, (None, "bfloat16", "float16"))
        if self.checkpointing and self.mode != "train":
            raise InputError(f"checkpointing applies to mode 'train' only, not {self.mode!r}")

    def prepare(
        self, anatomy: Anatomy, *, foreach: bool | None = None, **checkpoint: Any
    ) -> Optimizer | None:
        """Set up a model that nobody else uses, and make its optimizer."""
        model, limit = anatomy.model, anatomy.context_length
        if limit is not None and self.length > limit:
            raise InputError(f"length {self.length} is over {anatomy.name}'s context of {limit}")
        model.train(self.mode == "train")
        if self.checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(f"{anatomy.name} does not support gradient checkpointing")
            enable_checkpointing(model, use_reentrant=False, **checkpoint)
        if self.mode != "train" or self.optimizer == "none":
            return None
        if self.optimizer == "sgd":
            return torch.optim.SGD(model.parameters(), lr=1e-5, foreach=foreach)
        if self.optimizer == "fused-adamw":
            return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        return torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=foreach)

    def step(self, anatomy: Anatomy, optimizer: Optimizer | None, tokens: torch.Tensor) -> None:
        model = anatomy.model
        if self.mode != "train":
            # Generation reads the last position only. Its cache is largest at the full length.
            can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
            last = {"logits_to_keep": 1} if self.mode == "generate" and can_skip else {}
            with torch.no_grad():
                self._call(model, tokens, use_cache=True, **last)
            return
        self._call(model, tokens, labels=tokens, use_cache=False).loss.backward()
        if optimizer is not None:
            optimizer.step()
        model.zero_grad()

    def _call(self, model: Callable[..., Any], tokens: torch.Tensor, **given: Any) -> Any:
        dtype = None if self.autocast is None else getattr(torch, self.autocast)
        with torch.autocast(tokens.device.type, dtype, enabled=dtype is not None):
            return model(input_ids=tokens, **given)
