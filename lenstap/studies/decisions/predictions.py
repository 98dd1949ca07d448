"""Recorded answers of any systems, read from a file. Imports no torch."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lenstap.readers.delimited import unescape
from lenstap.readers.rows import InputRow
from lenstap.readers.table import Columns, InputTable, as_table
from lenstap.studies.decisions.task import require_allowed

# How many of each column's unit make a second.
_LATENCY_COLUMNS = {"latency": 1, "latency_s": 1, "latency_seconds": 1, "latency_ms": 1000}
_AMOUNTS = ("cost", "input_tokens", "output_tokens", "confidence")
_OPTIONAL = ("id", "text", "error", *_LATENCY_COLUMNS, *_AMOUNTS)


@dataclass(frozen=True)
class Prediction:
    """One system's answer to one message. None is unknown, and never counts as zero."""

    system: str
    #: The same for one message in every system.
    id: str
    text: str | None
    label: str
    prediction: str
    error: str | None = None
    #: In seconds.
    latency: float | None = None
    cost: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    #: The probability that the system gave its own answer.
    confidence: float | None = None


def read_predictions(
    source: Any, allowed: Mapping[str, str], columns: Columns | None, *, skip_bad_rows: bool = False
) -> tuple[list[Prediction], list[str]]:
    """The predictions and their caveats. Messages match by id, else by text, else by order."""
    table = as_table(source, ("system", "label", "prediction"), _OPTIONAL, columns)
    if _is_saved_by_lenstap(source, table):
        table = replace(table, rows=tuple(map(_unescaped, table.rows)))
    key = next((column for column in ("id", "text") if column in table.columns), None)
    repeats: Counter[tuple[str, str]] = Counter()
    numbers: dict[tuple[str, int], int] = {}
    labels: dict[str, str] = {}

    def parse(row: InputRow) -> Prediction:
        system, name = row.text("system"), row.text(key) if key else ""
        repeats[system, name] += 1
        if key != "id":
            name = str(numbers.setdefault((name, repeats[system, name]), len(numbers) + 1))
        elif repeats[system, name] > 1:
            raise row.error(f"{system!r} has a second prediction for the id {name!r}")
        label = row.text("label")
        require_allowed(row, label, allowed)
        if key and labels.setdefault(name, label) != label:
            raise row.error(
                f"the label is {label!r}, but {labels[name]!r} for the same {key} above"
            )
        return prediction_of(row, system, name, row.optional_text("text"), label)

    predictions, skipped = table.parse(parse, skip_bad_rows=skip_bad_rows)
    caveats = [f"{len(skipped)} bad rows of {table.name} were skipped."] if skipped else []
    if key is None and len({prediction.system for prediction in predictions}) > 1:
        caveats.append(
            "The input has no id or text, so systems are paired by row order, and only where "
            "their reference labels come in the same order."
        )
    return predictions, caveats


def prediction_of(
    row: InputRow, system: str, name: str, text: str | None, label: str
) -> Prediction:
    amounts = {
        column: row.integer(column) if column.endswith("_tokens") else row.number(column)
        for column in (*_LATENCY_COLUMNS, *_AMOUNTS)
    }
    for column, amount in amounts.items():
        if amount is not None and (amount < 0 or (column == "confidence" and amount > 1)):
            expected = "from 0 to 1" if column == "confidence" else "0 or more"
            raise row.error(f"{column} is {amount:g}, and must be {expected}")
    seconds = (
        t / n for column, n in _LATENCY_COLUMNS.items() if (t := amounts[column]) is not None
    )
    return Prediction(
        system,
        name,
        text,
        label,
        row.verbatim("prediction").strip(),
        row.optional_text("error"),
        next(seconds, None),
        *(amounts[column] for column in _AMOUNTS),
    )


def _is_saved_by_lenstap(source: Any, table: InputTable) -> bool:
    """Whether lenstap wrote this CSV, so that a leading apostrophe is an escape."""
    is_csv = isinstance(source, str | os.PathLike) and table.name.endswith(".csv")
    return is_csv and "normalised_correct" in table.columns


def _unescaped(row: InputRow) -> InputRow:
    return replace(row, values={name: unescape(str(cell)) for name, cell in row.values.items()})
