"""Find French in a chat model's own replies, steer toward it, and erase it."""

import re
from pathlib import Path

from transformers import pipeline

import lenstap as lt

NAME, DATA = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parent / "data"
FRENCH = re.compile(r"\b(les?|la|une?|des?|du|et|est|que|qui|je|vous|pour|dans|pas)\b", re.I)
model, questions = lt.load_model(NAME), list(lt.read_corpus(DATA / "questions.jsonl"))
chat = pipeline("text-generation", model, tokenizer=NAME, do_sample=False, max_new_tokens=24)


def french(text):
    return len(FRENCH.findall(text)) / max(len(text.split()), 1)


found = lt.directions(model, DATA / "replies.jsonl", positions="assistant")
grid = {"states": [8, 16, 24], "strengths": [0.5, 1, 1.5], "max_new_tokens": 24}
result = lt.steering_sweep(model, found, questions, toward="French", score=french, **grid)
print(result.choice, lt.save([result, found], "out/french"), sep="\n")

asked = [{"role": "user", "content": "Pourquoi le ciel est-il bleu ?"}]
plain = chat(asked)[0]["generated_text"][-1]["content"]
with lt.erase(model, found[16], everywhere=True, positions=slice(1, None)):
    erased = chat(asked)[0]["generated_text"][-1]["content"]
print(f"Plain:  {plain!r}\nErased: {erased!r}")
