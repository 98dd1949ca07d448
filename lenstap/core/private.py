"""The parts of torch and transformers that have no public name. No other module names them.

Each is looked up when first used, so a release that moves one breaks only the feature that needs
it. Write `private.name(...)`: importing the name itself would look it up at once.
"""

import pkgutil
import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lenstap.core.errors import LenstapError

PLACES = {
    # Autograd
    "graph_task_id": "torch._C:_current_graph_task_id",
    "current_node": "torch._C:_current_autograd_node",
    "next_sequence_number": "torch.autograd:_get_sequence_nr",
    "after_backward": "torch.autograd:Variable._execution_engine.queue_callback",
    "saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "StopRecomputation": "torch.utils.checkpoint:_StopRecomputationError",
    "SelectiveCheckpointMode": "torch.utils.checkpoint:_CachingTorchDispatchMode",
    # Dispatch
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "push_mode": "torch.utils._python_dispatch:_push_mode",
    "pop_mode": "torch.utils._python_dispatch:_pop_mode",
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "DispatchKey": "torch._C:DispatchKey",
    "include_dispatch_key": "torch._C:_dispatch_tls_set_dispatch_key_included",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "has_storage": "torch._C:_has_storage",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "math_attention": "torch:_scaled_dot_product_attention_math",
    # The compiler
    "compiler_config": "torch._dynamo:config",
    "autograd_compiler_config": "torch._functorch.config",
    "drop_compiled_code": "torch._dynamo:reset_code_caches",
    "FrameAction": "torch._C._dynamo.eval_frame:_FrameAction",
    "FrameStrategy": "torch._C._dynamo.eval_frame:_FrameExecStrategy",
    "set_frame_strategy": "torch._C._dynamo.eval_frame:set_code_exec_strategy",
    "EffectType": "torch._library.effects:EffectType",
}
#: Each loop of `generate`, with its name for the token ids so far.
_GENERATION_LOOPS = {
    "_sample": "input_ids",
    "_beam_search": "flat_running_sequences",
    "_assisted_decoding": "candidate_input_ids",
}
_GENERATION_HELPERS = (
    "transformers.generation.logits_process",
    "transformers.generation.stopping_criteria",
)


def __getattr__(name: str) -> Any:
    if name in globals():
        return globals()[name]
    if name not in PLACES:
        raise AttributeError(name)
    try:
        found = globals()[name] = pkgutil.resolve_name(PLACES[name])
    except (ImportError, AttributeError) as error:
        raise LenstapError(
            f"this feature needs {PLACES[name]}, which torch {torch.__version__} lacks; "
            "constraints.txt has the versions that are tested"
        ) from error
    return found


def in_backward() -> bool:
    """True while gradient checkpointing runs a forward for the second time."""
    return bool(__getattr__("graph_task_id")() != -1)


def in_checkpoint() -> bool:
    """True in the first forward of a region under non-reentrant checkpointing."""
    hooks = __getattr__("saved_tensor_hooks")(False)
    return bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


class Generation(NamedTuple):
    """What the loop of transformers' `generate` knows, and does not tell the forward."""

    #: "sample", which is greedy decoding too, "beam_search" or "assisted_decoding".
    method: str
    #: [rows], zero for a row that has ended and is fed filler.
    unfinished: Tensor | None
    #: [rows], under beam search: the row of the previous forward that each row continues.
    parents: Tensor | None
    #: [rows, slots]: the prompts and what has followed them. `new` of the slots were generated.
    token_ids: Tensor
    new: int
    #: The last slots of a prompt that is read in chunks, which later calls will read.
    unread: int
    #: [rows, the prompt's slots], or None without padding.
    prompt_mask: Tensor | None
    #: The rows that each prompt has, side by side, for its samples or beams.
    copies: int
    #: An object that only this call of `generate` has.
    call: object
    #: False for a forward that a logits processor or stopping criterion runs, as guidance does.
    is_own: bool

    @property
    def read(self) -> Tensor:
        """The token ids up to the running forward's last."""
        return self.token_ids[:, : self.token_ids.shape[1] - self.unread]


def generation() -> Generation | None:
    """Of the `generate` call that this thread is inside, if any."""
    frame: FrameType | None = sys._getframe()
    method, loop, chunks, is_own = "", {}, {}, True
    while frame is not None:
        name = frame.f_code.co_name
        if name == "__call__" and not method:
            is_own &= frame.f_globals.get("__name__") not in _GENERATION_HELPERS
        wanted = name in ("_prefill", "generate", *_GENERATION_LOOPS)
        if wanted and frame.f_globals.get("__name__", "").startswith("transformers."):
            known = frame.f_locals
            if name == "_prefill" and not method:
                chunks = known
            elif name in _GENERATION_LOOPS and not method:
                method, loop = name, known
            elif method and name == "generate" and _is_main_call(known):
                return _generation(method, loop, chunks, known, is_own)
        frame = frame.f_back
    return None


