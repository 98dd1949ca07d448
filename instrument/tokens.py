"""Text to token ids, with one rule for BOS.

`bos=None` follows the tokenizer, True and False overrule it, and BOS is never doubled. Nothing
is ever appended: an EOS after the last word would move the readout.
"""

from collections.abc import Sequence
from typing import Any

from lenstap.instrument.errors import InputError


def uses_bos(tokenizer: Any, bos: bool | None) -> bool:
    if bos is None:
        plain = tokenizer("a", add_special_tokens=False)["input_ids"]
        first = tokenizer("a")["input_ids"][:1]
        return bool(first == [tokenizer.bos_token_id] and first != plain[:1])
    if bos and tokenizer.bos_token_id is None:
        raise InputError("a BOS token was asked for, but this tokenizer has none")
    return bos


def bos_prefix(tokenizer: Any, token_ids: Sequence[int], bos: bool | None) -> list[int]:
    if uses_bos(tokenizer, bos) and list(token_ids[:1]) != [tokenizer.bos_token_id]:
        return [tokenizer.bos_token_id]
    return []


def encode(tokenizer: Any, text: str, *, bos: bool | None = None) -> list[int]:
    token_ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return [*bos_prefix(tokenizer, token_ids, bos), *token_ids]
