"""A map of a hand-written model, given by its author."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from lenstap.core.errors import InputError, require_count
from lenstap.instrument.model.anatomy import Adapted, Anatomy, Block

PARTS = (
    *("ln1", "attn", "attn.q", "attn.k", "attn.v", "attn.qkv", "attn.o"),
    *("ln2", "mlp", "mlp.in", "mlp.gate", "mlp.out"),
)


def adapt(
    model: nn.Module,
    *,
    blocks: Iterable[nn.Module],
    embedding: nn.Module,
    final_norm: nn.Module | None = None,
    unembedding: nn.Module | None = None,
    parts: Mapping[str, str] | None = None,
    n_heads: int | None = None,
    context_length: int | None = None,
    causal: bool = True,
) -> Adapted:
    """Map a hand-written model, so that the result stands wherever a model does.

        mine = lt.adapt(gpt, blocks=gpt.stack, embedding=gpt.table, final_norm=gpt.norm,
                        unembedding=gpt.head)

    The model is not changed, and your loop goes on calling it. It must take token ids
    [rows, slots] as its first argument, and return logits, alone or first. Each block takes the
    stream [rows, slots, d_model] first, and returns it, alone or first. `lt.check` tests the map.

    Args:
        parts: Attribute paths inside a block, for the sites within it, such as
            `{"attn": "attn", "attn.o": "attn.c_proj", "mlp": "mlp", "mlp.out": "mlp.c_proj"}`.
        n_heads: Needed for the sites that are split by head.
        context_length: The most tokens that the model can read.
        causal: False if a token sees later ones. The forward must then take `attention_mask`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"adapt needs a torch module; got {type(model).__name__}")
    stack = list(blocks) if isinstance(blocks, Iterable) else []
    if not stack:
        raise InputError("blocks must list the model's blocks in order, as a ModuleList does")
    ends = {"embedding": embedding, "final_norm": final_norm, "unembedding": unembedding}
    named: dict[str, object] = {f"blocks[{layer}]": block for layer, block in enumerate(stack)}
    named |= {name: part for name, part in ends.items() if part is not None or name == "embedding"}
    inside = {id(module) for module in model.modules()}
    for name, part in named.items():
        if id(part) not in inside:
            raise InputError(f"{name} must be a module inside the model; got {type(part).__name__}")
    table = next(embedding.parameters(), None)
    if table is None or table.ndim != 2:
        raise InputError("embedding must be the table of token embeddings, such as nn.Embedding")
    for name, size in (("n_heads", n_heads), ("context_length", context_length)):
        if size is not None:
            require_count(name, size)
    settings: dict[str, Any] = {"max_position_embeddings": context_length}
    anatomy = Anatomy(
        model=model,
        outermost=model,
        config=PreTrainedConfig(**settings),
        trunk=model,
        embedding=embedding,
        blocks=tuple(_block(module, parts or {}) for module in stack),
        final_norm=final_norm,
        head_steps=() if unembedding is None else (unembedding,),
        predicts=None if unembedding is None else "next" if causal else "mask",
        causal=causal,
        d_model=getattr(embedding, "embedding_dim", table.shape[1]),
        n_heads=n_heads or 0,
        adapted=True,
    )
    return Adapted(anatomy)


def _block(module: nn.Module, paths: Mapping[str, str]) -> Block:
    if isinstance(module, nn.TransformerEncoderLayer) and not module.self_attn.batch_first:
        raise InputError(
            "a block must take [rows, slots, d_model], but this one takes slots first; build it "
            "with batch_first=True, which has the same weights"
        )
    block = Block.of(module, paths)
    for name, path in paths.items():
        if name not in PARTS:
            raise InputError(f"unknown part {name!r}; the parts are {', '.join(PARTS)}")
        if name not in block.parts:
            raise InputError(f"{type(module).__name__} has no module {path!r} to be its {name}")
    return block
