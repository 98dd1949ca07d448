"""The table of a run's tokens, and the ways to choose rows of it."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.indices import Indices
from lenstap.instrument.store.catalog import Catalog
from lenstap.instrument.store.format import GENERATED, GENERATED_SO_FAR, TOKEN, TOKEN_COLUMNS, Array

_STEP_COLUMNS = ("step", "rank", "training")
# Conditions are tried on about this many tokens at a time.
_TOKENS_AT_ONCE = 1 << 17


class Tags(NamedTuple):
    """The tags of some tokens, kept once for each row of the model's input."""

    #: Each step's tags, and its number of rows.
    steps: list[tuple[dict[str, list[Any]], int]]
    #: For each token, its place in `values`.
    rows: Array
    #: Each token's record.
    records: Array

    @classmethod
    def at(cls, catalog: Catalog, rows: Array, records: Array) -> "Tags":
        places, step_of = np.unique(catalog.places_of(rows), return_inverse=True)
        n_rows = catalog.steps["n_rows"][places]
        steps = list(zip(_tags_at(catalog, places), n_rows.tolist(), strict=True))
        return cls(steps, (np.cumsum(n_rows) - n_rows)[step_of] + records["row"], records)

    @property
    def names(self) -> list[str]:
        names = dict.fromkeys(name for tags, _ in self.steps for name in tags)
        return list(names | ({GENERATED: None} if GENERATED_SO_FAR in names else {}))

    def is_derived(self, name: str) -> bool:
        """Whether this is `generated`, and no tag of the user's has taken that name."""
        return name == GENERATED and not any(name in tags for tags, _ in self.steps)

    def generated(self) -> pd.Series:
        """A sequence's last tokens are the generated ones. Format 1 has no lengths to tell by."""
        so_far = np.array([n or 0 for n in self.values(GENERATED_SO_FAR)], np.int64)[self.rows]
        if "length" in (self.records.dtype.names or ()):
            from_end = self.records["length"] - self.records["position"]
            return pd.Series((so_far > 0) & (from_end <= so_far))
        return pd.Series(False, range(len(so_far)), "boolean").mask(so_far > 0)

    def values(self, name: str) -> list[Any]:
        return [value for tags, n_rows in self.steps for value in tags.get(name, [None] * n_rows)]

    def column(self, name: str) -> pd.Series:
        if self.is_derived(name):
            return self.generated()
        values = self.values(name)
        if any(isinstance(value, str) for value in values):
            # As objects, the tokens share one text. pandas' own type would copy it for each.
            column = pd.Series(values, dtype=object)
        else:  # A gap would turn whole numbers into floats, which round those above 2**53.
            column = pd.Series(pd.array(values) if None in values else values)
        return pd.Series(column.array.take(self.rows), dtype=column.dtype, copy=False)


def _tags_at(catalog: Catalog, places: Array) -> Iterator[dict[str, list[Any]]]:
    for place, shard in catalog.walk(places):
        yield json.loads(catalog.read_step(shard, place, "tags").tobytes())


def tag_types(catalog: Catalog) -> dict[str, set[type]]:
    """The types of each tag's values, with that of None if some step lacks the tag."""
    types: dict[str, set[type]] = {}
    for place, tags in enumerate(_tags_at(catalog, np.arange(len(catalog.steps)))):
        for name in tags.keys() | types.keys():
            known = types.setdefault(name, {type(None)} if place else set())
            known.update(map(type, tags.get(name, [None])))
    if GENERATED_SO_FAR in types:
        types.setdefault(GENERATED, {bool})
    return types


def last_generation(catalog: Catalog) -> int:
    """The highest number that the watch gave a generated text among one rank's steps, or -1."""
    for tags in _tags_at(catalog, np.arange(len(catalog.steps))[::-1]):
        if GENERATED_SO_FAR in tags and all(type(n) is int for n in tags.get("generation", [""])):
            return int(max(tags["generation"]))
    return -1


def require_columns(names: Iterable[str], tags: Collection[str]) -> None:
    for name in names:
        if name not in TOKEN_COLUMNS and name not in tags:
            columns = ", ".join((*TOKEN_COLUMNS, *sorted(tags)))
            raise InputError(f"there is no column {name!r}; there are {columns}")


def frame_of(records: Array, columns: tuple[str, ...]) -> pd.DataFrame:
    """With 64-bit integers, so that the user's arithmetic cannot wrap round."""
    values = {
        name: records[name].astype(bool if name == "training" else np.int64) for name in columns
    }
    return pd.DataFrame(values, copy=False)


def token_table(catalog: Catalog) -> pd.DataFrame:
    if not len(catalog.steps):
        return frame_of(np.empty(0, TOKEN), TOKEN_COLUMNS)
    records = catalog.read("tokens")
    tags, table = (
        Tags.at(catalog, np.arange(len(records)), records),
        frame_of(records, TOKEN_COLUMNS),
    )
    for name in tags.names:
        table[name] = tags.column(name)
    return table


