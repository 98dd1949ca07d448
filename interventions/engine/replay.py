"""Patched runs that compute only what a patch can change.

A cell starts at its block and at its first patched position, and attends to the baseline's keys
and values before that. Cells lie side by side in a row, kept apart by the attention mask. The
model's own forward does the work, while the blocks below the patch hand their input on.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.activations import NewGELUActivation

from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.hooks.taps import hidden_input
from lenstap.instrument.model.sites import FINAL, block_site, find_site
from lenstap.instrument.text.batching import pad_right
from lenstap.interventions.engine.edits import (
    Outputs,
    Patches,
    Prompt,
    Recording,
    first_positions,
    prompts_of,
)
from lenstap.interventions.engine.hooked import (
    HookedRunner,
    SiteHook,
    keeper,
    run_hooked,
    with_cache,
)
from lenstap.interventions.engine.packing import pack

LayerCache = dict[int, tuple[Tensor, Tensor]]


class _Recorder(DynamicCache):
    def __init__(self) -> None:
        super().__init__()
        self.recorded: LayerCache = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        self.recorded[layer] = keys.contiguous(), values.contiguous()
        return keys, values


class _Prefix(DynamicCache):
    """Puts the baseline's keys and values before each row's own, and keeps nothing."""

    def __init__(self, recorded: LayerCache, row_prompt: Tensor, length: int) -> None:
        super().__init__()
        self._recorded, self._length = recorded, length
        # Moved once, since each move waits for the device.
        devices = {keys.device for keys, _ in recorded.values()}
        self._row_prompt = {device: row_prompt.to(device) for device in devices}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return tuple(
            torch.cat([old[self._row_prompt[old.device], :, : self._length], new], dim=2)
            for old, new in zip(self._recorded[layer], (keys, values), strict=True)
        )

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length


@dataclass(frozen=True, eq=False)
class _Grid:
    """What each [row, slot] of a batch holds. Padding is a cell of its own, with no prefix."""

    cell: Tensor
    position: Tensor
    #: Recording positions below this one are visible.
    start: Tensor

    @classmethod
    def of(
        cls, shape: tuple[int, int], row: Tensor, offset: Tensor, start: Tensor, length: Tensor
    ) -> "_Grid":
        cell = torch.repeat_interleave(length)
        step = torch.arange(len(cell)) - (length.cumsum(0) - length)[cell]
        where = row[cell], offset[cell] + step
        zeros = torch.zeros(shape, dtype=torch.long)
        return cls(
            (zeros - 1).index_put(where, cell),
            zeros.index_put(where, start[cell] + step),
            zeros.index_put(where, start[cell]),
        )

    def mask(self, prefix: int, like: Tensor) -> Tensor:
        """Additive, [rows, 1, slots, prefix + slots]."""
        cell, start = self.cell.to(like.device), self.start.to(like.device)
        earlier = torch.arange(prefix, device=like.device) < start[:, :, None]
        own = (cell[:, :, None] == cell[:, None, :]).tril()
        hidden = ~torch.cat([earlier, own], dim=-1)[:, None]
        return like.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(like.dtype).min)


class ReplayRunner:
    """Right for models that mix positions by ordinary attention alone. `Engine` checks that."""

    def __init__(self, hooked: HookedRunner) -> None:
        self.hooked, self.anatomy = hooked, (anatomy := hooked.anatomy)
        self._extra_outputs: dict[int, int | None] = {}
        self._fused = fused_activations(anatomy.trunk)
        #: The most keys that a row may hold. GPT-Neo adds a mask of its own, which counts its
        #: window in slots and so takes the cells that share a row for one long text.
        self.most_keys: int | None = None
        if isinstance(window := getattr(anatomy.config, "window_size", None), int) and window > 0:
            self.most_keys = min(window, anatomy.context_length or window)

    def record(
        self, prompts: Sequence[Prompt], sites: Sequence[str], noise: Tensor | None = None
    ) -> Recording:
        needed = list(dict.fromkeys([*sites, *(self._entry(site)[0] for site in sites)]))
        cache = _Recorder()
        with Hooks() as hooks, standing_in(self._fused):
            for layer, block in enumerate(self.anatomy.blocks):
                hooks.after(block.module, partial(self._note_output, layer))
            recording = self.hooked.record(prompts, needed, noise, cache)
        if len(cache.recorded) != self.anatomy.n_layers:
            raise LenstapError("not every block has keys and values of its own")
        return replace(recording, cache=cache.recorded)

    def run(
        self, baseline: Recording, patches: Patches, max_tokens: int
    ) -> Iterator[tuple[Tensor, Outputs]]:
        prompt, first = prompts_of(patches), first_positions(patches)
        start = first.minimum((baseline.lengths[prompt] - self.hooked.tail).clamp_min(0))
        length = baseline.lengths[prompt] - start
        keys = int(start.max())
        widest = max_tokens if self.most_keys is None else min(max_tokens, self.most_keys - keys)
        packing = pack(tuple(prompt.tolist()), tuple(length.tolist()), keys, widest)
        # Each row also holds a copy of its prefix's keys and values, for one layer at a time.
        most_rows = max(1, max_tokens // (packing.width + keys // 4))
        rows = torch.arange(len(packing.row_prompt))
        for batch in rows.tensor_split(-(len(rows) // -most_rows)):
            cells = ((packing.row >= batch[0]) & (packing.row <= batch[-1])).nonzero()[:, 0]
            row, offset = packing.row[cells] - batch[0], packing.offset[cells]
            grid = _Grid.of((len(batch), packing.width), row, offset, start[cells], length[cells])
            shift, writes = offset - start[cells], []
            for site, edits in patches.items():
                part = edits.cells(cells)
                writes.append((site, part.hook(row[part.cell], shift[part.cell] + part.position)))
            read = self.hooked.read_at(row, offset, length[cells])
            final = self._forward(baseline, packing.row_prompt[batch], grid, writes, read)
            yield (
                cells,
                Outputs(final, self.hooked.head, torch.stack([row, shift + first[cells]], 1)),
            )

    def _forward(
        self,
        baseline: Recording,
        row_prompt: Tensor,
        grid: _Grid,
        writes: Sequence[SiteHook],
        read: tuple[Tensor, Tensor],
    ) -> Tensor:
        sites = [site for site, _ in writes]
        entry, first_block = min(map(self._entry, sites), key=lambda entry: entry[1])
        device, where = self.anatomy.device, (row_prompt[:, None], grid.position)
        stream = baseline.activations[entry][where]
        prefix = int(grid.start.max())
        forward = partial(
            self.anatomy.trunk,
            input_ids=pad_right(baseline.prompts, device)[0][where],
            attention_mask=grid.mask(prefix, next(self.anatomy.embedding.parameters())),
            position_ids=grid.position.to(device),
            **with_cache(_Prefix(baseline.cache, row_prompt, prefix)),
        )
        kept: dict[str, Tensor] = {}
        hooks = [(entry, lambda tensor, hook: stream), *writes, keeper(kept, FINAL)]
        with self._shortcuts(first_block, sites, read):
            run_hooked(self.anatomy, hooks, forward)
        return kept[FINAL][read]

    def _shortcuts(
        self, first_block: int, sites: Sequence[str], read: tuple[Tensor, Tensor]
    ) -> AbstractContextManager[None]:
        blocks, forwards = self.anatomy.blocks, dict(self._fused)
        for layer in range(first_block):
            forwards[blocks[layer].module] = partial(hand_on, self._extra_outputs[layer])
        # A patch inside the last MLP needs to find every token in its place.
        found = [find_site(self.anatomy, site) for site in sites]
        inside = any(s.layer == len(blocks) - 1 and s.kind in ("mlp_out", "neurons") for s in found)
        if (mlp := blocks[-1].mlp) is not None and not inside:
            forwards[mlp] = partial(only_at, read, mlp.forward)
        return standing_in(forwards)

    def _entry(self, site: str) -> tuple[str, int]:
        """Where the baseline's stream is put back, and the first block that must run."""
        found = find_site(self.anatomy, site)
        if found.kind == "final":
            return site, found.layer
        if found.kind == "resid_post":
            return site, found.layer + 1
        return block_site("resid_pre", found.layer), found.layer

    def _note_output(self, layer: int, _: object, output: Any) -> None:
        self._extra_outputs[layer] = None if isinstance(output, Tensor) else len(output) - 1


