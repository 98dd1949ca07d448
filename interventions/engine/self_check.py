"""Whether the shortcuts give an ordinary hooked forward's results on this model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import FINAL, block_site
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.instrument.text.batching import by_length
from lenstap.interventions.engine.edits import Edits, Prompt, Recording
from lenstap.interventions.engine.hooked import HookedRunner
from lenstap.interventions.engine.replay import ReplayRunner

_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size")
_MOST_ROUNDING = 0.05


def head_is_faithful(anatomy: Anatomy, head: Unembedding, prompt: Prompt) -> bool:
    """Whether the model's logits are the head's, read from the final state."""
    own = HookedRunner(anatomy, None).record([prompt[:2]], [FINAL])
    final, logits = own.activations[FINAL][:, -1], own.outputs.logits()
    if final.shape[1] != head.weight.shape[1] or logits.shape[1] != len(head.weight):
        return False
    return _error(head.logits(final), logits) <= _tolerance(anatomy)


def replay_objection(
    replay: ReplayRunner, prompts: Sequence[Prompt], max_tokens: int
) -> str | None:
    """Why replay cannot be trusted on these prompts, or None if it can."""
    anatomy, longest = replay.anatomy, max(prompts, key=len)
    # A window that only just bites would change too little for the comparison to notice.
    for setting in _WINDOW_SETTINGS:
        window = getattr(anatomy.config, setting, None)
        if isinstance(window, int) and 0 < window < len(longest):
            return f"its attention window of {window} tokens is shorter than the longest prompt"
    # One cell may span the whole prompt, while another in its batch has nearly all as a prefix.
    if replay.most_keys is not None and replay.most_keys < 2 * len(longest) - 1:
        return (
            f"its attention window of {replay.most_keys} tokens is under twice the longest prompt"
        )
    hooked = replay.hooked
    sites = [block_site("resid_pre", 0), block_site("resid_post", (anatomy.n_layers - 1) // 2)]
    try:
        baseline = replay.record([longest], sites)
        trials = [(site, _trial_edits(baseline, site)) for site in sites]
        fast = [_finals(replay, baseline, *trial, max_tokens) for trial in trials]
    except torch.OutOfMemoryError:
        raise
    except Exception:  # An architecture may fail on our cache or mask in any way at all.
        return "its blocks cannot reuse keys and values, as happens with recurrent ones and ALiBi"
    plain = _plain_finals(hooked, longest, trials, max_tokens)
    difference = _error(torch.cat(fast), plain)
    if difference <= _tolerance(anatomy):
        return None
    # Some models, such as Pythia, magnify rounding. Changing the patches in their last digit
    # shows how well the ordinary forward agrees with itself.
    last_digit = 1 + 2 * torch.finfo(anatomy.dtype).eps
    nudged = [(site, replace(edits, values=edits.values * last_digit)) for site, edits in trials]
    noise = _error(_plain_finals(hooked, longest, nudged, max_tokens), plain)
    if difference <= min(4 * noise, _MOST_ROUNDING):
        return None
    return f"replayed states differ from an ordinary forward's by {difference:.1e} of their length"


def _trial_edits(baseline: Recording, site: str) -> Edits:
    """Large changes at the middle and last positions, which replay packs into one row."""
    stream = baseline.activations[site][0]
    position = torch.tensor([(len(stream) - 1) // 2, len(stream) - 1])
    return Edits.one_each(torch.zeros_like(position), position, stream[position].roll(1, -1))


def _finals(
    runner: ReplayRunner, baseline: Recording, site: str, edits: Edits, tokens: int
) -> Tensor:
    batches = list(runner.run(baseline, {site: edits}, tokens))
    order = torch.cat([cells for cells, _ in batches]).argsort()
    return torch.cat([outputs.rows for _, outputs in batches])[order]


def _plain_finals(
    hooked: HookedRunner, prompt: Prompt, trials: list[tuple[str, Edits]], max_tokens: int
) -> Tensor:
    """One row for each cell, with as many in a forward as fit."""
    cells = [(site, e.cells(cell)) for site, e in trials for cell in e.cell.split(1)]
    finals = []
    for batch in by_length([len(prompt)] * len(cells), max_tokens):
        chosen = enumerate(cells[index] for index in batch)
        hooks = [(site, e.hook(e.cell + row, e.position)) for row, (site, e) in chosen]
        finals.append(hooked.forward([prompt] * len(batch), hooks).rows)
    return torch.cat(finals)


def _error(actual: Tensor, expected: Tensor) -> float:
    expected = expected.to(actual.device, torch.float32)
    return float(((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def _tolerance(anatomy: Anatomy) -> float:
    """Relative. Kernels differ by batch shape, so even float32 agrees only to about 1e-5."""
    reduced = anatomy.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(4e-3 if reduced else 1e-4, min(16 * torch.finfo(anatomy.dtype).eps, _MOST_ROUNDING))
