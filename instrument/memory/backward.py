"""Follows a backward pass from layer to layer, and the recomputation inside it."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from lenstap.core import private
from lenstap.instrument.memory import holdings
from lenstap.instrument.memory.graph import NewNodes
from lenstap.instrument.memory.layers import BACKWARD, OTHER, RECOMPUTE, LayerPhase, Layers
from lenstap.instrument.memory.recorder import StepRecorder

# One backward pass may cover the graphs of several forward calls, as in contrastive training.
_GRAPHS_FOLLOWED = 8


class Backward:
    """Hooks go on the graph's own nodes. Module backward hooks would add nodes to it."""

    def __init__(
        self, layers: Layers, recorder: StepRecorder, safely: Callable[..., Callable[..., Any]]
    ) -> None:
        self._layers, self._recorder, self._safely = layers, recorder, safely
        #: Whether a graph waits for its backward pass, and whether that has begun and not ended.
        self.is_awaited = self.is_open = False
        self._is_compiled = False
        self._graph_hooks: deque[list[RemovableHandle]] = deque()
        self._pass_hooks: list[RemovableHandle] = []
        self._nodes = NewNodes(recorder)
        self._interrupted: LayerPhase | None = None
        self._recomputing: list[str] = []

    def new_graph(self) -> None:
        self._graph_hooks.append([])
        if len(self._graph_hooks) > _GRAPHS_FOLLOWED:
            _remove(self._graph_hooks.popleft())

    def forget_graphs(self) -> None:
        self.close()
        while self._graph_hooks:
            _remove(self._graph_hooks.pop())

    def close(self) -> None:
        self.is_awaited = self.is_open = False
        self._recomputing.clear()
        _remove(self._pass_hooks)

    def follow(self, layer: str, nodes: list[Node]) -> None:
        """`nodes` are a stretch of the layer's graph, in the order that backward runs them."""
        if nodes:
            self._graph_hooks[-1].append(nodes[0].register_prehook(self._safely(self._run, layer)))
            self._is_compiled |= any("CompiledFunction" in type(node).__name__ for node in nodes)
            self.is_awaited = True

    def enter_again(self, layer: str, args: object) -> None:
        place = self._recorder.place
        if place is not None and place.phase == RECOMPUTE:
            self.follow(place.layer, self._nodes.behind(args))
        else:
            self._nodes, self._interrupted = NewNodes(self._recorder), place
            # Nothing tells of the end of a recomputation, but the graph goes on after it.
            running = private.current_node()
            later = {node for node, _ in getattr(running, "next_functions", ()) if node is not None}
            self._pass_hooks += [
                node.register_prehook(self._safely(self._resume)) for node in later
            ]
        self._recomputing.append(layer)
        self._recorder.move(LayerPhase(layer, RECOMPUTE))

    def leave_again(self, output: object) -> None:
        if not self._recomputing:
            return
        layer = self._recomputing.pop()
        if output is None and isinstance(sys.exception(), private.StopRecomputation):
            self._resume()
        elif output is not None:
            self.follow(layer, self._nodes.behind(output))
            self._recorder.move(LayerPhase(self._layers.parents.get(layer, layer), RECOMPUTE))

    def _resume(self, *_: object) -> None:
        if self._recorder.place is not None and self._recorder.place.phase == RECOMPUTE:
            self._recorder.move(self._interrupted)

    def _run(self, layer: str, _: object) -> None:
        if self._recorder.record is None:
            return
        if not self.is_open:
            self.is_open = True
            private.after_backward(self._safely(self._end))
            # A hook that the forward pass did not have would change what is compiled.
            if not self._is_compiled:
                self._hook_parts()
        self._recorder.move(LayerPhase(layer, BACKWARD))

    def _hook_parts(self) -> None:
        """transformers recomputes a block without its hooks, so only its parts can tell."""
        leave = self._safely(lambda _, __, output: self.leave_again(output))
        for layer, part in self._layers.unnamed_parts():
            enter = self._safely(lambda name, _, args: self.enter_again(name, args), layer)
            self._pass_hooks.append(part.register_forward_pre_hook(enter, prepend=True))
            self._pass_hooks.append(part.register_forward_hook(leave, always_call=True))

    def _end(self) -> None:
        self.close()
        self._recorder.move(LayerPhase(OTHER, OTHER))
        self._recorder.hold(holdings.gradients(self._layers))


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
