"""Tiny random models, and a tokenizer that needs no download."""

from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer
from torch import nn
from transformers import AutoConfig, PreTrainedTokenizerFast

VOCAB, WIDTH, LAYERS, HEADS, CONTEXT = 400, 32, 3, 4, 128
FAMILIES = ("gpt2", "gpt_neox", "llama")
ENCODERS = ("bert", "roberta", "distilbert")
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
    "bert": {"intermediate_size": 64, "pad_token_id": 0},
    "roberta": {"intermediate_size": 64, "pad_token_id": 0},
    "distilbert": {"hidden_dim": 64, "pad_token_id": 0},
}
_CORPUS = (
    "The suitcase felt surprisingly light. The color looked slightly light in the light of day. "
    "She will lead the team to the river bank, and the bank approved a loan for lead pipes."
)


def tiny_model(family="gpt2", *, seed=0, head=None, **settings):
    """A fresh model in eval mode. The global RNG is left as it was.

    `head` ends the name of an Auto class, such as "ForSequenceClassification", or "" for none.
    """
    if head is None:
        head = "ForMaskedLM" if family in ENCODERS else "ForCausalLM"
    config = AutoConfig.for_model(family, **(_COMMON | _SETTINGS.get(family, _GROUPED) | settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = getattr(transformers, f"AutoModel{head}").from_config(config)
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


def tiny_wordpiece():
    """Like BERT's, for `tiny_model` of an encoder: "light", "bank" and "lead" are single tokens."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = sorted(set(_CORPUS.lower().replace(".", "").replace(",", "").split()))
    special = {name: f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    pieces = [*special.values(), ".", ",", *letters, *(f"##{letter}" for letter in letters), *words]
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    return PreTrainedTokenizerFast(
        tokenizer_object=BertWordPieceTokenizer(vocabulary)._tokenizer,
        **{f"{name}_token": token for name, token in special.items()},
    )


class _Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_mixing, self.before_thinking = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.fused, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.think = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        q, k, v = (
            self.fused(self.before_mixing(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return x + self.think(self.before_thinking(x))


class HandWritten(nn.Module):
    """A GPT that knows nothing of transformers: it takes no mask, and returns (logits, loss)."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.table, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
            self.stack = nn.Sequential(*(_Layer() for _ in range(LAYERS)))
            self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, idx, targets=None):
        stream = self.table(idx) + self.places(torch.arange(idx.shape[1], device=idx.device))
        logits = self.head(self.norm(self.stack(stream)))
        return logits, None if targets is None else nn.functional.cross_entropy(logits.mT, targets)


def tiny_adapted(**more):
    """`lt.adapt` of a `HandWritten`, which is its `.module`."""
    from lenstap.instrument.model.adapting import adapt

    gpt = HandWritten().eval()
    parts = {"attn.qkv": "fused", "attn.o": "merge", "ln2": "before_thinking"}
    parts |= {"mlp": "think", "mlp.out": "think.2"}
    ends = {"embedding": gpt.table, "final_norm": gpt.norm, "unembedding": gpt.head}
    return adapt(gpt, blocks=gpt.stack, **ends | {"parts": parts, "n_heads": HEADS} | more)


def with_activated_lora(model, invocation):
    """A random LoRA that PEFT's own forward switches on from the last `invocation` tokens."""
    from peft import LoraConfig, get_peft_model

    settings = {"target_modules": "all-linear", "init_lora_weights": False, "r": 4}
    config = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=invocation, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return get_peft_model(model, config).eval()


def save_tiny(folder, family="gpt2", **settings):
    """A folder that --model accepts."""
    tiny_model(family, **settings).save_pretrained(folder)
    (tiny_wordpiece() if family in ENCODERS else tiny_tokenizer()).save_pretrained(folder)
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


class Autoencoder(nn.Module):
    """Random and untrained, so that it leaves a large error."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

    def encode(self, states):
        return self.up(states).relu()

    def decode(self, features):
        return self.down(features)
