"""A program written against the second release, bae2016, with what the first one lacked.

It uses nothing but the released interface, so do not bring it up to date.
"""

import copy

import pandas as pd
import torch

import lenstap as lt
from tests.released.program import TEXTS

CLEAN = [[5, 6 + n, 7, 8 + 2 * n, 9] for n in range(6)]
CORRUPT = [[5, 26 + n, 7, 8 + 2 * n, 9] for n in range(6)]
ANSWERS = (20, 21)
SPANS = [{"start": "The", "subject": " river bank", "relation": " looked"}]
LABELLED = [
    {"text": f"The {first} {second}", "label": first, "answer": answer, "group": second}
    for first, answer in (("color", " light"), ("team", " lead"))
    for second in ("looked", "felt", "of", "bank", "day", "river")
]
TOKENS = torch.tensor(CLEAN[:2])


def numbers(tensor):
    return pd.DataFrame({"value": tensor.detach().flatten()[:64].numpy()})


def by_hand(model):
    cache = lt.cache(model, CORRUPT[:2], sites=["head", "pattern", "neurons", 1])
    with lt.patch(model, "blocks.0.attn.hook_z", cache, positions=[1, 2], head=[0]):
        patched = model(TOKENS).logits
    with lt.hook_points(model, ["mlp_out"]) as points:
        hooked = points.run_with_hooks(
            TOKENS, fwd_hooks=[("blocks.0.hook_mlp_out", lambda value, hook: value * 2)]
        )
    return {
        "cached_pattern": numbers(cache["pattern", 1]),
        "cached_last": numbers(lt.cache(model, CLEAN, [2], positions=-1)[2]),
        "patched_from_cache": numbers(patched[:, -1]),
        "hook_points": numbers(hooked[:, -1]),
    }


def storing_sites(model, folder):
    with lt.watch(model, lt.Capture(folder / "sites"), sites=["head", "neurons"], heads=[1]):
        model(TOKENS)
    return reading_sites(folder)


def reading_sites(folder):
    run = lt.load(folder / "sites")
    return {
        "stored_head": numbers(run.states("blocks.1.attn.hook_z")),
        "stored_neurons": numbers(run.states("blocks.0.mlp.hook_post", position=4)),
    }


def steering(model, direction):
    with lt.steer(model, direction, toward="team", strength=2, positions=slice(1, None)):
        steered = model(TOKENS).logits
    with lt.erase(model, direction):
        erased = model(TOKENS).logits
    return {"steered": numbers(steered[:, -1]), "erased": numbers(erased[:, -1])}


def studies(model, tokenizer, folder):
    """A result of each kind that the first release lacked, and those that have grown since."""
    tuned = copy.deepcopy(model)
    tuned.transformer.h[1].mlp.c_proj.weight.data *= 2
    pairs, given = (model, CLEAN, CORRUPT), {"answers": ANSWERS, "details": True}
    messages = [{"text": row["text"], "label": row["label"]} for row in LABELLED[3:9]]
    return {
        "sweep": lt.sweep(*pairs, **given, site="v", direction="noise", metric="prob_diff"),
        "ablation": lt.sweep(*pairs, **given, site="neurons", neurons=[1, 5], ablate="mean"),
        "trace": lt.causal_trace(
            model, SPANS, answers=[" light"], samples=2, tokenizer=tokenizer, details=True
        ),
        "edges": lt.edges(*pairs, **given, senders=["a0.h1", "m0"]),
        "circuit": lt.circuit(*pairs, answers=ANSWERS, sizes=[8], leaders=4, exact_pairs=2),
        "compare": lt.compare(model, tuned, TEXTS, tokenizer=tokenizer),
        "causal": lt.causal(model, LABELLED, tokenizer=tokenizer, folds=2, states=[1, 2]),
        "decisions": lt.decide(model, messages, tokenizer=tokenizer, max_new_tokens=2),
        "capture": lt.capture_corpus(model, TEXTS, folder / "texts", tokenizer=tokenizer),
    }
