"""Running any kind of model on our own batches, without disturbing its owner."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lenstap.core import private
from lenstap.core.errors import InputError, warn
from lenstap.instrument.model import lockstep
from lenstap.instrument.model.anatomy import Anatomy, learned_prompt

P = ParamSpec("P")
R = TypeVar("R")

NO_MPS = "MPS has no float64, in which lenstap keeps its sums; use the CPU or CUDA"

#: Inputs that `collate` gives in place of pixels: [rows, slots, d_model], and where they go.
IMAGE_EMBEDS, IMAGE_SLOTS = "image_embeds_by_token", "image_slots"

_users_default: ContextVar[torch.device | None] = ContextVar("users_default", default=None)
_pauses = ContextVar("pauses", default=0)
_locks: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
#: Fields that say where and when a value was read. Each rank may have its own copy of a file.
_OF_ONE_RANK = ("name", "origin", "manifest")
_COMPARED_VALUES = 2**16


class _Switches:
    """Process-wide settings. What overlapping calls flip is put back when the last one ends."""

    def __init__(self) -> None:
        self._lock, self._undo = threading.RLock(), ExitStack()
        self._holders: set[object] = set()

    @contextmanager
    def flipped(self, flip: Callable[[ExitStack], object]) -> Iterator[None]:
        """`flip` changes what is not yet as it should be, and puts the undoing on its stack."""
        holder = object()
        try:
            with self._lock:
                self._holders.add(holder)
                flip(self._undo)
            yield
        finally:
            with self._lock:
                self._holders.discard(holder)
                if not self._holders:
                    self._undo.close()


_precision, _onednn, _stance = _Switches(), _Switches(), _Switches()


def entry_point(study: Callable[P, R]) -> Callable[P, R]:
    """For a public study: the CPU is the default device, and a sharded model's ranks keep step."""

    @wraps(study)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        given = (a.outermost if isinstance(a, Anatomy) else a for a in (*args, *kwargs.values()))
        with cpu_by_default(), lockstep.together(*(a for a in given if isinstance(a, nn.Module))):
            if (step := lockstep.current()) and step.group:
                named = dict(zip(inspect.signature(study).parameters, args, strict=False)) | kwargs
                # Ranks may save in different folders, but naming the model for one takes them all.
                named |= {"progress": None, "checkpoint": named.get("checkpoint") is not None}
                step.require_same("arguments", repr([study.__name__, sorted(named)]))
                for name in sorted(named):
                    step.require_same(f"arguments ({name})", repr(_plain_data(named[name])))
            return study(*args, **kwargs)

    return run


def _plain_data(value: Any) -> Any:
    """What an argument holds, as far as that is numbers and text."""
    value = value.outermost if isinstance(value, Anatomy) else getattr(value, "__self__", value)
    if isinstance(value, nn.Module):  # Such as a donor, or an autoencoder.
        weights = [] if lockstep.is_sharded(value) else value.parameters()
        value = [weight.detach().flatten()[:16] for weight in weights if not weight.is_meta]
    if isinstance(value, pd.DataFrame):
        value = value.to_numpy()
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    elif is_dataclass(value) and not isinstance(value, type):
        own = [f.name for f in fields(value) if f.repr and f.name not in _OF_ONE_RANK]
        value = list(value) if isinstance(value, Sequence) else [getattr(value, n) for n in own]
    if isinstance(value, Tensor | np.ndarray):  # It may be a whole corpus.
        flat = value.reshape(-1)
        value = flat[:: len(flat) // _COMPARED_VALUES | 1]
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain_data(item) for item in value]
    return value if isinstance(value, str | int | float | slice | range) else None


