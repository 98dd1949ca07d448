"""Torch hooks that leave nothing behind, on the model or on copies made of it meanwhile."""

import weakref
from collections.abc import Callable
from typing import Any, Self

from torch import nn
from torch.utils.hooks import RemovableHandle


def _inert(*_: Any) -> None:
    return None


def _restore_inert() -> Callable[..., None]:
    return _inert


class _Hook:
    """Fires for one module only. An EMA or reference copy gets an inert stand-in."""

    def __init__(self, module: nn.Module, function: Callable[..., Any], table: dict[int, Any]):
        self.module, self.function, self.table = module, function, table
        self.copied_tables: list[weakref.ref[Any]] = []

    def __call__(self, module: nn.Module, *args: Any) -> Any:
        return self.function(*args) if module is self.module else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        if id(self.table) in memo:
            self.copied_tables.append(weakref.ref(memo[id(self.table)]))
        return _inert

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_inert, ()


class Hooks:
    """A set of forward hooks, removed together. The user's own hooks are never touched."""

    def __init__(self) -> None:
        self._added: list[tuple[RemovableHandle, _Hook]] = []

    def before(
        self, module: nn.Module, function: Callable[..., Any], *, first: bool = False
    ) -> None:
        """Call `function(args, kwargs)`, which may return a new pair."""
        hook = _Hook(module, function, module._forward_pre_hooks)
        handle = module.register_forward_pre_hook(hook, with_kwargs=True, prepend=first)
        self._added.append((handle, hook))

    def after(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        *,
        first: bool = False,
        always: bool = False,
    ) -> None:
        """Call `function(args, output)`. With `always`, a failed forward gives output None."""
        hook = _Hook(module, function, module._forward_hooks)
        handle = module.register_forward_hook(hook, prepend=first, always_call=always)
        self._added.append((handle, hook))

    def remove(self) -> None:
        while self._added:
            handle, hook = self._added.pop()
            handle.remove()
            for reference in hook.copied_tables:
                if (table := reference()) is not None:
                    table.pop(handle.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
