"""A count of the tokens that probes leave out because their state holds NaN or infinity."""

from torch import Tensor

from lenstap.instrument.errors import warn


class NotFinite:
    """Counts stay on the device until they are reported, so that no step waits for them."""

    def __init__(self) -> None:
        self._counts: dict[int, Tensor] = {}

    def add(self, state: int, count: Tensor) -> None:
        if state in self._counts:
            count = count + self._counts[state].to(count.device)
        self._counts[state] = count

    def report(self, probe: str) -> None:
        counts, self._counts = self._counts, {}
        if found := {state: n for state in sorted(counts) if (n := int(counts[state]))}:
            warn(
                f"{probe} left out tokens whose state held NaN or infinity, first at state "
                f"{min(found)} and at most {max(found.values()):,} at one state. In half "
                "precision, the usual cause is overflow"
            )
