"""Loading a model or an adapter by hub name or folder."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.utils.peft_utils import find_adapter_config_file

from lenstap.core import ranks
from lenstap.core.errors import InputError, first_line, require_choice, require_count
from lenstap.core.units import DTYPES
from lenstap.instrument.model.architectures import ENCODERS, architecture_of, is_causal, wrapper_of
from lenstap.instrument.model.provenance import note_revision
from lenstap.instrument.model.running import NO_MPS

#: By PEFT's name for the task: how transformers' class names end, and the class that loads them.
_CLASSIFIERS = {
    "SEQ_CLS": ("ForSequenceClassification", AutoModelForSequenceClassification),
    "TOKEN_CLS": ("ForTokenClassification", AutoModelForTokenClassification),
}


def load_model(
    name: str,
    *,
    device: str | None = None,
    dtype: str = "float32",
    revision: str | None = None,
    trust_remote_code: bool = False,
    tensor_parallel: int = 1,
) -> Any:
    """A Hugging Face model with the head that it was saved with, in eval mode.

    A multimodal model comes with its vision tower, and a PEFT adapter on top of its base model.
    The default is float32 whatever the checkpoint holds, since half precision cannot resolve
    small logit differences.

    Args:
        device: By default the GPU, if there is one. "auto" fills the GPUs, and then the host.
        trust_remote_code: Let code that is stored with the model run.
        tensor_parallel: Under torchrun, split the model over groups of this many ranks.
    """
    require_choice("dtype", dtype, DTYPES)
    name, place = str(name), "auto" if device == "auto" else resolve_device(device)
    config = load_config(name, revision=revision, trust_remote_code=trust_remote_code)
    options = {"dtype": getattr(torch, dtype), "trust_remote_code": trust_remote_code}
    require_count("tensor_parallel", tensor_parallel)
    if tensor_parallel > 1:
        options["distributed_config"] = _split_over(tensor_parallel, name, revision, config, device)
    # Straight to the device, or each rank would first hold the whole model in host memory.
    elif place != torch.device("cpu") or getattr(config, "quantization_config", None):
        options["device_map"] = place
    if (adapter := adapter_settings(name, revision)) is None:
        model = inner = _weights(name, config, auto_class(config), revision=revision, **options)
    else:
        model = _with_adapter(name, revision, adapter, config, options)
        inner = model.get_base_model()
    note_revision(inner, name, revision)
    return model.eval()


def load_config(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """The config of a supported model. An unsupported one is refused before its weights load."""
    if revision not in (None, "main") and Path(name).is_dir():
        raise InputError(
            f"{name} is a folder, which has no revision {revision!r}; give that checkpoint's own "
            "folder, or a hub name"
        )
    what = f"model {name!r}"
    if (adapter := adapter_settings(name, revision)) is not None:
        name, revision = str(adapter.get("base_model_name_or_path")), adapter.get("revision")
        what = f"{name!r}, the base of the adapter {what},"
    try:
        config = AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        raise InputError(
            f"cannot load {what} as a folder or a hub name: {first_line(error)}"
        ) from error
    try:
        architecture_of(config)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return config


def adapter_settings(name: str, revision: str | None = None) -> dict[str, Any] | None:
    """What PEFT saved beside an adapter, or None if `name` is no adapter."""
    try:
        path = find_adapter_config_file(name, revision=revision)
    except (OSError, ValueError):  # Loading it as a model will name the cause.
        return None
    try:
        return None if path is None else dict(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def resolve_device(device: str | None) -> torch.device:
    try:
        place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if place.type == "mps":
            raise RuntimeError(NO_MPS)
        return torch.empty(0, device=place, dtype=torch.float64).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"cannot use device {device!r}: {first_line(error)}") from error


def auto_class(config: Any) -> Any:
    """The transformers class that loads all that was saved with this config, and nothing more."""
    saved = (getattr(config, "architectures", None) or [""])[0]
    for ending, auto in _CLASSIFIERS.values():
        if saved.endswith(ending):
            return auto
    if config.model_type in ENCODERS and not is_causal(config):
        masked = not saved or saved.endswith(("ForMaskedLM", "ForPreTraining"))
        return AutoModelForMaskedLM if masked else AutoModel
    headless = saved.endswith(("Model", "ForQuestionAnswering")) and "LMHead" not in saved
    # A tied head is the embedding, which was saved.
    tied = getattr(config, "tie_word_embeddings", False)
    if headless and not tied:
        return AutoModel
    with_images = wrapper_of(config) and not saved.endswith("ForCausalLM")
    return AutoModelForImageTextToText if with_images else AutoModelForCausalLM


def _split_over(size: int, name: str, revision: str | None, config: Any, device: str | None) -> Any:
    """transformers' settings for tensor parallelism. Further groups share the weights by FSDP2."""
    from transformers.distributed.configuration_utils import DistributedConfig

    n_ranks = ranks.world_size() if ranks.is_distributed() else int(os.environ.get("WORLD_SIZE", 1))
    text = config.get_text_config()
    heads = getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", size)
    if not getattr(text, "base_model_tp_plan", None):
        cause = f"transformers has no plan for {text.model_type}"
    elif heads % size:
        cause = f"that does not divide its {heads} key and value heads"
    elif n_ranks % size:
        cause = f"there are {n_ranks}; launch it with torchrun --nproc-per-node {size}"
    elif n_ranks > size and transformers.__version__.startswith("5.17."):
        cause = f"there are {n_ranks}, and several groups need transformers 5.18 or later"
    elif adapter_settings(name, revision) is not None:
        cause = "it is an adapter; merge it into its base model first"
    elif device == "auto" or resolve_device(device).type != resolve_device(None).type:
        cause = f"each rank takes its own GPU if there is one, and not device {device!r}"
    else:
        return DistributedConfig(tp_size=size, fsdp_size=n_ranks // size)
    raise InputError(f"cannot split {name} over {size} ranks by tensor parallelism: {cause}")


def _weights(name: str, config: Any, auto: Any, later: tuple[str, ...] = (), **options: Any) -> Any:
    """`later` names the modules whose weights will come from an adapter."""
    try:
        model, report = auto.from_pretrained(
            name, output_loading_info=True, config=config, **options
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"cannot load the weights of {name!r}: {first_line(error)}") from error
    # Without a head, nothing reads an encoder's pooler.
    excused = {*later, *(("pooler",) if auto is AutoModel else ())}
    if missing := sorted(k for k in report["missing_keys"] if excused.isdisjoint(k.split("."))):
        raise InputError(
            f"{name} lacks {len(missing)} of its weights, such as {missing[0]}, so the model would "
            "be partly random"
        )
    return model


def _with_adapter(
    name: str, revision: str | None, adapter: dict[str, Any], config: Any, options: dict[str, Any]
) -> Any:
    try:
        import peft
    except ImportError:
        raise InputError(f"{name} is an adapter, which needs peft: pip install peft") from None
    classifier = _CLASSIFIERS.get(adapter.get("task_type") or "")
    auto = classifier[1] if classifier else auto_class(config)
    later: tuple[str, ...] = ()
    try:
        if auto is AutoModelForImageTextToText and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            # An adapter may have been trained on the language model, loaded without its wrapper.
            keys = peft.load_peft_weights(name, device="cpu", revision=revision)
            if any(key.startswith("base_model.model.model.layers.") for key in keys):
                auto = AutoModelForCausalLM
        if classifier is not None:
            # The adapter holds the classifier, and only its shape says how many classes there are.
            saved = peft.load_peft_weights(name, device="cpu", revision=revision)
            ends = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
            last = [w for key, w in saved.items() if key.endswith(ends) and "pre_" not in key]
            config.num_labels = len(last[0]) if last else config.num_labels
            later = tuple(adapter.get("modules_to_save") or ())
        base = _weights(
            adapter["base_model_name_or_path"],
            config,
            auto,
            later,
            revision=adapter.get("revision"),
            **options,
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(base, name, revision=revision)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot load the adapter {name!r}: {first_line(error)}") from error
    base.config.name_or_path = name
    return model
