"""Run every self-check on a model."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd
import torch
from torch import nn
from tqdm.auto import tqdm

from lenstap.core.errors import LenstapError, LenstapWarning, first_line, require_count
from lenstap.core.result import Result
from lenstap.instrument.model import rounding
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import entry_point, evaluating
from lenstap.studies.check import patching, reading, sites
from lenstap.studies.check.trial import ROWS, SLOTS, CheckOutcome, ModelTrial

_CHECKS: tuple[Callable[[ModelTrial], CheckOutcome], ...] = (
    reading.states,
    reading.padding,
    patching.self_patch,
    patching.full_patch,
    sites.sublayers,
    sites.inner_sites,
    reading.logits,
    patching.fast_replay,
    reading.precision,
)
_TO_CAPTURE = ("states", "padding")
_TO_PATCH = (*_TO_CAPTURE, "self_patch", "full_patch", "sublayers", "inner_sites", "fast_replay")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CheckResult(Result):
    kind = "check"
    #: check, status ("passed", "limited" or "failed"), error, detail
    checks: pd.DataFrame

    @property
    def can_capture(self) -> bool:
        return bool(self.manifest["can_capture"])

    @property
    def can_patch(self) -> bool:
        return bool(self.manifest["can_patch"])


@entry_point
def check(model: nn.Module | Anatomy, *, seed: int = 0, progress: bool = False) -> CheckResult:
    """Say what lenstap can do on this model, by trying it on a few random tokens.

        lt.check(model).checks

    A model that cannot be mapped at all raises InputError, with the reason.
    """
    require_count("seed", seed, least=0)
    trial = ModelTrial(Anatomy.of(model), seed)
    # The table says all that the warnings would.
    with evaluating(trial.anatomy), warnings.catch_warnings():
        warnings.simplefilter("ignore", LenstapWarning)
        outcomes = {
            each.__name__: _attempt(each, trial)
            for each in tqdm(_CHECKS, desc="checks", disable=not progress, leave=False)
        }
        tolerance, present = rounding.tolerance(trial.anatomy), []
        with suppress(Exception):  # The table says why the model does not run.
            tolerance = trial.tolerance
            present = sites.everywhere(trial)
    failed = {name for name, outcome in outcomes.items() if outcome.status == "failed"}
    table = pd.DataFrame([{"check": name, **o._asdict()} for name, o in outcomes.items()])
    return CheckResult(
        checks=table[["check", "status", "error", "detail"]].astype({"error": float}),
        manifest=make_manifest(
            trial.anatomy,
            trial.tokens.tolist(),
            architecture=type(trial.anatomy.model).__name__,
            can_capture=failed.isdisjoint(_TO_CAPTURE),
            can_patch=failed.isdisjoint(_TO_PATCH),
            tolerance=tolerance,
            sites=present,
            seed=seed,
        ),
        caveats=(
            f"The checks use {ROWS} rows of {SLOTS} random tokens. Sweeps check their fast path "
            "again on your own prompts, which may be longer than an attention window.",
        ),
    )


def _attempt(one_check: Callable[[ModelTrial], CheckOutcome], trial: ModelTrial) -> CheckOutcome:
    try:
        return one_check(trial)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # An architecture may fail in any way, and that is the finding.
        kind = "" if isinstance(error, LenstapError) else f"{type(error).__name__}: "
        return CheckOutcome("failed", f"It cannot run: {kind}{first_line(error).rstrip('.')}.")
