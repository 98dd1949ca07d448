"""Clean and corrupt prompts and a metric: what every patching experiment starts from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lenstap.core.errors import InputError, require_choice, warn
from lenstap.core.statistics import Array, ratio_interval, recovery
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.engine.answers import (
    Continuation,
    answer_table,
    continuations,
    has_classes,
    has_sigmoid,
)
from lenstap.interventions.engine.costs import PlannedCells
from lenstap.interventions.engine.edits import Outputs, shared_prefix
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.execution import Execution
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.metrics import (
    Divergence,
    Readout,
    UserMetric,
    answer_score,
    call_metric,
)
from lenstap.interventions.engine.pairs import Pairs

METRICS = ("logit_diff", "kl", "prob_diff", "prob")
_FEW_PAIRS = 10


@dataclass(frozen=True, eq=False)
class Task(Pairs):
    """Pairs of prompts, as the runs that score them.

    An answer of several tokens is scored on its prompt followed by all but its last token, so a
    pair may need several runs, read at their last `tail` tokens. A pair's metric is the sum over
    its runs. With answers of one token, or none, runs and pairs are the same.
    """

    metric: str | UserMetric

    @classmethod
    def of(
        cls,
        model: Any,
        clean: Any,
        corrupt: Any,
        *,
        answers: Any = None,
        metric: str | UserMetric = "logit_diff",
        tokenizer: Any = None,
        bos: bool | None = None,
    ) -> "Task":
        """From a user's arguments. Without `corrupt`, each prompt is paired with itself."""
        if not callable(metric):
            require_choice("metric", metric, METRICS)
        needs_answers = not callable(metric) and metric != "kl"
        if needs_answers and answers is None:
            raise InputError(f'the metric {metric} needs answers; or choose metric="kl"')
        pairs = Pairs.read(
            model,
            clean,
            corrupt,
            answers=answers if needs_answers else None,
            with_wrong=metric != "prob",
            tokenizer=tokenizer,
            bos=bos,
        )
        task = cls(**vars(pairs), metric=metric)
        is_score = (
            has_classes(task.anatomy) and task.anatomy.model.config.problem_type == "regression"
        )
        if is_score and metric in ("prob", "prob_diff", "kl"):
            raise InputError(
                f"{task.anatomy.name} is a regression model, so it has no probabilities for "
                f"{metric}; pass metric=lambda logits, pair: logits[:, 0]"
            )
        if task.tail > 1:
            task.reader.checked(max(task.every_run, key=len).token_ids, "a prompt with its answer")
        return task

    @cached_property
    def pair(self) -> list[int]:
        """The pair that each run belongs to."""
        return [pair for pair, _ in self._runs]

    @cached_property
    def clean(self) -> list[Prompt]:
        """Each clean run: a prompt, and the tokens of an answer that follow it."""
        return [self.prompts[pair][0].extended(after.tokens) for pair, after in self._runs]

    @cached_property
    def corrupt(self) -> list[Prompt]:
        return [self.prompts[pair][1].extended(after.tokens) for pair, after in self._runs]

    @property
    def every_run(self) -> list[Prompt]:
        return [*self.clean, *self.corrupt]

    @cached_property
    def tail(self) -> int:
        return 1 + max(len(after.tokens) for _, after in self._runs)

    def engine(
        self, how: Execution, sites: Sequence[str], work: PlannedCells | None = None
    ) -> Engine:
        """An engine for these runs, checked at the sites that will be patched."""
        masked = self.anatomy.predicts == "mask"
        mask = self.reader.tokenizer.mask_token_id if masked else None
        return Engine(
            self.anatomy,
            self.every_run,
            how,
            sites=sites,
            tail=self.tail,
            mask_token_id=mask,
            work=work,
        )

    def runs_of(self, pairs: Sequence[int]) -> list[int]:
        wanted = set(pairs)
        return [run for run, pair in enumerate(self.pair) if pair in wanted]

    def readout(self, runs: Sequence[int], clean: Outputs) -> Readout:
        """The metric for a chunk of runs, given their unpatched clean outputs."""
        metric, index = self.metric, torch.tensor(runs)
        if callable(metric):
            return lambda outputs, place: call_metric(metric, outputs.logits(), index[place])
        if metric == "kl":
            divergence = Divergence(clean.logits(), sigmoid=has_sigmoid(self.anatomy))
            return lambda outputs, place: divergence(outputs.logits(), place)
        token_ids, weights = (table[index] for table in self._answer_table)
        in_logs, sigmoid = metric == "logit_diff", has_sigmoid(self.anatomy)
        return lambda outputs, place: answer_score(
            outputs, token_ids[place], weights[place], in_logs=in_logs, sigmoid=sigmoid
        )

    def agreed(self, run: int) -> int:
        """How many first tokens a run's clean and corrupt prompts share."""
        return shared_prefix(self.clean[run], self.corrupt[run])

    def by_pair(self, values: Tensor) -> Tensor:
        """[runs, ...] values of the metric, summed to [pairs, ...] in float64."""
        total = torch.zeros(self.n_pairs, *values.shape[1:], dtype=torch.float64)
        return total.index_add_(0, torch.tensor(self.pair), values.cpu().double())

    def journal(self, engine: Engine) -> Journal:
        """The engine's journal. It also knows a metric function by its values on these runs."""
        if not callable(self.metric):
            return engine.journal
        return engine.journal.witnessed_by(partial(self._metric_values, engine, self.metric))

    def _metric_values(self, engine: Engine, metric: UserMetric) -> Tensor:
        """[5, pairs]: on the clean logits, the corrupt ones and three mixtures of the two."""
        values, order = [], list[int]()
        for runs in engine.chunks([len(run) for run in self.clean], 0):
            clean, corrupt = (
                engine.forward([side[run] for run in runs], []).logits()
                for side in (self.clean, self.corrupt)
            )
            mixtures = (clean.lerp(corrupt, step / 4) for step in range(5))
            values.append(
                torch.stack([call_metric(metric, m, torch.tensor(runs)) for m in mixtures]).cpu()
            )
            order += runs
        return torch.cat(values, dim=1)[:, torch.tensor(order).argsort()]

    def signature(self) -> list[Any]:
        """What tells this task from any other, for a journal."""
        return [*self.contents, self.metric]

    def manifest(self, **settings: Any) -> dict[str, Any]:
        metric = self.metric
        others = sorted({name for prompt in self.every_run for name in prompt.other_inputs})
        return make_manifest(
            self.anatomy,
            self.contents,
            metric=metric if isinstance(metric, str) else getattr(metric, "__name__", "custom"),
            pairs=self.n_pairs,
            bos=self.reader.added_bos,
            **{"other_inputs": others} if others else {},
            **settings,
        )

    def caveats(
        self,
        engine: Engine,
        clean: Array,
        corrupt: Array | None,
        patched: Array,
        *,
        seed: int = 0,
        warn_of_all: bool = False,
    ) -> list[str]:
        """What a reader must know of these metrics of each pair. The grave ones are warnings."""
        grave, mild = _gap_caveats(clean, corrupt, patched, seed), []
        if 1 < len(clean) < _FEW_PAIRS:
            mild.append(f"Intervals from only {len(clean)} pairs are rough, and too narrow.")
        if repeats := self.n_repeats:
            mild.append(
                f"{repeats} of {self.n_pairs} pairs repeat an earlier one. Each counts again, so "
                "intervals are too narrow."
            )
        for caveat in grave + mild if warn_of_all else grave:
            warn(caveat)
        if self.anatomy.dtype.itemsize < 4 and self.metric not in ("prob", "prob_diff"):
            gap = float((clean if corrupt is None else clean - corrupt).mean())
            mild += engine.precision_caveats(engine.forward(self.clean[:1], []), gap)
        return [*engine.caveats, *grave, *mild]

    @cached_property
    def _runs(self) -> list[tuple[int, Continuation]]:
        if self.answers is None:
            return [(pair, Continuation((), [])) for pair in range(self.n_pairs)]
        return [
            (pair, after)
            for pair, sides in enumerate(self.answers)
            for after in continuations(sides, mean=self.metric == "logit_diff")
        ]

    @cached_property
    def _answer_table(self) -> tuple[Tensor, Tensor]:
        return answer_table([after for _, after in self._runs], self.tail)


def _gap_caveats(clean: Array, corrupt: Array | None, patched: Array, seed: int) -> list[str]:
    if not all(np.isfinite(part).all() for part in (clean, corrupt, patched) if part is not None):
        return [
            "The metric is not finite in some runs, so their cells are empty. If the model "
            "overflows, use float32."
        ]
    if corrupt is None:
        return []
    means = clean.mean(keepdims=True), corrupt.mean(keepdims=True)
    if np.isnan(recovery(means[0], *means)).any():
        return ["The clean and corrupt runs have the same mean metric: recovery is empty."]
    low, high = ratio_interval((clean - corrupt)[None], np.ones(1), seed)
    unstable = (
        "The interval of the gap between the clean and corrupt runs includes zero, so recovery is "
        "unstable: read effect instead."
    )
    return [unstable] if low[0] <= 0 <= high[0] else []
