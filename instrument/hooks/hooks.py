"""Torch hooks that leave nothing behind, on the model or on copies made of it meanwhile."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from lenstap.core import private
from lenstap.core.errors import warn
from lenstap.instrument.hooks import compiled
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.lockstep import silent
from lenstap.instrument.model.module_outputs import in_trial
from lenstap.instrument.model.running import open_pauses, parameters_of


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

    def remove_all(self) -> None:
        """This hook, and the others of its set."""
        self.owner.remove()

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
        elif private.is_replica(module):
            self.owner.note_replica()


class Hooks:
    """A set of forward hooks, removed together. The user's own hooks are never touched.

    Hooks that observe somebody else's loop are `pausable`, and so miss lenstap's own forwards.
    """

    def __init__(self, *, pausable: bool = False) -> None:
        #: Each hook with its key, and whether it runs before its module.
        self._added: list[tuple[int, _Hook, bool]] = []
        self._on_removal: list[Callable[[], object]] = []
        self._pauses = open_pauses() if pausable else None
        self._met_replica = False

    @property
    def paused(self) -> bool:
        return in_trial.get() or (self._pauses is not None and open_pauses() > self._pauses)

    def note_replica(self) -> None:
        """Warn of DataParallel at once, since the Trainer uses it unasked and may run for days."""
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
        self._add(_Hook(self, module, function), before=True, first=first)

    def after(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        *,
        first: bool = False,
        always: bool = False,
    ) -> None:
        """Call `function(args, output)`. With `always`, a failed forward gives output None."""
        self._add(_Hook(self, module, function), before=False, first=first, always=always)

    def read_before(
        self, module: nn.Module, pick: Callable[..., compiled.Values], listener: compiled.Listener
    ) -> None:
        """Offer the listener `pick(args, kwargs)`, which the compiler must be able to trace."""
        self._add(_ReadingHook(self, module, pick, listener), before=True)

    def read_after(
        self,
        module: nn.Module,
        pick: Callable[..., compiled.Values],
        listener: compiled.Listener,
        *,
        always: bool = False,
    ) -> None:
        """Offer the listener `pick(args, output)`."""
        self._add(_ReadingHook(self, module, pick, listener), before=False, always=always)

    def keep_every_token(self, anatomy: Anatomy) -> None:
        """Make every block read every token.

        Asked for the last logits alone, as in `generate`, Gemma 4 would give the blocks that share
        keys only the last token. Its head still reads only that one.
        """
        if not anatomy.adapted and "logits_to_keep" in parameters_of(anatomy.trunk):
            self.before(anatomy.trunk, lambda args, kwargs: (args, kwargs | {"logits_to_keep": 0}))

    def _add(self, hook: _Hook, *, before: bool, first: bool = False, always: bool = False) -> None:
        # Inside a pause the model runs eagerly, and the compiler is left alone.
        if not open_pauses():
            compiled.prepare_compiler()
        table, flags = private.hook_tables(hook.module, before=before)
        # Compiled code checks a hook's key. torch's own keys count up and never repeat, so each
        # new watch would compile the model again; ours count down and are used again.
        key = next(key for key in itertools.count(-1, -1) if key not in table)
        self._added.append((key, hook, before))  # First, in case Ctrl-C comes next.
        table[key] = hook
        table.move_to_end(key, last=not first)
        if before or always:
            flags[key] = True

    def read_last(self) -> bool:
        """Move the reading hooks behind any that were added since. Says whether there were some."""
        moved = False
        for key, hook, before in self._added:
            table, _ = private.hook_tables(hook.module, before=before)
            if len(table) > 1 and isinstance(hook, _ReadingHook) and key in table:
                later = itertools.takewhile(lambda other: other != key, reversed(table))  # noqa: B023
                if not all(isinstance(table[other], _ReadingHook) for other in later):
                    table.move_to_end(key)
                    moved = True
        return moved

    def on_removal(self, function: Callable[[], object]) -> None:
        self._on_removal.append(function)

    def remove(self) -> None:
        try:
            self._remove()
        except KeyboardInterrupt:
            self._remove()
            raise

    def _remove(self) -> None:
        while self._on_removal:
            self._on_removal.pop()()
        while self._added:
            key, hook, before = self._added[-1]
            _unhook(hook.module, key, hook, before)
            for reference in hook.copies:
                if (copy := reference()) is not None:
                    _unhook(copy, key, _inert, before)
            self._added.pop()
        compiled.forget_graph_breaks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _unhook(module: nn.Module, key: int, hook: object, before: bool) -> None:
    table, flags = private.hook_tables(module, before=before)
    if table.get(key) is hook:
        flags.pop(key, None)
        del table[key]


def hooked_by_others(model: nn.Module) -> bool:
    """Whether some live hook may change what the model computes: a patch, or the user's own."""

    def may_edit(hook: Any) -> bool:
        if isinstance(hook, _Hook):
            return not (isinstance(hook, _ReadingHook) or hook.owner.paused)
        return hook not in (_inert, silent) and not private.records_outputs(hook)

    tables = (private.hook_tables(m, before=b)[0] for m in model.modules() for b in (True, False))
    return any(may_edit(hook) for table in tables for hook in table.values())


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The activation that a module is called with."""
    tensor: Tensor | None = args[0] if args else kwargs.get("hidden_states")
    return next(iter(kwargs.values())) if tensor is None else tensor


def hidden_output(output: Any) -> Tensor:
    tensor: Tensor = output if isinstance(output, Tensor) else output[0]
    return tensor
