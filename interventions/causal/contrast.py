"""The readout: a logit difference between tokens that tell the senses apart.

It must come from outside the model. Any difference between two groups of texts rides the residual
stream to the output, and tokens chosen from the model's own logits pick out just that difference.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from transformer_lens.utilities.statistics import derive_generator

from lenstap.core.devices import to_device
from lenstap.instrument.model.unembedding import Unembedding
from lenstap.interventions.causal.design import Design, members
from lenstap.interventions.causal.runs import WordRuns
from lenstap.interventions.engine.edits import Outputs

TOKENS_PER_SENSE = 20
#: How many of the tokens after the word count as its continuation.
CONTINUATION = 20
PERMUTATIONS = 499
# Rare tokens differ most in log-probability, and mean least.
_LIKELY = 2000
# Continuations with fewer distinct tokens than this are joined by the model's likely ones.
_SMALL_POOL = 100
# Among fewer tokens than this, too many permutations hit the contrast's own.
_FEWEST_TO_PERMUTE = 20
_RANDOM_OUTPUTS = 1000
# Copying in fewer independent sets than this cannot make an effect significant.
_FEWEST_TO_COPY = 4


@dataclass(frozen=True, eq=False)
class Contrast:
    """A pair's readout: the mean logit of the donor's tokens less that of the recipient's."""

    #: "given", "answers", "text" or "model".
    source: str
    #: [pool] token ids: the contrast's own, and those to which specificity hands their weights.
    pool: Tensor
    #: [contexts], whose tokens each context is scored by: its sense's, or its answer's.
    key: Tensor
    #: [replicates, folds, keys, k], into the pool and the most telling first. Padding weighs 0.
    tokens: Tensor
    weights: Tensor
    seed: int
    #: The model's head for the pool alone, and then for random outputs if the model has few.
    head: Unembedding | None
    #: Given tokens that were left out, since a model could raise them by copying the patched token.
    dropped: Sequence[int]
    #: Whether such tokens remain, since a label has no others.
    can_be_copied: bool

    @property
    def is_learned(self) -> bool:
        return self.source in ("text", "model")

    @property
    def n_outputs(self) -> int:
        return len(self.pool if self.head is None else self.head.weight)

    @property
    def can_permute(self) -> bool:
        return self.n_outputs >= _FEWEST_TO_PERMUTE

    def chosen(self, fold: int, key: int) -> list[int]:
        token_ids: list[int] = self.pool[self.tokens[0, fold, key]].tolist()
        return token_ids[: int(self.weights[0, fold, key].count_nonzero())]

    def signature(self) -> list[Any]:
        # Not the pool, whose last few tokens may differ between ranks by rounding.
        return [self.source, self.key.tolist(), self.pool[self.tokens].tolist(), self.can_permute]

    def logits(self, outputs: Outputs, whole: Tensor | None = None) -> Tensor:
        """[n, n_outputs], taken from the `whole` vocabulary's if those are at hand."""
        if self.head is not None and (whole is None or self.n_outputs > len(self.pool)):
            return self.head.logits(outputs.rows)
        whole = outputs.logits() if whole is None else whole
        return whole.index_select(1, to_device(self.pool, whole.device))

    def toward(self, logits: Tensor, fold: Tensor, to_key: Tensor, from_key: Tensor) -> Tensor:
        """[n, replicates]: one key's score minus another's, from [n, pool] logits on the CPU."""
        run = torch.arange(len(logits))[:, None]
        to, away = (
            (logits[run, self.tokens[:, fold, key]] * self.weights[:, fold, key]).sum(-1)
            for key in (to_key, from_key)
        )
        return (to - away).T

    def permuted(self, change: Tensor, fold: Tensor, to_key: Tensor, from_key: Tensor) -> Tensor:
        """[permutations]: the total readout of [n, pool] changes, with weights on other tokens."""
        n_keys = self.tokens.shape[2]
        ends = torch.cat([fold * n_keys + to_key, fold * n_keys + from_key])
        used, place = ends.unique(return_inverse=True)
        totals = torch.zeros(len(used), self.n_outputs, dtype=torch.float64)
        totals.index_add_(0, place, torch.cat([change, -change]).double())
        own = 0, used // n_keys, used % n_keys
        others = self._permutations[:, self.tokens[own]]
        return (totals[torch.arange(len(used))[:, None], others] * self.weights[own]).sum((1, 2))

    @cached_property
    def _permutations(self) -> Tensor:
        generator = derive_generator(self.seed, "specificity")
        size = self.n_outputs
        return torch.stack([torch.randperm(size, generator=generator) for _ in range(PERMUTATIONS)])


