"""Where each architecture keeps its parts. The only module that knows TransformerLens's adapters.

An adapter is used as a map and nothing more: booting a bridge would rewrite the user's model.
"""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from lenstap.core.errors import InputError, first_line

_user_log_level = logging.getLogger("transformers").level
from transformer_lens.factories.architecture_adapter_factory import (  # noqa: E402
    SUPPORTED_ARCHITECTURES,
)
from transformer_lens.model_bridge.sources import build_bridge_config_from_hf  # noqa: E402

# Importing the bridge silences transformers' warnings for the whole process.
logging.getLogger("transformers").setLevel(_user_log_level)

#: What a model's logits score: the next token, the token under a mask, a text's classes, or
#: each token's classes.
Prediction = Literal["next", "mask", "classes", "tags"]
HeadStep = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class PartPaths:
    """Attribute paths from the model, and for `parts` from a block."""

    blocks: str | None
    final_norm: str | None
    #: By TransformerLens's name for the part: "ln1", "attn.qkv", "mlp.out".
    parts: Mapping[str, str]
    n_heads: int
    d_model: int


#: Classes that TransformerLens lacks, and one that it has with the same paths.
_SAME_LAYOUT = {"SmolVLMForConditionalGeneration": "Idefics3ForConditionalGeneration"}
_OPT_NORM = "model.decoder.final_layer_norm"
_BERT_PARTS = {
    "attn": "attention",
    "attn.q": "attention.self.query",
    "attn.k": "attention.self.key",
    "attn.v": "attention.self.value",
    "attn.o": "attention.output.dense",
    "ln1": "attention.output.LayerNorm",
    "mlp.in": "intermediate.dense",
    "mlp.out": "output.dense",
    "ln2": "output.LayerNorm",
}
_DISTILBERT_PARTS = {
    "attn": "attention",
    "attn.q": "attention.q_lin",
    "attn.k": "attention.k_lin",
    "attn.v": "attention.v_lin",
    "attn.o": "attention.out_lin",
    "ln1": "sa_layer_norm",
    "mlp": "ffn",
    "mlp.in": "ffn.lin1",
    "mlp.out": "ffn.lin2",
    "ln2": "output_layer_norm",
}
#: The blocks and their parts. TransformerLens lacks DistilBERT, and takes the norm inside
#: BERT's head for a final norm.
ENCODERS = {
    "bert": ("bert.encoder.layer", _BERT_PARTS),
    "roberta": ("roberta.encoder.layer", _BERT_PARTS),
    "distilbert": ("distilbert.transformer.layer", _DISTILBERT_PARTS),
}

#: From the final state to logits, for heads that are more than one matrix: modules by their
#: paths, and functions. Dropout is left out.
_HEADS: dict[tuple[str, str], tuple[str | HeadStep, ...]] = {
    ("bert", "tokens"): ("cls.predictions.transform", "cls.predictions.decoder"),
    ("bert", "classes"): ("bert.pooler.dense", torch.tanh, "classifier"),
    ("roberta", "tokens"): (
        "lm_head.dense",
        nn.functional.gelu,
        "lm_head.layer_norm",
        "lm_head.decoder",
    ),
    ("roberta", "classes"): ("classifier.dense", torch.tanh, "classifier.out_proj"),
    ("distilbert", "tokens"): (
        "vocab_transform",
        "activation",
        "vocab_layer_norm",
        "vocab_projector",
    ),
    ("distilbert", "classes"): ("pre_classifier", torch.relu, "classifier"),
    ("modernbert-decoder", "tokens"): ("lm_head", "decoder"),
    ("modernbert-decoder", "classes"): ("head", "classifier"),
}


def causal_architectures() -> dict[str, str]:
    """Class names by model type, for what both transformers and TransformerLens know."""
    return {
        model_type: name
        for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if name in SUPPORTED_ARCHITECTURES and model_type not in ENCODERS
    }


