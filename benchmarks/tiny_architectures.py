"""A tiny random model of any architecture, made by shrinking its default config."""

from typing import Any

import torch
from transformers import AutoConfig

from lenstap.instrument.model.loading import auto_class

LAYERS, WIDTH, HEADS, HEAD_WIDTH = 4, 64, 4, 16
MOST_PARAMETERS = 20_000_000
_SIZES = (
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers"),
    (WIDTH, "hidden_size n_embd d_model dim embed_dim word_embed_proj_dim"),
    (HEADS, "num_attention_heads n_head n_heads num_heads num_key_value_heads"),
    (HEADS, "linear_num_key_heads linear_num_value_heads"),
    (HEAD_WIDTH, "head_dim global_head_dim v_head_dim kv_channels kv_lora_rank q_lora_rank"),
    (HEAD_WIDTH, "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input"),
    (96, "hidden_dim"),
    (96, "intermediate_size ffn_dim ffn_hidden_size moe_intermediate_size intermediate_size_mlp"),
    (96, "shared_expert_intermediate_size shared_intermediate_size dense_intermediate_size"),
    (8, "rotary_dim qk_rope_head_dim qk_nope_head_dim"),
    (8, "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts"),
    (1, "n_group topk_group first_k_dense_replace"),
    (512, "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len"),
    # Large enough that attention is far from uniform, so that a wrong position shows.
    (0.1, "initializer_range init_std"),
)
_SMALL = {name: size for size, names in _SIZES for name in names.split()}
_HYBRID = ["linear_attention", "full_attention"] * 2
#: Settings that depend on each other in ways that shrinking does not see.
_SPECIAL: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"head_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": HEAD_WIDTH},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": HEADS},
    "youtu": {"head_dim": 8},
}


def tiny_model(model_type: str) -> Any:
    default = AutoConfig.for_model(model_type)
    config = _shrunk(default, _SPECIAL.get(model_type, {}))
    with torch.device("meta"):
        size = sum(p.numel() for p in auto_class(config).from_config(config).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"the shrunken config still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    # Norms start as ones and biases as zeros, which would hide mistakes about both.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def _shrunk(config: Any, special: dict[str, Any]) -> Any:
    """Only what changes is passed, so that the config derives the rest again."""
    settings = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and getattr(config, name) is not None:
            inner = getattr(config, name)
            settings[name] = _shrunk(inner, special if name == "text_config" else {}).to_dict()
        elif name in _SMALL and (isinstance(value, int | float) or "expert" in name):
            settings[name] = _SMALL[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            settings[name] = 1 + len(settings) % 50
        elif name in ("layer_types", "layers_block_type") and value:
            kinds = list(dict.fromkeys(value))
            settings[name] = (kinds * LAYERS)[:LAYERS]
    if "text_config" not in settings:
        settings |= special
    return type(config)(**settings)
