"""An observer that hands what it is told on to others."""

from collections.abc import Iterable
from contextlib import ExitStack

from torch import Tensor

from lenstap.instrument.observer import Batch, Observer, Source


class Forwarding(Observer):
    """Passes every call on to its inner observers. Override only what you change."""

    def __init__(self, *inner: Observer) -> None:
        self._inner = inner

    def inner(self) -> Iterable[Observer]:
        """All of them. They are started and closed together."""
        return self._inner

    def receivers(self, batch: Batch) -> Iterable[tuple[Observer, Batch]]:
        """Those that get this step, each with the batch as it should see it."""
        return [(observer, batch) for observer in self.inner()]

    def start(self, source: Source) -> None:
        with ExitStack() as started:
            for observer in self.inner():
                observer.start(source)
                started.callback(observer.close)
            started.pop_all()

    def before_forward(self, step: int, watched: bool) -> None:
        for observer in self.inner():
            observer.before_forward(step, watched)

    def observing(self, active: bool) -> None:
        for observer in self.inner():
            observer.observing(active)

    def begin_step(self, batch: Batch) -> None:
        for observer, share in self.receivers(batch):
            observer.begin_step(share)

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        for observer, share in self.receivers(batch):
            observer.update(state, hidden, share)

    def update_site(self, site: str, hidden: Tensor, batch: Batch) -> None:
        for observer, share in self.receivers(batch):
            observer.update_site(site, hidden, share)

    def end_step(self, batch: Batch, complete: bool) -> None:
        for observer, share in self.receivers(batch):
            observer.end_step(share, complete)

    def close(self) -> None:
        """Each is closed, even if another fails to."""
        with ExitStack() as closing:
            for observer in reversed(list(self.inner())):
                closing.callback(observer.close)
