"""What goes into a patched run and what comes out, whichever way it is computed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.instrument.model.sites import BLOCK_SITES
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.text.prompts import Prompt


def shared_prefix(one: Prompt, other: Prompt) -> int:
    """At how many first tokens a causal model has the same states for both prompts."""
    pictures = [prompt.media and prompt.media.digest for prompt in (one, other)]
    if pictures[0] != pictures[1] or one.per_token.keys() != other.per_token.keys():
        return 0
    tokens = (
        zip(prompt.token_ids, *(prompt.per_token[name] for name in one.per_token), strict=True)
        for prompt in (one, other)
    )
    differing = (at for at, (a, b) in enumerate(zip(*tokens, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def pick(tensor: Tensor, *index: Tensor) -> Tensor:
    """`tensor[index]`, without the wait for the device that an index on the CPU would cause."""
    return tensor[tuple(to_device(part, tensor.device) for part in index)]


def fitted(tensor: Tensor, width: int) -> Tensor:
    """Cut, or filled up with zeros, along its last axis."""
    return torch.nn.functional.pad(tensor, (0, width - tensor.shape[-1]))


def is_pattern(site: str) -> bool:
    return site.endswith(BLOCK_SITES["pattern"])


def by_token(site: str, tensor: Tensor) -> Tensor:
    """Between a hook's tensor and [row, slot, ...], either way. A pattern has its heads first."""
    return tensor.transpose(1, 2) if is_pattern(site) else tensor


@dataclass(frozen=True, eq=False)
class Outputs:
    """Some runs at their last token. With a head, logits are computed only when they are read."""

    #: Final states [n, d_model] or, where `head` is None, the model's own logits. Where several
    #: tokens are read, [n, tail, width].
    rows: Tensor
    head: Unembedding | None
    #: Of patched runs: [n, 2], the row and slot of each first patched token in the batch that ran.
    place: Tensor | None = None
    #: The most tokens whose logits the memory budget holds at once, if there is one.
    most_tokens: int | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> "Outputs":
        place = None if self.place is None else self.place[index]
        rows = pick(self.rows, index) if isinstance(index, Tensor) else self.rows[index]
        return replace(self, rows=rows, place=place)

    def logits(self) -> Tensor:
        return self.rows.float() if self.head is None else self.head.logits(self.rows)

    def logits_of(self, token_ids: Tensor) -> Tensor:
        """[n, k] logits of the [n, k] tokens."""
        if self.head is None:
            return self.rows.gather(1, to_device(token_ids, self.rows.device)).float()
        return self.head.logits_of(self.rows, token_ids)


@dataclass(frozen=True, eq=False)
class Recording:
    """Unpatched runs of some prompts, padded on the right."""

    prompts: Sequence[Prompt]
    #: [prompt, position, width] by site. Heads lie side by side.
    activations: dict[str, Tensor]
    outputs: Outputs
    #: Keys and values [prompt, head, position, d_head] by layer, where they can be reused.
    cache: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    #: [prompt, position, width], added to the embeddings of these runs and of their patches.
    noise: Tensor | None = None
    #: [prompt, position, d_model] by each block at which an ordinary forward may start.
    streams: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(prompt) for prompt in self.prompts])

    def lookup(self, prompts: Sequence[Prompt]) -> "Recording | None":
        """The same runs in another order, without keys and values, if all are here."""
        if list(prompts) == list(self.prompts):
            return Recording(prompts, self.activations, self.outputs)
        places = {prompt: place for place, prompt in enumerate(self.prompts)}
        if any(prompt not in places for prompt in prompts):
            return None
        order = torch.tensor([places[prompt] for prompt in prompts])
        activations = {site: pick(tensor, order) for site, tensor in self.activations.items()}
        return Recording(prompts, activations, self.outputs[order])


@dataclass(frozen=True, eq=False)
class Edits:
    """Many patched runs ("cells") at one site. Each cell overwrites one or more vectors."""

    prompt: Tensor  # [cells], into the baseline
    cell: Tensor  # [vectors]
    position: Tensor  # [vectors]
    #: [vectors], the head; 0 where a vector spans the whole activation.
    part: Tensor
    values: Tensor  # [vectors, width]

    @classmethod
    def one_each(cls, prompt: Tensor, position: Tensor, values: Tensor) -> "Edits":
        cell = torch.arange(len(prompt))
        return cls(prompt, cell, position, torch.zeros_like(cell), values)

    def vectors(self, keep: Tensor) -> "Edits":
        """The same cells, with only some of their vectors."""
        kept = keep.nonzero()[:, 0]
        places = self.cell[kept], self.position[kept], self.part[kept]
        return Edits(self.prompt, *places, pick(self.values, kept))

    def cells(self, chosen: Tensor) -> "Edits":
        """Only the cells with these indices, numbered in that order."""
        number = torch.full_like(self.prompt, -1)
        number[chosen] = torch.arange(len(chosen))
        kept = self.vectors(number[self.cell] >= 0)
        return Edits(self.prompt[chosen], number[kept.cell], kept.position, kept.part, kept.values)

    def overwritten(self, activation: Tensor) -> Tensor:
        """The vectors that these would replace in a baseline's activation."""
        parts: Tensor = activation.unflatten(-1, (-1, self.values.shape[-1]))
        return pick(parts, self.prompt[self.cell], self.position, self.part)

    def hook(self, site: str, row: Tensor, slot: Tensor) -> Callable[..., Tensor]:
        """A TransformerLens hook that writes each vector at its row and slot."""

        def write(tensor: Tensor, hook: object) -> Tensor:
            where = [to_device(index, tensor.device) for index in (row, slot, self.part)]
            values = self.values.to(tensor)
            if is_pattern(site):  # It has a key for each slot of the batch.
                keys = fitted(values, tensor.shape[-1])
                return by_token(site, by_token(site, tensor).index_put(tuple(where), keys))
            parts = tensor.reshape(*tensor.shape[:2], -1, values.shape[-1])
            return parts.index_put(tuple(where), values).view_as(tensor)

        return write


#: The same cells' vectors at each of some sites.
Patches = Mapping[str, Edits]


def prompts_of(patches: Patches) -> Tensor:
    return next(iter(patches.values())).prompt


def first_positions(patches: Patches) -> Tensor:
    cell = torch.cat([edits.cell for edits in patches.values()])
    position = torch.cat([edits.position for edits in patches.values()])
    first = torch.zeros_like(prompts_of(patches))
    return first.scatter_reduce(0, cell, position, "amin", include_self=False)


def one_after_another(separate: Patches) -> Patches:
    """Each site's own cells, numbered on from those of the site before."""
    prompt, patches, start = torch.cat([edits.prompt for edits in separate.values()]), {}, 0
    for site, edits in separate.items():
        patches[site] = replace(edits, prompt=prompt, cell=edits.cell + start)
        start += len(edits.prompt)
    return patches
