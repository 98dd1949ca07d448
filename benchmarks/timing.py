"""Timing rivals against each other in one run.

timings = interleave({"plain": plain, "watched": watched}, repeats=5)
print(hardware("cpu"), timings.table("plain"), sep="\\n")
"""

import gc
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Timings:
    #: Each rival's time in each round.
    seconds: dict[str, list[float]]
    #: What each returned last, so that results can be compared as well as times.
    values: dict[str, Any]

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def ratios(self, name: str, baseline: str) -> list[float]:
        return [a / b for a, b in zip(self.seconds[name], self.seconds[baseline], strict=True)]

    def ratio(self, name: str, baseline: str) -> float:
        """The median of the ratios within each round, which cancels a slow change in load."""
        return statistics.median(self.ratios(name, baseline))

    def table(self, baseline: str) -> str:
        """As Markdown."""
        lines = [f"| | median | ratio to {baseline} | range of ratios |", "|---|---|---|---|"]
        for name in self.seconds:
            ratios = self.ratios(name, baseline)
            lines.append(
                f"| {name} | {self.median(name):.3f} s | {self.ratio(name, baseline):.3f}× "
                f"| {min(ratios):.3f} to {max(ratios):.3f} |"
            )
        return "\n".join(lines)


def interleave(
    rivals: Mapping[str, Callable[[], Any]], *, repeats: int = 5, warmups: int = 1
) -> Timings:
    """Run every rival once a round. The order rotates, so that none always follows another."""
    names = list(rivals)
    timings = Timings({name: [] for name in names}, {})
    for turn in range(-warmups, repeats):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            timings.values.pop(name, None)
            seconds, timings.values[name] = timed(rivals[name])
            if turn >= 0:
                timings.seconds[name].append(seconds)
    return timings


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds until the work is done, on every GPU too, and what it returned."""
    gc.collect()
    synchronize()
    start = time.perf_counter()
    value = work()
    synchronize()
    return time.perf_counter() - start, value


def synchronize() -> None:
    if torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)


def hardware(device: str | torch.device = "cpu") -> str:
    place = torch.device(device)
    gpu = f"{torch.cuda.get_device_name(place)}, " if place.type == "cuda" else ""
    return f"{gpu}{_processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
