"""Seeded samples that do not depend on the order of a stream, or on how it was divided.

Every item gets a key by hashing what it is, and a sample holds the smallest keys. All shapes are
fixed in advance, so nothing waits for the device: what is not wanted goes to a spare slot.
"""

import torch
from torch import Tensor

from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals

#: The key of a free slot, and of an item that may not be sampled.
NO_KEY = torch.iinfo(torch.int64).max
_ID_BITS = 31
_ID_MASK = 2**_ID_BITS - 1


def token_keys(tokens: Tokens, seed: int) -> Tensor:
    """A key for each occurrence, from its step, sequence, position and token id."""

    def keys() -> Tensor:
        key = _scrambled(_scrambled(tokens.sequence + (tokens.batch.step << 32)) + seed)
        return _scrambled(key + (tokens.position << 32) + tokens.token_id) & (NO_KEY >> 1)

    return tokens.once(("token keys", seed), keys)


def content_keys(tokens: Tokens, seed: int) -> Tensor:
    """A key for each occurrence, from its position and its sequence's tokens, however batched."""
    own = _scrambled((tokens.position << 32) + tokens.token_id) * tokens.keep
    sequence = tokens.sequence.clamp(0, len(own) - 1)
    whole = torch.zeros_like(own).index_add_(0, sequence, own)[sequence]
    return _scrambled(_scrambled(whole + seed) + tokens.position) & NO_KEY


def word_keys(tokens: Tokens, seed: int) -> Tensor:
    """A key for each token id, which `token_id_of` gives back."""

    def keys() -> Tensor:
        token_id = tokens.token_id
        key = (_scrambled(token_id + (seed << _ID_BITS)) & _ID_MASK) << _ID_BITS | token_id
        real = token_id >= 0
        if tokens.batch.keep is not None:
            real &= tokens.batch.keep.to(tokens.device)
        return torch.where(real, key, NO_KEY)

    return tokens.once(("word keys", seed), keys)


def token_id_of(word_key: Tensor) -> Tensor:
    return word_key.bitwise_and(_ID_MASK)


def slots_won(held: Tensor, group: Tensor, key: Tensor) -> Tensor:
    """Where newcomers go in the flattened [..., groups, size] keys; one past the end if nowhere.

    A group's j-th smallest newcomer takes the slot of its j-th largest key, if it is smaller.
    """
    n_groups, size = held.shape[-2:]
    by_key = key.argsort()
    grouped, order = group.expand_as(key).gather(-1, by_key).sort(stable=True)
    place = torch.arange(key.shape[-1], device=key.device) - torch.searchsorted(grouped, grouped)
    place = torch.empty_like(place).scatter_(-1, by_key.gather(-1, order), place)
    rivals, columns = (t.flatten(-2) for t in held.sort(descending=True, stable=True))
    first = group * size
    match = (first + place).clamp(max=n_groups * size - 1)
    wins = (group < n_groups) & (place < size) & (key < rivals.gather(-1, match))
    return torch.where(wins, first + columns.gather(-1, match), n_groups * size)


def admit_words(held: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keep the smallest distinct keys. The last slot of `held` is the spare.

    Returns the new `held`, the slots that changed hands, and each key's slot. A word that is held
    at the end was held from its first occurrence on, so its sums are complete.
    """
    distinct = key.sort().values
    is_old = _slot_of(held[:-1], distinct) < len(held) - 1
    is_old[1:] |= distinct[1:] == distinct[:-1]
    newcomers = torch.where(is_old, NO_KEY, distinct)
    taken = slots_won(held[None, :-1], torch.zeros_like(key), newcomers)
    held = held.index_copy(0, taken, newcomers)
    return held, taken, _slot_of(held[:-1], key)


def new_sample(name: str, n_groups: int, size: int, like: Tensor) -> Totals:
    """Room for `size` vectors of each group. States are kept losslessly, in float32 at least."""
    dtype, (*stack, _, width) = torch.promote_types(like.dtype, torch.float32), like.shape
    return {
        f"{name}_keys": like.new_full((*stack, n_groups + 1, size), NO_KEY, dtype=torch.int64),
        name: like.new_zeros(*stack, n_groups * size + 1, width, dtype=dtype),
    }


def offer(totals: Totals, name: str, group: Tensor, key: Tensor, tokens: Tokens) -> None:
    """Let a step's directed tokens into a sample."""
    held, key = totals[f"{name}_keys"], torch.where(tokens.directed, key, NO_KEY)
    vectors = tokens.hidden
    if tokens.can_count:
        hopeful = tokens.picker((group < len(held) - 1) & (key < held.amax(1)[group]))
        group, key, vectors = hopeful(group), hopeful(key), hopeful(vectors)
    if key.numel():
        _write(totals, name, slots_won(held[..., :-1, :], group, key), key, vectors)


def merge_sample(mine: Totals, theirs: Totals, name: str, groups: Tensor) -> None:
    """`groups` gives, for each of their groups, its number in mine."""
    keys = theirs[f"{name}_keys"][:-1]
    group = groups[:, None].expand_as(keys).flatten()
    slot = slots_won(mine[f"{name}_keys"][:-1], group, keys.flatten())
    _write(mine, name, slot, keys.flatten(), theirs[name][:-1])


def sampled(totals: Totals, name: str, group: int = 0) -> Tensor:
    """One group's vectors, in order of key."""
    keys, order = totals[f"{name}_keys"][group].sort()
    return totals[name][group * len(keys) + order[keys != NO_KEY]]


def _write(totals: Totals, name: str, slot: Tensor, key: Tensor, vectors: Tensor) -> None:
    totals[f"{name}_keys"].flatten(-2).scatter_(-1, slot, key)
    vectors = vectors.to(totals[name].dtype)
    if slot.ndim == 1:
        totals[name].index_copy_(0, slot, vectors)
    else:
        totals[name].scatter_(-2, slot[..., None].expand_as(vectors), vectors)


def _slot_of(held: Tensor, key: Tensor) -> Tensor:
    ordered, slots = held.sort()
    nearest = torch.searchsorted(ordered, key).clamp(max=len(held) - 1)
    return torch.where((ordered[nearest] == key) & (key != NO_KEY), slots[nearest], len(held))


def _scrambled(value: Tensor) -> Tensor:
    """SplitMix64's mixing, on signed integers that wrap."""
    value = value - 0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        value = (value ^ ((value >> shift) & (2 ** (64 - shift) - 1))) * factor
    return value
