"""A probe made of other probes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import pandas as pd
from numpy.typing import NDArray

from lenstap.instrument.forwarding import Forwarding
from lenstap.instrument.observer import Source, Tag
from lenstap.probes.probe import Piece, Probe, transient
from lenstap.probes.stacking import Places
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Arrays, Within, decode_json, encode_json


class Composite(Probe, Forwarding):
    """Keeps a part for each key, and merges, saves and restores them key by key."""

    _running: transient[Source | None] = transient(lambda _: None)

    def new_part(self, key: Tag) -> Probe:
        raise NotImplementedError

    def part(self, key: Tag) -> Probe:
        if key not in self.parts:
            self.parts[key] = self.new_part(key)
            if self._running is not None:
                self.parts[key].start(self._running)
            elif self._source is not None:
                self.parts[key]._adopt(self._source)
        return self.parts[key]

    def inner(self) -> Iterable[Probe]:
        return self.parts.values()

    def reset(self) -> None:
        super().reset()
        self.parts: dict[Tag, Probe] = {}

    def start(self, source: Source) -> None:
        super().start(source)
        self._running = source

    # These two are for observers of cost, and there may be thousands of parts to tell.
    def before_forward(self, step: int, watched: bool) -> None: ...

    def observing(self, active: bool) -> None: ...

    def close(self) -> None:
        self._running = None
        super().close()

    def arrays(self) -> Arrays:
        arrays = super().arrays() | {"keys": encode_json(list(self.parts))}
        for number, part in enumerate(self.parts.values()):
            arrays |= {f"part{number}.{name}": array for name, array in part.arrays().items()}
        return arrays

    def load_state_dict(self, arrays: Mapping[str, NDArray[Any]]) -> Self:
        super().load_state_dict(arrays)
        for number, key in enumerate(decode_json(arrays["keys"])):
            self.part(key).load_state_dict(Within(arrays, f"part{number}."))
        return self

    def leave_device(self) -> None:
        for part in self.parts.values():
            part.leave_device()

    @property
    def n_bytes(self) -> int:
        return sum(part.n_bytes for part in self.parts.values())

    def _adopt(self, source: Source) -> None:
        super()._adopt(source)
        for part in self.parts.values():
            part._adopt(source)

    def _pieces(self) -> Iterator[Piece]:
        for key, part in self.parts.items():
            yield from (((key, *path), place, totals) for path, place, totals in part._pieces())

    def _add(self, pieces: Iterable[Piece]) -> None:
        for (key, *path), place, totals in pieces:
            self.part(key)._add([(tuple(path), place, totals)])


class Together(Composite):
    """Named probes that share one float64 copy of each state. Read each with `part(name)`."""

    def __init__(self, probes: Mapping[str, Probe]) -> None:
        self._templates: dict[Tag, Probe] = {name: p.empty() for name, p in probes.items()}
        super().__init__(**probes)

    @property
    def takes_stacks(self) -> bool:
        return all(template.takes_stacks for template in self._templates.values())

    def new_part(self, key: Tag) -> Probe:
        return self._templates[key].empty()

    def named(self) -> dict[str, Probe]:
        return {str(name): self.part(name) for name in self._templates}

    def inner(self) -> Iterable[Probe]:
        return self.named().values()

    def observe(self, state: Places, tokens: Tokens) -> None:
        for part in self.inner():
            part.observe(state, tokens)

    def compute(self) -> pd.DataFrame:
        tables = [part.compute().assign(probe=name) for name, part in self.named().items()]
        return pd.concat(tables, ignore_index=True)
