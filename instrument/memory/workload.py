"""The step that `lenstap profile` measures, and that an estimate traces."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lenstap.core.errors import InputError, first_line, require_choice, require_count
from lenstap.instrument.memory.layers import Layers
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import first_tensor

#: PEFT's names for the tasks whose head trains beside the adapters.
_TASKS = {"classes": "SEQ_CLS", "tags": "TOKEN_CLS"}


def enable_checkpointing(model: Any, **settings: Any) -> None:
    # transformers has renamed this, and warns of the older name.
    newer = getattr(model, "activation_checkpointing_enable", None)
    (newer or model.gradient_checkpointing_enable)(settings or None)


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise InputError("LoRA needs peft: pip install peft") from None
    return peft


@dataclass(frozen=True, kw_only=True)
class Workload:
    batch: int
    length: int
    mode: str
    optimizer: str
    checkpointing: bool
    autocast: str | None
    lora: int | None = None
    lora_targets: Sequence[str] = ()
    freeze: Sequence[str] = ()

    def __post_init__(self) -> None:
        require_count("batch", self.batch)
        require_count("length", self.length)
        require_choice("mode", self.mode, ("train", "inference", "generate"))
        require_choice("optimizer", self.optimizer, ("adamw", "fused-adamw", "sgd", "none"))
        require_choice("autocast", self.autocast, (None, "bfloat16", "float16"))
        for name in ("lora_targets", "freeze"):
            given = getattr(self, name)
            names = list(given) if isinstance(given, list | tuple) else [given]
            if not all(isinstance(one, str) for one in names):
                raise InputError(f"{name} must be a name or a list of names; got {given!r}")
            object.__setattr__(self, name, names)
        for name in ("checkpointing", "freeze"):
            if getattr(self, name) and self.mode != "train":
                raise InputError(f"{name} applies to mode 'train' only, not {self.mode!r}")
        if self.lora is not None:
            require_count("lora", self.lora)
        elif self.lora_targets:
            raise InputError("lora_targets goes with lora, which gives the adapters' rank")

    def prepare(
        self, anatomy: Anatomy, *, foreach: bool | None = None, **checkpoint: Any
    ) -> Optimizer | None:
        """Set up a model that nobody else uses, and make its optimizer."""
        model, limit = anatomy.model, anatomy.context_length
        if anatomy.needs_wrapper:
            raise InputError(anatomy.needs_wrapper)
        if limit is not None and self.length > limit:
            raise InputError(f"length {self.length} is over {anatomy.name}'s context of {limit}")
        if self.mode == "generate" and anatomy.predicts != "next":
            raise InputError(f"{anatomy.name} does not generate text; use mode 'inference'")
        if anatomy.predicts == "classes":
            config = model.config
            # A decoder takes no batch unless it can tell which tokens are padding.
            config.pad_token_id = getattr(config, "pad_token_id", None) or 0
            is_score = config.num_labels == 1
            config.problem_type = "regression" if is_score else "single_label_classification"
        model.train(self.mode == "train")
        if self.mode != "train":
            return None
        if self.checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(f"{anatomy.name} does not support gradient checkpointing")
            enable_checkpointing(model, use_reentrant=False, **checkpoint)
        return self._optimizer(self._trained(anatomy), foreach)

    def with_adapters(self, model: Any) -> Any:
        """The model with the adapters that are to train, if any. It is changed in place."""
        if hasattr(model, "peft_config"):
            if self.lora is not None:
                raise InputError("this model is an adapter already; leave out lora")
            model.set_adapter(model.active_adapter)  # It was loaded frozen.
            return model
        if self.lora is None:
            return model
        peft, targets = import_peft(), list(self.lora_targets)
        is_all = targets == ["all-linear"]
        settings = peft.LoraConfig(
            r=self.lora,
            target_modules=targets[0] if is_all else targets or None,
            task_type=_TASKS.get(Anatomy.of(model).predicts or ""),
        )
        # peft passes over a misspelt target if another one matches.
        names = [f".{name}" for name, _ in model.named_modules()]
        for target in () if is_all else targets:
            if not any(name.endswith(f".{target}") for name in names):
                raise InputError(f"the LoRA target {target!r} ends the name of no module")
        try:
            return peft.get_peft_model(model, settings)
        except ValueError as error:
            raise InputError(f"cannot add LoRA to this model: {first_line(error)}") from error

    def _trained(self, anatomy: Anatomy) -> list[nn.Parameter]:
        """Freezes what `freeze` names, by its row in the table or by its own name."""
        named: list[tuple[str, Tensor]] = [*anatomy.model.named_parameters(remove_duplicate=False)]
        for sublayers in (False, True):
            layers = Layers(anatomy, sublayers=sublayers)
            named += [(layer.name, p) for layer in layers for p in layer.parameters()]
        for pattern in self.freeze:
            if not (matches := [p for name, p in named if fnmatchcase(name, pattern)]):
                raise InputError(
                    f"freeze: {pattern!r} matches no layer, such as 'blocks.0', and no parameter, "
                    f"such as {named[0][0]!r}"
                )
            for parameter in matches:
                parameter.requires_grad_(False)
        if not (trained := [p for p in anatomy.model.parameters() if p.requires_grad]):
            raise InputError("every weight is frozen, so nothing trains; use mode 'inference'")
        return trained

    def _optimizer(self, trained: list[nn.Parameter], foreach: bool | None) -> Optimizer | None:
        if self.optimizer == "none":
            return None
        if self.optimizer == "sgd":
            return torch.optim.SGD(trained, lr=1e-5, foreach=foreach)
        if self.optimizer == "fused-adamw":
            return torch.optim.AdamW(trained, lr=1e-5, fused=True)
        return torch.optim.AdamW(trained, lr=1e-5, foreach=foreach)

    def step(self, anatomy: Anatomy, optimizer: Optimizer | None, tokens: Tensor) -> None:
        if self.mode != "train":
            # Generation reads the last position only. Its cache is largest at the full length.
            can_skip = "logits_to_keep" in inspect.signature(anatomy.model.forward).parameters
            last = {"logits_to_keep": 1} if self.mode == "generate" and can_skip else {}
            with torch.no_grad():
                self._call(anatomy, tokens, use_cache=anatomy.predicts == "next", **last)
            return
        self._loss(anatomy, tokens).backward()
        if optimizer is not None:
            optimizer.step()
        anatomy.model.zero_grad()

    def _loss(self, anatomy: Anatomy, tokens: Tensor) -> Tensor:
        if anatomy.predicts is None:
            return first_tensor(self._call(anatomy, tokens, use_cache=False)).mean()
        labels = tokens
        if anatomy.predicts == "tags":
            labels = torch.zeros_like(tokens)
        elif anatomy.predicts == "classes":
            is_score = anatomy.model.config.problem_type == "regression"
            labels = torch.zeros_like(tokens[:, 0], dtype=anatomy.dtype if is_score else None)
        loss: Tensor = self._call(anatomy, tokens, labels=labels, use_cache=False).loss
        return loss

    def _call(self, anatomy: Anatomy, tokens: Tensor, **given: Any) -> Any:
        dtype = None if self.autocast is None else getattr(torch, self.autocast)
        with torch.autocast(tokens.device.type, dtype, enabled=dtype is not None):
            return anatomy.model(input_ids=tokens, **given)
