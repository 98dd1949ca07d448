"""Change an activation for the length of one `with` block."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lenstap.core.errors import InputError, warn
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.taps import Taps
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.sites import find_site, state_sites
from lenstap.instrument.watch.layout import Call, CallReader, in_backward, layout_of
from lenstap.instrument.watch.selection import to_device
from lenstap.instrument.watch.watch import resolve_states

Value = Tensor | Callable[[Tensor], Tensor]


@contextmanager
def patch(
    model: nn.Module,
    site: int | str,
    value: Value,
    *,
    position: int | Sequence[int] | Tensor | None = None,
    head: int | None = None,
) -> Iterator[None]:
    """Replace an activation in every forward call inside the block.

        with lt.patch(model, 6, donor_state, position=4):
            logits = model(tokens).logits

    With gradient checkpointing, call `backward` inside the block too.

    Args:
        site: A state from 0 to L + 1, or a TransformerLens name: `blocks.N.` and then
            `hook_resid_pre`, `hook_resid_post`, `hook_attn_out`, `hook_mlp_out` or `attn.hook_z`.
        value: The new activation, or a function from the old one to it. It is [rows, slots,
            width], or [rows, width] with `position`; a tensor may be anything that broadcasts.
        position: One for all rows or one for each, counted over real tokens, so that padding
            and a KV cache do not move it. Negative ones count from each call's last real token.
        head: At `attn.hook_z`, the one head to patch. Otherwise width is [head, d_head] there.
    """
    anatomy = Anatomy.of(model)
    if not isinstance(site, str):
        site = state_sites(anatomy.n_layers)[resolve_states([site], anatomy.n_states)[0]]
    if head is not None and find_site(anatomy, site).kind != "head":
        raise InputError(f"head= needs a site of the form blocks.N.attn.hook_z; got {site}")
    if head is not None and head not in range(anatomy.n_heads):
        raise InputError(f"head must be from 0 to {anatomy.n_heads - 1}; got {head}")
    editor = _Editor(CallReader(anatomy.trunk), value, _as_positions(position), head)
    with Hooks() as hooks, Taps(anatomy, [site], first=True) as taps:
        hooks.before(anatomy.trunk, editor.note_call)
        taps.hook_dict[site].add_hook(editor.edit)
        yield
    if editor.reached is None:
        warn(f"the patch at {site} changed nothing: the model was not called")
    elif not editor.reached:
        warn(f"the patch at {site} missed a row that has no token at position {position}")


def _as_positions(position: int | Sequence[int] | Tensor | None) -> Tensor | None:
    if position is None:
        return None
    positions = torch.as_tensor(position)
    if positions.ndim > 1 or positions.is_floating_point() or positions.dtype == torch.bool:
        raise InputError(f"position must be a whole number, or one for each row; got {position}")
    return positions.reshape(-1, 1)


class _Editor:
    def __init__(
        self, read_call: CallReader, value: Value, positions: Tensor | None, head: int | None
    ) -> None:
        self._read_call, self._value = read_call, value
        self._positions, self._head = positions, head
        self._call = Call()
        #: The latest two calls with gradients, which checkpointing may run again.
        self._repeatable: deque[Call] = deque(maxlen=2)
        self._was_repeated = False
        #: Whether some call had the position in every row. A tensor, so that no hook waits.
        self.reached: Tensor | bool | None = None

    def note_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = self._read_call(args, kwargs)
        if self._was_repeated or in_backward():
            self._repeatable.clear()
            self._was_repeated = False
        if torch.is_grad_enabled():
            self._repeatable.append(self._call)

    def _running_call(self) -> Call:
        if not in_backward():
            return self._call
        self._was_repeated = True
        if len(self._repeatable) > 1 and any(
            call.attention_mask is not None or call.position_ids is not None
            for call in self._repeatable
        ):
            raise InputError(
                "with gradient checkpointing, a patch at a position needs a backward pass after "
                "each padded forward: it cannot tell which of several is being recomputed"
            )
        return self._repeatable[-1] if self._repeatable else self._call

    def edit(self, tensor: Tensor, hook: object) -> Tensor:
        if self._head is None:
            return self._edited(tensor)
        result = tensor.clone()
        result[:, :, self._head] = self._edited(tensor[:, :, self._head])
        return result

    def _edited(self, activation: Tensor) -> Tensor:
        if self._positions is None:
            self.reached = True
            return self._new(activation)
        chosen = self._chosen(activation, self._positions)
        rows = torch.arange(len(activation), device=activation.device)
        new = self._new(activation[rows, chosen.long().argmax(1)])
        found = chosen.any(1).all()
        self.reached = found if self.reached is None else found | self.reached
        chosen = chosen.view(*chosen.shape, *[1] * (activation.ndim - 2))
        return torch.where(chosen, new.unsqueeze(1), activation)

    def _chosen(self, activation: Tensor, positions: Tensor) -> Tensor:
        if len(positions) not in (1, len(activation)):
            raise InputError(f"got {len(positions)} positions for {len(activation)} rows")
        layout = layout_of(self._running_call(), activation)
        position = layout.position
        if layout.real is not None:
            position = position.masked_fill(~layout.real, -1)
        wanted = to_device(positions, activation.device)
        wanted = torch.where(wanted < 0, wanted + position.amax(1, keepdim=True) + 1, wanted)
        return (position == wanted) & (position >= 0)

    def _new(self, old: Tensor) -> Tensor:
        # A copy, so that a function that works in place cannot reach the model's own tensor.
        new = self._value(old.clone()) if callable(self._value) else self._value
        if not isinstance(new, Tensor):
            raise InputError(f"a patch's value must be or return a tensor; got {type(new)}")
        try:
            new = new.expand_as(old)
        except RuntimeError:
            raise InputError(
                f"the patch has shape {tuple(new.shape)}, but the activation {tuple(old.shape)}"
            ) from None
        return new.to(old).clone(memory_format=torch.contiguous_format)
