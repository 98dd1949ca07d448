"""Loading a model by hub name or folder."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lenstap.core.errors import InputError, first_line, require_choice
from lenstap.core.units import DTYPES
from lenstap.instrument.model.anatomy import architecture_of
from lenstap.instrument.model.provenance import note_revision


def load_config(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """The config of a supported model. An unsupported one is refused before its weights load."""
    try:
        config = AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        raise InputError(
            f"cannot load model {name!r} as a folder or a hub name: {first_line(error)}"
        ) from error
    try:
        architecture_of(config)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return config


def load_model(
    name: str,
    *,
    device: str | None = None,
    dtype: str = "float32",
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """A plain Hugging Face causal LM in eval mode, on the GPU if there is one.

    The default is float32 whatever the checkpoint holds, since half precision cannot resolve
    small logit differences. Code stored with a model runs only with `trust_remote_code`.
    """
    require_choice("dtype", dtype, DTYPES)
    place = resolve_device(device)
    config = load_config(str(name), revision=revision, trust_remote_code=trust_remote_code)
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            output_loading_info=True,
            config=config,
            dtype=getattr(torch, dtype),
            revision=revision,
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:
        raise InputError(f"cannot load the weights of {name!r}: {first_line(error)}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} of its weights, such as {missing[0]}, so the model would "
            "be partly random"
        )
    note_revision(model, str(name), revision)
    return model.to(place).eval()


def resolve_device(device: str | None) -> torch.device:
    try:
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=place, dtype=torch.float64)  # Probes need it, and MPS lacks it.
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"cannot use device {device!r}: {first_line(error)}") from error
    return place
