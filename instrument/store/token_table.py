"""The table of a run's tokens, and the ways to choose rows of it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lenstap.core.errors import InputError
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.format import TOKEN, TOKEN_COLUMNS, Array


def frame_of(records: Array, columns: tuple[str, ...]) -> pd.DataFrame:
    """With 64-bit integers, so that the user's arithmetic cannot wrap round."""
    return pd.DataFrame(
        {name: records[name].astype(bool if name == "training" else np.int64) for name in columns}
    )


def token_table(catalog: Catalog) -> pd.DataFrame:
    if not len(catalog.steps):
        return frame_of(np.empty(0, TOKEN), TOKEN_COLUMNS)
    table = frame_of(catalog.read("tokens"), TOKEN_COLUMNS)
    steps = catalog.steps
    tags = [json.loads(line) for line in catalog.read("tags").tobytes().splitlines()]
    first_rows = np.cumsum(steps["n_rows"]) - steps["n_rows"]
    rows = np.repeat(first_rows, steps["n_tokens"]) + table["row"].to_numpy()
    for name in dict.fromkeys(name for step_tags in tags for name in step_tags):
        values = [
            value
            for step_tags, n_rows in zip(tags, steps["n_rows"].tolist(), strict=True)
            for value in step_tags.get(name, [None] * n_rows)
        ]
        # A gap would turn whole numbers into floats, which round those above 2**53.
        column = pd.Series(pd.array(values) if None in values else values)
        table[name] = column.take(rows).reset_index(drop=True)
    return table


def chosen_rows(rows: Any, n_tokens: int) -> Array:
    """Row numbers, from a slice, a mask, row numbers or a part of the token table."""
    if rows is None or isinstance(rows, slice):
        return np.arange(*(rows or slice(None)).indices(n_tokens))
    if isinstance(rows, pd.DataFrame):
        rows = rows.index
    elif isinstance(rows, pd.Series) and pd.api.types.is_bool_dtype(rows):
        rows = rows.sort_index().to_numpy(bool, na_value=False)
    chosen = np.atleast_1d(np.asarray(rows.cpu() if hasattr(rows, "cpu") else rows))
    if chosen.dtype == bool:
        if chosen.shape != (n_tokens,):
            raise InputError(
                f"the mask has shape {chosen.shape}, but the run has {n_tokens} tokens"
            )
        return np.flatnonzero(chosen)
    if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "iu"):
        raise InputError("rows must be a slice, a mask, row numbers or a part of run.tokens")
    chosen = chosen.astype(np.int64)
    if len(outside := chosen[(chosen < -n_tokens) | (chosen >= n_tokens)]):
        raise InputError(f"there is no row {outside[0]}: the run has {n_tokens} tokens")
    return np.where(chosen < 0, chosen + n_tokens, chosen)


def require_own_index(part: pd.DataFrame, tokens: pd.DataFrame) -> None:
    """`merge` and `reset_index` number a table afresh, and its index then names other tokens."""
    shared = [name for name in TOKEN_COLUMNS if name in part]
    if not np.array_equal(part[shared], tokens.reindex(part.index)[shared]):
        raise InputError(
            "this table's index is no longer that of run.tokens, as after merge or reset_index; "
            "begin with run.tokens.reset_index() and pass its column 'index'"
        )


def matching(table: pd.DataFrame, conditions: Mapping[str, Any]) -> Array:
    """A mask of the rows whose columns each have the given value, or one of the given values."""
    mask = np.ones(len(table), bool)
    for name, wanted in conditions.items():
        if name not in table:
            raise InputError(f"there is no column {name!r}; there are {', '.join(table.columns)}")
        values = wanted.tolist() if hasattr(wanted, "tolist") else wanted
        listed = list(values) if pd.api.types.is_list_like(values) else [values]
        mask &= table[name].isin(listed).to_numpy(bool)
    return mask
