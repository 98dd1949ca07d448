"""Scoring eight labels with `lt.decide`, beside one forward for each label.

python -m benchmarks.decisions
"""

import argparse
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

import lenstap as lt
from benchmarks.timing import hardware, interleave

_MESSAGES = (
    "I returned the kettle and would like my money back.",
    "Why is the same payment to the chemist on my statement twice?",
    "My card was refused at the station this morning.",
    "The shop says that it has refunded me, but nothing has arrived.",
)


def random_model(device: str) -> tuple[Any, Any]:
    """The shape of SmolLM2-135M, with a tokenizer that needs no download."""
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(_MESSAGES * 2, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>")
    return AutoModelForCausalLM.from_config(config).to(device).eval(), tokenizer


@torch.no_grad()
def naive(model: Any, tokenizer: Any, texts: list[str], manifest: dict[str, Any]) -> torch.Tensor:
    """It too computes only the logits that it reads."""
    scores = []
    for text in texts:
        prompt = tokenizer(manifest["prompt"].replace("{message}", text))["input_ids"]
        for label in manifest["labels"]:
            answer = label + tokenizer.eos_token if tokenizer.chat_template else f" {label}\n"
            wanted = tokenizer(answer, add_special_tokens=False)["input_ids"]
            token_ids = torch.tensor([prompt + wanted[:-1]], device=model.device)
            logits = model(token_ids, use_cache=False, logits_to_keep=len(wanted)).logits[0]
            scores.append(logits.log_softmax(-1)[range(len(wanted)), wanted].sum())
    return torch.stack(scores).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.random_weights:
        model, tokenizer = random_model(args.device)
    else:
        model = lt.load_model(args.model, device=args.device)
        tokenizer = AutoTokenizer.from_pretrained(args.model)

    def decide(texts: tuple[str, ...]) -> Any:
        messages = [{"text": text, "label": "request_refund"} for text in texts]
        only_choice = {"generate": False, "readout": False}
        return lt.decide(model, messages, task="eight-way", tokenizer=tokenizer, **only_choice)

    manifest = decide(_MESSAGES[:1]).manifest
    naive(model, tokenizer, [_MESSAGES[0]], manifest | {"labels": manifest["labels"][:1]})
    timings = interleave(
        {
            "lt.decide": lambda: decide(_MESSAGES),
            "one forward a label": lambda: naive(model, tokenizer, list(_MESSAGES), manifest),
        },
        repeats=args.repeats,
        warmups=0,
    )
    ours = torch.tensor(timings.values["lt.decide"].label_scores["log_probability"].to_numpy())
    error = (ours - timings.values["one forward a label"]).abs().max()
    print(hardware(args.device))
    print(f"{len(_MESSAGES)} messages, 8 labels; lt.decide's time includes its self-check")
    print(timings.table("lt.decide"))
    print(f"Largest difference in a label's log-probability: {error:.1e}")


if __name__ == "__main__":
    main()
