"""What an observer is told, live or from a stored run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from lenstap.core.errors import InputError
from lenstap.core.ranks import Share
from lenstap.instrument.model.sites import state_sites
from lenstap.instrument.model.tensor_parallel import share_of

if TYPE_CHECKING:
    from lenstap.instrument.model.anatomy import Anatomy
    from lenstap.instrument.model.unembedding import Unembedding

Tag = str | int | float | bool


class NamedSite(NamedTuple):
    """A site that is no numbered state."""

    #: As in TransformerLens: "blocks.3.attn.hook_z".
    name: str
    #: For one token: (width,), (heads, d_head), or (heads, -1) for a pattern over the keys.
    shape: tuple[int, ...]
    #: The model's numbers for the heads that are shown, or None for all.
    heads: tuple[int, ...] | None = None

    @property
    def width(self) -> int | None:
        """The numbers that a token has here. A pattern's vary with the text."""
        return None if -1 in self.shape else math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Source:
    """The model behind a stream of states."""

    name: str
    n_layers: int
    d_model: int
    #: The states that will arrive, in order.
    states: tuple[int, ...]
    #: None over a stored run.
    anatomy: "Anatomy | None" = None
    #: Set by a stored run that kept its unembedding. Live, use `Unembedding.of(anatomy)`.
    head: "Unembedding | None" = None
    #: The other sites that will arrive, through `update_site`, in the order of a forward.
    named: tuple[NamedSite, ...] = ()
    #: For each site of features, its name and a hash of its `encode` and `decode`.
    digests: tuple[tuple[str, str], ...] = ()

    @property
    def sites(self) -> tuple[str, ...]:
        """TransformerLens names, indexed by state."""
        return state_sites(self.n_layers)

    @property
    def share(self) -> Share:
        """This rank's part of the job. The ranks of a tensor-parallel group see the same tokens."""
        return share_of(None if self.anatomy is None else self.anatomy.model)


@dataclass(frozen=True, eq=False)
class Batch:
    """The tokens of one step, flattened in order of row and then position.

    On the CPU only real, selected tokens are present and `keep` is None. On a GPU, dropping
    the others would wait for the device, so they stay and `keep` is False for them. Their
    states may hold anything, NaN included.
    """

    step: int
    training: bool
    #: Rows in the model's input, whether or not each has a token here.
    n_rows: int
    row: Tensor  # [n]
    #: [n], counting real tokens from 0 in each sequence.
    position: Tensor
    #: [n], or -1 where the model was given vectors that are not from its embedding table.
    token_id: Tensor
    #: [n], rising by one with each sequence of the step. A packed row holds several.
    sequence: Tensor
    keep: Tensor | None = None  # [n]
    #: [n, d], each token's row of the embedding table, or the vector that was given in its place.
    embedding: Tensor | None = None
    #: The user's tags, with one value for each of the `n_rows` rows.
    tags: Mapping[str, tuple[Tag, ...]] = field(default_factory=dict)
    #: [n], the real tokens of each token's sequence, chosen or not. Under a KV cache, so far.
    length: Tensor | None = None
    #: Each row has exactly this many tokens here, in order. None if rows may differ.
    slots: int | None = None

    @property
    def generated(self) -> Tensor:
        """[n], true for a token that `generate` made."""
        so_far = self.tags.get("generated_so_far", (0,))[0]
        if not so_far:
            return self.position < 0
        if self.length is None:
            raise InputError("a run of format 1 does not record which tokens were generated")
        return self.position >= self.length - int(so_far)


class Observer:
    """Reads states and never changes them. Override what you need.

    The calls are `start`; for each watched step `begin_step`, an `update` for each state, an
    `update_site` for each other site, and `end_step`; then `close`, which comes even after an
    error.
    """

    def start(self, source: Source) -> None:
        """The stream is about to begin. A probe may be started again, to go on accumulating."""

    def before_forward(self, step: int, watched: bool) -> None:
        """The model has been called and has computed nothing yet. Live only, on every step."""

    def observing(self, active: bool) -> None:
        """lenstap's own work inside a hook begins or ends. Live only, for observers of cost."""

    def begin_step(self, batch: Batch) -> None:
        """The step's tokens are known."""

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        """`hidden` is [n, d_model]. It may alias the model's own tensor: copy what you keep.

        The tensors of `batch` are on the same device as `hidden`.
        """

    def update_site(self, site: str, hidden: Tensor, batch: Batch) -> None:
        """As `update`, for a site of `source.named`. `hidden` is [n, *shape]."""

    def end_step(self, batch: Batch, complete: bool) -> None:
        """`complete` is False if the forward stopped before its last state."""

    def close(self) -> None:
        """The stream has ended."""
