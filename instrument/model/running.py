"""Running any kind of model on our own batches, without disturbing its owner."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from lenstap.core import private
from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.anatomy import Anatomy, learned_prompt

NO_MPS = "MPS has no float64, in which lenstap keeps its sums; use the CPU or CUDA"

_users_default: ContextVar[torch.device | None] = ContextVar("users_default", default=None)
_pauses = 0


@contextmanager
def evaluating(model: Anatomy | nn.Module) -> Iterator[None]:
    """The block in which a study runs a model: `undisturbed`, once it is known to be sound."""
    if isinstance(model, Anatomy):
        module, objection, device = model.model, model.needs_wrapper, model.device
    else:
        module, objection, device = model, learned_prompt(model), next(model.parameters()).device
    if objection or device.type == "mps":
        raise InputError(objection or NO_MPS)
    if isinstance(model, Anatomy) and not _pauses and model.depends_on_batch:
        warn(
            "8-bit quantisation makes a text's states depend on the rest of its batch, so results "
            "can differ from single forwards; llm_int8_threshold=0 or 4 bits avoids that"
        )
    with undisturbed(module):
        yield


@contextmanager
def undisturbed(module: nn.Module) -> Iterator[None]:
    """Eval mode at full precision and without gradients; each module gets its own mode back.

    Watches entered earlier neither see nor count these forwards, so enter your own watch inside.
    A compiled model runs eagerly, which spares it a recompile for each of our shapes and hooks.
    """
    modes = [(inner, inner.training) for inner in module.modules()]
    eager = torch.compiler.set_stance("force_eager") if is_compiled(module) else nullcontext()
    try:
        for inner, _ in modes:
            inner.training = False
        with eager, pausing(), cpu_by_default(), full_precision(), torch.no_grad():
            yield
    finally:
        for inner, training in modes:
            inner.training = training


def is_compiled(module: nn.Module) -> bool:
    """Whether any part went through `torch.compile`, as a module, in place or as a function."""
    return any(map(private.is_compiled, module.modules()))


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 inside float32 products."""
    backends: Any = torch.backends
    settings = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv)
    with ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        reduced = [s for s in settings if s.fp32_precision in ("tf32", "bf16")]
        if any(setting is not backends.cudnn.conv for setting in reduced):
            for setting in settings[:2]:
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            # torch has an older switch too, which raises when it is read and the two disagree.
            with suppress(RuntimeError):
                older = torch.get_float32_matmul_precision()
                stack.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
            for setting in settings[:2]:
                setting.fp32_precision = "ieee"
        if backends.cudnn.conv in reduced and torch.cuda.is_initialized():
            stack.callback(setattr, backends.cudnn.conv, "fp32_precision", "tf32")
            backends.cudnn.conv.fp32_precision = "ieee"
        yield


@contextmanager
def any_shape(anatomy: Anatomy) -> Iterator[None]:
    """For a long stream of batches whose shapes differ.

    oneDNN keeps a GELU kernel for each shape, and these pin the heap, so that freed memory piles
    up. Half precision needs oneDNN for its speed.
    """
    onednn: Any = torch.backends.mkldnn
    with ExitStack() as stack:
        if anatomy.device.type == "cpu" and anatomy.dtype == torch.float32:
            stack.callback(setattr, onednn, "enabled", onednn.enabled)
            onednn.enabled = False
        yield


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Undo `torch.set_default_device` for a block or, as a decorator, for a function."""
    default = torch.get_default_device()
    if default.type == "cpu":
        yield
        return
    token = _users_default.set(default)
    try:
        with torch.device("cpu"):
            yield
    finally:
        _users_default.reset(token)


def open_pauses() -> int:
    return _pauses


@contextmanager
def pausing() -> Iterator[None]:
    """Silence the pausable hooks that exist so far. Those made inside the block do fire."""
    global _pauses
    _pauses += 1
    try:
        yield
    finally:
        _pauses -= 1


def run_trunk(
    anatomy: Anatomy, token_ids: Tensor, mask: Tensor | None = None, **inputs: Any
) -> Any:
    """Everything up to the final state, for the sake of the hooks. Skips the head if it can."""
    return _call(anatomy, anatomy.trunk, token_ids, mask, inputs)


def run_model(
    anatomy: Anatomy, token_ids: Tensor, mask: Tensor | None = None, **inputs: Any
) -> Tensor:
    """The model's own logits: [rows, slots, n], or [rows, n] where it classifies whole texts."""
    require_head(anatomy)
    return logits_in(run_whole(anatomy, token_ids, mask, **inputs))


def run_whole(
    anatomy: Anatomy, token_ids: Tensor, mask: Tensor | None = None, **inputs: Any
) -> Any:
    """Whatever the model returns."""
    return _call(anatomy, anatomy.model, token_ids, mask, inputs)


