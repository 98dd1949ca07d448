"""Locating every context's word for one model, with all failures reported together."""

from dataclasses import replace
from typing import Any

from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.text.words import Target, locate
from lenstap.readers.contexts import Contexts
from lenstap.readers.rows import gather


def locate_all(
    anatomy: Anatomy,
    tokenizer: Any,
    contexts: Contexts,
    *,
    bos: bool | None = None,
    skip_bad_rows: bool = False,
) -> tuple[Contexts, list[Target]]:
    """The contexts that this model can read, and their targets."""
    length, vocabulary = anatomy.context_length, anatomy.vocab_size

    def find(index: int) -> tuple[int, Target]:
        target = locate(
            tokenizer,
            contexts[index],
            bos=bos,
            context_length=length,
            bidirectional=not anatomy.causal,
        )
        if max(target.token_ids) >= vocabulary:
            raise contexts[index].error(
                f"token {max(target.token_ids)} is outside the model's vocabulary of {vocabulary}; "
                "is this its tokenizer?"
            )
        return index, target

    found, skipped = gather(
        range(len(contexts)), find, name=contexts.name, skip_bad_rows=skip_bad_rows
    )
    kept = contexts.subset(index for index, _ in found)
    return replace(kept, skipped=kept.skipped + skipped), [target for _, target in found]
