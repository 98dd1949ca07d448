"""Watch an ordinary training loop, and follow one word's senses as the model learns."""

import torch
from transformers import AutoTokenizer

import lenstap as lt

NAME = "EleutherAI/pythia-70m"
TEXTS = [
    "The empty box was so light that a child could lift it.",
    "She painted the kitchen a light shade of yellow.",
    "Pack light, because we will be walking all day.",
    "His eyes were light blue.",
]

model, tokenizer = lt.load_model(NAME).train(), AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(model.device)
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

identity = lt.Identity()
tracker = lt.DriftTracker(model, "builtin:light", every=2)
with lt.watch(model, lt.Capture("out/training/run"), identity, every=2):
    for step in range(5):
        tracker.update(step)
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

print(identity.compute())
print(lt.load("out/training/run").tokens)
print("Report:", lt.save(tracker.result(), "out/training/report"))
