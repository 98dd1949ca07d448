"""Does the separation between a word's senses drive the logits?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.core.result import Result
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.text.encoding import encode, uses_bos
from lenstap.instrument.text.words import WordInContext, locate
from lenstap.interventions.causal.estimates import FEWEST_UNITS
from lenstap.interventions.causal.experiment import Experiment
from lenstap.interventions.engine.engine import DEFAULT_MEMORY_MB, Engine
from lenstap.interventions.engine.journal import Journal
from lenstap.interventions.engine.prompts import Speller
from lenstap.readers.contexts import Contexts
from lenstap.readers.rows import gather
from lenstap.studies.builtin import load_contexts
from lenstap.studies.causal.inputs import check_senses
from lenstap.studies.causal.tables import separation_against_effect, word_tables
from lenstap.studies.causal.words import Use, Word, prepare_word


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CausalResult(Result):
    kind = "causal"
    verdicts: pd.DataFrame
    effects: pd.DataFrame
    dose: pd.DataFrame
    gaps: pd.DataFrame
    contrast_tokens: pd.DataFrame
    causal_pairs: pd.DataFrame
    #: How well separation predicts recovery. It needs four words.
    across_words: pd.DataFrame | None


def causal(
    model: nn.Module,
    contexts: Any,
    *,
    contrast: Mapping[str, str | int | Sequence[str | int]] | None = None,
    suffix: str = "",
    subspace: str = "means",
    folds: int = 5,
    max_per_sense: int | None = 100,
    window: int | None = None,
    tokenizer: Any = None,
    bos: bool | None = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
    memory_mb: float = DEFAULT_MEMORY_MB,
    fast: bool = True,
    checkpoint: str | Path | None = None,
    split_ranks: bool = False,
    progress: bool = False,
) -> CausalResult:
    """Patch each word's sense subspace from one sense into another, at every state.

        result = lt.causal(model, "senses.csv")
        result.verdicts

    Args:
        contexts: A file, a DataFrame, dicts or `WordInContext`s, each with a `sense`.
        contrast: For each sense, tokens that it makes likely. By default they are learned.
        suffix: Text to put after the word. The logits are read at its last token.
        subspace: "means" spans the differences of the sense means; "das" is learned from there.
        folds: Whatever is learned is learned on the other folds than the one patched.
        max_per_sense: Test a seeded sample of at most this many contexts, or None for all.
        window: Keep only this many tokens of each text, ending with the word.
        memory_mb: Memory to stay within, beside the model and one vector a context and state.
        fast: False runs an ordinary hooked forward for every patch.
        checkpoint: A folder for finished work. The same call resumes from it.
        split_ranks: Share the work among torch.distributed's ranks, which must all call this.
    """
    require_choice("subspace", subspace, ("means", "das"))
    for name, count, least in (("folds", folds, 2), ("seed", seed, 0)):
        require_count(name, count, least)
    for name, limit in (("max_per_sense", max_per_sense), ("window", window)):
        if limit is not None:
            require_count(name, limit, least=2)
    contexts = load_contexts(contexts, skip_bad_rows=skip_bad_rows)
    contexts = check_senses(contexts, contrast, skip_bad_rows=skip_bad_rows)
    anatomy = Anatomy.of(model)
    speller = Speller(model, anatomy, tokenizer, bos)
    bos, after = uses_bos(speller.tokenizer, bos), encode(speller.tokenizer, suffix, bos=False)
    tokens = None if contrast is None else _contrast_ids(contrast, speller)
    uses, skipped = gather(
        contexts,
        lambda context: _use(context, speller, after, bos, window),
        name=contexts.name,
        skip_bad_rows=skip_bad_rows,
    )
    words, left_out = _words(contexts, uses, max_per_sense=max_per_sense, folds=folds, seed=seed)
    prompts = [[[*use.token_ids, *after] for use in word.uses] for word in words]
    caveats = [*contexts.notes, *left_out]
    if n_skipped := len(contexts.skipped) + len(skipped):
        caveats.append(f"{n_skipped} bad row(s) were skipped.")

    parts = []
    with evaluating(anatomy.model):
        every_prompt = [prompt for own in prompts for prompt in own]
        engine = Engine(anatomy, every_prompt, memory_mb=memory_mb, fast=fast)
        journal = Journal(anatomy, checkpoint, progress=progress, split_ranks=split_ranks)
        for number, (word, own) in enumerate(zip(words, prompts, strict=True), 1):
            experiment = Experiment(
                engine,
                own,
                torch.tensor([len(use.token_ids) - 1 for use in word.uses]),
                word.design,
                tokens=None if tokens is None else [tokens[sense] for sense in word.senses],
                das=subspace == "das",
                seed=seed,
            )
            measured = experiment.measure(journal, f"Patching word {number} of {len(words)}")
            how = {"learned": tokens is None, "has_suffix": bool(after)}
            parts.append(
                word_tables(word, experiment, measured, spell=speller.spell, seed=seed, **how)
            )
            gap = float(measured.gaps[:, 0].mean())
            caveats += [*word.caveats, *engine.precision_caveats(experiment.outputs, gap)]
            del experiment  # Its baseline must go before the next word's is made.

    tables = {name: pd.concat([p[name] for p in parts], ignore_index=True) for name in parts[0]}
    return CausalResult(
        **tables,
        across_words=separation_against_effect(tables["verdicts"], seed),
        caveats=(*_limits(words, subspace), *caveats, *engine.caveats),
        manifest=make_manifest(
            anatomy,
            contexts.records(),
            contrast=tokens,
            suffix=suffix,
            subspace=subspace,
            folds=folds,
            max_per_sense=max_per_sense,
            window=window,
            engine=engine.name,
            bos=bos,
            seed=seed,
        ),
    )


def _contrast_ids(contrast: Mapping[str, Any], speller: Speller) -> dict[str, list[int]]:
    token_ids = {}
    for sense, given in contrast.items():
        listed = [given] if isinstance(given, str | int) else list(given)
        if not listed:
            raise InputError(f"the contrast has no token for the sense {sense!r}")
        name = f"each contrast token of {sense!r}"
        token_ids[str(sense)] = [speller.token(token, name) for token in listed]
    if len({frozenset(ids) for ids in token_ids.values()}) == 1:
        raise InputError("the contrast gives every sense the same tokens, so it is always zero")
    return token_ids


def _use(
    context: WordInContext, speller: Speller, after: list[int], bos: bool, window: int | None
) -> Use:
    target = locate(speller.tokenizer, context, bos=bos)
    token_ids = target.through_word
    if window is not None:
        token_ids = (*token_ids[:bos], *token_ids[bos:][-window:])
    try:
        speller.checked([*token_ids, *after], "the text up to the readout")
    except InputError as error:
        raise context.error(f"{error}; a window shortens it") from None
    return Use(context, token_ids, has_left_context=target.first > bos)


def _words(contexts: Contexts, uses: list[Use], **settings: Any) -> tuple[list[Word], list[str]]:
    words, left_out = [], []
    for name in contexts.by_word():
        try:
            own = [use for use in uses if use.context.lemma == name]
            words.append(prepare_word(name, own, **settings))
        except InputError as error:
            left_out.append(f"{name!r} cannot be tested: {error}.")
    if not words:
        raise InputError(f"{contexts.name}: {' '.join(left_out[:3])}")
    return words, left_out


def _limits(words: list[Word], subspace: str) -> Iterator[str]:
    for word in words:
        if word.design.n_units < FEWEST_UNITS:
            yield (
                f"The {len(word.uses)} contexts of {word.name!r} form {word.design.n_units} "
                f"independent sets. Fewer than {FEWEST_UNITS} cannot reach significance, so there "
                "is no verdict."
            )
    yield (
        "Only the word's last token is patched, and the text after the word is dropped. Other "
        "positions carry the sense too, so even a full patch need not close the gap."
    )
    yield "Whatever else differs between the senses' contexts, such as topic, counts as sense."
    if subspace == "das":
        yield (
            "A learned subspace shows that a direction can steer the logits, not that the model "
            "ordinarily uses it. Compare it with the shuffled control, which had the same search."
        )
