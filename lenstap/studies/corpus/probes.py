"""The probes of a corpus study, and the tables that they make."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, cast

import pandas as pd

from lenstap.core.errors import InputError
from lenstap.core.result import Result
from lenstap.probes.anisotropy import Anisotropy, RogueDimensions
from lenstap.probes.baseline import Moments
from lenstap.probes.composite import Together
from lenstap.probes.context import Context, SelfSimilarity
from lenstap.probes.explainable_variance import ExplainableVariance
from lenstap.probes.half_life import MAX_VOCABULARY, HalfLife
from lenstap.probes.identity import Identity
from lenstap.probes.intra_sentence import IntraSentence
from lenstap.probes.norms import Norms
from lenstap.probes.probe import Probe
from lenstap.probes.splitting import WithoutSinks
from lenstap.probes.stacking import Places
from lenstap.probes.tokens import Tokens

_CONTEXTUALITY = ("self_similarity", "intra_sentence", "explainable_variance")
_HALF_LIFE_BY = ("all", "piece", "frequency", "position")
_COMPARABLE = ("input_hash", "length", "concatenate", "max_tokens", "bos", "threshold")
_FEW_TOKENS, _FEW_WORDS = 2000, 30


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CorpusResult(Result):
    """Each table starts with `model`. `depth` is the share of the blocks passed.

    `sinks` is "included" or "excluded". The last four tables are None without embeddings.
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


class Survey(Moments, stackable=True):
    """The first pass: corpus statistics, and whether identity can be measured."""

    has_embeddings = True

    def observe(self, state: Places, tokens: Tokens) -> None:
        embedding = tokens.batch.embedding
        self.has_embeddings &= (
            embedding is not None and embedding.shape[-1] == tokens.hidden.shape[-1]
        )
        super().observe(state, tokens)


def corpus_probes(survey: Survey, tokenizer: Any, *, threshold: float, seed: int) -> Together:
    baseline = survey.baseline()
    both_ways: dict[str, Probe] = {
        "rogue_dimensions": RogueDimensions(),
        "self_similarity": SelfSimilarity(seed=seed),
        "intra_sentence": IntraSentence(),
        "explainable_variance": ExplainableVariance(seed=seed),
    }
    once: dict[str, Probe] = {"anisotropy": Anisotropy(), "norms": Norms()}
    if survey.has_embeddings:
        both_ways["identity"] = Identity()
        once["context"] = WithoutSinks(Context(baseline=baseline, seed=seed))
        for by in _HALF_LIFE_BY:
            if by != "piece" or tokenizer is not None:
                once[f"half_life_{by}"] = HalfLife(
                    threshold=threshold,
                    by=None if by == "all" else by,
                    tokenizer=tokenizer,
                    max_vocabulary=MAX_VOCABULARY if tokenizer is None else len(tokenizer),
                )
    narrowed = {f"{name}_without_sinks": WithoutSinks(p) for name, p in both_ways.items()}
    return Together(once | both_ways | narrowed)


def corpus_result(
    probes: Together, tokenizer: Any, manifest: dict[str, Any], caveats: list[str]
) -> CorpusResult:
    model = probes.source.name
    tables = {
        "anisotropy": probes.part("anisotropy").compute(),
        "rogue_dimensions": _both_ways(probes, "rogue_dimensions"),
        "norms": probes.part("norms").compute(),
        "contextuality": pd.concat([_contextuality(probes, name) for name in _CONTEXTUALITY]),
    }
    if "identity" in probes.parts:
        context = cast(Context, cast(WithoutSinks, probes.part("context")).probe)
        words = context.summary(threshold=manifest["threshold"])
        if tokenizer is not None:
            words.insert(1, "token", [tokenizer.decode([int(i)]) for i in words["token_id"]])
        tables |= {
            "identity": _both_ways(probes, "identity"),
            "context": context.compute(),
            "words": words,
            "half_life": pd.concat(_half_lives(probes)),
        }
    else:
        caveats.append(f"{model} gave no embeddings of its states' width, so identity is left out.")
    if tokenizer is None:
        caveats.append(f"No tokenizer was at hand for {model}, so word pieces are left out.")

    if (broken := probes.first_state_not_finite) is not None:
        caveats.append(
            f"State {broken} of {model} holds NaN or infinity. Such tokens are left out of that "
            "state and of the half-lives. If the model ran in half precision, use float32."
        )

    n_tokens = int(tables["norms"]["n"].max())
    n_words = tables["contextuality"].query("measure == 'self_similarity'")["n"]
    if n_tokens < _FEW_TOKENS:
        caveats.append(f"The corpus has only {n_tokens:,} tokens, so every figure is rough.")
    if n_words.empty or n_words.min() < _FEW_WORDS:
        caveats.append(f"Fewer than {_FEW_WORDS} sampled words occur in five or more sequences.")
    own = ("n_layers", "revision", "dtype", "bos", "length")
    about = {key: manifest[key] for key in own if key in manifest} | {"n_tokens": n_tokens}
    labelled: dict[str, Any] = {name: _labelled(t, probes) for name, t in tables.items()}
    manifest = manifest | {"models": {model: about}}
    return CorpusResult(**labelled, manifest=manifest, caveats=tuple(caveats))


def _both_ways(probes: Together, name: str) -> pd.DataFrame:
    parts = {"included": name, "excluded": f"{name}_without_sinks"}
    return pd.concat(probes.part(key).compute().assign(sinks=sinks) for sinks, key in parts.items())


def _contextuality(probes: Together, name: str) -> pd.DataFrame:
    names = {name: "value", "n_words": "n", "n_sequences": "n"}
    table = _both_ways(probes, name).rename(columns=names).assign(measure=name)
    columns = ["state", "site", "measure", "sinks", "value", "minus_baseline", "n"]
    return table[columns].astype({"state": int, "value": float, "minus_baseline": float, "n": int})


def _half_lives(probes: Together) -> Iterable[pd.DataFrame]:
    for by in _HALF_LIFE_BY:
        if f"half_life_{by}" in probes.parts:
            table = probes.part(f"half_life_{by}").compute()
            group = "all" if by == "all" else table[by].astype(str)
            yield table.assign(by=by, group=group)[["by", "group", "state", "site", "share", "n"]]


def _labelled(table: pd.DataFrame, probes: Together) -> pd.DataFrame:
    table = table.reset_index(drop=True)
    if "state" in table:
        n_layers = probes.source.n_layers
        depth = table["state"].astype(float).clip(upper=n_layers) / n_layers
        table.insert(list(table).index("site") + 1, "depth", depth)
    table.insert(0, "model", probes.source.name)
    return table
