"""What the causal test returns, and its directions as a file that runs no code."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import safetensors.torch
import torch

from lenstap.core.errors import InputError
from lenstap.core.result import Result
from lenstap.interventions.causal.direction import Direction

DIRECTIONS = "directions.safetensors"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CausalResult(Result):
    kind = "causal"
    verdicts: pd.DataFrame
    effects: pd.DataFrame
    dose: pd.DataFrame
    gaps: pd.DataFrame
    contrast_tokens: pd.DataFrame
    causal_pairs: pd.DataFrame
    #: The `sense` patch with each tenth of the sets left out. Two results on the same contexts
    #: and seed leave out the same ones, so their differences give a paired interval.
    replicates: pd.DataFrame
    #: The rank correlation of separation with recovery. It needs four words.
    across_words: pd.DataFrame | None
    placebos: pd.DataFrame | None = None
    #: Which heads and MLPs write the subspace, and which read it.
    components: pd.DataFrame | None = None
    directions: tuple[Direction, ...] = ()

    def direction(self, state: int, word: str | None = None) -> Direction:
        """One state's direction, for `lt.steer` and `lt.erase`.

        −1 is the model's last state, as in `states`. `word` is needed where there are several.
        """
        number = counted_from_start(state, self.manifest["n_layers"])
        return pick_direction(self.directions, number, word)

    @property
    def attachments(self) -> dict[str, bytes]:
        return {DIRECTIONS: directions_file(self.directions)}


def directions_file(directions: Sequence[Direction]) -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    index = []
    for number, one in enumerate(directions):
        index.append({"word": one.word, "state": one.state, "labels": list(one.means)})
        means = torch.stack(list(one.means.values()))
        parts = {"basis": one.basis, "means": means, "centre": one.centre, "eraser": one.eraser}
        tensors |= {f"{number}.{name}": t.contiguous().clone() for name, t in parts.items()}
    return safetensors.torch.save(tensors, {"directions": json.dumps(index)})


def read_directions(path: str) -> list[Direction]:
    with safetensors.safe_open(path, "pt") as file:
        index = json.loads(file.metadata()["directions"])
        names = ("basis", "means", "centre", "eraser")
        parts = [
            {name: file.get_tensor(f"{n}.{name}").clone() for name in names}
            for n in range(len(index))
        ]
    return [
        Direction(
            about["word"],
            about["state"],
            own["basis"],
            dict(zip(about["labels"], own["means"], strict=True)),
            own["centre"],
            own["eraser"],
        )
        for about, own in zip(index, parts, strict=True)
    ]


def pick_direction(directions: Sequence[Direction], state: int, word: str | None) -> Direction:
    words = list(dict.fromkeys(direction.word for direction in directions))
    if word is None and len(words) == 1:
        word = words[0]
    if word not in words:
        raise InputError(f"word must be one of {words}; got {word!r}")
    by_state = {direction.state: direction for direction in directions if direction.word == word}
    if state not in by_state:
        raise InputError(f"state must be one of {list(by_state)}; got state {state!r}")
    return by_state[state]


def counted_from_start(state: int, n_layers: int) -> int:
    """A negative state counts back from the model's last. Anything else is left as it is."""
    return state % (n_layers + 2) if state in range(-n_layers - 2, 0) else state
