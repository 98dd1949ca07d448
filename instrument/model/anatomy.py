"""One map of a model's parts, found without changing it."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from lenstap.core.errors import InputError
from lenstap.instrument.model.architectures import (
    ENCODERS,
    HeadStep,
    Prediction,
    find,
    head_of,
    is_causal,
    paths_of,
)
from lenstap.instrument.model.weights import device_of, require_whole_stream, shape_of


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
    #: Every part that is mapped, by TransformerLens's name: "ln1", "attn.qkv", "mlp.out".
    parts: dict[str, nn.Module]

    @classmethod
    def of(cls, module: nn.Module, paths: Mapping[str, str]) -> "Block":
        found = {name: find(module, path) for name, path in paths.items()}
        parts = {name: part for name, part in found.items() if part is not None}
        # In OLMo's hybrid, the norm that follows attention has the name of the one before an MLP.
        if "ln1" not in parts and {"ln2", "ln2_post"} <= set(parts):
            parts["ln1_post"] = parts.pop("ln2")

        def first(*names: str) -> nn.Module | None:
            return next((parts[name] for name in names if name in parts), None)

        # Projections come before whole sublayers, some of which add the residual themselves.
        return cls(
            module=module,
            attention=first("attn"),
            mlp=first("mlp"),
            head_mixer=first("attn.o"),
            attention_writer=first("ln1_post", "attn.o", "attn"),
            mlp_writer=first("ln2_post", "mlp.out", "mlp"),
            parts=parts,
        )


@dataclass(frozen=True, eq=False)
class Anatomy:
    """The parts of a model. It stands for the model wherever lenstap takes one."""

    #: The Hugging Face model inside whatever wraps it, or the module given to `adapt`.
    model: Any
    #: What a study calls: PEFT's wrapper if there is one, and otherwise the model.
    outermost: nn.Module
    #: The language model's config, also where it sits inside a multimodal one.
    config: Any
    #: The module that runs the embedding, the blocks and the final norm.
    trunk: nn.Module
    embedding: nn.Module
    blocks: tuple[Block, ...]
    final_norm: nn.Module | None
    #: From the final state to logits. The last step is a linear layer.
    head_steps: tuple[HeadStep, ...]
    #: None without a head.
    predicts: Prediction | None
    #: Whether a token's states depend on earlier tokens alone.
    causal: bool
    d_model: int
    n_heads: int
    #: Mapped by hand: the trunk is the whole model, and takes token ids as its first argument.
    adapted: bool = False
    #: Why studies refuse this model, if they do. The user's own loop can still be watched.
    needs_wrapper: str | None = None

    def __post_init__(self) -> None:
        require_whole_stream(self.model, (block.parts for block in self.blocks))

    @classmethod
    def of(cls, model: object) -> "Anatomy":
        """Map a Hugging Face model, wrapped or not, a TransformerBridge or what `adapt` gave."""
        if isinstance(model, Anatomy):
            return model
        inner = _only_model(model)
        if isinstance(inner, Adapted):
            return replace(inner.anatomy)
        require_whole_stream(inner, ())
        paths, embedding = paths_of(inner.config), inner.get_input_embeddings()
        stack = find(inner, paths.blocks)
        if not isinstance(stack, nn.ModuleList) or not len(stack):
            raise InputError(f"{type(inner).__name__} has no single stack of blocks to watch")
        predicts, head_steps = head_of(inner)
        holder = next(m for m in inner.modules() if any(c is stack for c in m.children()))
        return cls(
            model=inner,
            outermost=_peft_wrapper(model) or inner,
            config=inner.config.get_text_config(),
            # An encoder's blocks sit in a module that takes no token ids.
            trunk=inner.base_model if inner.config.model_type in ENCODERS else holder,
            embedding=embedding,
            blocks=tuple(Block.of(module, paths.parts) for module in stack),
            final_norm=find(inner, paths.final_norm),
            head_steps=head_steps,
            predicts=predicts,
            causal=is_causal(inner.config),
            d_model=paths.d_model,
            n_heads=paths.n_heads,
            needs_wrapper=learned_prompt(model),
        )

    @property
    def unembedding(self) -> nn.Module | None:
        """The head's last layer. For logits, use `Unembedding.of`."""
        last = self.head_steps[-1] if self.head_steps else None
        return last if isinstance(last, nn.Module) else None

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def n_states(self) -> int:
        return self.n_layers + 2

    @property
    def post_norm(self) -> bool:
        """Whether a block normalises the stream itself, after each sublayer has added to it."""
        after = getattr(self.config, "do_layer_norm_before", True) is False
        return after or self.config.model_type in (*ENCODERS, "openai-gpt")

    @property
    def depends_on_batch(self) -> bool:
        """bitsandbytes' 8-bit layers choose which columns to keep exact from the whole batch."""
        layers = (m for m in self.model.modules() if type(m).__name__ == "Linear8bitLt")
        return any(layer.state.threshold > 0 for layer in layers)

    @property
    def name(self) -> str:
        config = self.config if self.adapted else self.model.config
        return str(config.name_or_path or type(self.model).__name__)

    @property
    def device(self) -> torch.device:
        """Where token ids go."""
        return device_of(self.embedding)

    @property
    def dtype(self) -> torch.dtype:
        weights = (p for module in (self.embedding, self.model) for p in module.parameters())
        return next(p.dtype for p in weights if p.is_floating_point())

    @property
    def vocab_size(self) -> int:
        return shape_of(next(self.embedding.parameters()))[0]

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config, "max_position_embeddings", None)
        if self.config.model_type == "roberta":  # Its positions start after the padding id.
            return int(length - self.config.pad_token_id - 1)
        return length or getattr(self.config, "max_seq_len", None)


