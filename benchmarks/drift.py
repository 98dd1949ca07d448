"""`lt.drift` on thousands of contexts of one word: its cost grows with n, not with the pairs.

    python -m benchmarks.drift [--device cuda] [--random-weights]

Each size runs in a fresh process, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import random
import resource
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import lenstap as lt
from benchmarks.timing import hardware, timed

WORDS = "old new small large red blue cheap plain tall thin dry soft warm cold good odd".split()  # noqa: SIM905
NOUNS = {"weight": ("bag", "box", "load"), "color": ("paint", "shade", "wall")}


def contexts(n: int) -> list[lt.WordInContext]:
    """All different, so that none can share another's forward pass."""
    every = [
        lt.WordInContext(f"The {a} {b} {c} {noun} was light", "light", sense)
        for sense, nouns in NOUNS.items()
        for noun in nouns
        for a in WORDS
        for b in WORDS
        for c in WORDS
    ]
    return random.Random(0).sample(every, n)


def random_model(width: int, layers: int) -> tuple[Any, Any]:
    nouns = [noun for group in NOUNS.values() for noun in group]
    vocabulary = {w: n for n, w in enumerate(["?", "The", "was", "light", *WORDS, *nouns])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = AutoConfig.for_model("gpt_neox", vocab_size=32, num_attention_heads=8, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    return model, PreTrainedTokenizerFast(tokenizer_object=backend)


def measure(name: str | None, device: str, n: int) -> str:
    if name is None:
        model, tokenizer = random_model(512, 6)
    else:
        model, tokenizer = lt.load_model(name, device=device), AutoTokenizer.from_pretrained(name)
    model, uses = model.to(device), contexts(n)
    token_ids = torch.tensor(tokenizer([use.text for use in uses])["input_ids"], device=device)

    @torch.no_grad()
    def forward() -> None:
        for batch in token_ids.split(128):
            model.base_model(batch, use_cache=False)

    lt.drift(model, uses[:8], tokenizer=tokenizer)
    plain, _ = timed(forward)
    seconds, result = timed(lambda: lt.drift(model, uses, tokenizer=tokenizer))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    listed = len(result.context) // result.context["state"].nunique()
    return (
        f"| {n:,} | {n * (n - 1) // 2:,} | {listed:,} | {plain:.1f} s | {seconds:.1f} s "
        f"| {seconds / plain:.1f}× | {peak:,.0f} MiB |"
    )


class LargestSquare(TorchDispatchMode):
    """The side of the largest square that fits in any tensor made meanwhile."""

    side = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim > 1:
            self.side = max(self.side, sorted(result.shape)[-2])
        return result


def largest_square(n: int) -> int:
    """On a narrow model, where only a table of contexts can be long in two directions."""
    model, tokenizer = random_model(32, 1)
    with LargestSquare() as seen:
        lt.drift(model, contexts(n), tokenizer=tokenizer)
    return seen.side


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1250, 5000])
    given = parser.parse_args()
    name = None if given.random_weights else given.model
    print(hardware(given.device), name or "random weights", sep="; ")
    print("| contexts | pairs | pairs listed | plain forward | lt.drift | ratio | peak memory |")
    print("|---|---|---|---|---|---|---|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for n in given.sizes:
            print(pool.submit(measure, name, given.device, n).result(), flush=True)
    n = max(given.sizes)
    print(f"Largest square in any tensor at {n:,} contexts: {largest_square(n):,} on a side")


if __name__ == "__main__":
    main()
