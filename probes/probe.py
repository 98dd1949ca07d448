"""The life cycle that every probe shares: update, merge, compute."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lenstap.core import ranks
from lenstap.core.errors import InputError, warn
from lenstap.instrument.model.running import cpu_by_default
from lenstap.instrument.observer import Batch, Observer, Source, Tag
from lenstap.instrument.watch.selection import can_compact
from lenstap.probes import totals as ledger
from lenstap.probes.stacking import Place, Places, Stacker, in_order, places_of
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Arrays, Totals

Row = dict[str, Any]
#: The keys that lead to a part of a probe, then a place and its totals there.
Piece = tuple[tuple[Tag, ...], Place, Totals]
T = TypeVar("T")

STATE_VERSION = 1


class transient(cached_property[T]):
    """An attribute that is made on first use, and left out of pickles and empty twins."""


class NotFinite:
    """Counts the tokens left out for NaN or infinity, on the device so that no step waits."""

    def __init__(self) -> None:
        self._counts: dict[Places, Tensor] = {}

    def add(self, places: Places, count: Tensor) -> None:
        if places in self._counts:
            count = count + self._counts[places].to(count.device)
        self._counts[places] = count

    def report(self) -> None:
        counts, self._counts, found = self._counts, {}, Counter[Place]()
        for places, count in counts.items():
            found += Counter(dict(zip(places_of(places), count.reshape(-1).tolist(), strict=True)))
        if found:
            place = in_order(found)[0]
            first = place if isinstance(place, str) else f"state {place}"
            warn(
                f"probes left out tokens whose state held NaN or infinity, first at {first} "
                f"and at most {max(found.values()):,} at one state. In half "
                "precision, the usual cause is overflow"
            )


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
    #: Whether it also measures named sites, with a token's heads joined into one vector.
    takes_sites = False
    #: On a GPU, it reduces as many states together as fit in this. Larger ones would gain nothing.
    working_bytes = 2**28
    #: The working memory that each number of a state needs.
    bytes_per_number: ClassVar[int] = 48
    #: Totals that the states of a stack have in common.
    _shared: ClassVar[tuple[str, ...]] = ()
    _stackable = False
    #: Whether another rank of a tensor-parallel group counts the same tokens.
    _is_copy = False

    _not_finite: transient[NotFinite] = transient(lambda _: NotFinite())
    _stacker: transient[Stacker] = transient(lambda _: Stacker(()))
    _in_step: transient[bool] = transient(lambda _: False)

    def __init_subclass__(cls, stackable: bool = False) -> None:
        """Mark a class that takes several states at once. Subclasses do not inherit the mark."""
        super().__init_subclass__()
        cls._stackable = stackable

    def __init__(self, **settings: Any) -> None:
        """Probes merge only if their `settings`, which are plain JSON values, are equal."""
        self._settings = settings
        self._source: Source | None = None
        self.reset()

    def measure(self, tokens: Tokens) -> Totals:
        """New tensors that sum up one state of one step."""
        raise NotImplementedError

    def combine(self, mine: Totals, theirs: Totals) -> Totals:
        """The totals of two streams. May reuse `mine`, and leaves `theirs` alone."""
        return {name: total + theirs[name] for name, total in mine.items()}

    def summarise(self, state: Place, totals: Totals) -> Iterable[Row]:
        """The rows of one state, from totals on the CPU."""
        raise NotImplementedError

    def start(self, source: Source) -> None:
        if not source.states and not (self.takes_sites and any(s.width for s in source.named)):
            measures = "no attention pattern" if self.takes_sites else "numbered states only"
            raise InputError(f"{self.describe()} measures {measures}; add states= to the watch")
        self._adopt(source)
        self._is_copy = source.share.is_copy
        self._stacker = Stacker(source.states)
        super().start(source)

    def begin_step(self, batch: Batch) -> None:
        self._in_step = True
        super().begin_step(batch)

    def update(self, state: int, hidden: Tensor, batch: Batch) -> None:
        if can_compact(hidden.device) or not (self._in_step and self.takes_stacks):
            self._reduce([(state, hidden, batch)])
        elif len(hidden):
            size = self.working_bytes // (self.bytes_per_number * hidden.numel())
            self._reduce(self._stacker.add(state, hidden, batch, size))

    def update_site(self, site: str, hidden: Tensor, batch: Batch) -> None:
        if self.takes_sites and any(s.name == site and s.width for s in self.source.named):
            self._reduce([(site, hidden.flatten(1), batch)])

    def end_step(self, batch: Batch, complete: bool) -> None:
        self._in_step = False
        self._reduce(self._stacker.rest())
        super().end_step(batch, complete)

    def close(self) -> None:
        super().close()
        self._not_finite.report()

    def observe(self, state: Places, tokens: Tokens) -> None:
        """`update`, on tokens that several probes may share."""
        self._absorb(state, self.measure(tokens))

    @cpu_by_default()
    def compute(self) -> pd.DataFrame:
        """A table of the stream so far. The probe can go on afterwards."""
        return self._table(
            (place, row)
            for place, totals in self.totals().items()
            for row in self.summarise(place, totals)
        )

    def merge(self, other: "Probe") -> Self:
        """Add another probe's stream to this one's. The other is left as it was."""
        self._require_same(other.describe(), "merge")
        if other._source is not None:
            self._adopt(other._source)
        self._add(other._pieces())
        return self

    def merged_across_ranks(self) -> Self:
        """A new probe that holds every rank's stream. Every rank must call this."""
        whole, pieces = self.empty(), [] if self._is_copy else list(self._pieces())
        for description, source in ranks.gather((self.describe(), self._source)):
            whole._require_same(description, "merge")
            if source is not None:
                whole._adopt(source)
        whole._add(ranks.stream(pieces, sum(ledger.bytes_of(piece[2]) for piece in pieces)))
        return whole

    def hand_to_first_rank(self) -> None:
        """Add each rank's stream to the first's, and forget it here. Every rank must call this."""
        pieces = list(self._pieces()) if ranks.rank() and not self._is_copy else []
        sources = [source for source in ranks.gather(self._source) if source is not None]
        if sources:
            self._adopt(sources[0])
        for piece in ranks.stream(pieces, sum(ledger.bytes_of(piece[2]) for piece in pieces)):
            self._add([] if ranks.rank() else [piece])
        if ranks.rank():
            self.reset()

    def reset(self) -> None:
        """Forget the stream."""
        self._totals: dict[Places, Totals] = {}

    def empty(self) -> Self:
        """A probe with the same settings that has seen nothing."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self._lasting(), _source=None, _is_copy=False)
        twin.reset()
        return twin

    def state_dict(self) -> Arrays:
        """Numeric arrays, fit for `numpy.savez` or HDF5: restoring them runs no stored code."""
        return {name: array.copy() for name, array in self.arrays().items()}

    def arrays(self) -> Arrays:
        """As `state_dict`, but no copy: the next step changes them."""
        source = self._source
        model = source and [source.name, source.n_layers, source.d_model, source.states]
        header = {"version": STATE_VERSION, "probe": self.describe(), "source": model}
        return {"header": ledger.encode_json(header)} | ledger.to_arrays(self.totals())

    def load_state_dict(self, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Replace the stream so far with a saved one."""
        header = ledger.decode_json(arrays["header"]) if "header" in arrays else {}
        if header.get("version") != STATE_VERSION:
            raise InputError(
                f"expected a probe's state of version {STATE_VERSION}; got {header.get('version')}"
            )
        self._require_same(header["probe"], "restore")
        if header["source"] is not None:
            name, n_layers, d_model, states = header["source"]
            self._adopt(Source(name, n_layers, d_model, tuple(states)))
        self.reset()
        self._totals.update(ledger.from_arrays(arrays).items())
        return self

    def describe(self) -> str:
        """The class and its settings, as text."""
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        return f"{type(self).__name__}({settings})"

    def totals(self) -> dict[Place, Totals]:
        """By state and then by named site, on the CPU. For reading only."""
        self.leave_device()
        order = in_order(place for place in self._totals if not isinstance(place, tuple))
        return {place: self._totals[place] for place in order}

    def leave_device(self) -> None:
        """Move the totals to the CPU. The probe can go on afterwards."""
        for places in list(self._totals):
            if isinstance(places, tuple):
                self._unstack(places)
            else:
                self._totals[places] = ledger.moved(self._totals[places], "cpu")

    @property
    def n_bytes(self) -> int:
        """The memory that the totals hold."""
        return sum(map(ledger.bytes_of, self._totals.values()))

    @property
    def takes_stacks(self) -> bool:
        return self._stackable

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
        return self._lasting() | {"_totals": self.totals()}

    def _lasting(self) -> dict[str, Any]:
        declared = {name: getattr(type(self), name, None) for name in vars(self)}
        return {n: v for n, v in vars(self).items() if not isinstance(declared[n], transient)}

    def _reduce(self, ready: Iterable[tuple[Places, Tensor, Batch]]) -> None:
        # A loop may enter and leave inference mode, and only inside it can any total be changed.
        with torch.inference_mode():
            for places, hidden, batch in ready:
                if hidden.numel():
                    tokens = Tokens(hidden, batch)
                    self.observe(places, tokens)
                    if (count := tokens.n_not_finite) is not None:
                        self._not_finite.add(places, count)

    def _table(self, rows: Iterable[tuple[Place, Row]], *columns: str) -> pd.DataFrame:
        """The rows as a table with `state` and `site`. A named site has an empty `state`."""
        records = [
            (
                {"site": place}
                if isinstance(place, str)
                else {"state": place, "site": self.source.sites[place]}
            )
            | {name: v.item() if isinstance(v, Tensor) else v for name, v in row.items()}
            for place, row in rows
        ]
        table = pd.DataFrame(records, columns=["state", "site", *(columns or self.columns)])
        return table.astype({"state": "Int64"}) if table["state"].isna().any() else table

    def _held(self, places: Places, device: torch.device) -> Totals:
        """The totals of these places so far, on that device; empty if there are none."""
        if places not in self._totals:
            # The states are stacked otherwise from now on. Two sets of tables might not fit.
            for other in list(self._totals):
                if isinstance(other, tuple) and set(other) & set(places_of(places)):
                    self._unstack(other)
        return ledger.moved(self._totals.get(places, {}), device)

    def _absorb(self, places: Places, new: Totals) -> None:
        held = self._held(places, next(iter(new.values())).device)
        self._totals[places] = self.combine(held, new) if held else new

    def _unstack(self, states: tuple[int, ...]) -> None:
        """Add a stack's totals to those of its single states, on the CPU."""
        stacked = self._totals.pop(states)
        with torch.inference_mode():
            for row, state in enumerate(states):
                own = {n: t if n in self._shared else t[row] for n, t in stacked.items()}
                self._absorb(state, {n: t.to("cpu", copy=True) for n, t in own.items()})

    def _pieces(self) -> Iterator[Piece]:
        return (((), place, totals) for place, totals in self.totals().items())

    def _add(self, pieces: Iterable[Piece]) -> None:
        with torch.inference_mode():
            for _, place, theirs in pieces:
                is_new = place not in self._totals
                self._absorb(place, {n: t.clone() for n, t in theirs.items()} if is_new else theirs)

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
