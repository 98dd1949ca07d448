"""Any probe, kept apart by window of steps or by tag, or blind to attention sinks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError, require_choice, require_count, warn
from lenstap.core.result import Result
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.observer import Batch, Source, Tag
from lenstap.instrument.watch.selection import can_compact
from lenstap.probes.composite import Composite
from lenstap.probes.probe import Probe, transient
from lenstap.probes.stacking import Places
from lenstap.probes.tokens import Tokens

# A finished window that holds more than this is moved to the host, which waits for the device.
_KEPT_ON_DEVICE = 2**16

_Shares = dict[Tag, tuple[Batch, Tensor | None]]


class _Split(Composite):
    """Each part is an empty twin of one probe, which itself sees nothing."""

    def __init__(self, template: Probe, column: str | None, **settings: Any) -> None:
        if not isinstance(template, Probe):
            raise InputError(f"expected a probe, such as lt.Identity(); got {template!r}")
        if column in ("state", "site", *template.columns):
            raise InputError(f"{template!r} already has a column named {column!r}")
        self._template, self._column = template.empty(), column
        own = () if column is None else (column,)
        self.columns, self.key_columns = (*own, *template.columns), (*own, *template.key_columns)
        super().__init__(probe=self._template, **settings)

    @property
    def headline(self) -> str:
        return self._template.headline

    @property
    def takes_sites(self) -> bool:  # type: ignore[override]
        return self._template.takes_sites

    @property
    def takes_stacks(self) -> bool:
        return self._template.takes_stacks

    def new_part(self, key: Tag) -> Probe:
        return self._template.empty()

    def start(self, source: Source) -> None:
        # A probe that cannot read this source should say so before the loop, not inside it.
        self._template.empty().start(source)
        super().start(source)

    def compute(self) -> pd.DataFrame:
        tables = [self._labelled(self.parts[key].compute(), key) for key in self.sorted_keys()]
        filled = [table for table in tables if len(table)]
        if not filled:
            return self._labelled(self._template.compute(), "")
        return pd.concat(filled, ignore_index=True)

    def sorted_keys(self) -> list[Tag]:
        return sorted(self.parts, key=lambda key: (isinstance(key, str), key))

    def _labelled(self, table: pd.DataFrame, key: Tag) -> pd.DataFrame:
        if self._column is not None:
            table.insert(0, self._column, key)
        return table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WindowsResult(Result):
    kind = "windows"
    #: `step`, then the probe's own table.
    windows: pd.DataFrame


class Windowed(_Split):
    """A probe for each window of `steps` steps, to follow drift over training.

        drift = lt.Windowed(lt.Identity(), steps=100)

    `compute` adds `step`, the first step of the window. Memory grows by one probe per window,
    on the host.
    """

    _open: transient[Probe | None] = transient(lambda _: None)

    def __init__(self, probe: Probe, *, steps: int) -> None:
        require_count("steps", steps)
        self.steps = int(steps)
        super().__init__(probe, "step", steps=self.steps)

    def receivers(self, batch: Batch) -> Iterable[tuple[Probe, Batch]]:
        return [(self._window(batch), batch)]

    def observe(self, state: Places, tokens: Tokens) -> None:
        self._window(tokens.batch).observe(state, tokens)

    def result(self, *, value: str | None = None) -> WindowsResult:
        """For `lt.save`, which plots a column (by default the main one) by state and step."""
        value, table = value or self.headline, self.compute()
        require_choice("value", value, tuple(c for c in self.columns if c not in self.key_columns))
        if table.empty:
            raise InputError(f"{self.describe()} has measured nothing yet")
        about = {"model": self.source.name, "n_layers": self.source.n_layers, "steps": self.steps}
        plot = {"probe": self.describe(), "value": value, "keys": list(self.key_columns[1:])}
        manifest = make_manifest(None, None, **about, **plot)
        return WindowsResult(windows=table, manifest=manifest)

    def _window(self, batch: Batch) -> Probe:
        last, self._open = self._open, self.part(batch.step - batch.step % self.steps)
        if last is not None and last is not self._open and last.n_bytes > _KEPT_ON_DEVICE:
            last.leave_device()
        return self._open


class WithoutSinks(_Split):
    """A probe that never sees an attention sink."""

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe, None)

    @property
    def probe(self) -> Probe:
        return self.part("")

    def receivers(self, batch: Batch) -> Iterable[tuple[Probe, Batch]]:
        return [(self.probe, batch)]

    def observe(self, state: Places, tokens: Tokens) -> None:
        self.probe.observe(state, tokens.without_sinks())


class Grouped(_Split):
    """A probe for each value of a tag, which becomes a column.

        norms = lt.Grouped(lt.Norms(), by="sense")
        with lt.watch(model, norms) as watch:
            watch.tag(sense=["weight", "color"])
            model(tokens)

    Steps without the tag are passed over, and so are rows whose value is NaN.
    """

    #: The step's batch on each device that has had it, and its shares there.
    _divided: transient[dict[Batch, _Shares]] = transient(lambda _: {})

    def __init__(self, probe: Probe, *, by: str) -> None:
        if not isinstance(by, str):
            raise InputError(f"by must be the name of a tag; got {by!r}")
        self.by = by
        super().__init__(probe, by, by=by)

    def reset(self) -> None:
        super().reset()
        self._other_tags: set[str] | None = None

    def receivers(self, batch: Batch) -> Iterable[tuple[Probe, Batch]]:
        return [(self.part(value), share) for value, (share, _) in self._shares_of(batch).items()]

    def observe(self, state: Places, tokens: Tokens) -> None:
        for value, (batch, index) in self._shares_of(tokens.batch).items():
            hidden = tokens.hidden if index is None else tokens.hidden.index_select(-2, index)
            share = Tokens(hidden, batch)
            self.part(value).observe(state, share if tokens.has_sinks else share.without_sinks())

    def end_step(self, batch: Batch, complete: bool) -> None:
        super().end_step(batch, complete)
        self._divided = {}

    def compute(self) -> pd.DataFrame:
        self._warn_if_untagged()
        return super().compute()

    def _warn_if_untagged(self) -> None:
        if not self.parts and self._other_tags is not None:
            warn(
                f"no step had a tag named {self.by!r} (tags seen: {sorted(self._other_tags)}); "
                f"call watch.tag({self.by}=...) before the forward"
            )

    def _shares_of(self, batch: Batch) -> _Shares:
        if batch not in self._divided:
            kept = self._divided if self._in_step else {}
            self._divided = kept | {batch: self._divide(batch)}
        return self._divided[batch]

    def _divide(self, batch: Batch) -> _Shares:
        if self.by not in batch.tags:
            self._other_tags = {*(self._other_tags or ()), *batch.tags}
            return {}
        rows_of: dict[Tag, list[int]] = {}
        for row, value in enumerate(batch.tags[self.by]):
            if not pd.isna(value):
                rows_of.setdefault(value.item() if hasattr(value, "item") else value, []).append(
                    row
                )
        shares = {value: _share(batch, rows) for value, rows in rows_of.items()}
        return {value: share for value, share in shares.items() if len(share[0].row)}


def _share(batch: Batch, rows: list[int]) -> tuple[Batch, Tensor | None]:
    """The batch narrowed to some rows, and their tokens' index if the others were dropped."""
    if len(rows) == batch.n_rows:
        return batch, None
    device, chosen = batch.row.device, torch.tensor(rows, device="cpu")
    if batch.slots is not None:
        grid = chosen[:, None] * batch.slots + torch.arange(batch.slots, device="cpu")
        index = to_device(grid.flatten(), device)
    else:
        by_row = torch.zeros(batch.n_rows, dtype=torch.bool, device="cpu").index_fill(0, chosen, 1)
        wanted = to_device(by_row, device)[batch.row]
        if batch.keep is not None or not can_compact(device):
            return replace(batch, keep=wanted if batch.keep is None else wanted & batch.keep), None
        index = wanted.nonzero()[:, 0]
    per_token: dict[str, Any] = {
        name: value[index] for name, value in vars(batch).items() if isinstance(value, Tensor)
    }
    return replace(batch, slots=None, **per_token), index
