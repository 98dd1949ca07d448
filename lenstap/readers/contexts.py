"""Words in context, from a file, a published data set or objects in memory."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lenstap.core.errors import require_choice
from lenstap.instrument.text.words import WordInContext
from lenstap.readers import datasets
from lenstap.readers.context_set import Contexts, Pair, named
from lenstap.readers.rows import Row
from lenstap.readers.table import Table, as_any_table, read_any_table

__all__ = ["FORMATS", "Contexts", "Pair", "as_contexts", "read_contexts"]

FORMATS = ("contexts", "rawc", "wic", "coarsewsd")
_COLUMNS = ("text", "word")
_OPTIONAL = ("sense", "id", "occurrence", "start", "group", "lemma", "split")
#: As in the experiments.yaml of "Token Identity Drift in Transformer Language Models".
_PAPER_COLUMNS = ("prompt", "token")
_LAYOUTS: dict[str, list[Sequence[str]]] = {
    "contexts": [_COLUMNS, _PAPER_COLUMNS],
    "rawc": [datasets.RAWC_COLUMNS],
}
_ODD_SPACE = re.compile("^ |[\u00a0\u200b\u202f\ufeff]")
_ANY_LAYOUT = [*_LAYOUTS["contexts"], *_LAYOUTS["rawc"]]


def read_contexts(
    path: str | os.PathLike[str], *, format: str | None = None, skip_bad_rows: bool = False
) -> Contexts:
    """A sequence of `WordInContext`, each checked against its text.

    `format` is "contexts", "rawc", "wic" or "coarsewsd", and is detected if left out.
    """
    path = Path(path).expanduser()
    if format is not None:
        require_choice("format", format, FORMATS)
    elif path.is_dir() or path.name.endswith(datasets.DATA_SUFFIX):
        format = datasets.detect_data_set(path)
    if format == "wic":
        return datasets.read_wic(path, skip_bad_rows)
    if format == "coarsewsd":
        return datasets.read_coarsewsd(path, skip_bad_rows)
    layouts = _ANY_LAYOUT if format is None else _LAYOUTS[format]
    return _from_table(read_any_table(path, layouts, _OPTIONAL), format, skip_bad_rows)


def as_contexts(source: Any, *, format: str | None = None, skip_bad_rows: bool = False) -> Contexts:
    """From a path, a DataFrame, dicts or `WordInContext`s."""
    if isinstance(source, Contexts):
        return source
    if isinstance(source, str | os.PathLike):
        return read_contexts(source, format=format, skip_bad_rows=skip_bad_rows)
    if isinstance(source, WordInContext):
        source = [source]
    if isinstance(source, Iterable) and not (
        isinstance(source, Mapping) or hasattr(source, "notna")
    ):
        source = [vars(item) if isinstance(item, WordInContext) else item for item in source]
    return _from_table(as_any_table(source, _ANY_LAYOUT, _OPTIONAL), format, skip_bad_rows)


def _from_table(table: Table, format: str | None, skip_bad_rows: bool) -> Contexts:
    plain = set(_COLUMNS) <= set(table.columns)
    if format == "rawc" or not (plain or set(_PAPER_COLUMNS) <= set(table.columns)):
        return datasets.rawc_contexts(table, skip_bad_rows)
    origins: dict[str, str] = {}

    def parse(row: Row) -> tuple[WordInContext, str | None]:
        context = _context(row if plain else _from_paper(row))
        context.span()
        if context.id is not None:
            if context.id in origins:
                raise row.error(f"id {context.id!r} is already used by {origins[context.id]}")
            origins[context.id] = row.origin
        return context, (row.optional_text("split") or "").lower() or None

    found, skipped = table.parse(parse, skip_bad_rows=skip_bad_rows)
    contexts, splits = zip(*found, strict=True)
    return Contexts(
        named(contexts),
        table.name,
        splits=splits if any(splits) else (),
        skipped=skipped,
        notes=tuple(_invisible_differences(contexts)),
    )


def _invisible_differences(contexts: Sequence[WordInContext]) -> Iterator[str]:
    """What changes a result though the file looks right. Texts are never altered."""
    odd = [
        context
        for context in contexts
        if _ODD_SPACE.search(context.text) or not unicodedata.is_normalized("NFC", context.text)
    ]
    if odd:
        yield (
            f"{len(odd)} text(s) hold a leading, no-break or zero-width space or a decomposed "
            f"accent (the first is {odd[0].origin}). They are tokenised as they stand."
        )
    spellings: dict[tuple[str, str], str] = {}
    for word, sense in dict.fromkeys((c.word.lower(), c.sense) for c in contexts if c.sense):
        key = unicodedata.normalize("NFKC", sense).casefold().rstrip(".")
        if (first := spellings.setdefault((word, key), sense)) != sense:
            yield f"The senses {first!r} and {sense!r} of {word!r} look alike, but count as two."


def _context(row: Row) -> WordInContext:
    row.text("text")
    return WordInContext(
        text=row.verbatim("text"),
        word=row.text("word"),
        sense=row.optional_text("sense"),
        id=row.optional_text("id"),
        occurrence=row.integer("occurrence"),
        start=row.integer("start"),
        group=row.optional_text("group"),
        lemma=row.optional_text("lemma"),
        origin=row.origin,
    )


def _from_paper(row: Row) -> Row:
    """`token` has the tokenizer's mark for a leading space, and `label` reads word_sense."""
    row.text("prompt")
    word, label = row.text("token").lstrip("Ġ▁"), row.optional_text("label")
    sense = label and label.removeprefix(f"{word}_")
    values = {"id": label, "sense": sense, **row.values}
    return replace(row, values=values | {"text": row.values["prompt"], "word": word})
