"""The activations of some prompts, in one call."""

from collections.abc import Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.ActivationCache import ActivationCache

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_count
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import Indices, IndicesLike
from lenstap.instrument.model.running import cpu_by_default, evaluating, run_trunk
from lenstap.instrument.model.sites import (
    BLOCK_SITES,
    Site,
    SiteName,
    every_site,
    find_sites,
    site_names,
)
from lenstap.instrument.text.batching import pad_right
from lenstap.instrument.text.speller import Speller


class Cache(ActivationCache):
    """TransformerLens's `ActivationCache`. It also takes a state's number, and `["head", 9]`."""

    def __init__(
        self, activations: dict[str, Tensor], anatomy: Anatomy, tokens: Tensor, mask: Tensor
    ) -> None:
        sizes = {name: getattr(anatomy, name) for name in ("n_layers", "n_heads", "d_model")}
        super().__init__(activations, SimpleNamespace(cfg=SimpleNamespace(**sizes)))
        #: [prompts, slots]: each slot's token id, and whether it is a token and not padding.
        self.tokens, self.mask = tokens, mask
        self._n_layers = anatomy.n_layers

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, tuple) and len(key) == 2 and key[0] in BLOCK_SITES:
            key = f"blocks.{range(self._n_layers)[key[1]]}.{key[0]}"
        if isinstance(key, int) or (isinstance(key, str) and key.startswith("blocks.")):
            try:
                (key,) = site_names(key, self._n_layers)
            except InputError as error:
                raise KeyError(str(error)) from None
        found: Tensor = super().__getitem__(key)
        return found


@cpu_by_default()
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
        prompts: One or a list, as texts, token ids or chat messages, or a tokenizer's output.
        sites: By default, all that the model has.
        positions: Keep only these of each prompt, such as -1 for its last token.
        device: Where to keep the activations. By default, where they were computed.
    """
    require_count("batch_size", batch_size)
    anatomy = Anatomy.of(model)
    wanted = find_sites(anatomy, every_site(anatomy) if sites is None else sites)
    if not wanted:
        raise InputError("sites is empty, so nothing would be kept")
    read = Speller(model, anatomy, tokenizer, bos).read_all(prompts, "the")
    token_ids, mask = pad_right([prompt.token_ids for prompt in read], anatomy.device)
    chosen = Indices.of(slice(None) if positions is None else positions)
    kept = [chosen.among(len(prompt.token_ids)) for prompt in read]
    if not all(kept):
        raise InputError(f"prompt {kept.index([]) + 1} has no token at position {chosen}")
    slots, real = pad_right(kept, torch.device("cpu"))

    activations: dict[str, Tensor] = {}
    with evaluating(anatomy):
        for start in range(0, len(read), batch_size):
            rows = slice(start, start + batch_size)
            forward = partial(run_trunk, anatomy, token_ids[rows], mask[rows])
            for site, part in _read(anatomy, wanted, forward, slots[rows], real[rows]):
                if site.name not in activations:
                    shape = (len(read), *part.shape[1:])
                    activations[site.name] = part.new_empty(shape, device=device)
                activations[site.name][rows] = part
    real = to_device(real, anatomy.device)
    tokens = token_ids.gather(1, to_device(slots, anatomy.device)) * real
    return Cache(activations, anatomy, tokens.to(device), real.bool().to(device))


def _read(
    anatomy: Anatomy, sites: Sequence[Site], forward: Any, slots: Tensor, real: Tensor
) -> Iterable[tuple[Site, Tensor]]:
    at = torch.arange(len(slots))[:, None].expand_as(slots), slots
    found = read_sites(anatomy, [site.name for site in sites], forward, at, stop_early=True)
    for site in sites:
        part = found.pop(site.name)
        padding = to_device(real == 0, part.device).view(*real.shape, *[1] * len(site.shape))
        yield site, site.by_token(part.masked_fill_(padding, 0))
