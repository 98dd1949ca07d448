"""Finding a model's tokenizer."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoProcessor, AutoTokenizer, ProcessorMixin

from lenstap.core.errors import InputError, first_line, warn
from lenstap.instrument.model.anatomy import is_bridge, unwrap
from lenstap.instrument.model.loading import adapter_settings


def load_tokenizer(name: str, **options: Any) -> Any:
    """The tokenizer of a folder or a hub name or, for an adapter without one, of its base."""
    try:
        return _own_tokenizer(name, options)
    except InputError:
        reachable = Path(name).is_dir() or not options.get("local_files_only")
        if not (adapter := reachable and adapter_settings(name, options.get("revision"))):
            raise
    base = str(adapter.get("base_model_name_or_path"))
    return _own_tokenizer(base, options | {"revision": adapter.get("revision")})


def _own_tokenizer(name: str, options: dict[str, Any]) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False} | options)
    except Exception as error:
        raise InputError(first_line(error)) from error
    # A folder without tokenizer files yields one of special tokens alone, not an error.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"{name} holds no tokenizer files")
    return tokenizer


def local_tokenizer(name: str) -> Any:
    """The tokenizer if this machine has it, else None: a stored name is no reason to download."""
    with suppress(InputError):
        return load_tokenizer(name, local_files_only=True)
    return None


def tokenizer_for(model: Any, tokenizer: Any = None, *, trust_remote_code: bool = False) -> Any:
    """The given tokenizer or processor's, or else the one stored where the model came from."""
    if tokenizer is not None:
        return tokenizer.tokenizer if isinstance(tokenizer, ProcessorMixin) else tokenizer
    config = getattr(unwrap(model), "config", None)
    cause = "it was not loaded from a name or folder"
    # A bridge's own tokenizer comes second: the bridge has changed whether it adds BOS.
    if name := getattr(config, "name_or_path", None):
        try:
            tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
        except InputError as error:
            cause = str(error)
        else:
            _warn_if_resized(config, name, tokenizer)
            return tokenizer
    if is_bridge(model) and model.tokenizer is not None:
        return model.tokenizer
    raise InputError(f"found no tokenizer for this model ({cause}); pass tokenizer=")


def processor_for(model: Any, given: Any = None) -> Any:
    """The given processor, or else the one stored where the model came from."""
    name, cause = getattr(getattr(unwrap(model), "config", None), "name_or_path", None), ""
    if name and not isinstance(given, ProcessorMixin):
        try:
            given = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            cause = f" ({first_line(error)})"
    if not isinstance(given, ProcessorMixin):
        raise InputError(
            f"this chat needs the model's processor, and none was found{cause}; "
            "pass it as tokenizer="
        )
    return given


def _warn_if_resized(config: Any, name: str, tokenizer: Any) -> None:
    """Tokens that were added in memory are unknown to the stored tokenizer, which splits them."""
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size is None or size == len(tokenizer):
        return
    try:
        stored = AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):
        return
    if (was := getattr(stored.get_text_config(), "vocab_size", size)) != size:
        warn(
            f"the model has {size} embeddings, but had {was} in {name}, whose tokenizer is being "
            "used; if you added tokens, pass your own as tokenizer="
        )
