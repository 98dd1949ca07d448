"""Activation patching over a grid of layers, positions and heads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from lenstap.core.errors import InputError, require_choice, require_count, warn
from lenstap.core.result import Result
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.model.sites import BLOCK_SITES, find_site
from lenstap.interventions.engine.edits import Prompt
from lenstap.interventions.engine.engine import DEFAULT_MEMORY_MB, Engine
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.metrics import UserMetric, call_metric
from lenstap.interventions.engine.prompts import Speller, answer_ids
from lenstap.interventions.engine.task import Task
from lenstap.interventions.sweeps.grid import Grid, GridRunner
from lenstap.interventions.sweeps.tables import SweepValues

_FEW_PAIRS = 10


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SweepResult(Result):
    kind = "patch"
    patching: pd.DataFrame
    patching_pairs: pd.DataFrame


def sweep(
    model: nn.Module,
    clean: Any,
    corrupt: Any,
    *,
    answers: Any = None,
    site: str = "resid_pre",
    direction: str = "denoise",
    metric: str | UserMetric = "logit_diff",
    method: str = "exact",
    layers: Iterable[int] | None = None,
    by_position: bool | None = None,
    align: str | None = None,
    details: bool = False,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    memory_mb: float = DEFAULT_MEMORY_MB,
    fast: bool = True,
    checkpoint: str | Path | None = None,
    progress: bool = False,
) -> Any:
    """Patch each cell from one run into the other, and read the last token's logits.

        table = lt.sweep(model, clean, corrupt, answers=[(" Mary", " John"), ...])

    Returns a DataFrame with one row for each cell; with `details`, a result that also holds
    each pair's values and that `lt.save` can draw.

    Args:
        clean, corrupt: Texts, token ids or a tokenizer's output, pair by pair.
        answers: A (right, wrong) pair of single tokens for each prompt, for "logit_diff".
        site: "resid_pre", "resid_post", "attn_out", "mlp_out" or "head".
        direction: "denoise" puts clean activations into the corrupt run; "noise" the reverse.
        metric: "logit_diff", "kl" from the clean run, or `metric(logits, pair)`, which gets
            float32 logits [n, vocabulary] and each row's pair [n], and returns [n] values.
        method: "exact", or "attribution" for a first-order estimate from one gradient.
        by_position: One cell for each position, or all at once. Heads default to all at once.
        align: Count positions from the "start" or, as negative numbers, from the "end".
        memory_mb: Memory to stay within, beside the model.
        fast: False runs an ordinary hooked forward for every cell.
        checkpoint: A folder for finished work. The same call resumes from it.
    """
    require_choice("site", site, tuple(BLOCK_SITES))
    require_choice("direction", direction, ("denoise", "noise"))
    require_choice("method", method, ("exact", "attribution"))
    require_count("seed", seed, least=0)
    _check_metric(metric, answers, method, direction)
    task = Task.of(
        model, clean, corrupt, answers=answers, metric=metric, tokenizer=tokenizer, bos=bos
    )
    if task.tail > 1:
        raise InputError("an answer must be one token")
    anatomy = Anatomy.of(model)
    speller = Speller(model, anatomy, tokenizer, bos)
    clean, corrupt = speller.prompts(clean, "clean"), speller.prompts(corrupt, "corrupt")
    if len(clean) != len(corrupt):
        raise InputError(f"got {len(clean)} clean prompts and {len(corrupt)} corrupt ones")
    answers = answer_ids(speller, answers, len(clean)) if metric == "logit_diff" else None
    grid = Grid(
        clean,
        corrupt,
        site,
        _layers(layers, anatomy.n_layers),
        n_parts=anatomy.n_heads if site == "head" else 1,
        by_position=site != "head" if by_position is None else by_position,
        from_end=_aligns_at_end(align, clean, corrupt),
        denoise=direction == "denoise",
    )
    for name in grid.sites:
        find_site(anatomy, name)
    settings = {
        "site": site,
        "direction": direction,
        "metric": metric if isinstance(metric, str) else getattr(metric, "__name__", "custom"),
        "method": method,
        "by_position": grid.by_position,
        "align": "end" if grid.from_end else "start",
    }

    with evaluating(anatomy.model):
        exact = method == "exact"
        engine = Engine(anatomy, [*clean, *corrupt], memory_mb=memory_mb, fast=fast and exact)
        runner = GridRunner(engine, grid, task, exact=exact)
        units = runner.units()
        signature = _signature(metric, anatomy, len(clean)) if checkpoint else None
        parts = Journal(anatomy, checkpoint, progress=progress).map(
            runner, units, experiment=[clean, corrupt, answers, settings, signature], label=site
        )
        values = _assemble(grid, units, parts)
        caveats = engine.caveats + _caveats(values, method, seed)
        if anatomy.dtype.itemsize < 4:
            gap = float((values.clean - values.corrupt).mean())
            caveats += engine.precision_caveats(runner.some_outputs(), gap)

    table = values.summary(seed)
    if grid.by_position:
        table.insert(len(table.columns), "token", _tokens(table, grid, speller))
    manifest = make_manifest(
        anatomy,
        [clean, corrupt, answers],
        **settings,
        pairs=len(clean),
        engine=engine.name,
        bos=speller.added_bos,
        seed=seed,
    )
    table.attrs.update(manifest)
    if not details:
        return table
    return SweepResult(
        patching=table, patching_pairs=values.per_pair(), manifest=manifest, caveats=tuple(caveats)
    )


def _check_metric(metric: str | UserMetric, answers: Any, method: str, direction: str) -> None:
    if not callable(metric):
        require_choice("metric", metric, ("logit_diff", "kl"))
    if metric == "logit_diff" and answers is None:
        raise InputError('a logit difference needs answers; or choose metric="kl"')
    if (metric, method, direction) == ("kl", "attribution", "noise"):
        raise InputError("KL has no slope at the clean run, so attribution cannot estimate noising")


def _layers(layers: Iterable[int] | None, n_layers: int) -> list[int]:
    chosen = list(range(n_layers) if layers is None else layers)
    if not chosen or any(layer not in range(n_layers) for layer in chosen):
        raise InputError(f"layers must be some of 0 to {n_layers - 1}; got {chosen}")
    return sorted(set(map(int, chosen)))


def _aligns_at_end(align: str | None, clean: Sequence[Prompt], corrupt: Sequence[Prompt]) -> bool:
    require_choice("align", align, (None, "start", "end"))
    if align is not None:
        return align == "end"
    for number, (one, other) in enumerate(zip(clean, corrupt, strict=True), 1):
        if len(one) != len(other):
            warn(
                f"the prompts of pair {number} have {len(one)} and {len(other)} tokens, so "
                'positions count back from the end; choose with align="start" or "end"'
            )
            return True
    return False


def _signature(metric: str | UserMetric, anatomy: Anatomy, n_pairs: int) -> list[float] | None:
    """A function cannot be hashed, but its answers on fixed logits tell it from another."""
    if not callable(metric):
        return None
    noise = torch.randn(1, anatomy.vocab_size, generator=torch.Generator().manual_seed(0))
    logits = noise.to(anatomy.device)
    return [
        float(call_metric(metric, logits.clone(), pair)) for pair in torch.arange(n_pairs)[:, None]
    ]


def _assemble(grid: Grid, units: list[tuple[list[int], str]], parts: list[Tensor]) -> SweepValues:
    values = torch.empty(len(grid.layers), len(grid.clean), parts[0].shape[1])
    for (pairs, site), part in zip(units, parts, strict=True):
        values[grid.sites.index(site), pairs] = part
    clean, corrupt = values[0, :, :2].double().numpy().T
    return SweepValues(grid, clean, corrupt, values[:, :, 2:].mT.flatten(0, 1).double().numpy())


def _tokens(table: pd.DataFrame, grid: Grid, speller: Speller) -> Any:
    """The clean tokens of the first pair that has every position."""
    prompt = grid.clean[grid.overlaps.index(max(grid.overlaps))]
    return table.position.map({at: speller.spell(prompt[at]) for at in grid.positions})


def _caveats(values: SweepValues, method: str, seed: int) -> list[str]:
    caveats = []
    if not values.is_finite:
        caveats.append(
            "The metric is not finite in some runs, so their cells are empty. If the model "
            "overflows, use float32."
        )
        warn(caveats[-1])
    elif not values.has_gap:
        caveats.append("The clean and corrupt runs have the same mean metric: recovery is empty.")
        warn(caveats[-1])
    elif values.gap_may_be_zero(seed):
        caveats.append(
            "The interval of the gap between the clean and corrupt runs includes zero, so "
            "recovery is unstable: read effect instead."
        )
    if len(values.clean) < _FEW_PAIRS:
        caveats.append(
            f"Intervals from only {len(values.clean)} pair(s) are rough, and too narrow."
        )
    if method == "attribution":
        caveats.append(
            "Attribution patching is a first-order estimate, and poor for large changes such as "
            "the early residual stream. Confirm what it finds with exact patches."
        )
    return caveats
