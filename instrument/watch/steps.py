"""From the hooks on a model to steps, each seen exactly once."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lenstap.core import private
from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks import compiled
from lenstap.instrument.hooks.compiled import Listener, Values
from lenstap.instrument.hooks.hooks import Hooks, hidden_input, hidden_output
from lenstap.instrument.hooks.patterns import catch_inside
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.running import open_pauses
from lenstap.instrument.model.sites import Site, find_site
from lenstap.instrument.watch.generating import GenerationTags
from lenstap.instrument.watch.layout import CallInputs, CallReader, tokens_read
from lenstap.instrument.watch.selection import (
    EmbeddingCall,
    ShownSite,
    StepTokens,
    TokenFilter,
    select,
)
from lenstap.instrument.watch.spans import Spans
from lenstap.instrument.watch.trouble import ObserverGroup, WatchWarnings

Fetch = Callable[[], Values]
_AUTOCAST_TYPES = ("cpu", "cuda", "mps", "xpu")


@dataclass(eq=False)
class _OpenStep:
    """A watched forward call that has not ended."""

    number: int
    call: CallInputs
    #: The sites that the observers are still owed, by name.
    pending: dict[str, ShownSite]
    thread: int = field(default_factory=threading.get_ident)
    lookup: EmbeddingCall | None = None
    chosen: StepTokens | None = None
    left_last_block: bool = False
    #: Copies of the sites that came before state 0, which says what the tokens are.
    early: dict[str, Tensor] = field(default_factory=dict)
    #: How often the forward has come to each site's module.
    arrivals: Counter[str] = field(default_factory=Counter)


class StepTracker:
    """Turns a model's forward calls into steps, and shows each step's sites to the observers.

    A step begins with the trunk's forward or, in a hand-written loop, with the first block's.
    """

    def __init__(
        self, anatomy: Anatomy, shown: Sequence[ShownSite], selection: TokenFilter, every: int
    ) -> None:
        self.next = 0
        self.selection = selection
        self._generations = GenerationTags()
        self.warnings = WatchWarnings(anatomy)
        self._anatomy, self._every = anatomy, every
        self._shown = {one.site.name: one for one in shown}
        # State 0 gives the shape, and the final norm counts only once the last block is done.
        self._first, self._last = find_site(anatomy, 0), find_site(anatomy, anatomy.n_layers)
        self._observers = ObserverGroup((), strict=True)
        self._hooks = Hooks()
        self._read_trunk = CallReader(anatomy.trunk)
        self._step: _OpenStep | None = None
        self._in_trunk = self._busy = False
        #: The embedding's latest call outside the trunk, and how many there were since a step.
        self._lookup: EmbeddingCall | None = None
        self._lookups = 0
        self._tokens_read: int | Tensor | None = None

    @contextmanager
    def following(self, group: ObserverGroup) -> Iterator[None]:
        anatomy, guard = self._anatomy, self._guarded
        self._observers, self.warnings = group, WatchWarnings(anatomy)
        sites = (self._first, self._last, *(one.site for one in self._shown.values()))
        first_block = anatomy.blocks[0].module
        with ExitStack() as stack:
            hooks = self._hooks = stack.enter_context(Hooks(pausable=True))
            if not open_pauses():
                stack.enter_context(compiled.relaying_under_ddp())
            hooks.keep_every_token(anatomy)
            if isinstance(self.selection.positions, Spans):
                self.selection.positions.follow(hooks)
            hooks.read_before(anatomy.trunk, self._read_trunk, guard(self._enter_trunk))
            hooks.read_after(anatomy.embedding, _pick_lookup, guard(self._note_lookup))
            hooks.read_before(first_block, CallReader(first_block), guard(self._enter_blocks))
            for site in sorted({s.name: s for s in sites}.values(), key=lambda site: site.order):
                self._listen(site)
            hooks.read_after(anatomy.trunk, _pick_nothing, guard(self._leave_trunk), always=True)
            try:
                yield
            finally:
                self._in_trunk, self._lookup, self._lookups = False, None, 0
                self._end()

    def _listen(self, site: Site) -> None:
        listener = self._guarded(partial(self._reach, site, site.name))
        if site.access == "inside":
            catch_inside(
                self._hooks,
                self._anatomy,
                site,
                lambda fetch: listener(lambda: (fetch(),)),
                wanted=lambda: self._step is not None and not self._busy,
            )
        elif site.is_input:
            self._hooks.read_before(site.module, _pick_input, listener)
        elif site.access == "output":  # The step keeps its embeddings in any case.
            self._hooks.read_after(site.module, _pick_output, listener)

    def _guarded(self, handle: Listener) -> Listener:
        def listener(fetch: Fetch) -> None:
            # Checkpointing repeats the forward, and observers may call parts of the model.
            if self._busy or private.in_backward():
                return
            self._busy = True
            try:
                handle(fetch)
            except Exception as error:
                self._end()
                self._observers.step_failed(self.next - 1, error)
            finally:
                self._busy = False

        return listener

    def _enter_trunk(self, fetch: Fetch) -> None:
        self._in_trunk = True
        self._begin(fetch)
        if self._read_trunk.is_recurrent:
            # Its cache keeps no length, so skipped steps are counted too.
            call = CallInputs(*fetch())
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
        compiled.refuse_cuda_graph("a watch")
        watched = number % self._every == 0
        self._observers.tell(number, lambda observer: observer.before_forward(number, watched))
        if not watched:
            self.warnings.outcomes["skipped"] += 1
            return
        if self._hooks.read_last() and compiled.is_relayed(fetch):
            self.warnings.note_late_hook()
        self._step = step = _OpenStep(number, CallInputs(), dict(self._shown))
        with self._own_work():
            call = CallInputs(*fetch())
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

    def _reach(self, site: Site, name: str, fetch: Fetch) -> None:
        step = self._step
        if step is None or step.thread != threading.get_ident():
            return
        # A logit lens of the user's own calls the final norm on earlier states.
        if site.module is self._anatomy.final_norm:
            if not step.left_last_block:
                return
        elif not self._is_turn(step, site, name):
            return
        step.left_last_block |= name == self._last.name
        begins = step.chosen is None and name == self._first.name
        if begins or name in step.pending:
            with self._own_work():
                if begins or step.chosen is not None:
                    self._show(step, name, fetch()[0].detach())
                else:
                    step.early[name] = _copy(fetch()[0])
        if not step.pending and not self._in_trunk:
            self._end()

    def _is_turn(self, step: _OpenStep, site: Site, name: str) -> bool:
        turn = step.arrivals[name]
        step.arrivals[name] += 1
        if turn == site.turns:
            self.warnings.note_repeat(name)
        return turn == site.turn

    def _show(self, step: _OpenStep, name: str, tensor: Tensor) -> None:
        tell = partial(self._observers.tell, step.number)
        if step.chosen is None:
            step.chosen = self._choose(step, tensor)
            begun = step.chosen.batch
            tell(lambda observer: observer.begin_step(begun))
            vectors = step.call.inputs_embeds
            vectors = step.lookup.vectors if vectors is None and step.lookup else vectors
            for early, one in list(step.pending.items()):
                kept = vectors if one.site.access == "embeddings" else step.early.pop(early, None)
                if kept is not None:
                    self._show(step, early, kept)
        if (shown := step.pending.get(name)) is not None:
            (hidden, batch), state = shown.take(tensor, step.chosen), shown.state
            if state is None:
                tell(lambda observer: observer.update_site(name, hidden, batch))
            else:
                tell(lambda observer: observer.update(state, hidden, batch))
            del step.pending[name]

    def _choose(self, step: _OpenStep, entering: Tensor) -> StepTokens:
        if entering.ndim != 3 or entering.shape[-1] != self._anatomy.d_model:
            raise LenstapError(
                f"state 0 of {self._anatomy.name} has shape {tuple(entering.shape)}, "
                f"not [rows, tokens, {self._anatomy.d_model}]"
            )
        generation = private.generation()
        chosen = select(
            self.selection,
            step.call,
            entering,
            step.lookup,
            step=step.number,
            training=self._anatomy.trunk.training,
            generation=generation,
            own_tags=self._generations.of(generation, len(entering)),
        )
        self.warnings.note_step(
            step.call if self._in_trunk else CallInputs(), chosen.batch, generation
        )
        return chosen

    def _end(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        complete = not step.pending
        self.warnings.outcomes["whole" if complete else "broken"] += 1
        if step.chosen is not None:
            batch = step.chosen.batch
            with self._own_work():
                self._observers.tell(
                    step.number, lambda observer: observer.end_step(batch, complete)
                )

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Keep our arithmetic out of autograd, autocast and what selective checkpoints replay."""
        step = self.next - 1
        try:
            self._observers.tell(step, lambda observer: observer.observing(True))
            with torch.no_grad(), ExitStack() as stack:
                for kind in filter(torch.is_autocast_enabled, _AUTOCAST_TYPES):
                    stack.enter_context(torch.autocast(kind, enabled=False))
                modes = private.dispatch_modes()
                if any(isinstance(mode, private.SelectiveCheckpointMode) for mode in modes):
                    stack.enter_context(private.without_dispatch_modes())
                yield
        finally:
            self._observers.tell(step, lambda observer: observer.observing(False))

    def _copied_lookup(self, fetch: Fetch) -> EmbeddingCall:
        with self._own_work():
            return EmbeddingCall(*map(_copy, fetch()))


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
