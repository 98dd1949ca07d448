"""`lt.compare`: how the states of checkpoints differ on the same tokens, and what each uses."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import pandas as pd
from tqdm.auto import tqdm

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, warn
from lenstap.core.result import Result, digest
from lenstap.core.statistics import jackknife_interval
from lenstap.instrument.model.provenance import fingerprint
from lenstap.instrument.model.running import entry_point
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.store.run import Run
from lenstap.instrument.text.encoding import spell
from lenstap.instrument.watch.watch import resolve_states
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.readers.contexts import Contexts
from lenstap.readers.corpus import Corpus, as_corpus
from lenstap.studies.builtin import read_contexts
from lenstap.studies.causal.result import CausalResult
from lenstap.studies.causal.study import causal
from lenstap.studies.compare.output import OutputChange
from lenstap.studies.compare.pairing import check_runs, live_partner, loaded, side_by_side
from lenstap.studies.compare.similarity import Similarity
from lenstap.studies.sources import LiveSource, StoredSource

_DEFAULT_MEMORY_MB = 2048
#: The share of the budget that logits may take.
_FOR_LOGITS = 1 / 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompareResult(Result):
    kind = "compare"
    similarity: pd.DataFrame
    #: At each state, the tokens with the lowest mean cosine.
    moved: pd.DataFrame
    #: Each model's next-token loss, the change in it, and their KL. None for stored runs.
    output: pd.DataFrame | None = None
    #: With contexts: the causal test's `sense` effect in both, and the difference.
    use: pd.DataFrame | None = None


@execution_options("memory_mb", "progress")
@entry_point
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
    **options: Unpack[ExecutionOptions],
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
        memory_mb: For sums and logits, 2048 by default. States that do not fit take more passes.
    """
    how, named = Execution(**options), _named(others)
    if test is not None and contexts is None:
        raise InputError("test holds options of the causal test, which needs contexts")
    if any(isinstance(other, Run) != isinstance(base, Run) for other in named.values()):
        raise InputError("compare models with models, or stored runs with stored runs")
    first: LiveSource | StoredSource
    caveats: list[str] = []
    if isinstance(base, Run):
        if any(given is not None for given in (texts, contexts, length, max_tokens, bos)):
            raise InputError("stored runs take no texts, contexts, length, max_tokens or bos")
        first = StoredSource(base, tokenizer)
        named = {name: StoredSource(run, first.tokenizer) for name, run in named.items()}
        shared = _shared_states(first, named.values())
        caveats += [caveat for run in named.values() for caveat in check_runs(first, run)]
    else:
        if contexts is not None:
            reading = {k: v for k, v in (test or {}).items() if k in ("columns", "skip_bad_rows")}
            contexts = read_contexts(contexts, **reading)
            texts = _texts_of(contexts) if texts is None else texts
        if texts is None:
            raise InputError("give texts, as a path or a list, on which to compare the models")
        read = as_corpus(texts)
        first = LiveSource.of(
            loaded(base), read, tokenizer, length=length, max_tokens=max_tokens, bos=bos
        )
        shared, caveats = list(first.states), list(first.caveats())
    wanted = shared if states is None else resolve_states(states, first.n_layers + 2)
    causal_options = {"tokenizer": first.tokenizer, "bos": bos, "states": wanted, "placebos": False}
    causal_options |= {"progress": how.progress, **(test or {})}

    parts, before, twins = [], None, _Twins(first)
    for name, given in named.items():
        other = live_partner(first, given) if isinstance(first, LiveSource) else given
        if contexts is not None and isinstance(first, LiveSource) and before is None:
            before = _with_shared_readout(causal(first.anatomy, contexts, **causal_options))
        tables, differs, notes = _measure(first, other, name, wanted, skip_first, how)
        caveats += [*twins.caveats(name, other, tables["similarity"], differs), *notes]
        if before is not None:
            after = causal(other.anatomy, contexts, **causal_options)
            tables["use"] = _difference_in_use(before, after)
            caveats += _attributed(before.caveats, after.caveats, name)
        parts.append(tables)
        del other  # Before the next checkpoint loads.

    joined = _joined(dict(zip(named, parts, strict=True)), first)
    manifest = first.manifest() | {"checkpoints": list(named), "skip_first": skip_first}
    if before is not None:
        settings = {key: value for key, value in before.manifest.items() if key not in manifest}
        both = digest([manifest["input_hash"], before.manifest["input_hash"]])
        manifest |= {"test": settings, "seed": before.manifest["seed"], "input_hash": both}
    return CompareResult(**joined, manifest=manifest, caveats=tuple(dict.fromkeys(caveats)))


def _texts_of(contexts: Contexts) -> Corpus:
    """Each different context once, in the form that the model gets: a chat stays a chat."""
    different = {
        one.chat.turns if one.chat else one.text: (
            one.chat.in_parts() if one.chat else one.inputs or one.text
        )
        for one in contexts
    }
    try:
        return as_corpus(list(different.values()))
    except InputError as error:
        raise InputError(
            f"the states cannot be compared on these contexts, so give texts too: {error}"
        ) from None


