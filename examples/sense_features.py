"""Train a small autoencoder from the store, find the features of a word's senses, and patch them.

The sentences are built in, and model-labelled. Half of them train and choose; the rest test.
"""

import pandas as pd
import torch
from torch import nn

import lenstap as lt

STATE, FEATURES, TOP_K, CHOSEN, DRAWS = 3, 256, 16, 8, 10
model = lt.load_model("EleutherAI/pythia-70m")
contexts = lt.read_contexts("builtin:light-causal")
# Each frame holds a sentence about weight and one about color, and both end in "light".
weight, color = ([c.text for c in contexts if c.sense == sense] for sense in ("weight", "color"))
train = [*weight[::2], *color[::2]]
lt.capture_corpus(model, train, "out/senses", states=[STATE])
run = lt.load("out/senses")


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(run.d_model, FEATURES), nn.Linear(FEATURES, run.d_model)

    def encode(self, states: torch.Tensor) -> torch.Tensor:
        features = self.up(states - self.down.bias).relu()
        values, kept = features.topk(TOP_K)
        return torch.zeros_like(features).scatter(1, kept, values)

    def decode(self, features: torch.Tensor) -> torch.Tensor:
        return self.down(features)


torch.manual_seed(0)
sae = Autoencoder()
optimizer = torch.optim.Adam(sae.parameters(), 3e-3)
batches = run.batches(STATE, batch_size=64, position=slice(1, None))  # The first token is a sink.
for epoch in range(100):
    for states, _ in batches.set_epoch(epoch):
        nn.functional.mse_loss(sae.decode(sae.encode(states)), states).backward()
        optimizer.step()
        optimizer.zero_grad()
features = lt.features(STATE, encode=sae.encode, decode=sae.decode)


def at_light(texts: list[str]) -> torch.Tensor:
    return lt.cache(model, texts, [features], positions=-1)[features][:, 0]


# The features whose means differ most between the senses, and those that are active at all.
heavy, pale = at_light(weight[::2]), at_light(color[::2])
chosen = (heavy - pale).mean(0).abs().topk(CHOSEN).indices
active = (heavy + pale).any(0).nonzero()[:, 0]
others = active[~torch.isin(active, chosen)]
draws = [others[torch.randperm(len(others))[:CHOSEN]] for _ in range(DRAWS)]

# On the other frames, does "light, not" go on with "heavy" or with "dark"?
clean, corrupt = ([f"{text}, not" for text in texts[1::2]] for texts in (weight, color))
asked = {"answers": (" heavy", " dark"), "positions": [-3]}
whole = lt.sweep(model, clean, corrupt, site=STATE, **asked).iloc[0]
print(f"Logit difference: {whole.clean:.2f} for weight, {whole.corrupt:.2f} for color")
print(f"The whole state at 'light' recovers {whole.recovery:.0%} of that gap")


def only(some: torch.Tensor, along: torch.Tensor) -> object:
    """A site of some features alone, which write along the directions of the same or of others."""
    vectors = sae.down.weight.detach().T
    vectors = nn.functional.normalize(vectors[along]) * vectors[some].norm(dim=1, keepdim=True)
    return lt.features(STATE, encode=lambda x: sae.encode(x)[:, some], decode=lambda f: f @ vectors)


def patched(site: object) -> pd.Series:
    return lt.sweep(model, clean, corrupt, site=site, **asked).iloc[0]


every, found = patched(features), patched(only(chosen, chosen))
for name, row in ((f"All {FEATURES}", every), (f"The {CHOSEN} chosen", found)):
    interval = f"{row.recovery_low:.1%} to {row.recovery_high:.1%}"
    print(f"{name} features recover {row.recovery:.1%} ({interval})")

# Random features change less than the chosen ones do, so a second control keeps the changes' size.
shares = [patched(only(draw, draw)).recovery for draw in draws]
turned = [patched(only(chosen, draw)).recovery for draw in draws]
print(f"{DRAWS} draws of {CHOSEN} other active features: {min(shares):.1%} to {max(shares):.1%}")
print(f"The chosen changes, along their directions: {min(turned):.1%} to {max(turned):.1%}")
