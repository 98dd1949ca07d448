"""Each word's trajectories in two dimensions."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from lenstap.probes.formulas import unit
from lenstap.studies.drift.trajectories import Trajectories


def projection_table(paths: Trajectories, indices: Sequence[int]) -> pd.DataFrame | None:
    """Principal components of unit states, fitted on all states at once and without the senses.

    `x` and `y` show the whole path, most of which all contexts share. `apart_x` and `apart_y`
    show what is left after taking away each state's mean, which is how contexts differ.
    """
    tables = []
    for members in paths.contexts.subset(indices).by_word().values():
        chosen = [indices[member] for member in members]
        if len(chosen) > 1:
            units = unit(paths.states[:, chosen])
            x, y, kept = _plane(units - units.mean((0, 1)))
            apart_x, apart_y, apart_kept = _plane(units - units.mean(1, keepdim=True))
            table = paths.by_state(paths.labels(chosen), x=x, y=y, apart_x=apart_x, apart_y=apart_y)
            tables.append(table.assign(variance_shown=kept, apart_variance_shown=apart_kept))
    return pd.concat(tables, ignore_index=True) if tables else None


def _plane(centred: Tensor) -> tuple[Tensor, Tensor, float]:
    """[states, n, d] to two [states, n], and the share of the variance that they hold."""
    points = centred.flatten(0, 1)
    few = len(points) < points.shape[1]
    variances, axes = torch.linalg.eigh(points @ points.T if few else points.T @ points)
    top = axes[:, [-1, -2]]
    plane = top * variances[[-1, -2]].clamp(min=0).sqrt() if few else points @ top
    # An axis's sign is arbitrary; let each run the way that the paths go.
    plane = plane.unflatten(0, centred.shape[:2])
    plane = plane * torch.where(plane[-2, 0] >= plane[0, 0], 1, -1)
    return plane[..., 0], plane[..., 1], float(variances[-2:].sum() / variances.sum())
