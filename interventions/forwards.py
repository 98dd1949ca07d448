"""Which forward an edit is running in, also when gradient checkpointing runs one again.

Autograd numbers its nodes as it makes them. The node that asks for a recomputation therefore says
which forward is being repeated, and whether that forward ran inside the edit's block.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lenstap.core import private
from lenstap.instrument.hooks import compiled
from lenstap.instrument.hooks.hooks import Hooks, hidden_input
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.watch.layout import CallInputs, CallReader, layout_of, tokens_read
from lenstap.instrument.watch.spans import Spans


@dataclass(eq=False)
class Forward:
    """One call of the trunk. If it built a graph, it lives as long as that does."""

    call: CallInputs
    #: The numbers of its autograd nodes.
    first: int = 0
    stop: float = float("inf")
    generating: bool = False
    #: [rows, slots]: those of the named spans, if there are any.
    in_spans: Tensor | None = None
    has_graph: bool = False
    #: Whether checkpointing will run a noted edit again, or the whole trunk.
    repeats_edit: bool = False
    repeats_trunk: bool = False


class ForwardTracker:
    """Knows which forward is running, or being repeated by gradient checkpointing.

    It calls `on_late_backward` when, after `close`, checkpointing is about to repeat an edit.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        on_late_backward: Callable[[Forward], None],
        spans: Spans | None = None,
    ) -> None:
        self._anatomy, self._spans = anatomy, spans
        self._on_late_backward: Callable[[Forward], None] | None = on_late_backward
        self._read_call = CallReader(anatomy.trunk)
        self._opened_at: int = private.next_sequence_number()
        self._closed = False
        self._in_trunk: Forward | None = None
        self._with_graphs: weakref.WeakSet[Forward] = weakref.WeakSet()
        self._tokens_read: int | Tensor | None = None

    def follow(self, hooks: Hooks, first_layer: int) -> None:
        """Add these hooks after those that edit, which then still run inside the forward.

        A `first_layer` of -1 is for an edit of the embeddings, which may be the trunk's input.
        """
        trunk = self._anatomy.trunk
        if self._spans is not None:
            self._spans.follow(hooks)
        hooks.before(trunk, self._enter, first=first_layer < 0)
        for block in self._anatomy.blocks[max(first_layer, 0) :]:
            hooks.before(block.module, self._enter_block)
        hooks.after(trunk, self._leave, always=True)

    def close(self) -> None:
        self._closed, self._in_trunk = True, None
        # A graph holds this object, and an edit that keeps activations holds the graph in turn.
        if not any(forward.repeats_edit for forward in self._with_graphs):
            self._on_late_backward = None

    def current(self) -> Forward | None:
        """The forward that is running or being repeated, or None if it is not to be edited."""
        by_hand = Forward(CallInputs())
        node = private.current_node() if private.in_backward() else None
        if node is None:
            return None if self._closed else self._in_trunk or by_hand
        number = private.sequence_number(node)
        if self._in_trunk is None:
            matches = [one for one in self._with_graphs if one.first <= number < one.stop]
            if matches:
                return max(matches, key=lambda one: one.first)
        return None if self._closed or number < self._opened_at else self._in_trunk or by_hand

    def note_edit(self) -> None:
        """Something may be edited here, which matters if checkpointing will come here again."""
        if (forward := self._in_trunk) is not None and forward.has_graph:
            forward.repeats_edit |= not torch.is_grad_enabled() or private.in_checkpoint()

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        compiled.refuse_cuda_graph("a patch")
        call = self._read_call(args, kwargs)
        if self._read_call.is_recurrent:  # Its cache keeps no length.
            before = self._tokens_read if call.resumes else None
            self._tokens_read = tokens_read(call, before)
            call = call if before is None else call._replace(past=before, attention_mask=None)
        generation, in_spans = private.generation(), None
        inputs = call.input_ids if call.inputs_embeds is None else call.inputs_embeds
        if self._spans is not None and inputs is not None:
            in_spans = self._spans.at(layout_of(call, inputs), call, generation)
        forward = self._in_trunk = Forward(
            call._replace(input_ids=None, inputs_embeds=None),
            first=private.next_sequence_number(),
            generating=generation is not None,
            in_spans=in_spans,
            has_graph=torch.is_grad_enabled(),
        )
        if not private.in_backward():
            # Each thread counts for itself.
            self._opened_at = min(self._opened_at, forward.first)
            forward.repeats_trunk = forward.has_graph and private.in_checkpoint()
        if forward.has_graph:
            self._with_graphs.add(forward)

    def _enter_block(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        forward = self._in_trunk
        if forward is not None and forward.has_graph:
            self._tie(forward, hidden_input(args, kwargs))

    def _leave(self, _: object, output: Any) -> None:
        forward, self._in_trunk = self._in_trunk, None
        if forward is not None and forward.has_graph:
            forward.stop = private.next_sequence_number()
            self._tie(forward, output)

    def _tie(self, forward: Forward, value: Any) -> None:
        """The graph keeps the forward alive, and says when a backward pass comes to it."""
        if isinstance(value, Tensor) and value.grad_fn is not None:
            value.grad_fn.register_prehook(partial(self._note_backward, forward))
        elif isinstance(value, Mapping | tuple | list):
            for item in value.values() if isinstance(value, Mapping) else value:
                self._tie(forward, item)

    def _note_backward(self, forward: Forward, _: object) -> None:
        if self._closed and forward.repeats_edit and self._on_late_backward is not None:
            self._on_late_backward(forward)
