"""Which layer holds the memory of a training step?"""

import torch

import lenstap as lt

model = lt.load_model("EleutherAI/pythia-70m").train()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
tokens = torch.randint(model.config.vocab_size, (2, 32), device=model.device)

memory = lt.Memory(optimizer)
with lt.watch(model, memory):
    for _ in range(2):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

print(memory.compute()[["layer", "phase", "parameter_bytes", "saved_bytes", "peak_bytes"]])
print("Report:", lt.save(memory.result(), "out/memory", overwrite=True))
memory.save_trace("out/memory/trace.json")  # Opens in Perfetto.
