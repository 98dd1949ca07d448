"""Whether replay gives an ordinary hooked forward's results on this model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.rounding import is_rounding, relative_error
from lenstap.instrument.model.sites import block_site, find_site
from lenstap.instrument.text.batching import by_length
from lenstap.interventions.engine.edits import Edits, Prompt, Recording, is_pattern, pick
from lenstap.interventions.engine.hooked import HookedRunner
from lenstap.interventions.engine.replay import ReplayRunner

_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size")
_OTHER_HOOKS = "an open patch or hook may depend on where each token lies in its batch"

Trial = tuple[str, Edits]


def replay_objection(
    replay: ReplayRunner,
    prompts: Sequence[Prompt],
    sites: Sequence[str],
    max_tokens: int,
    *,
    other_hooks: bool,
) -> str | None:
    """Why replay cannot be trusted on these prompts and sites, or None if it can.

    Somebody else's hook may act on any one token, so with `other_hooks` every position is tried.
    """
    anatomy, longest = replay.anatomy, max(prompts, key=len)
    if objection := _window_objection(replay, len(longest)):
        return objection
    if other_hooks and anatomy.dtype.itemsize < 4:  # Rounding would hide a misplaced patch.
        return _OTHER_HOOKS
    tried = _trial_sites(anatomy, sites)
    last = len(longest) - 1
    positions = torch.arange(last + 1) if other_hooks else torch.tensor([last // 2, last])
    try:
        baseline = replay.record([longest], tried)
        trials = [(site, _trial_edits(anatomy, baseline, site, positions)) for site in tried]
        fast = [_replayed_finals(replay, baseline, trial, max_tokens) for trial in trials]
    except torch.OutOfMemoryError:
        raise
    except Exception:  # An architecture may fail on our cache or mask in any way at all.
        if other_hooks:
            return _OTHER_HOOKS
        return "its blocks cannot reuse keys and values, as happens with recurrent ones and ALiBi"
    plain = _plain_finals(replay.hooked, longest, trials, max_tokens)
    error = relative_error(torch.cat(fast), plain)
    if is_rounding(anatomy, error, longest):
        return None
    differ = f"replayed states differ from an ordinary forward's by {error:.1e} of their length"
    return f"{differ}; {_OTHER_HOOKS}" if other_hooks else differ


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


def _trial_sites(anatomy: Anatomy, sites: Sequence[str]) -> list[str]:
    """One patch that passes through every block, and one half way up for each kind of site."""
    middle = anatomy.n_layers // 2
    found = {site: find_site(anatomy, site) for site in sites}
    by_distance = sorted(sites, key=lambda site: -abs(found[site].layer - middle))
    nearest = {found[site].kind: site for site in by_distance}
    halfway = list(nearest.values()) or [block_site("resid_post", (anatomy.n_layers - 1) // 2)]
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
    replay: ReplayRunner, baseline: Recording, trial: Trial, tokens: int
) -> Tensor:
    batches = list(replay.run(baseline, dict([trial]), tokens))
    order = torch.cat([cells for cells, _ in batches]).argsort()
    return pick(torch.cat([outputs.rows for _, outputs in batches]), order)


def _plain_finals(
    hooked: HookedRunner, prompt: Prompt, trials: list[Trial], max_tokens: int
) -> Tensor:
    """One row for each cell, with as many in a forward as fit."""
    cells = [(site, e.cells(cell)) for site, e in trials for cell in e.cell.unique().split(1)]
    finals = []
    for batch in by_length([len(prompt)] * len(cells), max_tokens):
        chosen = enumerate(cells[index] for index in batch)
        hooks = [(site, e.hook(site, e.cell + row, e.position)) for row, (site, e) in chosen]
        finals.append(hooked.forward([prompt] * len(batch), hooks).rows)
    return torch.cat(finals)
