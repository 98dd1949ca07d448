"""What it takes for hooks to fire inside torch.compile, which has no public interface for it."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lenstap.core import private
from lenstap.core.errors import LenstapError

F = TypeVar("F", bound=Callable[..., Any])
Values = Sequence[Any]
#: Gets a function that fetches the values, and calls it only if it wants them.
Listener = Callable[[Callable[[], Values]], None]

_addresses = itertools.count()
_relays: "weakref.WeakValueDictionary[int, Relay]" = weakref.WeakValueDictionary()
_graph_was_broken = False
_never_alone: list[Callable[..., Any]] = []


class Relay:
    """Carries tensors out of a compiled graph as it runs, with no graph break."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        number = next(_addresses)
        _relays[number] = self
        # An int would be compiled in, and each new watch would compile the model again.
        self._address = torch.tensor(number, device="cpu")

    def send(self, values: Values) -> None:
        """Called while tracing. Each value is a tensor, a number or None."""
        torch.ops.lenstap.relay(self._address, [_as_tensor(value) for value in values])


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.detach()
    return None if value is None else torch.full((), value, dtype=torch.long, device="cpu")


def _relay(address: Tensor, values: list[Tensor | None]) -> None:
    if (relay := _relays.get(int(address))) is not None:
        relay.listener(partial(_copies, values))


def _copies(values: list[Tensor | None]) -> Values:
    """Clones, since the compiler writes over these buffers as soon as the relay returns."""
    return [None if value is None else value.clone() for value in values]


def is_relayed(fetch: Callable[[], Values]) -> bool:
    """Whether a listener was called from a compiled graph."""
    return getattr(fetch, "func", None) is _copies


@cache
def _register() -> object:
    operator = torch.library.custom_op(
        "lenstap::relay",
        _relay,
        mutates_args=(),
        schema="(Tensor address, Tensor?[] values) -> ()",
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    operator.register_fake(lambda address, values: None)
    operator.register_effect(private.EffectType.ORDERED)
    skip = private.FrameStrategy(private.FrameAction.SKIP, private.FrameAction.SKIP)
    for function in _never_alone:
        private.set_frame_strategy(function.__code__, skip)
    return operator


def prepare_compiler() -> None:
    """Have compiled code check for hooks, which by default it does only if it began with some.

    The setting stays, so that watched and unwatched graphs live side by side from here on, and
    what was compiled without the check is dropped only once.
    """
    _register()
    if private.compiler_config.skip_nnmodule_hook_guards:
        private.compiler_config.skip_nnmodule_hook_guards = False
        private.drop_compiled_code()


def relaying_under_ddp() -> AbstractContextManager[object]:
    """DDP cuts a graph into pieces, and takes the token that orders relays for a piece's output.

    Inductor always keeps that token inside the graph. This has the other backends do so too.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return nullcontext()
    patched: AbstractContextManager[object] = private.autograd_compiler_config.patch(
        unlift_effect_tokens=True
    )
    return patched


def refuse_cuda_graph(what: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise LenstapError(
            f"{what} cannot follow a CUDA graph that is captured by hand, whose replays run no "
            "hook; capture it outside the block, or use torch.compile(mode='reduce-overhead')"
        )


def never_compiled_alone(function: F) -> F:
    """A compiled caller may inline this function; any other caller runs it as plain Python."""
    _never_alone.append(function)
    return function


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_graph_break() -> None:
    """Runs while tracing, and not in the graph."""
    global _graph_was_broken
    _graph_was_broken = True


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="lenstap's patches, patterns and memory profile cannot run under fullgraph=True"
)
def outside_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def forget_graph_breaks() -> None:
    """Drop compiled code after a graph break, or the loop over blocks would stay uncompiled."""
    global _graph_was_broken
    if _graph_was_broken:
        _graph_was_broken = False
        private.drop_compiled_code()
