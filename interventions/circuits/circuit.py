"""`lt.circuit`: a few edges that do a task, chosen on some pairs and measured on others."""

import json
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lenstap.core.errors import InputError, LenstapError, require_choice, require_count
from lenstap.core.files import sealed
from lenstap.core.result import Result
from lenstap.core.statistics import Array, ratio_interval, recovery
from lenstap.instrument.model.running import entry_point, evaluating
from lenstap.interventions.circuits.chunks import PairRuns, split, wiring_for
from lenstap.interventions.circuits.given import given_edges, require_same_model
from lenstap.interventions.circuits.graph import Edges, Graph, Numbers
from lenstap.interventions.circuits.learning import learned_scores
from lenstap.interventions.circuits.rewiring import Rewiring
from lenstap.interventions.circuits.scoring import Scorer, digest_of
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.interventions.engine.metrics import UserMetric
from lenstap.interventions.engine.task import Task

_SIZES = (100, 400, 1000)
_LEARNING_STEPS = 400
_EAP_IG_STEPS = 5
_EXACT_PAIRS = 32
_LEADERS_PER_EDGE = 2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CircuitResult(Result):
    kind = "circuit"
    faithfulness: pd.DataFrame
    #: The edges of the largest circuit. `size` is that of the smallest circuit that has each.
    #: The circuit of any size k is the edges of `rank` k or less, without those on no path.
    edges: pd.DataFrame
    #: Every edge that was scored, with its EAP-IG `estimate` and a leader's exact `effect`.
    scores: pd.DataFrame

    @property
    def attachments(self) -> dict[str, bytes]:
        return {"circuit.json": self._json(None)}

    def to_json(self, path: str | os.PathLike[str], *, size: int | None = None) -> None:
        """Write one circuit, by default the largest, as EAP-IG and MIB read it."""
        with sealed(Path(path)) as file:
            file.write(self._json(size))

    def _json(self, size: int | None) -> bytes:
        sizes = tuple(self.faithfulness["size"].tolist())
        require_choice("size", size, (None, *sizes))
        graph = Graph(**self.manifest["graph"])
        scores = self.scores.score.abs().fillna(0) * np.where(self.scores.helps, 1, -1)
        inside = graph.index(self.edges[self.edges["size"] <= (size or max(sizes))])
        exported = graph.export(graph.index(self.scores), scores.to_numpy(), inside)
        return json.dumps(exported).encode()


@dataclass(frozen=True, eq=False)
class _Ranking:
    scores: pd.DataFrame
    #: The rows of `scores` that circuits are made of, and the rank of each, from 1.
    rows: Numbers
    rank: Numbers
    sizes: list[int]

    @classmethod
    def by_score(cls, scores: pd.DataFrame, sizes: list[int]) -> "_Ranking":
        rows = np.argsort(-scores.score.abs().to_numpy(), kind="stable")[: sizes[-1]]
        return cls(scores, rows, np.arange(len(rows)) + 1, sizes)

    def edges(self, graph: Graph) -> pd.DataFrame:
        """The largest circuit, strongest first."""
        table = self.scores.iloc[self.rows].assign(size=0, rank=self.rank)
        edges, first_size = graph.index(table), np.zeros(len(table), dtype=int)
        for size in reversed(self.sizes):
            top = np.flatnonzero(self.rank <= size)
            first_size[top[graph.on_a_path(edges[top])]] = size
        table = table.assign(size=first_size)[first_size > 0]
        return table.sort_values("score", key=lambda s: -s.abs(), kind="stable", ignore_index=True)


