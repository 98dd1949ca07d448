"""From the hooks on a model to steps, each seen exactly once."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import _CachingTorchDispatchMode

from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks.compiled import Listener, Values
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.taps import Taps, hidden_input, hidden_output
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import find_site, state_sites
from lenstap.instrument.watch.audience import Audience
from lenstap.instrument.watch.layout import Call, CallReader, in_backward, tokens_read
from lenstap.instrument.watch.selection import Chosen, Lookup, Selection, select

Fetch = Callable[[], Values]


@dataclass(eq=False)
class _Step:
    """A watched forward call that has not ended."""

    number: int
    call: Call
    #: The states that the observers are still owed.
    pending: set[int]
    thread: int = field(default_factory=threading.get_ident)
    lookup: Lookup | None = None
    chosen: Chosen | None = None
    left_last_block: bool = False


class Steps:
    """A step begins with the trunk's forward or, in a hand-written loop, with the first block's."""

    def __init__(
        self, anatomy: Anatomy, states: tuple[int, ...], selection: Selection, every: int
    ) -> None:
        self.next = 0
        self.selection = selection
        #: Forward calls by outcome: "skipped", "whole" or "broken".
        self.outcomes: Counter[str] = Counter()
        #: Stays on the device until the watch ends.
        self.kept_a_token: bool | Tensor = False
        self._anatomy, self._states, self._every = anatomy, states, every
        self._audience = Audience((), strict=True)
        self._read_trunk = CallReader(anatomy.trunk)
        self._step: _Step | None = None
        self._in_trunk = self._busy = False
        #: The embedding's latest call outside the trunk, and how many there were since a step.
        self._lookup: Lookup | None = None
        self._lookups = 0
        self._tokens_read: int | Tensor | None = None

    @contextmanager
    def following(self, audience: Audience) -> Iterator[None]:
        anatomy, sites = self._anatomy, state_sites(self._anatomy.n_layers)
        self._audience, self.outcomes, self.kept_a_token = audience, Counter(), False
        # State 0 gives the shape, and the final norm counts only once the last block is done.
        states = sorted({0, anatomy.n_layers, *self._states})
        points = Taps(anatomy, [sites[state] for state in states]).hook_dict
        first_block, guard = anatomy.blocks[0].module, self._guarded
        with Hooks(pausable=True) as hooks:
            hooks.read_before(anatomy.trunk, self._read_trunk, guard(self._enter_trunk))
            hooks.read_after(anatomy.embedding, _pick_lookup, guard(self._note_lookup))
            hooks.read_before(first_block, CallReader(first_block), guard(self._enter_blocks))
            for state in states:
                site, point = find_site(anatomy, sites[state]), points[sites[state]]
                point.add_hook(partial(self._show, state))
                listener = guard(partial(self._reach, state, point))
                if site.is_input:
                    hooks.read_before(site.module, _pick_input, listener)
                else:
                    hooks.read_after(site.module, _pick_output, listener)
            hooks.read_after(anatomy.trunk, _pick_nothing, guard(self._leave_trunk), always=True)
            try:
                yield
            finally:
                self._in_trunk, self._lookup, self._lookups = False, None, 0
                self._end()

    def _guarded(self, handle: Listener) -> Listener:
        def listener(fetch: Fetch) -> None:
            # Checkpointing repeats the forward, and observers may call parts of the model.
            if self._busy or in_backward():
                return
            self._busy = True
            try:
                handle(fetch)
            except Exception as error:
                self._end()
                self._audience.step_failed(self.next - 1, error)
            finally:
                self._busy = False

        return listener

    def _enter_trunk(self, fetch: Fetch) -> None:
        self._in_trunk = True
        self._begin(fetch)
        if self._read_trunk.is_recurrent:
            # Its cache keeps no length, so skipped steps are counted too.
            call = Call(*fetch())
            before = self._tokens_read if call.resumes else None
            self._tokens_read = tokens_read(call, before)
            if self._step is not None and before is not None:
                self._step.call = self._step.call._replace(past=before, attention_mask=None)

    def _enter_blocks(self, fetch: Fetch) -> None:
        if not self._in_trunk:
            # After two lookups, nothing says which of them the blocks were given.
            lookup = self._lookup if self._lookups == 1 else None
            self._begin(fetch)
            if self._step is not None:
                self._step.lookup = lookup

    def _leave_trunk(self, _: Fetch) -> None:
        self._in_trunk = False
        self._end()

    def _begin(self, fetch: Fetch) -> None:
        self._end()
        number, self.next = self.next, self.next + 1
        lookup, self._lookup, self._lookups = self._lookup, None, 0
        watched = number % self._every == 0
        self._audience.tell(number, lambda observer: observer.before_forward(number, watched))
        if not watched:
            self.outcomes["skipped"] += 1
            return
        self._step = step = _Step(number, Call(), set(self._states))
        with self._own_work():
            call = Call(*fetch())
            step.call = call._replace(inputs_embeds=_copy(call.inputs_embeds))
        if call.inputs_embeds is not None:
            step.lookup = lookup

    def _note_lookup(self, fetch: Fetch) -> None:
        step = self._step
        if not self._in_trunk:
            self._lookups += 1
            if self.next % self._every == 0:
                self._lookup = self._copied_lookup(fetch)
        # GPT-2 embeds token types with the same table, after the tokens.
        elif step is not None and step.lookup is None and step.call.inputs_embeds is None:
            step.lookup = self._copied_lookup(fetch)

    def _reach(self, state: int, point: Callable[[Tensor], object], fetch: Fetch) -> None:
        step, last_block = self._step, self._anatomy.n_layers
        if step is None or step.thread != threading.get_ident():
            return
        step.left_last_block |= state == last_block
        # A logit lens of the user's own calls the final norm on earlier states.
        if state > last_block and not step.left_last_block:
            return
        if state in step.pending or step.chosen is None:
            with self._own_work():
                point(fetch()[0].detach())
        if not step.pending and not self._in_trunk:
            self._end()

    def _show(self, state: int, activation: Tensor, hook: object) -> None:
        step = self._step
        if step is None or (step.chosen is None and state):
            return
        if activation.ndim != 3 or activation.shape[-1] != self._anatomy.d_model:
            raise LenstapError(
                f"state {state} of {self._anatomy.name} has shape {tuple(activation.shape)}, "
                f"not [rows, tokens, {self._anatomy.d_model}]"
            )
        with torch.autocast(_autocast_type(activation), enabled=False):
            if step.chosen is None:
                step.chosen = self._choose(step, activation)
                begun = step.chosen.batch
                self._audience.tell(step.number, lambda observer: observer.begin_step(begun))
            if state in step.pending:
                hidden, batch = step.chosen.take(activation)
                self._audience.tell(
                    step.number, lambda observer: observer.update(state, hidden, batch)
                )
                step.pending.remove(state)

    def _choose(self, step: _Step, activation: Tensor) -> Chosen:
        chosen = select(
            self.selection,
            step.call,
            activation,
            step.lookup,
            step=step.number,
            training=self._anatomy.trunk.training,
        )
        if self.kept_a_token is not True:
            keep = chosen.batch.keep
            kept = len(chosen.batch.row) > 0 if keep is None else keep.any()
            # Not in place: the earlier value may have been made in inference mode.
            self.kept_a_token = self.kept_a_token | kept
        return chosen

    def _end(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        complete = not step.pending
        self.outcomes["whole" if complete else "broken"] += 1
        if step.chosen is not None:
            batch = step.chosen.batch
            with self._own_work(), torch.autocast(_autocast_type(batch.row), enabled=False):
                self._audience.tell(
                    step.number, lambda observer: observer.end_step(batch, complete)
                )

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Keep our arithmetic out of autograd, and out of what selective checkpointing replays."""
        modes, step = _get_current_dispatch_mode_stack(), self.next - 1
        selective = any(isinstance(mode, _CachingTorchDispatchMode) for mode in modes)
        try:
            self._audience.tell(step, lambda observer: observer.observing(True))
            with torch.no_grad(), _disable_current_modes() if selective else nullcontext():
                yield
        finally:
            self._audience.tell(step, lambda observer: observer.observing(False))

    def _copied_lookup(self, fetch: Fetch) -> Lookup:
        with self._own_work():
            return Lookup(*map(_copy, fetch()))


def _autocast_type(tensor: Tensor) -> str:
    return tensor.device.type if torch.amp.is_autocast_available(tensor.device.type) else "cpu"


def _copy(value: Any) -> Any:
    """The model may go on to change its embeddings in place."""
    return None if value is None else value.detach().clone()


def _pick_lookup(args: tuple[Any, ...], output: Tensor) -> Values:
    return (args[0] if args else None), output


def _pick_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Values:
    return (hidden_input(args, kwargs),)


def _pick_output(_: object, output: Any) -> Values:
    return (hidden_output(output),)


def _pick_nothing(*_: object) -> Values:
    return ()