def logits_in(output: Any) -> Tensor:
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    return first_tensor(output if logits is None else logits)


def first_tensor(output: Any) -> Tensor:
    tensor: Tensor = output if isinstance(output, Tensor) else output[0]
    return tensor


def final_state(anatomy: Anatomy, token_ids: Tensor, mask: Tensor | None = None) -> Tensor:
    """State L + 1, as [rows, slots, d_model]."""
    with keeping_final(anatomy) as kept:
        run_trunk(anatomy, token_ids, mask)
    return kept[0]


@contextmanager
def keeping_final(anatomy: Anatomy) -> Iterator[list[Tensor]]:
    """The list holds the final state of the latest forward."""
    kept: list[Tensor] = []

    def keep(_: nn.Module, __: object, output: Any) -> None:
        kept[:] = [first_tensor(output).clone()]

    last = anatomy.blocks[-1].module if anatomy.final_norm is None else anatomy.final_norm
    with last.register_forward_hook(keep):
        yield kept


def require_head(anatomy: Anatomy) -> None:
    if anatomy.predicts is None:
        remedy = "give lt.adapt its unembedding" if anatomy.adapted else "load it with its head"
        raise InputError(f"{anatomy.name} has no unembedding, and so no logits: {remedy}")


def read_position(
    anatomy: Anatomy, token_ids: Sequence[int], mask_token_id: int | None = None
) -> int:
    """The slot of an unpadded prompt whose final state gives the prompt's logits."""
    require_head(anatomy)
    if anatomy.predicts == "mask":
        masks = [slot for slot, token in enumerate(token_ids) if token == mask_token_id]
        if len(masks) != 1:
            found = "no tokenizer names it" if mask_token_id is None else f"one has {len(masks)}"
            raise InputError(
                f"{anatomy.name} is a masked model, so each prompt needs exactly one mask token, "
                f"at which its logits are read; {found}"
            )
        return masks[0]
    if anatomy.predicts == "classes":
        if anatomy.post_norm and not anatomy.causal:
            return 0
        # transformers reads the last token that is not the padding id, whatever the mask says.
        padding = getattr(anatomy.config, "pad_token_id", None)
        return max((slot for slot, token in enumerate(token_ids) if token != padding), default=0)
    return len(token_ids) - 1


def ordinary_tokens(anatomy: Anatomy, rows: int, slots: int, seed: int = 0) -> Tensor:
    """Random ids for a trial, all different, and none that the config gives a special meaning."""
    configs = (anatomy.config, anatomy.config if anatomy.adapted else anatomy.model.config)
    special = {
        token
        for config in configs
        for name, value in vars(config).items()
        if name.endswith(("token_id", "token_index"))
        for token in (value if isinstance(value, list) else [value])
    }
    # Tokenizers keep their reserved and unused ids at both ends.
    size, generator = anatomy.vocab_size, torch.Generator().manual_seed(seed)
    order = torch.randperm(max(size * 3 // 4, 1), generator=generator, device="cpu") + size // 8
    ordinary = [token for token in order[:1024].tolist() if token not in special] * rows * slots
    return torch.tensor(ordinary[: rows * slots], device=anatomy.device).view(rows, slots)


def _call(
    anatomy: Anatomy,
    module: nn.Module,
    token_ids: Tensor,
    mask: Tensor | None,
    inputs: dict[str, Any],
) -> Any:
    if anatomy.needs_wrapper:
        raise InputError(anatomy.needs_wrapper)
    if not anatomy.adapted:
        return module(input_ids=token_ids, attention_mask=mask, **{"use_cache": False} | inputs)
    with ExitStack() as stack:
        if mask is not None:
            inputs = inputs | {"attention_mask": mask}
            if not _reads_mask(anatomy, mask):
                # Watches and patches read the mask in their hooks, and this one comes after them.
                stack.enter_context(module.register_forward_pre_hook(_drop_mask, with_kwargs=True))
        # A hand-written forward may count on the default device.
        stack.enter_context(_users_default.get() or nullcontext())
        return module(token_ids, **inputs)


def _reads_mask(anatomy: Anatomy, mask: Tensor) -> bool:
    if anatomy.causal:  # We pad on the right, which it cannot see.
        return False
    takes = "attention_mask" in inspect.signature(anatomy.model.forward).parameters
    if not takes and not mask.all():
        raise InputError(
            f"{anatomy.name} reads in both directions and its forward takes no attention_mask, so "
            "texts of different lengths cannot share a batch"
        )
    return takes


def _drop_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {name: value for name, value in kwargs.items() if name != "attention_mask"}
