"""What every study returns: tidy tables, and how they were made."""

import hashlib
import html
import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, ParamSpec, Protocol, TypeVar, cast, overload

import pandas as pd

from lenstap.core.errors import InputError

P = ParamSpec("P")
R_co = TypeVar("R_co", bound="Result", covariant=True)

_ORIGIN = "table_of"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """Subclasses add DataFrame fields. Each is saved as a CSV under the field's name."""

    #: Names the report page that can draw these tables.
    kind: ClassVar[str]
    #: Model, versions and settings, as plain JSON values.
    manifest: dict[str, Any] = field(default_factory=dict)
    #: What a reader must know before trusting the tables, in whole sentences.
    caveats: tuple[str, ...] = ()

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, pd.DataFrame)}

    @property
    def attachments(self) -> dict[str, bytes]:
        """Files that are saved beside the tables, by name."""
        return {}

    def plain_table(self, name: str) -> pd.DataFrame:
        """One table alone, with the manifest and the caveats in its `attrs`. `lt.save` takes it."""
        table = self.tables[name].copy(deep=False)
        table.attrs = {**self.manifest, "caveats": self.caveats, _ORIGIN: (self.kind, name)}
        return table

    @staticmethod
    def of_table(table: pd.DataFrame) -> "Result":
        """The part of a result that `plain_table` gave out."""
        manifest = dict(table.attrs)
        if _ORIGIN not in manifest:
            raise InputError(
                "expected the result of a study; got DataFrame, with no manifest in its attrs"
            )
        kind, name = manifest.pop(_ORIGIN)
        caveats = tuple(manifest.pop("caveats", ()))
        alone = type("Result", (Result,), {"kind": kind, "tables": {name: table}})
        result: Result = alone(manifest=manifest, caveats=caveats)
        return result

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {len(table)} rows" for name, table in self.tables.items())
        return f"{type(self).__name__}({sizes})"

    def _repr_html_(self) -> str:
        caveats = "".join(f"<li>{html.escape(caveat)}</li>" for caveat in self.caveats)
        tables = "".join(
            f"<details{'' if index else ' open'}><summary><code>.{name}</code>, {len(table)} rows"
            f"</summary>{table.to_html(max_rows=30, index=False, na_rep='')}</details>"
            for index, (name, table) in enumerate(self.tables.items())
        )
        return f"<div><b>{type(self).__name__}</b>{tables}<ul>{caveats}</ul></div>"


class _TableOrResult(Protocol[P, R_co]):
    @overload
    def __call__(self, *args: Any, details: Literal[True], **kwargs: Any) -> R_co: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> pd.DataFrame: ...


def table_or_result(study: Callable[P, pd.DataFrame | R_co]) -> _TableOrResult[P, R_co]:
    """Tell type checkers that a study returns a table or, with `details=True`, its result."""
    return cast(_TableOrResult[P, R_co], study)


def with_depth(table: pd.DataFrame, model: str, n_layers: int) -> pd.DataFrame:
    """A copy that starts with `model`, and has the share of the blocks passed beside each state."""
    table = table.reset_index(drop=True)
    if "state" in table:
        depth = table["state"].astype(float).clip(upper=n_layers) / n_layers
        table.insert(list(table).index("site") + 1, "depth", depth)
    table.insert(0, "model", model)
    return table


def digest(value: object) -> str:
    """SHA-256 of plain JSON values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
