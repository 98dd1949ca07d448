"""A Llama whose weights are set by hand, so that the causal test's answer is known.

Texts are "FILLER FILLER FILLER CUE light". Both blocks attend evenly. Block 0 copies the cue's
coordinates to SEPARATED at the word. Block 1 feeds the logits from there or, if `read` is false,
straight from the cue. The word's states are the same in both models.
"""

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.models import VOCAB, WIDTH, tiny_model

SENSES = ("a", "b", "c")
WORDS = ("light", "bank", "lead", "seal")
CUE, SEPARATED, OUTPUT, FILLER, COPIED = (
    slice(0, 3),
    slice(3, 6),
    slice(6, 9),
    slice(9, 20),
    slice(20, 31),
)
_NAMES = [*SENSES, *(f"says{sense}" for sense in SENSES), *WORDS, "then"]
_NAMES += [f"w{number}" for number in range(VOCAB - len(_NAMES))]


def planted_tokenizer(**settings):
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(_NAMES)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, **settings)


@torch.no_grad()
def planted_model(*, read):
    model = tiny_model("llama", num_hidden_layers=2, num_key_value_heads=4)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.fill_(parameter.ndim == 1)
    table = model.model.embed_tokens.weight
    table[:, -1] = 8  # Keeps every norm's scale nearly constant.
    table[:, FILLER] = torch.randn(VOCAB, 11, generator=generator)
    table[:3, CUE] = 3 * torch.eye(3)
    first, second = (layer.self_attn for layer in model.model.layers)
    for attention in (first, second):
        attention.v_proj.weight.copy_(torch.eye(WIDTH))
    first.o_proj.weight[SEPARATED, CUE] = 3 * torch.eye(3)
    first.o_proj.weight[COPIED, FILLER] = torch.eye(11)
    second.o_proj.weight[OUTPUT, SEPARATED if read else CUE] = 3 * torch.eye(3)
    model.lm_head.weight[:, COPIED] = 0.1 * torch.randn(VOCAB, 11, generator=generator)
    model.lm_head.weight[3:6, OUTPUT] = 3 * torch.eye(3)
    return model


def planted_contexts(per_sense=20, senses=SENSES[:2], *, word="light", seed=0, go_on=False):
    """With `go_on`, each text goes on after the word with a filler and its sense's own token."""
    rng = np.random.default_rng(seed)
    return [
        {
            "text": " ".join(
                [*(f"w{n}" for n in rng.integers(0, 300, rng.integers(2, 5))), cue, word]
                + [f"w{number % 3}", f"says{cue}"] * go_on
            ),
            "word": word,
            "sense": cue,
            "id": f"{word}-{cue}-{number}",
        }
        for cue in senses
        for number in range(per_sense)
    ]
