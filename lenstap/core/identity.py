"""Telling one of the user's functions from another, in any process."""

import dis
import functools
import hashlib
import pickle
import re
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
import xxhash

from lenstap.core.errors import warn

_COPIED_BYTES = 64 << 20
#: The entries of a class or module that say nothing of what it computes.
_INCIDENTAL = re.compile(
    "_abc_impl|__(builtins|cached|dict|doc|file|firstlineno|loader|path|slotnames|spec"
    "|warningregistry|weakref)__"
)


def identity_of(value: object) -> str:
    """A hash of a function's code and of every value that it refers to, or of any other object.

    Installed libraries count by name and version. Files and the environment are not seen. What
    cannot be hashed, such as a lock or a connection, warns and never gets one hash twice.
    """
    total = hashlib.sha256()
    try:
        _Describer(SimpleNamespace(write=total.update)).dump(value)
    except Exception as error:  # An object may refuse to be pickled in any way at all.
        name = getattr(value, "__qualname__", type(value).__name__)
        warn(
            f"{name} refers to something that cannot be hashed ({error}), so its work is neither "
            "resumed from a checkpoint nor shared among ranks"
        )
        return uuid.uuid4().hex
    return total.hexdigest()[:32]


class _Describer(pickle.Pickler):
    """Writes out what pickle would only name, and would write differently in each process."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self._seen: dict[object, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # pickle would note which equal strings are one object.
            return value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return sorted(map(identity_of, value))
        if isinstance(value, torch.Tensor):
            add_tensor(total := xxhash.xxh3_128(), value)
            return (total.digest(),)
        if isinstance(value, FunctionType | type | ModuleType):
            if value in self._seen:
                return self._seen[value]
            self._seen[value] = len(self._seen)
            return _of_function(value) if isinstance(value, FunctionType) else _of_namespace(value)
        return _parts(value)


def _parts(value: Any) -> Any:
    match value:
        case CodeType():
            names = value.co_names, value.co_varnames, value.co_freevars
            return value.co_code, value.co_exceptiontable, value.co_consts, names
        case MethodType():
            return value.__func__, value.__self__
        case property():
            return value.fget, value.fset
        case functools.cached_property():
            return [value.func]
        case MappingProxyType():
            return dict(value)
    # Static and class methods, and the wrapper of functools.cache.
    if type(value).__module__ in ("builtins", "functools") and hasattr(value, "__wrapped__"):
        return type(value), value.__wrapped__
    return None


def _of_function(function: FunctionType) -> Any:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    held = cells, function.__defaults__, function.__kwdefaults__, vars(function)
    scope = function.__globals__
    library = _library(sys.modules.get(scope.get("__name__", "")))
    return function.__code__, held, library or list(_referred_to(function.__code__, scope))


def _referred_to(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield scope.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            yield sys.modules[step.argval]
        elif isinstance(step.argval, CodeType):
            yield from _referred_to(step.argval, scope)


def _of_namespace(owner: Any) -> Any:
    """Of a class or a module."""
    is_class = isinstance(owner, type)
    module = sys.modules.get(owner.__module__) if is_class else owner
    if library := _library(module):
        return library, getattr(owner, "__qualname__", None)
    entries = {
        name: value for name, value in vars(owner).items() if not _INCIDENTAL.fullmatch(name)
    }
    return owner.__bases__ if is_class else (), entries


def _library(module: ModuleType | None) -> tuple[str, str] | None:
    """The name and version of an installed module, or None for the user's own."""
    if module is None or (package := module.__name__.partition(".")[0]) == "__main__":
        return None
    root = sys.modules.get(package, module)
    file = Path(getattr(root, "__file__", None) or "")
    installed = (
        package in (*sys.builtin_module_names, "lenstap")
        or file.is_relative_to(sysconfig.get_path("stdlib"))
        or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    )
    return (module.__name__, str(vars(root).get("__version__"))) if installed else None


def add_tensor(total: Any, tensor: torch.Tensor) -> None:
    """Feed a tensor to a hash, with little of it copied at a time."""
    total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for part in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_COPIED_BYTES):
        total.update(part.cpu().numpy())