class Adapted(nn.Module):
    """A hand-written model with its map, as `lt.adapt` returns it. Calling it calls the model."""

    def __init__(self, anatomy: Anatomy) -> None:
        super().__init__()
        self.module, self.anatomy = anatomy.model, anatomy

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def is_bridge(model: object) -> bool:
    bridge = sys.modules["transformer_lens.model_bridge"].TransformerBridge
    return isinstance(model, bridge)


def unwrap(model: object) -> Any:
    """The model inside DDP, PEFT, torch.compile, a bridge or a user's module."""
    if isinstance(model, Anatomy):
        return model.model
    inner = _only_model(model)
    return inner.module if isinstance(inner, Adapted) else inner


def learned_prompt(model: Any) -> str | None:
    """Says so if PEFT puts learned tokens before the text, which it does outside the model."""
    for module in model.modules():
        if "prompt_encoder" in dict(module.named_children()) and hasattr(module, "peft_config"):
            kind = module.active_peft_config.peft_type.value.lower().replace("_", " ")
            return (
                f"this model uses {kind}, whose learned tokens take positions that no prompt "
                "has, so a study cannot run it. Use lt.watch around your own calls, or pass "
                "model.get_base_model() to study the untuned model"
            )
    return None


def _peft_wrapper(model: Any) -> nn.Module | None:
    peft = sys.modules.get("peft")
    kinds = (peft.PeftModel, peft.PeftMixedModel) if peft else ()
    return next((module for module in model.modules() if isinstance(module, kinds)), None)


def _only_model(model: object) -> Any:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"expected a Hugging Face model or a TransformerBridge, got {type(model).__name__}; "
            "lenstap.load_model(name) loads one"
        )
    found = list({id(inner): inner for inner in _models_in(model)}.values())
    if len(found) != 1:
        advice = "pass exactly one" if found else "lt.adapt maps a hand-written model"
        raise InputError(f"{type(model).__name__} holds {len(found)} Hugging Face models; {advice}")
    return found[0]


def _models_in(module: nn.Module) -> Iterator[nn.Module]:
    if is_bridge(module):
        yield module.original_model  # type: ignore[misc]
    elif isinstance(module, PreTrainedModel | Adapted):
        yield module
    else:
        for child in module.children():
            yield from _models_in(child)
