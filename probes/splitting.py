"""Any probe, kept apart by window of steps or by tag, or blind to attention sinks."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lenstap.core.errors import InputError, require_choice, require_count, warn
from lenstap.core.result import Result
from lenstap.instrument.model.provenance import make_manifest
from lenstap.instrument.observer import Batch, Source, Tag
from lenstap.instrument.watch.selection import can_compact, to_device
from lenstap.probes.composite import Composite
from lenstap.probes.probe import Probe
from lenstap.probes.tokens import Tokens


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

    `compute` adds `step`, the first step of the window. Memory grows by one probe per window.
    """

    def __init__(self, probe: Probe, *, steps: int) -> None:
        require_count("steps", steps)
        self.steps = int(steps)
        super().__init__(probe, "step", steps=self.steps)

    def observe(self, state: int, tokens: Tokens) -> None:
        self._window(tokens.batch).observe(state, tokens)

    def end_step(self, batch: Batch, complete: bool) -> None:
        self._window(batch).end_step(batch, complete)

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
        return self.part(batch.step - batch.step % self.steps)


class WithoutSinks(_Split):
    """A probe that never sees an attention sink."""

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe, None)

    @property
    def probe(self) -> Probe:
        return self.part("")

    def observe(self, state: int, tokens: Tokens) -> None:
        self.probe.observe(state, tokens.without_sinks())

    def end_step(self, batch: Batch, complete: bool) -> None:
        self.probe.end_step(batch, complete)


class Grouped(_Split):
    """A probe for each value of a tag, which becomes a column.

        norms = lt.Grouped(lt.Norms(), by="sense")
        with lt.watch(model, norms) as watch:
            watch.tag(sense=["weight", "color"])
            model(tokens)

    Steps without the tag are passed over, and so are rows whose value is NaN.
    """

    def __init__(self, probe: Probe, *, by: str) -> None:
        if not isinstance(by, str):
            raise InputError(f"by must be the name of a tag; got {by!r}")
        self.by = by
        super().__init__(probe, by, by=by)

    def reset(self) -> None:
        super().reset()
        self._batch: Batch | None = None
        self._shares: dict[Tag, tuple[Batch, Tensor | None]] = {}
        self._other_tags: set[str] | None = None

    def observe(self, state: int, tokens: Tokens) -> None:
        if tokens.batch is not self._batch:
            self._batch, self._shares = tokens.batch, self._divide(tokens.batch)
        for value, (batch, index) in self._shares.items():
            share = Tokens(tokens.hidden if index is None else tokens.hidden[index], batch)
            self.part(value).observe(state, share if tokens.has_sinks else share.without_sinks())

    def end_step(self, batch: Batch, complete: bool) -> None:
        for value, (share, _) in self._shares.items():
            self.part(value).end_step(share, complete)
        self._batch, self._shares = None, {}

    def compute(self) -> pd.DataFrame:
        self._warn_if_untagged()
        return super().compute()

    def _warn_if_untagged(self) -> None:
        if not self.parts and self._other_tags is not None:
            warn(
                f"no step had a tag named {self.by!r} (tags seen: {sorted(self._other_tags)}); "
                f"call watch.tag({self.by}=...) before the forward"
            )

    def _divide(self, batch: Batch) -> dict[Tag, tuple[Batch, Tensor | None]]:
        if self.by not in batch.tags:
            self._other_tags = {*(self._other_tags or ()), *batch.tags}
            return {}
        tags = batch.tags[self.by]
        numbers = {value: number for number, value in enumerate(dict.fromkeys(tags))}
        by_row = to_device(torch.tensor([numbers[value] for value in tags]), batch.row.device)
        shares = {
            value.item() if hasattr(value, "item") else value: _share(
                batch, by_row[batch.row] == number
            )
            for value, number in numbers.items()
            if not pd.isna(value)
        }
        return {value: share for value, share in shares.items() if len(share[0].row)}


def _share(batch: Batch, wanted: Tensor) -> tuple[Batch, Tensor | None]:
    """The batch narrowed to the wanted tokens, and their index if the others were dropped."""
    if batch.keep is not None or not can_compact(wanted.device):
        return replace(batch, keep=wanted if batch.keep is None else wanted & batch.keep), None
    index = wanted.nonzero()[:, 0]
    per_token: dict[str, Any] = {
        name: value[index] for name, value in vars(batch).items() if isinstance(value, Tensor)
    }
    return replace(batch, **per_token), index
