"""Formats whose rows name their own fields: JSON, JSON Lines, YAML and Parquet."""

import json
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any

import yaml

from lenstap.core.errors import InputError, first_line
from lenstap.instrument.text.chat import Chat
from lenstap.readers import rows
from lenstap.readers.rows import BareNull, BareNumber, InputRow, column_name, require_few_rows
from lenstap.readers.text import MAX_BYTES, require_within_limit

_DEEPEST = 20
# About what one value takes in memory, beside its characters.
_VALUE_BYTES = 64
_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


def record_row(record: object, origin: str, bare: str = "text") -> InputRow:
    """A text, a chat or a list of ids that stands alone is the cell of the column `bare`."""
    dimensions: int = getattr(record, "ndim", 0)
    if dimensions or isinstance(record, str | list | tuple | Chat):
        return InputRow({bare: record}, origin)
    if not isinstance(record, Mapping):
        return InputRow({}, origin, f"is a {type(record).__name__}, not a text or named fields")
    values = {column_name(key): value for key, value in record.items()}
    if len(values) < len(record):
        return InputRow(values, origin, "has two fields whose names differ only in case or spaces")
    return InputRow(values, origin)


def record_rows(name: str, records: Iterable[object], bare: str = "text") -> Iterator[InputRow]:
    if isinstance(records, list):
        require_few_rows(name, len(records))
    for number, record in enumerate(records, 1):
        is_empty = isinstance(record, BareNull | None) or (isinstance(record, dict) and not record)
        if not is_empty:
            yield record_row(record, f"{name}, row {number}", bare)


def json_lines_rows(name: str, lines: Iterable[str], bare: str = "text") -> Iterator[InputRow]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            origin = f"{name}, row {number}"
            try:
                yield record_row(json.loads(line), origin, bare)
            except (ValueError, RecursionError) as error:
                yield InputRow({}, origin, f"is not valid JSON: {getattr(error, 'msg', error)}")


def json_rows(
    name: str, text: str, key: str | None, bare: str, *, lines: bool
) -> Iterator[InputRow]:
    """One document or one a line, whatever the suffix says: people mix the two up."""
    _require_short_lists(name, text)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if not lines and getattr(error, "msg", "") != "Extra data":
            raise InputError(f"{name} is not valid JSON: {error}") from error
        require_no_key(name, key)
        filled = islice(re.finditer(r"\S.*", text), rows.MAX_ROWS + 1)
        require_few_rows(name, sum(1 for _ in filled))
        return json_lines_rows(name, text.split("\n"), bare)
    if lines and isinstance(document, Mapping) and key is None:
        document = [document]
    return record_rows(name, records_of(name, document, key), bare)


def yaml_rows(name: str, text: str, key: str | None, bare: str) -> Iterator[InputRow]:
    # Parsing a million rows takes minutes, so count the dashes of the first list before that.
    if dash := re.search(r"^ *- ", text, re.MULTILINE):
        require_few_rows(name, text.count(f"\n{dash[0]}") + (dash.start() == 0))
    _require_short_lists(name, text)
    try:
        documents = [found for found in yaml.load_all(text, _TextLoader) if found]
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"{name} is not valid YAML: {cause}") from error
    records = [record for found in documents for record in records_of(name, found, key)]
    return record_rows(name, records, bare)


def records_of(name: str, document: object, key: str | None = None, depth: int = 0) -> list[Any]:
    """The rows of a list, of the one list under a key, of columns, or of a lone record.

    `key` says where in the document they are, and may be a dotted path.
    """
    if key is not None:
        whole = record_row(document, name).with_paths([key]).values
        if not isinstance(document, Mapping) or key not in whole:
            has = f"the keys {', '.join(whole)}" if isinstance(document, Mapping) else "no keys"
            raise InputError(f"--rows asks for {key}, but {name} has {has}")
        document = whole[key]
    if isinstance(document, list):
        return document
    if not isinstance(document, Mapping):
        raise InputError(f"{name} holds a single value, where a list of rows was expected")
    lists = {str(own): value for own, value in document.items() if isinstance(value, list | tuple)}
    tables = [own for own, items in lists.items() if any(isinstance(i, Mapping) for i in items)]
    if len(tables) == 1:
        return list(lists[tables[0]])
    if tables or (len(lists) == len(document) and len(set(map(len, lists.values()))) > 1):
        kind, keys = ("rows", tables) if tables else ("differing lengths", list(lists))
        raise InputError(
            f"{name} holds several lists of {kind} ({', '.join(keys[:20])}); choose one with "
            f"--rows {keys[0]}, or in Python with columns={{'rows': {keys[0]!r}}}"
        )
    columns = list(document.values())
    if columns and len(lists) == len(columns):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    if columns and all(isinstance(column, Mapping) for column in columns):
        if all(str(own).isdigit() for own in columns[0]):  # As DataFrame.to_json writes it.
            return [{own: document[own].get(index) for own in document} for index in columns[0]]
        if len(columns) == 1 and depth < _DEEPEST:
            return records_of(name, columns[0], depth=depth + 1)
    return [document]