@dataclass(frozen=True)
class Clues:
    """What is known about a word's contexts from outside the model."""

    #: Each sense's tokens.
    given: Sequence[Sequence[int]] | None = None
    #: Each context's answer.
    answers: Sequence[int] | None = None
    #: Each context's next tokens, which the model never sees.
    continuations: Sequence[Sequence[int]] = ()


def choose_contrast(clues: Clues, runs: WordRuns, design: Design, seed: int) -> Contrast:
    """The first that is there of the user's tokens, the answers, the text and the model's own."""
    key, pool, patched, dropped = design.sense, None, _patched_and_read(runs), []
    if clues.given is not None:
        source, chosen = "given", _padded(clues.given)
        if _can_be_copied(chosen[key], patched, design):
            echoes = set(patched.tolist())
            others = [[token for token in own if token not in echoes] for own in clues.given]
            if all(others) and len(set(map(frozenset, others))) > 1:
                dropped = [token for own in clues.given for token in own if token in echoes]
                chosen = _padded(others)
    elif clues.answers is not None:
        answers, key = torch.tensor(clues.answers).unique(return_inverse=True)
        source, chosen = "answers", answers[:, None]
    elif (found := _from_text(_without(clues.continuations, patched), design)) is not None:
        source, (chosen, pool) = "text", found
    else:
        source, chosen = "model", _from_model(runs, design)
    copied = source in ("given", "answers") and _can_be_copied(chosen[key], patched, design)
    if pool is None or len(pool) < _SMALL_POOL:
        pool = torch.cat([_likely_tokens(runs), (chosen if pool is None else pool).flatten()])
    pool, real = pool[pool >= 0].unique(), (chosen >= 0).double()
    shape = *design.fitting.shape[:2], *chosen.shape[-2:]
    weights = (real / real.sum(-1, keepdim=True).clamp_min(1)).expand(shape)
    tokens = torch.searchsorted(pool, chosen.contiguous()).expand(shape)
    head = runs.outputs.head and _head_for(pool, runs.outputs.head, seed)
    return Contrast(source, pool, key, tokens, weights, seed, head, dropped, copied)


def _padded(lists: Sequence[Sequence[int]]) -> Tensor:
    width = max(map(len, lists))
    return torch.tensor([[*tokens, *[-1] * (width - len(tokens))] for tokens in lists])


def _head_for(pool: Tensor, head: Unembedding, seed: int) -> Unembedding:
    """A classifier has too few outputs to permute, so random ones of the same scale join them."""
    rows = to_device(pool, head.weight.device)
    weight, bias = head.weight[rows], None if head.bias is None else head.bias[rows]
    if len(pool) < _FEWEST_TO_PERMUTE:
        weight, generator = weight.float(), derive_generator(seed, "heads")
        # Only differences between classes are read, so what all their rows share does not count.
        scale = (weight.var(0) if len(pool) > 1 else weight.square()).mean().sqrt()
        drawn = torch.randn(_RANDOM_OUTPUTS, weight.shape[1], generator=generator)
        weight = torch.cat([weight, scale * to_device(drawn, weight.device)])
        bias = None if bias is None else torch.cat([bias, bias.new_zeros(_RANDOM_OUTPUTS)])
    return replace(head, weight=weight, bias=bias)


def _patched_and_read(runs: WordRuns) -> Tensor:
    """[contexts]: the patched token where the next one is predicted from it, and else -2."""
    predicts_next = runs.engine.anatomy.predicts == "next"
    places = zip(runs.prompts, runs.position.tolist(), strict=True)
    return torch.tensor(
        [p.token_ids[at] if predicts_next and at == len(p) - 1 else -2 for p, at in places]
    )


