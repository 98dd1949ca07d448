"""One set of weights, loaded once for each library."""

from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import lenstap as lt

IOI_FRAMES = (
    ("When {} and {} went to the shops , {} gave the bag to", "John", "Mary"),
    ("When {} and {} went to the park , {} gave the ball to", "Tom", "James"),
    ("When {} and {} went to the shops , {} gave an apple to", "Dan", "Sid"),
    ("After {} and {} went to the park , {} gave a drink to", "Martin", "Amy"),
)
#: Each is one token for GPT-2, and so is each word of the frames.
WORDS = sorted({word for frame in IOI_FRAMES for word in " ".join(frame).split()} - {"{}"})


@dataclass
class Setting:
    name: str
    device: str
    repeats: int
    #: How many cells of each grid the peers run.
    cells: int = 8

    @staticmethod
    def save_random(folder: str, layers: int) -> str:
        torch.manual_seed(0)
        GPT2LMHeadModel(GPT2Config(n_layer=layers)).save_pretrained(folder)
        vocabulary = {word: index for index, word in enumerate(["<s>", "light", *WORDS])}
        words = Tokenizer(models.WordLevel(vocabulary, "<s>"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<s>")
        PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
        return folder

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.name)

    @cached_property
    def plain(self) -> Any:
        return lt.load_model(self.name, device=self.device)

    @cached_property
    def bridge(self) -> Any:
        from transformer_lens.model_bridge import TransformerBridge

        return TransformerBridge.boot_transformers(self.name, device=self.device).eval()

    @cached_property
    def nnsight(self) -> Any:
        if find_spec("nnsight") is None:
            print("nnsight is left out; the benchmarks extra installs it.")
            return None
        from nnsight import NNsight

        return NNsight(lt.load_model(self.name, device=self.device))

    def ids(self, texts: list[str]) -> torch.Tensor:
        return torch.tensor(self.tokenizer(texts).input_ids, device=self.device)
