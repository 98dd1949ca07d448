"""The model, tokens and folder that the parts share."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

MODEL, VOCABULARY, ROWS, SLOTS = "openai-community/gpt2", 50257, 8, 128


@dataclass(frozen=True)
class Setting:
    device: str
    random_weights: bool
    folder: Path
    layers: int
    steps: int
    repeats: int
    #: Below 1, runs are shorter than those that the docs report.
    scale: float = 1.0

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def rows(self, on_cpu: int = ROWS) -> int:
        """In each forward call."""
        return 1 if self.scale < 0.1 else ROWS if self.on_gpu else on_cpu

    def model(self) -> Any:
        """GPT-2, with the same weights on every call."""
        torch.manual_seed(0)
        if self.random_weights:
            model = GPT2LMHeadModel(GPT2Config(n_layer=self.layers))
        else:
            model = AutoModelForCausalLM.from_pretrained(MODEL, n_layer=self.layers)
        return model.to(self.device).eval()

    def tokenizer(self) -> Any:
        if not self.random_weights:
            return AutoTokenizer.from_pretrained(MODEL)
        words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "w0")
        return PreTrainedTokenizerFast(tokenizer_object=words, **special)

    def batches(self, count: int, rows: int = ROWS, vocabulary: int = VOCABULARY) -> torch.Tensor:
        """[count, rows, SLOTS]. Random tokens seldom repeat, which is the store's worst case."""
        generator = torch.Generator().manual_seed(0)
        return torch.randint(vocabulary, (count, rows, SLOTS), generator=generator).to(self.device)

    def new_path(self) -> Path:
        return self.folder / uuid.uuid4().hex
