"""Tiny random models, and a tokenizer that needs no download."""

from functools import cache
from pathlib import Path

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB, WIDTH, LAYERS, HEADS, CONTEXT = 400, 32, 3, 4, 128
FAMILIES = ("gpt2", "gpt_neox", "llama")
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
    # Large enough that attention is far from uniform, so that a wrong position shows.
    "initializer_range": 0.2,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": WIDTH // HEADS, "intermediate_size": 64}
_SETTINGS = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": WIDTH, "init_std": 0.2},
    "bloom": {},
    "falcon": {},
    "mamba": {"state_size": 4},
}
_CORPUS = (
    "The suitcase felt surprisingly light. The color looked slightly light in the light of day. "
    "She will lead the team to the river bank, and the bank approved a loan for lead pipes."
)


def tiny_model(family="gpt2", *, seed=0, **settings):
    """A fresh model in eval mode. The global RNG is left as it was."""
    config = AutoConfig.for_model(family, **(_COMMON | _SETTINGS.get(family, _GROUPED) | settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        # Norms start as ones and biases as zeros, which would hide mistakes about both.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


@cache
def _trained_bpe():
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        [_CORPUS] * 2, vocab_size=VOCAB, special_tokens=["<|endoftext|>"], show_progress=False
    )
    return bpe._tokenizer


def tiny_tokenizer(**settings):
    """Byte-level, like GPT-2's: " light", " bank" and " lead" are single tokens."""
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    return PreTrainedTokenizerFast(tokenizer_object=_trained_bpe(), **special, **settings)


def save_tiny(folder, family="gpt2", **settings):
    """A folder that --model accepts."""
    tiny_model(family, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def tiny_bridge(folder, family="gpt2"):
    """A TransformerBridge with the weights of `tiny_model(family)`."""
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(save_tiny(folder, family), device="cpu").eval()


def random_tokens(rows=3, slots=9, *, seed=0):
    return torch.randint(1, VOCAB, (rows, slots), generator=torch.Generator().manual_seed(seed))


def count_hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def shared_data(name):
    """Public data that the repository may not hold, from a folder beside the checkout."""
    path = Path(__file__).resolve().parents[2] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{name}, which is not distributed with lenstap")
    return path
