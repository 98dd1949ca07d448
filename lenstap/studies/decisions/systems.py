"""Other systems, hosted ones included, as Python callables. Imports no torch."""

import inspect
import pkgutil
import runpy
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lenstap.core.errors import InputError, first_line
from lenstap.readers.rows import InputRow
from lenstap.studies.decisions.predictions import Prediction, prediction_of
from lenstap.studies.decisions.task import Message

#: Takes the message and the labels with their descriptions. Returns the label, or a dict with
#: `prediction` and any of `input_tokens`, `output_tokens`, `cost` and `confidence`.
System = Callable[[str, dict[str, str]], Any]

CHOICE, GENERATION = "choice", "generation"
#: Rows of the summary that are no systems of their own.
CORRECTED, CONSTANT = "corrected choice", "constant answer"
_TAKEN = ("", CHOICE, GENERATION, CORRECTED, CONSTANT)


def require_systems(systems: Mapping[str, System]) -> None:
    """Refuse a system whose name is taken, or that could not be called as one."""
    for name, system in systems.items():
        if not isinstance(name, str) or name.strip() in _TAKEN:
            raise InputError(f"a system cannot be named {name!r}; choose another name")
        try:
            inspect.signature(system).bind("", {})
        except TypeError as error:
            raise InputError(f"the system {name!r} must take (text, labels): {error}") from error
        except ValueError:
            pass  # Compiled functions may have no signature.
        if inspect.iscoroutinefunction(system):
            raise InputError(f"the system {name!r} is async; wrap it in asyncio.run")


def ask(name: str, system: System, message: Message, labels: Mapping[str, str]) -> Prediction:
    """Call a system on one message. A failure is recorded as its answer."""
    about = (name, message.id, message.text, message.label)
    start = time.perf_counter()
    try:
        reply = system(message.text, dict(labels))
        seconds = time.perf_counter() - start
        values = reply if isinstance(reply, Mapping) else {"prediction": reply}
        if "prediction" not in values:
            raise InputError("the reply is a dict without a prediction")
        return replace(prediction_of(InputRow(values, "the reply"), *about), latency=seconds)
    except Exception as error:
        return Prediction(*about, "", error=f"{type(error).__name__}: {first_line(error)}")


def code_of(system: System) -> list[str]:
    """The system's name and source, so that an edited one does not reuse saved answers."""
    try:
        source = inspect.getsource(system)
    except (OSError, TypeError):  # Compiled code and callable objects show none.
        source = ""
    return [getattr(system, "__qualname__", ""), source]


def import_system(target: str) -> System:
    """From "file.py:function" or "module:function". This runs the file."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise InputError(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, got {target!r}")
    is_file = source.endswith(".py")
    # As `python` would do, so that the code finds the modules beside it.
    sys.path.append(str(Path(source).resolve().parent if is_file else Path.cwd()))
    try:
        system: System = runpy.run_path(source)[name] if is_file else pkgutil.resolve_name(target)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"cannot import the system {target!r}: {cause}") from error
    return system
