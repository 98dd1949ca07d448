"""Effects, intervals and p from the measurements of each pair, and the verdict on them."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lenstap.interventions.causal.design import Design
from lenstap.interventions.causal.experiment import READOUTS, Measurements
from lenstap.interventions.causal.nudges import EXTRA_STRENGTHS, INTERVENTIONS
from lenstap.interventions.statistics import ALPHA, Array, ratio_interval, sign_flip_p

# Each fold is both fitted on the others and part of their fits. Where labels mean nothing, every
# pair of folds so enters the total twice, which at most doubles its variance.
_CROSS_FITTING_VARIANCE = 2.0
#: Fewer independent sets than this cannot reach significance across states.
FEWEST_UNITS = 8


def estimates(
    design: Design, measured: Measurements, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One row for each state, variant and readout; and one for each readout's gap."""

    def by_unit(values: Tensor) -> Array:
        """Sums the last axis, of pairs, within each independent set."""
        totals = values.new_zeros(*values.shape[:-1], design.n_units)
        return totals.index_add_(-1, design.unit[design.recipient], values).numpy()

    effects, gaps = by_unit(measured.effects.mT), by_unit(measured.gaps.mT)
    counts = by_unit(torch.ones(len(design.recipient), dtype=torch.float64))

    def corrected_p(values: Array) -> Array:
        return sign_flip_p(values, seed, variance_factor=_CROSS_FITTING_VARIANCE)

    gap_p = np.array([corrected_p(gap[None])[0] for gap in gaps])
    gap_low, gap_high = ratio_interval(gaps, counts, seed)
    # With too few sets no p can be small, so the most that can be asked is that they all agree.
    agree = (gaps > 0).all(1) | (gaps < 0).all(1)
    clear = agree if design.n_units < FEWEST_UNITS else gap_p < ALPHA
    gap_table = pd.DataFrame(
        {
            "readout": READOUTS,
            "gap": gaps.sum(1) / counts.sum(),
            "low": gap_low,
            "high": gap_high,
            "p": gap_p,
            "clear": clear,
        }
    )

    usable = np.where(clear, 1, np.nan)
    low, high = ratio_interval(effects, counts, seed)
    recovery_low, recovery_high = ratio_interval(effects, gaps, seed)
    across_states = effects.reshape(len(effects), -1, design.n_units).swapaxes(0, 1)
    columns = {
        "effect": effects.sum(-1) / counts.sum(),
        "recovery": effects.sum(-1) / (gaps.sum(1) * usable),
        "low": low,
        "high": high,
        "p": np.stack([corrected_p(values) for values in across_states], axis=1),
        "recovery_low": recovery_low * usable,
        "recovery_high": recovery_high * usable,
    }
    variants = [*((name, 1.0) for name in INTERVENTIONS), *(("sense", s) for s in EXTRA_STRENGTHS)]
    table = pd.DataFrame(
        [
            (state, name, strength, readout)
            for state in range(len(effects))
            for name, strength in variants
            for readout in READOUTS
        ],
        columns=["state", "intervention", "strength", "readout"],
    )
    return table.assign(**{name: values.ravel() for name, values in columns.items()}), gap_table


DRIVES, UNUSED = "drives the logits", "separated but not used"
NOT_SEPARATED, TOO_LITTLE = "not separated", "too little data"
#: A recovery that is surely below this share of the gap counts as none.
NEGLIGIBLE = 0.1
#: Where there is no gap to take a share of, so does an effect surely below this many logits.
NEGLIGIBLE_LOGITS = 0.1


def verdict(n_units: int, separation_p: float, rows: dict[tuple[str, str], Any]) -> tuple[str, str]:
    """The verdict and its reason. `rows` are the state's effects, by intervention and readout.

    "Not used" needs an interval that rules out a real effect, not merely a large p.
    """
    if n_units < FEWEST_UNITS:
        return TOO_LITTLE, (
            f"the contexts form {n_units} independent sets, and significance needs {FEWEST_UNITS}"
        )
    if not separation_p < ALPHA:
        return NOT_SEPARATED, "the senses are no further apart than shuffled labels are"
    sense = rows["sense", "contrast"]
    controls = [abs(rows[name, "contrast"].effect) for name in ("random", "shuffled")]
    if not all(map(math.isfinite, (sense.effect, *controls))):
        return TOO_LITTLE, "some patched runs gave logits that are not finite"
    moves = sense.p < ALPHA and abs(sense.effect) > max(controls)
    if math.isnan(sense.recovery):
        return _without_gap(moves and sense.effect > 0, rows)
    share = (
        f"{sense.recovery:.0%} of the gap ({sense.recovery_low:.0%} to {sense.recovery_high:.0%})"
    )
    if sense.recovery_low > -NEGLIGIBLE and sense.recovery_high < NEGLIGIBLE:
        return UNUSED, f"patching the sense subspace recovers only {share}"
    if moves and sense.recovery > 0:
        return DRIVES, f"patching the sense subspace recovers {share}, more than either control"
    doubt = "is the wrong way" if moves else "may be chance"
    return TOO_LITTLE, f"patching the sense subspace recovers {share}, which {doubt}"


def _without_gap(moves: bool, rows: dict[tuple[str, str], Any]) -> tuple[str, str]:
    if moves:
        return DRIVES, "patching the sense subspace moves the contrast more than either control"
    if rows["sense", "kl"].recovery_low - rows["shuffled", "kl"].recovery > NEGLIGIBLE:
        return TOO_LITTLE, (
            "the patch moves the next-token distribution, but the contrast does not tell the "
            "senses apart: give more contexts or other tokens"
        )
    sense = rows["sense", "contrast"]
    found = (
        "the contrast has no clear gap, and patching the sense subspace moves it by "
        f"{sense.effect:z.2f} logits ({sense.low:z.2f} to {sense.high:z.2f})"
    )
    if sense.low > -NEGLIGIBLE_LOGITS and sense.high < NEGLIGIBLE_LOGITS:
        return UNUSED, found
    return TOO_LITTLE, f"{found}: give more contexts or other tokens"
