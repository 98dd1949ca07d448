"""Two checkpoints as sources of states, with the checks that they see the same tokens."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.loading import load_model
from lenstap.instrument.text.loading import local_tokenizer
from lenstap.studies.sources import LiveSource, StoredSource, TokenStates

_TOKENS_CHECKED = 8192
_RECAPTURE = "capture both on the same texts, with the same settings"
#: The settings of a capture that leave tokens out, and all that decide what a kept token saw.
_CHOOSING = ("keep", "positions", "token_ids")
_DECIDING = ("corpus", "tokenizer", "bos", "length", "concatenate", *_CHOOSING)


def loaded(model: Any, like: Anatomy | None = None) -> Anatomy:
    """A name is loaded, and a function called, only now, so that one model is held at a time."""
    if isinstance(model, str | os.PathLike):
        dtype = like and str(like.dtype).removeprefix("torch.")
        how: dict[str, Any] = {"device": str(like.device), "dtype": dtype} if like else {}
        model = load_model(os.fspath(model), **how)
    elif callable(model) and not isinstance(model, nn.Module | Anatomy):
        model = model()
    return Anatomy.of(model)


def live_partner(base: LiveSource, model: Any) -> LiveSource:
    other = replace(base, anatomy=loaded(model, like=base.anatomy))
    _require_same_shape(base, other)
    if other.anatomy.causal != base.anatomy.causal:
        raise InputError(f"only one of {base.name} and {other.name} reads in both directions")
    own = None if other.name == base.name else local_tokenizer(other.name)
    if own is not None and not isinstance(next(iter(base.texts)), tuple):
        sides = (base, replace(other, tokenizer=own))
        a, b = (
            [batch.token_ids.tolist() for batch in side.batches(max_tokens=_TOKENS_CHECKED)]
            for side in sides
        )
        if a != b:
            raise InputError(
                f"{other.name} splits the texts into other tokens than {base.name} does, so their "
                "states cannot be paired"
            )
    return other


def check_runs(base: StoredSource, other: StoredSource) -> Iterator[str]:
    """Refuse runs that cannot be of the same texts, and yield a caveat where none can tell."""
    _require_same_shape(base, other)
    if base.n_tokens != other.n_tokens:
        raise InputError(
            f"{base.name} holds {base.n_tokens:,} tokens and {other.name} {other.n_tokens:,}; "
            f"{_RECAPTURE}"
        )
    ours, theirs = base.run.recipe, other.run.recipe
    if "corpus" not in ours or "corpus" not in theirs:
        if (base.run.steps.n_tokens <= base.run.steps.n_rows).all():
            caveat = (
                f"{base.name} holds one token of each text, so it could not be checked that "
                f"{other.name} is of the same texts."
            )
            warn(caveat)
            yield caveat
    # Where every token is kept, comparing the tokens settles it.
    elif any(recipe.get(key) is not None for recipe in (ours, theirs) for key in _CHOOSING) and (
        unlike := [key for key in _DECIDING if ours.get(key) != theirs.get(key)]
    ):
        raise InputError(f"{base.name} and {other.name} differ in {unlike[0]}; {_RECAPTURE}")


def side_by_side(
    base: LiveSource | StoredSource, other: LiveSource | StoredSource, states: Sequence[int]
) -> Iterator[tuple[TokenStates, TokenStates]]:
    done = 0
    for a, b in zip(base.read(states), other.read(states), strict=True):
        unlike = (a.token_id != b.token_id) | (a.position != b.position)
        if unlike.any():
            raise InputError(
                f"{base.name} and {other.name} hold different tokens, first in row "
                f"{done + int(unlike.nonzero()[0])}; {_RECAPTURE}"
            )
        done += len(unlike)
        yield a, b


def _require_same_shape(a: LiveSource | StoredSource, b: LiveSource | StoredSource) -> None:
    if (a.n_layers, a.d_model) != (b.n_layers, b.d_model):
        raise InputError(
            f"{a.name} has {a.n_layers} blocks of width {a.d_model}, and {b.name} {b.n_layers} of "
            f"width {b.d_model}; lt.compare_models lines up models of different shapes"
        )
