"""Drift studies of several models on the same contexts, lined up by relative depth."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from lenstap.core.errors import InputError
from lenstap.core.result import Result, with_depth
from lenstap.instrument.model.provenance import make_manifest
from lenstap.studies.drift.study import DriftResult

_CURVES = ["identity", "context", "context_adjusted", "context_z_scored"]
_SEPARATIONS = {"separation": "separation", "z_scored": "separation_z_scored"}
_COMPARABLE = {
    "input_hash": "their contexts",
    "pooling": "pooling",
    "bos": "BOS",
    "threshold": "the half-life threshold",
    "baseline_hash": "their baseline",
}
_SCORES = {
    "relatedness": ("spearman", "spearman"),
    "pair_accuracy": ("accuracy", "pair_accuracy"),
    "neighbour_accuracy": ("accuracy", "neighbour_accuracy"),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Result):
    kind = "comparison"
    #: One row for each model.
    models: pd.DataFrame
    #: One row for each model and state, averaged over the words.
    by_depth: pd.DataFrame
    #: Identity and context for each model, word, sense and state.
    senses_by_depth: pd.DataFrame


def compare_models(results: Iterable[DriftResult] | Mapping[str, DriftResult]) -> Comparison:
    """Line up drift studies of several models by `depth`, the share of the blocks passed.

        lt.compare_models([lt.drift(model, "builtin:lead-bank") for model in models])

    A dict gives the models names of your own, such as those of checkpoints.
    """
    listed = list(results.values() if isinstance(results, Mapping) else results)
    if len(listed) < 2 or not all(isinstance(result, DriftResult) for result in listed):
        raise InputError("expected the results of lt.drift on at least two models")
    names = list(map(str, results)) if isinstance(results, Mapping) else _names(listed)
    depths, senses, rows = [], [], []
    for name, result in zip(names, listed, strict=True):
        n_layers = result.manifest["n_layers"]
        keys = ["word", "sense", "state", "site"]
        by_sense = result.identity.groupby(keys, sort=False, dropna=False)[_CURVES].mean()
        senses.append(with_depth(by_sense.reset_index(), name, n_layers))
        depths.append(with_depth(_by_state(result), name, n_layers))
        rows.append({"model": name, "n_layers": n_layers, **_landmarks(result, depths[-1])})
    caveats = [
        f"The models differ in {what}, so the curves are not strictly comparable."
        for key, what in _COMPARABLE.items()
        if len({result.manifest[key] for result in listed}) > 1
    ]
    manifest = make_manifest(None, [result.manifest["input_hash"] for result in listed])
    return Comparison(
        models=pd.DataFrame(rows),
        by_depth=pd.concat(depths, ignore_index=True),
        senses_by_depth=pd.concat(senses, ignore_index=True),
        caveats=tuple(caveats),
        manifest=manifest
        | {"models": names, "marked": all(r.manifest.get("marked", True) for r in listed)},
    )


def _names(results: list[DriftResult]) -> list[str]:
    names = [str(result.manifest["model"]) for result in results]
    return [f"{n} ({i})" if names.count(n) > 1 else n for i, n in enumerate(names, 1)]


def _by_state(result: DriftResult) -> pd.DataFrame:
    by_word = result.identity.groupby(["state", "site", "word"])[_CURVES].mean()
    table = by_word.groupby(["state", "site"]).mean().reset_index()
    cosine = result.separation[result.separation["metric"] == "cosine"]
    for column, name in _SEPARATIONS.items():
        table[name] = cosine.groupby("state")[column].mean().reindex(table["state"]).to_numpy(float)
    for source, (column, name) in _SCORES.items():
        if source in result.tables:
            table[name] = result.tables[source].groupby("state")[column].mean().to_numpy()
    return table


def _landmarks(result: DriftResult, table: pd.DataFrame) -> dict[str, float]:
    def depth_of(values: "pd.Series[float]") -> float:
        return float(table["depth"][values.idxmax()]) if values.notna().any() else float("nan")

    # A half-life that is never reached counts as later than any other.
    half_life = result.summary["half_life"].astype(float).fillna(float("inf")).median()
    half_life = half_life if half_life < float("inf") else float("nan")
    return {
        "half_life": half_life,
        "half_life_depth": min(half_life / result.manifest["n_layers"], 1),
        "lowest_context": table["context"].min(),
        "lowest_context_depth": depth_of(-table["context"]),
        "peak_separation": table["separation"].max(),
        "peak_separation_depth": depth_of(table["separation"]),
    }
