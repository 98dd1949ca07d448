"""The inputs that the checks share, and how a check answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lenstap.core.errors import LenstapError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.observer import Batch, Observer
from lenstap.instrument.watch.watch import watch

ROWS, SLOTS = 2, 8
_HOOKED = "_output_capturing_hooks_installed"


class Outcome(NamedTuple):
    """ "limited" means that results are right, but that something is slower or not on offer."""

    status: Literal["passed", "limited", "failed"]
    detail: str
    #: The largest relative difference that the check found.
    error: float | None = None


class Seen(Observer):
    """One watched forward."""

    def __init__(self) -> None:
        self.states: dict[int, Tensor] = {}
        self.batch: Batch
        self.output: Any = None

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        self.batch = batch
        self.states[state] = hidden.clone() if batch.keep is None else hidden[batch.keep]


@dataclass(eq=False)
class Trial:
    """Random tokens, so that no tokenizer is needed."""

    anatomy: Anatomy
    seed: int

    @cached_property
    def tokens(self) -> Tensor:
        """[ROWS, SLOTS], all different, and none that the config gives a special meaning."""
        configs = (self.anatomy.model.config.to_dict(), self.anatomy.config.to_dict())
        special = {
            token
            for config in configs
            for name, value in config.items()
            if name.endswith(("token_id", "token_index"))
            for token in (value if isinstance(value, list) else [value])
        }
        # Tokenizers keep their reserved and unused ids at both ends.
        size, generator = self.anatomy.vocab_size, torch.Generator().manual_seed(self.seed)
        order = (torch.randperm(size * 3 // 4, generator=generator) + size // 8).tolist()
        ordinary = [token for token in order[:1024] if token not in special] * ROWS * SLOTS
        return torch.tensor(ordinary[: ROWS * SLOTS]).view(ROWS, SLOTS).to(self.anatomy.device)

    @cached_property
    def plain(self) -> Seen:
        with _leaving_no_hooks(self.anatomy.model):
            return self.watched(self.tokens, output_hidden_states=True)

    @property
    def tolerance(self) -> float:
        """Relative. Kernels differ by batch shape, and each block rounds afresh."""
        return max(2e-3, 8 * torch.finfo(self.anatomy.dtype).eps)

    def state(self, number: int) -> Tensor:
        """[ROWS, SLOTS, d_model] of the plain forward."""
        return self.plain.states[number].reshape(ROWS, SLOTS, -1)

    def logits(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.anatomy.model(input_ids=tokens, use_cache=False).logits
        return logits

    def watched(self, tokens: Tensor, **inputs: Any) -> Seen:
        seen = Seen()
        with watch(self.anatomy.model, seen):
            seen.output = self.anatomy.model(input_ids=tokens, use_cache=False, **inputs)
        if missing := sorted(set(range(self.anatomy.n_states)) - set(seen.states)):
            raise LenstapError(f"the forward never reaches states {missing}")
        return seen

    def judge(self, error: float, passed: str, failed: str) -> Outcome:
        if error <= self.tolerance:
            return Outcome("passed", passed, error)
        return Outcome("failed", failed, error)


@contextmanager
def _leaving_no_hooks(model: nn.Module) -> Iterator[None]:
    """Asked for hidden states, transformers hooks a model for good, and it no longer pickles."""
    before = [(m, set(m._forward_hooks), vars(m).get(_HOOKED)) for m in model.modules()]
    try:
        yield
    finally:
        for module, keys, was_hooked in before:
            for key, hook in list(module._forward_hooks.items()):
                if key not in keys and getattr(hook, "__name__", "") == "output_capturing_hook":
                    del module._forward_hooks[key]
            if not was_hooked:
                vars(module).pop(_HOOKED, None)


def difference(actual: Tensor, expected: Tensor) -> float:
    """The largest distance between vectors, relative to the expected one's length."""
    if actual.shape != expected.shape:
        return torch.inf
    expected = expected.to(actual.device, torch.float32)
    distance = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return float(distance.nan_to_num(nan=torch.inf).max())


def logit_difference(actual: Tensor, expected: Tensor) -> float:
    """Without the common offset, which can be hundreds of times the logits' spread."""
    offset = expected.float().mean(-1, keepdim=True)
    return difference(actual - offset, expected - offset)
