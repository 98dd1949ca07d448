"""What every study returns: tidy tables, and how they were made."""

import hashlib
import html
import json
import platform
from dataclasses import dataclass, field, fields
from importlib import metadata
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from lenstap.instrument.revisions import revision_of

if TYPE_CHECKING:
    from lenstap.instrument.anatomy import Anatomy

_LIBRARIES = ("lenstap", "torch", "transformers", "transformer-lens")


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


def make_manifest(anatomy: "Anatomy | None", inputs: object, **settings: Any) -> dict[str, Any]:
    """`inputs` is hashed, and `settings` (seed and bos among them) are recorded as they are."""
    model = {}
    if anatomy is not None:
        model = {
            "model": anatomy.name,
            "revision": revision_of(anatomy.model),
            "n_layers": anatomy.n_layers,
            "dtype": str(anatomy.dtype).removeprefix("torch."),
            "device": str(anatomy.device),
        }
    versions = {"python": platform.python_version()} | {n: _version(n) for n in _LIBRARIES}
    return {**model, "seed": None, **settings, "input_hash": digest(inputs), "versions": versions}


def digest(value: object) -> str:
    """SHA-256 of plain JSON values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "unknown"
