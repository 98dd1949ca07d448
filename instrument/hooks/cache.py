"""The activations of some prompts, in one call."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformer_lens.ActivationCache import ActivationCache
from transformer_lens.utilities.slice import Slice

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_count, warn
from lenstap.instrument.hooks.patterns import NotFormedError
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.features import Features
from lenstap.instrument.model.indices import IndicesLike, Positions
from lenstap.instrument.model.placement import is_parallel
from lenstap.instrument.model.running import entry_point, evaluating, run_trunk
from lenstap.instrument.model.sites import (
    EMBED,
    SHORT_NAMES,
    Site,
    SiteName,
    block_site,
    every_site,
    find_sites,
    site_names,
)
from lenstap.instrument.text.batching import collate, pad_right
from lenstap.instrument.text.prompts import Prompts

_WITH_WEIGHTS = (
    *("logit_lens", "logit_attrs", "get_full_resid_decomposition"),
    *("compute_head_results", "stack_head_results", "get_neuron_results", "stack_neuron_results"),
    *("ssm_layers", "compute_ssm_effective_attention", "compute_ssm_state"),
)


class KeptTokens(NamedTuple):
    chosen: Positions
    #: For each prompt, the positions that were kept, and its whole length.
    positions: list[list[int]]
    lengths: list[int]


class Cache(ActivationCache):
    """TransformerLens's `ActivationCache`. It takes any site as a key, and `["head", 9]` too."""

    def __init__(
        self, activations: dict[str, Tensor], anatomy: Anatomy, tokens: Tensor, mask: Tensor
    ) -> None:
        sizes = {name: getattr(anatomy, name) for name in ("n_layers", "n_heads", "d_model")}
        block = SimpleNamespace(mlp_input_includes_attn=not is_parallel(anatomy))
        config = SimpleNamespace(**sizes, attn_only=False)
        super().__init__(
            activations, SimpleNamespace(cfg=config, blocks=[block] * anatomy.n_layers)
        )
        #: [prompts, slots]: each slot's token id, and whether it is a token and not padding.
        self.tokens, self.mask = tokens, mask
        #: Which tokens `lt.cache` kept, so that a patch can put each in its place.
        self.kept: KeptTokens | None = None
        self._n_layers, self._post_norm = anatomy.n_layers, anatomy.post_norm

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, tuple) and len(key) > 1 and key[0] in SHORT_NAMES and key[1] is not None:
            key = block_site(key[0], range(self._n_layers)[key[1]])
        key = int(key) if isinstance(key, Integral) else key
        is_full_name = isinstance(key, str) and key.startswith("blocks.")
        if key not in self.cache_dict and (is_full_name or isinstance(key, int | Features)):
            try:
                (key,) = site_names(key, self._n_layers)
            except InputError as error:
                raise KeyError(str(error)) from None
        if is_full_name:
            return self.cache_dict[key]
        found: Tensor = super().__getitem__(key)
        return found

    def __contains__(self, key: Any) -> bool:
        try:
            return self[key] is not None
        except (KeyError, IndexError, InputError):
            return False

    def decompose_resid(self, *args: Any, **kwargs: Any) -> Any:
        """As in TransformerLens. Its `embed` is state 0, and so has any position embeddings."""
        if self._post_norm:
            raise InputError("this model normalises the stream itself, so that is no sum of parts")
        parts = {name: value for name, value in self.cache_dict.items() if name != EMBED}
        try:
            if _argument(ActivationCache.decompose_resid, "incl_embeds", args, kwargs):
                parts[EMBED] = self[0]
            view = copy(self)
            view.cache_dict, view.has_embed = parts, EMBED in parts
            found = ActivationCache.decompose_resid(view, *args, **kwargs)
        except KeyError as error:
            raise InputError(f"decompose_resid needs {error}, which is not in the cache") from None
        if (layer := self._first_block_that_is_no_sum()) is not None:
            warn(f"block {layer} does more than add its attn_out and mlp_out to the stream")
        return found

    def _first_block_that_is_no_sum(self) -> int | None:
        for layer in range(self._n_layers):
            with suppress(KeyError):
                kinds = ("resid_pre", "attn_out", "mlp_out", "resid_post")
                *parts, end = (self[kind, layer].cpu() for kind in kinds)
                error = (torch.stack(parts).float().sum(0) - end).norm() / end.float().norm()
                if error > max(1e-4, 8 * torch.finfo(end.dtype).eps):
                    return layer
        return None

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "Cache":
        sliced, result = super().apply_slice_to_batch_dim(batch_slice), copy(self)
        result.cache_dict, result.has_batch_dim = sliced.cache_dict, sliced.has_batch_dim
        rows = Slice.unwrap(batch_slice).apply(torch.arange(len(self.mask))).reshape(-1).tolist()
        result.tokens, result.mask = self.tokens[rows], self.mask[rows]
        if (kept := self.kept) is not None:
            result.kept = KeptTokens(kept.chosen, *([part[r] for r in rows] for part in kept[1:]))  # type: ignore[arg-type]
        return result

    def apply_ln_to_stack(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "apply_ln needs the model's norms, which a cache does not hold; call the model's own "
            "norm on the stack, or read the last state as cache[-1]"
        )


def _argument(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    bound = inspect.signature(function).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return bound.arguments[name]


def _needs_weights(name: str, *_: Any, **__: Any) -> NoReturn:
    raise InputError(
        f"{name} needs the weights of a TransformerBridge, which this cache does not hold; "
        "lt.sweep measures what a head or a neuron does to the logits"
    )


for _name in _WITH_WEIGHTS:
    setattr(Cache, _name, staticmethod(partial(_needs_weights, _name)))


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
        sites: States' numbers, names of sites, modules' paths or `lt.features`. By default, all
            the named sites that the model has.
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

    def read_batch(*batch: Any) -> list[tuple[Site, Tensor]]:
        """The default sites leave out patterns where the model forms none."""
        nonlocal wanted
        try:
            return list(_read(anatomy, wanted, *batch))
        except NotFormedError:
            if sites is not None or activations:
                raise
        wanted = tuple(site for site in wanted if not site.traits.over_keys)
        return list(_read(anatomy, wanted, *batch))

    activations: dict[str, Tensor] = {}
    with evaluating(anatomy):
        for rows in _batches(lengths, batch_size):
            batch = collate(anatomy, [read[row] for row in rows], max(lengths[r] for r in rows))
            forward = partial(run_trunk, anatomy, **batch)
            most = max(len(kept[row]) for row in rows)
            at = slots[rows, :most], real[rows, :most]
            for site, part in read_batch(forward, *at):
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