def _can_be_copied(tokens: Tensor, patched: Tensor, design: Design) -> bool:
    """Whether donors bring one of their own [contexts, k] readout tokens with their state.

    With tied embeddings, even an untrained model raises the logit of the token that it is given.
    """
    donor, is_own = design.donor, (tokens == patched[:, None]).any(1)
    brings = is_own[donor] & (patched[donor] != patched[design.recipient])
    return len(design.unit[donor[brings]].unique()) >= _FEWEST_TO_COPY


def _without(continuations: Sequence[Sequence[int]], patched: Tensor) -> Sequence[Sequence[int]]:
    """Without the patched tokens, unless that is the same one everywhere."""
    echoes = set(patched.tolist())
    if len(echoes) == 1:
        return continuations
    return [[token for token in following if token not in echoes] for following in continuations]


def _from_text(
    continuations: Sequence[Sequence[int]], design: Design
) -> tuple[Tensor, Tensor] | None:
    """The tokens that most often follow one sense and not the others, and all that follow any."""
    if not any(continuations):
        return None
    lengths = torch.tensor([len(following) for following in continuations])
    if ((members(design.sense, design.n_senses) @ (2.0 * (lengths > 0) - 1).double()) < 0).any():
        return None  # Most contexts of some sense end with the word.
    every = torch.tensor([token for following in continuations for token in following])
    pool, column = every.unique(return_inverse=True)
    follows = torch.zeros(len(lengths), len(pool), dtype=torch.float64)
    follows[torch.repeat_interleave(lengths), column] = 1
    chosen = []
    for member in members(design.fitting, design.n_senses):
        own, n_own = member @ follows, member.sum(-1, keepdim=True)
        other, n_other = (counts.sum(1, keepdim=True) - counts for counts in (own, n_own))
        favour = ((own + 0.5) / (n_own + 1)).log() - ((other + 0.5) / (n_other + 1)).log()
        favour, order = favour.where(own > 0, -torch.inf).sort(descending=True, stable=True)
        chosen.append(pool[order].where(favour.isfinite(), -1)[..., :TOKENS_PER_SENSE])
    as_sets = chosen[0].sort().values
    # A full stop after every word, say, gives each sense the same tokens.
    if (chosen[0][..., 0] < 0).any() or (as_sets == as_sets[:, :1]).flatten(1).all(1).any():
        return None
    return torch.stack(chosen), pool


def _from_model(runs: WordRuns, design: Design) -> Tensor:
    """The likely tokens that most favour each sense in the model's own logits."""
    # Contexts that every fit treats alike are summed once.
    labels, cell = design.fitting.flatten(0, 1).unique(dim=1, return_inverse=True)
    sums, counts = _log_probability_sums(runs, cell), cell.bincount().double()
    chosen = []
    for member in members(labels, design.n_senses):
        means = member @ sums / (member @ counts).clamp_min(1)[:, None]
        likely = means.amax(0).topk(min(_LIKELY, means.shape[1])).indices
        count = max(1, min(TOKENS_PER_SENSE, len(likely) // design.n_senses))
        chosen.append(likely[(means - means.mean(0))[:, likely].topk(count).indices])
    return torch.stack(chosen).view(*design.fitting.shape[:2], design.n_senses, -1)


def _likely_tokens(runs: WordRuns) -> Tensor:
    total = _log_probability_sums(runs, torch.zeros(len(runs.prompts), dtype=torch.long))[0]
    likely: Tensor = total.topk(min(_LIKELY, len(total))).indices
    return likely


def _log_probability_sums(runs: WordRuns, cell: Tensor) -> Tensor:
    """[cells, vocabulary]"""
    member, sums = one_hot(cell).double(), torch.zeros(())
    for rows in torch.arange(len(cell)).split(runs.engine.readout_rows):
        sums = sums + member[rows].T @ runs.outputs[rows].logits().log_softmax(-1).cpu().double()
    return sums
