"""Words in context, from a file, a published data set or objects in memory."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from lenstap.core.errors import InputError, require_choice
from lenstap.core.values import as_python
from lenstap.instrument.text.chat import CHAT_COLUMNS, Chat
from lenstap.instrument.text.words import BETWEEN_TEXTS, WordInContext
from lenstap.readers import datasets
from lenstap.readers.context_set import Contexts, RatedPair, hash_beside_text, named
from lenstap.readers.rows import InputRow, column_name, has_hidden_characters
from lenstap.readers.table import Columns, InputTable, as_any_table, require_columns

__all__ = ["FORMATS", "Contexts", "RatedPair", "as_contexts"]

FORMATS = ("contexts", "rawc", "wic", "coarsewsd")
_TEXT_COLUMNS = ("text", *CHAT_COLUMNS, "input_ids")
_OPTIONAL = (
    *("sense", "label", "answer", "id", "occurrence", "start"),
    *("group", "lemma", "split", "text_pair"),
)
#: As in the experiments.yaml of "Token Identity Drift in Transformer Language Models".
_PAPER_COLUMNS = ("prompt", "token")
#: A row with these holds two texts, which take these names as their labels.
_SIDES = ("positive", "negative")
_PLAIN: list[Sequence[str]] = [("text", "word"), _PAPER_COLUMNS]
_UNMARKED: list[Sequence[str]] = [(name,) for name in _TEXT_COLUMNS]
_LAYOUTS: dict[str | None, list[Sequence[str]]] = {
    None: [*_PLAIN, datasets.RAWC_COLUMNS, *_UNMARKED, _SIDES],
    "contexts": [*_PLAIN, *_UNMARKED, _SIDES],
    "rawc": [datasets.RAWC_COLUMNS],
}


def as_contexts(
    source: Any,
    *,
    format: str | None = None,
    columns: Columns | None = None,
    skip_bad_rows: bool = False,
) -> Contexts:
    """From a path, a DataFrame, dicts or `WordInContext`s."""
    if isinstance(source, Contexts):
        return source
    if format is not None:
        require_choice("format", format, FORMATS)
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        if format is None and (source.is_dir() or source.name.endswith(datasets.DATA_SUFFIX)):
            format = datasets.detect_data_set(source)
        if format in ("wic", "coarsewsd"):
            if columns:
                raise InputError(f"{source} is in the layout of {format}, which names no columns")
            read = datasets.read_wic if format == "wic" else datasets.read_coarsewsd
            return _noted(read(source, skip_bad_rows))
    elif isinstance(source, WordInContext):
        source = [_record(source)]
    elif isinstance(source, Iterable) and not (
        isinstance(source, Mapping) or hasattr(source, "notna")
    ):
        source = [_record(item) if isinstance(item, WordInContext) else item for item in source]
    table = as_any_table(source, _LAYOUTS.get(format, _LAYOUTS[None]), _OPTIONAL, columns)
    rawc = set(datasets.RAWC_COLUMNS) <= set(table.columns) and "text" not in table.columns
    if format == "rawc" or rawc:
        return _noted(datasets.rawc_contexts(table, skip_bad_rows))
    named_sides = set(_SIDES) & set(map(column_name, columns or {}))
    if named_sides or not any(set(own) <= set(table.columns) for own in (*_PLAIN, *_UNMARKED)):
        require_columns(table.name, table.columns, [_SIDES])
        return _noted(_from_sides(table, skip_bad_rows))
    return _noted(_from_table(table, skip_bad_rows, label_first="label" in (columns or {})))


def _record(context: WordInContext) -> dict[str, Any]:
    values = {name: value for name, value in vars(context).items() if name != "word" or value}
    return values | {"text": context.chat or context.inputs or context.text}


def _from_table(table: InputTable, skip_bad_rows: bool, *, label_first: bool) -> Contexts:
    present = set(table.columns)
    paper = set(_PAPER_COLUMNS) <= present and not {"text", "word"} <= present
    marked = paper or "word" in present
    text = "text" if paper else next(name for name in _TEXT_COLUMNS if name in present)
    sense = "sense" if paper or ("sense" in present and not label_first) else "label"
    origins: dict[str, str] = {}

    def parse(row: InputRow) -> tuple[WordInContext, str | None]:
        context = _context(_from_paper(row) if paper else row, text, sense, marked=marked)
        context.span()
        if context.id is not None:
            if context.id in origins:
                raise row.error(f"id {context.id!r} is already used by {origins[context.id]}")
            origins[context.id] = row.origin
        return context, (row.optional_text("split") or "").lower() or None

    found, skipped = table.parse(parse, skip_bad_rows=skip_bad_rows)
    contexts, splits = zip(*found, strict=True)
    unmarked = "There is no word column, so each text's last token is the one meant."
    items = named(contexts)
    return Contexts(
        items,
        table.name,
        splits=splits if any(splits) else (),
        skipped=skipped,
        notes=() if marked else (unmarked,),
        # Now, since a picture's file may be gone by the time that a result is made.
        beside_text={c.id: own for c in items if (own := hash_beside_text(c))},
    )


def _from_sides(table: InputTable, skip_bad_rows: bool) -> Contexts:
    """Two labelled texts for each row, in one group. A bad side costs the whole row."""
    joined: dict[str, None] = {}

    def side(row: InputRow, label: str) -> InputRow:
        parts = row.nested(label)
        if isinstance(parts, Mapping) and all(isinstance(part, str) for part in parts.values()):
            joined[" + ".join(map(str, parts))] = None
            text: str | Chat = "".join(parts.values())
        else:
            text = row.text_or_chat(label) or row.text(label)
        if "text" in table.columns:
            if not isinstance(opening := row.text_or_chat("text"), str) or isinstance(text, Chat):
                raise row.error(f"a chat cannot be joined; put the whole chat into {label}")
            text = opening + (row.answer(label) if isinstance(parts, str) else text)
        own = row.optional_text("id")
        group = row.optional_text("group") or row.origin.rpartition(", ")[2]
        cells = {"text": text, "label": label, "id": own and f"{own}-{label}", "group": group}
        found = replace(row, values={**row.values, **cells})
        _context(found, "text", "label", marked="word" in table.columns).span()
        return found

    both, skipped = table.parse(
        lambda row: [side(row, s) for s in _SIDES], skip_bad_rows=skip_bad_rows
    )
    texts = InputTable(table.name, ("text", *table.columns), tuple(chain(*both)))
    found = _from_table(texts, skip_bad_rows, label_first=True)
    notes = [f"A side's text is its fields joined as they stand: {fields}." for fields in joined]
    return replace(found, skipped=(*skipped, *found.skipped), notes=(*found.notes, *notes[:3]))


def _noted(found: Contexts) -> Contexts:
    return replace(found, notes=(*found.notes, *_invisible_differences(found)))


def _invisible_differences(contexts: Sequence[WordInContext]) -> Iterator[str]:
    """What changes a result though the file looks right. Texts are never altered."""
    odd = [
        context
        for context in contexts
        if context.text.startswith(" ") or has_hidden_characters(context.text)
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
            both = f"{first!r} and {sense!r}"
            which = f"senses {both} of {word!r}" if word else f"labels {both}"
            yield f"The {which} look alike, but count as two."


def _context(row: InputRow, text_column: str, sense_column: str, *, marked: bool) -> WordInContext:
    text, inputs = _prompt(row, text_column, marked=marked)
    return WordInContext(
        inputs=inputs,
        text=text.text if isinstance(text, Chat) else text,
        chat=text if isinstance(text, Chat) else None,
        word=row.text("word") if marked else "",
        sense=row.optional_text(sense_column),
        answer=row.answer("answer") if row.optional_text("answer") else None,
        id=row.optional_text("id"),
        occurrence=row.integer("occurrence"),
        start=row.integer("start"),
        group=row.optional_text("group"),
        lemma=row.optional_text("lemma"),
        origin=row.origin,
    )


def _prompt(row: InputRow, column: str, *, marked: bool) -> tuple[str | Chat, Any]:
    """The text or chat and, where a model is given something else, that."""
    cell = row.nested(column)
    inputs = cell if isinstance(cell, Mapping) and "input_ids" in cell else None
    if inputs is None and (ids := row.token_ids(column)):
        # A tokenised data set keeps the other inputs beside the ids.
        inputs = {name: row.nested(name) for name in row.values} | {"input_ids": list(ids)}
    if inputs is not None:
        if marked:
            raise row.error(f"{column} holds token ids, in which no word can be marked; give text")
        return str(as_python(inputs["input_ids"])), inputs
    is_list = isinstance(cell, list) and not isinstance(row.values.get(column), str)
    if is_list and [type(part) for part in cell] == [str, str]:
        return BETWEEN_TEXTS.join(cell), tuple(cell)
    text = row.text_or_chat(column, pictures=True)
    if isinstance(text, Chat):
        if row.optional_text("text_pair"):
            raise row.error("a chat cannot have a text_pair")
        pictures = ((turn, at, _on_this_machine(row, part)) for turn, at, part in text.pictures)
        return replace(text, pictures=tuple(pictures)), None
    if column == "input_ids":
        raise row.error("input_ids is not a list of token ids")
    row.text(column)
    pair = text, row.verbatim("text_pair")
    return (BETWEEN_TEXTS.join(pair), pair) if row.optional_text("text_pair") else (text, None)


def _on_this_machine(row: InputRow, part: Mapping[str, Any]) -> Mapping[str, Any]:
    """The picture with an absolute path. An address is refused: a processor would fetch it."""
    source = part.get("image")
    if isinstance(source, list | tuple | Mapping):
        raise row.error("an image part must hold one picture, or the path of one")
    if not isinstance(source, str) or source.startswith("data:image/"):
        return part
    if "://" in source:
        raise row.error(f"the picture {source[:80]!r} is an address; download it and give its path")
    for folder in (Path(row.origin).parent, Path()):
        path = folder / source
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long.)
            return {**part, "image": str(path.absolute())}
    raise row.error(f"there is no picture {source[:80]!r}, beside the table or in this folder")


def _from_paper(row: InputRow) -> InputRow:
    """`token` has the tokenizer's mark for a leading space, and `label` reads word_sense."""
    row.text("prompt")
    word, label = row.text("token").lstrip("Ġ▁"), row.optional_text("label")
    sense = label and label.removeprefix(f"{word}_")
    values = {"id": label, "sense": sense, **row.values}
    return replace(row, values=values | {"text": row.values["prompt"], "word": word})
