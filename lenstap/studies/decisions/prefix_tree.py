"""Running many sequences while computing each prefix that they share only once.

New tokens of all the sequences go through the model as one row. A mask lets each see only its
own ancestors, so the cache is never copied and nothing is padded.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import DynamicCache

from lenstap.core.devices import to_device
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.rounding import is_rounding, relative_error
from lenstap.instrument.model.running import final_state, reads_whole_prompt, run_trunk
from lenstap.interventions.engine.engine import takes_4d_mask
from lenstap.studies.decisions.questions import TokenIds

_ROOT = -1
# More than the narrowest window of models that count slots and not positions (GPT-Neo's 256).
_DECOY_TOKENS = 300


class Separately:
    """One ordinary forward for each sequence, which is right for every model."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy

    def finals(self, sequences: Sequence[TokenIds], last: Sequence[int]) -> Tensor:
        """Final states at the `last` few tokens of each sequence, as [sum(last), d_model]."""
        states = []
        for sequence, count in zip(sequences, last, strict=True):
            token_ids = to_device(torch.tensor([sequence]), self.anatomy.device)
            states.append(final_state(self.anatomy, token_ids)[0, -count:])
        return torch.cat(states)

    def last_states(self, sequences: Sequence[TokenIds]) -> Tensor:
        """Every state at each sequence's last token, as [states, sequences, d_model] on the CPU."""
        return torch.cat([self._read([sequence], [-1]) for sequence in sequences], 1)

    def forget(self) -> None:
        """Drop all that was computed after the stem."""

    def _read(self, sequences: Sequence[TokenIds], slots: list[int]) -> Tensor:
        forward = partial(self.finals, sequences, [1] * len(sequences))
        at = torch.zeros(len(slots), dtype=torch.long), torch.tensor(slots)
        found = read_sites(self.anatomy, range(self.anatomy.n_states), forward, at=at)
        self.forget()
        return torch.stack([state.float().cpu() for state in found.values()])


class PrefixTree(Separately):
    def __init__(self, anatomy: Anatomy, stem: TokenIds) -> None:
        """`stem` starts every sequence, and is kept throughout."""
        super().__init__(anatomy)
        self._stem = len(stem)
        self._cache = DynamicCache()
        #: Each token's slot in the cache, by its parent's slot and its id.
        self._slots: dict[tuple[int, int], int] = {}
        self._finals: list[Tensor] = []
        if stem:
            self.finals([stem], [1])

    def finals(self, sequences: Sequence[TokenIds], last: Sequence[int]) -> Tensor:
        cached = len(self._finals)
        paths = [self._path(sequence) for sequence in sequences]
        if len(self._slots) > cached:
            self._run(paths, cached)
        slots = [slot for path, count in zip(paths, last, strict=True) for slot in path[-count:]]
        return torch.stack([self._finals[slot] for slot in slots])

    def last_states(self, sequences: Sequence[TokenIds]) -> Tensor:
        return self._read(sequences, [self._path(tokens)[-1] - self._stem for tokens in sequences])

    def forget(self) -> None:
        self._cache.crop(self._stem - len(self._slots))
        self._slots = dict(list(self._slots.items())[: self._stem])
        del self._finals[self._stem :]

    def _path(self, sequence: TokenIds) -> list[int]:
        slot = _ROOT
        return [slot := self._slots.setdefault((slot, t), len(self._slots)) for t in sequence]

    def _run(self, paths: list[list[int]], cached: int) -> None:
        token_ids = torch.tensor([token for _, token in list(self._slots)[cached:]])
        visible = torch.zeros(len(token_ids), len(self._slots), dtype=torch.bool)
        for path in map(torch.tensor, paths):
            new = path[path >= cached]
            visible[new[:, None] - cached, path] = path <= new[:, None]
        device, dtype = self.anatomy.device, self.anatomy.dtype
        mask = torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
        output = run_trunk(
            self.anatomy,
            to_device(token_ids[None], device),
            to_device(mask[None, None], device),
            position_ids=to_device(visible.sum(1)[None] - 1, device),
            past_key_values=self._cache,
            use_cache=True,
        )
        self._finals += output[0][0].unbind()


def checked_tree(anatomy: Anatomy, stem: TokenIds, longest: TokenIds) -> PrefixTree | None:
    """A tree, if it agrees with an ordinary forward on the longest sequence of the job.

    Recurrent blocks, ALiBi and a sliding window shorter than that sequence do not. Flash attention
    and activated adapters are never tried.
    """
    if not takes_4d_mask(anatomy) or reads_whole_prompt(anatomy):
        return None
    rest, vocabulary = longest[len(stem) :], anatomy.vocab_size
    decoys = [
        (*stem, *((token + shift) % vocabulary for token in rest))
        for shift in range(1, _DECOY_TOKENS // len(rest) + 2)
    ]
    expected = Separately(anatomy).finals([longest], [len(rest)]).float()
    try:
        tree = PrefixTree(anatomy, stem)
        found = tree.finals([*decoys, longest], [*[1] * len(decoys), len(rest)])[len(decoys) :]
        tree.forget()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Each architecture rejects a mask or a cache in its own way.
        return None
    return tree if is_rounding(anatomy, relative_error(found, expected), longest) else None
