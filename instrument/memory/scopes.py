"""Scopes that put back, as they end, the dispatch keys that they found.

The keys say whether any dispatch mode is on, and ours comes and goes inside such scopes. With keys
that ask for a mode that is gone, every later operator fails. With a mode and no keys, the user's
own modes never run.
"""

import traceback
from typing import Any

import torch

from lenstap.instrument import compiled

_MODE_KEYS = (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot)
_torch_exit = torch.inference_mode.__exit__
_guarded: set[object] = set()


def in_restoring_scope() -> bool:
    """Inference mode or a compiled call. The mode must be as it was by the time that these end."""
    return torch.is_inference_mode_enabled() or any(
        frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None)
    )


def guard_inference_exits(owner: object, active: bool) -> None:
    """Nothing shows that `inference_mode(False)` is open, so the keys are mended as it ends."""
    (_guarded.add if active else _guarded.discard)(owner)
    scope: Any = torch.inference_mode
    scope.__exit__ = _exit_with_true_keys if _guarded else _torch_exit


@compiled.never_compiled_alone
def _exit_with_true_keys(scope: torch.inference_mode, *error: Any) -> None:
    _torch_exit(scope, *error)
    has_mode = torch._C._len_torch_dispatch_stack() > 0
    for key in _MODE_KEYS:
        torch._C._dispatch_tls_set_dispatch_key_included(key, has_mode)
