"""Clean and corrupt prompts with their answers, in our layout or in those that the field uses."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from lenstap.core.errors import InputError
from lenstap.instrument.text.chat import Chat
from lenstap.readers.rows import Row, column_name
from lenstap.readers.table import Columns, Table, as_any_table, checked_columns, require_columns

#: A text, named spans or a conversation.
GivenPrompt = str | dict[str, str] | Chat
#: A text with its leading space, a token id, or a set of either.
Answer = str | int | list[str | int]

# Ours first; then EAP-IG's, auto-circuit's, sparse feature circuits', CausalGym's and ROME's.
_NAMES = {
    "clean": ("clean", "clean_prefix", "base", "prompt"),
    "corrupt": ("corrupt", "corrupted", "patch_prefix", "src"),
    "right": (
        *("right", "correct_idx", "clean_answer_idx", "answers", "clean_answer", "base_label"),
        *("attribute", "answer"),
    ),
    "wrong": (
        *("wrong", "incorrect_idx", "corrupted_answer_idx", "wrong_answers", "patch_answer"),
        "src_label",
    ),
    "subject": ("subject",),
}
_HOLDS_IDS = re.compile(r".*_(idx|id|ids)")
_GREATER_THAN = re.compile(r".* year (\d\d)(\d\d) to the year \1")


@dataclass(frozen=True)
class PromptPair:
    clean: GivenPrompt
    #: None where the file has single prompts, as ROME's facts are.
    corrupt: GivenPrompt | None
    #: The right answer and, if the file has one, the wrong one.
    answers: tuple[Answer, ...]
    origin: str
    #: The row's other columns.
    tags: Mapping[str, object] = field(default_factory=dict, compare=False)


def read_prompt_pairs(
    path: str | os.PathLike[str],
    *,
    with_answers: bool = True,
    columns: Columns | None = None,
    where: Mapping[str, object] | None = None,
    skip_bad_rows: bool = False,
) -> tuple[list[PromptPair], tuple[str, ...]]:
    """The pairs, and the messages of the rows that were skipped.

    `columns` gives the file's names for clean, corrupt, right, wrong and subject. `where` keeps
    the rows that have those values, as in {"split": "test"}.
    """
    chosen = checked_columns(columns, _NAMES)
    names = _NAMES | {ours: (theirs,) for ours, theirs in chosen.items()}
    layouts = [*product(names["clean"], names["corrupt"]), *((name,) for name in names["clean"])]
    table = as_any_table(path, layouts, [name for own in names.values() for name in own])
    require_columns(table.name, table.columns, [list(chosen.values())])
    source = _sources(table, names, taken=chosen)
    if "corrupt" not in source and "wrong" in source and "subject" not in source:
        require_columns(table.name, table.columns, [["corrupt"]])
    if not with_answers:
        source = {ours: theirs for ours, theirs in source.items() if ours not in ("right", "wrong")}
    elif "right" not in source or ("corrupt" in source and not _has_wrong(table, source)):
        missing = [name for name in ("right", "wrong") if name not in source]
        require_columns(table.name, table.columns, [missing])
    return _where(table, where or {}).parse(
        lambda row: _pair(row, source), skip_bad_rows=skip_bad_rows
    )


def _sources(table: Table, names: Mapping[str, Any], taken: Columns) -> dict[str, str]:
    """The file's column for each of ours that it has."""
    source = {}
    for ours, known in names.items():
        free = [name for name in known if ours in taken or name not in taken.values()]
        if present := [name for name in free if name in table.columns]:
            source[ours] = present[0]
    # Beside corrupt prompts, a subject is one more column unless the user named it.
    if "corrupt" in source and "subject" not in taken:
        source.pop("subject", None)
    return source


def _has_wrong(table: Table, source: Mapping[str, str]) -> bool:
    prompts = (str(row.values.get(source["clean"])) for row in table.rows[:20])
    return "wrong" in source or any(map(_GREATER_THAN.fullmatch, prompts))


