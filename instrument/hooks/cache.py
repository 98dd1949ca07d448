"""The activations of some prompts, in one call."""

from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformer_lens.ActivationCache import ActivationCache

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_count
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import IndicesLike, Positions
from lenstap.instrument.model.running import entry_point, evaluating, run_trunk
from lenstap.instrument.model.sites import (
    BLOCK_SITES,
    Site,
    SiteName,
    every_site,
    find_sites,
    site_names,
)
from lenstap.instrument.text.batching import collate, pad_right
from lenstap.instrument.text.prompts import Prompts


class KeptTokens(NamedTuple):
    chosen: Positions
    #: For each prompt, the positions that were kept, and its whole length.
    positions: list[list[int]]
    lengths: list[int]


class Cache(ActivationCache):
    """TransformerLens's `ActivationCache`. It also takes a state's number, and `["head", 9]`."""

    def __init__(
        self, activations: dict[str, Tensor], anatomy: Anatomy, tokens: Tensor, mask: Tensor
    ) -> None:
        sizes = {name: getattr(anatomy, name) for name in ("n_layers", "n_heads", "d_model")}
        super().__init__(activations, SimpleNamespace(cfg=SimpleNamespace(**sizes)))
        #: [prompts, slots]: each slot's token id, and whether it is a token and not padding.
        self.tokens, self.mask = tokens, mask
        #: Which tokens `lt.cache` kept, so that a patch can put each in its place.
        self.kept: KeptTokens | None = None
        self._n_layers = anatomy.n_layers

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, tuple) and len(key) == 2 and key[0] in BLOCK_SITES:
            key = f"blocks.{range(self._n_layers)[key[1]]}.{key[0]}"
        key = int(key) if isinstance(key, Integral) else key
        if isinstance(key, int) or (isinstance(key, str) and key.startswith("blocks.")):
            try:
                (key,) = site_names(key, self._n_layers)
            except InputError as error:
                raise KeyError(str(error)) from None
        found: Tensor = super().__getitem__(key)
        return found


@entry_point
def cache(
    model: nn.Module | Anatomy,
    prompts: Any,
    sites: SiteName | Iterable[SiteName] | None = None,
    *,
    positions: IndicesLike = None,
    tokenizer: Any = None,
    bos: bool | None = None,
    batch_size: int = 32,
    device: torch.device | str | None = None,
) -> Cache:
    """Run some prompts in eval mode, and keep their activations, shaped as in TransformerLens.

        cache = lt.cache(model, ["The light was"], sites=["head", "pattern"])
        cache["blocks.9.attn.hook_pattern"]        # [prompts, heads, slots, keys]

    Prompts are padded on the right, and padding holds zeros: `cache.mask` marks the tokens.

    Args:
        prompts: One or a list, as texts, token ids or chat messages, or the output of a
            tokenizer or processor.
        sites: By default, all that the model has.
        positions: Keep only these of each prompt, such as -1 for its last token, or a span
            such as "user" or "image".
        device: Where to keep the activations. By default, where they were computed.
    """
    require_count("batch_size", batch_size)
    anatomy = Anatomy.of(model)
    wanted = find_sites(anatomy, every_site(anatomy) if sites is None else sites)
    if not wanted:
        raise InputError("sites is empty, so nothing would be kept")
    read = Prompts(model, anatomy, tokenizer, bos).read_all(prompts, "the")
    chosen = Positions.of(slice(None) if positions is None else positions)
    kept = [chosen.among(len(p), p.spans, f"prompt {n}") for n, p in enumerate(read, 1)]
    if not all(kept):
        raise InputError(f"prompt {kept.index([]) + 1} has no token at position {chosen}")
    slots, real = pad_right(kept, torch.device("cpu"))
    lengths = [len(prompt) for prompt in read]

    activations: dict[str, Tensor] = {}
    with evaluating(anatomy):
        for rows in _batches(lengths, batch_size):
            batch = collate(anatomy, [read[row] for row in rows], max(lengths[r] for r in rows))
            forward = partial(run_trunk, anatomy, **batch)
            most = max(len(kept[row]) for row in rows)
            at = slots[rows, :most], real[rows, :most]
            for site, part in _read(anatomy, wanted, forward, *at):
                if site.name not in activations:
                    # A pattern's last axis is the keys, of which other batches have more.
                    keys = [max(lengths)] if site.traits.over_keys else part.shape[-1:]
                    shape = (*slots.shape, *part.shape[2:-1], *keys)
                    whole = site.by_token(part.new_empty(shape, device="meta"))
                    activations[site.name] = part.new_zeros(whole.shape, device=device)
                into = site.by_token(activations[site.name])[:, :most, ..., : part.shape[-1]]
                into[to_device(torch.tensor(rows), into.device)] = part.to(into.device)
    ids = [[p.token_ids[slot] for slot in own] for p, own in zip(read, kept, strict=True)]
    tokens, mask = pad_right(ids, anatomy.device)
    result = Cache(activations, anatomy, tokens.to(device), mask.bool().to(device))
    result.kept = KeptTokens(chosen, kept, lengths)
    return result


def _batches(lengths: Sequence[int], size: int) -> Iterable[list[int]]:
    """Prompts of like length, so that at most half of a large batch is padding."""
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) == size or lengths[row] > max(2 * lengths[batch[0]], 64)):
            yield sorted(batch)
            batch = []
        batch.append(row)
    yield sorted(batch)


def _read(
    anatomy: Anatomy, sites: Sequence[Site], forward: Any, slots: Tensor, real: Tensor
) -> Iterable[tuple[Site, Tensor]]:
    at = torch.arange(len(slots))[:, None].expand_as(slots), slots
    found = read_sites(anatomy, sites, forward, at, stop_early=True)
    for site in sites:
        part = found.pop(site.name)
        padding = to_device(real == 0, part.device).view(*real.shape, *[1] * len(site.shape))
        yield site, part.masked_fill_(padding, 0)
