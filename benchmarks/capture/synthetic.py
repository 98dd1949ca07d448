"""Runs that the real `lt.Capture` writes, without the cost of a model."""

from pathlib import Path
from typing import Any

import torch

import lenstap as lt


def store(
    path: Path, steps: range, tokens: int, width: int, states: int = 1, **options: Any
) -> None:
    """Every step has the same random states, and its own number as the tag `label`."""
    hidden = torch.randn(tokens, width, generator=torch.Generator().manual_seed(0))
    position = torch.arange(tokens)
    zero, capture = position * 0, lt.Capture(path, **options)
    capture.start(lt.Source("synthetic", max(states - 2, 1), width, tuple(range(states))))
    for step in steps:
        batch = lt.Batch(step, False, 1, zero, position, position, zero, tags={"label": (step,)})
        capture.begin_step(batch)
        for state in range(states):
            capture.update(state, hidden, batch)
        capture.end_step(batch, True)
    capture.close()
