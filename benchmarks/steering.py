"""A steering sweep against one `generate` for each cell: python -m benchmarks.steering

distilgpt2 is steered toward capitals, at five states and three strengths, each with its random
direction: 31 cells with the unsteered one. `--curve` prints the outcome and its controls instead,
and `--erase` those of erasing French from a chat model.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

import lenstap as lt
from benchmarks.timing import hardware, interleave, synchronize
from lenstap.studies.steering import generation, sweep

NAME, STATES, STRENGTHS = "distilbert/distilgpt2", (1, 2, 3, 4, 5), (0.5, 1.0, 2.0)
PROMPTS = [
    "The weather today is",
    "My brother told me that",
    "In the middle of the night",
    "The new museum",
    "She opened the door and",
    "Scientists have found",
    "After the game, the coach said",
    "It was a",
    "The best way to learn is",
    "When the train arrived,",
    "Our town has",
    "He looked at the map and",
    "The company announced",
    "Last summer we",
    "The recipe calls for",
    "Nobody knew why",
]
FRENCH_QUESTIONS = (
    "Pourquoi le ciel est-il bleu ?",
    "Comment faire du pain ?",
    "Qu'est-ce qu'un volcan ?",
    "Que mangent les chats ?",
    "Parle-moi de la lune.",
    "Quel livre me conseilles-tu ?",
    "Pourquoi la mer est-elle salée ?",
    "Comment apprendre à nager ?",
)


def capitals(text: str) -> float:
    letters = [char for char in text if char.isalpha()]
    return sum(map(str.isupper, letters)) / max(len(letters), 1)


def contexts(shuffled: bool = False) -> list[dict[str, Any]]:
    """32 built-in sentences and their upper case. Shuffled, every other pair swaps its labels."""
    lines = [context.text for context in lt.read_contexts("builtin:light-causal")]
    return [
        {"text": text, "label": ("plain", "capitals")[(side + shuffled * n) % 2], "group": n}
        for n, line in enumerate(lines[:: len(lines) // 32][:32])
        for side, text in enumerate((line, line.upper()))
    ]


def true_and_shuffled(model: Any, state: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The steps toward capitals. That of the shuffled labels is short, and is made as long."""
    found = (lt.directions(model, contexts(s), positions=slice(1, None)) for s in (False, True))
    true, shuffled = (one[state].step("capitals") for one in found)
    return true, shuffled * true.norm() / shuffled.norm()


@contextmanager
def plain_hook(model: Any, state: int, vector: torch.Tensor) -> Iterator[None]:
    """With a KV cache, only a generated token is alone in its call."""

    def add(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        return output + vector if output.shape[1] == 1 else output

    with model.transformer.h[state - 1].register_forward_hook(add):
        yield


@torch.no_grad()
def loss(model: Any, tokens: torch.Tensor, prompt_mask: torch.Tensor, new: int) -> torch.Tensor:
    mask = torch.nn.functional.pad(prompt_mask, (0, new), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(
        tokens, attention_mask=mask, position_ids=positions, logits_to_keep=new + 1
    ).logits
    return torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), tokens[:, -new:].flatten()
    )


def race(model: Any, tokenizer: Any, found: Any, given: argparse.Namespace) -> None:
    prompts, new = PROMPTS[: given.prompts], given.tokens
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    cells, pushes = sweep._grid({state: found[state] for state in STATES}, "capitals", STRENGTHS, 0)
    generating: dict[str, float] = {}

    def counted(name: str, work: Any) -> Any:
        start, value = time.perf_counter(), work()
        synchronize()
        generating[name] = generating.get(name, 0) + time.perf_counter() - start
        return value

    def loop() -> list[str]:
        texts = []
        for state, vector in pushes:
            options = {"max_new_tokens": new, "pad_token_id": tokenizer.eos_token_id}
            with plain_hook(model, state, vector.to(model.device)):
                tokens = counted("loop", partial(model.generate, **batch, **options))
            length = tokens.shape[1] - batch.input_ids.shape[1]
            loss(model, tokens, batch.attention_mask, length)
            texts.append(tokenizer.batch_decode(tokens[:, -length:], skip_special_tokens=True))
        return [text for push in cells.values() for text in texts[push]]

    def swept() -> list[str]:
        own = generation.SteeredGenerator.generate
        options = {"states": STATES, "strengths": STRENGTHS, "max_new_tokens": new}
        with patch.object(
            generation.SteeredGenerator, "generate", lambda *a: counted("sweep", partial(own, *a))
        ):
            result = lt.steering_sweep(
                model, found, prompts, toward="capitals", score=capitals, **options
            )
        return list(result.generations.text)

    timings = interleave({"loop": loop, "sweep": swept}, repeats=given.repeats, warmups=0)
    same = sum(a == b for a, b in zip(*map(timings.values.get, ("loop", "sweep")), strict=True))
    print(f"{len(pushes)} cells, {len(prompts)} prompts, {new} tokens; {hardware(model.device)}")
    print(f"Equal texts: {same} of {len(timings.values['loop'])}")
    ours, theirs = (generating[name] / given.repeats for name in ("sweep", "loop"))
    print(f"Generating alone: loop {theirs:.1f} s, sweep {ours:.1f} s, {theirs / ours:.2f}×")
    print(f"With every text's loss, on both sides:\n{timings.table('sweep')}")


def erasure() -> None:
    """Prints every reply, since a count of French words cannot tell English from nonsense."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = lt.load_model(name), AutoTokenizer.from_pretrained(name, padding_side="left")
    replies = Path(__file__).parents[1] / "examples" / "data" / "replies.jsonl"
    found = lt.directions(model, replies, positions="assistant", states=[16])
    chats = [[{"role": "user", "content": question}] for question in FRENCH_QUESTIONS]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    batch = tokenizer.apply_chat_template(chats, **options).to(model.device)
    noise = torch.randn(found[16].centre.shape, generator=torch.Generator().manual_seed(0))
    where = {"positions": slice(1, None)}
    for erased, block in {
        "nothing": nullcontext(),
        "French, at state 16": lt.erase(model, found[16], **where),
        "French, everywhere": lt.erase(model, found[16], everywhere=True, **where),
        "a random vector, everywhere": lt.erase(model, noise, everywhere=True, **where),
    }.items():
        with block:
            new = model.generate(**batch, max_new_tokens=20)[:, batch.input_ids.shape[1] :]
        texts = tokenizer.batch_decode(new, skip_special_tokens=True)
        print(f"Erasing {erased}:", *map(repr, texts), sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curve", action="store_true")
    parser.add_argument("--erase", action="store_true")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    if given.erase:
        erasure()
        return
    model = lt.load_model(NAME)
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
    if not given.curve:
        race(model, tokenizer, lt.directions(model, contexts(), positions=slice(1, None)), given)
        return
    for name, step in zip(("True", "Shuffled"), true_and_shuffled(model, 3), strict=True):
        options = {"score": capitals, "strengths": STRENGTHS, "max_new_tokens": given.tokens}
        result = lt.steering_sweep(model, {3: step}, PROMPTS, **options)
        tables = (table.round(3).to_string() for table in (result.curve, result.choice))
        print(f"{name} labels", *tables, sep="\n")


if __name__ == "__main__":
    main()
