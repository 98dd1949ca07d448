"""Shows a StorageMeter every tensor that an operator makes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lenstap.core import private
from lenstap.instrument.hooks import compiled
from lenstap.instrument.memory.holdings import dense_tensors, storage_key
from lenstap.instrument.memory.meter import StorageMeter


@cache
def _effect(operator: Any) -> str:
    """What an operator does with its result: "view", "write", "make" or "show"."""
    # torch.tensor() builds its result unseen, and then shows it as an alias of itself.
    if operator is torch.ops.aten.lift_fresh.default:
        return "show"
    aliases = [value.alias_info for value in private.returns_of(operator)]
    if not aliases or any(alias is None for alias in aliases):
        return "make"
    return "write" if any(alias.is_write for alias in aliases) else "view"


class Allocations(private.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that is switched on and off from hooks, and so cannot use `with`.

    It goes beneath the user's modes, which therefore nest as if it were absent.
    """

    supports_higher_order_operators = True

    def __init__(self, meter: StorageMeter, on_error: Callable[[Exception], None]) -> None:
        super().__init__()
        self._meter, self._on_error = meter, on_error
        self._active = self._stacked = self._stacked_in_scope = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would run the user's compiled code eagerly."""
        return True

    def switch_on(self) -> None:
        self._active = True
        modes = private.dispatch_modes()
        if self not in modes:
            self._stacked, self._stacked_in_scope = True, in_restoring_scope()
            _restack(modes, [self, *modes])

    def switch_off(self) -> None:
        self._active = False
        if not self._stacked or (not self._stacked_in_scope and in_restoring_scope()):
            return  # In the second case it idles until the next chance.
        modes = private.dispatch_modes()
        if self in modes:
            self._stacked = False
            _restack(modes, [mode for mode in modes if mode is not self])

    def leave_forward(self) -> bool:
        """Whether the mode can stay on for the loss and the backward pass."""
        if self._stacked and self._stacked_in_scope:
            self.switch_off()
        return self._active

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._active and (effect := _effect(func)) != "view":
            try:
                self._note(effect, args, result)
            except Exception as error:
                self._active = False
                self._on_error(error)
        return result

    def _note(self, effect: str, args: tuple[Any, ...], result: object) -> None:
        for tensor in dense_tensors(result):
            if effect == "write":
                self._meter.written(tensor)
            elif effect == "show" or not _aliases(tensor, args):
                self._meter.allocated(tensor)


def _aliases(tensor: torch.Tensor, args: tuple[Any, ...]) -> bool:
    """Some views, such as _unsafe_view, do not say so in their schema."""
    key = storage_key(tensor)
    return any(storage_key(given) == key for given in dense_tensors(args[:1]))


def _restack(old: list[Any], new: list[Any]) -> None:
    # torch's own modes, such as the one for fake tensors, have fixed slots below the stack.
    for mode in old:
        if not mode.is_infra_mode():
            private.pop_mode()
    for mode in new:
        if not mode.is_infra_mode():
            private.push_mode(mode)


# Some scopes put back, as they end, the dispatch keys that they found, and our mode comes and goes
# inside them. With keys that ask for a mode that is gone, every later operator fails. With a mode
# and no keys, the user's own modes never run.
_torch_exit = torch.inference_mode.__exit__
_guarded: set[object] = set()


def in_restoring_scope() -> bool:
    """Inference mode or a compiled call. The mode must be as it was by the time that these end."""
    return torch.is_inference_mode_enabled() or private.in_compiled_call()


def guard_inference_exits(owner: object, active: bool) -> None:
    """Nothing shows that `inference_mode(False)` is open, so the keys are mended as it ends."""
    (_guarded.add if active else _guarded.discard)(owner)
    scope: Any = torch.inference_mode
    scope.__exit__ = _exit_with_true_keys if _guarded else _torch_exit


@compiled.never_compiled_alone
def _exit_with_true_keys(scope: torch.inference_mode, *error: Any) -> None:
    _torch_exit(scope, *error)
    has_mode = private.count_dispatch_modes() > 0
    for key in (private.DispatchKey.Python, private.DispatchKey.PythonTLSSnapshot):
        private.include_dispatch_key(key, has_mode)