@execution_options()
@entry_point
def circuit(
    model: Any,
    clean: Any,
    corrupt: Any,
    *,
    answers: Any = None,
    sizes: Iterable[int] | None = None,
    metric: str | UserMetric = "logit_diff",
    method: str | None = None,
    edges: CircuitResult | pd.DataFrame | str | os.PathLike[str] | None = None,
    groups: Iterable[Hashable] | None = None,
    screen_pairs: int = 128,
    steps: int | None = None,
    exact_pairs: int | None = None,
    leaders: int | None = None,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    **options: Unpack[ExecutionOptions],
) -> CircuitResult:
    """Rank the edges on some pairs, and test the circuits at the top on the other pairs.

        found = lt.circuit(model, clean, corrupt, answers=answers, sizes=[100, 400])
        found.faithfulness
        lt.circuit(model, new_clean, new_corrupt, answers=new_answers, edges=found)

    Arguments that are not described here are those of `lt.sweep`.

    Args:
        sizes: The number of edges in each circuit, before those that lead nowhere are dropped.
            A search takes 100, 400 and 1,000 by default.
        method: "learned", the default, trains the ranking to keep the model's output. "exact"
            patches the leading edges one at a time, and is meant by `leaders` or `exact_pairs`.
        edges: A circuit to test on all the pairs, with no search: a result, a table of edges, or
            a JSON file of ours or EAP-IG's. With `sizes`, that many by absolute score.
        groups: A label for each pair, such as its template. A group is kept on one side.
        screen_pairs: The most pairs that choose the edges. The rest, never under half, test them.
        steps: Of learning, each on one pair; 400 by default.
        exact_pairs: On how many of the choosing pairs the leaders are patched; 32 by default.
        leaders: How many edges are patched exactly; by default twice the largest size.
    """
    search = {"steps": steps, "exact_pairs": exact_pairs, "leaders": leaders, "groups": groups}
    method = _checked_method(method, edges is not None, search)
    sizes = None if sizes is None else _checked_sizes(sizes)
    require_count("screen_pairs", screen_pairs)
    require_count("seed", seed, least=0)
    how = Execution(**options)
    task = Task.of(
        model, clean, corrupt, answers=answers, metric=metric, tokenizer=tokenizer, bos=bos
    )
    choosing, held_out = list[int](), list(range(task.n_pairs))
    if edges is None:
        choosing, held_out = _divide(task.groups(groups), screen_pairs, np.random.default_rng(seed))
    steps = (_LEARNING_STEPS if steps is None else steps) if method == "learned" else 0
    few = choosing[: exact_pairs or _EXACT_PAIRS] if method == "exact" else []

    with torch.inference_mode(False), evaluating(task.anatomy):
        wiring = wiring_for(task, how)
        wiring.require_no_other_readers(task.clean[0])
        graph, scorer = wiring.graph, Scorer(wiring, task, task.journal(wiring.engine), False)
        if edges is not None:
            ranking = _given(edges, graph, sizes)
        else:
            sizes = sizes or list(_SIZES)
            if sizes[-1] > graph.n_edges:
                raise InputError(f"sizes has {sizes[-1]}, but the model has {graph.n_edges} edges")
            if method == "learned":
                ranking = _learned(scorer, choosing, sizes, steps, seed)
            else:
                ranking = _exact(scorer, choosing, sizes, few, leaders)
        table = ranking.edges(graph)
        found = [graph.index(table[table["size"] <= size]) for size in ranking.sizes]
        controls = [graph.rewired_at_random(one, np.random.default_rng(seed)) for one in found]
        metrics, divergences = _run_circuits(scorer, [*found, *controls], held_out)
        caveats = task.caveats(wiring.engine, metrics[0], metrics[1], metrics[2:])
    if edges is not None and (dropped := len(ranking.rows) - len(table)):
        caveats.append(
            f"{dropped:,} of the {len(ranking.rows):,} given edges lie on no path from the input "
            "to the logits, and were left out."
        )

    return CircuitResult(
        faithfulness=_faithfulness(
            graph, ranking.sizes, found, controls, metrics, divergences, seed
        ),
        edges=table,
        scores=ranking.scores,
        manifest=task.manifest(
            method=method,
            seed=seed,
            engine=wiring.engine.name,
            graph=asdict(graph),
            model_edges=graph.n_edges,
            choosing_pairs=len(choosing),
            held_out_pairs=len(held_out),
            steps=int(steps),
            exact_pairs=len(few),
            leaders=int(ranking.scores.effect.notna().sum()),
            clean=float(metrics[0].mean()),
            corrupt=float(metrics[1].mean()),
        ),
        caveats=tuple(caveats),
    )


