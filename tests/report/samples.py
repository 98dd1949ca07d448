"""Small results, and text that tries to be more than text."""

from dataclasses import dataclass

import pandas as pd

import lenstap as lt
from lenstap.core.result import Result
from lenstap.instrument.model.provenance import make_manifest

SCRIPT = "<script>document.title='owned'</script>"
HOSTILE = [
    SCRIPT,
    '"><img src=x onerror=alert(1)>',
    "{{ 7 * 7 }} &amp;",
    r"$\frac{$ and $x$",
    "=HYPERLINK(1)",
    "../../up",
    "\x1b]0;title\x07\x1b[2J",
    "_光\U0010fffd\u202e",
]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Numbers(Result):
    kind = "numbers"
    values: pd.DataFrame


def numbers(value=1.0, **settings):
    manifest = make_manifest(None, value, model="tiny", **settings)
    return Numbers(values=pd.DataFrame({"x": [value]}), manifest=manifest, caveats=("Mind it.",))


def hostile_decisions():
    rows = [
        {"system": system, "id": text, "label": text, "prediction": answer, "confidence": 0.7}
        for system in (HOSTILE[0], HOSTILE[3] + HOSTILE[6])
        for text, answer in zip(HOSTILE, [*HOSTILE[:-1], HOSTILE[1] + " so"], strict=True)
    ]
    return lt.score_decisions(rows)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
