"""Does what separates a word's senses, or a concept's labels, drive the logits?"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lenstap.core.errors import InputError
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import cpu_by_default, evaluating, require_head
from lenstap.instrument.watch.watch import resolve_states
from lenstap.interventions.causal.placebos import placebo_tokens, stand_in_prompts
from lenstap.interventions.circuits.wiring import Wiring, receiving_sites
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.execution import Execution
from lenstap.readers.contexts import Contexts
from lenstap.readers.rows import gather
from lenstap.studies.builtin import load_contexts
from lenstap.studies.causal.inputs import check_senses
from lenstap.studies.causal.result import CausalResult
from lenstap.studies.causal.tables import separation_against_effect
from lenstap.studies.causal.trial import Bench, Measured, Method
from lenstap.studies.causal.uses import Reader, Reading, Use
from lenstap.studies.causal.words import Sampling, Word, prepare_words


@cpu_by_default()
def causal(
    model: Any,
    contexts: Any,
    *,
    contrast: Mapping[str, str | int | Sequence[str | int]] | None = None,
    suffix: str = "",
    read: str = "word",
    subspace: str = "means",
    placebos: bool | Sequence[str] | None = None,
    components: bool | int = False,
    states: Iterable[int] | None = None,
    detail: bool = True,
    folds: int = 5,
    max_per_sense: int | None = 100,
    window: int | None = None,
    columns: Mapping[str, str] | None = None,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
    memory_mb: float | None = None,
    fast: bool = True,
    checkpoint: str | Path | None = None,
    split_ranks: bool = False,
    progress: bool = False,
) -> CausalResult:
    """Patch the subspace that separates the labels from one context into another, at every state.

        result = lt.causal(model, "senses.csv")
        result.verdicts

    Args:
        contexts: A file, a DataFrame, dicts or `WordInContext`s, each with a `sense` or `label`.
            Without a `word`, a text's last token is patched.
        contrast: For each label, tokens that it makes likely. Without it the readout comes from
            the contexts' `answer`s, or else from the text after the word.
        suffix: Text to put at the end. The logits are read at its last token.
        read: "word" drops the text after the word; "end" keeps it, and reads at its last token.
        subspace: "means" spans the differences of the labels' means, "probe" a logistic probe's
            weights, and "das" is learned by gradient descent.
        placebos: Rank the word's effect among 19 plain nouns put in its place. By default that is
            done at one state, where a marked word drives. True does it at every state, and so does
            a list of your own nouns. False turns it off.
        components: Find the heads and MLPs that write the subspace and those that read it, at the
            state with the largest effect, or at this one.
        states: Test only these.
        detail: False runs only what the verdicts rest on, which are the same either way.
        folds: Whatever is learned is learned on the other folds than the one patched.
        max_per_sense: Test a seeded sample of at most this many contexts, or None for all.
        window: Keep only this many tokens up to the word's last.
        columns: Other names for the table's columns, as in {"text": "statement"}.
        memory_mb: Memory to stay within, beside the model and one vector a context and state.
        fast: False runs an ordinary hooked forward for every patch.
        checkpoint: A folder for finished work. The same call resumes from it.
        split_ranks: Share the work among torch.distributed's ranks, which must all call this.
    """
    reading = Reading(read=read, suffix=suffix, window=window, bos=bos)
    sampling = Sampling(folds=folds, max_per_sense=max_per_sense, seed=seed)
    how = Execution(
        memory_mb=memory_mb,
        fast=fast,
        checkpoint=checkpoint,
        split_ranks=split_ranks,
        progress=progress,
    )
    contexts = load_contexts(contexts, columns=columns, skip_bad_rows=skip_bad_rows)
    contexts = check_senses(contexts, contrast, skip_bad_rows=skip_bad_rows)
    anatomy = Anatomy.of(model)
    require_head(anatomy)
    reader = Reader(anatomy, tokenizer, reading)
    uses, notes = _read(contexts, reader, contrast is None, skip_bad_rows)
    words, left_out = prepare_words(contexts, uses, sampling)
    nouns, why_not = _placebos(placebos, words, subspace, reader)
    method = Method(
        subspace=subspace,
        states=resolve_states(states, anatomy.n_states),
        detail=detail,
        components=components,
        contrast=reader.contrast(contrast, uses),
        placebos=nouns,
        placebos_everywhere=bool(nouns) and placebos is not None,
        seed=seed,
    )
    outcomes, engine = _try_words(anatomy, words, method, how, reader)

    parts = defaultdict(list)
    for outcome in outcomes:
        for name, table in outcome.tables.items():
            parts[name].append(table)
    tables = {name: pd.concat(own, ignore_index=True) for name, own in parts.items()}
    own_caveats = (caveat for outcome in outcomes for caveat in outcome.caveats)
    caveats = (
        *own_caveats,
        *_limits(contexts, method, tables),
        *why_not,
        *notes,
        *left_out,
        *engine.caveats,
    )
    settings = vars(reading) | vars(sampling) | vars(method)
    settings |= {"bos": reader.adds_bos, "placebos": list(method.placebos)}
    return CausalResult(
        **tables,
        across_words=separation_against_effect(tables["verdicts"], seed),
        directions=tuple(direction for outcome in outcomes for direction in outcome.directions),
        caveats=tuple(dict.fromkeys(caveats)),
        manifest=make_manifest(
            anatomy, contexts.records(), **settings, marked=contexts.marked, engine=engine.name
        ),
    )


def _read(
    contexts: Contexts, reader: Reader, use_answers: bool, skip_bad_rows: bool
) -> tuple[list[Use], list[str]]:
    uses, skipped = gather(contexts, reader.use, name=contexts.name, skip_bad_rows=skip_bad_rows)
    notes = list(contexts.notes)
    if n_skipped := len(contexts.skipped) + len(skipped):
        notes.append(f"{n_skipped} bad row(s) were skipped.")
    if use_answers and uses[0].context.answer:
        uses, about_answers = reader.answered(uses)
        notes += about_answers
    return uses, notes


def _placebos(
    wanted: bool | Sequence[str] | None, words: Sequence[Word], subspace: str, reader: Reader
) -> tuple[dict[str, list[int]], list[str]]:
    """Each placebo's tokens. Where the default ones cannot run, a caveat says why."""
    uses = [use for word in words for use in word.uses]
    if wanted is None and (subspace == "das" or not all(use.context.marked for use in uses)):
        return {}, []
    tested = [*(word.name for word in words), *(use.context.word.strip() for use in uses)]
    nouns = placebo_tokens(reader.speller.tokenizer, wanted, tested)
    if not nouns:
        return {}, ["No placebos were run: the tokenizer knows none of the nouns."] * (
            wanted is None
        )
    try:
        reader.speller.checked(
            max(_with_longest(uses, nouns), key=len), "a text with a placebo in it"
        )
    except InputError as error:
        if wanted is not None:
            raise
        return {}, [f"No placebos were run: {error}."]
    return nouns, []


