"""What the unsteered model makes of generated texts: each token's loss and projections."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import is_altered
from lenstap.instrument.model.running import reads_whole_prompt
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.text.batching import padded_width
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.causal.direction import Direction
from lenstap.interventions.engine.shortcuts import Forward, standing_in
from lenstap.studies.steering.directions import states_at
from lenstap.studies.steering.generation import is_plain_linear


def read_back(
    anatomy: Anatomy,
    texts: Sequence[tuple[Prompt, Sequence[int]]],
    directions: Mapping[int, Direction],
    toward: str | None,
    budget: int,
) -> Tensor:
    """[new tokens, 1 + states]: each one's loss under the unsteered model, then its projections.

    `texts` holds prompts with their new tokens. The result runs through them in turn. Where texts
    begin alike, the matrix products of that beginning are made once.
    """
    final, head = anatomy.n_states - 1, Unembedding.of(anatomy)
    numbers = sorted({*directions, final})
    whole, alike = [prompt.extended(new) for prompt, new in texts], _first_alike(anatomy, texts)
    # One slot more than the new tokens: the prompt's last predicts the first of them.
    slots = [range(len(prompt) - 1, len(prompt) + len(new)) for prompt, new in texts]
    once = partial(_once_each, *alike.unique(return_inverse=True))
    linear = [m for block in anatomy.blocks for m in block.module.modules() if is_plain_linear(m)]
    has_media = any(prompt.media for prompt in whole)  # A block may also multiply their features.
    with standing_in({} if has_media else {m: partial(once, m.forward) for m in linear}):
        states = dict(zip(numbers, states_at(anatomy, whole, slots, numbers), strict=True))

    is_new = torch.tensor([slot > own[0] for own in slots for slot in own])
    before = states[final][to_device(is_new.nonzero()[:, 0] - 1, states[final].device)]
    sources = torch.cat([row[own[0] : own[-1]] for row, own in zip(alike, slots, strict=True)])
    different, place = sources.unique(return_inverse=True)
    chosen = different.scatter(0, place, torch.arange(len(place)))
    at_once = min(max(budget // (24 * anatomy.vocab_size), 1), 256)
    parts = before[to_device(chosen, before.device)].split(at_once)
    totals = torch.cat([head.log_normaliser(part) for part in parts]).cpu()[place]
    targets = torch.tensor([[token] for _, new in texts for token in new])
    losses = (totals - head.logits_of(before, targets)[:, 0].cpu()).clamp(min=0)
    along = [one.project(states[state], toward).cpu()[is_new] for state, one in directions.items()]
    return torch.stack([losses, *along], 1)


def _first_alike(anatomy: Anatomy, texts: Sequence[tuple[Prompt, Sequence[int]]]) -> Tensor:
    """[rows, slots]: the flat number of the first slot that has the same text up to there."""
    width = padded_width(anatomy, max(len(prompt) + len(new) for prompt, new in texts))
    # An activated adapter, or a patch that counts from the end, looks at later tokens too.
    looks_ahead = reads_whole_prompt(anatomy) or is_altered(anatomy)
    first, rows = dict[object, int](), list[list[int]]()
    for row, (prompt, new) in enumerate(texts):
        own: list[int] = []
        for slot, token in enumerate((*prompt.token_ids, *new)):
            key = (own[-1], token) if own else (prompt, row * looks_ahead)
            own.append(first.setdefault(key, row * width + slot))
        rows.append(own + own[-1:] * (width - len(own)))
    return torch.tensor(rows)


def _once_each(different: Tensor, place: Tensor, forward: Forward, inputs: Any) -> Any:
    """A linear layer's forward on the different slots alone."""
    if type(inputs) is not Tensor or inputs.shape[:-1] != place.shape:
        return forward(inputs)
    outputs = forward(inputs.flatten(0, 1).index_select(0, to_device(different, inputs.device)))
    spread = outputs.index_select(0, to_device(place.flatten(), outputs.device))
    return spread.unflatten(0, place.shape)
