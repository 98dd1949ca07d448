"""What one state's numbers allow us to say."""

import math
from typing import Any

from lenstap.interventions.causal.estimates import FEWEST_UNITS
from lenstap.interventions.statistics import ALPHA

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
