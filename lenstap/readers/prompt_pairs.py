"""Clean and corrupt prompts with their answers, in our layout or in those that the field uses."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import chain, count, product
from typing import Any

from lenstap.core.errors import InputError, warn
from lenstap.instrument.text.chat import Chat
from lenstap.instrument.text.words import WordInContext
from lenstap.readers.rows import Bracketed, InputRow, column_name, has_hidden_characters, holds_ids
from lenstap.readers.table import (
    Columns,
    InputTable,
    as_any_table,
    checked_columns,
    require_columns,
)

#: A text, named spans, a conversation or token ids.
GivenPrompt = str | dict[str, str] | Chat | list[int]
#: A text with its leading space, a token id, or a set of either.
Answer = str | int | list[str | int]

# Ours first; then EAP-IG's, auto-circuit's, sparse feature circuits', CausalGym's and ROME's.
_FACT = "requested_rewrite."
_NAMES = {
    "clean": ("clean", "clean_prefix", "base", "prompt", "clean_ids", _FACT + "prompt"),
    "corrupt": ("corrupt", "corrupted", "patch_prefix", "src", "corrupt_ids"),
    "right": (
        *("right", "correct_idx", "clean_answer_idx", "answers", "clean_answer", "base_label"),
        *("attribute", "answer", _FACT + "target_true.str"),
    ),
    "wrong": (
        *("wrong", "incorrect_idx", "corrupted_answer_idx", "wrong_answers", "patch_answer"),
        *("src_label", _FACT + "target_new.str"),
    ),
    "subject": ("subject", _FACT + "subject"),
}
#: ROME's answers are bare words that follow a space.
_BARE_WORDS = ("attribute", _FACT + "target_true.str", _FACT + "target_new.str")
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

    `columns` gives the file's names for clean, corrupt, right, wrong and subject, which may be
    dotted paths. `where` keeps the rows that have those values, as in {"split": "test"}.
    """
    chosen = checked_columns(columns, _NAMES)
    key = {"rows": chosen.pop("rows")} if "rows" in chosen else None
    names = _NAMES | {ours: (theirs,) for ours, theirs in chosen.items()}
    layouts = [*product(names["clean"], names["corrupt"]), *((name,) for name in names["clean"])]
    paths = [path for path in map(column_name, where or {}) if "." in path]
    table = as_any_table(path, layouts, [*chain(*names.values()), *paths], key)
    require_columns(table.name, table.columns, [list(chosen.values())])
    source = _sources(table, names, taken=chosen)
    misspelt = get_close_matches("corrupt", set(table.columns) - set(source.values()), cutoff=0.8)
    if misspelt and "corrupt" not in source and "wrong" in source and "subject" not in source:
        require_columns(table.name, table.columns, [["corrupt"]])
    if not with_answers:
        source = {ours: theirs for ours, theirs in source.items() if ours not in ("right", "wrong")}
    elif "right" not in source or ("corrupt" in source and not _has_wrong(table, source)):
        missing = [name for name in ("right", "wrong") if name not in source]
        require_columns(table.name, table.columns, [missing])
    table = _where(table, where or {})
    for column in (source[side] for side in ("clean", "corrupt") if side in source):
        table = _with_lists(table, column, source["clean"])
    _warn_of_hidden_characters(table, source.values())
    templates = "subject" in source and _are_templates(table, source)
    return table.parse(lambda row: _pair(row, source, templates), skip_bad_rows=skip_bad_rows)


def _sources(table: InputTable, names: Mapping[str, Any], taken: Columns) -> dict[str, str]:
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


def _has_wrong(table: InputTable, source: Mapping[str, str]) -> bool:
    prompts = (_if_text(row, source["clean"]) for row in table.rows[:20])
    return "wrong" in source or any(map(_GREATER_THAN.fullmatch, prompts))


def _if_text(row: InputRow, column: str) -> str:
    return cell if isinstance(cell := row.values.get(column), str) else ""


def _warn_of_hidden_characters(table: InputTable, columns: Iterable[str]) -> None:
    for row, column in product(table.rows, columns):
        if has_hidden_characters(_if_text(row, column)):
            warn(
                f"{row.origin}: {column} holds a no-break or zero-width space or a decomposed "
                "accent. It is tokenised as it stands, and so are any later ones"
            )
            return


def _with_lists(table: InputTable, column: str, clean_column: str) -> InputTable:
    """Read a CSV column as spans if all its cells are lists: one text may just look like one."""
    cells = [cell for row in table.rows if (cell := _if_text(row, column))]
    if not cells or not all(isinstance(c, Bracketed) and c.value is not c for c in cells):
        return table
    if re.fullmatch(r"\[[\d, ]+\]", cells[0]):
        if not holds_ids(column):
            warn(f"{table.name}: {column} is read as text; for token ids, name it {column}_ids")
        return table

    first = getattr(cells[0], "value", None)
    if _spans(first) is not None:
        warn(f"{table.name}: {column} is read as spans; if it is text, save the file as JSON Lines")
    elif not (isinstance(first, dict) and clean_column in map(column_name, first)):
        return table
    rows = (
        replace(r, values={**r.values, column: r.problem or r.nested(column)}) for r in table.rows
    )
    return replace(table, rows=tuple(rows))


def _are_templates(table: InputTable, source: Mapping[str, str]) -> bool:
    """Whether every prompt has a {}, and not as its own text beside the subject."""
    rows = [row for row in table.rows if not row.problem]
    facts = [(_if_text(row, source["clean"]), _if_text(row, source["subject"])) for row in rows]
    return all("{}" in prompt for prompt, _ in facts) and any(
        _find_word(prompt, subject.strip()) is None for prompt, subject in facts
    )


