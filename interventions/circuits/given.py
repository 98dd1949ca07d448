"""A circuit that the user already has: a result, a table, or a file of ours or of EAP-IG's."""

import gzip
import io
import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lenstap.core.errors import InputError, first_line
from lenstap.core.statistics import Array
from lenstap.interventions.circuits.graph import Graph

_ENDS = ["sender", "receiver"]


def given_edges(given: Any, graph: Graph, *, every_scored: bool) -> pd.DataFrame:
    """A table of `sender`, `receiver`, `score` and `helps`.

    A file's edges are those of its circuit or, with `every_scored`, all that it lists.
    """
    if isinstance(given, str | os.PathLike):
        given = _read(Path(given), graph, every_scored)
    if not isinstance(given, pd.DataFrame):
        raise InputError(
            "edges must be a circuit's result, a table of edges, or the path of a JSON or CSV "
            f"file; got {type(given).__name__}"
        )
    if missing := [end for end in _ENDS if end not in given]:
        raise InputError(f"the table of edges has no column {missing[0]!r}")
    if "in_graph" in given and not every_scored:
        given = given[_flags(given.in_graph)]
    table = given[_ENDS].reset_index(drop=True)
    if table.duplicated().any():
        raise InputError(
            f"edges lists {'->'.join(map(str, table[table.duplicated()].iloc[0]))} twice"
        )
    score = given.get("score", given.get("effect", pd.Series(np.nan, index=given.index)))
    try:
        table["score"] = score.to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"the edges' scores must be numbers: {first_line(error)}") from None
    if every_scored and not np.isfinite(table.score).all():
        raise InputError("sizes takes edges by their score, and not every edge has a finite one")
    if every_scored and not table.score.any():
        raise InputError("sizes takes edges by their score, and every score is 0")
    return table.assign(helps=_helps(given, table.score.to_numpy()))


def _flags(column: "pd.Series[Any]") -> NDArray[np.bool_]:
    if others := [value for value in column.tolist() if value is pd.NA or value not in (0, 1)]:
        raise InputError(f"the edges' {column.name} must be true or false; got {others[0]!r}")
    return np.asarray(column, dtype=bool)


def _helps(given: pd.DataFrame, score: Array) -> NDArray[np.bool_]:
    """Whether each edge helps. Only in EAP-IG's convention does a positive score say so."""
    if "helps" in given:
        return _flags(given.helps.astype(object).where(given.helps.notna(), True))
    if "score" in given or "recovery" not in given:
        # Early results had no `helps`, and their scores were of corrupting an edge.
        return ~(score > 0 if "estimate" in given else score < 0)
    # From lt.edges, where recovery is effect / gap, plus 1 if the edges were noised.
    recovery = pd.to_numeric(given.recovery, errors="coerce").to_numpy(dtype=float)
    known = np.isfinite(recovery * score)
    if len(np.unique(score[known])) > 1:
        noised = np.polyfit(score[known], recovery[known], 1)[1] > 0.5
    else:
        noised = given.attrs.get("direction") == "noise"
    return ~np.asarray(recovery > 1 if noised else recovery < 0, dtype=bool)


def require_same_model(config: dict[str, Any], graph: Graph, name: object) -> None:
    for key, ours in graph.exported_config.items():
        if config.get(key, ours) != ours:
            raise InputError(f"{name} is of a model with {key}={config[key]}; this one has {ours}")


def _read(path: Path, graph: Graph, every_scored: bool) -> pd.DataFrame:
    path = path.expanduser()
    path = path / "circuit.json" if path.is_dir() else path
    try:
        data, suffixes = path.read_bytes(), {suffix.lower() for suffix in path.suffixes}
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode(json.detect_encoding(data), errors="replace")
        if suffixes & {".csv", ".tsv"}:
            # Where a spreadsheet parts cells by semicolons, its decimal mark is a comma.
            mark = max(",;\t", key=text.partition("\n")[0].count)
            return pd.read_csv(io.StringIO(text), sep=mark, decimal="." if mark == "," else ",")
        saved = json.loads(text)
        config = dict(saved.get("cfg", {}))
        rows = [
            (*name.split("->"), float(edge["score"]), edge["in_graph"])
            for name, edge in saved["edges"].items()
        ]
        table = pd.DataFrame(rows, columns=[*_ENDS, "score", "in_graph"])
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is no circuit ({error!r}); expected a CSV table, or JSON with "
            '{"edges": {"input->m0": {"score": 1.0, "in_graph": true}}}'
        ) from error
    require_same_model(config, graph, path)
    table["inside"] = _flags(table.in_graph)
    ours = {name: graph.receivers[at] for name, at in graph.exported_receivers.items()}
    table["receiver"] = [ours.get(name, name) for name in table.receiver]
    shared = table.groupby(_ENDS, sort=False, dropna=False)
    score = shared.score.sum().where(shared.score.count() == shared.size())
    table = pd.concat([score, shared.inside.mean()], axis=1).reset_index()
    if every_scored:
        return table
    if len(torn := table[table.inside % 1 > 0]):
        raise InputError(
            f"{path} has the edge from {torn.sender.iloc[0]} into KV head {torn.receiver.iloc[0]} "
            "for only some of the heads that share it; give sizes, to take edges by their score"
        )
    if not table.inside.any() and table.score.any():
        raise InputError(f"{path} has no edge in its circuit; give sizes, to take edges by score")
    return table[table.inside == 1]
