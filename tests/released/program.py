"""A program written against the first release. It must go on giving what it gave then.

It uses nothing but the released interface, so do not bring it up to date.
"""

import pandas as pd
import torch

import lenstap as lt
from lenstap.probes import formulas, separations, significance

WORDS = ("the", "light", "bank", "lead", "river", "color", "of", "day", "team")
TEXTS = [" ".join(WORDS[(n + k * k) % 9] for k in range(4 + n % 5)) for n in range(18)]
CLEAN, CORRUPT = ["The color looked light"], ["The team looked light"]
SENSES = ["a", "b", "a"]


class MeanNorm(lt.Probe):
    columns = ("norm",)

    def measure(self, tokens):
        return {"n": tokens.keep.sum(), "sum": (tokens.norm * tokens.keep).sum()}

    def summarise(self, state, totals):
        yield {"norm": totals["sum"] / totals["n"]}


class Largest(lt.Observer):
    def __init__(self):
        self.rows = []

    def start(self, source: lt.Source):
        self.sites = source.sites

    def update(self, state, hidden, batch: lt.Batch):
        self.rows.append((self.sites[state], batch.step, len(batch.token_id), float(hidden.max())))


def every_probe(baseline, tokenizer):
    return {
        "identity": lt.Identity(),
        "anisotropy": lt.Anisotropy(),
        "rogue": lt.RogueDimensions(top=2),
        "norms": lt.Norms(),
        "moments": lt.Moments(),
        "half_life": lt.HalfLife(threshold=0.3, by="token_id", max_vocabulary=9),
        "pieces": lt.HalfLife(by="piece", tokenizer=tokenizer),
        "context": lt.Context(baseline=baseline, max_words=4, seed=1),
        "self_similarity": lt.SelfSimilarity(min_texts=2, max_words=8),
        "intra_sentence": lt.IntraSentence(),
        "explainable": lt.ExplainableVariance(min_occurrences=2, max_occurrences=3, max_words=4),
        "next_tokens": lt.NextTokens(top=3),
        "separation": lt.Separation(by="sense", baseline=baseline, exact_size=8),
        "nested": lt.Windowed(lt.WithoutSinks(lt.Grouped(lt.Identity(), by="sense")), steps=2),
        "own": MeanNorm(),
    }


def run_steps(model, observers, steps):
    mask = (torch.arange(9) < torch.tensor([[9], [6], [8]])).long()
    with lt.watch(model, *observers, first_step=steps[0]) as watch, torch.no_grad():
        watch.tag(sense=SENSES)
        for step in steps:
            model((torch.arange(27).view(3, 9) ** 2 + step) % 11, attention_mask=mask)


def baseline_of(model):
    run_steps(model, [moments := lt.Moments()], [0, 1])
    return moments.baseline()


def watching(model, tokenizer, folder):
    probes, largest = every_probe(baseline_of(model), tokenizer), Largest()
    capture = lt.Capture(folder / "run", unembedding=True)
    run_steps(model, [capture, largest, *probes.values()], range(4))
    tables = {name: probe.compute() for name, probe in probes.items()}
    run = lt.load(folder / "run")
    run.feed(stored := lt.Anisotropy())
    return tables | {
        "observer": pd.DataFrame(largest.rows, columns=["site", "step", "n", "largest"]),
        "summary": probes["context"].summary(),
        "interval": probes["separation"].with_interval(permutations=19),
        "tokens": run.tokens,
        "stored": stored.compute(),
    }


def on_tensors(folder):
    run = lt.load(folder / "run")
    vectors, senses = torch.stack([run.states(1), run.states(2)]), list(run.tokens["sense"])
    cosines = formulas.identity(vectors, vectors[0])
    gaps = [
        separations.cosine_separation(vectors[1], senses),
        separations.euclidean_separation(vectors[1], senses, exact_size=9),
        separations.unit_euclidean_separation(vectors[1], senses),
    ]
    return {
        "formulas": pd.DataFrame(
            {"cosine": cosines[1].numpy(), "half_life": formulas.half_life(cosines, 0.8).numpy()}
        ),
        "gaps": pd.DataFrame(gaps),
        "significance": significance.separation_with_interval(vectors, senses, permutations=19),
    }


def patching(model, tokenizer):
    tokens = torch.tensor([tokenizer(CLEAN[0])["input_ids"]])
    with (
        torch.no_grad(),
        lt.patch(model, "blocks.1.attn.hook_z", torch.zeros_like, head=1),
        lt.patch(model, 1, torch.ones(model.config.hidden_size), position=2),
    ):
        logits = model(tokens).logits[0, -1, :9]
    return {"patched": pd.DataFrame({"logit": logits.numpy()})}


def studies(model, tokenizer, folder):
    """A result of each kind."""
    tracker = lt.DriftTracker(model, "builtin:light", every=2, tokenizer=tokenizer)
    for step in range(3):
        tracker.update(step)
    run_steps(model, [windowed := lt.Windowed(lt.Norms(), steps=1)], [0, 1])
    with lt.watch(model, memory := lt.Memory()):
        model(torch.arange(8)[None]).logits.sum().backward()
    model.zero_grad()
    contexts = [
        {"text": f"The {first} {second} light", "word": "light", "sense": first}
        for first in ("color", "team")
        for second in ("looked", "felt", "of", "bank", "day", "river")
    ]
    drift = lt.drift(model, "builtin:light", tokenizer=tokenizer)
    answers = [(" bank", " lead")]
    rows = [{"system": "mine", "label": label, "prediction": "yes"} for label in ("yes", "no")]
    return {
        "drift": drift,
        "comparison": lt.compare_models([drift, drift]),
        "corpus": lt.corpus(model, TEXTS, tokenizer=tokenizer, length=16, seed=1),
        "capture": lt.capture_corpus(model, TEXTS, folder / "texts", tokenizer=tokenizer),
        "sweep": lt.sweep(
            model, CLEAN, CORRUPT, answers=answers, site="head", tokenizer=tokenizer, details=True
        ),
        "causal": lt.causal(model, contexts, tokenizer=tokenizer, folds=2),
        "tracker": tracker.result(value="identity"),
        "windows": windowed.result(),
        "memory": memory.result(),
        "estimate": lt.estimate_memory(str(folder / "model"), batch=2, length=8),
        "check": lt.check(model),
        "decisions": lt.score_decisions(rows),
    }