@contextmanager
def evaluating(model: Anatomy | nn.Module) -> Iterator[None]:
    """The block in which a study runs a model: `undisturbed`, once it is known to be sound."""
    if isinstance(model, Anatomy):
        module, objection, device = model.outermost, model.needs_wrapper, model.device
    else:
        module, objection, device = model, learned_prompt(model), next(model.parameters()).device
    if objection or device.type == "mps":
        raise InputError(objection or NO_MPS)
    if isinstance(model, Anatomy) and not open_pauses() and model.depends_on_batch:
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
    Studies of one model in several threads take turns.
    """
    first_part = next(
        inner for inner in module.modules() if not any(True for _ in inner.children())
    )
    with lockstep.together(module), _locks.setdefault(first_part, threading.RLock()):
        found = [_AsFound(inner) for inner in module.modules()]
        try:
            for inner in module.modules():
                inner.training = False
                # accelerate's mixed precision wraps a model's forward in an autocast of its own.
                if {"forward", "_original_forward"} <= vars(inner).keys():
                    vars(inner)["forward"] = vars(inner)["_original_forward"]
            eager = _stance.flipped(_run_eagerly) if is_compiled(module) else nullcontext()
            with eager, pausing(), cpu_by_default(), full_precision(), torch.no_grad():
                yield
        except KeyboardInterrupt:  # It may have come while hooks were being added or removed.
            for each in found:
                each.drop_later_hooks()
            raise
        finally:
            try:
                for each in found:
                    each.restore()
            except KeyboardInterrupt:
                for each in found:
                    each.restore()
                raise


class _AsFound:
    """A module's mode, forward and hooks before a study."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._training = module, module.training
        self._forward = vars(module).get("forward")
        self._tables = [private.hook_tables(module, before=before) for before in (True, False)]
        self._hooks = [hook for table, _ in self._tables for hook in table.values()]

    def restore(self) -> None:
        own = vars(self._module)
        own["training"] = self._training
        if self._forward is None:
            own.pop("forward", None)
        else:
            own["forward"] = self._forward

    def drop_later_hooks(self) -> None:
        for table, flags in self._tables:
            for key, hook in list(table.items()):
                source = getattr(getattr(hook, "func", hook), "__module__", None) or ""
                if source.startswith("lenstap.") and hook not in self._hooks:
                    getattr(hook, "remove_all", lambda: None)()
                    table.pop(key, None)
                    flags.pop(key, None)


def _run_eagerly(undo: ExitStack) -> None:
    undo.enter_context(torch.compiler.set_stance("force_eager"))


def is_compiled(module: nn.Module) -> bool:
    """Whether any part went through `torch.compile`, as a module, in place or as a function."""
    return any(map(private.is_compiled, module.modules()))


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 inside float32 products."""
    with ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        with _precision.flipped(_use_ieee):
            yield


def _use_ieee(undo: ExitStack) -> None:
    backends: Any = torch.backends
    products, conv = (backends.cuda.matmul, backends.mkldnn.matmul), backends.cudnn.conv
    if any(setting.fp32_precision in ("tf32", "bf16") for setting in products):
        for setting in products:
            undo.callback(setattr, setting, "fp32_precision", _own_precision(setting))
        # torch has an older switch too, which raises when it is read and the two disagree.
        with suppress(RuntimeError):
            older = torch.get_float32_matmul_precision()
            undo.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        for setting in products:
            setting.fp32_precision = "ieee"
    # Its default cannot be written back, so it is changed through its parent if that works.
    for setting in (backends.cudnn, conv):
        if conv.fp32_precision == "tf32" and torch.cuda.is_initialized():
            undo.callback(setattr, setting, "fp32_precision", _own_precision(setting))
            setting.fp32_precision = "ieee"


def _own_precision(setting: Any) -> str:
    """What was set on this switch itself. Reading it gives what it inherits from wider ones."""
    with ExitStack() as stack:
        wider: Any
        for wider in (torch.backends, torch.backends.cudnn):
            if wider is not setting:
                stack.callback(setattr, wider, "fp32_precision", wider.fp32_precision)
                wider.fp32_precision = "none"
        return str(setting.fp32_precision)


@contextmanager
def any_shape(anatomy: Anatomy) -> Iterator[None]:
    """For a long stream of batches whose shapes differ.

    oneDNN keeps a GELU kernel for each shape, and these pin the heap, so that freed memory piles
    up. Half precision needs oneDNN for its speed.
    """
    on_cpu = anatomy.device.type == "cpu" and anatomy.dtype == torch.float32
    with _onednn.flipped(_turn_off_onednn) if on_cpu else nullcontext():
        yield


def _turn_off_onednn(undo: ExitStack) -> None:
    onednn: Any = torch.backends.mkldnn
    if onednn.enabled:
        undo.callback(setattr, onednn, "enabled", True)
        onednn.enabled = False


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
    return _pauses.get()


@contextmanager
def pausing() -> Iterator[None]:
    """In this thread, silence the pausable hooks that exist so far. Later ones do fire."""
    depth = _pauses.get()
    try:
        _pauses.set(depth + 1)
        yield
    finally:
        _pauses.set(min(depth, _pauses.get()))


class ForwardEnded(Exception):
    """Raised by a hook to end a forward that has nothing more to show. See `can_end_early`."""


def can_end_early(anatomy: Anatomy) -> bool:
    """False if a wrapper has work to do after the forward, which an exception would skip.

    Sharded models free what they gathered, and PEFT removes an activated adapter's hooks.
    """
    if (step := lockstep.current()) and step.is_needed and anatomy.outermost in step.modules:
        return not reads_whole_prompt(anatomy)
    outer, fsdp = anatomy.outermost, sys.modules.get("torch.distributed.fsdp")
    parts = (outer, anatomy.model, anatomy.trunk, anatomy.blocks[0].module)
    if fsdp and any(isinstance(m, fsdp.FSDPModule | fsdp.FullyShardedDataParallel) for m in parts):
        return False
    if hasattr(next(anatomy.embedding.parameters(), None), "ds_id"):
        return False
    return not reads_whole_prompt(anatomy)


def reads_whole_prompt(anatomy: Anatomy) -> bool:
    """Whether a wrapper looks through the token ids, so that it must be given all of them."""
    adapters = getattr(anatomy.outermost, "peft_config", {}).values()
    return any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters)


def run_trunk(
    anatomy: Anatomy, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any
) -> Any:
    """Call the model's outermost forward for the sake of the hooks, and return the trunk's output.

    The head is skipped, or asked for one token's logits where the forward must run to its end.
    """
    if anatomy.trunk is anatomy.outermost:
        return run_whole(anatomy, input_ids, attention_mask, **inputs)
    ends_early, outputs = can_end_early(anatomy), []
    if not ends_early and "logits_to_keep" in parameters_of(anatomy.model):
        inputs = {"logits_to_keep": 1} | inputs

    def leave(_: nn.Module, __: object, output: Any) -> None:
        outputs.append(output)
        if ends_early:
            raise ForwardEnded

    with anatomy.trunk.register_forward_hook(leave):
        try:
            run_whole(anatomy, input_ids, attention_mask, **inputs)
        except ForwardEnded:
            if not outputs:  # Somebody else's hook ended it.
                raise
    return outputs.pop() if outputs else None


def trunk_inputs(anatomy: Anatomy, **inputs: Any) -> dict[str, Any]:
    """The keyword arguments that a multimodal wrapper hands to its language model."""
    ends_early, seen = can_end_early(anatomy), {}

    def enter(_: nn.Module, __: object, kwargs: dict[str, Any]) -> None:
        seen.update(kwargs)
        if ends_early:
            raise ForwardEnded

    hook = anatomy.trunk.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
    with hook, pausing(), torch.no_grad(), suppress(ForwardEnded):
        run_trunk(anatomy, **inputs)
    return seen


def run_model(
    anatomy: Anatomy, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any
) -> Tensor:
    """The model's own logits: [rows, slots, n], or [rows, n] where it classifies whole texts."""
    require_head(anatomy)
    return logits_in(run_whole(anatomy, input_ids, attention_mask, **inputs))


