"""Memory from a config alone: the model's own code, profiled on tensors that have no data."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, masking_utils

from lenstap.core import private
from lenstap.core.errors import InputError, LenstapError, first_line, require_choice, require_count
from lenstap.core.units import DTYPES, parse_size
from lenstap.instrument.memory.one_rank import keep_one_rank
from lenstap.instrument.memory.profile import Memory, MemoryResult
from lenstap.instrument.memory.workload import Workload, import_peft
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.architectures import architecture_of
from lenstap.instrument.model.loading import adapter_settings, auto_class, load_config
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.observer import Source

_CAVEATS = {
    "cpu": "This is an estimate of tensor storage on a CPU, for one process and no padding.",
    "cuda": (
        "This is an estimate of allocated memory on one GPU, with no padding. The CUDA context "
        "and fragmentation come on top."
    ),
}
_MATH_ATTENTION = (
    "Attention takes the math kernel, which holds every score: CUDA has no fused one for grouped "
    "queries in float32, or for float64. Half precision or autocast avoids that."
)
_ONE_RANK = "It is for one of {} tensor-parallel ranks. Their communication buffers come on top."
_one_at_a_time = threading.Lock()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MemoryEstimate(MemoryResult):
    """The tables of a measured profile, without times."""

    @property
    def peak_bytes(self) -> int:
        return int(self.totals["peak_bytes"].max())

    @property
    def largest_batch(self) -> int | None:
        """None if no card was given, and 0 if not even one row fits."""
        largest: int | None = self.manifest["largest_batch"]
        return largest


def estimate_memory(
    model: str | os.PathLike[str] | PreTrainedConfig,
    *,
    batch: int = 1,
    length: int = 128,
    mode: Literal["train", "inference", "generate"] = "train",
    dtype: str | torch.dtype = "float32",
    optimizer: Literal["adamw", "fused-adamw", "sgd", "none"] = "adamw",
    checkpointing: bool = False,
    autocast: str | torch.dtype | None = None,
    lora: int | None = None,
    lora_targets: str | Sequence[str] = (),
    freeze: str | Sequence[str] = (),
    tensor_parallel: int = 1,
    sublayers: bool = False,
    device: str = "cuda",
    card: str | int | None = None,
    headroom: float = 0.1,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> MemoryEstimate:
    """What a step would need, by layer. Takes no weights and no GPU.

        lt.estimate_memory("gpt2", batch=8, length=1024, card="24GiB").largest_batch

    Args:
        model: A hub name, a folder, a config.json or a config. A LoRA adapter trains on its base.
        mode: "inference" keeps the cache and all logits; "generate" only the last position's.
        lora: The rank of LoRA adapters, which then train in place of the model.
        lora_targets: The ends of the adapted modules' names, or "all-linear". By default peft's.
        freeze: Shell patterns for layers of the table ("blocks.[0-7]") or for parameters' names.
        tensor_parallel: Estimate one of so many ranks, split by the model's own `tp_plan`.
        device: Whose kernels to assume, "cuda" or "cpu".
        card: A size such as "24GiB", for which to find the largest batch.
        headroom: The share of the card left for the CUDA context and fragmentation.
    """
    dtype, target = _name(dtype), str(device).partition(":")[0]
    require_choice("dtype", dtype, DTYPES)
    require_choice("device", target, tuple(_CAVEATS))
    require_count("tensor_parallel", tensor_parallel)
    card_bytes = None if card is None else parse_size("card", card)
    if not isinstance(headroom, int | float) or not 0 <= headroom < 1:
        raise InputError(f"headroom must be at least 0 and below 1; got {headroom!r}")
    work = Workload(
        batch=batch,
        length=length,
        mode=mode,
        optimizer=optimizer,
        checkpointing=checkpointing,
        autocast=None if autocast is None else _name(autocast),
        lora=lora,
        lora_targets=lora_targets,
        freeze=freeze,
    )
    config = _config(model, revision, trust_remote_code)
    adapter = _adapter(model, revision)
    with _one_at_a_time, _without_data(config):
        # There transformers draws no weights, and peft does not move its adapters.
        with torch.device("meta"):
            options = {"dtype": getattr(torch, dtype), "trust_remote_code": trust_remote_code}
            empty = auto_class(config).from_config(config, **options)
            empty.tie_weights()
            if tensor_parallel > 1:
                keep_one_rank(empty, tensor_parallel)
            if adapter is not None:
                empty = import_peft().get_peft_model(empty, adapter)
            empty = work.with_adapters(empty)
        with private.FakeTensorMode():
            rehearsal = _Rehearsal(_on_cpu(empty), work, target, sublayers)
            traced, largest = rehearsal.profile(batch), None
            if card_bytes is not None:
                largest = largest_batch(rehearsal.highs, int(card_bytes * (1 - headroom)), batch)
    labels = {"device": target, "source": "estimate"}
    settings = asdict(work) | labels | {"sublayers": sublayers, "headroom": headroom}
    settings |= {"card_bytes": card_bytes, "largest_batch": largest}
    caveats = [_CAVEATS[target]]
    if tensor_parallel > 1:
        settings["tensor_parallel"] = tensor_parallel
        caveats.append(_ONE_RANK.format(tensor_parallel))
    if rehearsal.kernels.used_math_attention:
        caveats.append(_MATH_ATTENTION)
    return MemoryEstimate(
        memory=traced.memory.assign(**labels, seconds=np.nan),
        totals=traced.totals.assign(**labels),
        timeline=traced.timeline.assign(**labels, start=np.nan, seconds=np.nan),
        manifest=make_manifest(rehearsal.anatomy, config.to_json_string(), **settings),
        caveats=tuple(caveats),
    )


def largest_batch(highs: Callable[[int], NDArray[np.int64]], room: int, known: int) -> int:
    """`highs` gives the highest total in each stretch of the step, for a batch size.

    Each is a maximum of straight lines, so an extended secant never lies above it. A batch that
    the secants rule out therefore does not fit, and the largest that they allow needs one trace.
    """
    # Views replace copies at a batch of one, which therefore lies off the lines.
    low, high = (known - 1, known) if known > 2 else (2, 3)
    while True:
        slopes = (highs(high) - highs(low)) / (high - low)
        left, rising = room - highs(high), slopes > 0
        guess = high + int(np.floor(left[rising] / slopes[rising]).min())
        if guess < 2 or (left[~rising] < 0).any():
            return int(highs(1).max() <= room)
        if highs(guess).max() <= room:
            return guess
        low, high = (guess, low) if guess < low else (guess - 1, guess)


class _Rehearsal:
    """A model without weights, which can be stepped at any batch size."""

    def __init__(self, model: Any, work: Workload, target: str, sublayers: bool) -> None:
        self.anatomy, self._work, self._sublayers = Anatomy.of(model), work, sublayers
        self.kernels = _Kernels(target)
        self._optimizer = work.prepare(
            self.anatomy,
            foreach=target == "cuda",
            context_fn=lambda: (nullcontext(), self.kernels),
        )
        if self._optimizer is not None:  # Its state exists only after a first step.
            for parameter in model.parameters():
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
            self._optimizer.step()
            model.zero_grad()
        self._profiles: dict[int, MemoryResult] = {}

    def profile(self, batch: int) -> MemoryResult:
        if batch not in self._profiles:
            anatomy, memory = self.anatomy, Memory(self._optimizer, sublayers=self._sublayers)
            tokens = torch.zeros(batch, self._work.length, dtype=torch.long)
            # No watch: it reads the tokens' values, and here there are none.
            memory.start(Source(anatomy.name, anatomy.n_layers, anatomy.d_model, (), anatomy))
            try:
                memory.before_forward(0, watched=True)
                with self.kernels:
                    self._work.step(anatomy, self._optimizer, tokens)
            finally:
                memory.close()
            self._profiles[batch] = memory.result()
        return self._profiles[batch]

    def highs(self, batch: int) -> NDArray[np.int64]:
        return np.asarray(self.profile(batch).timeline["highest_bytes"], dtype=np.int64)


class _Kernels(TorchFunctionMode):
    """Swaps in operators that run without data, and keep what the device's own would keep."""

    def __init__(self, target: str) -> None:
        super().__init__()
        self._is_cuda = target == "cuda"
        self.used_math_attention = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "_grouped_mm":
            return _GroupedProduct.apply(*args[:2])  # type: ignore[no-untyped-call]
        if self._is_cuda and func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        # Dropout's mask is a float for each element on a CPU, against a byte on CUDA.
        if self._is_cuda and func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)

    def _attend(self, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        # On CUDA no fused kernel takes float64, and those for grouped queries need half precision.
        is_float32 = query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if query.dtype == torch.float64 or (is_float32 and kwargs.get("enable_gqa")):
            self.used_math_attention = True
            return private.math_attention(query, *args, **kwargs)[0]
        # On a CPU, dropout alone would send attention down that path.
        without_dropout: dict[str, Any] = {"dropout_p": 0.0} if len(args) < 4 else {}
        return F.scaled_dot_product_attention(query, *args, **kwargs | without_dropout)


class _GroupedProduct(torch.autograd.Function):
    """Each token by its expert's matrix. Without data, torch's own takes only bfloat16."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, experts: Tensor) -> Tensor:
        context.save_for_backward(tokens, experts)
        return tokens.new_empty(len(tokens), experts.shape[-1])

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(context.saved_tensors, context.needs_input_grad, strict=True)
        return tuple(torch.empty_like(saved) if needed else None for saved, needed in wanted)


@contextmanager
def _without_data(config: Any) -> Iterator[None]:
    # Unable to read positions, transformers would assume packed rows and build a full mask.
    masks: Any = masking_utils
    find, own = masks.find_packed_sequence_indices, threading.get_ident()
    try:
        # Another thread may be training on rows that are packed.
        masks.find_packed_sequence_indices = lambda positions: (
            None if threading.get_ident() == own else find(positions)
        )
        with torch.inference_mode(False):
            yield
    except LenstapError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot estimate this {config.model_type} model, whose code does not run without "
            f"data ({type(error).__name__}: {first_line(error)}); profile it with its weights"
        ) from error
    finally:
        masks.find_packed_sequence_indices = find


def _config(model: object, revision: str | None, trust_remote_code: bool) -> Any:
    if isinstance(model, str | os.PathLike):
        config = load_config(str(model), revision=revision, trust_remote_code=trust_remote_code)
    elif isinstance(model, PreTrainedConfig):
        architecture_of(model)
        config = copy.deepcopy(model)
    else:
        raise InputError(
            f"expected a hub name, a folder or a config (model.config); got {type(model).__name__}"
        )
    if getattr(config, "quantization_config", None):
        raise InputError("cannot estimate a quantised model; profile it with its weights")
    return config


def _adapter(model: object, revision: str | None) -> Any:
    """peft's settings, if `model` names an adapter."""
    saved = None if isinstance(model, PreTrainedConfig) else adapter_settings(str(model), revision)
    if saved is None:
        return None
    if saved.get("peft_type") != "LORA" or saved.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(
            f"only a language model's LoRA can be estimated from its folder; profile {model} with "
            "its weights, or estimate its base model with lora"
        )
    # Some ways of starting an adapter factorise the weights, of which there are none here.
    fresh = {"inference_mode": False, "init_lora_weights": True}
    return import_peft().PeftConfig.from_peft_type(**saved | fresh)


def _on_cpu(model: Any) -> Any:
    """Move what is on `meta`. Tied weights stay tied."""
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        own = {"recurse": False, "remove_duplicate": False}
        for name, old in (*module.named_parameters(**own), *module.named_buffers(**own)):
            if old not in moved:
                moved[old] = new = torch.empty(old.shape, dtype=old.dtype, device="cpu")
                if isinstance(old, torch.nn.Parameter):
                    moved[old] = torch.nn.Parameter(new, old.requires_grad)
            setattr(module, name, moved[old])
    return model


def _name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
