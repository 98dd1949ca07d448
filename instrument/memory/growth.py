"""Telling a leak from memory that merely varies."""

from dataclasses import dataclass

_LEAST_RISES = 3
# A list of logged losses grows too, by a few bytes a step.
_LEAST_MEAN_RISE = 1024


@dataclass
class Trend:
    """How the bytes that outlive their step have risen since they last fell."""

    rises: int = 0
    grown: int = 0
    _all: int = 0
    _old: int = 0

    def update(self, all_bytes: int, old_bytes: int, *, same_shape: bool) -> None:
        """`old_bytes` leaves out the last step's, whose outputs the loop may rightly still hold.

        Those cancel between steps of one shape. Counting them then finds a leak that is made
        anew in every step, such as a tensor that is concatenated to.
        """
        change = all_bytes - self._all if same_shape else old_bytes - self._old
        self._all, self._old = all_bytes, old_bytes
        if change < 0:
            self.rises = self.grown = 0
        elif change > 0:
            self.rises, self.grown = self.rises + 1, self.grown + change

    @property
    def is_growing(self) -> bool:
        return self.rises >= _LEAST_RISES and self.grown >= self.rises * _LEAST_MEAN_RISE
