"""`lt.compare`: how the states of checkpoints differ on the same tokens, and what each uses."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, warn
from lenstap.core.result import Result, digest
from lenstap.instrument.model.running import cpu_by_default
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.store.run import Run
from lenstap.instrument.text.encoding import spell
from lenstap.instrument.watch.watch import resolve_states
from lenstap.interventions.causal.estimates import jackknife_interval
from lenstap.studies.builtin import load_contexts
from lenstap.studies.causal.result import CausalResult
from lenstap.studies.causal.study import causal
from lenstap.studies.compare.similarity import Similarity
from lenstap.studies.compare.streams import LiveBase, Rows, StoredBase, Streams

_SUMS_MB = 2048


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompareResult(Result):
    kind = "compare"
    similarity: pd.DataFrame
    #: At each state, the tokens with the lowest mean cosine.
    moved: pd.DataFrame
    #: With contexts: the causal test's `sense` effect in both, and the difference.
    use: pd.DataFrame | None = None


@cpu_by_default()
def compare(
    base: Any,
    others: Any,
    texts: Any = None,
    *,
    contexts: Any = None,
    test: Mapping[str, Any] | None = None,
    states: Iterable[int] | None = None,
    skip_first: bool = False,
    length: int | None = None,
    max_tokens: int | None = None,
    tokenizer: Any = None,
    bos: bool | None = None,
    memory_mb: float | None = None,
    progress: bool = False,
) -> CompareResult:
    """Hold checkpoints against a base, state by state, on the same tokens.

        lt.compare(base, tuned, "valid.txt").similarity
        lt.compare(lt.load("runs/before"), lt.load("runs/after")).moved

    Args:
        base: A model, a model's folder or name, or a stored run.
        others: One of the same kind, a list of them, or a dict of them by name. Folders, and
            functions that return a model, are loaded one at a time.
        texts: A file or a list. Stored runs have their own; by default, those of `contexts`.
        contexts: Also run `lt.causal` on each model, under one readout.
        test: Arguments for `lt.causal`, such as {"contrast": ...}.
        states: Only these, in the causal test too. By default, all that every checkpoint has.
        skip_first: Leave out each sequence's first token, whose huge norm can swamp CKA and rank.
        length: The longest sequence; a longer text goes on in the next. 256 by default.
        memory_mb: For the sums, 2048 by default. States that do not fit take further passes.
    """
    if memory_mb is not None and not memory_mb > 0:
        raise InputError(f"memory_mb must be positive; got {memory_mb!r}")
    if test is not None and contexts is None:
        raise InputError("test holds options of the causal test, which needs contexts")
    named, rows = _named(others), Rows(length, max_tokens, bos)
    if any(isinstance(other, Run) != isinstance(base, Run) for other in named.values()):
        raise InputError("compare models with models, or stored runs with stored runs")
    first: StoredBase | LiveBase
    if isinstance(base, Run):
        if texts is not None or contexts is not None or rows != Rows():
            raise InputError("stored runs take no texts, contexts, length, max_tokens or bos")
        first = StoredBase(base, named.values(), tokenizer)
    else:
        if contexts is not None:
            how = {k: v for k, v in (test or {}).items() if k in ("columns", "skip_bad_rows")}
            contexts = load_contexts(contexts, **how)
            texts = list(dict.fromkeys(one.text for one in contexts)) if texts is None else texts
        first = LiveBase(base, texts, rows, tokenizer)
    wanted = first.states if states is None else resolve_states(states, first.n_layers + 2)
    scope = _Scope(wanted, skip_first, (memory_mb or _SUMS_MB) * 2**20, progress)
    options = {"tokenizer": first.tokenizer, "bos": bos, "states": wanted, "progress": progress}

    def run_test(model: Any) -> CausalResult:
        return causal(model, contexts, **options | dict(test or {}))

    parts, caveats, before, twins = [], [], None, _Twins(first.weights, first.n_layers + 1)
    for name, given in named.items():
        streams = first.against(given)
        if contexts is not None and isinstance(first, LiveBase) and before is None:
            before = _with_shared_readout(run_test(first.anatomy))
        tables, differs, notes = _measure(streams, scope, name)
        caveats += [*twins.caveats(name, streams.weights, tables["similarity"], differs), *notes]
        if before is not None:
            after = run_test(streams.other)
            tables["use"] = _difference_in_use(before, after)
            caveats += _attributed(before.caveats, after.caveats, name)
        parts.append(tables)
        del streams  # Before the next checkpoint loads.

    joined = _joined(dict(zip(named, parts, strict=True)), first)
    manifest = first.manifest() | {"checkpoints": list(named), "skip_first": skip_first}
    if before is not None:
        settings = {key: value for key, value in before.manifest.items() if key not in manifest}
        both = digest([manifest["input_hash"], before.manifest["input_hash"]])
        manifest |= {"test": settings, "seed": before.manifest["seed"], "input_hash": both}
    return CompareResult(**joined, manifest=manifest, caveats=tuple(dict.fromkeys(caveats)))


@dataclass(frozen=True)
class _Scope:
    states: Sequence[int]
    skip_first: bool
    budget_bytes: float
    progress: bool


class _Twins:
    """Finds checkpoints that are one and the same, as when a model was kept without a copy."""

    def __init__(self, base_weights: str | None, last_state: int) -> None:
        self._names, self._last_state = {base_weights: "the base"}, last_state

    def caveats(
        self, name: str, weights: str | None, similarity: pd.DataFrame, differs: bool
    ) -> Iterator[str]:
        # Stored runs have no weights, but two that differ do not share every digit of a table.
        key = weights or similarity.to_csv()
        if key in self._names:
            twin = f"{'weights' if weights else 'states'} as {self._names[key]}"
        elif not differs and (not weights or self._last_state in set(similarity.state)):
            twin = "states, bit for bit, as the base"  # Early states alone may just be frozen.
        else:
            self._names[key] = name
            return
        warn(caveat := f"{name} has the same {twin}. Was one saved or copied at the wrong time?")
        yield caveat


def _named(others: Any) -> dict[str, Any]:
    if isinstance(others, Mapping):
        named = {str(name): other for name, other in others.items()}
    else:
        listed = list(others) if isinstance(others, list | tuple) else [others]
        paths = [other.path.name if isinstance(other, Run) else other for other in listed]
        names = [str(path) if isinstance(path, str | os.PathLike) else "" for path in paths]
        if "" in names or len(set(names)) < len(names):
            names = [f"checkpoint {number}" for number in range(1, len(listed) + 1)]
        named = dict(zip(names, listed, strict=True))
    if not named:
        raise InputError("there is no checkpoint to hold against the base")
    return named


def _joined(
    parts: dict[str, dict[str, pd.DataFrame]], base: StoredBase | LiveBase
) -> dict[str, pd.DataFrame]:
    tables = {
        table: pd.concat({name: part[table] for name, part in parts.items()}, names=["checkpoint"])
        .reset_index("checkpoint")
        .reset_index(drop=True)
        for table in next(iter(parts.values()))
    }
    similarity, moved, sites = tables["similarity"], tables["moved"], state_sites(base.n_layers)
    similarity.insert(2, "site", [sites[state] for state in similarity.state])
    ids = moved.token_id
    moved.insert(2, "token", spell(base.tokenizer, ids) if base.tokenizer else ids.astype(str))
    return tables


def _measure(
    streams: Streams, scope: _Scope, name: str
) -> tuple[dict[str, pd.DataFrame], bool, list[str]]:
    """One checkpoint's tables, whether any state differs from the base's, and caveats."""
    similarity, moved, differ, first_share = [], [], False, 0.0
    for state, sums in _sums(streams, scope, name):
        similarity.append({"state": state, **sums.measures(), "n": sums.n_tokens})
        moved += [{"state": state} | row for row in sums.moved()]
        differ, first_share = differ or sums.differ, max(first_share, sums.first_token_share)
    tables = {
        "similarity": pd.DataFrame(similarity),
        "moved": pd.DataFrame(moved, columns=["state", "token_id", "n", "cosine"]),
    }
    caveats = []
    if tables["similarity"].cosine.isna().any():
        caveats.append(f"Some states of {name} or the base are not finite. Use float32.")
        warn(caveats[-1])
    if first_share > 0.5:
        caveats.append(
            "The texts' first tokens hold most of the variance at some states, and so set CKA and "
            "effective rank there. skip_first (--skip-first) leaves them out."
        )
    return tables, differ, caveats


def _sums(streams: Streams, scope: _Scope, name: str) -> Iterator[tuple[int, Similarity]]:
    """Each state's sums, in as many passes as the budget asks for."""
    at_once = max(1, int(scope.budget_bytes / Similarity.bytes_held(streams.width, streams.n_ids)))
    for start in range(0, len(scope.states), at_once):
        states, sums = scope.states[start : start + at_once], dict[int, Similarity]()
        for batch in tqdm(streams.read(states), name, disable=not scope.progress, leave=False):
            kept = (batch.position >= scope.skip_first).nonzero()[:, 0]
            for state, a, b in zip(states, batch.a, batch.b, strict=True) if len(kept) else ():
                if state not in sums:
                    sums[state] = Similarity(streams.width, streams.n_ids, a.device)
                rows, *tokens = (
                    to_device(values, a.device)
                    for values in (kept, batch.token_id[kept], batch.position[kept])
                )
                sums[state].add(a[rows], b.to(a.device)[rows], *tokens)
        if not sums:
            raise InputError("no token is left to compare")
        yield from ((state, sums.pop(state)) for state in states)