def run_whole(
    anatomy: Anatomy, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any
) -> Any:
    """Whatever the model's outermost forward returns. Every study runs the model through here."""
    if anatomy.needs_wrapper:
        raise InputError(anatomy.needs_wrapper)
    module = anatomy.outermost
    if step := lockstep.current():
        step.require_same("prompts", input_ids)
    with ExitStack() as stack:
        if IMAGE_EMBEDS in inputs:
            merge = partial(_merge_images, inputs.pop(IMAGE_EMBEDS), inputs.pop(IMAGE_SLOTS))
            stack.enter_context(
                anatomy.trunk.register_forward_pre_hook(merge, with_kwargs=True, prepend=True)
            )
        if not anatomy.adapted:
            inputs = {"use_cache": False} | inputs
            return module(input_ids=input_ids, attention_mask=attention_mask, **inputs)
        if attention_mask is not None:
            inputs["attention_mask"] = attention_mask
            if not _reads_mask(anatomy, attention_mask):
                # Watches and patches read the mask in their hooks, and this one comes after them.
                stack.enter_context(module.register_forward_pre_hook(_drop_mask, with_kwargs=True))
        # A hand-written forward may count on the default device.
        stack.enter_context(_users_default.get() or nullcontext())
        return module(input_ids, **inputs)


def parameters_of(model: nn.Module) -> frozenset[str]:
    """The names of the arguments of its forward."""
    return _parameters(type(model).forward)


@cache
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def logits_in(output: Any) -> Tensor:
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    return first_tensor(output if logits is None else logits)


def first_tensor(output: Any) -> Tensor:
    tensor: Tensor = output if isinstance(output, Tensor) else output[0]
    return tensor


def final_state(
    anatomy: Anatomy, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any
) -> Tensor:
    """State L + 1, as [rows, slots, d_model]."""
    with keeping_final(anatomy) as kept:
        run_trunk(anatomy, input_ids, attention_mask, **inputs)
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


def _merge_images(
    embeds: Tensor, slots: Tensor, _: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    text = kwargs["inputs_embeds"]
    merged = torch.where(slots.to(text.device)[..., None], embeds.to(text), text)
    return args, kwargs | {"inputs_embeds": merged}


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
