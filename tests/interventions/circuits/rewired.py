"""Edge patches by plain torch hooks, with each family's layout written out by hand."""

from functools import partial

import torch

from tests.models import HEADS, LAYERS, WIDTH, tiny_model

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
    "granite": _LLAMA,
    "llama4_text": _LLAMA,
    "gemma3_text": (*_LLAMA[:3], "pre_feedforward_layernorm", *_LLAMA[4:]),
    "olmo2": (*_LLAMA[:2], None, None, *_LLAMA[4:]),
}
_NORMS_AFTER = ("gemma3_text", "olmo2")
_SETTINGS = {
    "granite": {"embedding_multiplier": 12.0, "residual_multiplier": 0.4, "logits_scaling": 2.0},
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 64, "moe_layers": [0, 2]},
    "gemma3_text": {"sliding_window": 4, "query_pre_attn_scalar": 12},
}


def model_of(family):
    return tiny_model(family, **_SETTINGS.get(family, {}))


class Writes(dict):
    """Each sender's write. A head's comes before any norm that follows attention."""

    def __init__(self):
        #: For each block: its attention's whole output, and how that gets to the stream.
        self.attention = {}

    def moved(self, other, senders):
        """How this run's stream changes if these senders write as in the other run."""
        change = sum(other[name] - self[name] for name in senders if name[0] != "a")
        for layer, (whole, land) in self.attention.items():
            if heads := [name for name in senders if name.startswith(f"a{layer}.")]:
                change = change + land(whole + sum(other[h] - self[h] for h in heads)) - land(whole)
        return change


def _columns(family, kind, head):
    third = "qkv".index(kind)
    start = {"gpt2": third * HEADS + head, "gpt_neox": 3 * head + third}.get(family, head)
    return slice(start * D_HEAD, (start + 1) * D_HEAD)


def run(model, tokens, added=lambda receiver, writes: None, embedding=None):
    """The logits, and every sender's write. `added` gives what one receiver reads on top."""
    family = model.config.model_type
    stack, final_norm, ln1, ln2, projection, mixer = PATHS[family]
    kv_heads = getattr(model.config, "num_key_value_heads", HEADS)
    writes, streams, handles = Writes(), {}, []

    def enter(module, args):
        writes["input"] = args[0] if embedding is None else embedding
        return writes["input"], *args[1:]

    def hook_block(layer, block):
        mlp = block.feed_forward if family == "llama4_text" else block.mlp
        scale = getattr(block, "residual_multiplier", 1)

        def landed(norm, output):
            return scale * (
                getattr(block, norm).forward(output) if family in _NORMS_AFTER else output
            )

        def normed(name, receiver, unnormed):
            if (change := added(receiver, writes)) is None:
                return None
            if name is None:
                return unnormed + change
            return (norm := block.get_submodule(name)).forward(streams[norm] + change)

        def note_mlp(module, args, output):
            output = (output[0] if isinstance(output, tuple) else output).view(*tokens.shape, -1)
            writes[f"m{layer}"] = landed("post_feedforward_layernorm", output)

        def project(kind, module, args, output):
            output = output.clone()
            for head in range(HEADS if kind == "q" else kv_heads):
                own = normed(ln1, f"a{layer}.h{head}<{kind}>", args[0])
                if own is not None:
                    columns = _columns(family, kind, head)
                    output[..., columns] = module.forward(own)[..., columns]
            return output

        def mix(module, args):
            land = partial(landed, "post_attention_layernorm")
            writes.attention[layer] = module.forward(args[0]), land
            for head in range(HEADS):
                alone = args[0] * (torch.arange(WIDTH) // D_HEAD == head)
                writes[f"a{layer}.h{head}"] = module.forward(alone) - module.forward(0 * alone)

        for name in {ln1, ln2} - {None}:
            yield block.get_submodule(name).register_forward_pre_hook(
                lambda norm, args: streams.update({norm: args[0]})
            )
        for kind in "qkv":
            yield block.get_submodule(projection.format(kind)).register_forward_hook(
                lambda *call, kind=kind: project(kind, *call)
            )
        yield block.get_submodule(mixer).register_forward_pre_hook(mix)
        yield mlp.register_forward_pre_hook(lambda _, args: normed(ln2, f"m{layer}", args[0]))
        yield mlp.register_forward_hook(note_mlp)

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