class _Twins:
    """Finds checkpoints that are one and the same, as when a model was kept without a copy."""

    def __init__(self, base: LiveSource | StoredSource) -> None:
        self._names, self._last_state = {_weights(base): "the base"}, base.n_layers + 1

    def caveats(
        self, name: str, source: LiveSource | StoredSource, similarity: pd.DataFrame, differs: bool
    ) -> Iterator[str]:
        # Stored runs have no weights, but two that differ do not share every digit of a table.
        weights = _weights(source)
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


def _weights(source: LiveSource | StoredSource) -> str | None:
    return fingerprint(source.anatomy) if isinstance(source, LiveSource) else None


def _shared_states(base: StoredSource, others: Iterable[StoredSource]) -> list[int]:
    states = list(base.states)
    for other in others:
        if not (states := [state for state in states if state in other.states]):
            raise InputError(f"{other.name} shares no state with the runs before it")
    return states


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
    parts: dict[str, dict[str, pd.DataFrame]], base: LiveSource | StoredSource
) -> dict[str, pd.DataFrame]:
    tables = {}
    for table in dict.fromkeys(table for part in parts.values() for table in part):
        pieces = {name: part[table] for name, part in parts.items() if table in part}
        whole = pd.concat(pieces, names=["checkpoint"])
        tables[table] = whole.reset_index("checkpoint").reset_index(drop=True)
    similarity, moved, sites = tables["similarity"], tables["moved"], state_sites(base.n_layers)
    similarity.insert(2, "site", [sites[state] for state in similarity.state])
    ids = moved.token_id
    moved.insert(2, "token", spell(base.tokenizer, ids) if base.tokenizer else ids.astype(str))
    return tables


def _measure(
    base: LiveSource | StoredSource,
    other: LiveSource | StoredSource,
    name: str,
    states: Sequence[int],
    skip_first: bool,
    how: Execution,
) -> tuple[dict[str, pd.DataFrame], bool, list[str]]:
    """One checkpoint's tables, whether any state differs from the base's, and caveats."""
    budget, output, caveats = how.memory_bytes(_DEFAULT_MEMORY_MB), None, []
    if isinstance(base, LiveSource) and isinstance(other, LiveSource):
        try:
            output = OutputChange(base.anatomy, other.anatomy, int(_FOR_LOGITS * budget))
        except InputError as error:
            caveats.append(f"The loss and KL of {name} are left out: {error}.")
    held = Similarity.bytes_held(base.d_model, base.n_ids)
    at_once = max(1, int((1 - _FOR_LOGITS) * budget / held))
    similarity, moved, differ, first_share = [], [], False, 0.0
    for start in range(0, len(states), at_once):
        sums = dict[int, Similarity]()
        group, reads_output = states[start : start + at_once], output and start == 0
        read = sorted({*group, base.n_layers + 1}) if reads_output else group
        for a, b in tqdm(
            side_by_side(base, other, read), name, disable=not how.progress, leave=False
        ):
            if output and reads_output:
                output.add(a, b)
            kept = (a.position >= skip_first).nonzero()[:, 0]
            for state in group if len(kept) else ():
                device = a.states[state].device
                if state not in sums:
                    sums[state] = Similarity(base.d_model, base.n_ids, device)
                rows, *tokens = (
                    to_device(values, device)
                    for values in (kept, a.token_id[kept], a.position[kept])
                )
                sums[state].add(a.states[state][rows], b.states[state].to(device)[rows], *tokens)
        if not sums:
            raise InputError("no token is left to compare")
        similarity += [{"state": s, **sums[s].measures(), "n": sums[s].n_tokens} for s in group]
        moved += [{"state": state} | row for state in group for row in sums[state].moved()]
        differ = differ or any(each.differ for each in sums.values())
        first_share = max(first_share, *(each.first_token_share for each in sums.values()))
    tables = {
        "similarity": pd.DataFrame(similarity),
        "moved": pd.DataFrame(moved, columns=["state", "token_id", "n", "cosine"]),
    }
    if output:
        tables["output"] = pd.DataFrame([output.measures()])
    if tables["similarity"].cosine.isna().any():
        caveats.append(f"Some states of {name} or the base are not finite. Use float32.")
        warn(caveats[-1])
    if first_share > 0.5:
        caveats.append(
            "The texts' first tokens hold most of the variance at some states, and so set CKA and "
            "effective rank there. skip_first (--skip-first) leaves them out."
        )
    return tables, differ, caveats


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
    keys, shown = ["word", "state"], ["verdict", "separation", "gap", "effect", "recovery"]
    table = before.verdicts[[*keys, "readout_source", "by_construction", *shown]].merge(
        after.verdicts[[*keys, *shown]], on=keys, suffixes=("_a", "_b")
    )
    a, b = (result.replicates.set_index([*keys, "left_out"]) for result in (before, after))
    for measure, prefix in (("effect", ""), ("recovery", "recovery_")):
        difference = table[f"{measure}_b"] - table[f"{measure}_a"]
        replicates = (b[measure] - a[measure]).sort_index()
        bounds = [
            jackknife_interval(value, replicates.loc[word, state].to_numpy())
            for word, state, value in zip(table.word, table.state, difference, strict=True)
        ]
        table[f"{prefix}difference"] = difference
        table[[f"{prefix}low", f"{prefix}high"]] = bounds
    return table
