"""A callback for Lightning, which `pip install lenstap[lightning]` adds."""

import multiprocessing
import os
import pickle
import tempfile
import uuid
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lenstap.callbacks.session import Scalars, Session
from lenstap.core.errors import warn
from lenstap.instrument.observer import Observer
from lenstap.instrument.store.capture import Capture
from lenstap.instrument.watch.watch import Watch
from lenstap.studies.tracking import DriftTracker

_sessions = WeakValueDictionary[str, Session]()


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
        self._last_step, self._made_in, self._name = 0, os.getpid(), uuid.uuid4().hex
        _sessions[self._name] = self._session

    @property
    def watch(self) -> Watch:
        """For `tag` and `select`, once training has begun."""
        return self._session.watch

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_in_worker:
            # What they held stays with the originals, to which this run is added at its end.
            for probe in self._session.probes:
                probe.reset()
        self._session.begin(pl_module if self._model is None else self._model)
        self._last_step = trainer.global_step
        _log(trainer, self._session.tracked(trainer.global_step), _logging_step(trainer))

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._session.mark_training_step(True)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._session.mark_training_step(False)
        # While gradients accumulate, the step stays the same.
        stepped, self._last_step = trainer.global_step != self._last_step, trainer.global_step
        step, interval = _logging_step(trainer), trainer.log_every_n_steps  # type: ignore[attr-defined]
        if stepped:
            # These are the weights with which the next step's loss is computed.
            _log(trainer, self._session.tracked(trainer.global_step), step + 1)
        counts = stepped or not trainer.lightning_module.automatic_optimization
        if counts and interval and (step + 1) % interval == 0:
            _log(trainer, self._session.recent(), step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _log(trainer, self._session.recent(), max(_logging_step(trainer) - 1, 0))
        self._session.end()
        if self._is_in_worker:
            self._send_home(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._session.end(exception)

    @property
    def _is_in_worker(self) -> bool:
        """Whether this is a copy, in a process that ddp_spawn or ddp_notebook started."""
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._made_in

    def _send_home(self, trainer: Trainer) -> None:
        measured = self._session.measured()
        if trainer.local_rank != 0:
            return
        with tempfile.NamedTemporaryFile(prefix="lenstap-", delete=False) as file:
            pickle.dump(measured, file)
        vars(trainer.state)[f"lenstap_{self._name}"] = _Parcel(self._name, file.name)
        for observer in self._session.others:
            if not isinstance(observer, Capture):
                warn(
                    f"{type(observer).__name__} was filled in a worker process, and yours stays "
                    'empty; use strategy="ddp", or read it in on_train_end'
                )


class _Parcel:
    """Delivers a worker's measures as it is unpickled.

    Lightning calls no callback in the main process afterwards, but does send it the trainer's
    state. That goes through a pipe that a large message would block, so this only names a file.
    """

    def __init__(self, session: str, file: str) -> None:
        self._address = session, file

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._address

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _deliver(session: str, file: str) -> None:
    measured = pickle.loads(Path(file).read_bytes())
    Path(file).unlink()
    _sessions[session].receive(measured)


def _logging_step(trainer: Trainer) -> int:
    """Where Lightning logs this batch. Unlike `global_step`, it counts from 0, and by batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _log(trainer: Trainer, scalars: Scalars, step: int) -> None:
    for logger in trainer.loggers if scalars else ():
        logger.log_metrics(scalars, step=step)
