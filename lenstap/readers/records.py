"""Formats whose rows name their own fields: JSON, JSON Lines, YAML and Parquet."""

import json
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from lenstap.core.errors import InputError, first_line
from lenstap.readers.rows import BareNull, Row, column_name, require_few_rows
from lenstap.readers.text import require_within_limit

_DEEPEST = 20


def record_row(record: object, origin: str) -> Row:
    if not isinstance(record, Mapping):
        return Row({}, origin, f"is a {type(record).__name__}, where named fields were expected")
    values = {column_name(key): value for key, value in record.items()}
    if len(values) < len(record):
        return Row(values, origin, "has two fields whose names differ only in case or spaces")
    return Row(values, origin)


def record_rows(name: str, records: Iterable[object]) -> Iterator[Row]:
    if isinstance(records, list):
        require_few_rows(name, len(records))
    for number, record in enumerate(records, 1):
        if record is not None and record != {}:
            yield record_row(record, f"{name}, row {number}")


def json_lines_rows(name: str, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            origin = f"{name}, row {number}"
            try:
                yield record_row(json.loads(line), origin)
            except (ValueError, RecursionError) as error:
                yield Row({}, origin, f"is not valid JSON: {getattr(error, 'msg', error)}")


def json_rows(name: str, text: str, *, lines: bool = False) -> Iterator[Row]:
    """One document or one a line, whatever the suffix says: people mix the two up."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if lines or getattr(error, "msg", "") == "Extra data":
            require_few_rows(name, text.count("\n{") + 1)
            return json_lines_rows(name, text.split("\n"))
        raise InputError(f"{name} is not valid JSON: {error}") from error
    if lines and isinstance(document, Mapping):
        document = [document]
    return record_rows(name, records_of(name, document))


def yaml_rows(name: str, text: str) -> Iterator[Row]:
    # Parsing a million rows takes minutes, so count the dashes of the first list before that.
    if dash := re.search(r"^ *- ", text, re.MULTILINE):
        require_few_rows(name, text.count(f"\n{dash[0]}") + (dash.start() == 0))
    try:
        documents = [found for found in yaml.load_all(text, _TextLoader) if found]
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"{name} is not valid YAML: {cause}") from error
    return record_rows(name, [record for found in documents for record in records_of(name, found)])


def records_of(name: str, document: object, depth: int = 0) -> Sequence[object]:
    """The rows of a list, of one list under a key, of columns, or of a lone record."""
    if isinstance(document, list):
        return document
    if not isinstance(document, Mapping):
        raise InputError(f"{name} holds a single value, where a list of rows was expected")
    tables = [
        key
        for key, value in document.items()
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
    ]
    if len(tables) > 1:
        raise InputError(f"{name} holds several lists of rows ({', '.join(map(str, tables))})")
    if tables:
        return list(document[tables[0]])
    columns = list(document.values())
    if columns and all(isinstance(column, list | tuple) for column in columns):
        if len({len(column) for column in columns}) > 1:
            raise InputError(f"{name} holds columns of differing lengths")
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    if columns and all(isinstance(column, Mapping) for column in columns):
        if all(str(key).isdigit() for key in columns[0]):  # As DataFrame.to_json writes it.
            return [{key: document[key].get(index) for key in document} for index in columns[0]]
        if len(columns) == 1 and depth < _DEEPEST:  # YAML can put a mapping inside itself.
            return records_of(name, columns[0], depth + 1)
    return [document]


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


def parquet_rows(path: Path, columns: Sequence[str] | None = None) -> Iterator[Row]:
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


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
_TextLoader.add_constructor("tag:yaml.org,2002:null", lambda _, node: BareNull(node.value))
