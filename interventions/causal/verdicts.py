"""What the evidence at one state supports, and why."""

import math
from dataclasses import dataclass

from lenstap.core.statistics import ALPHA
from lenstap.interventions.causal.estimates import FEWEST_UNITS

DRIVES = "drives the logits"
SMALL = "small effect"
STEERABLE = "steerable only"
NOT_SPECIFIC = "not specific"
UNUSED = "separated but not used"
WRONG_SIGN = "gap of the wrong sign"
NOT_SEPARATED = "not separated"
NO_READOUT = "no independent readout"
NO_PATH = "no path to the readout"
TOO_LITTLE = "too little data"
UNCHECKED = "specificity could not be tested, so an untrained model might pass too"
NEEDS_READOUT = "give a contrast, an answer column, or the text that follows a marked word"
COPYING = (
    "the readout holds the patched tokens themselves, which even an untrained model may raise by "
    "copying: add a suffix, or read other tokens"
)
NOT_FINITE = "some patched runs gave logits that are not finite"
#: The sample at which the test finds most real effects.
MORE_CONTEXTS = "give about forty contexts for each label"

#: A recovery that is surely below this share of the gap counts as none.
NEGLIGIBLE = 0.1
#: Where there is no gap to take a share of, so does an effect surely below this many logits.
NEGLIGIBLE_LOGITS = 0.1


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    def within(self, limit: float) -> bool:
        return -limit < self.low and self.high < limit

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Effects are in logits of the contrast, and each p is corrected across states."""

    sets: int
    readout_source: str
    separation_p: float
    has_path: bool
    gap: float
    gap_is_clear: bool
    sense: Interval
    recovery: Interval
    p: float
    #: NaN where the model has too few outputs to permute.
    specificity_p: float
    full: Interval
    full_p: float
    #: The effects of the random and the shuffled direction.
    controls: tuple[float, float]
    labels: int = 2
    can_be_copied: bool = False
    #: What would give these contexts more independent sets.
    advice: str = MORE_CONTEXTS

    @property
    def full_is_positive(self) -> bool:
        return self.full.low > 0 or (self.full.value > 0 and self.full_p < ALPHA)


def verdict(found: Evidence) -> tuple[str, str]:
    """The verdict and its reason. "Not used" needs a narrow interval, not merely a large p."""
    if untestable := _untestable(found):
        return untestable
    sense, full = found.sense, found.full
    has_gap = found.gap_is_clear
    did = f"patching the subspace moves the readout by {sense:z.2f} logits"
    if has_gap:
        did += f", or {found.recovery:z.0%} of the gap of {found.gap:.2f}"
    moves = found.p < ALPHA and sense.value > max(map(abs, found.controls))
    if moves and not found.specificity_p >= ALPHA:
        full_moves = found.full_is_positive and full.value > NEGLIGIBLE * sense.value
        if not full_moves and full.high < sense.value:
            return STEERABLE, f"{did}, but patching the whole state moves it by {full:z.2f}"
        if not full_moves:
            return TOO_LITTLE, f"{did}, but the whole state's {full:z.2f} may be chance"
        if has_gap:
            did += f"; {UNCHECKED}" * math.isnan(found.specificity_p)
            did += f"; this holds for at least one pair of the {found.labels} labels" * (
                found.labels > 2
            )
            return SMALL if found.recovery.high < NEGLIGIBLE else DRIVES, did
    elif has_gap and found.recovery.within(NEGLIGIBLE):
        return UNUSED, did
    elif moves:
        return NOT_SPECIFIC, f"{did}, but other outputs move as much"
    if has_gap:
        if not found.p < ALPHA:
            return TOO_LITTLE, f"{did}, which may be chance: {found.advice}"
        doubt = "the wrong way" if sense.value < 0 else "no more than a control direction does"
        return TOO_LITTLE, f"{did}, which is {doubt}"
    # Tokens that were counted in the text may just be a poor readout.
    if found.readout_source != "text" and not moves and sense.within(NEGLIGIBLE_LOGITS):
        return UNUSED, f"the readout has no clear gap, and {did}"
    return (
        TOO_LITTLE,
        f"the readout has no clear gap, and {did}: read other tokens, or {found.advice}",
    )


def _untestable(found: Evidence) -> tuple[str, str] | None:
    if found.sets < FEWEST_UNITS:
        return TOO_LITTLE, (
            f"the contexts form {found.sets} independent sets, and significance needs "
            f"{FEWEST_UNITS}: {found.advice}"
        )
    if not found.separation_p < ALPHA:
        return (
            NOT_SEPARATED,
            "not separated by cosine: the labels lie no further apart than shuffled ones",
        )
    if not found.has_path:
        return NO_PATH, "no attention is left to carry a patch to the token that is read"
    if found.readout_source == "model":
        return NO_READOUT, f"tokens from the model's own logits prove nothing: {NEEDS_READOUT}"
    if found.can_be_copied:
        return NO_READOUT, COPYING
    if not all(map(math.isfinite, (found.sense.value, found.full.value, *found.controls))):
        return TOO_LITTLE, NOT_FINITE
    if found.gap_is_clear and found.gap < 0:
        advice = ", so check that they are not swapped" * (found.readout_source != "text")
        return WRONG_SIGN, (
            f"the gap has the wrong sign ({found.gap:.2f} logits): the model favours each label's "
            f"tokens after the other label{advice}"
        )
    return None
