"""Patched runs that compute only what a patch can change.

A cell starts at its block and at its first patched position, and attends to the baseline's keys
and values before that. Cells lie side by side in a row, kept apart by the attention mask. The
model's own forward does the work, while the blocks below a row's patch hand their input on.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from lenstap.core.devices import to_device
from lenstap.core.errors import LenstapError
from lenstap.instrument.hooks.hooks import Hooks
from lenstap.instrument.model.running import run_trunk
from lenstap.instrument.model.sites import FINAL, block_site
from lenstap.instrument.model.tensor_parallel import hides
from lenstap.instrument.text.batching import pad_right, padded_width
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.engine.costs import Costs
from lenstap.interventions.engine.edits import (
    Edits,
    Outputs,
    Patches,
    Recording,
    first_positions,
    fitted,
    is_pattern,
    pick,
    prompts_of,
)
from lenstap.interventions.engine.hooked import (
    HookedRunner,
    ReadSlots,
    SiteHook,
    keeper,
    with_cache,
)
from lenstap.interventions.engine.packing import Slots, pack
from lenstap.interventions.engine.restarts import RestartRunner
from lenstap.interventions.engine.shortcuts import (
    extra_outputs,
    first_rows,
    fused_activations,
    hand_on,
    only_at,
    standing_in,
)

LayerCache = dict[int, tuple[Tensor, Tensor]]


class _RecordingCache(DynamicCache):
    def __init__(self) -> None:
        super().__init__()
        self.recorded: LayerCache = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        self.recorded[layer] = keys.contiguous(), values.contiguous()
        return keys, values


class _PrefixCache(DynamicCache):
    """Puts the baseline's keys and values before each row's own, and keeps nothing."""

    def __init__(self, recorded: LayerCache, row_prompt: Tensor, length: int) -> None:
        super().__init__()
        self._recorded, self._length = recorded, length
        # Moved once, since each move waits for the device.
        devices = {keys.device for keys, _ in recorded.values()}
        self._row_prompt = {device: to_device(row_prompt, device) for device in devices}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return tuple(
            torch.cat(
                [old[self._row_prompt[old.device][: len(new)], :, : self._length], new], dim=2
            )
            for old, new in zip(self._recorded[layer], (keys, values), strict=True)
        )

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length


class ReplayRunner:
    """Right for models that mix positions by ordinary attention alone. `Engine` checks that."""

    def __init__(self, hooked: HookedRunner, mask_entries: int) -> None:
        self.mask_entries = mask_entries
        self.hooked, self.anatomy = hooked, (anatomy := hooked.anatomy)
        #: Runs the cells that are cheaper that way, or whose mask would not fit. While the
        #: self-check lasts there is none, so that it compares nothing with itself.
        self.ordinary: RestartRunner | None = None
        self._costs = Costs(anatomy, mask_entries)
        self._extra_outputs: dict[int, int | None] = {}
        self._fused = fused_activations(anatomy.trunk)
        #: The most keys that a row may hold. GPT-Neo adds a mask of its own, which counts its
        #: window in slots and so takes the cells that share a row for one long text.
        self.most_keys: int | None = None
        if isinstance(window := getattr(anatomy.config, "window_size", None), int) and window > 0:
            self.most_keys = min(window, anatomy.context_length or window)
        # cuDNN plans attention anew for every shape, which costs more than some padding.
        self._few_shapes = anatomy.device.type == "cuda" and self.most_keys is None
        #: Whether cells of several blocks may share a batch, each joining it at its own block.
        self.staggers = not self._few_shapes

    def record(
        self, prompts: Sequence[Prompt], sites: Sequence[str], noise: Tensor | None = None
    ) -> Recording:
        needed = list(dict.fromkeys([*sites, *(self._entry(site)[0] for site in sites)]))
        cache = _RecordingCache()
        keeping: AbstractContextManager[dict[int, Tensor]] = nullcontext({})
        longest = torch.tensor(max(map(len, prompts)))
        if self.ordinary is not None and not self._costs.saved(longest, 0 * longest):
            keeping = self.ordinary.keeping(self.ordinary.starts_for(sites))
        with Hooks() as hooks, keeping as streams, self._unpatched(prompts, needed):
            for layer, block in enumerate(self.anatomy.blocks):
                hooks.after(block.module, partial(self._note_output, layer))
            recording = self.hooked.record(prompts, needed, noise, cache)
        if len(cache.recorded) != self.anatomy.n_layers:
            raise LenstapError("not every block has keys and values of its own")
        return replace(recording, cache=cache.recorded, streams=streams)

    def read(self, prompts: Sequence[Prompt], sites: Sequence[str]) -> Recording:
        """As `record`, without what only a patch of these runs would need."""
        with self._unpatched(prompts, sites):
            return self.hooked.record(prompts, sites)

    def run(
        self, baseline: Recording, patches: Patches, max_tokens: int, *, apart: bool = False
    ) -> Iterator[tuple[Tensor, Outputs]]:
        """Batches of cells and their outputs. `apart` promises that each cell has one site."""
        if any(map(is_pattern, patches)) and len(patches) > 1 and not apart:
            # Another patch may change the values that the pattern mixes.
            return self.hooked.run(baseline, patches, max_tokens)
        if any(map(is_pattern, patches)) and hides(self.anatomy.trunk):
            # Under tensor parallelism a rank has the values of only some heads.
            return self.hooked.run(baseline, patches, max_tokens)
        plain: dict[str, Edits] = {}
        for site, edits in patches.items():
            if is_pattern(site):
                site, edits = self._as_head_patch(baseline, site, edits, max_tokens)
            plain[site] = edits
        run = partial(self._run, staggered=apart and self.staggers)
        lengths = baseline.lengths[prompts_of(plain)]
        pays = self._costs.saved(lengths, self._start(lengths, first_positions(plain))) > 0
        if self.ordinary is None or pays.all():
            return run(baseline, plain, max_tokens)
        return chain(
            _some_cells(run, pays, baseline, plain, max_tokens),
            _some_cells(self.ordinary.run, ~pays, baseline, plain, max_tokens),
        )

    def rerun(self, baseline: Recording, start: Tensor, hooks: Sequence[SiteHook]) -> Outputs:
        rows, length = torch.arange(len(start)), baseline.lengths - start
        width = padded_width(self.anatomy, int(length.max()))
        slots = Slots.of((len(rows), width), rows, 0 * rows, start, length)
        joining = [self._entry(block_site("resid_pre", 0))] * len(rows)
        read = self.hooked.read_at(rows, 0 * rows, length - 1)
        return self.hooked.outputs(self._forward(baseline, rows, joining, slots, hooks, read))

    def _as_head_patch(
        self, baseline: Recording, site: str, edits: Edits, max_tokens: int
    ) -> tuple[str, Edits]:
        """A head's output is its pattern times its values, and those are the baseline's."""
        layer = self.hooked.site(site).layer
        values = baseline.cache[layer][1]
        source = edits.prompt[edits.cell], edits.part // (self.anatomy.n_heads // values.shape[1])
        pattern = fitted(edits.values.to(values), values.shape[2])[:, None]
        at_once = max(1, 8 * max_tokens * self.anatomy.n_heads // values.shape[2])
        pieces = zip(*(part.split(at_once) for part in (pattern, *source)), strict=True)
        mixed = torch.cat([weights @ pick(values, *where) for weights, *where in pieces])[:, 0]
        return block_site("head", layer), replace(edits, values=mixed)

    def _run(
        self, baseline: Recording, patches: Patches, max_tokens: int, staggered: bool
    ) -> Iterator[tuple[Tensor, Outputs]]:
        prompt, first = prompts_of(patches), first_positions(patches)
        start = self._start(baseline.lengths[prompt], first)
        length = baseline.lengths[prompt] - start
        keys = int(start.max())
        widest = max_tokens if self.most_keys is None else min(max_tokens, self.most_keys - keys)
        entries = sorted(map(self._entry, patches), key=lambda entry: entry[1])
        # The cells of a row share a prompt and an entry, and rows are in the order of entry.
        home, n_prompts = prompt.clone(), len(baseline.prompts)
        for site, edits in patches.items() if staggered else ():
            home[edits.cell] = prompt[edits.cell] + n_prompts * entries.index(self._entry(site))
        packing = pack(tuple(home.tolist()), tuple(length.tolist()), keys, widest)
        width = padded_width(self.anatomy, packing.width) if self._few_shapes else packing.width
        # Each row also holds a copy of its prefix's keys and values, for one layer at a time.
        most_rows = max(1, max_tokens // (width + keys // 4))
        rows = torch.arange(len(packing.row_prompt))
        for batch in rows.tensor_split(-(len(rows) // -most_rows)):
            cells = ((packing.row >= batch[0]) & (packing.row <= batch[-1])).nonzero()[:, 0]
            row, offset = packing.row[cells] - batch[0], packing.offset[cells]
            height = min(_round_up(len(batch)), most_rows) if self._few_shapes else len(batch)
            slots = Slots.of((height, width), row, offset, start[cells], length[cells])
            shift, writes = offset - start[cells], []
            for site, edits in patches.items():
                part = edits.cells(cells)
                slot = shift[part.cell] + part.position
                if len(slot):
                    writes.append((site, part.hook(site, row[part.cell], slot)))
            read = self.hooked.read_at(row, offset, offset + length[cells] - 1)
            homes = fitted(packing.row_prompt[batch], height)
            joining = [entries[number] for number in (homes // n_prompts).tolist()]
            final = self._forward(baseline, homes % n_prompts, joining, slots, writes, read)
            place = torch.stack([row, shift + first[cells]], dim=1)
            yield cells, self.hooked.outputs(final, place)

    def _forward(
        self,
        baseline: Recording,
        row_prompt: Tensor,
        joining: Sequence[tuple[str, int]],
        slots: Slots,
        writes: Sequence[SiteHook],
        read: ReadSlots,
    ) -> Tensor:
        anatomy, sites = self.anatomy, [site for site, _ in writes]
        entry, counts = joining[0][0], Counter(site for site, _ in joining)
        where = row_prompt[:, None], slots.position
        groups = zip(counts, *(index.split(list(counts.values())) for index in where), strict=True)
        stream = torch.cat([pick(baseline.activations[site], *at) for site, *at in groups])
        prefix = (
            baseline.activations[entry].shape[1] if self._few_shapes else int(slots.start.max())
        )
        forward = partial(
            run_trunk,
            anatomy,
            pick(pad_right([p.token_ids for p in baseline.prompts], anatomy.device)[0], *where),
            slots.mask(prefix, anatomy.dtype, anatomy.device),
            position_ids=to_device(slots.position, anatomy.device),
            **with_cache(_PrefixCache(baseline.cache, row_prompt, prefix)),
        )
        kept: dict[str, Tensor] = {}
        hooks = [(entry, lambda tensor, hook: stream), *writes, keeper(kept, FINAL)]
        with self._shortcuts([block for _, block in joining], sites, read):
            self.hooked.with_hooks(hooks, forward)
        return pick(kept[FINAL], *read)

    def _unpatched(
        self, prompts: Sequence[Prompt], sites: Sequence[str]
    ) -> AbstractContextManager[None]:
        """The shortcuts for a run that is recorded at these sites."""
        forwards, top = dict(self._fused), self.anatomy.n_layers - 1
        late = (site for site in map(self.hooked.site, sites) if site.layer >= top)
        needs_mlp = any(s.traits.in_mlp or s.kind in ("resid_post", "final") for s in late)
        if (mlp := self.anatomy.blocks[top].mlp) is not None and not needs_mlp:
            last = torch.tensor([len(prompt) - 1 for prompt in prompts])
            read = self.hooked.read_at(torch.arange(len(last)), 0 * last, last)
            forwards[mlp] = partial(only_at, read, mlp.forward)
        return standing_in(forwards)

    def _shortcuts(
        self, first_blocks: Sequence[int], sites: Sequence[str], read: ReadSlots
    ) -> AbstractContextManager[None]:
        blocks, forwards = self.anatomy.blocks, dict(self._fused)
        for layer, block in enumerate(blocks):
            if not (joined := bisect_right(first_blocks, layer)):
                forwards[block.module] = partial(hand_on, self._extra_outputs[layer])
            elif joined < len(first_blocks):
                forwards[block.module] = partial(first_rows, joined, block.module.forward)
        # A patch inside the last MLP needs to find every token in its place.
        found = [self.hooked.site(site) for site in sites]
        inside = any(s.layer == len(blocks) - 1 and s.traits.in_mlp for s in found)
        running = read[0] < joined
        if (mlp := blocks[-1].mlp) is not None and not inside:
            forwards[mlp] = partial(only_at, (read[0][running], read[1][running]), mlp.forward)
        return standing_in(forwards)

    def _start(self, length: Tensor, first: Tensor) -> Tensor:
        """A cell runs from its first patched position, or from the first that is read."""
        return first.minimum((length - self.hooked.tail).clamp_min(0))

    def _entry(self, site: str) -> tuple[str, int]:
        """Where the baseline's stream is put back, and the first block that must run."""
        return self.hooked.site(site).restart(self.anatomy)

    def _note_output(self, layer: int, _: object, output: Any) -> None:
        self._extra_outputs[layer] = extra_outputs(output)


def _some_cells(
    run: Callable[..., Iterator[tuple[Tensor, Outputs]]],
    wanted: Tensor,
    baseline: Recording,
    patches: Patches,
    max_tokens: int,
) -> Iterator[tuple[Tensor, Outputs]]:
    if len(chosen := wanted.nonzero()[:, 0]):
        some = {site: edits.cells(chosen) for site, edits in patches.items()}
        some = {site: edits for site, edits in some.items() if len(edits.cell)}
        for cells, outputs in run(baseline, some, max_tokens):
            yield chosen[cells], outputs


def _round_up(rows: int) -> int:
    """To one of two sizes in each doubling."""
    step = 1 << max(rows.bit_length() - 2, 0)
    return -(rows // -step) * step
