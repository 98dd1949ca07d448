"""Pages as one HTML file, which holds its pictures and any script."""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from lenstap.report.page import Page, figure_bytes
from lenstap.report.text import columns_of, printable, shortened

_MOST_ROWS, _WIDEST_CELL, _WIDEST_SETTING = 200, 300, 2000


@dataclass(frozen=True, eq=False)
class Section:
    """One result's part of a report."""

    page: Page
    manifest: Mapping[str, Any]
    #: The number of rows in each CSV.
    files: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def pictures(self) -> list[bytes]:
        """PNG whatever the format of the files: it is inert, and needs no fonts."""
        return [figure_bytes(chart.figure, "png") for chart in self.page.figures]


def render(sections: Sequence[Section], template: str = "report.html") -> str:
    environment = Environment(
        loader=PackageLoader("lenstap.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "data_url": lambda png: Markup(f"data:image/png;base64,{base64.b64encode(png).decode()}"),
        "columns": lambda frame: columns_of(frame, rows=_MOST_ROWS, width=_WIDEST_CELL),
        "settings": _settings,
        "framed": lambda section: Markup.escape(render([section], "frame.html")),
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    script = (resources.files("lenstap.report") / "templates/views.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template(template).render(
        sections=sections,
        most_rows=_MOST_ROWS,
        script=Markup(script),
        script_hash=f"sha256-{digest}",
        in_notebook=template == "body.html",
    )


def _settings(manifest: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in manifest.items():
        if isinstance(value, Mapping):
            value = ", ".join(f"{name} {setting}" for name, setting in value.items())
        if value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield key, shortened(text, _WIDEST_SETTING)
