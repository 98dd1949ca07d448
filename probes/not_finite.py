"""A count of the tokens that probes leave out because their state holds NaN or infinity."""

from collections import Counter

from torch import Tensor

from lenstap.core.errors import warn
from lenstap.probes.stacking import Place, Places, in_order, places_of


class NotFinite:
    """Counts stay on the device until they are reported, so that no step waits for them."""

    def __init__(self) -> None:
        self._counts: dict[Places, Tensor] = {}

    def add(self, places: Places, count: Tensor) -> None:
        if places in self._counts:
            count = count + self._counts[places].to(count.device)
        self._counts[places] = count

    def report(self) -> None:
        counts, self._counts, found = self._counts, {}, Counter[Place]()
        for places, count in counts.items():
            found += Counter(dict(zip(places_of(places), count.reshape(-1).tolist(), strict=True)))
        if found:
            place = in_order(found)[0]
            first = place if isinstance(place, str) else f"state {place}"
            warn(
                f"probes left out tokens whose state held NaN or infinity, first at {first} "
                f"and at most {max(found.values()):,} at one state. In half "
                "precision, the usual cause is overflow"
            )
