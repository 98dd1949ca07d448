"""Formats 1 and 2 of a stored run: their names, record types and description. See docs/store.md."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lenstap.core.errors import InputError, LenstapError

FORMAT, VERSION = "lenstap-run", 2
#: The bytes under one checksum, which are the least that can be read, in each version.
_BLOCK_BYTES = {1: 1 << 20, 2: 1 << 15}
DESCRIPTION_FILE, INDEX_FILE, HEAD_FILE = "run.json", "index.h5", "head.h5"

#: Glob patterns for every file of a run.
RUN_FILES = (DESCRIPTION_FILE, INDEX_FILE, HEAD_FILE, "shard-*.h5", "ledger-*.h5", ".*.lock")

Array = NDArray[Any]
#: What is stored for each token: a state by its number, or another site by its full name.
Key = int | str

#: NumPy has no bfloat16, so in memory its bits travel as uint16.
BFLOAT16 = np.dtype("<u2")
STEP = np.dtype(
    [
        ("step", "<i8"),
        ("rank", "<i4"),
        ("training", "?"),
        ("n_rows", "<i8"),
        ("n_tokens", "<i8"),
        ("n_embeddings", "<i8"),
        ("n_tag_bytes", "<i8"),
    ]
)
TOKEN = np.dtype(
    [
        ("step", "<i8"),
        ("row", "<i4"),
        ("position", "<i4"),
        ("token_id", "<i4"),
        ("sequence", "<i4"),
        ("training", "?"),
        ("rank", "<i4"),
        ("embedding", "<i4"),
    ]
)
#: Format 2 adds the number of tokens in the token's sequence, or -1 if that is unknown.
TOKEN_2 = np.dtype([*TOKEN.descr, ("length", "<i4")])
#: The columns of `run.tokens`, before the user's tags.
TOKEN_COLUMNS = ("step", "row", "position", "token_id", "sequence", "training", "rank")
#: The column that `run.tokens` derives for the steps of `generate`, and the tag that it is from.
GENERATED, GENERATED_SO_FAR = "generated", "generated_so_far"
DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": BFLOAT16,
    "float16": np.dtype("<f2"),
    "float32": np.dtype("<f4"),
    "float64": np.dtype("<f8"),
    "bytes": np.dtype("u1"),
    "step": STEP,
    "token": TOKEN,
    "token2": TOKEN_2,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class DamagedRunError(LenstapError):
    """Stored data is missing, or is not what was written. The message names the file."""


class StoredSite(NamedTuple):
    """A site that is no state: its full name, one token's shape, and the heads if not all."""

    name: str
    shape: tuple[int, ...]
    heads: tuple[int, ...] | None

    def __repr__(self) -> str:
        return self.name + ("" if self.heads is None else f" at heads {list(self.heads)}")