def _checked_method(method: str | None, has_edges: bool, search: dict[str, Any]) -> str:
    """The method that the arguments mean. Those that it would ignore are refused."""
    require_choice("method", method, (None, "learned", "exact"))
    passed = [name for name, value in (search | {"method": method}).items() if value is not None]
    if has_edges:
        if passed:
            raise InputError(
                f"edges= tests a circuit on all pairs with no search; drop {passed[0]}"
            )
        return "given"
    method = method or ("exact" if {"leaders", "exact_pairs"} & {*passed} else "learned")
    for name, owner in {"steps": "learned", "leaders": "exact", "exact_pairs": "exact"}.items():
        if name in passed:
            require_count(name, search[name], least=int(name == "exact_pairs"))
            if owner != method:
                raise InputError(f'{name} belongs to method="{owner}", and this one is "{method}"')
    return method


def _checked_sizes(sizes: Iterable[int]) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    if not listed:
        raise InputError("sizes is empty; give the number of edges in each circuit")
    for size in listed:
        require_count("each of sizes", size)
    return sorted(set(map(int, listed)))


def _divide(
    groups: list[list[int]], most: int, generator: np.random.Generator
) -> tuple[list[int], list[int]]:
    """The pairs that choose and those that test. No group is on both sides."""
    if len(groups) < 2:
        raise InputError(
            "a circuit needs two or more different pairs, or groups: some choose it, others test"
        )
    choosing, n_pairs = list[int](), sum(map(len, groups))
    for at in generator.permutation(len(groups)):
        if len(choosing) < most and len(choosing) + len(groups[at]) <= n_pairs // 2:
            choosing += groups[at]
    held_out = sorted(set(range(n_pairs)) - set(choosing))
    if len(choosing) > most:
        choosing = generator.permutation(choosing)[:most].tolist()
    return choosing, held_out


def _given(edges: Any, graph: Graph, sizes: list[int] | None) -> _Ranking:
    result = edges if isinstance(edges, CircuitResult) else None
    if result is not None:
        require_same_model(Graph(**result.manifest["graph"]).exported_config, graph, "the circuit")
        if result.manifest["graph"]["n_kv_heads"] != graph.n_kv_heads:
            raise InputError("the circuit is of a model with another number of KV heads")
        edges = result.scores if sizes else result.edges
    scores = given_edges(edges, graph, every_scored=bool(sizes))
    graph.index(scores)
    scores = scores.assign(effect=np.nan, estimate=np.nan)
    if sizes and sizes[-1] > len(scores):
        raise InputError(f"sizes has {sizes[-1]}, but only {len(scores)} edges are given")
    if sizes or result is None:
        return _Ranking.by_score(scores, sizes or [len(scores)])
    own_sizes = result.faithfulness["size"].tolist()
    return _Ranking(scores, np.arange(len(scores)), result.edges["rank"].to_numpy(), own_sizes)


def _screened(scorer: Scorer, edges: Edges, pairs: list[int]) -> tuple[Array, float]:
    """Each edge's estimate, and the sign that corrupting a helpful edge gives the metric."""
    scores = scorer.estimated(edges, pairs, _EAP_IG_STEPS)
    if not np.isfinite(scores.sums).all():
        raise LenstapError("the metric's gradients are not finite; if they overflow, use float32")
    return scores.effect, 1 if scores.corrupt.mean() > scores.clean.mean() else -1


def _learned(scorer: Scorer, pairs: list[int], sizes: list[int], steps: int, seed: int) -> _Ranking:
    graph = scorer.wiring.graph
    estimate, harm = _screened(scorer, edges := graph.between(), pairs)
    score = learned_scores(scorer, edges, estimate, pairs, steps, seed)
    columns = {
        "score": score,
        "effect": np.nan,
        "estimate": estimate,
        "helps": estimate * harm >= 0,
    }
    return _Ranking.by_score(graph.table(edges, **columns), sizes)


