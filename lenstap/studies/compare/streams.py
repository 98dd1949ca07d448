"""The states of two checkpoints on the same tokens, a batch at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from lenstap.core.errors import InputError
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.loading import load_model
from lenstap.instrument.model.provenance import fingerprint, make_manifest
from lenstap.instrument.model.running import evaluating
from lenstap.instrument.store.run import Run
from lenstap.instrument.text.encoding import encode, uses_bos
from lenstap.instrument.text.loading import local_tokenizer, tokenizer_for
from lenstap.instrument.text.stream import row_length, token_batches
from lenstap.readers.corpus import as_corpus

_LENGTH = 256
_TEXTS_CHECKED = 100
_RECAPTURE = "capture both on the same texts, with the same settings"
_BATCH_TOKENS = 2048
_RUN_BUFFER_BYTES = 32e6


class Paired(NamedTuple):
    #: [n, d_model] for each state that was asked for.
    a: Sequence[Tensor]
    b: Sequence[Tensor]
    token_id: Tensor
    position: Tensor


@dataclass(frozen=True, eq=False)
class Streams:
    #: Makes one pass over some states.
    read: Callable[[Sequence[int]], Iterator[Paired]]
    width: int
    n_ids: int
    #: The checkpoint that is not the base.
    other: Any
    #: Its fingerprint, or None where the weights are not at hand.
    weights: str | None = None


@dataclass(frozen=True)
class Rows:
    """How texts are cut into rows of tokens."""

    length: int | None = None
    max_tokens: int | None = None
    bos: bool | None = None


class LiveBase:
    """A model, run afresh beside each other checkpoint so that no state need be kept."""

    def __init__(self, model: Any, texts: Any, rows: Rows, tokenizer: Any) -> None:
        if texts is None:
            raise InputError("give texts, as a path or a list, on which to compare the models")
        self._texts = as_corpus(texts)
        self.anatomy = anatomy = Anatomy.of(load_model(model) if _is_name(model) else _built(model))
        self.tokenizer = tokenizer_for(anatomy, tokenizer)
        self.weights: str | None = fingerprint(anatomy)
        self.n_layers, self.states = anatomy.n_layers, range(anatomy.n_states)
        bos = uses_bos(self.tokenizer, rows.bos, not anatomy.causal)
        self._rows = Rows(row_length(anatomy, rows.length, _LENGTH), rows.max_tokens, bos)

    def against(self, other: Any) -> Streams:
        a = self.anatomy
        if _is_name(other):
            dtype = str(a.dtype).removeprefix("torch.")
            other = load_model(other, device=str(a.device), dtype=dtype)
        b = Anatomy.of(_built(other))
        _require_same_shape(a, b, a.name, b.name)
        self._require_same_tokens(b)
        return Streams(partial(self._read, b), a.d_model, a.vocab_size, b, fingerprint(b))

    def manifest(self) -> dict[str, Any]:
        return make_manifest(self.anatomy, self._texts.digest, **asdict(self._rows))

    def _read(self, other: Anatomy, states: Sequence[int]) -> Iterator[Paired]:
        options: dict[str, Any] = asdict(self._rows) | {"bidirectional": not self.anatomy.causal}
        options["batch_tokens"] = _BATCH_TOKENS
        for batch in token_batches(self._texts, self.tokenizer, **options):
            real = torch.ones_like(batch.token_ids) if batch.mask is None else batch.mask
            row, slot = real.nonzero().T
            both = []
            for anatomy in (self.anatomy, other):
                with evaluating(anatomy):
                    forward = partial(batch.run, anatomy)
                    found = read_sites(anatomy, states, forward, (row, slot), stop_early=True)
                both.append(list(found.values()))
            yield Paired(both[0], both[1], batch.token_ids[row, slot], slot)

    def _require_same_tokens(self, other: Anatomy) -> None:
        own = None if other.name == self.anatomy.name else local_tokenizer(other.name)
        for text in islice(self._texts, _TEXTS_CHECKED) if own is not None else ():
            if encode(own, text, bos=False) != encode(self.tokenizer, text, bos=False):
                raise InputError(
                    f"{other.name} splits the texts into other tokens than {self.anatomy.name} "
                    "does, so their states cannot be paired"
                )


class StoredBase:
    """A stored run, read beside others that hold the same tokens."""

    weights = None

    def __init__(self, run: Run, others: Iterable[Run], tokenizer: Any) -> None:
        self.states = list(run.stored_states)
        for each in (run, *others):
            if not len(each) or not each.stored_states:
                raise InputError(f"{each.path} holds no states")
            self.states = [state for state in self.states if state in each.stored_states]
            if not self.states:
                raise InputError(f"{each.path} shares no state with the runs before it")
        self._run, self.tokenizer = run, tokenizer or local_tokenizer(run.model)
        self.n_layers = run.n_layers

    def against(self, other: Run) -> Streams:
        run = self._run
        _require_same_shape(run, other, str(run.path), str(other.path))
        if len(run) != len(other):
            raise InputError(
                f"{run.path} holds {len(run):,} tokens and {other.path} {len(other):,}; "
                f"{_RECAPTURE}"
            )
        largest = max(int(ids["token_id"].max()) for _, ids in _batches(run, self.states[:1]))
        return Streams(partial(self._read, other), run.d_model, max(largest + 1, 1), other)

    def manifest(self) -> dict[str, Any]:
        run = self._run
        steps = run.steps.astype(int).to_numpy().tolist()
        return make_manifest(None, steps, model=run.model, n_layers=run.n_layers, run=run.path.name)

    def _read(self, other: Run, states: Sequence[int]) -> Iterator[Paired]:
        both = zip(_batches(self._run, states), _batches(other, states), strict=True)
        for (a, ours), (b, theirs) in both:
            token_id, position = ours["token_id"].long(), ours["position"]
            unlike = (token_id != theirs["token_id"]) | (position != theirs["position"])
            if unlike.any():
                raise InputError(
                    f"{self._run.path} and {other.path} hold different tokens, first in row "
                    f"{int(ours['index'][unlike][0])}; {_RECAPTURE}"
                )
            yield Paired([a[s] for s in states], [b[s] for s in states], token_id, position)


def _is_name(model: object) -> TypeGuard[str]:
    return isinstance(model, str | os.PathLike)


def _built(model: Any) -> Any:
    """A function that returns a model is called only now, so that one is held at a time."""
    return model() if callable(model) and not isinstance(model, nn.Module | Anatomy) else model


def _batches(run: Run, states: Sequence[int]) -> Iterable[tuple[Any, Any]]:
    """In order, and whole on every rank."""
    return run.batches(
        list(states),
        batch_size=_BATCH_TOKENS,
        shuffle=False,
        columns=["token_id", "position"],
        buffer_bytes=_RUN_BUFFER_BYTES,
        share=(0, 1),
    )


def _require_same_shape(a: Anatomy | Run, b: Anatomy | Run, name_a: str, name_b: str) -> None:
    if (a.n_layers, a.d_model) != (b.n_layers, b.d_model):
        raise InputError(
            f"{name_a} has {a.n_layers} blocks of width {a.d_model}, and {name_b} {b.n_layers} of "
            f"width {b.d_model}; lt.compare_models lines up models of different shapes"
        )
