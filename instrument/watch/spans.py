"""Which slots of a forward call belong to the spans that `positions` names."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.core.private import Generation
from lenstap.instrument.hooks.compiled import Values
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.indices import Indices, IndicesLike, Positions
from lenstap.instrument.text.loading import processor_for, tokenizer_for
from lenstap.instrument.text.prompts import image_ids
from lenstap.instrument.text.roles import ROLES, RoleReader
from lenstap.instrument.watch.layout import CallInputs, CallReader, Layout, is_among

NAMES = ("prompt", "generated", *ROLES, "image")


class Spans:
    """A choice of positions that has names, for a model that somebody else calls.

    Roles are read on the host, so they wait for the device once in each forward.
    """

    def __init__(self, anatomy: Anatomy, positions: Positions, tokenizer: Any = None) -> None:
        self.positions, self._anatomy = positions, anatomy
        if unknown := [name for name in positions.names if name not in NAMES]:
            raise InputError(
                f"positions names {unknown[0]!r}, but a forward call shows only "
                f"{', '.join(map(repr, NAMES))}"
            )
        self._image_ids = image_ids(anatomy)
        if "image" in positions.names and not self._image_ids:
            raise InputError(f"positions names 'image', but {anatomy.name} has no image token")
        self._roles = None
        if roles := [name for name in positions.names if name in ROLES]:
            own = tokenizer_for(anatomy.model, tokenizer)
            if self._image_ids and not getattr(own, "chat_template", None):
                own = processor_for(anatomy.model, tokenizer)
            self._roles = RoleReader(own, roles, self._image_ids)
        self._outer_ids: Tensor | None = None

    def __repr__(self) -> str:
        return str(self.positions)

    def follow(self, hooks: Hooks) -> None:
        """A multimodal wrapper hands its trunk vectors, so the ids are noted on their way in."""
        trunk = self._anatomy.trunk
        for module in self._anatomy.model.modules() if self._image_ids else ():
            if module is not trunk and any(child is trunk for child in module.children()):
                hooks.read_before(module, CallReader(module), self._note_ids)

    def _note_ids(self, fetch: Callable[[], Values]) -> None:
        self._outer_ids = CallInputs(*fetch()).input_ids

    def at(self, layout: Layout, call: CallInputs, generation: Generation | None) -> Tensor:
        """[rows, slots]. Padding may be among the chosen."""
        names, indices = self.positions.names, self.positions.indices
        given = self._outer_ids if call.input_ids is None else call.input_ids
        self._outer_ids = None
        parts = [] if indices is None else [layout.at(indices)]
        if "prompt" in names or "generated" in names:
            if generation is None and (self._resumes(call) or call.boundaries is not None):
                raise self._refusal(
                    "outside `generate`, a KV cache or a flattened batch hides them"
                )
            new = generated_slots(layout, generation)
            parts += [new] * ("generated" in names) + [~new] * ("prompt" in names)
        if "image" in names:
            ids = self._known(given if generation is None else generation.read)
            parts.append(_last_slots(is_among(ids, self._image_ids), layout))
        if self._roles is not None:
            parts.append(self._in_roles(self._roles, layout, call, given, generation))
        return reduce(torch.logical_or, parts)

    def _in_roles(
        self,
        roles: RoleReader,
        layout: Layout,
        call: CallInputs,
        given: Tensor | None,
        generation: Generation | None,
    ) -> Tensor:
        if generation is None:
            if self._resumes(call):
                raise self._refusal("outside `generate`, a KV cache hides the earlier tokens")
            ids, unread = self._known(given).cpu(), 0
            real = torch.ones_like(ids) if layout.real is None else layout.real.cpu()
            real, sequence = real[:, -ids.shape[1] :], layout.sequence.cpu()[:, -ids.shape[1] :]
        else:
            ids, unread = self._known(generation.token_ids).cpu(), generation.unread
            real, mask = torch.ones_like(ids), generation.prompt_mask
            read = generation.read.cpu()[:, -(1 if given is None else given.shape[1]) :]
            if (given is not None and not read.equal(given.cpu())) or (
                mask is not None and mask.shape[1] != ids.shape[1] - generation.new
            ):
                raise self._refusal("this call reads other tokens than `generate` was given")
            if mask is not None:
                real[:, : mask.shape[1]] = mask.cpu()
            sequence = torch.arange(len(ids), device="cpu")[:, None].expand_as(ids)
        real = real != 0
        sizes = sequence[real].unique_consecutive(return_counts=True)[1].tolist()
        flags = [flag for row in ids[real].split(sizes) for flag in roles.chosen(row.tolist())]
        chosen = torch.zeros_like(real)
        chosen[real] = torch.tensor(flags, dtype=torch.bool, device="cpu")
        return _last_slots(chosen[:, : ids.shape[1] - unread], layout)

    def _resumes(self, call: CallInputs) -> bool:
        """Whether a cache holds earlier tokens. Those that prefix tuning has learned are none."""
        tuning = getattr(self._anatomy.outermost, "active_peft_config", None)
        is_prefix = getattr(tuning, "peft_type", None) == "PREFIX_TUNING"
        learned = getattr(tuning, "num_virtual_tokens", 0) if is_prefix else 0
        return bool(call.resumes or (call.past is not None and call.past > learned))

    def _known(self, ids: Tensor | None) -> Tensor:
        if ids is None or not ids.numel():
            raise self._refusal("the model was given no input_ids")
        return ids

    def _refusal(self, cause: str) -> InputError:
        names = ", ".join(map(repr, self.positions.names))
        return InputError(f"positions names {names}, but {cause}")


def choose_positions(anatomy: Anatomy, positions: IndicesLike, tokenizer: Any) -> Indices | Spans:
    """From a user's `positions`."""
    chosen = Positions.of(positions)
    if chosen.indices is not None and not chosen.names:
        return chosen.indices
    return Spans(anatomy, chosen, tokenizer)


def generated_slots(layout: Layout, generation: Generation | None) -> Tensor:
    """[rows, slots]. They are a call's last, however it is padded or cached."""
    rows, slots = layout.position.shape
    slot = torch.arange(slots, device=layout.position.device).expand(rows, slots)
    return slot >= slots - (0 if generation is None else generation.new)


def _last_slots(chosen: Tensor, layout: Layout) -> Tensor:
    """A KV cache holds the earlier tokens, and a soft prompt comes before them all."""
    missing = layout.position.shape[1] - chosen.shape[1]
    return to_device(torch.nn.functional.pad(chosen, (missing, 0)), layout.position.device)
