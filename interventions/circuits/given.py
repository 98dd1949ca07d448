"""A circuit that the user already has: a result, a table, or a file of ours or of EAP-IG's."""

import gzip
import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lenstap.core.errors import InputError, first_line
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
    helps = given.helps.ne(False).to_numpy() if "helps" in given else ~(table.score < 0)
    return table.assign(helps=helps)


def require_same_model(config: dict[str, Any], graph: Graph, name: object) -> None:
    for key, ours in graph.exported_config.items():
        if config.get(key, ours) != ours:
            raise InputError(f"{name} is of a model with {key}={config[key]}; this one has {ours}")


def _read(path: Path, graph: Graph, every_scored: bool) -> pd.DataFrame:
    path = path.expanduser()
    path = path / "circuit.json" if path.is_dir() else path
    try:
        if ".csv" in path.suffixes:
            return pd.read_csv(path)
        data = path.read_bytes()
        saved = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)
        config = dict(saved.get("cfg", {}))
        rows = [
            (*name.split("->"), float(edge["score"]), bool(edge["in_graph"]))
            for name, edge in saved["edges"].items()
        ]
        table = pd.DataFrame(rows, columns=[*_ENDS, "score", "inside"])
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is no circuit ({error!r}); expected a CSV table, or JSON with "
            '{"edges": {"input->m0": {"score": 1.0, "in_graph": true}}}'
        ) from error
    require_same_model(config, graph, path)
    ours = {name: graph.receivers[at] for name, at in graph.exported_receivers.items()}
    table["receiver"] = [ours.get(name, name) for name in table.receiver]
    shared = table.groupby(_ENDS, sort=False, dropna=False)
    table = pd.concat([shared.score.sum(skipna=False), shared.inside.mean()], axis=1).reset_index()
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
