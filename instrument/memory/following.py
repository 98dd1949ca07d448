"""Follows a step from layer to layer, through forward, backward and the optimizer."""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.compiler import disable as uncompiled
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from lenstap.core import private
from lenstap.core.errors import first_line, warn
from lenstap.core.private import in_backward
from lenstap.instrument.hooks import compiled
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.memory import holdings
from lenstap.instrument.memory.backward import Backward
from lenstap.instrument.memory.failure import Failure, is_out_of_memory, layer_in_traceback
from lenstap.instrument.memory.graph import NewNodes, SavedTensors
from lenstap.instrument.memory.layers import (
    FORWARD,
    HEAD,
    LOSS,
    OPTIMIZER,
    OWN,
    RECOMPUTE,
    LayerPhase,
    Layers,
)
from lenstap.instrument.memory.recorder import StepRecorder
from lenstap.instrument.model.anatomy import Anatomy

_CACHE_NAMES = ("past_key_values", "cache_params")
UNSEEN = (
    "Compiled code allocates out of sight of the storage source, so peaks and totals are too low. "
    "Profile the model uncompiled, or with the CUDA allocator."
)

Arguments = tuple[Any, ...]


class Follower:
    """A step lasts until the next forward call, and pauses when it has nothing left to run."""

    def __init__(
        self, anatomy: Anatomy, optimizers: Iterable[Optimizer], *, sublayers: bool, source: str
    ) -> None:
        self.layers = Layers(anatomy, sublayers=sublayers)
        self.recorder = StepRecorder(self.layers, source, self._give_up)
        self.caveats: list[str] = []
        self._failure: Failure | None = None
        self._optimizers = weakref.WeakSet(optimizers)
        self._hooks = Hooks()
        self._optimizer_hooks: list[RemovableHandle] = []
        self._backward = Backward(self.layers, self.recorder, self._safely)
        self._nodes, self._saved = NewNodes(self.recorder), SavedTensors()
        #: For each layer that is running, the place that it interrupted.
        self._callers: list[LayerPhase | None] = []
        self._step = self._own_depth = 0
        self._own_caller: LayerPhase | None = None
        self._call: tuple[object, Any] = (None, None)
        self._in_model = self._in_trunk = self._has_given_up = False

    def attach(self, anatomy: Anatomy) -> None:
        self._hooks = hooks = Hooks(pausable=True)
        safely = self._safely
        for layer in self.layers:
            if layer.module is not None:
                hooks.before(layer.module, safely(self._enter, layer.name), first=True)
                last = layer.module if layer.last is None else layer.last
                hooks.after(last, safely(self._leave, layer.name), always=True)
        hooks.before(anatomy.embedding, safely(self._switch), first=True)
        hooks.before(anatomy.trunk, safely(self._enter_trunk), first=True)
        hooks.after(anatomy.trunk, safely(self._leave_trunk), always=True)
        hooks.before(anatomy.model, safely(self._enter_model))
        hooks.after(anatomy.model, safely(self._leave_model), always=True)

    def detach(self) -> None:
        try:
            error = sys.exception()
            if error is not None and (self._backward.is_open or is_out_of_memory(error)):
                self._fail(error)
            self._end_step(keep_graphs=False)
        finally:
            self._hooks.remove()
            self._in_model = self._in_trunk = False
            self.recorder.place = None
            self.recorder.switch()

    @property
    def failure(self) -> Failure | None:
        if self._backward.is_open and not in_backward():
            self._fail(None)
        return self._failure

    def begin_step(self, step: int, watched: bool) -> None:
        self._safely(self._begin_step)(step, watched)

    def observing(self, active: bool) -> None:
        self._own_depth += 1 if active else -1
        if active and self._own_depth == 1:
            self._own_caller = self.recorder.place
        if self._own_depth == int(active) and self._own_caller is not None:
            self._safely(self.recorder.move)(
                LayerPhase(OWN, FORWARD) if active else self._own_caller
            )

    def _safely(self, method: Callable[..., None], *leading: object) -> Callable[..., None]:
        """A fault of the profiler must not end the user's run."""

        @compiled.never_compiled_alone
        def call(*args: Any) -> None:
            if not self._has_given_up:
                try:
                    method(*leading, *args)
                except Warning:  # The user has asked for warnings to be raised.
                    raise
                except Exception as error:
                    self._give_up(error)

        return call

    def _give_up(self, error: Exception) -> None:
        self._has_given_up = True
        message = f"The memory profile stopped at step {self._step}: {first_line(error)}"
        self.caveats.append(message)
        self.recorder.record = self.recorder.place = None
        if not in_backward():
            self.recorder.switch()
        warn(message)

    def _begin_step(self, step: int, watched: bool) -> None:
        (shape, cache), self._call = self._call, (None, None)
        self._end_step(keep_graphs=watched)
        self._step = step
        if not watched:
            return
        weights = list(holdings.weights(self.layers))
        lasting = [*holdings.gradients(self.layers), *self._optimizer_state()]
        lasting += holdings.cache_state(self.layers, cache)
        self._nodes, self._saved = NewNodes(self.recorder), SavedTensors()
        self._saved.exclude([value for _, _, value in weights])
        self._backward.new_graph()
        self._optimizer_hooks = [
            register_optimizer_step_pre_hook(uncompiled(self._safely(self._enter_optimizer))),
            register_optimizer_step_post_hook(uncompiled(self._safely(self._leave_optimizer))),
        ]
        self.recorder.begin(step, shape, weights + lasting)

    def _end_step(self, *, keep_graphs: bool) -> None:
        if self._backward.is_open:
            self._fail(None)
        if not keep_graphs:
            self._backward.forget_graphs()
        while self._optimizer_hooks:
            self._optimizer_hooks.pop().remove()
        self._callers.clear()
        self.recorder.end()

    def _switch(self, *_: object) -> None:
        # Autograd restores the dispatch modes after each node, so they are left alone there.
        if not self._own_depth and not in_backward():
            self.recorder.switch()

    def _enter_model(self, *_: object) -> None:
        self._in_model = True

    def _enter_trunk(self, args: Arguments, kwargs: dict[str, Any]) -> None:
        self._in_trunk = True
        inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        shape = next((tuple(x.shape) for x in inputs if isinstance(x, Tensor)), None)
        self._call = shape, next((kwargs[n] for n in _CACHE_NAMES if n in kwargs), None)

    def _enter(self, layer: str, args: Arguments, kwargs: dict[str, Any]) -> None:
        if self.recorder.record is not None and not self._own_depth:
            hidden = args[0] if args else kwargs.get("hidden_states")
            if in_backward():
                self._backward.enter_again(layer, hidden)
            else:
                self._claim(hidden)
                self._saved.note_input(layer, hidden)
                self._callers.append(self.recorder.place)
                self.recorder.move(LayerPhase(layer, FORWARD))
        self._switch()

    def _leave(self, layer: str, _: Arguments, output: object) -> None:
        if self._own_depth or self._broke_off(output) or self.recorder.record is None:
            return
        if in_backward():
            self._backward.leave_again(output)
        elif self._callers:
            caller = self._callers.pop()
            self._claim(output)
            if not self.recorder.saw_being_made(output[0] if isinstance(output, tuple) else output):
                self._warn_unseen()
            # The few operators between two layers count for the first.
            if self._callers:
                self.recorder.move(caller)
                return
            if layer == HEAD:
                self.recorder.move(LayerPhase(LOSS, FORWARD))
            if not self._in_trunk:
                self._rest()

    def _warn_unseen(self) -> None:
        if UNSEEN not in self.caveats:
            self.caveats.append(UNSEEN)
            warn(UNSEEN)

    def _leave_trunk(self, _: Arguments, output: object) -> None:
        self._in_trunk, self._call = False, (None, None)
        if self._broke_off(output) or self.recorder.record is None or in_backward():
            return
        caches = (getattr(output, name, None) for name in _CACHE_NAMES)
        entries = [entry for c in caches for entry in holdings.cache_state(self.layers, c)]
        self.recorder.hold(entries)
        self._saved.exclude([value for _, _, value in entries])
        self._claim(output)
        self._rest()

    def _leave_model(self, _: Arguments, output: object) -> None:
        self._in_model = False
        if not self._broke_off(output) and self.recorder.record is not None and not in_backward():
            self._claim(output)
            if self.recorder.place is not None:  # Without a head, the caller's own comes next.
                self.recorder.move(LayerPhase(LOSS, FORWARD))
            self._rest()

    def _rest(self) -> None:
        """Part of the forward pass is over, and perhaps all of it."""
        if self.recorder.record is None or in_backward():
            return
        self.recorder.record.held.update(self._saved.count())
        if self._in_model:
            return
        if not self._backward.is_awaited:
            self.recorder.move(None)
            self._switch()
        elif not self.recorder.leave_forward():
            self._warn_unseen()

    def _claim(self, value: object) -> None:
        """Give the running layer the part of the graph that has led to `value` since last time."""
        place = self.recorder.place
        if place is not None and place.phase == FORWARD:
            nodes = self._nodes.behind(value)
            self._backward.follow(place.layer, nodes)
            self._saved.note_nodes(place.layer, nodes, self.recorder.devices[place.layer])

    def _enter_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if in_backward() or not self._trains_model(optimizer):
            return
        self.recorder.move(None)
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self.recorder.adopt(self._optimizer_state())
        self.recorder.hold(holdings.gradients(self.layers))
        self.recorder.move(LayerPhase(OPTIMIZER, OPTIMIZER))
        self._switch()

    def _leave_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer in self._optimizers and not in_backward():
            self.recorder.move(None)
            self._switch()
            self.recorder.hold(self._optimizer_state())

    def _trains_model(self, optimizer: Optimizer) -> bool:
        if optimizer in self._optimizers:
            return True
        trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
        return any(id(p) in trained for layer in self.layers for p in layer.parameters())

    def _optimizer_state(self) -> list[holdings.Holding]:
        return list(holdings.optimizer_state(self.layers, self._optimizers))

    def _broke_off(self, output: object) -> bool:
        """A failed forward calls its hooks with no output, while the error is being handled."""
        error = sys.exception()
        if output is not None or error is None or isinstance(error, private.StopRecomputation):
            return False
        self._fail(error)
        return True

    def _fail(self, error: BaseException | None) -> None:
        """Each enclosing hook hears of the same error, and the innermost knows best."""
        record, place, known = self.recorder.record, self.recorder.place, self._failure
        text = None if error is None else f"{type(error).__name__}: {first_line(error)}"
        if known is None or (known.step, known.error) != (self._step, text):
            layer, phase = place or (None, None)
            if place is None and error is not None:
                layer = layer_in_traceback(error, self.layers)
                phase = layer and (RECOMPUTE if in_backward() else FORWARD)
            self._failure = Failure(self._step, layer, phase, text)
            if error is not None and is_out_of_memory(error) and layer is not None:
                error.add_note(f"lenstap: {layer} was running ({phase}, step {self._step})")
        self._backward.close()
        self._callers.clear()
        if record is not None:
            record.failed = True
            record.held.update(self._saved.count())
            self.recorder.move(None)
            self.recorder.hold(holdings.gradients(self.layers))
            self._switch()
