"""When does a model tell two senses apart, and when does it use that? A tiny one, on a CPU.

In this language the sense of "dax" depends on an earlier noun, whose class must be learned by
heart. After "dax" comes a particle, which always shows the sense, or a verb. For the first half of
training the verb is random, and then it too follows the sense. The causal test reads the verb, so
the senses should be separated early, and used only in the second half.
"""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import lenstap as lt

STEPS, EVERY = 320, 40
FILLERS = ["sen", "tul", "rin", "pel", "nim", "hod", "yut", "bem"]
NOUNS = [f"{consonant}{vowel}x" for consonant in "kgmplvzf" for vowel in "aeiouy"]
SENSE_OF = {noun: "ab"[number % 2] for number, noun in enumerate(NOUNS)}
PARTICLE = {"a": "mi", "b": "mu"}
VERB = {"a": "blick", "b": "wug"}
WORDS = ["?", "dax", *FILLERS, *NOUNS, *PARTICLE.values(), *VERB.values()]
rng = random.Random(0)


def opening(noun):
    return [rng.choice(FILLERS), noun, rng.choice(FILLERS), "dax"]


def sentence(verbs_agree):
    noun, sense = rng.choice(list(SENSE_OF.items()))
    verb = VERB[sense if verbs_agree else rng.choice(list(VERB))]
    return [WORDS.index(word) for word in (*opening(noun), rng.choice([PARTICLE[sense], verb]))]


vocabulary = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?"))
vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary)
contexts = [
    {"text": " ".join(opening(noun)), "word": "dax", "sense": sense, "answer": f" {VERB[sense]}"}
    for noun, sense in SENSE_OF.items()
]

torch.manual_seed(0)
size = {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 8, "initializer_range": 0.1}
no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
config = GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **size, **no_dropout)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

tracker = lt.DriftTracker(model, contexts, tokenizer=tokenizer, every=EVERY, causal=True)
for step in range(STEPS):
    tracker.update(step)
    batch = torch.tensor([sentence(verbs_agree=step >= STEPS // 2) for _ in range(48)])
    logits = model(batch[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits.mT, batch[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
tracker.update(STEPS)

print(tracker.compute().groupby("step")[["separated", "used"]].any())
print(lt.save(tracker.result(), "out/language", overwrite=True))