def _is_main_call(known: dict[str, Any]) -> bool:
    """A draft model's prompt holds what the main one has generated."""
    return "input_ids_length" in known and not known["generation_config"].is_assistant


def _generation(
    method: str, loop: dict[str, Any], chunks: dict[str, Any], call: dict[str, Any], is_own: bool
) -> Generation:
    """From the variables of the loop, of the reading of the prompt, and of `generate` itself."""
    ids, config = loop.get(_GENERATION_LOOPS[method], loop["input_ids"]), call["generation_config"]
    running = chunks.get("input_chunk")
    later = takewhile(lambda chunk: chunk is not running, chunks.get("input_chunks", ())[::-1])
    return Generation(
        method[1:],
        loop.get("unfinished_sequences"),
        loop.get("beam_idx"),
        token_ids=ids,
        new=ids.shape[1] - call["input_ids_length"],
        unread=sum(chunk.shape[1] for chunk in later),
        prompt_mask=call["model_kwargs"].get("attention_mask"),
        copies=max(config.num_beams or 1, config.num_return_sequences or 1),
        call=call["prepared_stopping_criteria"],
        is_own=is_own,
    )


def sequence_number(node: Any) -> int:
    """Counts the autograd nodes that one thread has made."""
    return int(node._sequence_nr())


_saved_fields: "weakref.WeakKeyDictionary[type, tuple[str, ...]]" = weakref.WeakKeyDictionary()


def saved_by(node: Any) -> Iterator[Any]:
    """What a node keeps, as stored: unpacking would run a checkpoint's recomputation."""
    kind = type(node)
    if (names := _saved_fields.get(kind)) is None:
        names = _saved_fields[kind] = tuple(n for n in dir(kind) if n.startswith("_raw_saved_"))
    for name in names:
        try:
            saved = getattr(node, name)
        except RuntimeError:  # A backward pass has freed them already.
            continue
        for one in saved if isinstance(saved, tuple) else (saved,):
            if one is not None:
                yield one.data


def returns_of(operator: Any) -> Any:
    """What an operator's schema says of each result. Empty if it has no schema."""
    return getattr(getattr(operator, "_schema", None), "returns", ())


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values. The public names refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def in_compiled_call() -> bool:
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None))


def hook_tables(module: nn.Module, *, before: bool) -> tuple[Any, dict[int, bool]]:
    """Forward hooks by key, and which take keywords (before) or are always called (after)."""
    if before:
        return module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    return module._forward_hooks, module._forward_hooks_always_called


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made this copy."""
    return bool(getattr(module, "_is_replica", False))


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def is_compiled(module: nn.Module) -> bool:
    """Whether this module or its forward went through `torch.compile`."""
    in_place = vars(module).get("_compiled_call_impl") is not None
    return in_place or hasattr(module.forward, "_torchdynamo_orig_callable")


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP, of either version, holds this module's weights."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def is_flattened(module: nn.Module) -> bool:
    """Whether the first FSDP holds this module's weights, in one flat tensor."""
    return hasattr(module, "_flat_param")


def fsdp_shards(module: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
    """Where `fully_shard` was called on this very module: each gathered weight's place and shard.

    Other weights are shards as they stand. FSDP learns of newly loaded ones only at a forward.
    """
    state: Any = getattr(type(module), "_get_fsdp_state", lambda _: None)(module)
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in filter(
        None, [getattr(state, "_fsdp_param_group", None)] if groups is None else groups
    ):
        for weight in (w for w in group.fsdp_params if w.sharded_state.name != "SHARDED"):
            at = weight._module_info
            shared = zip(at.shared_modules, at.shared_param_names, strict=True)
            for place in ((at.module, at.param_name), *shared):
                yield place, weight.sharded_param


def weights_of(module: nn.Module) -> dict[str, Any]:
    """The table of a module's own parameters."""
    return module._parameters


def saved_buffers(module: nn.Module) -> list[Tensor]:
    """Its own buffers that a checkpoint holds. A call of `state_dict` would move FSDP's weights."""
    named = module.named_buffers(recurse=False)
    return [buffer for name, buffer in named if name not in module._non_persistent_buffers_set]


def is_pipeline_stage(model: nn.Module) -> bool:
    return getattr(model, "_pp_stage", None) is not None


def timeout_of(group: Any) -> Any:
    """How long a process group waits, or None if its backend does not say."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None


def attention_implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def records_outputs(hook: object) -> bool:
    """Whether this is one of the hooks that transformers leaves after `output_hidden_states`."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


@contextmanager
def leaving_no_output_hooks(model: nn.Module) -> Iterator[None]:
    """Asked for hidden states, transformers hooks a model for good, and it no longer pickles."""
    flag = "_output_capturing_hooks_installed"
    before = [(m, set(m._forward_hooks), vars(m).get(flag)) for m in model.modules()]
    try:
        yield
    finally:
        for module, keys, was_hooked in before:
            for key, hook in list(module._forward_hooks.items()):
                if key not in keys and records_outputs(hook):
                    del module._forward_hooks[key]
            if not was_hooked:
                vars(module).pop(flag, None)
