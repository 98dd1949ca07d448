"""How a study is run: its memory, checkpoints, progress and ranks. None changes a result."""

import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from numbers import Real
from pathlib import Path
from typing import Any, ParamSpec, TypedDict, TypeVar

import torch
from torch import Tensor

from lenstap.core import ranks
from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.interventions.engine.journal import Journal, make_folder

P = ParamSpec("P")
R = TypeVar("R")

#: Bytes in one unit of `memory_mb`.
MB = 2**20
_CPU_MB = 1024
_HELP = {
    "memory_mb": "Memory to stay within, beside the model, in MiB.",
    "fast": "False runs an ordinary hooked forward for every patch.",
    "checkpoint": "A folder for finished work. The same call resumes from it.",
    "progress": "Show a progress bar.",
    "split_ranks": "Share the work among torch.distributed's ranks, which must all call this.",
}


class ExecutionOptions(TypedDict, total=False):
    """The keywords of `Execution`, for type checkers."""

    memory_mb: float | None
    fast: bool
    checkpoint: str | os.PathLike[str] | None
    progress: bool
    split_ranks: bool


@dataclass(frozen=True, kw_only=True)
class Execution:
    memory_mb: float | None = None
    fast: bool = True
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool = False
    split_ranks: bool = False

    def __post_init__(self) -> None:
        size: Any = self.memory_mb
        is_number = isinstance(size, Real) and not isinstance(size, bool)
        if size is not None and not (is_number and 0 < size * MB < math.inf):
            raise InputError(f"memory_mb must be positive and finite; got {size!r}")
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise InputError(f"checkpoint must name a folder; got {self.checkpoint!r}")

    @property
    def folder(self) -> Path | None:
        """The checkpoint folder, with `~` expanded."""
        try:
            return None if self.checkpoint is None else Path(self.checkpoint).expanduser()
        except RuntimeError:
            raise InputError(f"checkpoint {self.checkpoint} names an unknown user's home") from None

    def journal(
        self, anatomy: Anatomy | None, witness: Callable[[], Tensor] | None = None
    ) -> Journal:
        """The journal that shows, saves and shares a study's work as these options ask."""
        return Journal(
            anatomy,
            self.folder,
            progress=self.progress,
            split_ranks=self.split_ranks,
            witness=witness,
        )

    def memory_bytes(self, default_mb: float) -> int:
        return int(MB * (self.memory_mb or default_mb))

    def device_bytes(self, device: torch.device) -> int:
        """The budget on a device: by default 1 GiB on a CPU, and at most half of a GPU's free.

        The budget decides how work is cut into units, so all ranks must agree on it, and a
        resumed run keeps its earlier one while that still fits.
        """
        if self.memory_mb is not None or device.type != "cuda":
            return self.memory_bytes(_CPU_MB)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = int(torch.cuda.mem_get_info(device)[0] + cached) // MB
        marks = self.folder.glob("*.budget") if self.folder else ()
        earlier = [int(mark.stem) for mark in marks if mark.stem.isdecimal()]
        fresh: int = 2 ** max(free.bit_length() - 2, 0)
        budget = max((size for size in earlier if 0 < size <= 0.8 * free), default=fresh)
        budget = ranks.company.get().least(budget)
        if self.split_ranks:
            budget = min(ranks.gather(budget))
        if self.folder:
            (make_folder(self.folder) / f"{budget}.budget").touch()
        return budget * MB


def execution_options(*names: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Show a study's `**options` as these keywords of `Execution`, by default all of them.

    They appear in its signature and at the end of its docstring's `Args`, unless it describes
    them itself. Any other keyword is a TypeError.
    """
    known = inspect.signature(Execution).parameters
    added = [known[name] for name in names or known]

    def decorate(study: Callable[P, R]) -> Callable[P, R]:
        signature, doc = inspect.signature(study), inspect.getdoc(study) or ""
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        shown = signature.replace(parameters=[*own, *added])

        @wraps(study)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            for name in sorted(kwargs.keys() - shown.parameters.keys()):
                raise TypeError(f"{study.__name__}() got an unexpected keyword argument {name!r}")
            return study(*args, **kwargs)

        lines = [f"\n    {p.name}: {_HELP[p.name]}" for p in added if f" {p.name}: " not in doc]
        checked.__doc__ = doc + "".join(lines)
        checked.__signature__ = shown  # type: ignore[attr-defined]
        return checked

    return decorate