def require_no_key(name: str, key: str | None) -> None:
    if key is not None:
        raise InputError(f"--rows asks for {key}, but {name} is a single list of rows")


def _require_short_lists(name: str, text: str) -> None:
    """Count the items of JSON's outer lists while keeping none, so that memory stays small."""

    def end_of(at: int) -> int:
        opening, count = text[at], 0
        at += 1
        while text[at := _next_value(text, at)] not in "]}":
            descend = opening == "{" and text[at] in "[{"
            at = end_of(at) if descend else _DECODER.raw_decode(text, at)[1]
            count += 1
            require_few_rows(name, count if opening == "[" else count // 2)
        return at + 1

    if text.count(",") >= rows.MAX_ROWS and text.startswith(
        ("[", "{"), start := _next_value(text, 0)
    ):
        try:
            end_of(start)
        except InputError:
            raise
        except (ValueError, IndexError, RecursionError):
            return  # The real pass names the fault.


def _next_value(text: str, at: int) -> int:
    gap = _BETWEEN_VALUES.match(text, at)
    return gap.end() if gap else at


def parquet_columns(path: Path) -> list[str]:
    with _open_parquet(path) as file:
        return list(file.schema_arrow.names)


def require_small_parquet(path: Path) -> None:
    """Within a table's limits, also once the texts that it stores only once are repeated."""
    import pyarrow.compute

    with _open_parquet(path) as file:
        require_few_rows(str(path), file.metadata.num_rows)
        groups = (file.metadata.row_group(n) for n in range(file.num_row_groups))
        require_within_limit(path, sum(group.total_byte_size for group in groups))
        texts = [column.path for column in file.schema if column.physical_type == "BYTE_ARRAY"]
    size = 0
    with _open_parquet(path, read_dictionary=texts) as file, _damage_named(path):
        for batch in file.iter_batches(batch_size=2**15):
            for column in batch.columns:
                if hasattr(column, "dictionary"):
                    lengths = pyarrow.compute.binary_length(column.dictionary)
                    size += pyarrow.compute.sum(lengths.take(column.indices)).as_py() or 0
                else:
                    size += column.nbytes
            require_within_limit(path, size)


def parquet_rows(path: Path, columns: Sequence[str] | None = None) -> Iterator[InputRow]:
    with _open_parquet(path) as file, _damage_named(path):
        batches = file.iter_batches(batch_size=256, columns=columns)
        yield from record_rows(str(path), (row for b in batches for row in b.to_pylist()))


@contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from error


def _open_parquet(path: Path, **options: Any) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False, **options)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {first_line(error)}") from error


class _TextLoader(yaml.SafeLoader):
    """Keeps scalars as they were typed: `word: no` is a word, and `id: 007` is not 7."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._size = self._copied = 0.0
        self._anchored: dict[yaml.Node | None, float] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Adds up what aliases stand for, since a few lines of them can unfold to gigabytes."""
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        before = self._size
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            size = self._anchored.get(node, inf)  # It is not there yet if it holds itself.
            self._size, self._copied = self._size + size, self._copied + size
            if self._copied > MAX_BYTES:
                raise yaml.YAMLError(f"its aliases unfold to over {MAX_BYTES // 2**20} MiB")
        else:
            self._size += _VALUE_BYTES + len(getattr(event, "value", ""))
            if event.anchor is not None:
                self._anchored[node] = self._size - before
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                # Otherwise a forgotten dash would let one row overwrite the one above it.
                if key.value in seen:
                    problem = f"{key.value} is given twice (is a dash missing?)"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("bool", "float", "timestamp", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
_TextLoader.add_constructor(
    "tag:yaml.org,2002:int",
    lambda _, node: (
        BareNumber(node.value) if re.fullmatch(r"0|[1-9][0-9]{0,17}", node.value) else node.value
    ),
)
_TextLoader.add_constructor("tag:yaml.org,2002:null", lambda _, node: BareNull(node.value))
