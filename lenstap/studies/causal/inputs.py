"""What the causal test asks of its contexts. This is checked before any model loads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lenstap.core.errors import InputError
from lenstap.readers.contexts import Contexts
from lenstap.readers.rows import parse_rows


def check_senses(
    contexts: Contexts, contrast: Mapping[str, Any] | None, *, skip_bad_rows: bool
) -> Contexts:
    """The contexts that have a sense, and an answer if those are the readout."""
    if all(context.sense is None for context in contexts):
        raise InputError(
            f"{contexts.name} has no senses; the causal test needs a sense or label column"
        )
    has_answers = contrast is None and any(context.answer for context in contexts)

    def labelled(index: int) -> int:
        if contexts[index].sense is None:
            raise contexts[index].error(
                f"{'sense' if contexts[index].marked else 'label'} is empty"
            )
        if has_answers and not contexts[index].answer:
            raise contexts[index].error("answer is empty, but other rows have one")
        return index

    indices = range(len(contexts))
    kept, skipped = parse_rows(indices, labelled, name=contexts.name, skip_bad_rows=skip_bad_rows)
    if skipped:
        contexts = replace(contexts.subset(kept), skipped=(*contexts.skipped, *skipped))
    senses = {str(context.sense) for context in contexts}
    if contrast is not None and not (
        isinstance(contrast, Mapping) and senses == set(map(str, contrast))
    ):
        raise InputError(
            f"the contrast must give tokens for each sense of {contexts.name}, which are "
            f"{sorted(senses)}; got {contrast!r}"
        )
    return contexts