def _where(table: Table, where: Mapping[str, object]) -> Table:
    rows = table.rows
    for name, value in where.items():
        name = column_name(name)
        require_columns(table.name, table.columns, [[name]])
        found = [None if row.problem else row.verbatim(name).strip() for row in rows]
        if str(value) not in found:
            some = ", ".join(list(dict.fromkeys(filter(None, found)))[:30])
            raise InputError(f"no row of {table.name} has {name}={value}; there are {some}")
        rows = tuple(row for row, own in zip(rows, found, strict=True) if own in (None, str(value)))
    return replace(table, rows=rows)


def _pair(row: Row, source: Mapping[str, str]) -> PromptPair:
    clean = _prompt(row, source["clean"])
    corrupt = _prompt(row, source["corrupt"]) if "corrupt" in source else None
    if "subject" in source and corrupt is None and isinstance(clean, str):
        clean = _around_subject(row, clean, row.text(source["subject"]))
    if corrupt is not None and "right" in source and "wrong" not in source:
        answers = _later_and_earlier_years(row, clean, source["right"])
    else:
        answers = tuple(_answer(row, source[side]) for side in ("right", "wrong") if side in source)
    if len(answers) == 2 and answers[0] == answers[1]:
        raise row.error(f"right and wrong are both {answers[0]!r}")
    tags = {name: v for name, v in row.values.items() if name and name not in source.values()}
    return PromptPair(clean, corrupt, answers, row.origin, tags)


def _prompt(row: Row, column: str) -> GivenPrompt:
    spans = row.values.get(column)
    if isinstance(spans, list) and all(isinstance(region, str) for region in spans):
        spans = {f"region {number}": region for number, region in enumerate(spans)}
    if isinstance(spans, Mapping) and all(isinstance(part, str) for part in spans.values()):
        if not any(spans.values()):
            raise row.error(f"{column} is empty")
        return {str(name): part for name, part in spans.items()}
    return row.text_or_chat(column) or row.text(column)


def _around_subject(row: Row, prompt: str, subject: str) -> dict[str, str]:
    """The subject takes its leading space along. ROME's template says which match is meant."""
    lead = row.verbatim("template").partition("{}")[0]
    start = len(lead) if prompt.startswith(lead + subject) else prompt.find(subject)
    if start < 0:
        raise row.error(f"the subject {subject!r} is not in {prompt!r}")
    before, end = prompt[:start].removesuffix(" "), start + len(subject)
    return {"start": before, "subject": prompt[len(before) : end], "relation": prompt[end:]}


def _answer(row: Row, column: str) -> Answer:
    def one(value: object) -> str | int:
        cell = replace(row, values={column: value})
        text = cell.verbatim(column) or cell.text(column)
        if column == "attribute":  # ROME's are bare words that follow a space.
            return f" {text.lstrip()}"
        if not _HOLDS_IDS.fullmatch(column):
            return cell.answer(column)
        if (token_id := cell.integer(column)) is None or token_id < 0:
            raise row.error(f"{column} is {text!r}, not a token id")
        return token_id

    given = row.values.get(column)
    if not isinstance(given, list) or not given:
        return one(None if given == [] else given)
    return one(given[0]) if len(given) == 1 else list(map(one, given))


def _later_and_earlier_years(row: Row, prompt: object, column: str) -> tuple[Answer, ...]:
    """In EAP-IG's greater-than, `correct_idx` is no token id: it is the year to exceed."""
    match, year = _GREATER_THAN.fullmatch(str(prompt)), row.integer(column)
    if match is None or year != int(match[2]) or year == 99:
        raise row.error("there is no wrong answer, and this is no greater-than prompt")
    years: list[str | int] = [f"{number:02}" for number in range(100)]
    return years[int(match[2]) + 1 :], years[: int(match[2]) + 1]
