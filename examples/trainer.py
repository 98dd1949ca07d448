"""Log identity and a word's separation to TensorBoard from the Hugging Face Trainer.

Needs `pip install accelerate tensorboard`. Afterwards: `tensorboard --logdir out/trainer`.
"""

from transformers import AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainingArguments

import lenstap as lt
from lenstap.callbacks.trainer import WatchCallback

NAME = "EleutherAI/pythia-70m"
TEXTS = ["A light breeze came off the sea.", "The walls were a light grey."] * 4

model, tokenizer = lt.load_model(NAME), AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
trainer = Trainer(
    model,
    TrainingArguments(
        "out/trainer",
        max_steps=4,
        per_device_train_batch_size=2,
        logging_steps=2,
        save_strategy="no",
        report_to="tensorboard",
    ),
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(text) for text in TEXTS],
)

identity = lt.Identity()
tracker = lt.DriftTracker(model, "builtin:light", every=2)
with WatchCallback(trainer, identity, tracker=tracker):
    trainer.train()

print(identity.compute())
print(tracker.compute().pivot(index="state", columns="step", values="separation"))
