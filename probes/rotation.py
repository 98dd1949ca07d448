"""Is a token's identity lost, or only turned? Maps from a state back to the token's embedding.

`RotationFit` sums the products that give the maps. `RotationTest` tries them on other texts.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.probes.formulas import z_scored
from lenstap.probes.probe import Probe, Row
from lenstap.probes.sampling import content_keys
from lenstap.probes.stacking import Place, Places
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals

#: Candidates that the corpus does not hold.
EXTRA_CANDIDATES = 5000
#: The ridge's penalty, beside a variance of 1 in each dimension.
RIDGE = 0.01
#: Candidates are looked up and scored this many at a time.
CANDIDATES_AT_ONCE = 512
_WAYS = ("unmapped", "rotated", "linear", "shuffled")


@dataclass(frozen=True, eq=False)
class Lexicon:
    """The tokens of a corpus, and their embeddings. Tensors are on the CPU."""

    #: From ids on any device to their rows of the embedding table.
    embed: Callable[[Tensor], Tensor]
    #: [vocabulary], how often each id occurs in the texts that are fitted.
    counts: Tensor
    #: The ids among which a token is sought.
    candidates: Tensor
    #: [d_model], the mean embedding of the tokens that are fitted.
    centre: Tensor

    @classmethod
    def of(
        cls, embed: Callable[[Tensor], Tensor], fitted: Tensor, tested: Tensor, seed: int
    ) -> Self:
        """From the count of each id in the fitted and in the tested texts."""
        order = torch.randperm(len(fitted), generator=torch.Generator().manual_seed(seed))
        present = (fitted + tested > 0)[order]
        candidates = torch.cat([order[present], order[~present][:EXTRA_CANDIDATES]])
        parts = fitted.nonzero()[:, 0].split(CANDIDATES_AT_ONCE)
        total = sum(fitted[ids].double() @ embed(ids).cpu().double() for ids in parts)
        return cls(embed, fitted, candidates, total / fitted.sum())

    def centred(self, ids: Tensor, device: torch.device) -> Tensor:
        return to_device(self.embed(ids), device).double() - to_device(self.centre, device)


class Maps(NamedTuple):
    """From one state, once it is z-scored with `mean` and `std`, to the centred embedding."""

    mean: Tensor
    std: Tensor
    #: [3, d_model, d_model] in float32: orthogonal, ridge, and ridge to shuffled tokens.
    matrices: Tensor
    n_fitted: int


class RotationFit(Probe):
    """Sums of products of states and embeddings, in float64."""

    def __init__(self, lexicon: Lexicon, seed: int) -> None:
        self._lexicon, self._seed = lexicon, seed
        super().__init__(seed=seed)

    def measure(self, tokens: Tokens) -> Totals:
        weight, device = _counted(tokens).double()[:, None], tokens.device
        states = tokens.vectors * weight
        # Drawn from all the fitted tokens: a shuffle within a batch would depend on the batch.
        ends = to_device(self._lexicon.counts.cumsum(0), device)
        drawn = torch.searchsorted(ends, content_keys(tokens, self._seed) % ends[-1], right=True)
        targets = [self._lexicon.centred(i, device) for i in (tokens.token_id.clamp(min=0), drawn)]
        columns = torch.cat([states, *targets], 1) * weight
        return {"n": weight.sum(), "sums": columns.sum(0), "products": states.T @ columns}

    def combine(self, mine: Totals, theirs: Totals) -> Totals:
        return {name: total.add_(theirs[name]) for name, total in mine.items()}

    def maps(self) -> dict[Place, Maps]:
        """For each state that had two finite tokens."""
        return {state: _solved(t) for state, t in self.totals().items() if t["n"] > 1}


class RotationTest(Probe):
    """The share of tokens that each map finds, by cosine, among the candidates."""

    columns = ("cosine", *_WAYS[:3], "unseen", "shuffled", "n", "n_unseen", "n_fitted")

    def __init__(self, lexicon: Lexicon, maps: dict[Place, Maps]) -> None:
        self._lexicon, self._maps = lexicon, maps
        super().__init__()

    def observe(self, state: Places, tokens: Tokens) -> None:
        if isinstance(state, tuple) or state not in self._maps:
            return
        maps, device, keep = self._maps[state], tokens.device, _counted(tokens)
        mean, std, matrices = (to_device(t, device) for t in (maps.mean, maps.std, maps.matrices))
        scored = z_scored(tokens.vectors, mean, std).float()
        guesses = torch.cat([scored[None], scored @ matrices])
        # A state that never varies guesses nothing.
        found = (self._nearest(guesses) == tokens.token_id) & guesses.any(-1) & keep
        unseen = keep & (to_device(self._lexicon.counts, device)[tokens.token_id] == 0)
        totals = {
            "cosine": (tokens.identity * keep).sum(),
            "found": found.sum(-1),
            "unseen": (found[_WAYS.index("linear")] & unseen).sum(),
            "n": keep.sum(),
            "n_unseen": unseen.sum(),
        }
        self._absorb(state, totals)

    def summarise(self, state: Place, totals: Totals) -> Iterator[Row]:
        if n := int(totals["n"]):
            yield dict(zip(_WAYS, totals["found"].double() / n, strict=True)) | {
                "cosine": totals["cosine"] / n,
                "unseen": totals["unseen"].double() / totals["n_unseen"],
                "n": n,
                "n_unseen": totals["n_unseen"],
                "n_fitted": self._maps[state].n_fitted,
            }

    def _nearest(self, guesses: Tensor) -> Tensor:
        best = guesses.new_full(guesses.shape[:-1], -torch.inf)
        nearest = torch.full_like(best, -1, dtype=torch.long)
        for ids in to_device(self._lexicon.candidates, guesses.device).split(CANDIDATES_AT_ONCE):
            unit = torch.nn.functional.normalize(self._lexicon.centred(ids, guesses.device))
            score, at = (guesses @ unit.float().T).max(-1)
            nearest, best = torch.where(score > best, ids[at], nearest), torch.maximum(score, best)
        return nearest


def _counted(tokens: Tokens) -> Tensor:
    """Position 0 is an attention sink, whose huge state would set the z-scores."""
    return tokens.keep & (tokens.position > 0) & (tokens.token_id >= 0)


def _solved(totals: Totals) -> Maps:
    n, width = totals["n"], len(totals["products"])
    means = totals["sums"] / n
    mean = means[:width]
    own, true, shuffled = (totals["products"] / n).addr_(mean, means, alpha=-1).split(width, 1)
    # A constant dimension is left with rounding error, which z-scoring would blow up.
    std = torch.where(own.diagonal() > 1e-12 * mean.square(), own.diagonal(), 0).sqrt()
    scale = torch.where(std > 0, 1 / std, 0)
    for block in (own, true, shuffled):
        block *= scale[:, None]
    matrices = torch.empty(3, width, width, dtype=torch.float32)
    left, singular, right = torch.linalg.svd(true)
    # Directions that no fitted token spans have no best image, so they get none.
    matrices[0] = left.mul_(singular > 1e-9 * singular[0]) @ right
    del left, right
    own.mul_(scale).diagonal().add_(RIDGE)
    factor = torch.linalg.cholesky(own)
    matrices[1], matrices[2] = (torch.cholesky_solve(block, factor) for block in (true, shuffled))
    return Maps(mean, std, matrices, int(n))
