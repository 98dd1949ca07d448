"""A sweep's values as tidy tables."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lenstap.core.statistics import Array, ratio_interval, recovery
from lenstap.interventions.sweeps.grid import Grid

# Of cells by pairs. A summary makes several float64 copies of them.
_VALUES_AT_ONCE = 2**19


@dataclass(frozen=True, eq=False)
class SweepValues:
    grid: Grid
    clean: Array  # [pairs]
    #: [pairs]. NaN for an ablation without corrupt prompts.
    corrupt: Array
    patched: Array  # [cells, pairs], with cells in the order [layer, column, part]

    def summary(self, seed: int) -> pd.DataFrame:
        """One row for each cell, over the pairs that have its position or span."""
        size = max(1, _VALUES_AT_ONCE // len(self.clean))
        parts = (
            self._summary(slice(at, at + size), seed) for at in range(0, len(self.patched), size)
        )
        table, axis = pd.concat(parts), self.grid.columns.axis
        return table if axis is None else table.assign(token=table[axis].map(self._tokens()))

    def _summary(self, cells: slice, seed: int) -> pd.DataFrame:
        weight, count = self._present[cells].astype(np.float64), self._present[cells].sum(1)
        values = self.patched[cells]
        effects = values - self._unpatched
        patched, clean, corrupt, effect = (
            (each * weight).sum(1) / count for each in (values, self.clean, self.corrupt, effects)
        )
        share = recovery(patched, clean, corrupt)
        low, high = ratio_interval(effects * weight, weight, seed)
        bounds = ratio_interval(
            (values - self.corrupt) * weight, (self.clean - self.corrupt) * weight, seed
        )
        return self._cells[cells].assign(
            recovery=share,
            recovery_low=np.where(np.isnan(share), np.nan, bounds[0]),
            recovery_high=np.where(np.isnan(share), np.nan, bounds[1]),
            effect=effect,
            low=low,
            high=high,
            patched=patched,
            clean=clean,
            corrupt=corrupt,
            n=count,
        )

    def per_pair(self) -> pd.DataFrame:
        cell, pair = self._present.nonzero()
        patched, clean, corrupt = self.patched[cell, pair], self.clean[pair], self.corrupt[pair]
        return (self._cells.iloc[cell].reset_index(drop=True)).assign(
            pair=pair,
            recovery=recovery(patched, clean, corrupt),
            effect=patched - self._unpatched[pair],
            patched=patched,
            clean=clean,
            corrupt=corrupt,
        )

    def _tokens(self) -> dict[Any, str]:
        """Each column's last token, in the clean prompt of the pair that has the most columns."""
        task, slots = self.grid.task, self.grid.columns.slots
        token_ids: dict[Any, int] = {}
        for pair in sorted(range(task.n_pairs), key=lambda pair: -len(slots[pair])):
            for slot in slots[pair]:
                token_ids.setdefault(slot.column, task.prompts[pair][0].token_ids[slot.clean])
        return {column: task.reader.spell(token_id) for column, token_id in token_ids.items()}

    @property
    def _unpatched(self) -> Array:
        return self.corrupt if self.grid.denoise else self.clean

    @cached_property
    def _cells(self) -> pd.DataFrame:
        grid = self.grid
        axes = ("layer", grid.layers), (grid.columns.axis, grid.columns.names)
        named = {
            name: values for name, values in (*axes, (grid.parts.axis, grid.parts.chosen)) if name
        }
        cells = pd.MultiIndex.from_product(named.values(), names=named).to_frame(index=False)
        sites = [grid.name_at(layer) for layer in grid.layers]
        return cells.assign(site=np.repeat(sites, grid.cells_per_layer))

    @cached_property
    def _present(self) -> np.typing.NDArray[np.bool_]:
        columns = self.grid.columns
        had = [{columns.axis and slot.column for slot in own} for own in columns.slots]
        by_column = np.array([[name in own for own in had] for name in columns.names])
        by_cell = by_column.repeat(len(self.grid.parts.chosen), axis=0)
        return np.tile(by_cell, (len(self.grid.layers), 1))