def architecture_of(config: Any) -> str:
    """The name under which a model is mapped, or an error that says why it cannot be."""
    kind = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{kind} is an encoder-decoder model; lenstap follows a single stack")
    if kind in ENCODERS:
        return str(kind)
    text = config.get_text_config()
    if (streams := getattr(text, "hc_mult", 0) or getattr(text, "altup_num_inputs", 0)) > 1:
        raise InputError(f"{kind} keeps {streams} residual streams; lenstap follows a single one")
    declared = getattr(config, "architectures", None) or ()
    # A wrapper comes first: its language model, loaded alone, has a model type of its own.
    for name in (wrapper_of(config), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind), *declared):
        name = _SAME_LAYOUT.get(name or "", name)
        if name in SUPPORTED_ARCHITECTURES and not name.endswith("MaskedLM"):
            return str(name)
    raise InputError(
        f"model type {kind!r} is not supported: TransformerLens has no causal adapter for it, and "
        f"it is none of {', '.join(ENCODERS)}. In Python, lt.adapt maps a model by hand"
    )


def wrapper_of(config: Any) -> str | None:
    """The name of the class that joins this language model to a vision tower, if there is one."""
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)


def is_causal(config: Any) -> bool:
    if config.model_type in ENCODERS:
        return bool(getattr(config, "is_decoder", False))
    text = config.get_text_config()
    both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return not both_ways and getattr(text, "is_causal", None) is not False


def paths_of(config: Any) -> PartPaths:
    architecture = architecture_of(config)
    if architecture in ENCODERS:
        blocks, parts = ENCODERS[architecture]
        return PartPaths(blocks, None, parts, config.num_attention_heads, config.hidden_size)
    # Some adapters ask for libraries that only a bridge would use, such as torchvision.
    only_map = type("Map", (SUPPORTED_ARCHITECTURES[architecture],), {"required_libraries": []})
    try:
        # Building the bridge's config writes to the one that it is given.
        adapter: Any = only_map(
            build_bridge_config_from_hf(
                copy.deepcopy(config), architecture, architecture, torch.float32
            )
        )
    except Exception as error:
        raise InputError(
            f"TransformerLens cannot map this {architecture}: {first_line(error)}"
        ) from error
    stack, norm = (adapter.component_mapping.get(name) for name in ("blocks", "ln_final"))
    return PartPaths(
        getattr(stack, "name", None),
        # The adapter takes every OPT with a narrow embedding for one without a final norm.
        _OPT_NORM if config.model_type == "opt" else getattr(norm, "name", None),
        dict(_flattened(getattr(stack, "submodules", {}))),
        adapter.cfg.n_heads,
        adapter.cfg.d_model,
    )


def head_of(model: Any) -> tuple[Prediction | None, tuple[HeadStep, ...]]:
    """What the model predicts, and the steps from its final state to logits."""
    classes, kind = [cls.__name__ for cls in type(model).__mro__], model.config.model_type
    plain: Any = find(model, "score") or find(model, "classifier")
    if any(name.endswith("ForSequenceClassification") for name in classes):
        predicts, listed = "classes", _HEADS.get((kind, "classes"))
    elif any(name.endswith("ForTokenClassification") for name in classes):
        predicts, listed = "tags", None
    else:
        predicts = "next" if is_causal(model.config) else "mask"
        listed = _HEADS.get((kind, "tokens"))
        plain = model.get_output_embeddings()
    steps = [find(model, step) if isinstance(step, str) else step for step in listed or [plain]]
    if kind == "opt" and (narrowing := find(model, "model.decoder.project_out")) is not None:
        steps.insert(0, narrowing)
    if any(step is None for step in steps):
        return None, ()
    return predicts, tuple(steps)  # type: ignore[return-value, arg-type]


def find(root: nn.Module, path: str | None) -> nn.Module | None:
    if not path:
        return None
    found: Any = root
    steps = path.split(".")
    # A model without its head lacks the first step of every path.
    if steps[0] == getattr(type(root), "base_model_prefix", None):
        found, steps = root.base_model, steps[1:]
    for step in steps:
        found = getattr(found, step, None)
    return found if isinstance(found, nn.Module) else None


def _flattened(components: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, component in components.items():
        if component.name:
            yield name, component.name
        # A component without a name, such as OPT's MLP, has its parts directly on the owner.
        prefix = f"{component.name}." if component.name else ""
        yield from ((f"{name}.{n}", prefix + path) for n, path in _flattened(component.submodules))