def _where(table: InputTable, where: Mapping[str, object]) -> InputTable:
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


def _pair(row: InputRow, source: Mapping[str, str], templates: bool) -> PromptPair:
    clean = _prompt(row, source["clean"], source["clean"])
    corrupt = _prompt(row, source["corrupt"], source["clean"]) if "corrupt" in source else None
    if "subject" in source and corrupt is None and isinstance(clean, str):
        clean = _around_subject(row, clean, row.text(source["subject"]), templates)
    elif templates and isinstance(clean, str) and isinstance(corrupt, str):
        clean, corrupt = (p.replace("{}", row.text(source["subject"])) for p in (clean, corrupt))
    if corrupt is not None and "right" in source and "wrong" not in source:
        answers = _later_and_earlier_years(row, _if_text(row, source["clean"]), source["right"])
    else:
        sides = (source[side] for side in ("right", "wrong") if side in source)
        answers = tuple(_answer(row, side, after_ids=isinstance(clean, list)) for side in sides)
    if len(answers) == 2 and answers[0] == answers[1]:
        raise row.error(f"right and wrong are both {answers[0]!r}")
    tags = {name: v for name, v in row.values.items() if name and name not in source.values()}
    return PromptPair(clean, corrupt, answers, row.origin, tags)


def _prompt(row: InputRow, column: str, clean_column: str) -> GivenPrompt:
    if ids := row.token_ids(column):
        return list(ids)
    cell = row.values.get(column)
    if (spans := _spans(cell)) is not None:
        if not any(spans.values()):
            raise row.error(f"{column} is empty")
        return spans
    # A counterfactual may be a whole row of its own, with its prompt under the same name.
    inner = f"{column}.{clean_column}"
    if isinstance(cell, Mapping) and inner in (within := row.with_paths([inner])).values:
        row, column = within, inner
    return row.text_or_chat(column) or row.text(column)


def _spans(cell: object) -> dict[str, str] | None:
    if isinstance(cell, list):
        cell = {f"region {number}": region for number, region in enumerate(cell)}
    if isinstance(cell, Mapping) and all(isinstance(part, str) for part in cell.values()):
        return {str(name): part for name, part in cell.items()}
    return None


def _find_word(prompt: str, word: str) -> int | None:
    """Where it first stands as a whole word, in this very spelling."""
    for occurrence in count(1):
        try:
            start, end = WordInContext(prompt, word, occurrence=occurrence).span()
        except InputError:
            break
        if prompt[start:end] == word:
            return start
    return None


def _around_subject(row: InputRow, prompt: str, subject: str, is_template: bool) -> dict[str, str]:
    """The prompt as three spans, with the subject's leading space in its own.

    Where the subject occurs twice, a template says which is meant.
    """
    start = _find_word(prompt, subject)
    lead, slot, _ = row.verbatim("template").partition("{}")
    if "{}" in prompt and (is_template or start is None):
        start, prompt = prompt.index("{}"), prompt.replace("{}", subject)
    elif slot and prompt.startswith(lead + subject):
        start = len(lead)
    elif subject not in prompt:
        raise row.error(f"the subject {subject!r} is not in {prompt!r}")
    elif start is None:
        start = prompt.index(subject)
        warn(f"{row.origin}: the subject {subject!r} is only part of a word of {prompt!r}")
    before, end = prompt[:start].removesuffix(" "), start + len(subject)
    return {"start": before, "subject": prompt[len(before) : end], "relation": prompt[end:]}


def _answer(row: InputRow, column: str, *, after_ids: bool) -> Answer:
    """After a prompt of token ids, a number is a token id too."""
    row.require_readable_list(column)
    given = row.nested(column)
    items = given if isinstance(given, list) else [given]
    numbers = all(isinstance(v, int) or (isinstance(v, str) and v.isdecimal()) for v in items)
    are_ids = bool(_HOLDS_IDS.fullmatch(column)) or (after_ids and numbers)

    def one(value: object) -> str | int:
        cell = replace(row, values={column: value})
        text = cell.verbatim(column) or cell.text(column)
        if column in _BARE_WORDS:
            return f" {text.lstrip()}"
        if not are_ids:
            return cell.answer(column)
        if (token_id := cell.integer(column)) is None or token_id < 0:
            raise row.error(f"{column} is {text!r}, not a token id")
        return token_id

    if isinstance(cell := row.values.get(column), Bracketed):
        # An answer such as [1] or {} is a text.
        kind = int if are_ids else str
        is_set = isinstance(given, list) and given and all(isinstance(v, kind) for v in given)
        given = given if is_set else cell
    if not isinstance(given, list) or not given:
        return one(None if given == [] else given)
    return one(given[0]) if len(given) == 1 else list(map(one, given))


def _later_and_earlier_years(row: InputRow, prompt: str, column: str) -> tuple[Answer, ...]:
    """In EAP-IG's greater-than, `correct_idx` is no token id: it is the year to exceed."""
    match, year = _GREATER_THAN.fullmatch(prompt), row.integer(column)
    if match is None or year != int(match[2]) or year == 99:
        raise row.error("there is no wrong answer, and this is no greater-than prompt")
    years: list[str | int] = [f"{number:02}" for number in range(100)]
    return years[int(match[2]) + 1 :], years[: int(match[2]) + 1]
