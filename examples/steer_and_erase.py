"""Find grammatical number in distilgpt2, steer a generation with it, and erase it."""

from itertools import product

import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoTokenizer

import lenstap as lt

NAME, STATE = "distilbert/distilgpt2", 3
NOUNS = (
    "dog cat teacher doctor car book student farmer bird house player soldier engine window river "
    "horse king artist table driver flower lawyer ship phone girl boy road tree singer pilot rule "
    "door worker letter star train chair nurse officer garden"
)
NUMBERS = {"singular": ("", " is"), "plural": ("s", " are")}


def texts(*openings):
    """With no `word`, the last token is read. `answer` is what rightly follows it."""
    combinations = product(openings, NOUNS.split(), NUMBERS.items())
    return pd.DataFrame(
        {"text": f"{opening} {noun}{ending}", "label": label, "answer": verb, "group": noun}
        for opening, noun, (label, (ending, verb)) in combinations
    )


model, tokenizer = lt.load_model(NAME), AutoTokenizer.from_pretrained(NAME)
contexts = texts("The", "Their")
result = lt.causal(model, contexts, states=[STATE], detail=False)
print(result.verdicts[["state", "verdict", "gap", "effect", "recovery"]])
direction = result.direction(STATE)


def generate(prompt):
    tokens = tokenizer(prompt, return_tensors="pt").to(model.device)
    return tokenizer.decode(model.generate(**tokens, max_new_tokens=8, pad_token_id=0)[0])


plain = generate("The problem")
with lt.steer(model, direction, toward="plural", strength=1.5):
    steered = generate("The problem")
print(f"Plain:   {plain!r}\nSteered: {steered!r}")


@torch.no_grad()
def states(table):
    tokens = tokenizer(list(table.text), return_tensors="pt").to(model.device)
    return model.base_model(**tokens, output_hidden_states=True).hidden_states[STATE][:, -1].cpu()


def probe_accuracy(taught, tested):
    probe = make_pipeline(StandardScaler(), LogisticRegression())
    return probe.fit(states(taught), taught.label).score(states(tested), tested.label)


new = texts("His")
before = probe_accuracy(contexts, new)
with lt.erase(model, direction):
    after = probe_accuracy(contexts, new)
    # LEACE's guarantee covers the texts that it was fitted on. Others may keep a trace.
    trace = probe_accuracy(new[:40], new[40:])
print(f"A fresh probe reads number with accuracy {before:.2f}, and after erasure {after:.2f}")
print(f"One that learns from texts the eraser never saw gets {trace:.2f}")
