"""Store a layer once, then train a linear probe and a small sparse autoencoder from the store."""

import itertools

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import lenstap as lt

STATE, TOP_K = 3, 8
NOUNS = ("dog", "cat", "teacher", "doctor", "farmer", "pilot", "student", "king", "horse", "bird")
NOUNS += ("neighbor", "writer", "singer", "driver", "lawyer", "soldier", "friend", "worker")
PLACES = ("by the river", "in the garden", "near the station", "from the city", "at the door")
# The last word is the same either way, so only context can say whether the subject is plural.
rows = [
    {"text": f"The {noun}{'s' * plural} {place}", "plural": plural, "held_out": number % 4 == 0}
    for (number, noun), place, plural in itertools.product(enumerate(NOUNS), PLACES, (0, 1))
]
lt.capture_corpus(lt.load_model("EleutherAI/pythia-70m"), rows, "out/nouns", states=[0, STATE])
run = lt.load("out/nouns")  # From here on, no model is needed.
torch.manual_seed(0)


def probe_accuracy(state: int) -> float:
    """At each text's last token, on nouns that the probe has not seen."""
    probe = nn.Linear(run.d_model, 2)
    optimizer = torch.optim.Adam(probe.parameters(), 1e-2)
    batches = run.batches(state, batch_size=32, columns=["plural"], position=-1, held_out=False)
    for epoch in range(30):
        for states, columns in batches.set_epoch(epoch):
            cross_entropy(probe(states), columns["plural"]).backward()
            optimizer.step()
            optimizer.zero_grad()
    [(states, columns)] = run.batches(state, columns=["plural"], position=-1, held_out=True)
    return (probe(states).argmax(1) == columns["plural"]).float().mean().item()


# State 0 has seen no context, so it is the control.
accuracy = {state: probe_accuracy(state) for state in (0, STATE)}
print("Held-out accuracy by state:", accuracy)

encoder, decoder = nn.Linear(run.d_model, 128), nn.Linear(128, run.d_model)


def reconstruct(states: torch.Tensor) -> torch.Tensor:
    features = encoder(states).relu()
    values, chosen = features.topk(TOP_K)
    return decoder(torch.zeros_like(features).scatter(1, chosen, values))


later = slice(1, None)  # The first token is an attention sink, with a huge norm.
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
batches = run.batches(STATE, batch_size=64, position=later, held_out=False)
for epoch in range(20):
    for states, _ in batches.set_epoch(epoch):
        mse_loss(reconstruct(states), states).backward()
        optimizer.step()
        optimizer.zero_grad()
states = run.states(STATE, position=later, held_out=True)
explained = 1 - mse_loss(reconstruct(states), states).item() / states.var(0).mean().item()
print(f"{TOP_K} of 128 features explain {explained:.0%} of the held-out variance")
