"""A sweep's values as tidy tables."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from lenstap.interventions.statistics import Array, ratio_interval
from lenstap.interventions.sweeps.grid import Grid

# A gap this small beside the metric itself is rounding.
_NO_GAP = 1e-6


def recovery(patched: Array, clean: Array, corrupt: Array) -> Array:
    """(patched − corrupt) / (clean − corrupt), or NaN where there is no gap to recover."""
    gap = clean - corrupt
    usable = np.abs(gap) > _NO_GAP * np.maximum(1, np.abs(clean))
    return (patched - corrupt) / np.where(usable, gap, np.nan)


@dataclass(frozen=True, eq=False)
class SweepValues:
    grid: Grid
    clean: Array  # [pairs]
    corrupt: Array  # [pairs]
    patched: Array  # [cells, pairs], with cells in the order [layer, position, head]

    @property
    def has_gap(self) -> bool:
        clean, corrupt = self.clean.mean(keepdims=True), self.corrupt.mean(keepdims=True)
        return not np.isnan(recovery(clean, clean, corrupt)).any()

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(part).all() for part in (self.clean, self.corrupt, self.patched))

    def gap_may_be_zero(self, seed: int) -> bool:
        low, high = ratio_interval((self.clean - self.corrupt)[None], np.ones(1), seed)
        return bool(low[0] <= 0 <= high[0])

    def summary(self, seed: int) -> pd.DataFrame:
        """One row for each cell, over the pairs that have its position."""
        weight, count = self._present.astype(np.float64), self._present.sum(1)
        patched, clean, corrupt, effect = (
            (values * weight).sum(1) / count
            for values in (self.patched, self.clean, self.corrupt, self._effect)
        )
        share = recovery(patched, clean, corrupt)
        low, high = ratio_interval(self._effect * weight, weight, seed)
        bounds = ratio_interval(
            (self.patched - self.corrupt) * weight, (self.clean - self.corrupt) * weight, seed
        )
        return self._cells.assign(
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
            effect=self._effect[cell, pair],
            patched=patched,
            clean=clean,
            corrupt=corrupt,
        )

    @cached_property
    def _effect(self) -> Array:
        return self.patched - (self.corrupt if self.grid.denoise else self.clean)

    @cached_property
    def _cells(self) -> pd.DataFrame:
        axes = {"layer": self.grid.layers}
        if self.grid.by_position:
            axes["position"] = self.grid.positions
        if self.grid.site == "head":
            axes["head"] = range(self.grid.n_parts)
        cells = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
        return cells.assign(site=np.repeat(self.grid.sites, np.prod(self.grid.shape)))

    @cached_property
    def _present(self) -> np.typing.NDArray[np.bool_]:
        if not self.grid.by_position:
            return np.ones(self.patched.shape, dtype=bool)
        by_position = self.grid.present(range(len(self.clean))).numpy().T
        return np.tile(by_position.repeat(self.grid.n_parts, axis=0), (len(self.grid.layers), 1))
