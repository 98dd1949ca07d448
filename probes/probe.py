"""The life cycle that every probe shares: update, merge, compute."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lenstap.core import ranks
from lenstap.core.errors import InputError
from lenstap.instrument.observer import Batch, Observer, Source
from lenstap.probes.not_finite import NotFinite
from lenstap.probes.tokens import Tokens

Totals = dict[str, Tensor]
Row = dict[str, Any]
Arrays = dict[str, NDArray[Any]]

STATE_VERSION = 1


class Probe(Observer):
    """A measure of a stream of states, whose own state does not grow with the stream.

    A probe of your own needs three things, and then merges, resumes and runs on any device:

        class MeanNorm(lt.Probe):
            columns = ("norm",)

            def measure(self, tokens):
                return {"n": tokens.keep.sum(), "sum": (tokens.norm * tokens.keep).sum()}

            def summarise(self, state, totals):
                yield {"norm": totals["sum"] / totals["n"]}
    """

    #: What `compute` gives after `state` and `site`.
    columns: tuple[str, ...] = ()
    #: The columns that tell apart the rows of one state.
    key_columns: tuple[str, ...] = ()

    def __init__(self, **settings: Any) -> None:
        """Probes merge only if their `settings`, which are plain JSON values, are equal."""
        self._settings = settings
        self._source: Source | None = None
        self._not_finite = NotFinite()
        self.reset()

    def measure(self, tokens: Tokens) -> Totals:
        """New tensors that sum up one state of one step."""
        raise NotImplementedError

    def combine(self, mine: Totals, theirs: Totals) -> Totals:
        """The totals of two streams. May reuse `mine`, and leaves `theirs` alone."""
        return {name: total + theirs[name] for name, total in mine.items()}

    def summarise(self, state: int, totals: Totals) -> Iterable[Row]:
        """The rows of one state, from totals on the CPU."""
        raise NotImplementedError

    def start(self, source: Source) -> None:
        self._adopt(source)

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        # A loop may enter and leave inference mode, and only inside it can any total be changed.
        with torch.inference_mode():
            if len(hidden):
                tokens = Tokens(hidden, batch)
                self.observe(state, tokens)
                if (count := tokens.n_not_finite) is not None:
                    self._not_finite.add(state, count)

    def close(self) -> None:
        self._not_finite.report()

    def observe(self, state: int, tokens: Tokens) -> None:
        """`update`, on tokens that several probes may share."""
        self._absorb(state, self.measure(tokens))

    def compute(self) -> pd.DataFrame:
        """A table of the stream so far. The probe can go on afterwards."""
        rows = [
            {"state": state, "site": self.source.sites[state]}
            | {name: v.item() if isinstance(v, Tensor) else v for name, v in row.items()}
            for state, totals in self.totals().items()
            for row in self.summarise(state, totals)
        ]
        return pd.DataFrame(rows, columns=["state", "site", *self.columns])

    def merge(self, other: "Probe") -> Self:
        """Add another probe's stream to this one's. The other is left as it was."""
        self._require_same(other.describe(), "merge")
        if other._source is not None:
            self._adopt(other._source)
        with torch.inference_mode():
            for state, theirs in other._totals.items():
                self._absorb(state, {name: total.clone() for name, total in theirs.items()})
        return self

    def merged_across_ranks(self) -> Self:
        """A new probe that holds every rank's stream. Every rank must call this."""
        whole = self.empty()
        for arrays in ranks.gather(self.state_dict()):
            whole.merge(self.empty().load_state_dict(arrays))
        return whole

    def reset(self) -> None:
        """Forget the stream."""
        self._totals: dict[int, Totals] = {}

    def empty(self) -> Self:
        """A probe with the same settings that has seen nothing."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _source=None, _not_finite=NotFinite())
        twin.reset()
        return twin

    def state_dict(self) -> Arrays:
        """Numeric arrays, fit for `numpy.savez` or HDF5: restoring them runs no stored code."""
        source = self._source
        model = source and [source.name, source.n_layers, source.d_model, source.states]
        header = {"version": STATE_VERSION, "probe": self.describe(), "source": model}
        return {"header": encode_json(header)} | {
            f"{state}.{name}": total.numpy().copy()
            for state, totals in self.totals().items()
            for name, total in totals.items()
        }

    def load_state_dict(self, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Replace the stream so far with a saved one."""
        header = decode_json(arrays["header"]) if "header" in arrays else {}
        if header.get("version") != STATE_VERSION:
            raise InputError(
                f"expected a probe's state of version {STATE_VERSION}; got {header.get('version')}"
            )
        self._require_same(header["probe"], "restore")
        if header["source"] is not None:
            name, n_layers, d_model, states = header["source"]
            self._adopt(Source(name, n_layers, d_model, tuple(states)))
        self.reset()
        for key in arrays:
            state, _, name = key.partition(".")
            if state.isdigit():
                self._totals.setdefault(int(state), {})[name] = torch.tensor(arrays[key])
        return self

    def describe(self) -> str:
        """The class and its settings, as text."""
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        return f"{type(self).__name__}({settings})"

    def totals(self) -> dict[int, Totals]:
        """By state, on the CPU. For reading only."""
        return {state: moved(self._totals[state], "cpu") for state in sorted(self._totals)}

    @property
    def headline(self) -> str:
        """The column that a plot or a log shows."""
        return next(name for name in self.columns if name not in self.key_columns)

    @property
    def source(self) -> Source:
        if self._source is None:
            raise InputError(f"{self.describe()} has not been started: pass it to lt.watch")
        return self._source

    def __repr__(self) -> str:
        return self.describe()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_totals": self.totals(), "_not_finite": NotFinite()}

    def _absorb(self, state: int, new: Totals) -> None:
        if state in self._totals:
            device = next(iter(new.values())).device
            new = self.combine(moved(self._totals[state], device), new)
        self._totals[state] = new

    def _adopt(self, source: Source) -> None:
        known = self._source or source
        if (known.n_layers, known.d_model) != (source.n_layers, source.d_model):
            raise InputError(
                f"{self.describe()} holds states of {known.name} ({known.n_layers} blocks, width "
                f"{known.d_model}) and cannot add {source.name} ({source.n_layers} blocks, width "
                f"{source.d_model})"
            )
        # Holding the model would keep it alive, and put it in every pickle.
        self._source = replace(source, anatomy=None, head=None)

    def _require_same(self, other: str, verb: str) -> None:
        if other != self.describe():
            raise InputError(f"cannot {verb} {other} into {self.describe()}")


def moved(totals: Totals, device: torch.device | str) -> Totals:
    """On another device. Only a move to the CPU waits."""
    to_cpu = torch.device(device).type == "cpu"
    return {name: total.to(device, non_blocking=not to_cpu) for name, total in totals.items()}


def encode_json(value: object) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(value).encode(), dtype=np.uint8).copy()


def decode_json(array: NDArray[Any]) -> Any:
    return json.loads(np.asarray(array).tobytes())
