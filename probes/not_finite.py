"""A count of the tokens that probes leave out because their state holds NaN or infinity."""

from torch import Tensor

from lenstap.core.errors import warn


class NotFinite:
    """Counts stay on the device until they are reported, so that no step waits for them."""

    def __init__(self) -> None:
        self._counts: dict[int, Tensor] = {}
        #: As of the last report.
        self.first_state: int | None = None

    def add(self, state: int, count: Tensor) -> None:
        if state in self._counts:
            count = count + self._counts[state].to(count.device)
        self._counts[state] = count

    def report(self) -> None:
        counts, self._counts = self._counts, {}
        found = {state: n for state, count in counts.items() if (n := int(count))}
        self.first_state = min(found, default=None)
        if found:
            warn(
                "probes left out tokens whose state held NaN or infinity, first at state "
                f"{self.first_state} and at most {max(found.values()):,} at one state. In half "
                "precision, the usual cause is overflow"
            )
