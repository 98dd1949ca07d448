"""Text to token ids, with one rule for BOS.

`bos=None` follows the tokenizer, True and False overrule it, and BOS is never doubled. Nothing
is ever appended: an EOS after the last word would move the readout.
"""

from collections.abc import Sequence
from typing import Any

from transformers import AutoTokenizer

from lenstap.core.errors import InputError, first_line
from lenstap.instrument.model.anatomy import is_bridge, unwrap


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


def tokenizer_for(model: Any, tokenizer: Any = None, *, trust_remote_code: bool = False) -> Any:
    """The given tokenizer, or else the one stored where the model was loaded from."""
    if tokenizer is not None:
        return tokenizer
    name, cause = unwrap(model).config.name_or_path, "it was not loaded from a name or folder"
    # A bridge's own tokenizer comes second: the bridge has changed whether it adds BOS.
    if name:
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        except Exception as error:
            cause = first_line(error)
        else:
            # A folder without tokenizer files yields an empty tokenizer, not an error.
            if tokenizer("a", add_special_tokens=False)["input_ids"]:
                return tokenizer
            cause = f"{name} holds no tokenizer files"
    if is_bridge(model) and model.tokenizer is not None:
        return model.tokenizer
    raise InputError(f"found no tokenizer for this model ({cause}); pass tokenizer=")