def _exact(
    scorer: Scorer, pairs: list[int], sizes: list[int], few: list[int], leaders: int | None
) -> _Ranking:
    """The edges with the largest estimates rank by their exact effects, and the rest below them."""
    graph = scorer.wiring.graph
    estimate, harm = _screened(scorer, edges := graph.between(), pairs)
    leaders = _LEADERS_PER_EDGE * sizes[-1] if leaders is None else leaders
    leading, rest = np.split(np.argsort(-np.abs(estimate), kind="stable"), [leaders])
    effect, score = np.full_like(estimate, np.nan), estimate.copy()
    if leaders:
        score[leading] = effect[leading] = scorer.exact(edges[leading], few).effect
        # Effects can be on a far smaller scale than estimates, as they are under KL.
        least = np.abs(effect[leading][effect[leading] != 0]).min(initial=np.inf)
        score[rest] *= min(1, least / 2 / (np.abs(estimate[rest]).max(initial=0) or 1))
    columns = {"score": score, "effect": effect, "estimate": estimate, "helps": score * harm >= 0}
    growth = graph.growth(edges, score, sizes[-1])
    return _Ranking(graph.table(edges, **columns), growth, np.arange(len(growth)) + 1, sizes)


def _run_circuits(
    scorer: Scorer, circuits: Sequence[Edges], pairs: Sequence[int]
) -> tuple[Array, Array]:
    """The metric and the KL divergence [2 + circuits, pairs], the clean and corrupt runs first."""
    wiring, task = scorer.wiring, scorer.task
    rewirings = [Rewiring(wiring, edges) for edges in circuits]
    further = sorted({site for rewiring in rewirings for site in rewiring.sites})

    def compute(some: list[int]) -> Tensor:
        chunk = PairRuns.of(wiring, task, some, clean_writes=False, further=further)
        ends = chunk.clean.outputs, chunk.corrupt.outputs
        runs = chain(ends, (rewiring.run(chunk) for rewiring in rewirings))
        values = [torch.stack([chunk.metric(run), chunk.divergence(run)], 1) for run in runs]
        return chunk.by_pair(torch.stack(values, dim=1))

    # A sender's write is held twice, and a block's receivers a few times.
    vectors = 2 * max(len(one.senders) for one in rewirings) + 8 * wiring.graph.n_heads
    units = split(wiring, task, pairs, vectors, recorded=1 + len(further) - len(wiring.sites))
    experiment = [task.signature(), "faithfulness", list(map(digest_of, circuits))]
    parts = scorer.journal.map(compute, units, experiment=experiment, label="faithfulness")
    metrics, divergences = np.concatenate(parts)[np.argsort(np.concatenate(units))].T
    return metrics, divergences


def _faithfulness(
    graph: Graph,
    sizes: list[int],
    found: Sequence[Edges],
    controls: Sequence[Edges],
    metrics: Array,
    divergences: Array,
    seed: int,
) -> pd.DataFrame:
    clean, corrupt, patched = metrics[0], metrics[1], metrics[2:]
    share = recovery(patched.mean(1), clean.mean(keepdims=True), corrupt.mean(keepdims=True))
    bounds = ratio_interval(patched - corrupt, clean - corrupt, seed)
    low, high = (np.where(np.isnan(share), np.nan, bound) for bound in bounds)
    lost = divergences.mean(1)
    kept, n = recovery(lost[2:], lost[:1], lost[1:2]), len(sizes)
    return pd.DataFrame(
        {
            "size": sizes,
            "faithfulness": share[:n],
            "low": low[:n],
            "high": high[:n],
            "kl_kept": kept[:n],
            "n_edges": list(map(len, found)),
            "n_heads": list(map(graph.count_heads, found)),
            "random": share[n:],
            "random_low": low[n:],
            "random_high": high[n:],
            "random_kl_kept": kept[n:],
            "random_edges": list(map(len, controls)),
        }
    )