@dataclass(frozen=True)
class Description:
    """What every file of a run says about the run."""

    model: str
    n_layers: int
    d_model: int
    states: tuple[int, ...]
    #: The dtype that states were converted to, or None if they are as the model made them.
    dtype: str | None
    #: The number of processes that began the run.
    ranks: int = 1
    #: How the inputs were made. A run goes on only with the same recipe.
    recipe: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    sites: tuple[StoredSite, ...] = ()
    version: int = VERSION

    @property
    def shapes(self) -> dict[Key, tuple[int, ...]]:
        """What each token has at each state and site."""
        states: dict[Key, tuple[int, ...]] = dict.fromkeys(self.states, (self.d_model,))
        return states | {site.name: site.shape for site in self.sites}

    @property
    def block_bytes(self) -> int:
        return _BLOCK_BYTES[self.version]

    @property
    def token_type(self) -> np.dtype[Any]:
        return TOKEN if self.version == 1 else TOKEN_2

    def to_json(self) -> str:
        values = {name: getattr(self, name) for name in _saved_fields(self.version)}
        return json.dumps({"format": FORMAT, "version": self.version, **values}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> "Description":
        try:
            saved = json.loads(text)
            kind, version = saved["format"], saved["version"]
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedRunError(f"{origin} does not describe a lenstap run") from error
        if kind != FORMAT or version not in tuple(_BLOCK_BYTES):
            raise InputError(
                f"{origin} has format {kind} {version}, and this lenstap reads {FORMAT} 1 to "
                f"{VERSION}; a newer lenstap may open it"
            )
        try:
            values = {name: saved[name] for name in _saved_fields(version)}
            values["states"] = tuple(values["states"])
            values["sites"] = tuple(
                StoredSite(name, tuple(shape), None if heads is None else tuple(heads))
                for name, shape, heads in values.get("sites", ())
            )
            return cls(**values, version=version)
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedRunError(f"{origin} is an incomplete description ({error})") from error

    def differences(self, other: "Description") -> list[str]:
        """Why the steps of `other` would not belong in this run."""
        names = ("n_layers", "d_model", "states", "sites", "dtype")
        pairs = [(name, getattr(self, name), getattr(other, name)) for name in names]
        pairs += [(n, self.recipe.get(n), other.recipe.get(n)) for n in self.recipe | other.recipe]
        return [f"{name} was {old!r} and is now {new!r}" for name, old, new in pairs if old != new]


def _saved_fields(version: int) -> list[str]:
    absent = ("version", "sites") if version == 1 else ("version",)
    return [item.name for item in fields(Description) if item.name not in absent]


class Spec(NamedTuple):
    """The name, dtype and shape of a stored array."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    def with_rows(self, rows: int) -> "Spec":
        return Spec(self.name, self.dtype, (int(rows), *self.shape[1:]))

    def block_rows(self, block_bytes: int) -> int:
        """The rows under one checksum."""
        return max(1, block_bytes // self.row_bytes)

    def n_blocks(self, block_bytes: int) -> int:
        return -(-self.shape[0] // self.block_rows(block_bytes))


def specs_to_json(specs: Iterable[Spec]) -> str:
    return json.dumps([[spec.name, DTYPE_NAMES[spec.dtype], spec.shape] for spec in specs])


def specs_from_json(text: str | bytes) -> dict[str, Spec]:
    return {name: Spec(name, DTYPES[type], tuple(shape)) for name, type, shape in json.loads(text)}


def array_name(key: Key) -> str:
    return f"sites/{key}" if isinstance(key, str) else f"states/{key}"


def count_field(name: str) -> str | None:
    """The field of a step that counts its rows of the named array. None if it has one row."""
    return {"steps": None, "embeddings": "n_embeddings", "tags": "n_tag_bytes"}.get(
        name, "n_tokens"
    )


def rows_per_step(steps: Array, name: str) -> Array:
    """How many rows of the named array belong to each of these steps."""
    counted = count_field(name)
    return np.ones(len(steps), np.int64) if counted is None else steps[counted]


class Span(NamedTuple):
    """The tails that a shard holds. Each rank numbers those that it seals from 0."""

    rank: int
    first: int
    last: int

    @property
    def name(self) -> str:
        merged = f"-{self.last:06d}" if self.last != self.first else ""
        return f"shard-{self.rank:03d}-{self.first:06d}{merged}.h5"

    @classmethod
    def parse(cls, name: str) -> "Span | None":
        """None if this is not a shard's name."""
        if match := re.fullmatch(r"shard-([0-9]{3,})-([0-9]{6,})(?:-([0-9]{6,}))?\.h5", name):
            span = cls(int(match[1]), int(match[2]), int(match[3] or match[2]))
            return span if span.name == name else None
        return None

    def covers(self, other: "Span") -> bool:
        return self.rank == other.rank and self.first <= other.first <= other.last <= self.last


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The narrowest dtype that holds them all exactly. Autocast can change it between steps."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    return DTYPES["float64" if DTYPES["float64"] in distinct else "float32"]


def widen(values: Array, dtype: np.dtype[Any]) -> Array:
    if values.dtype == BFLOAT16 and dtype != BFLOAT16:
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(dtype, copy=False)


def require_positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise InputError(f"{name} must be a number above 0; got {value!r}")
    return float(value)
