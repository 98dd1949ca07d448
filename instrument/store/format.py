"""Format 1 of a stored run: its names, record types and description. See docs/store.md."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lenstap.core.errors import InputError, LenstapError

FORMAT, VERSION = "lenstap-run", 1
DESCRIPTION_FILE, INDEX_FILE, HEAD_FILE = "run.json", "index.h5", "head.h5"

Array = NDArray[Any]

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
#: The columns of `run.tokens`, before the user's tags.
TOKEN_COLUMNS = ("step", "row", "position", "token_id", "sequence", "training", "rank")
DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": BFLOAT16,
    "float16": np.dtype("<f2"),
    "float32": np.dtype("<f4"),
    "float64": np.dtype("<f8"),
    "bytes": np.dtype("u1"),
    "step": STEP,
    "token": TOKEN,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class DamagedRunError(LenstapError):
    """Stored data is missing, or is not what was written. The message names the file."""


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

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> "Description":
        try:
            saved = json.loads(text)
            kind, version = saved["format"], saved["version"]
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedRunError(f"{origin} does not describe a lenstap run") from error
        if (kind, version) != (FORMAT, VERSION):
            raise InputError(
                f"{origin} has format {kind} {version}, and this lenstap reads {FORMAT} {VERSION}; "
                "a newer lenstap may open it"
            )
        try:
            values = {item.name: saved[item.name] for item in fields(cls)}
            values["states"] = tuple(values["states"])
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise DamagedRunError(f"{origin} is an incomplete description ({error})") from error

    def differences(self, other: "Description") -> list[str]:
        """Why the steps of `other` would not belong in this run."""
        names = ("n_layers", "d_model", "states", "dtype")
        pairs = [(name, getattr(self, name), getattr(other, name)) for name in names]
        pairs += [(n, self.recipe.get(n), other.recipe.get(n)) for n in self.recipe | other.recipe]
        return [f"{name} was {old!r} and is now {new!r}" for name, old, new in pairs if old != new]


def state_array(state: int) -> str:
    return f"states/{state}"


def rows_per_step(steps: Array, name: str) -> Array:
    """How many rows of the named array belong to each of these steps."""
    if name == "steps":
        return np.ones(len(steps), np.int64)
    counts: Array = steps[
        {"embeddings": "n_embeddings", "tags": "n_tag_bytes"}.get(name, "n_tokens")
    ]
    return counts


def shard_name(rank: int, number: int) -> str:
    return f"shard-{rank:03d}-{number:06d}.h5"


def parse_shard_name(name: str) -> tuple[int, int] | None:
    """The rank and number, or None if this is not a shard's name."""
    match = re.fullmatch(r"shard-([0-9]{3,})-([0-9]{6,})\.h5", name)
    return None if match is None else (int(match[1]), int(match[2]))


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
