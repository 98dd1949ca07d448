"""Streaming metrics over the residual stream."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Moved(ModuleType):
    """Stands for a module that is gone, but that pickles of an earlier release name."""

    def __init__(self, old: str, new: str, *classes: str) -> None:
        super().__init__(f"{__name__}.{old}")
        self._new, self._classes = f"{__name__}.{new}", classes
        sys.modules[self.__name__] = self

    def __getattr__(self, name: str) -> Any:
        if name not in self._classes:
            raise AttributeError(name)
        return getattr(import_module(self._new), name)


_Moved("separation", "senses", "Separation", "_Sense")
_Moved("not_finite", "probe", "NotFinite")
