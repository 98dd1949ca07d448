"""Tiny random multimodal models, and what their processors would give for a picture."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, BatchFeature

from tests.models import CONTEXT, HEADS, LAYERS, VOCAB, WIDTH, tiny_tokenizer

#: The placeholder's id, which the tiny tokenizers never give, and how many a picture takes.
IMAGE, IMAGE_SLOTS = VOCAB - 1, 4
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "head_dim": WIDTH // HEADS,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
}
_SIZES = {"hidden_size": 16, "intermediate_size": 64, "patch_size": 4, "initializer_range": 0.2}
_TOWER = _SIZES | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_LLAMA = {"model_type": "llama"}
_QWEN = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 1.0,
        "mrope_section": [2, 1, 1],
    },
}
#: The settings of the language model, of the vision tower and of the wrapper.
_WRAPPERS = {
    "idefics3": (_LLAMA, _TOWER, {"scale_factor": 2, "pad_token_id": 0}),
    "smolvlm": (_LLAMA, _TOWER, {"scale_factor": 2, "pad_token_id": 0}),
    "llava": (_LLAMA, _TOWER | {"model_type": "clip_vision_model", "patch_size": 8}, {}),
    "gemma3": (
        {"sliding_window": 6, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
        _TOWER,
        {"mm_tokens_per_image": 4, "boi_token_index": IMAGE - 1, "eoi_token_index": IMAGE - 2},
    ),
    "qwen3_5": (
        _QWEN,
        _SIZES | {"depth": 1, "num_heads": 2, "out_hidden_size": WIDTH, "temporal_patch_size": 1},
        {"vision_start_token_id": IMAGE - 1, "vision_end_token_id": IMAGE - 2},
    ),
    "llama4": (
        {
            "num_local_experts": 2,
            "intermediate_size_mlp": 64,
            "attention_chunk_size": 6,
            "no_rope_layer_interval": 3,
        },
        _TOWER
        | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 16),
        {},
    ),
    "mistral3": ({"model_type": "mistral"}, _TOWER | {"model_type": "pixtral", "head_dim": 8}, {}),
}
WRAPPERS = tuple(_WRAPPERS)


def tiny_multimodal(family="idefics3", *, seed=0, **text_settings):
    """A fresh model in eval mode. "idefics3" is SmolVLM's type, and "smolvlm" is SmolVLM2's."""
    text, vision, outer = _WRAPPERS[family]
    config = AutoConfig.for_model(
        family, text_config=_TEXT | text | text_settings, vision_config=dict(vision), **outer
    )
    config.image_token_id = IMAGE
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config)
        # Norms start as ones, and biases and Gemma's projector as zeros.
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def tiny_llava_and_processor():
    """As in LLaVA's checkpoints, the chat template is the processor's, and not the tokenizer's."""
    model, tokenizer = tiny_multimodal("llava"), tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    return model, transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=8,
        chat_template="{% for m in messages %}{{ m.role }}>{% for part in m['content'] %}"
        "{{ part['text'] or '<image>' }}{% endfor %}<e>{% endfor %}",
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )


def with_picture(family="idefics3", before=(5, 6), after=(7, 8, 9), *, seed=0):
    """One prompt as the family's processor gives it. `seed` chooses the picture."""
    token_ids = torch.tensor([[*before, *[IMAGE] * IMAGE_SLOTS, *after]])
    pixels = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    is_image = (token_ids == IMAGE).long()
    tiled = {
        "pixel_values": pixels[None],
        "pixel_attention_mask": torch.ones(1, 1, 16, 16, dtype=torch.long),
    }
    own = {
        "idefics3": tiled,
        "smolvlm": tiled,
        "gemma3": {"token_type_ids": is_image},
        "qwen3_5": {  # One row for each patch, and none for the prompt.
            "pixel_values": pixels.view(16, -1),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": is_image,
        },
        "mistral3": {"image_sizes": torch.tensor([[16, 16]])},
    }
    plain = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    return BatchFeature(plain | {"pixel_values": pixels} | own.get(family, {}))
