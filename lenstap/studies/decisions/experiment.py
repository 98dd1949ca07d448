"""One model answers the same messages by fixed choice and by generation."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lenstap.core.errors import InputError, require_choice, require_count, warn
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.text.loading import tokenizer_for
from lenstap.interventions.engine.journal import Journal
from lenstap.readers.rows import gather
from lenstap.studies.decisions.local import LocalModel
from lenstap.studies.decisions.predictions import Prediction
from lenstap.studies.decisions.prompts import Prompts, build_prompts
from lenstap.studies.decisions.readout import readout_by_state
from lenstap.studies.decisions.scoring import (
    NORMALISATION,
    Decisions,
    Prices,
    checked_prices,
    score,
)
from lenstap.studies.decisions.systems import (
    CHOICE,
    GENERATION,
    System,
    ask,
    code_of,
    require_systems,
)
from lenstap.studies.decisions.task import Task, read_task

_SEPARATELY = (
    "This model cannot share a prompt's cache between labels (it has recurrent blocks, ALiBi or a "
    "short sliding window), so each label takes its own forward, which is slower."
)


def decide(
    model: Any,
    messages: Any,
    *,
    task: str | None = None,
    labels: Any = None,
    examples: Any = None,
    label_length: str = "sum",
    max_new_tokens: int = 64,
    generate: bool = True,
    readout: bool = True,
    systems: Mapping[str, System] | None = None,
    prices: Prices | None = None,
    batch_size: int = 32,
    checkpoint: str | os.PathLike[str] | None = None,
    skip_bad_rows: bool = False,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Decisions:
    """Classify messages by scoring each allowed label, and by greedy generation.

        lt.decide(model, "test.csv", task="four-way").scores

    Args:
        messages: A file, DataFrame or list of dicts with `text` and `label`, or "builtin:pairs".
        task: "four-way" or "eight-way" picks the article's BANKING77 intents out of `messages`.
        labels: The allowed labels: a list, a mapping to descriptions, or a file.
        examples: Labelled messages to show in the prompt, or "builtin:examples".
        label_length: "sum" ranks labels by log-probability, "mean" by that per token.
        readout: Also measure, at each state, how well the labels can be told apart.
        systems: Others to compare, by name. Each is called as `system(text, labels)`.
        prices: For each system, of a million input and of a million output tokens.
        checkpoint: A folder for finished answers, from which the same call resumes.
    """
    require_choice("label_length", label_length, ("sum", "mean"))
    require_count("max_new_tokens", max_new_tokens)
    require_count("batch_size", batch_size)
    require_systems(systems := systems or {})
    prices = checked_prices(prices, [CHOICE, *[GENERATION] * generate, *systems])
    job = messages
    if not isinstance(job, Task):
        given = {"task": task, "labels": labels, "examples": examples}
        job = read_task(messages, **given, skip_bad_rows=skip_bad_rows)
    anatomy, tokenizer = Anatomy.of(model), tokenizer_for(model, tokenizer)
    limit = max_new_tokens if generate else 1
    job, prompts = _fitting(job, anatomy, tokenizer, bos, limit, skip_bad_rows)
    journal = Journal(anatomy, None if checkpoint is None else Path(checkpoint), progress=progress)

    with evaluating(anatomy):
        local = LocalModel(anatomy, tokenizer, prompts, max_new_tokens=limit)
        if not local.shares_prefixes:
            warn(_SEPARATELY)
        run = _Run(job, prompts, local, journal, batch_size)
        rows, label_scores = run.choices(per_token=label_length == "mean")
        rows += run.generations(limit) if generate else []
        by_state = None
        if readout and len({message.label for message in job.messages}) > 1:
            how: dict[str, Any] = {"batch_size": batch_size, "seed": seed, "progress": progress}
            by_state = readout_by_state(local, prompts, job.messages, **how)
    for name, system in systems.items():
        rows += run.others(name, system)

    tables, notes = score(rows, list(job.labels), prices)
    manifest = make_manifest(
        anatomy,
        [[message.id, message.text, message.label] for message in job.messages],
        seed=seed,
        bos=prompts.tokens[0][0] == tokenizer.bos_token_id,
        labels=list(job.labels),
        n_examples=len(job.examples),
        label_length=label_length,
        max_new_tokens=max_new_tokens if generate else None,
        batch_size=batch_size,
        prompt=prompts.template,
        normalisation=NORMALISATION,
        prices=prices,
    )
    caveats = (*job.caveats, *notes, *_caveats(anatomy, local, batch_size))
    return Decisions(
        **tables, label_scores=label_scores, readout=by_state, manifest=manifest, caveats=caveats
    )


class _Run:
    """Each system's predictions, in the order of the messages."""

    def __init__(
        self, task: Task, prompts: Prompts, local: LocalModel, journal: Journal, batch_size: int
    ) -> None:
        self._task, self._prompts, self._local = task, prompts, local
        self._journal, self._batch_size = journal, batch_size

    def choices(self, *, per_token: bool) -> tuple[list[Prediction], pd.DataFrame]:
        labels, lengths = list(self._task.labels), list(map(len, self._prompts.answers))
        answers = self._answers(CHOICE, lambda b: self._local.label_log_probabilities(b).tolist())
        rows, label_scores = [], []
        for index, (sums, seconds) in enumerate(answers):
            scores = torch.tensor(sums).double() / (torch.tensor(lengths) if per_token else 1)
            best = scores.softmax(0).max(0)
            answer = {"prediction": labels[best.indices], "confidence": float(best.values)}
            if best.values.isnan():
                answer = {"prediction": "", "error": "the model's logits are not finite"}
            rows.append(self._row(CHOICE, index, latency=seconds, output_tokens=0, **answer))
            label_scores += [(rows[-1].id, *s) for s in zip(labels, sums, lengths, strict=True)]
        columns = ["id", "label", "log_probability", "n_tokens"]
        return rows, pd.DataFrame(label_scores, columns=columns)

    def generations(self, limit: int) -> list[Prediction]:
        answers = self._answers(GENERATION, self._local.generate, limit)
        return [
            self._row(GENERATION, index, prediction=text, latency=seconds, output_tokens=count)
            for index, ((text, count), seconds) in enumerate(answers)
        ]

    def others(self, name: str, system: System) -> list[Prediction]:
        messages, labels = self._task.messages, self._task.labels
        saved = self._remembered(
            name,
            lambda index: vars(ask(name, system, messages[index], labels)),
            range(len(messages)),
            [code_of(system), [(m.id, m.label) for m in messages]],
        )
        rows = [Prediction(**fields) for fields in saved]
        if errors := [row.error for row in rows if row.error]:
            warn(f"{name} failed on {len(errors)} of {len(rows)} messages, first with {errors[0]}")
        return rows

    def _answers(
        self, name: str, answer: Callable[[list[int]], Sequence[Any]], *settings: object
    ) -> list[tuple[Any, float]]:
        """Each message's answer, and its share of its batch's time."""

        def timed(batch: list[int]) -> list[tuple[int, Any, float]]:
            start, answers = time.perf_counter(), answer(batch)
            seconds = (time.perf_counter() - start) / len(batch)
            return [(i, value, seconds) for i, value in zip(batch, answers, strict=True)]

        saved = self._remembered(name, timed, self._local.batches(name, self._batch_size), settings)
        return [(value, t) for _, value, t in sorted(row for batch in saved for row in batch)]

    def _remembered(
        self, name: str, compute: Callable[[Any], object], units: Sequence[Any], settings: object
    ) -> list[Any]:
        """The journal keeps tensors, so each unit's JSON goes into it as bytes."""
        experiment = [name, settings, self._prompts.tokens, self._prompts.answers]
        saved = self._journal.map(
            lambda unit: torch.tensor(list(json.dumps(compute(unit)).encode()), dtype=torch.uint8),
            list(units),
            experiment=experiment,
            label=name,
        )
        return [json.loads(data.numpy().tobytes()) for data in saved]

    def _row(self, system: str, index: int, **answer: Any) -> Prediction:
        message, n_tokens = self._task.messages[index], len(self._prompts.tokens[index])
        about = (system, message.id, message.text, message.label)
        return Prediction(*about, input_tokens=n_tokens, **answer)


