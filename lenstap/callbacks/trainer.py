"""A callback for the Hugging Face Trainer."""

from functools import partial
from typing import Any, Self

from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from lenstap.callbacks.session import Scalars, Session
from lenstap.core.errors import InputError
from lenstap.instrument.observer import Observer
from lenstap.instrument.watch.watch import Watch
from lenstap.studies.tracking import DriftTracker


class WatchCallback(TrainerCallback):
    """Watches training, and logs to whatever `report_to` names, every `logging_steps`.

        with WatchCallback(trainer, lt.Identity(), tracker=tracker, every=10):
            trainer.train()

    `trainer.add_callback` works too, but the Trainer tells no callback of an exception, so only
    the `with` block closes the watch after one. Further options go to `lt.watch`.
    """

    def __init__(
        self,
        trainer: Any,
        *observers: Observer,
        tracker: DriftTracker | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(trainer, "callback_handler"):
            raise InputError(f"the first argument must be a Trainer; got {type(trainer).__name__}")
        self._trainer, self._session = trainer, Session(observers, tracker, options)

    @property
    def watch(self) -> Watch:
        """For `tag` and `select`, once training has begun."""
        return self._session.watch

    def __enter__(self) -> Self:
        self._trainer.add_callback(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._trainer.remove_callback(self)
        self._session.end(error)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.begin(kwargs["model"])
        self._log(self._session.tracked(state.global_step), args, state, control, kwargs)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.mark_training_step(True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.mark_training_step(False)
        scalars = self._session.tracked(state.global_step)
        if control.should_log or control.should_training_stop:
            scalars |= self._session.recent()
        self._log(scalars, args, state, control, kwargs)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_log:
            self._log(self._session.recent(), args, state, control, kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.end()

    def _log(self, scalars: Scalars, args: Any, state: Any, control: Any, kwargs: Any) -> None:
        if not scalars:
            return
        # Trainer.log would print every number, and cancel the Trainer's own log of this step.
        # Callbacks count on what it adds to every log.
        always = {} if state.epoch is None else {"epoch": state.epoch}
        if args.include_num_input_tokens_seen not in ("no", False):
            always["num_input_tokens_seen"] = state.num_input_tokens_seen
        for callback in self._trainer.callback_handler.callbacks:
            if not isinstance(callback, PrinterCallback | ProgressCallback):
                log = partial(callback.on_log, args, state, control, logs=scalars | always)
                self._session.attempt(partial(log, **kwargs))
