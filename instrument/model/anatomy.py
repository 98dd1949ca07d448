"""Where a model keeps its parts. The only module that knows TransformerLens's adapters.

An adapter is used as a map and nothing more: booting a bridge would rewrite the user's model.
"""

import copy
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lenstap.core.errors import InputError, first_line

_user_log_level = logging.getLogger("transformers").level
from transformer_lens.factories.architecture_adapter_factory import (  # noqa: E402
    SUPPORTED_ARCHITECTURES,
    ArchitectureAdapterFactory,
)
from transformer_lens.model_bridge.sources import build_bridge_config_from_hf  # noqa: E402

# Importing the bridge silences transformers' warnings for the whole process.
logging.getLogger("transformers").setLevel(_user_log_level)


@dataclass(frozen=True, eq=False)
class Block:
    """One block and its parts. A part that the architecture lacks is None."""

    module: nn.Module
    attention: nn.Module | None
    mlp: nn.Module | None
    #: The attention's output projection, whose input is the heads side by side.
    head_mixer: nn.Module | None
    #: The modules whose outputs are added to the residual stream.
    attention_writer: nn.Module | None
    mlp_writer: nn.Module | None
    #: Every part that the adapter names, by its path there: "ln1", "attn.qkv", "mlp.out".
    parts: dict[str, nn.Module]


@dataclass(frozen=True, eq=False)
class Anatomy:
    """The parts of a causal language model, found without changing it."""

    #: The Hugging Face model, inside whatever wraps it.
    model: Any
    #: The module that runs the embedding, the blocks and the final norm.
    trunk: nn.Module
    embedding: nn.Module
    blocks: tuple[Block, ...]
    final_norm: nn.Module | None
    unembedding: nn.Module | None
    d_model: int
    n_heads: int

    @classmethod
    def of(cls, model: object) -> "Anatomy":
        """Map a Hugging Face model, wrapped or not, or a TransformerBridge."""
        inner = unwrap(model)
        adapter = _adapter(inner)
        parts = adapter.component_mapping
        stack = _find(inner, parts.get("blocks"))
        if not isinstance(stack, nn.ModuleList) or not len(stack):
            raise InputError(f"{type(inner).__name__} has no single stack of blocks to watch")
        return cls(
            model=inner,
            trunk=next(m for m in inner.modules() if any(c is stack for c in m.children())),
            embedding=inner.get_input_embeddings(),
            blocks=tuple(_block(module, parts["blocks"].submodules) for module in stack),
            final_norm=_find(inner, parts.get("ln_final")),
            unembedding=inner.get_output_embeddings(),
            d_model=adapter.cfg.d_model,
            n_heads=adapter.cfg.n_heads,
        )

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def n_states(self) -> int:
        return self.n_layers + 2

    @property
    def config(self) -> Any:
        """The language model's config, also where it sits inside a multimodal one."""
        return self.model.config.get_text_config()

    @property
    def name(self) -> str:
        return str(self.model.config.name_or_path or type(self.model).__name__)

    @property
    def device(self) -> torch.device:
        """Where token ids go."""
        return next(self.embedding.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.embedding.parameters()).dtype

    @property
    def vocab_size(self) -> int:
        return int(next(self.embedding.parameters()).shape[0])

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config, "max_position_embeddings", None)
        return length or getattr(self.config, "max_seq_len", None)


def is_bridge(model: object) -> bool:
    bridge = sys.modules["transformer_lens.model_bridge"].TransformerBridge
    return isinstance(model, bridge)


def unwrap(model: object) -> Any:
    """The Hugging Face model inside DDP, PEFT, torch.compile, a bridge or a user's module."""
    if not isinstance(model, nn.Module):
        raise InputError(
            "expected a Hugging Face causal language model or a TransformerBridge, got "
            f"{type(model).__name__}; lenstap.load_model(name) loads one"
        )
    found = list({id(inner): inner for inner in _outermost_models(model)}.values())
    if len(found) != 1:
        raise InputError(
            f"{type(model).__name__} holds {len(found)} Hugging Face models; pass exactly one"
        )
    return found[0]


def causal_architectures() -> dict[str, str]:
    """Class names by model type, for what both transformers and TransformerLens know."""
    return {
        model_type: name
        for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if name in SUPPORTED_ARCHITECTURES
    }


def architecture_of(config: Any) -> str:
    """TransformerLens's name for a causal model's architecture, or an error that says why not."""
    kind = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{kind} is an encoder-decoder model; lenstap needs a causal one")
    if kind in ("bert", "roberta") and not config.is_decoder:
        raise InputError(f"{kind} reads text in both directions; lenstap needs a causal model")
    text = config.get_text_config()
    if (streams := getattr(text, "hc_mult", 0) or getattr(text, "altup_num_inputs", 0)) > 1:
        raise InputError(f"{kind} keeps {streams} residual streams; lenstap follows a single one")
    declared = getattr(config, "architectures", None) or ()
    for name in (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind), *declared):
        if name in SUPPORTED_ARCHITECTURES and not name.endswith("MaskedLM"):
            return str(name)
    raise InputError(
        f"model type {kind!r} is not supported: TransformerLens has no causal adapter for it"
    )


def _outermost_models(module: nn.Module) -> Iterator[nn.Module]:
    if is_bridge(module):
        yield module.original_model  # type: ignore[misc]
    elif isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _adapter(model: Any) -> Any:
    architecture = architecture_of(model.config)
    try:
        # Building the bridge's config writes to the one that it is given.
        config = build_bridge_config_from_hf(
            copy.deepcopy(model.config), architecture, architecture, torch.float32
        )
        return ArchitectureAdapterFactory.select_architecture_adapter(config)
    except Exception as error:
        raise InputError(
            f"TransformerLens cannot map this {architecture}: {first_line(error)}"
        ) from error


def _find(root: nn.Module | None, component: Any) -> nn.Module | None:
    path = getattr(component, "name", None)
    if root is None or not path:
        return None
    steps = path.split(".")
    # A model without its head lacks the first step of every path.
    if isinstance(root, PreTrainedModel) and steps[0] == root.base_model_prefix:
        root, steps = root.base_model, steps[1:]
    found: Any = root
    for step in steps:
        found = getattr(found, step, None)
    return found if isinstance(found, nn.Module) else None


def _parts(owner: nn.Module, components: dict[str, Any]) -> Iterator[tuple[str, nn.Module]]:
    for name, component in components.items():
        if (found := _find(owner, component)) is not None:
            yield name, found
        # A component without a name, such as OPT's MLP, has its parts directly on the owner.
        if (inner := found if component.name else owner) is not None:
            yield from ((f"{name}.{n}", m) for n, m in _parts(inner, component.submodules))


def _block(module: nn.Module, components: dict[str, Any]) -> Block:
    parts = dict(_parts(module, components))

    def first(*names: str) -> nn.Module | None:
        return next((parts[name] for name in names if name in parts), None)

    # Projections come before whole sublayers, some of which add the residual themselves.
    return Block(
        module=module,
        attention=first("attn"),
        mlp=first("mlp"),
        head_mixer=first("attn.o"),
        attention_writer=first("ln1_post", "attn.o", "attn"),
        mlp_writer=first("ln2_post", "mlp.out", "mlp"),
        parts=parts,
    )
