"""Torch hooks that leave nothing behind, on the model or on copies made of it meanwhile."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from lenstap.core.errors import warn
from lenstap.instrument.hooks import compiled
from lenstap.instrument.model.running import open_pauses


def _inert(*_: Any) -> None:
    return None


def _restore_inert() -> Callable[..., None]:
    return _inert


class _Hook:
    """Fires for one module only. An EMA or reference copy gets an inert stand-in."""

    def __init__(self, owner: "Hooks", module: nn.Module, function: Callable[..., Any]) -> None:
        self.owner, self.module, self.function = owner, module, function
        self.copies: list[weakref.ref[nn.Module]] = []

    @compiled.never_compiled_alone
    def __call__(self, module: nn.Module, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            compiled.note_graph_break()
            return compiled.outside_graph(self, module, *args)
        return self.function(*args) if module is self.module and not self.owner.paused else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        if id(self.module) in memo:
            self.copies.append(weakref.ref(memo[id(self.module)]))
        return _inert

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_inert, ()


class _ReadingHook(_Hook):
    """Only reads, and so can stay inside a compiled graph."""

    def __init__(
        self,
        owner: "Hooks",
        module: nn.Module,
        pick: Callable[..., compiled.Values],
        listener: compiled.Listener,
    ) -> None:
        super().__init__(owner, module, pick)
        self.relay = compiled.Relay(lambda fetch: None if owner.paused else listener(fetch))

    @compiled.never_compiled_alone
    def __call__(self, module: nn.Module, *args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            self.relay.send(self.function(*args))
        elif module is self.module:
            self.relay.listener(partial(self.function, *args))
        elif getattr(module, "_is_replica", False):
            self.owner.note_replica()


class Hooks:
    """A set of forward hooks, removed together. The user's own hooks are never touched.

    Hooks that observe somebody else's loop are `pausable`, and so miss lenstap's own forwards.
    """

    def __init__(self, *, pausable: bool = False) -> None:
        self._added: list[tuple[int, _Hook]] = []
        self._pauses = open_pauses() if pausable else None
        self._met_replica = False

    @property
    def paused(self) -> bool:
        return self._pauses is not None and open_pauses() > self._pauses

    def note_replica(self) -> None:
        """At once, since the Trainer turns to DataParallel unasked and the run may last days."""
        if not self._met_replica:
            self._met_replica = True
            warn(
                "DataParallel is running copies of the model, which the watch does not see; "
                "launch with torchrun, or show the process one GPU"
            )

    def before(
        self, module: nn.Module, function: Callable[..., Any], *, first: bool = False
    ) -> None:
        """Call `function(args, kwargs)`, which may return a new pair."""
        self._add_before(_Hook(self, module, function), first)

    def after(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        *,
        first: bool = False,
        always: bool = False,
    ) -> None:
        """Call `function(args, output)`. With `always`, a failed forward gives output None."""
        self._add_after(_Hook(self, module, function), first, always)

    def read_before(
        self, module: nn.Module, pick: Callable[..., compiled.Values], listener: compiled.Listener
    ) -> None:
        """Offer the listener `pick(args, kwargs)`, which the compiler must be able to trace."""
        self._add_before(_ReadingHook(self, module, pick, listener), first=False)

    def read_after(
        self,
        module: nn.Module,
        pick: Callable[..., compiled.Values],
        listener: compiled.Listener,
        *,
        always: bool = False,
    ) -> None:
        """Offer the listener `pick(args, output)`."""
        self._add_after(_ReadingHook(self, module, pick, listener), first=False, always=always)

    def _add_before(self, hook: _Hook, first: bool) -> None:
        key = self._add(hook, hook.module._forward_pre_hooks, first)
        hook.module._forward_pre_hooks_with_kwargs[key] = True

    def _add_after(self, hook: _Hook, first: bool, always: bool) -> None:
        key = self._add(hook, hook.module._forward_hooks, first)
        if always:
            hook.module._forward_hooks_always_called[key] = True

    def _add(self, hook: _Hook, table: Any, first: bool) -> int:
        # Compiled code checks a hook's key. torch's own keys count up and never repeat, so each
        # new watch would compile the model again; ours count down and are used again.
        taken = {*hook.module._forward_pre_hooks, *hook.module._forward_hooks}
        key = next(key for key in itertools.count(-1, -1) if key not in taken)
        table[key] = hook
        table.move_to_end(key, last=not first)
        self._added.append((key, hook))
        compiled.make_compiler_notice_hooks()
        return key

    def remove(self) -> None:
        while self._added:
            key, hook = self._added.pop()
            _unhook(hook.module, key, hook)
            for reference in hook.copies:
                if (copy := reference()) is not None:
                    _unhook(copy, key, _inert)
        compiled.forget_graph_breaks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _unhook(module: nn.Module, key: int, hook: object) -> None:
    for table, flags in (
        (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
        (module._forward_hooks, module._forward_hooks_always_called),
    ):
        if table.get(key) is hook:
            del table[key]
            flags.pop(key, None)
