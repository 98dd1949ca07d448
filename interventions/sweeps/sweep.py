"""Activation patching over a grid of layers, positions and heads."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import nn

from lenstap.core.errors import InputError, require_choice, require_count, warn
from lenstap.core.result import Result, table_or_result
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import IndicesLike
from lenstap.instrument.model.provenance import fingerprint
from lenstap.instrument.model.running import entry_point, evaluating
from lenstap.instrument.model.sites import (
    KINDS,
    Site,
    SiteName,
    block_site,
    find_site,
    find_sites,
    kind_in_every_block,
)
from lenstap.instrument.text.loading import local_tokenizer
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.interventions.engine.metrics import UserMetric
from lenstap.interventions.engine.pairs import Pairs
from lenstap.interventions.engine.task import METRICS, Task
from lenstap.interventions.sweeps.columns import Columns
from lenstap.interventions.sweeps.grid import Grid, Parts, some_of
from lenstap.interventions.sweeps.loss import LossTask
from lenstap.interventions.sweeps.running import GridRunner
from lenstap.interventions.sweeps.subspaces import bases_of, digest_of
from lenstap.interventions.sweeps.tables import SweepValues

_FIRST_ORDER = (
    "Attribution patching is a first-order estimate, and poor for large changes such as the early "
    "residual stream. Confirm what it finds with exact patches."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SweepResult(Result):
    kind = "patch"
    patching: pd.DataFrame
    patching_pairs: pd.DataFrame


@table_or_result
@execution_options()
@entry_point
def sweep(
    model: nn.Module | Anatomy,
    clean: Any,
    corrupt: Any = None,
    *,
    answers: Any = None,
    site: SiteName = "resid_pre",
    direction: str | None = None,
    ablate: str | None = None,
    metric: str | UserMetric = "logit_diff",
    method: str = "exact",
    layers: Iterable[int] | slice | None = None,
    positions: Any = None,
    heads: Any = None,
    neurons: Any = None,
    subspace: Any = None,
    by_position: bool | None = None,
    span_tokens: str = "last",
    align: str | None = None,
    details: bool = False,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    donor: nn.Module | Anatomy | None = None,
    read: IndicesLike = None,
    **options: Unpack[ExecutionOptions],
) -> pd.DataFrame | SweepResult:
    """Patch each cell from one run into the other, or ablate it, and read the logits.

        table = lt.sweep(model, clean, corrupt, answers=[(" Mary", " John"), ...])

    Returns a DataFrame with one row for each cell; with `details`, a result that also holds
    each pair's values. `lt.save` draws either.

    Args:
        clean, corrupt: Texts, chats, dicts of named spans, token ids, or a tokenizer's or
            processor's output, pair by pair. An ablation needs no corrupt prompts.
        answers: A (right, wrong) pair for each prompt, or one for all. Each side is a text, an id,
            a classifier's label or a list of them.
        site: "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "neurons", "head",
            "q", "k", "v", "pattern" or "router", in every block that has it. Or one site: "embed",
            a full name, a module's path or `lt.features`.
        direction: "denoise" puts clean activations into the corrupt run; "noise" the reverse.
        ablate: Put "zero" into the clean run, or the "mean" over the corrupt prompts (without
            them, over the clean ones) at that position or span.
        metric: "logit_diff", "prob_diff", "prob", "kl" from the clean run, the next-token
            "loss", or `metric(logits, pair)`, from float32 logits [n, vocabulary] and each row's
            pair [n] to [n] values.
        method: "exact", or "attribution" for a first-order estimate from one gradient.
        positions: Numbers, slices and names of spans, such as "user" or "image".
        heads, neurons: Those that get a cell each. By default all heads, and no single neuron.
            Features are neurons, and attribution takes all of them by default.
        subspace: Patch only within the span of a vector [width] or of some rows [rank, width]. A
            dict gives one for each (layer, position or span).
        by_position: One cell for each position or span, or all at once, as heads default to.
        span_tokens: Patch a span at its "last" token, or at "all". A picture is patched whole.
        align: Count positions from the "start" or, as negative numbers, from the "end".
        donor: Another model of the same shape, which makes the clean run. Without corrupt prompts,
            `model` runs the clean ones.
        read: For "loss", the positions whose predictions count. By default, all.
    """
    if donor is not None and ablate is not None:
        raise InputError("an ablation takes nothing from a donor; give donor= or ablate=")
    paired = corrupt is not None or donor is not None
    direction = _direction(direction, ablate, paired)
    _check_method(method, metric, direction)
    require_count("seed", seed, least=0)
    exact = method == "exact"
    how = replace(Execution(**options), fast=options.get("fast", True) and exact)
    task = _task(model, clean, corrupt, answers, metric, read, tokenizer=tokenizer, bos=bos)
    kind, layers, only = _places(task.anatomy, site, layers)
    if only and only.features and neurons is None and not exact:
        neurons = slice(None)
    found = [only or find_site(task.anatomy, block_site(kind, layer)) for layer in layers]
    parts = _parts(found, heads, neurons)
    lends = None if donor is None else _fitting_donor(task.anatomy, Anatomy.of(donor), found)
    apart = parts.axis is None if by_position is None else by_position
    columns = Columns.of(
        task.prompts, apart=apart, positions=positions, align=align, span_tokens=span_tokens
    )
    grid = Grid(task, kind, layers, columns, parts, denoise=direction == "denoise", only=only)
    _check_pattern(grid, ablate)
    bases = None if subspace is None else bases_of(grid, subspace)
    settings = {"direction": direction, "ablate": ablate, "method": method, "seed": seed}

    settings |= {"donor": lends.name} if lends else {}
    saves = how.checkpoint is not None or how.split_ranks
    experiment = [ablate, method, digest_of(bases), *(_digests(grid, lends) if saves else ())]

    with _engines(grid, how, lends, ablate) as (engine, lender):
        runner = GridRunner(engine, grid, exact=exact, ablate=ablate, bases=bases, lender=lender)
        values = runner.measure(experiment)
        if not paired:
            values = replace(values, corrupt=np.full_like(values.corrupt, np.nan))
        notes = [] if exact else [_FIRST_ORDER]
        notes += _thin_means(grid) if ablate == "mean" and corrupt is None else []
        settings |= {"span_tokens": span_tokens} if columns.axis == "span" else {}
        settings |= {"subspace": digest_of(bases)} if bases else {}
        return conclude(runner, values, settings, notes, details=details)


@contextmanager
def engine_for(
    grid: Grid, how: Execution, *, lent: bool = False, samples: int = 1
) -> Iterator[Engine]:
    for site in grid.sites:
        find_site(grid.task.anatomy, site)
    work = grid.workload(lent=lent and grid.task.anatomy.causal, samples=samples)
    # Attribution needs gradients, whatever mode the caller is in.
    with torch.inference_mode(False), evaluating(grid.task.anatomy):
        yield grid.task.engine(how, grid.sites, work)


@contextmanager
def _engines(
    grid: Grid, how: Execution, donor: Anatomy | None, ablate: str | None
) -> Iterator[tuple[Engine, Engine | None]]:
    """For the model that is patched and, with a donor, for the one that lends its activations."""
    if donor is None:
        with engine_for(grid, how, lent=ablate is None) as engine:
            yield engine, None
        return
    donors = replace(grid, task=replace(grid.task, anatomy=donor))
    patched, lending = (grid, donors) if grid.denoise else (donors, grid)
    with (
        engine_for(patched, how) as engine,
        engine_for(lending, replace(how, fast=False)) as lender,
    ):
        yield engine, lender


def conclude(
    runner: GridRunner,
    values: SweepValues,
    settings: dict[str, Any],
    notes: list[str],
    *,
    details: bool,
) -> pd.DataFrame | SweepResult:
    """The result, or its plain table. A table shows no caveats, so then each is a warning."""
    grid, seed = runner.grid, settings["seed"]
    paired = runner.ablate is None or not np.isnan(values.corrupt).all()
    for caveat in grid.columns.caveats:
        warn(caveat)
    corrupt = values.corrupt if paired else None
    gaps = grid.task.caveats(
        runner.engine, values.clean, corrupt, values.patched, seed=seed, warn_of_all=not details
    )
    for note in () if details else notes:
        warn(note)
    manifest = grid.task.manifest(
        site="features" if grid.features else grid.site,
        **{} if grid.only is None else {"site_name": grid.only.name},
        **settings,
        by_position=grid.columns.axis is not None,
        align="end" if grid.columns.from_end else "start",
        engine=runner.engine.name,
    )
    result = SweepResult(
        patching=values.summary(seed),
        patching_pairs=values.per_pair() if details else pd.DataFrame(),
        manifest=manifest,
        caveats=(*gaps, *grid.columns.caveats, *notes),
    )
    table = result.plain_table("patching")
    return replace(result, patching=table) if details else table


def _task(
    model: Any, clean: Any, corrupt: Any, answers: Any, metric: Any, read: Any, **reading: Any
) -> Task:
    if not callable(metric):
        require_choice("metric", metric, (*METRICS, "loss"))
    if metric != "loss" and read is not None:
        raise InputError('read= says where the loss is taken, so it needs metric="loss"')
    if metric != "loss":
        return Task.of(model, clean, corrupt, answers=answers, metric=metric, **reading)
    if answers is not None:
        raise InputError("the loss is on the prompts' own tokens, so it takes no answers")
    return LossTask.on(Pairs.read(model, clean, corrupt, **reading), read)


def _places(anatomy: Anatomy, site: Any, layers: Any) -> tuple[str, list[int], Site | None]:
    """The kind of site, its layers, and the site itself if only one is meant."""
    if kind := kind_in_every_block(site):
        if layers is None:
            return kind, [found.layer for found in find_sites(anatomy, kind)], None
        return kind, some_of("layers", layers, anatomy.n_layers), None
    only = find_site(anatomy, site)
    if layers is not None:
        raise InputError(f"{only.name} is one site, so there are no layers= to choose")
    return only.kind, [only.layer], only


def _fitting_donor(anatomy: Anatomy, donor: Anatomy, sites: list[Site]) -> Anatomy:
    if donor.model is anatomy.model:
        raise InputError(
            "the donor is the model itself. PEFT changes a model in place, so load the base again"
        )
    for name in ("n_layers", "d_model", "vocab_size", "predicts", "device"):
        if (own := getattr(anatomy, name)) != (other := getattr(donor, name)):
            raise InputError(f"the donor's {name} is {other}, but the model's is {own}")
    if anatomy.name != donor.name and _spell_differently(anatomy, donor):
        raise InputError(f"the donor {donor.name} has another tokenizer than {anatomy.name}")
    for site in (site.encoded or site for site in sites):
        if (shape := find_site(donor, site.name).shape) != site.shape:
            raise InputError(f"{site.name} is {shape} in the donor, but {site.shape} in the model")
    return donor


def _spell_differently(*models: Anatomy) -> bool:
    """Whether ids mean other tokens to each. A fine-tune may add or rename a few."""
    one, other = (local_tokenizer(model.name) for model in models)
    if one is None or other is None:
        return False
    return len(one.get_vocab().items() - other.get_vocab().items()) > len(one) / 10


def _digests(grid: Grid, donor: Anatomy | None) -> Iterator[str]:
    """What saved work depends on, beyond the grid and the model that is patched."""
    if grid.features:
        yield grid.features.digest()
    if donor is not None:
        yield fingerprint(donor if grid.denoise else grid.task.anatomy)


def _direction(direction: str | None, ablate: str | None, has_corrupt: bool) -> str:
    require_choice("direction", direction, (None, "denoise", "noise"))
    require_choice("ablate", ablate, (None, "zero", "mean"))
    if ablate is None and not has_corrupt:
        raise InputError(
            'a sweep needs corrupt prompts, or else a donor, or ablate="zero" or "mean"'
        )
    if ablate is not None and direction == "denoise":
        raise InputError("an ablation changes the clean run, so it cannot denoise")
    return direction or ("noise" if ablate else "denoise")


def _check_method(method: str, metric: str | UserMetric, direction: str) -> None:
    require_choice("method", method, ("exact", "attribution"))
    if (metric, method, direction) == ("kl", "attribution", "noise"):
        raise InputError("KL has no slope at the clean run, so attribution cannot estimate noising")


def _parts(sites: list[Site], heads: Any, neurons: Any) -> Parts:
    found = [Parts.of(site, heads, neurons) for site in sites]
    if any(parts != found[0] for parts in found):
        raise InputError(
            f"the blocks differ in their {found[0].axis}s; choose like ones by layers="
        )
    return found[0]


def _check_pattern(grid: Grid, ablate: str | None) -> None:
    """A pattern says which position a token attends to, so it means nothing at another."""
    if not KINDS[grid.site].over_keys or ablate == "zero":
        return
    tokens, task = grid.tokens(range(len(grid.targets))), grid.task
    fits = all(len(one) == len(other) for one, other in zip(task.clean, task.corrupt, strict=True))
    places = set(zip(tokens.role.tolist(), tokens.read.tolist(), strict=True))
    if not fits or (tokens.read != tokens.written).any():
        raise InputError(
            "patching attention patterns needs the two prompts of each pair, and their spans, "
            "to have the same number of tokens"
        )
    if ablate and len(places) > len(grid.roles):
        raise InputError("a mean attention pattern needs each span or position at one place")


def _thin_means(grid: Grid) -> list[str]:
    counts = Counter(slot.role for own in grid.columns.slots for slot in own)
    if not (alone := sum(count == 1 for count in counts.values())):
        return []
    return [
        f"{alone} of {len(counts)} positions occur in one prompt only. There the mean is the "
        "prompt's own activation, and ablating it changes nothing."
    ]
