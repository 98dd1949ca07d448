"""The kinds of model: tiny and random, but configured as real checkpoints are.

To add one, add a line to `MODELS`. Its parts are named here by hand, so that the oracle does not
lean on lenstap's own map.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from unittest import mock

import peft
import pytest
import torch
from accelerate import dispatch_model
from transformers import AttentionInterface

from tests.models import HEADS, VOCAB, WIDTH, tiny_adapted, tiny_model, tiny_tokenizer
from tests.multimodal import tiny_multimodal
from tests.stand_in import installed

#: Room for the prompt of `lt.decide`.
CONTEXT = 256
#: Shorter than most prompts, as a real window is shorter than a real text.
WINDOW = 6
LEARNED_TOKENS = 3


@dataclass(frozen=True, eq=False)
class Model:
    #: Gives a fresh model, the same each time.
    build: Callable
    #: The path of its blocks.
    blocks: str = "model.layers"
    #: What its logits score: "next", "mask" or "classes".
    predicts: str = "next"
    #: Whether each class has a probability of its own, and not a share of a softmax.
    sigmoid: bool = False
    encoder: bool = False
    #: Whether it reads `token_type_ids` as the segments of a pair.
    segments: bool = False
    #: Its family in tests/multimodal.py, if it takes pictures.
    pictures: str | None = None
    #: Hand-written: it takes token ids alone, and has no `generate`.
    bare: bool = False
    #: How many positions PEFT puts before the text.
    learned_tokens: int = 0
    #: What must be open while it is built and run. Such a model is built again for each cell.
    needs: Callable = nullcontext
    device: str = "cpu"


def _tiny(family, **settings):
    return partial(tiny_model, family, **{"max_position_embeddings": CONTEXT} | settings)


def _classifier(family, labels, **settings):
    head = "ForSequenceClassification"
    return _tiny(family, head=head, num_labels=labels, pad_token_id=0, **settings)


def _multimodal(family, blocks="model.language_model.layers"):
    build = partial(tiny_multimodal, family, max_position_embeddings=CONTEXT)
    return Model(build, blocks, pictures=family)


def _tuned(config, **settings):
    def build():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = peft.get_peft_model(_tiny("llama")(), config(task_type="CAUSAL_LM", **settings))
            # An adapter starts by changing nothing.
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.data += 0.2 * torch.randn_like(weight)
        return model.eval()

    if learned := settings.get("num_virtual_tokens", 0):
        return Model(build, "base_model.model.layers", learned_tokens=learned)
    return Model(build, "base_model.model.model.layers")


def _flash_kernel(_, query, key, value, attention_mask, scaling=None, **__):
    """Takes what FlashAttention takes. The failure is no Exception, so that no trial hides it."""
    if attention_mask is not None and attention_mask.ndim != 2:
        pytest.fail("flash attention got a 4-D mask, which on a GPU ends the process")
    slots, keys = query.shape[2], key.shape[2]
    allowed = torch.ones(slots, keys, dtype=torch.bool).tril(keys - slots)
    if attention_mask is not None:
        allowed = allowed & attention_mask.bool()[:, None, None]
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, allowed, scale=scaling, enable_gqa=True
    )
    return mixed.transpose(1, 2).contiguous(), None


def _flash_attention():
    return mock.patch.dict(AttentionInterface._global_mapping, flash_attention_2=_flash_kernel)


def _with_flash_attention():
    model = _tiny("llama")()
    model.config._attn_implementation = "flash_attention_2"
    return model


def _on_two_devices():
    first = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1")
    second = ("model.layers.2", "model.norm", "lm_head")
    return dispatch_model(_tiny("llama")(), dict.fromkeys(first, 0) | dict.fromkeys(second, 1))


def _hand_written():
    parts = {"ln1": "before_mixing", "attn.qkv": "fused", "attn.o": "merge"}
    parts |= {"ln2": "before_thinking", "mlp": "think", "mlp.out": "think.2"}
    model = tiny_adapted(parts=parts)
    places = model.module.places.weight
    places.data = torch.cat([places.data, places.data.flip(0)])
    return model


_WINDOWED = {"sliding_window": WINDOW}
_LORA = {"r": 2, "target_modules": ["q_proj", "v_proj", "down_proj"]}
_SHARED_KEYS = _WINDOWED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 2 * WIDTH // HEADS,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 0,
}
_MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,
    "logits_scaling": 8.0,
}

MODELS = {
    "GPT-2": Model(_tiny("gpt2"), "transformer.h", segments=True),
    "grouped queries": Model(_tiny("mistral", **_WINDOWED)),
    "norms after sublayers": Model(_tiny("gemma2", **_WINDOWED, query_pre_attn_scalar=12)),
    "multipliers": Model(_tiny("granite", **_MULTIPLIERS)),
    "experts": Model(_tiny("mixtral", num_local_experts=4, num_experts_per_tok=2)),
    "hybrid": Model(_tiny("lfm2", layer_types=["conv", "full_attention", "conv"])),
    "shared keys": Model(_tiny("gemma4_text", **_SHARED_KEYS)),
    "encoder": Model(_tiny("bert"), "bert.encoder.layer", "mask", encoder=True, segments=True),
    "one label": Model(
        _classifier("bert", 1),
        "bert.encoder.layer",
        "classes",
        sigmoid=True,
        encoder=True,
        segments=True,
    ),
    "several labels": Model(_classifier("llama", 3), predicts="classes"),
    "many labels at once": Model(
        _classifier("distilbert", 24, problem_type="multi_label_classification"),
        "distilbert.transformer.layer",
        "classes",
        sigmoid=True,
        encoder=True,
    ),
    "SmolVLM": _multimodal("idefics3", "model.text_model.layers"),
    "Gemma 3 with pictures": _multimodal("gemma3"),
    "LoRA": _tuned(peft.LoraConfig, **_LORA, use_dora=True),
    "activated LoRA": _tuned(
        peft.LoraConfig, **_LORA, alora_invocation_tokens=tiny_tokenizer().encode(" light")
    ),
    "IA3": _tuned(peft.IA3Config),
    "prompt tuning": _tuned(peft.PromptTuningConfig, num_virtual_tokens=LEARNED_TOKENS),
    "prefix tuning": _tuned(peft.PrefixTuningConfig, num_virtual_tokens=LEARNED_TOKENS),
    "flash attention": Model(_with_flash_attention, needs=_flash_attention),
    "two devices": Model(_on_two_devices, needs=installed, device="cuda"),
    "`lt.adapt`": Model(_hand_written, "module.stack", bare=True),
}
