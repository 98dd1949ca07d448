"""`lt.edges`: the effect of each path from a head or MLP to one later input."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

import pandas as pd
import torch

from lenstap.core.errors import require_choice, require_count
from lenstap.core.result import Result, table_or_result
from lenstap.instrument.model.running import entry_point, evaluating
from lenstap.interventions.circuits.chunks import wiring_for
from lenstap.interventions.circuits.scoring import Scorer
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.interventions.engine.metrics import UserMetric
from lenstap.interventions.engine.task import Task


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EdgesResult(Result):
    kind = "edges"
    edges: pd.DataFrame


@table_or_result
@execution_options()
@entry_point
def edges(
    model: Any,
    clean: Any,
    corrupt: Any,
    *,
    answers: Any = None,
    senders: Iterable[str] | None = None,
    receivers: Iterable[str] | None = None,
    direction: str = "denoise",
    metric: str | UserMetric = "logit_diff",
    method: str = "exact",
    steps: int = 5,
    details: bool = False,
    tokenizer: Any = None,
    bos: bool | None = None,
    **options: Unpack[ExecutionOptions],
) -> pd.DataFrame | EdgesResult:
    """Give one receiver a sender's write from the other run, while all others read the old one.

        table = lt.edges(model, clean, corrupt, answers=answers, senders=["a8.h6"])

    Returns a DataFrame with one row for each edge; with `details`, a result that holds it.
    Arguments that are not described here are those of `lt.sweep`.

    Args:
        senders: Some of "input", "a8.h6" and "m3". All by default.
        receivers: Some of "a9.h9<q>" (or <k>, <v>; "a9.h9" for all three), "m3" and "logits".
        method: "exact", or "eap-ig" for an estimate of every edge from a few gradients.
        steps: How many gradients EAP-IG averages between the corrupt and the clean embedding.
    """
    require_choice("direction", direction, ("denoise", "noise"))
    require_choice("method", method, ("exact", "eap-ig"))
    require_count("steps", steps)
    how = Execution(**options)
    task = Task.of(
        model, clean, corrupt, answers=answers, metric=metric, tokenizer=tokenizer, bos=bos
    )
    denoise, pairs = direction == "denoise", range(task.n_pairs)
    with torch.inference_mode(False), evaluating(task.anatomy):
        wiring = wiring_for(task, how)
        chosen = wiring.graph.between(senders, receivers)
        scorer = Scorer(wiring, task, task.journal(wiring.engine), denoise)
        exact = method == "exact"
        scores = scorer.exact(chosen, pairs) if exact else scorer.estimated(chosen, pairs, steps)
        caveats = task.caveats(
            wiring.engine, scores.clean, scores.corrupt, scores.sums, warn_of_all=not details
        )
    if not exact:
        caveats.append("EAP-IG is an estimate. Confirm the edges that it finds with exact patches.")
    manifest = task.manifest(
        direction=direction,
        method=method,
        steps=None if exact else steps,
        engine=wiring.engine.name,
        clean=float(scores.clean.mean()),
        corrupt=float(scores.corrupt.mean()),
    )
    table = wiring.graph.table(chosen, **scores.columns(denoise=denoise))
    result = EdgesResult(edges=table, manifest=manifest, caveats=tuple(caveats))
    return result if details else result.plain_table("edges")
