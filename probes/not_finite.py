"""A count of the tokens that probes leave out because their state holds NaN or infinity."""

from collections import Counter

from torch import Tensor

from lenstap.core.errors import warn
from lenstap.probes.stacking import Place, Places, places_of


class NotFinite:
    """Counts stay on the device until they are reported, so that no step waits for them."""

    def __init__(self) -> None:
        self._counts: dict[Places, Tensor] = {}
        #: As of the last report.
        self.first_state: int | None = None

    def add(self, places: Places, count: Tensor) -> None:
        if places in self._counts:
            count = count + self._counts[places].to(count.device)
        self._counts[places] = count

    def report(self) -> None:
        counts, self._counts, found = self._counts, {}, Counter[Place]()
        for places, count in counts.items():
            found += Counter(dict(zip(places_of(places), count.reshape(-1).tolist(), strict=True)))
        self.first_state = min((p for p in found if isinstance(p, int)), default=None)
        if found:
            first = next(iter(found)) if self.first_state is None else f"state {self.first_state}"
            warn(
                f"probes left out tokens whose state held NaN or infinity, first at {first} "
                f"and at most {max(found.values()):,} at one state. In half "
                "precision, the usual cause is overflow"
            )