def _with_longest(uses: Sequence[Use], nouns: Mapping[str, Sequence[int]]) -> list[tuple[int, ...]]:
    prompts, spans = (use.prompt for use in uses), ((use.first, use.last) for use in uses)
    return stand_in_prompts(prompts, spans, max(nouns.values(), key=len))


def _try_words(
    anatomy: Anatomy, words: list[Word], method: Method, how: Execution, reader: Reader
) -> tuple[list[Measured], Engine]:
    if method.components == anatomy.n_layers + 1 and method.components is not True:
        raise InputError(f"components add up only to states 0 to {anatomy.n_layers}")
    uses = [use for word in words for use in word.uses]
    prompts = [use.prompt for use in uses]
    if method.placebos:
        prompts += _with_longest(uses, method.placebos)
    # The intervals and DAS need gradients, which inference mode would forbid.
    with torch.inference_mode(False), evaluating(anatomy):
        traced = method.components is not False
        sites, mask = (
            receiving_sites(anatomy) if traced else (),
            reader.speller.tokenizer.mask_token_id,
        )
        engine = Engine(anatomy, prompts, how, sites=sites, mask_token_id=mask)
        wiring = Wiring(engine, prompts[0]) if traced else None
        bench = Bench(method, engine, engine.journal, wiring, cache(reader.spell))
        numbered = enumerate(words, 1)
        return [bench.test(word, f"Patching {n} of {len(words)}") for n, word in numbered], engine


def _limits(
    contexts: Contexts, method: Method, tables: Mapping[str, pd.DataFrame]
) -> Iterator[str]:
    noun, whose = ("sense", "word's") if contexts.marked else ("label", "text's")
    yield (
        f"Only the {whose} last token is patched. Other positions carry the {noun} too, so even "
        "a full patch need not close the gap."
    )
    yield f"Whatever else differs between the {noun}s' contexts, such as topic, counts as {noun}."
    if method.subspace == "das":
        yield (
            "A learned subspace shows that a direction can steer the logits, not that the model "
            "ordinarily uses it. Its intervals refit where the search starts, not the search, so "
            "they may be too narrow."
        )
    if "placebos" in tables:
        yield (
            "A placebo fits its sentence less well than the word does, which alone may weaken "
            "its effect."
        )