def select(catalog: Catalog, rows: Any, conditions: Mapping[str, Any]) -> Array:
    """The numbers of those of `rows` that meet the conditions. Builds no table of the whole run."""
    # An iterator would be used up by the first part.
    conditions = {n: list(v) if isinstance(v, Iterator) else v for n, v in conditions.items()}
    by_step = {name: value for name, value in conditions.items() if name in _STEP_COLUMNS}
    by_token = {name: value for name, value in conditions.items() if name not in by_step}
    is_wanted = np.ones(len(catalog.steps), bool)
    for name, wanted in by_step.items():
        is_wanted &= among(pd.Series(catalog.steps[name]), wanted)
    if rows is None:
        places = np.flatnonzero(is_wanted)
        pieces = np.cumsum(catalog.steps["n_tokens"][places]) // _TOKENS_AT_ONCE
        groups = np.split(places, np.flatnonzero(np.diff(pieces)) + 1)
        parts: Iterable[Array] = (catalog.rows_of("tokens", group) for group in groups)
    else:
        chosen = _numbers_of(rows, int(catalog.bounds("tokens")[-1]))
        if isinstance(rows, pd.DataFrame) and len(rows):
            _require_own_index(rows, catalog.take("tokens", chosen))
        chosen = chosen[is_wanted[catalog.places_of(chosen)]] if by_step else chosen
        parts = np.split(chosen, range(_TOKENS_AT_ONCE, len(chosen), _TOKENS_AT_ONCE))
    unseen = set(by_token) - set(TOKEN_COLUMNS)
    kept = [p[_meeting(catalog, p, by_token, unseen)] if by_token and len(p) else p for p in parts]
    if unseen:
        require_columns(unseen, tag_types(catalog))
    return np.concatenate(kept)


def _meeting(
    catalog: Catalog, rows: Array, conditions: Mapping[str, Any], unseen: set[str]
) -> Array:
    """A mask over these rows. The tags that they have are taken out of `unseen`."""
    records, mask = catalog.take("tokens", rows), np.ones(len(rows), bool)
    tags = Tags.at(catalog, rows, records) if set(conditions) - set(TOKEN_COLUMNS) else None
    for name, wanted in conditions.items():
        if name == "position":
            mask &= _at_positions(catalog, rows, records, wanted)
        elif tags is None or name in TOKEN_COLUMNS:
            mask &= among(pd.Series(records[name]), wanted)
        else:
            if tags.is_derived(name):
                mask &= among(tags.generated(), wanted)
            else:
                mask &= among(pd.Series(tags.values(name), dtype=object), wanted)[tags.rows]
            unseen.difference_update(tags.names)
    return mask


def _at_positions(catalog: Catalog, rows: Array, records: Array, wanted: Any) -> Array:
    if pd.api.types.is_list_like(wanted) and not len(wanted := _listed(wanted)):
        return np.zeros(len(rows), bool)
    positions, lengths = Indices.of(wanted, "position"), np.full(len(rows), -1)
    if "length" in (records.dtype.names or ()):
        lengths = records["length"].astype(np.int64)
    if positions.from_end and (lengths < 0).any():
        warn(
            f"{catalog.folder} does not record how long its sequences were, so negative positions "
            "count from the last token of each that was stored"
        )
        everything = catalog.rows_of("tokens", np.unique(catalog.places_of(rows)))
        table = frame_of(catalog.take("tokens", everything), TOKEN_COLUMNS)
        last = table.groupby(["step", "rank", "sequence"])["position"].transform("max").to_numpy()
        lengths = np.where(lengths < 0, last[np.searchsorted(everything, rows)] + 1, lengths)
    index: Any = records["position"].astype(np.int64)
    return np.asarray(positions.mask(index, cast(Any, lengths)))


def among(values: pd.Series, wanted: Any) -> Array:
    """A mask of the values that are the wanted one, or one of the wanted ones."""
    if isinstance(wanted, slice) and pd.api.types.is_integer_dtype(values):
        index: Any = values.to_numpy(np.int64)
        if not (chosen := Indices.of(wanted, "a column's values")).from_end:
            return np.asarray(chosen.mask(index))
    if isinstance(wanted, slice):
        raise InputError(f"{wanted} cannot choose from this column; list the values")
    mask: Array = values.isin(_listed(wanted)).to_numpy(bool)
    return mask


def _listed(wanted: Any) -> Any:
    values = wanted.tolist() if hasattr(wanted, "tolist") else wanted
    if isinstance(values, range):
        return values
    return list(values) if pd.api.types.is_list_like(values) else [values]


def _numbers_of(rows: Any, n_tokens: int) -> Array:
    """Row numbers, from a slice, a mask, row numbers or a part of the token table."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(n_tokens))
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


def _require_own_index(part: pd.DataFrame, records: Array) -> None:
    """`merge` and `reset_index` number a table afresh, and its index then names other tokens."""
    if not all(np.array_equal(part[name], records[name]) for name in TOKEN_COLUMNS if name in part):
        raise InputError(
            "this table's index is no longer that of run.tokens, as after merge or reset_index; "
            "begin with run.tokens.reset_index() and pass its column 'index'"
        )
