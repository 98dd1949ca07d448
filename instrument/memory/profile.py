"""Memory by layer, measured inside the user's own loop."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import pandas as pd
from torch.optim import Optimizer

from lenstap.core.errors import InputError, LenstapError, require_choice
from lenstap.core.files import sealed
from lenstap.core.result import Result
from lenstap.instrument.memory.dispatch import guard_inference_exits
from lenstap.instrument.memory.failure import Failure
from lenstap.instrument.memory.following import Follower
from lenstap.instrument.memory.layers import EMBEDDING
from lenstap.instrument.memory.summary import Summary
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.observer import Observer, Source

_LIMITS = {
    "storage": (
        "Figures are the storage of real tensors: the model's, and all that the profiled steps "
        "made. A kernel's inner workspace and the allocator's overhead are not included."
    ),
    "allocator": (
        "Figures come from the CUDA allocator, and leave out the CUDA context. torch's peak "
        "counters were reset during the profiled steps."
    ),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MemoryResult(Result):
    kind: ClassVar[str] = "memory"
    #: One row for each layer and phase.
    memory: pd.DataFrame
    #: One row for each device: its highest total, and where that was reached.
    totals: pd.DataFrame
    #: The step with the highest total or, if one failed, that step.
    timeline: pd.DataFrame


class Memory(Observer):
    """Parameters, gradients, saved tensors, cache, peak and time for each layer.

        memory = lt.Memory()
        with lt.watch(model, memory, every=10):
            trainer.train()
        memory.compute()

    Args:
        optimizer: One or several. Any that steps during a profiled step is found without this.
        sublayers: Give each block's attention and MLP rows of their own.
        source: "allocator" reads the CUDA allocator, and resets torch's peak counters in each
            profiled step. "storage" follows real tensors on any device, and leaves the counters
            alone. "auto" takes the first where it can.
    """

    def __init__(
        self,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        *,
        sublayers: bool = False,
        source: Literal["auto", "allocator", "storage"] = "auto",
    ) -> None:
        require_choice("source", source, ("auto", "allocator", "storage"))
        self._optimizers = _optimizers(optimizer)
        self._sublayers, self._source = sublayers, source
        self._follower: Follower | None = None
        self._manifest: dict[str, Any] = {}
        self._is_watching = False

    def start(self, source: Source) -> None:
        anatomy = source.anatomy
        if anatomy is None:
            raise InputError("Memory measures a running model, and cannot read a stored run")
        if self._is_watching:
            raise InputError("this Memory is in another watch; make one for each")
        if self._follower is None:
            self._follower = Follower(
                anatomy, self._optimizers, sublayers=self._sublayers, source=self._source
            )
            self._manifest = make_manifest(anatomy, None, sublayers=self._sublayers)
        elif not self._follower.layers.fit(anatomy, self._follower.recorder.meter.devices):
            raise InputError(
                "this Memory holds the profile of another model or device; make a new one"
            )
        self._follower.attach(anatomy)
        guard_inference_exits(self, True)
        self._is_watching = True

    def before_forward(self, step: int, watched: bool) -> None:
        self._started().begin_step(step, watched)

    def observing(self, active: bool) -> None:
        self._started().observing(active)

    def close(self) -> None:
        self._is_watching = False
        guard_inference_exits(self, False)
        self._started().detach()

    @property
    def failure(self) -> Failure | None:
        """The latest step that broke off, with the layer and the phase that were running."""
        return None if self._follower is None else self._follower.failure

    def compute(self) -> pd.DataFrame:
        """One row for each layer and phase. Bytes are the most of any step, and time the mean."""
        return self._summary().table()

    def result(self) -> MemoryResult:
        """With the totals and the timeline, ready for `lt.save`."""
        failure, summary = self.failure, self._summary()
        device = str(summary.devices[EMBEDDING])
        about = {"device": device, "source": summary.source, "steps": summary.steps}
        return MemoryResult(
            memory=summary.table(),
            totals=summary.totals(),
            timeline=summary.timeline(),
            manifest=self._manifest | about | {"failure": failure and asdict(failure)},
            caveats=(*self._started().caveats, _LIMITS[summary.source]),
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as JSON that ui.perfetto.dev opens."""
        write_trace(self._summary().timeline(), Path(path).expanduser())

    def _summary(self) -> Summary:
        return self._started().recorder.snapshot()

    def _started(self) -> Follower:
        if self._follower is None:
            raise LenstapError("this Memory has seen no step; pass it to lt.watch first")
        return self._follower


def _optimizers(given: object) -> list[Optimizer]:
    listed = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    # Accelerate and Lightning wrap the optimizer that does the work.
    found: list[Any] = [getattr(optimizer, "optimizer", optimizer) for optimizer in listed]
    if not all(isinstance(optimizer, Optimizer) for optimizer in found):
        raise InputError(
            f"optimizer must be a torch optimizer or a list of them; got {type(given).__name__}"
        )
    return found


def write_trace(timeline: pd.DataFrame, path: Path) -> None:
    """One process for each device, with a slice for each layer and counters for its memory."""
    events = [
        {"pid": process, "tid": process, **event}
        for process, (device, spans) in enumerate(timeline.groupby("device", sort=False), 1)
        for event in _events(str(device), spans)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with sealed(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())


def _events(device: str, spans: pd.DataFrame) -> Iterator[dict[str, Any]]:
    first = spans.iloc[0]
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{device} ({first.source})"}}
    yield {"ph": "M", "name": "thread_name", "args": {"name": f"step {first.step}"}}
    # Whole microseconds, so that rounding never makes neighbours overlap.
    end = 0
    for span in spans.itertuples():
        start, end = end, max(round((span.start + span.seconds) * 1e6), end + 1)
        levels = {key: int(getattr(span, f"{key}_bytes")) for key in ("entry", "highest", "exit")}
        name = span.layer if span.layer == span.phase else f"{span.layer} {span.phase}"
        where = {"ts": start, "dur": end - start}
        yield {"ph": "X", "name": name, "cat": span.phase, **where, "args": levels}
        yield _counter("allocated", start, levels["entry"])
        yield _counter("highest in layer", start, levels["highest"])
        if not pd.isna(span.reserved_bytes):
            yield _counter("reserved", start, int(span.reserved_bytes))
    yield _counter("allocated", end, int(spans.exit_bytes.iloc[-1]))


def _counter(name: str, time: int, nbytes: int) -> dict[str, Any]:
    return {"ph": "C", "name": name, "ts": time, "args": {"bytes": nbytes}}
