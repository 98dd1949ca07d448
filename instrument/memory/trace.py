"""A timeline as Trace Event JSON, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from lenstap.instrument.files import sealed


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