Forward = Callable[..., Any]


@contextmanager
def standing_in(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Shadow each module's forward, minding one that accelerate has already put there."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, earlier in before.items():
            vars(module).pop("forward", None)
            if earlier is not None:
                vars(module)["forward"] = earlier


def hand_on(extra_outputs: int | None, /, *args: Any, **kwargs: Any) -> Any:
    """For a block below the patch. Some blocks return a tuple, with this many further items."""
    hidden = hidden_input(args, kwargs)
    return hidden if extra_outputs is None else (hidden, *[None] * extra_outputs)


def only_at(read: tuple[Tensor, Tensor], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """For the last MLP, whose output matters only at the tokens that are read."""
    if kwargs or len(args) != 1 or args[0].ndim != 3:
        return forward(*args, **kwargs)
    output = forward(args[0][read].flatten(0, -2)[None])
    values = output if isinstance(output, Tensor) else output[0]
    spread = values.new_zeros(args[0].shape).index_put(read, values.reshape(*read[0].shape, -1))
    return spread if isinstance(output, Tensor) else (spread, *output[1:])


def fused_activations(model: nn.Module) -> dict[nn.Module, Forward]:
    """GPT-2's GELU makes eight passes over its input, and torch has the same function in one."""
    fused = partial(torch.nn.functional.gelu, approximate="tanh")
    return {module: fused for module in model.modules() if type(module) is NewGELUActivation}
