"""A probe made of other probes."""

from collections.abc import Mapping
from typing import Any, Self

import pandas as pd
from numpy.typing import NDArray

from lenstap.instrument.observer import Batch, Source, Tag
from lenstap.probes.probe import Arrays, Probe, decode_json, encode_json
from lenstap.probes.tokens import Tokens


class Composite(Probe):
    """Keeps a part for each key, and merges, saves and restores them key by key."""

    def new_part(self, key: Tag) -> Probe:
        raise NotImplementedError

    def part(self, key: Tag) -> Probe:
        if key not in self.parts:
            self.parts[key] = self.new_part(key)
            if self._running is not None:
                self.parts[key].start(self._running)
        return self.parts[key]

    def reset(self) -> None:
        super().reset()
        self.parts: dict[Tag, Probe] = {}

    def empty(self) -> Self:
        twin = super().empty()
        twin._running = None
        return twin

    _running: Source | None = None

    def start(self, source: Source) -> None:
        super().start(source)
        self._running = source
        for part in self.parts.values():
            part.start(source)

    def close(self) -> None:
        self._running = None
        for part in self.parts.values():
            part.close()
        super().close()

    def merge(self, other: Probe) -> Self:
        super().merge(other)
        if isinstance(other, Composite):
            for key, part in other.parts.items():
                self.part(key).merge(part)
        return self

    def state_dict(self) -> Arrays:
        arrays = super().state_dict() | {"keys": encode_json(list(self.parts))}
        for number, part in enumerate(self.parts.values()):
            arrays |= {f"part{number}.{name}": array for name, array in part.state_dict().items()}
        return arrays

    def load_state_dict(self, arrays: Mapping[str, NDArray[Any]]) -> Self:
        super().load_state_dict(arrays)
        by_part: dict[str, Arrays] = {}
        for name in arrays:
            prefix, _, rest = name.partition(".")
            by_part.setdefault(prefix, {})[rest] = arrays[name]
        for number, key in enumerate(decode_json(arrays["keys"])):
            self.part(key).load_state_dict(by_part[f"part{number}"])
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_running": None}


class Together(Composite):
    """Named probes that share one float64 copy of each state. Read each with `part(name)`."""

    def __init__(self, probes: Mapping[str, Probe]) -> None:
        self._templates: dict[Tag, Probe] = {name: p.empty() for name, p in probes.items()}
        super().__init__(**probes)

    def new_part(self, key: Tag) -> Probe:
        return self._templates[key].empty()

    def start(self, source: Source) -> None:
        for name in self._templates:
            self.part(name)
        super().start(source)

    def observe(self, state: int, tokens: Tokens) -> None:
        for part in self.parts.values():
            part.observe(state, tokens)

    def end_step(self, batch: Batch, complete: bool) -> None:
        for part in self.parts.values():
            part.end_step(batch, complete)

    @property
    def first_state_not_finite(self) -> int | None:
        """Known once the probe is closed."""
        return self._not_finite.first_state

    def compute(self) -> pd.DataFrame:
        tables = [self.part(name).compute().assign(probe=name) for name in self._templates]
        return pd.concat(tables, ignore_index=True)