def _with_shared_readout(result: CausalResult) -> CausalResult:
    if (result.verdicts.readout_source == "model").any():
        raise InputError(
            "these contexts give no readout that the checkpoints could share; add an answer "
            'column or text after the word, or pass test={"contrast": ...} (--contrast)'
        )
    return result


def _attributed(before: Sequence[str], after: Sequence[str], name: str) -> Iterator[str]:
    """The causal test's caveats. One that holds for a single model says for which."""
    yield from (one if one in after else f"In the base: {one}" for one in before)
    yield from (f"In {name}: {one}" for one in after if one not in before)


def _difference_in_use(before: CausalResult, after: CausalResult) -> pd.DataFrame:
    """Both tests leave out the same sets in turn, so their jackknives pair up."""
    keys, shown = ["word", "state"], ["verdict", "separation", "gap", "effect"]
    table = before.verdicts[[*keys, "readout_source", "by_construction", *shown]].merge(
        after.verdicts[[*keys, *shown]], on=keys, suffixes=("_a", "_b")
    )
    a, b = (r.replicates.set_index([*keys, "left_out"]).effect for r in (before, after))
    difference, replicates = table.effect_b - table.effect_a, (b - a).sort_index()
    bounds = [
        jackknife_interval(value, replicates.loc[word, state].to_numpy())
        for word, state, value in zip(table.word, table.state, difference, strict=True)
    ]
    return table.assign(difference=difference).join(pd.DataFrame(bounds, columns=["low", "high"]))
