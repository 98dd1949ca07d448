"""A watch's observers, and what happens when one of them, or the watch itself, fails."""

from collections.abc import Callable, Iterable

from lenstap.core.errors import first_line, warn
from lenstap.instrument.observer import Observer


class Audience:
    """If `strict`, a failure is raised. Otherwise it is a warning, and the loop goes on."""

    def __init__(self, observers: Iterable[Observer], *, strict: bool) -> None:
        self._listening = list(observers)
        self._strict = strict
        self._reported: set[str] = set()

    def tell(self, step: int, message: Callable[[Observer], None]) -> None:
        """Everybody hears the message, even if somebody fails on it."""
        errors = []
        for observer in tuple(self._listening):
            try:
                message(observer)
            except Exception as error:
                failed = f"{type(observer).__name__} failed at step {step}"
                if self._strict:
                    error.add_note(f"lenstap: {failed}; with on_error='warn' the loop goes on")
                    errors.append(error)
                else:
                    self._listening = [other for other in self._listening if other is not observer]
                    warn(f"{failed} and sees no more steps: {error}")
        if errors:
            raise errors[0]

    def step_failed(self, step: int, error: Exception) -> None:
        """The same cause is reported once, however many steps it costs."""
        if self._strict:
            raise error
        if (cause := first_line(error)) not in self._reported:
            self._reported.add(cause)
            warn(f"the watch skips step {step}: {cause}")

    def close(self, observer: Observer, pending: BaseException | None) -> None:
        """A failure to close never hides the error that is already on its way."""
        try:
            observer.close()
        except Exception as error:
            if self._strict and pending is None:
                raise
            warn(f"{type(observer).__name__} failed to close: {error}")