def _fitting(
    task: Task, anatomy: Anatomy, tokenizer: Any, bos: bool | None, limit: int, skip: bool
) -> tuple[Task, Prompts]:
    """The messages that leave room for an answer, and their prompts."""
    end_ids = getattr(getattr(anatomy.model, "generation_config", None), "eos_token_id", None)
    prompts = build_prompts(task, tokenizer, bos=bos, end_ids=end_ids)
    room = max(limit, *map(len, prompts.answers))

    def fits(index: int) -> int:
        length = len(prompts.tokens[index])
        if anatomy.context_length and length + room > anatomy.context_length:
            raise InputError(
                f"{task.messages[index].origin}: the prompt has {length} tokens and the answer up "
                f"to {room}, over the model's context length of {anatomy.context_length}"
            )
        return index

    kept, skipped = gather(range(len(task.messages)), fits, name="the input", skip_bad_rows=skip)
    notes = [f"{len(skipped)} messages were too long, and were skipped."] if skipped else []
    task = replace(task, messages=[task.messages[i] for i in kept], caveats=(*task.caveats, *notes))
    return task, replace(prompts, tokens=[prompts.tokens[i] for i in kept])


def _caveats(anatomy: Anatomy, local: LocalModel, batch_size: int) -> list[str]:
    caveats = [] if local.shares_prefixes else [_SEPARATELY]
    if batch_size > 1:
        caveats.append(
            "The local model's latency is a batch's time divided by its messages, with the shared "
            "start of the prompt already cached. A batch size of 1 times each message alone."
        )
    if anatomy.dtype.itemsize < 4:
        caveats.append("The model ran in half precision, so close scores may be ranked wrongly.")
    return caveats
