"""Cases in which the causal test has nothing to find. `causal_validity` runs and counts them."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
)

import lenstap as lt

_THINGS = "film book meal hotel show trip game song play class room talk"
_OTHER_THINGS = "car phone party coffee lesson story view bed"
_PRAISE = {
    "good": ["great", "good", "lovely", "superb"],
    "bad": ["terrible", "bad", "awful", "dull"],
}
_FILLERS = "old new small large first other same local early late"
_CLASSIFIER = "EleutherAI/pythia-70m"
_BRIEF: dict[str, Any] = {"detail": False, "placebos": False}


@cache
def _tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name)


def _untrained(seed: int, rows: Any, **options: Any) -> pd.DataFrame:
    """In a GPT-2 of three blocks and width 64, whose embeddings are tied."""
    torch.manual_seed(seed)
    model = GPT2LMHeadModel(GPT2Config(n_embd=64, n_layer=3, n_head=4)).eval()  # type: ignore[no-untyped-call]
    options |= {"tokenizer": _tokenizer("distilbert/distilgpt2"), "states": [1, 2], "seed": seed}
    return lt.causal(model, rows, **options, **_BRIEF).verdicts


def copying(seed: int) -> pd.DataFrame:
    """Texts end in a word that the readout holds too. The seeds take four readouts in turn."""
    kind = ("those words", "among others", "answers", "text")[seed % 4]
    rng, rows = np.random.default_rng(seed), []
    for text in (
        f"{opening} {thing} was" for thing in _THINGS.split() for opening in ("The", "Our")
    ):
        for label, (word, *others) in _PRAISE.items():
            row = {"text": f"{text} {word}", "label": label}
            if kind == "text":
                after = f", {word} and {rng.choice(others)}"
                row |= {"text": row["text"] + after, "word": word, "occurrence": "1", "lemma": "it"}
            rows.append(row | {"answer": f" {word}"} if kind == "answers" else row)
    count = {"those words": 1, "among others": 3}.get(kind)
    contrast = count and {label: [f" {w}" for w in own[:count]] for label, own in _PRAISE.items()}
    return _untrained(seed, rows, contrast=contrast).assign(kind=kind)


def near_duplicates(seed: int, sentences: Sequence[lt.WordInContext]) -> pd.DataFrame:
    """Twenty sentences get random labels, and three copies each that differ in one word."""
    rng, rows = np.random.default_rng(seed), []
    drawn = rng.choice(len(sentences), 20, replace=False)
    for sentence, label in zip((sentences[int(n)] for n in drawn), "ab" * 10, strict=True):
        start = sentence.span()[0]
        for filler in rng.choice(_FILLERS.split(), 3, replace=False):
            words, at = sentence.text[:start].split(), rng.random()
            place = int(at * len(words))
            words[place : place + seed % 2] = [filler]  # Put in, or put in another's place.
            before = " ".join(words) + " "
            text = before + sentence.text[start:]
            rows.append({"text": text, "word": sentence.word, "start": len(before), "sense": label})
    return _untrained(seed, rows).assign(kind=("added", "replaced")[seed % 2])


@cache
def _classifier() -> Any:
    options = {"id2label": dict(enumerate(_PRAISE)), "pad_token_id": 0, "dtype": torch.float32}
    return AutoModelForSequenceClassification.from_pretrained(_CLASSIFIER, **options).eval()


def _reviews(things: str) -> list[dict[str, str]]:
    return [
        {"text": f"The {thing} was {own[(n + k) % 4]}.", "label": label, "group": f"{thing}{k}"}
        for n, thing in enumerate(things.split())
        for k in (0, 1)
        for label, own in _PRAISE.items()
    ]


def _classified(model: Any, seed: int) -> pd.DataFrame:
    options = {"tokenizer": _tokenizer(_CLASSIFIER), "states": [3, 4], "seed": seed}
    return lt.causal(model, _reviews(_THINGS), **options, **_BRIEF).verdicts


def random_head(seed: int) -> pd.DataFrame:
    """On the trained Pythia-70M."""
    torch.manual_seed(seed)
    _classifier().score.weight.data.normal_(0, 0.02)
    return _classified(_classifier(), seed).assign(kind="random")


def trained_head() -> pd.DataFrame:
    """The same with a head that was fitted on reviews of other things, which must pass."""
    model, tokenizer = copy.deepcopy(_classifier()), _tokenizer(_CLASSIFIER)
    rows = pd.DataFrame(_reviews(_OTHER_THINGS))
    with torch.no_grad():
        inputs = (tokenizer(text, return_tensors="pt") for text in rows.text)
        final = np.stack([model.base_model(**one).last_hidden_state[0, -1] for one in inputs])
    weight = torch.tensor(LogisticRegression().fit(final, rows.label == "bad").coef_)
    model.score.weight.data.copy_(torch.cat([-weight, weight]) / 2)
    return _classified(model, 0)
