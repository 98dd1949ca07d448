"""A callback for Lightning, which `pip install lenstap[lightning]` adds."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lenstap.callbacks.session import Scalars, Session
from lenstap.instrument.observer import Observer
from lenstap.instrument.watch.watch import Watch
from lenstap.studies.tracking import DriftTracker


class WatchCallback(Callback):
    """Watches `fit`, and logs to the trainer's loggers every `log_every_n_steps`.

        Trainer(callbacks=[WatchCallback(lt.Identity(), tracker=tracker, every=10)])

    Give `model` if the LightningModule holds more than one. Further options go to `lt.watch`.
    """

    def __init__(
        self,
        *observers: Observer,
        tracker: DriftTracker | None = None,
        model: nn.Module | None = None,
        **options: Any,
    ) -> None:
        self._model, self._session = model, Session(observers, tracker, options)
        self._last_step = 0

    @property
    def watch(self) -> Watch:
        """For `tag` and `select`, once training has begun."""
        return self._session.watch

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._session.begin(pl_module if self._model is None else self._model)
        self._last_step = trainer.global_step
        _log(trainer, self._session.tracked(trainer.global_step))

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._session.mark_training_step(True)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._session.mark_training_step(False)
        # While gradients accumulate, the step stays the same.
        if (step := trainer.global_step) != self._last_step:
            self._last_step = step
            interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
            _log(trainer, self._session.tracked(step))
            if interval and step % interval == 0:
                _log(trainer, self._session.recent())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _log(trainer, self._session.recent())
        self._session.end()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._session.end(exception)


def _log(trainer: Trainer, scalars: Scalars) -> None:
    for logger in trainer.loggers if scalars else ():
        logger.log_metrics(scalars, step=trainer.global_step)
