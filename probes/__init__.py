"""Streaming metrics over the residual stream."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Moved(ModuleType):
    """Pickles of the first release look for two classes of `senses` in `separation`."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("Separation", "_Sense"):
            raise AttributeError(name)
        return getattr(import_module(f"{__name__}.senses"), name)


sys.modules[f"{__name__}.separation"] = _Moved(f"{__name__}.separation")
