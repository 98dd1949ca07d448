"""One model answers the same messages by fixed choice and by generation."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Unpack

from lenstap.core.errors import InputError, require_choice, require_count, warn
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import entry_point, evaluating
from lenstap.instrument.text.loading import tokenizer_for
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.readers.rows import parse_rows
from lenstap.readers.table import Columns
from lenstap.studies.decisions import baselines
from lenstap.studies.decisions.answering import Answering
from lenstap.studies.decisions.local import LocalModel
from lenstap.studies.decisions.questions import Questions, build_questions
from lenstap.studies.decisions.readout import readout_by_state
from lenstap.studies.decisions.scoring import (
    NORMALISATION,
    Decisions,
    Prices,
    checked_prices,
    score,
)
from lenstap.studies.decisions.systems import CHOICE, GENERATION, System, require_systems
from lenstap.studies.decisions.task import Classification, read_task

_SEPARATELY = (
    "This model cannot share a prompt's cache between labels (it has flash attention, recurrent "
    "blocks, ALiBi, a short sliding window or an activated adapter), so each label takes its own "
    "forward, which is slower."
)


@dataclass(frozen=True)
class _Asking:
    """How the local model is asked."""

    label_length: str
    answer_prefix: str | None
    max_new_tokens: int
    generate: bool
    batch_size: int
    bos: bool | None

    def __post_init__(self) -> None:
        require_choice("label_length", self.label_length, ("sum", "mean"))
        require_count("max_new_tokens", self.max_new_tokens)
        require_count("batch_size", self.batch_size)
        if not isinstance(self.answer_prefix, str | None):
            raise InputError(f"answer_prefix must be a text; got {self.answer_prefix!r}")

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens if self.generate else 1


@execution_options("checkpoint", "progress")
@entry_point
def decide(
    model: Any,
    messages: Any,
    *,
    task: str | None = None,
    labels: Any = None,
    examples: Any = None,
    columns: Columns | None = None,
    answer_prefix: str | None = None,
    label_length: str = "sum",
    max_new_tokens: int = 64,
    generate: bool = True,
    readout: bool = True,
    systems: Mapping[str, System] | None = None,
    prices: Prices | None = None,
    batch_size: int = 32,
    skip_bad_rows: bool = False,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    **options: Unpack[ExecutionOptions],
) -> Decisions:
    """Classify messages by scoring each allowed label, and by greedy generation.

        lt.decide(model, "test.csv", task="four-way").summary

    Args:
        messages: A file, DataFrame or list of dicts with `text` and `label`, or "builtin:pairs".
        task: "four-way" or "eight-way" picks the article's BANKING77 intents out of `messages`.
        labels: The allowed labels: a list, a mapping to descriptions, or a file.
        examples: Labelled messages to show in the prompt, or "builtin:examples".
        columns: The messages' and examples' own names for columns, as {"text": "query"}.
        answer_prefix: Words with which every answer is begun for the model, such as "Label:".
        label_length: "sum" ranks labels by log-probability, "mean" by that per token.
        readout: Also measure, at each state, how well the labels can be told apart.
        systems: Others to compare, by name. Each is called as `system(text, labels)`.
        prices: For each system, of a million input and of a million output tokens.
    """
    execution = Execution(**options)
    asking = _Asking(label_length, answer_prefix, max_new_tokens, generate, batch_size, bos)
    require_systems(systems := systems or {})
    prices = checked_prices(prices, [CHOICE, *[GENERATION] * generate, *systems])
    job = messages
    if not isinstance(job, Classification):
        given = {"task": task, "labels": labels, "examples": examples, "columns": columns}
        job = read_task(messages, **given, skip_bad_rows=skip_bad_rows)
    anatomy, tokenizer = Anatomy.of(model), tokenizer_for(model, tokenizer)
    job, questions = _fitting(job, anatomy, tokenizer, asking, skip_bad_rows)
    journal = execution.journal(anatomy)

    with evaluating(anatomy):
        local = LocalModel(anatomy, tokenizer, questions, max_new_tokens=asking.new_tokens)
        if not local.shares_prefixes:
            warn(_SEPARATELY)
        run = Answering(job, questions, local, journal, batch_size)
        rows, label_scores = run.choices(per_token=label_length == "mean")
        rows += run.generations(max_new_tokens) if generate else []
        by_state = None
        if readout and len({message.label for message in job.messages}) > 1:
            by_state = readout_by_state(
                local, questions, job.messages, batch_size, seed, execution.progress
            )
    for name, system in systems.items():
        rows += run.others(name, system)

    tables, notes = score(rows, list(job.labels), prices)
    label_scores = baselines.with_priors(label_scores, per_token=label_length == "mean")
    return Decisions(
        **tables,
        summary=baselines.summary(tables["predictions"], label_scores),
        label_scores=label_scores,
        readout=by_state,
        manifest=_manifest(anatomy, tokenizer, job, questions, asking, seed=seed, prices=prices),
        caveats=(*job.caveats, *notes, *_caveats(anatomy, local, batch_size)),
    )


def _manifest(
    anatomy: Anatomy,
    tokenizer: Any,
    task: Classification,
    questions: Questions,
    asking: _Asking,
    **more: Any,
) -> dict[str, Any]:
    used = {
        "bos": questions.tokens[0][0] == tokenizer.bos_token_id,
        "max_new_tokens": asking.max_new_tokens if asking.generate else None,
        "labels": list(task.labels),
        "n_examples": len(task.examples),
        "prompt": questions.template,
        "normalisation": NORMALISATION,
    }
    inputs = [[message.id, message.text, message.label] for message in task.messages]
    return make_manifest(anatomy, inputs, **asdict(asking) | used, **more)


def _fitting(
    task: Classification, anatomy: Anatomy, tokenizer: Any, asking: _Asking, skip: bool
) -> tuple[Classification, Questions]:
    """The messages that leave room for an answer, and their prompts."""
    if anatomy.predicts not in ("next", None):
        raise InputError(
            f"{anatomy.name} does not predict a next token, so it cannot write a label"
        )
    end_ids = getattr(getattr(anatomy.model, "generation_config", None), "eos_token_id", None)
    questions = build_questions(
        task, tokenizer, bos=asking.bos, end_ids=end_ids, answer_prefix=asking.answer_prefix
    )
    room = max(asking.new_tokens, *map(len, questions.answers))

    def fits(index: int) -> int:
        length = len(questions.tokens[index])
        if anatomy.context_length and length + room > anatomy.context_length:
            raise InputError(
                f"{task.messages[index].origin}: the prompt has {length} tokens and the answer up "
                f"to {room}, over the model's context length of {anatomy.context_length}"
            )
        return index

    kept, skipped = parse_rows(
        range(len(task.messages)), fits, name="the input", skip_bad_rows=skip
    )
    notes = [f"{len(skipped)} messages were too long, and were skipped."] if skipped else []
    task = replace(task, messages=[task.messages[i] for i in kept], caveats=(*task.caveats, *notes))
    return task, replace(questions, tokens=[questions.tokens[i] for i in kept])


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
