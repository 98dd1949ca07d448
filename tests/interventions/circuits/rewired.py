"""Edge patches by plain torch hooks, with each family's layout written out by hand."""

import torch

from tests.models import HEADS, LAYERS, WIDTH

D_HEAD = WIDTH // HEADS
_LLAMA = (
    "model.layers",
    "model.norm",
    "input_layernorm",
    "post_attention_layernorm",
    "self_attn.{}_proj",
    "self_attn.o_proj",
)
#: Blocks, final norm, attention's norm, the MLP's norm, projections, output projection.
PATHS = {
    "gpt2": ("transformer.h", "transformer.ln_f", "ln_1", "ln_2", "attn.c_attn", "attn.c_proj"),
    "gpt_neox": (
        "gpt_neox.layers",
        "gpt_neox.final_layer_norm",
        "input_layernorm",
        "post_attention_layernorm",
        "attention.query_key_value",
        "attention.dense",
    ),
    "gptj": ("transformer.h", "transformer.ln_f", "ln_1", "ln_1", "attn.{}_proj", "attn.out_proj"),
    "llama": _LLAMA,
    "qwen3": _LLAMA,
}


def _columns(family, kind, head):
    third = "qkv".index(kind)
    start = {"gpt2": third * HEADS + head, "gpt_neox": 3 * head + third}.get(family, head)
    return slice(start * D_HEAD, (start + 1) * D_HEAD)


def run(model, tokens, added=lambda receiver, writes: None, embedding=None):
    """The logits, and every sender's write. `added` gives what one receiver reads on top."""
    family = model.config.model_type
    stack, final_norm, ln1, ln2, projection, mixer = PATHS[family]
    kv_heads = getattr(model.config, "num_key_value_heads", HEADS)
    writes, streams, handles = {}, {}, []

    def enter(module, args):
        writes["input"] = args[0] if embedding is None else embedding
        return writes["input"], *args[1:]

    def hook_block(layer, block):
        def normed(norm, receiver):
            change = added(receiver, writes)
            return None if change is None else norm.forward(streams[norm] + change)

        def project(kind, module, args, output):
            output = output.clone()
            for head in range(HEADS if kind == "q" else kv_heads):
                own = normed(block.get_submodule(ln1), f"a{layer}.h{head}<{kind}>")
                if own is not None:
                    columns = _columns(family, kind, head)
                    output[..., columns] = module.forward(own)[..., columns]
            return output

        def mix(module, args):
            for head in range(HEADS):
                alone = args[0] * (torch.arange(WIDTH) // D_HEAD == head)
                writes[f"a{layer}.h{head}"] = module.forward(alone) - module.forward(0 * alone)

        for name in {ln1, ln2}:
            yield block.get_submodule(name).register_forward_pre_hook(
                lambda norm, args: streams.update({norm: args[0]})
            )
        for kind in "qkv":
            yield block.get_submodule(projection.format(kind)).register_forward_hook(
                lambda *call, kind=kind: project(kind, *call)
            )
        yield block.get_submodule(mixer).register_forward_pre_hook(mix)
        yield block.mlp.register_forward_pre_hook(
            lambda *_: normed(block.get_submodule(ln2), f"m{layer}")
        )
        yield block.mlp.register_forward_hook(lambda _, __, out: writes.update({f"m{layer}": out}))

    def finish(module, args):
        change = added("logits", writes)
        return None if change is None else args[0] + change

    blocks = model.get_submodule(stack)
    handles.append(blocks[0].register_forward_pre_hook(enter))
    for layer in range(LAYERS):
        handles += hook_block(layer, blocks[layer])
    handles.append(model.get_submodule(final_norm).register_forward_pre_hook(finish))
    try:
        return model(tokens).logits, writes
    finally:
        for handle in handles:
            handle.remove()
