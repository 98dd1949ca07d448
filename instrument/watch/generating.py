"""What the steps of `generate` need, so that their tokens can be put together again."""

import weakref

from torch import Tensor
from torch.nn import functional

from lenstap.core.private import Generation
from lenstap.instrument.observer import Tag


class GenerationNumbers(tuple[int, ...]):
    """The watch's own values of the tag `generation`. A user's tag of that name is left alone."""


class GenerationTags:
    """Numbers the generated texts of a watch from 0, in the order that `generate` returns them."""

    def __init__(self) -> None:
        self._count = 0
        #: The calls of `generate` that are running, each with the numbers of its rows.
        self._running: list[tuple[weakref.ref[object], GenerationNumbers]] = []

    def of(self, generation: Generation | None, rows: int) -> dict[str, tuple[Tag, ...]]:
        """The tags that the watch adds to a step."""
        if generation is None:
            return {}
        tags: dict[str, tuple[Tag, ...]] = {"generated_so_far": (generation.new,) * rows}
        if generation.method == "beam_search":
            parents = generation.parents
            return tags | {"parent_row": (-1,) * rows if parents is None else (*parents.tolist(),)}
        if generation.method != "sample" or not generation.is_own:
            return tags
        self._running = [pair for pair in self._running if pair[0]() is not None]
        numbers = next((own for call, own in self._running if call() is generation.call), None)
        if numbers is None:
            numbers = GenerationNumbers(range(self._count, self._count + rows))
            self._running.append((weakref.ref(generation.call), numbers))
            self._count += rows
        return {"generation": numbers} | tags


def mask_for_call(mask: Tensor, generation: Generation, rows: int, slots: int) -> Tensor:
    """A mask for the prompts, or for `generate`'s whole output, cut to one forward's slots.

    Slots past its end are not chosen. One that fits neither is returned as it is.
    """
    if len(mask) * generation.copies == rows:
        mask = mask[:, None].expand(-1, generation.copies, -1).flatten(0, 1)
    width, read = mask.shape[1], generation.read.shape[1]
    if width == 1:
        return mask.expand(-1, slots)
    if read >= slots and width >= generation.token_ids.shape[1] - generation.new:
        return functional.pad(mask, (0, read - width))[:, read - slots :]
    return mask
