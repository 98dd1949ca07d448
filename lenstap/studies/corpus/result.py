"""The tables of a corpus study."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, cast

import pandas as pd

from lenstap.core.errors import InputError
from lenstap.core.result import Result, with_depth
from lenstap.instrument.text.encoding import spell
from lenstap.probes.composite import Together
from lenstap.probes.context import Context, summarise_words
from lenstap.probes.splitting import WithoutSinks
from lenstap.studies.corpus.probes import HALF_LIFE_BY
from lenstap.studies.sources import LiveSource, StoredSource

_CONTEXTUALITY = ("self_similarity", "intra_sentence", "explainable_variance")
_COMPARABLE = ("input_hash", "length", "concatenate", "max_tokens", "bos", "threshold")
_FEW_TOKENS, _FEW_WORDS = 2000, 30


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CorpusResult(Result):
    """Each table starts with `model`. `depth` is the share of the blocks passed.

    `sinks` is "included" or "excluded". Without embeddings, `identity` to `half_life` are None.
    """

    kind = "corpus"
    anisotropy: pd.DataFrame
    rogue_dimensions: pd.DataFrame
    norms: pd.DataFrame
    #: Self-similarity, intra-sentence similarity and explainable variance, by `measure`.
    contextuality: pd.DataFrame
    identity: pd.DataFrame | None = None
    #: Context, raw, adjusted and z-scored, without sinks.
    context: pd.DataFrame | None = None
    #: Half-life, context dominance layer and phases of each sampled word.
    words: pd.DataFrame | None = None
    #: The distribution for each `group` of each breakdown, which `by` names.
    half_life: pd.DataFrame | None = None
    #: With `rotation=True`: the share of held-out tokens that each map finds from their states.
    rotation: pd.DataFrame | None = None

    @classmethod
    def join(cls, results: Iterable[Self]) -> Self:
        """Several models side by side."""
        listed = list(results)
        if not listed:
            raise InputError("there are no results to join")
        if len(listed) == 1:
            return listed[0]
        parts: dict[str, list[pd.DataFrame]] = {}
        models: dict[str, Any] = {}
        for result in listed:
            names = {}
            for name, about in result.manifest["models"].items():
                names[name] = name if name not in models else f"{name} ({len(models) + 1})"
                models[names[name]] = about
            for name, table in result.tables.items():
                parts.setdefault(name, []).append(table.assign(model=table["model"].map(names)))
        tables: dict[str, Any] = {n: pd.concat(p, ignore_index=True) for n, p in parts.items()}
        first = listed[0].manifest
        shared = {k: v for k, v in first.items() if all(r.manifest.get(k) == v for r in listed)}
        caveats = dict.fromkeys(caveat for result in listed for caveat in result.caveats)
        if unlike := [key for key in _COMPARABLE if key in first and key not in shared]:
            caveats[f"The models differ in {', '.join(unlike)}, so compare them with care."] = None
        manifest = shared | {"model": ", ".join(models), "models": models}
        return cls(**tables, manifest=manifest, caveats=tuple(caveats))


class ProbeTables:
    """What each probe has measured, pass after pass."""

    def __init__(self) -> None:
        self._tables: dict[str, list[pd.DataFrame]] = {}

    def add(self, finished: Iterable[Together]) -> None:
        for name, probe in (item for probes in finished for item in probes.named().items()):
            self._tables.setdefault(name, []).append(probe.compute())
            if name == "context":
                context = cast(Context, cast(WithoutSinks, probe).probe)
                self._tables.setdefault("by_token", []).append(context.by_token())

    def __contains__(self, name: str) -> bool:
        return name in self._tables

    def __getitem__(self, name: str) -> pd.DataFrame:
        tables = self._tables[name]
        return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def corpus_result(
    source: LiveSource | StoredSource,
    manifest: dict[str, Any],
    measured: ProbeTables,
    rotation: pd.DataFrame | None,
) -> CorpusResult:
    tables = _tables(measured, source.tokenizer, len(source.states), manifest["threshold"])
    tables |= {} if rotation is None else {"rotation": rotation}
    caveats = list(_caveats(tables, manifest["model"], source))
    own = ("n_layers", "revision", "dtype", "bos", "length")
    about = {key: manifest[key] for key in own if key in manifest}
    about["n_tokens"] = int(tables["norms"]["n"].max())
    model = manifest["model"], manifest["n_layers"]
    labelled: dict[str, Any] = {name: with_depth(t, *model) for name, t in tables.items()}
    manifest = manifest | {"models": {manifest["model"]: about}}
    return CorpusResult(**labelled, manifest=manifest, caveats=tuple(caveats))


def _tables(
    measured: ProbeTables, tokenizer: Any, n_states: int, threshold: float
) -> dict[str, pd.DataFrame]:
    tables = {
        "anisotropy": measured["anisotropy"],
        "rogue_dimensions": _both_ways(measured, "rogue_dimensions"),
        "norms": measured["norms"],
        "contextuality": pd.concat([_contextuality(measured, name) for name in _CONTEXTUALITY]),
    }
    if "identity" not in measured:
        return tables
    words = summarise_words(measured["by_token"], n_states, threshold)
    if tokenizer is not None:
        words.insert(1, "token", spell(tokenizer, words["token_id"].tolist()))
    return tables | {
        "identity": _both_ways(measured, "identity"),
        "context": measured["context"],
        "words": words,
        "half_life": pd.concat(_half_lives(measured)),
    }


def _caveats(
    tables: dict[str, pd.DataFrame], model: str, source: LiveSource | StoredSource
) -> Iterator[str]:
    if isinstance(source, LiveSource):
        yield from source.caveats()
    elif len(source.states) < source.n_layers + 2:
        yield "The run holds only some states, so a half-life is the first among those."
    if "rotation" in tables and (fitted := tables["rotation"].n_fitted.max()) < 5 * source.d_model:
        yield (
            f"The maps of {model} were fitted on {fitted:,} tokens, which is few for a width of "
            f"{source.d_model:,}, so they find fewer tokens than they could."
        )
    if "identity" not in tables:
        yield f"{model} gave no embeddings of its states' width, so identity is left out."
    if source.tokenizer is None:
        yield f"No tokenizer was at hand for {model}, so word pieces are left out."
    counted = tables["norms"].set_index("state")["n"]
    if broken := [state for state in source.states if counted.get(state, 0) < source.n_tokens]:
        yield (
            f"State {broken[0]} of {model} holds NaN or infinity. Such tokens are left out of that "
            "state and of the half-lives. If the model ran in half precision, use float32."
        )
    if counted.max() < _FEW_TOKENS:
        yield f"The corpus has only {counted.max():,} tokens, so every figure is rough."
    n_words = tables["contextuality"].query("measure == 'self_similarity'")["n"]
    if n_words.empty or n_words.min() < _FEW_WORDS:
        yield f"Fewer than {_FEW_WORDS} sampled words occur in five or more sequences."


def _both_ways(measured: ProbeTables, name: str) -> pd.DataFrame:
    parts = {"included": name, "excluded": f"{name}_without_sinks"}
    return pd.concat(measured[key].assign(sinks=sinks) for sinks, key in parts.items())


def _contextuality(measured: ProbeTables, name: str) -> pd.DataFrame:
    names = {name: "value", "n_words": "n", "n_sequences": "n"}
    table = _both_ways(measured, name).rename(columns=names).assign(measure=name)
    columns = ["state", "site", "measure", "sinks", "value", "minus_baseline", "n"]
    return table[columns].astype({"state": int, "value": float, "minus_baseline": float, "n": int})


def _half_lives(measured: ProbeTables) -> Iterable[pd.DataFrame]:
    for by in HALF_LIFE_BY:
        if f"half_life_{by}" in measured:
            table = measured[f"half_life_{by}"]
            group = "all" if by == "all" else table[by].astype(str)
            yield table.assign(by=by, group=group)[["by", "group", "state", "site", "share", "n"]]
