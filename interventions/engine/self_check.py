"""Whether replay gives an ordinary hooked forward's results on this model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.rounding import is_rounding, relative_error
from lenstap.instrument.model.running import IMAGE_EMBEDS
from lenstap.instrument.model.sites import block_site
from lenstap.instrument.text.batching import by_length, collate
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.engine.edits import (
    Edits,
    Patches,
    Recording,
    is_pattern,
    one_after_another,
    pick,
)
from lenstap.interventions.engine.hooked import HookedRunner
from lenstap.interventions.engine.replay import ReplayRunner

_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size")
_OTHER_HOOKS = "an open patch or hook may depend on where each token lies in its batch"


def replay_objection(
    replay: ReplayRunner,
    longest: Prompt,
    sites: Sequence[str],
    max_tokens: int,
    *,
    other_hooks: bool,
) -> str | None:
    """Why replay cannot be trusted on prompts like this one and at these sites, or None if it can.

    Somebody else's hook may act on any one token, so with `other_hooks` every position is tried.
    """
    anatomy = replay.anatomy
    if objection := _window_objection(replay, len(longest)) or _input_objection(anatomy, longest):
        return objection
    # Rounding would hide a misplaced patch, and trying every position takes the largest mask.
    if other_hooks and (anatomy.dtype.itemsize < 4 or len(longest) ** 2 > replay.mask_entries):
        return _OTHER_HOOKS
    tried = _trial_sites(replay.hooked, sites)
    # Rows join a staggered batch block by block, which suits neither hooks nor every model.
    replay.staggers &= not other_hooks and len({replay.hooked.site(s).kind for s in sites}) == 1
    replay.staggers &= 7 * len(longest) <= max_tokens  # The trial's cells must share one batch.
    if replay.staggers:
        top = block_site("resid_post", anatomy.n_layers - 1)
        if _objection(replay, longest, tried, max_tokens, waiting=top) is None:
            return None
        replay.staggers = False
    objection = _objection(replay, longest, tried, max_tokens, every_position=other_hooks)
    return _OTHER_HOOKS if objection and other_hooks else objection


def _objection(
    replay: ReplayRunner,
    prompt: Prompt,
    sites: list[str],
    max_tokens: int,
    *,
    every_position: bool = False,
    waiting: str | None = None,
) -> str | None:
    """Patch the prompt both ways, and say how replay failed, if it did.

    `waiting` tries staggering too: it names a late site for one more cell, and all cells then
    share one batch.
    """
    anatomy, last = replay.anatomy, len(prompt) - 1
    early = max(last // 2, min(len(prompt) - replay.mask_entries // len(prompt), last))
    positions = torch.arange(last + 1) if every_position else torch.tensor([early, last])
    chosen = dict.fromkeys(sites, positions)
    if waiting is not None:
        chosen.setdefault(waiting, positions[-1:])
    try:
        baseline = replay.record([prompt], list(chosen))
        trials = {site: _trial_edits(anatomy, baseline, site, at) for site, at in chosen.items()}
        apart = [{site: edits} for site, edits in trials.items()]
        batches = [one_after_another(trials)] if waiting else apart
        fast = [_replayed_finals(replay, baseline, patches, max_tokens) for patches in batches]
    except torch.OutOfMemoryError:
        raise
    except Exception:  # An architecture may fail on our cache or mask in any way at all.
        return "its blocks cannot reuse keys and values, as happens with recurrent ones and ALiBi"
    error = relative_error(
        torch.cat(fast), _plain_finals(replay.hooked, prompt, trials, max_tokens)
    )
    if is_rounding(anatomy, error, prompt.token_ids):
        return None
    return f"replayed states differ from an ordinary forward's by {error:.1e} of their length"


def _input_objection(anatomy: Anatomy, prompt: Prompt) -> str | None:
    """Replay has only state 0, the mask and the positions, so other inputs must end at state 0."""
    harmless = ("token_type_ids", "mm_token_type_ids") if prompt.media is None else ()
    for name in prompt.per_token.keys() - harmless:
        return f"the prompts' {name} may change positions or what attends to what"
    if prompt.media and IMAGE_EMBEDS not in collate(anatomy, [prompt]):
        return f"the prompts' {', '.join(prompt.media.inputs)} reach more than the embeddings"
    return None


def _window_objection(replay: ReplayRunner, longest: int) -> str | None:
    # A window that only just bites would change too little for the comparison to notice.
    for setting in _WINDOW_SETTINGS:
        window = getattr(replay.anatomy.config, setting, None)
        if isinstance(window, int) and 0 < window < longest:
            return f"its attention window of {window} tokens is shorter than the longest prompt"
    # One cell may span the whole prompt, while another in its batch has nearly all as a prefix.
    if (window := replay.most_keys) is not None and window < 2 * longest - 1:
        return f"its attention window of {window} tokens is under twice the longest prompt"
    return None


def _trial_sites(hooked: HookedRunner, sites: Sequence[str]) -> list[str]:
    """One patch that passes through every block, and one half way up for each kind of site."""
    depth = hooked.anatomy.n_layers
    middle, found = depth // 2, {site: hooked.site(site) for site in sites}
    by_distance = sorted(sites, key=lambda site: -abs(found[site].layer - middle))
    nearest = {found[site].kind: site for site in by_distance}
    halfway = list(nearest.values()) or [block_site("resid_post", (depth - 1) // 2)]
    return list(dict.fromkeys([block_site("resid_pre", 0), *halfway]))


def _trial_edits(anatomy: Anatomy, baseline: Recording, site: str, positions: Tensor) -> Edits:
    """A large change at each position, in cells that replay packs into one row."""
    n_parts = anatomy.n_heads if is_pattern(site) else 1
    cell = torch.arange(len(positions)).repeat_interleave(n_parts)
    part = torch.arange(n_parts).repeat(len(positions))
    vectors = pick(baseline.activations[site][0], positions).view(len(cell), -1)
    # Reversed attention stays on the keys that the token can see.
    values = vectors.roll(1, -1)
    if is_pattern(site):
        keys = (positions[cell, None] - torch.arange(vectors.shape[1])) % vectors.shape[1]
        values = pick(vectors, torch.arange(len(cell))[:, None], keys)
    return Edits(torch.zeros_like(positions), cell, positions[cell], part, values)


def _replayed_finals(
    replay: ReplayRunner, baseline: Recording, patches: Patches, tokens: int
) -> Tensor:
    batches = list(replay.run(baseline, patches, tokens, apart=True))
    order = torch.cat([cells for cells, _ in batches]).argsort()
    return pick(torch.cat([outputs.rows for _, outputs in batches]), order)


def _plain_finals(hooked: HookedRunner, prompt: Prompt, trials: Patches, max_tokens: int) -> Tensor:
    """One row for each cell, with as many in a forward as fit."""
    cells = [
        (site, e.cells(cell)) for site, e in trials.items() for cell in e.cell.unique().split(1)
    ]
    finals = []
    for batch in by_length([len(prompt)] * len(cells), max_tokens):
        chosen = enumerate(cells[index] for index in batch)
        hooks = [(site, e.hook(site, e.cell + row, e.position)) for row, (site, e) in chosen]
        finals.append(hooked.forward([prompt] * len(batch), hooks).rows)
    return torch.cat(finals)
