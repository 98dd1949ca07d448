"""Observe a model inside somebody else's loop."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor

from lenstap.instrument.anatomy import Anatomy
from lenstap.instrument.errors import InputError, require_choice, require_count, warn
from lenstap.instrument.hooks import Hooks
from lenstap.instrument.layout import Call, CallReader, in_backward
from lenstap.instrument.observer import Batch, Observer, Source
from lenstap.instrument.selection import Selection, select, take
from lenstap.instrument.sites import state_sites
from lenstap.instrument.taps import Taps


def watch(
    model: torch.nn.Module,
    *observers: Observer,
    every: int = 1,
    states: Iterable[int] | None = None,
    token_ids: Iterable[int] | None = None,
    positions: Iterable[int] | None = None,
    first_step: int = 0,
    on_error: Literal["raise", "warn"] = "raise",
) -> "Watch":
    """Show the residual stream to observers, for the length of a `with` block.

        with lt.watch(model, lt.Capture("runs/a"), identity, every=10):
            trainer.train()

    Args:
        every: Watch each n-th forward call, starting with the first.
        states: The states to show, from 0 to L + 1; negative ones count from the end.
        token_ids: Show only these tokens.
        positions: Show only these positions, counted over real tokens from 0.
        first_step: The number of the first forward call, for a run that resumes.
        on_error: With "warn", an observer that fails is dropped and the loop goes on.
    """
    require_count("every", every)
    require_count("first_step", first_step, least=0)
    require_choice("on_error", on_error, ("raise", "warn"))
    if not observers or not all(isinstance(observer, Observer) for observer in observers):
        raise InputError(f"watch needs observers, such as lt.Identity(); got {observers!r}")
    anatomy = Anatomy.of(model)
    source = Source(
        anatomy.name,
        anatomy.n_layers,
        anatomy.d_model,
        resolve_states(states, anatomy.n_states),
        anatomy,
    )
    selection = Selection(_counts("token_ids", token_ids), _counts("positions", positions))
    return Watch(anatomy, source, observers, selection, every, first_step, on_error)


def resolve_states(states: Iterable[int] | None, n_states: int) -> tuple[int, ...]:
    chosen = list(range(n_states) if states is None else states)
    if not chosen or any(state not in range(-n_states, n_states) for state in chosen):
        raise InputError(f"states must be some of 0 to {n_states - 1}; got {chosen}")
    return tuple(sorted({int(state) % n_states for state in chosen}))


def _counts(name: str, values: Iterable[int] | None) -> tuple[int, ...] | None:
    if values is None:
        return None
    listed = list(values)
    if not listed:
        raise InputError(f"{name} is empty, so nothing would be watched")
    for value in listed:
        require_count(f"each of {name}", value, least=0)
    return tuple(map(int, listed))


class Watch:
    """A watch in progress. `step` is the number that the next forward call will get."""

    def __init__(
        self,
        anatomy: Anatomy,
        source: Source,
        observers: Iterable[Observer],
        selection: Selection,
        every: int,
        first_step: int,
        on_error: str,
    ) -> None:
        self.step = first_step
        self._anatomy, self._source, self._selection = anatomy, source, selection
        self._observers = list(observers)
        self._every, self._on_error = every, on_error
        self._read_call = CallReader(anatomy.trunk)
        self._stack = ExitStack()
        self._steps_seen = 0
        self._call: Call | None = None
        self._embedding: Tensor | None = None
        self._batch: Batch | None = None
        self._index: Tensor | None = None
        self._pending: set[int] = set()

    def tag(self, **tags: Any) -> None:
        """Label the steps from here on, with one value each or one for every row."""
        listed = {
            name: tag.tolist() if hasattr(tag, "tolist") else tag for name, tag in tags.items()
        }
        frozen = {name: tuple(t) if isinstance(t, list) else t for name, t in listed.items()}
        self._selection = replace(self._selection, tags=frozen)

    def select(self, mask: Tensor | None) -> None:
        """From here on, show only the slots where this [rows, slots] mask is true."""
        self._selection = replace(self._selection, mask=mask)

    def __enter__(self) -> Self:
        anatomy, sites = self._anatomy, state_sites(self._anatomy.n_layers)
        with ExitStack() as stack:
            for observer in self._observers:
                observer.start(self._source)
                stack.callback(self._close, observer)
            stack.callback(self._end_forward)
            hooks = stack.enter_context(Hooks())
            hooks.before(anatomy.trunk, self._begin_forward)
            hooks.after(anatomy.embedding, self._note_embedding)
            hooks.after(anatomy.trunk, self._end_forward, always=True)
            states = sorted({0, *self._source.states})
            taps = stack.enter_context(Taps(anatomy, [sites[state] for state in states]))
            for state in states:
                taps.hook_dict[sites[state]].add_hook(partial(self._on_state, state))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._stack.close()
        if error_type is None and not self._steps_seen:
            warn("the watch saw no forward call of this model, so its observers hold nothing")

    def _begin_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if in_backward():
            return
        self._end_forward()
        step, self.step = self.step, self.step + 1
        watched = step % self._every == 0
        self._tell(lambda observer: observer.before_forward(step, watched))
        if watched:
            self._call = self._read_call(args, kwargs)
            if self._call.inputs_embeds is not None:
                self._embedding = self._call.inputs_embeds.detach()

    def _note_embedding(self, _: object, output: Tensor) -> None:
        # GPT-2 embeds token types with the same table, after the tokens.
        if self._call is not None and self._embedding is None:
            self._embedding = output.detach().clone()

    def _on_state(self, state: int, activation: Tensor, hook: object) -> None:
        if self._call is None or in_backward():
            return
        with torch.no_grad(), torch.autocast(activation.device.type, enabled=False):
            if state == 0 and self._batch is None:
                self._begin_step(self._call, activation)
            if state in self._pending and (batch := self._batch) is not None:
                self._pending.remove(state)
                hidden = take(activation.detach(), self._index)
                self._tell(lambda observer: observer.update(state, hidden, batch))

    def _begin_step(self, call: Call, activation: Tensor) -> None:
        batch, self._index = select(
            self._selection,
            call,
            activation,
            self._embedding,
            step=self.step - 1,
            training=self._anatomy.trunk.training,
        )
        self._batch, self._pending = batch, set(self._source.states)
        self._steps_seen += 1
        self._tell(lambda observer: observer.begin_step(batch))

    def _end_forward(self, *_: object) -> None:
        batch, complete = self._batch, not self._pending
        self._call = self._embedding = self._batch = self._index = None
        if batch is not None:
            self._tell(lambda observer: observer.end_step(batch, complete))

    def _tell(self, message: Callable[[Observer], None]) -> None:
        for observer in tuple(self._observers):
            if not self._attempt(observer, message):
                self._observers.remove(observer)

    def _close(self, observer: Observer) -> None:
        self._attempt(observer, lambda observer: observer.close())

    def _attempt(self, observer: Observer, message: Callable[[Observer], None]) -> bool:
        try:
            message(observer)
        except Exception as error:
            if self._on_error == "raise":
                raise
            warn(f"{type(observer).__name__} failed and sees no more steps: {error}")
            return False
        return True
