"""The inputs that the checks share, and how a check answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lenstap.core import private
from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model import rounding
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import logits_in, ordinary_tokens, run_whole
from lenstap.instrument.model.sites import BLOCK_SITES, sites_of_kind
from lenstap.instrument.observer import Batch, Observer
from lenstap.instrument.watch.watch import watch

ROWS, SLOTS = 2, 8


class CheckOutcome(NamedTuple):
    """A check's result. "limited" means right results, with something slower or not on offer."""

    status: Literal["passed", "limited", "failed"]
    detail: str
    #: The largest relative difference that the check found.
    error: float | None = None


class WatchedForward(Observer):
    """One watched forward."""

    def __init__(self) -> None:
        self.states: dict[int, Tensor] = {}
        self.batch: Batch
        self.output: Any = None

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        self.batch = batch
        self.states[state] = hidden.clone() if batch.keep is None else hidden[batch.keep]


@dataclass(eq=False)
class ModelTrial:
    """The model under check, with random tokens to run it on, so that no tokenizer is needed."""

    anatomy: Anatomy
    seed: int

    @cached_property
    def tokens(self) -> Tensor:
        return ordinary_tokens(self.anatomy, ROWS, SLOTS, self.seed)

    @cached_property
    def plain(self) -> WatchedForward:
        if self.anatomy.adapted:
            return self.watched(self.tokens)
        with private.leaving_no_output_hooks(self.anatomy.model):
            return self.watched(self.tokens, output_hidden_states=True)

    @cached_property
    def expected(self) -> Tensor:
        """The plain forward's logits or, without a head, whatever the model returns first."""
        return logits_in(self.plain.output)

    @cached_property
    def tolerance(self) -> float:
        return max(rounding.tolerance(self.anatomy, row) for row in self.tokens.tolist())

    @cached_property
    def sites(self) -> dict[str, Tensor]:
        """Every site of the plain forward."""
        found = [site for kind in BLOCK_SITES for site in sites_of_kind(self.anatomy, kind)]
        try:
            return self.read([site.name for site in found])
        except LenstapError:  # Only running it shows that an attention forms no single pattern.
            return self.read([site.name for site in found if site.kind != "pattern"])

    def state(self, number: int) -> Tensor:
        """[ROWS, SLOTS, d_model] of the plain forward."""
        return self.plain.states[number].reshape(ROWS, SLOTS, -1)

    def outputs(self, tokens: Tensor | None = None) -> Tensor:
        return logits_in(self._run(self.tokens if tokens is None else tokens))

    def read(self, sites: list[str]) -> dict[str, Tensor]:
        """Those that the forward passes through."""
        return read_sites(self.anatomy, sites, self.outputs, missing_ok=True)

    def watched(self, tokens: Tensor, mask: Tensor | None = None, **inputs: Any) -> WatchedForward:
        seen = WatchedForward()
        with watch(self.anatomy, seen):
            seen.output = self._run(tokens, mask, **inputs)
        if missing := sorted(set(range(self.anatomy.n_states)) - set(seen.states)):
            raise LenstapError(f"the forward never reaches states {missing}")
        return seen

    def output_error(self, actual: Tensor, expected: Tensor) -> float:
        if self.anatomy.predicts in ("classes", "tags"):  # A few logits may all be near 0.
            return rounding.relative_error(actual.flatten(), expected.flatten())
        # Without the common offset, which can be hundreds of times the logits' spread.
        offset = expected.float().mean(-1, keepdim=True)
        return rounding.relative_error(actual - offset, expected - offset)

    def judge(self, error: float, passed: str, failed: str) -> CheckOutcome:
        if error <= self.tolerance:
            return CheckOutcome("passed", passed, error)
        return CheckOutcome("failed", failed, error)

    def _run(self, tokens: Tensor, mask: Tensor | None = None, **inputs: Any) -> Any:
        with _classifying_batches(self.anatomy):
            return run_whole(self.anatomy, tokens, mask, **inputs)


@contextmanager
def _classifying_batches(anatomy: Anatomy) -> Iterator[None]:
    """Without a padding id, transformers' classifiers refuse any batch of several texts."""
    lacks = anatomy.predicts == "classes" and anatomy.config.pad_token_id is None
    try:
        if lacks:
            anatomy.config.pad_token_id = -1
        yield
    finally:
        if lacks:
            anatomy.config.pad_token_id = None
