"""Patches that are confined to a subspace, which may differ from cell to cell."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.core.result import digest
from lenstap.instrument.model.sites import find_site
from lenstap.interventions.sweeps.grid import Grid

#: By site, [column, rank, width]: orthonormal rows, and rows of zeros up to the highest rank.
Bases = dict[str, Tensor]


def bases_of(grid: Grid, given: Any) -> Bases:
    """From one subspace, or from a dict with one for each (layer, position or span)."""
    if grid.parts.axis is not None or grid.features:
        raise InputError("subspace= patches whole vectors, so not heads, features or neurons")
    bases = {}
    for layer, site in zip(grid.layers, grid.sites, strict=True):
        cells = [(layer, name) for name in grid.columns.names]
        if isinstance(given, Mapping) and (missing := [c for c in cells if c not in given]):
            raise InputError(f"subspace has no entry for the cell {missing[0]}")
        width = find_site(grid.task.anatomy, site).shape[0]
        rows = [
            _orthonormal(given[c] if isinstance(given, Mapping) else given, width) for c in cells
        ]
        bases[site] = pad_sequence(rows, batch_first=True)
    return bases


def _orthonormal(given: Any, width: int) -> Tensor:
    rows = torch.atleast_2d(torch.as_tensor(given)).detach().cpu().double()
    if rows.ndim != 2 or rows.shape[1] != width or not rows.isfinite().all():
        raise InputError(
            f"a subspace must be finite, and [{width}] or [rank, {width}]; got {list(rows.shape)}"
        )
    _, lengths, directions = torch.linalg.svd(rows, full_matrices=False)
    basis: Tensor = directions * (lengths > 1e-6 * lengths.max())[:, None]
    return basis.float()


def confined(values: Tensor, own: Tensor, basis: Tensor, column: Tensor) -> Tensor:
    """`own` [n, width], moved toward `values` only within each row's column's basis."""
    change, basis = (values - own).float(), to_device(basis, own.device)
    for number in column.unique().tolist():
        rows = to_device((column == number).nonzero()[:, 0], own.device)
        change[rows] = change[rows] @ basis[number].T @ basis[number]
    return own + change.to(own.dtype)


def digest_of(bases: Bases | None) -> str | None:
    return None if bases is None else digest([digest(basis.tolist()) for basis in bases.values()])
