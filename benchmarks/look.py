"""lt.look against TransformerLens's cache and logit lens, and the size of its page.

    python -m benchmarks.look

TransformerLens gives the five likeliest tokens of every state, with their probabilities. lt.look
also makes its tables of identity, norms, attention and attribution.
"""

import argparse
import tempfile

import torch
from transformer_lens.model_bridge import TransformerBridge

import lenstap as lt
from benchmarks.timing import hardware, interleave, timed

TEXT = "When Mary and John went to the store on a cold day in March, John gave a light to Mary. "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    model = lt.load_model(args.model, device="cpu")
    bridge = TransformerBridge.boot_transformers(args.model, device="cpu").eval()
    ids = torch.tensor([bridge.tokenizer.encode(TEXT * args.tokens)[: args.tokens]])

    @torch.no_grad()
    def transformer_lens() -> torch.Tensor:
        _, cache = bridge.run_with_cache(ids)
        return cache.logit_lens(positions=None, top_k=5, return_type="probs").values[:, 0]

    @torch.no_grad()
    def by_hand() -> torch.Tensor:
        _, cache = bridge.run_with_cache(ids)
        states = cache.accumulated_resid()[:, 0]
        return bridge.unembed(bridge.ln_final(states)).softmax(-1).topk(5).values

    rivals = {
        "TransformerLens": transformer_lens,
        "its cache, and a lens by hand": by_hand,
        "lt.look": lambda: lt.look(model, ids, tokenizer=bridge.tokenizer),
    }
    timings = interleave(rivals, repeats=args.repeats)
    theirs, view = timings.values["TransformerLens"], timings.values["lt.look"]
    ours = torch.tensor(view.predictions.prob.to_numpy()).view(args.tokens, -1, 5).transpose(0, 1)
    print(hardware(), timings.table("TransformerLens"), sep="\n")
    print(f"Largest difference in a probability: {(ours[:-1] - theirs).abs().max():.1e}")
    with tempfile.TemporaryDirectory() as folder:
        seconds, report = timed(lambda: lt.save(view, folder))
        print(f"report.html: {report.stat().st_size / 1e6:.2f} MB, saved in {seconds:.1f} s")


if __name__ == "__main__":
    main()
