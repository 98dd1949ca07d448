"""Asking each system about every message, resumably."""

import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import pandas as pd
import torch

from lenstap.core.errors import warn
from lenstap.core.result import digest
from lenstap.interventions.engine.journal import Journal
from lenstap.studies.decisions.local import LocalModel
from lenstap.studies.decisions.predictions import Prediction
from lenstap.studies.decisions.questions import Questions
from lenstap.studies.decisions.systems import CHOICE, GENERATION, System, ask, code_of
from lenstap.studies.decisions.task import Classification


class Answering:
    """Each system's predictions, in the order of the messages."""

    def __init__(
        self,
        task: Classification,
        questions: Questions,
        local: LocalModel,
        journal: Journal,
        batch_size: int,
    ) -> None:
        self._task, self._questions, self._local = task, questions, local
        self._journal, self._batch_size = journal, batch_size
        # Other systems' answers may cost money, so a hook on the local model does not void them.
        self._own_journal = journal.witnessed_by(local.witness)
        self._inputs = digest([questions.tokens, questions.answers])

    def choices(self, *, per_token: bool) -> tuple[list[Prediction], pd.DataFrame]:
        labels, lengths = list(self._task.labels), list(map(len, self._questions.answers))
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
            self._row(GENERATION, index, prediction=text, latency=seconds, output_tokens=tokens)
            for index, ((text, tokens), seconds) in enumerate(answers)
        ]

    def others(self, name: str, system: System) -> list[Prediction]:
        """Ask another system about each message that has no saved answer, or a saved failure."""
        messages, labels = self._task.messages, self._task.labels
        about = digest([code_of(system), [(m.id, m.label) for m in messages]])
        asked: set[int] = set()

        def asking(index: int) -> dict[str, Any]:
            asked.add(index)
            return vars(ask(name, system, messages[index], labels))

        def attempt(number: int, indices: Sequence[int]) -> list[Prediction]:
            experiment = [name, about, number, self._inputs]
            saved = self._journal.map(asking, list(indices), experiment=experiment, label=name)
            return [Prediction(**fields) for fields in saved]

        rows = attempt(0, range(len(messages)))
        # A saved unit never changes, so each further try is saved beside it. It is saved alone,
        # since which other messages had failed by then depends on where earlier runs stopped.
        for index in range(len(rows)):
            tries = count(1)
            while rows[index].error and index not in asked:
                (rows[index],) = attempt(next(tries), [index])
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

        batches = self._local.batches(name, self._batch_size)
        experiment = [name, settings, self._inputs]
        saved = self._own_journal.map(timed, batches, experiment=experiment, label=name)
        return [(value, t) for _, value, t in sorted(row for batch in saved for row in batch)]

    def _row(self, system: str, index: int, **answer: Any) -> Prediction:
        message, n_tokens = self._task.messages[index], len(self._questions.tokens[index])
        about = (system, message.id, message.text, message.label)
        return Prediction(*about, input_tokens=n_tokens, **answer)
