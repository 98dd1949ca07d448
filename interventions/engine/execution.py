"""How an experiment is run. Nothing here changes its result."""

from dataclasses import dataclass
from pathlib import Path

import torch

from lenstap.core import ranks
from lenstap.core.errors import InputError
from lenstap.interventions.engine.journal import Journal

_CPU_MB = 1024


@dataclass(frozen=True, kw_only=True)
class Execution:
    #: Memory to stay within, beside the model. None follows a GPU's free memory.
    memory_mb: float | None = None
    #: False runs an ordinary hooked forward for every cell.
    fast: bool = True
    #: A folder for finished work, from which the same call resumes.
    checkpoint: str | Path | None = None
    progress: bool = False
    #: Share the work among torch.distributed's ranks, which must all make the same call.
    split_ranks: bool = False

    def __post_init__(self) -> None:
        if self.memory_mb is not None and not self.memory_mb > 0:
            raise InputError(f"memory_mb must be positive; got {self.memory_mb!r}")

    def budget_mb(self, device: torch.device) -> float:
        """By default 1024 on a CPU, and at most half of what a GPU has free.

        The budget decides how work is cut into units, so all ranks must agree on it, and a
        resumed run keeps its earlier one while that still fits.
        """
        if self.memory_mb is not None:
            return self.memory_mb
        if device.type != "cuda":
            return _CPU_MB
        free = _free_mb(device)
        budget = self._earlier_budget(free) or 2 ** max(free.bit_length() - 2, 0)
        if self.split_ranks:
            budget = min(ranks.gather(budget))
        if self.checkpoint is not None:
            (Journal.make_folder(Path(self.checkpoint)) / f"{budget}.budget").touch()
        return budget

    def _earlier_budget(self, free: int) -> int | None:
        marks = Path(self.checkpoint).glob("*.budget") if self.checkpoint is not None else ()
        earlier = (int(mark.stem) for mark in marks if mark.stem.isdecimal())
        return max((budget for budget in earlier if budget <= 0.8 * free), default=None)


def _free_mb(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached) // 2**20
