"""Does what separates a word's senses, or a concept's labels, drive the logits?"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import pandas as pd
import torch

from lenstap.core.errors import InputError
from lenstap.core.result import digest
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.model.running import entry_point, evaluating, require_head
from lenstap.instrument.watch.watch import resolve_states
from lenstap.interventions.causal.direction import Direction
from lenstap.interventions.causal.placebos import placebo_tokens
from lenstap.interventions.engine.execution import Execution, ExecutionOptions, execution_options
from lenstap.readers.contexts import Contexts
from lenstap.readers.rows import parse_rows
from lenstap.studies.builtin import read_contexts
from lenstap.studies.causal.inputs import check_senses
from lenstap.studies.causal.result import CausalResult, counted_from_start
from lenstap.studies.causal.tables import separation_against_effect
from lenstap.studies.causal.tester import Method, WordTester
from lenstap.studies.causal.uses import Excerpt, with_answers
from lenstap.studies.causal.words import Sampling, Word, prepare_words
from lenstap.studies.contexts import ContextReader


@execution_options()
@entry_point
def causal(
    model: Any,
    contexts: Any,
    *,
    contrast: Mapping[str, str | int | Sequence[str | int]] | None = None,
    suffix: str = "",
    read: str = "word",
    subspace: str | Direction | torch.Tensor = "means",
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
    **options: Unpack[ExecutionOptions],
) -> CausalResult:
    """Patch the subspace that separates the labels from one context into another, at every state.

        result = lt.causal(model, "senses.csv")
        result.verdicts

    Args:
        contexts: A file, a DataFrame, dicts or `WordInContext`s, each with a `sense` or `label`.
            Without a `word`, a text's last token is patched. A `text` may also be a chat, a pair of
            texts, token ids, or a tokenizer's or processor's output.
        contrast: For each label, tokens that it makes likely. Without it the readout comes from
            the contexts' `answer`s, or else from the text after the word.
        suffix: Text to put at the end. The logits are read at its last token.
        read: "word" drops the text after the word; "end" keeps it, and reads at its last token.
        subspace: "means" spans the differences of the labels' means, "probe" a logistic probe's
            weights, and "das" is learned by gradient descent. A vector or a `Direction` is tested
            as it is; a `Direction` by default at its own state.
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
    """
    excerpt, how = Excerpt(read=read, suffix=suffix, window=window), Execution(**options)
    sampling = Sampling(folds=folds, max_per_sense=max_per_sense, seed=seed)
    contexts = read_contexts(contexts, columns=columns, skip_bad_rows=skip_bad_rows)
    contexts = check_senses(contexts, contrast, skip_bad_rows=skip_bad_rows)
    anatomy = Anatomy.of(model)
    require_head(anatomy)
    given = None
    if not isinstance(subspace, str):
        if isinstance(subspace, Direction) and states is None:
            states = [subspace.state]
        direction = subspace if isinstance(subspace, Direction) else Direction.of(subspace, 0)
        direction.require_fit(anatomy)
        given, subspace = direction.basis, f"given {digest(direction.basis.tolist())[:12]}"
    reader = ContextReader(model, anatomy, tokenizer, bos)
    uses, skipped = parse_rows(
        contexts, partial(excerpt.of, reader), name=contexts.name, skip_bad_rows=skip_bad_rows
    )
    notes, outputs = list(contexts.notes), None
    if n_skipped := len(contexts.skipped) + len(skipped):
        notes.append(f"{n_skipped} bad row(s) were skipped.")
    if contrast is None and uses[0].context.answer:
        uses, about_answers = with_answers(reader, uses)
        notes += about_answers
    else:
        labels = sorted({str(use.context.sense) for use in uses})
        outputs = reader.label_outputs(contrast, labels, uses[0].prompt.text or "")
    words, left_out = prepare_words(contexts, uses, sampling)
    nouns, no_placebos = _placebos(placebos, words, subspace, reader)
    method = Method(
        subspace=subspace,
        given=given,
        states=resolve_states(states, anatomy.n_states),
        detail=detail,
        components=counted_from_start(components, anatomy.n_layers),
        contrast=outputs,
        placebos=nouns,
        placebos_everywhere=bool(nouns) and placebos is not None,
        seed=seed,
    )
    # The intervals and DAS need gradients, which inference mode would forbid.
    with torch.inference_mode(False), evaluating(anatomy):
        tester = WordTester(reader, words, method, how)
        found = [tester.test(w, f"Patching {n} of {len(words)}") for n, w in enumerate(words, 1)]

    tables = {
        name: pd.concat(
            [one.tables[name] for one in found if name in one.tables], ignore_index=True
        )
        for name in dict.fromkeys(name for one in found for name in one.tables)
    }
    caveats = [caveat for one in found for caveat in one.caveats]
    caveats += [*_limits(contexts, method, tables), *no_placebos, *notes, *left_out]
    settings = vars(excerpt) | vars(sampling) | vars(method) | {"placebos": list(nouns)}
    del settings["given"]
    settings |= {"bos": reader.added_bos, "marked": contexts.marked, "engine": tester.engine.name}
    settings["predicts"] = anatomy.predicts
    return CausalResult(
        **tables,
        across_words=separation_against_effect(tables["verdicts"], seed),
        directions=tuple(direction for one in found for direction in one.directions),
        caveats=tuple(dict.fromkeys([*caveats, *tester.engine.caveats])),
        manifest=make_manifest(anatomy, contexts.records(), **settings),
    )


def _placebos(
    wanted: bool | Sequence[str] | None, words: Sequence[Word], subspace: str, reader: ContextReader
) -> tuple[dict[str, list[int]], list[str]]:
    """Each placebo's tokens. Where the default ones cannot run, a caveat says why."""
    uses = [use for word in words for use in word.uses]
    by_default = subspace in ("means", "probe") and all(use.context.marked for use in uses)
    if wanted is False or (wanted is None and not by_default):
        return {}, []
    tested = [*(word.name for word in words), *(use.context.word.strip() for use in uses)]
    try:
        if reader.anatomy.predicts == "mask" and reader.prompts.tokenizer.mask_token in tested:
            raise InputError("the marked word is the mask token, which no placebo can replace")
        nouns = placebo_tokens(reader.prompts.tokenizer, True if wanted is None else wanted, tested)
        longest = max((p for word in words for p in word.with_longest(nouns)), key=len)
        reader.prompts.checked(longest.token_ids, "a text with a placebo in it")
    except InputError as error:
        if wanted is not None:
            raise
        return {}, [f"No placebos were run: {error}."]
    return nouns, []


def _limits(
    contexts: Contexts, method: Method, tables: Mapping[str, pd.DataFrame]
) -> Iterator[str]:
    noun, whose = ("sense", "word's") if contexts.marked else ("label", "text's")
    yield (
        f"Only the {whose} last token is patched. Other positions carry the {noun} too, so even "
        "a full patch need not close the gap."
    )
    yield f"Whatever else differs between the {noun}s' contexts, such as topic, counts as {noun}."
    if method.given is not None:
        yield (
            "The subspace was given, so each verdict is about it, and not about all that separates "
            f"the {noun}s. If it was fitted on these same contexts, the test is circular."
        )
    if method.subspace == "das":
        yield (
            "A learned subspace shows that a direction can steer the logits, not that the model "
            "ordinarily uses it. Its intervals refit where the search starts, not the search, so "
            "they may be too narrow."
        )
    if "placebos" in tables:
        yield (
            "A placebo fits its sentence less well than the word does, which alone may weaken "
            "its effect. The default ones are English nouns; for any other word, give your own."
        )
