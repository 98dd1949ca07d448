"""The messages to classify, the allowed labels and the examples. Reads files; imports no torch."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lenstap.core.errors import InputError, require_choice
from lenstap.readers.rows import InputRow
from lenstap.readers.table import Columns, as_any_table, as_table

#: The article's tasks, and how many of the intents in data/intents.csv each has.
TASKS = {"four-way": 4, "eight-way": 8}
PAIRS, EXAMPLES = "builtin:pairs", "builtin:examples"
_DATA = Path(__file__).parent / "data"
_LABEL_COLUMNS = ("label", "category", "intent")
_MESSAGES_PER_INTENT = 40


@dataclass(frozen=True)
class Message:
    id: str
    text: str
    label: str
    #: Messages of one group stay in one fold of the readout.
    group: str | None
    origin: str


@dataclass(frozen=True)
class Classification:
    messages: list[Message]
    #: Each allowed label, with its description or "".
    labels: dict[str, str]
    examples: list[Message]
    caveats: tuple[str, ...]


def read_task(
    source: Any,
    *,
    task: str | None = None,
    labels: Any = None,
    examples: Any = None,
    columns: Columns | None = None,
    skip_bad_rows: bool = False,
) -> Classification:
    """A named task picks its own messages out of `source`. Otherwise all of them are used."""
    if _is_builtin(source, PAIRS) and task is None and labels is None:
        task = "four-way"
    allowed = read_labels(labels, task)
    messages, caveats = _read(source, allowed, columns, pick=task is not None, skip=skip_bad_rows)
    allowed = allowed or dict.fromkeys(sorted({message.label for message in messages}), "")
    if len(allowed) < 2:
        raise InputError(f"a choice needs two labels or more; got only {next(iter(allowed))!r}")
    counts = Counter(message.label for message in messages)
    as_published = counts == dict.fromkeys(allowed, _MESSAGES_PER_INTENT)
    if task and not as_published and not _is_builtin(source, PAIRS):
        caveats.append(
            f"The article's {task} task has {_MESSAGES_PER_INTENT} messages for each of its "
            f"{len(allowed)} intents, and this input has {len(messages)} for {len(counts)} of them."
        )
    shots: list[Message] = []
    if examples is not None:
        pick = task is not None or _is_builtin(examples, EXAMPLES)
        shots, notes = _read(examples, allowed, columns, pick=pick, skip=skip_bad_rows)
        shown = {shot.text.casefold() for shot in shots}
        if leaked := sum(message.text.casefold() in shown for message in messages):
            notes.append(f"{leaked} of the messages are also examples, which inflates accuracy.")
        caveats += notes
    return Classification(messages, allowed, shots, tuple(caveats))


def read_labels(labels: Any, task: str | None) -> dict[str, str]:
    """From a file, a list or a mapping to descriptions; else the task's; else none."""
    require_choice("task", task, (None, *TASKS))
    if labels is None:
        intents = read_labels(_DATA / "intents.csv", None) if task else {}
        return dict(list(intents.items())[: TASKS.get(task or "")])
    if isinstance(labels, Mapping):
        labels = [{"label": label, "description": text} for label, text in labels.items()]
    elif isinstance(labels, Iterable) and not isinstance(labels, str) and not hasattr(labels, "T"):
        labels = [label if isinstance(label, Mapping) else {"label": label} for label in labels]
    described: dict[str, str] = {}

    def describe(row: InputRow) -> None:
        if (label := row.text("label")) in described:
            raise row.error(f"the label {label!r} is listed twice")
        described[label] = row.optional_text("description") or ""

    as_table(labels, ["label"], ["description"]).parse(describe)
    return described


def require_allowed(row: InputRow, label: str, allowed: Mapping[str, str]) -> None:
    if allowed and label not in allowed:
        raise row.error(f"the label {label!r} is not among the {len(allowed)} allowed labels")


def _read(
    source: Any, allowed: Mapping[str, str], columns: Columns | None, *, pick: bool, skip: bool
) -> tuple[list[Message], list[str]]:
    caveats = []
    if _is_builtin(source, PAIRS) or _is_builtin(source, EXAMPLES):
        name = str(source).removeprefix("builtin:")
        caveats.append(f"The built-in {name} were written for lenstap and are model-labelled.")
        source, columns = _DATA / f"{name}.csv", None
    names = [name for name in _LABEL_COLUMNS if name in (columns or {})] or _LABEL_COLUMNS
    table = as_any_table(source, [("text", name) for name in names], ("id", "group"), columns)
    column = next(name for name in names if name in table.columns)
    numbers = {id(row): number for number, row in enumerate(table.rows, 1)}
    seen: set[str] = set()

    def parse(row: InputRow) -> Message:
        text, label = row.text("text"), row.text(column)
        if not pick:
            require_allowed(row, label, allowed)
        if (name := row.optional_text("id") or str(numbers[id(row)])) in seen:
            raise row.error(f"the id {name!r} is used twice")
        seen.add(name)
        return Message(name, text, label, row.optional_text("group"), row.origin)

    messages, skipped = table.parse(parse, skip_bad_rows=skip)
    if skipped:
        caveats.append(f"{len(skipped)} bad rows of {table.name} were skipped.")
    if not (messages := [m for m in messages if not allowed or m.label in allowed]):
        raise InputError(f"{table.name} has no row with any of the labels {', '.join(allowed)}")
    return messages, caveats


def _is_builtin(source: Any, builtin: str) -> bool:
    return isinstance(source, str | Path) and str(source) == builtin
