"""Which shards a folder holds, and what is in each: from the ranks' ledgers, or else from it."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import h5py
import numpy as np

from lenstap.core.errors import InputError, LenstapError
from lenstap.instrument.store.array_file import (
    ArrayFile,
    Header,
    reading,
    whole,
    write_arrays,
)
from lenstap.instrument.store.format import (
    DESCRIPTION_FILE,
    INDEX_FILE,
    Array,
    DamagedRunError,
    Description,
    Span,
    Spec,
    rows_per_step,
    specs_from_json,
    specs_to_json,
)

# A writer may merge shards between a listing and the reading of them.
_ATTEMPTS = 100
_GAP_NAMED_IN_FULL = 16
_layout_from_json = lru_cache(maxsize=16)(specs_from_json)


@dataclass(eq=False)
class Shard:
    name: str
    steps: Array
    #: Its arrays, each with no rows. Shards of one layout share the dict.
    layout: dict[str, Spec]
    digest: int
    #: Kept from the last time that it was open.
    header: Header | None = None

    @classmethod
    def of(cls, name: str, steps: Array, header: Header) -> "Shard":
        own = [s.with_rows(0) for n, s in sorted(header.specs.items()) if not n.startswith("head/")]
        return cls(name, steps, _layout_from_json(specs_to_json(own)), header.digest, header)

    @classmethod
    def read(cls, path: Path, description: Description) -> "Shard":
        with ArrayFile(path) as file:
            require_member(file, description)
            if "steps" not in file.specs:
                raise DamagedRunError(f"{path} holds no steps")
            return cls.of(path.name, file.read("steps"), file.header)

    @cached_property
    def span(self) -> Span:
        span = Span.parse(self.name)
        assert span is not None, "a packed run has no span"
        return span

    def spec(self, name: str) -> Spec:
        return self.layout[name].with_rows(rows_per_step(self.steps, name).sum())

    @cached_property
    def nbytes(self) -> int:
        return sum(self.spec(name).nbytes for name in self.layout)


def require_member(file: ArrayFile, description: Description) -> None:
    if (file.description.id, file.description.version) != (description.id, description.version):
        raise DamagedRunError(f"{file.path} belongs to another run")
    if differences := file.description.differences(description):
        raise DamagedRunError(f"{file.path} disagrees with the run: {differences[0]}")


def list_folder(folder: Path) -> list[str]:
    with reading(folder, "its files"):
        return os.listdir(folder)  # noqa: PTH208 (a Path for each of 20,000 names is slow)


def spans_of(names: Iterable[str]) -> list[Span]:
    """In order, without those that a merged shard has taken in."""
    spans: list[Span] = []
    for span in sorted(filter(None, map(Span.parse, names)), key=lambda s: (*s[:2], -s.last)):
        if not spans or not spans[-1].covers(span):
            spans.append(span)
    return spans


def read_description(folder: Path) -> Description | None:
    """From run.json or, should that be lost, from a shard. None if the folder holds no run."""
    path = folder / DESCRIPTION_FILE
    with suppress(DamagedRunError), reading(path, "it"):
        return Description.from_json(path.read_bytes(), path)
    with suppress(DamagedRunError):
        for span in spans_of(list_folder(folder)):
            with suppress(DamagedRunError), ArrayFile(folder / span.name) as file:
                return file.description
    return None


def check_destination(folder: Path) -> Description | None:
    """The run that is already there, if any. Anything else is refused."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; a run needs a folder of its own")
    others = sorted(name for name in list_folder(folder) if not name.startswith("."))
    # In this order, since another rank may be beginning the run.
    if (description := read_description(folder)) is None and others:
        raise InputError(
            f"{folder} holds other files ({', '.join(others[:3])}) and no run; choose a new folder"
        )
    return description


def ledger_name(rank: int) -> str:
    return f"ledger-{rank:03d}.h5"


def ledgers_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith("ledger-") and name.endswith(".h5")]


def write_ledger(folder: Path, description: Description, shards: Sequence[Shard]) -> None:
    """For one rank's shards."""
    layouts = {id(shard.layout): shard.layout for shard in shards}
    numbers = {key: number for number, key in enumerate(layouts)}
    listing = {
        "layouts": [specs_to_json(layout.values()) for layout in layouts.values()],
        "shards": [[s.name, len(s.steps), numbers[id(s.layout)], s.digest] for s in shards],
    }
    arrays = {
        "steps": np.concatenate([shard.steps for shard in shards]),
        "shards": np.frombuffer(json.dumps(listing).encode(), np.uint8),
    }
    path = folder / ledger_name(shards[0].span.rank)
    write_arrays(path, description, whole(arrays), replace=True)


def read_ledger(path: Path, description: Description) -> dict[str, Shard]:
    """Nothing if it is damaged or another run's, since the shards can say it all again."""
    shards, start = {}, 0
    with suppress(DamagedRunError), ArrayFile(path) as file, reading(path, "its list"):
        require_member(file, description)
        steps, listing = file.read("steps"), json.loads(file.read("shards").tobytes())
        for name, n_steps, number, digest in listing["shards"]:
            layout = _layout_from_json(listing["layouts"][number])
            shards[name] = Shard(name, steps[start : start + n_steps], layout, digest)
            start += n_steps
    return shards


def indexed_shards(folder: Path, description: Description) -> list[str] | None:
    """The shards that index.h5 was built from, or None if it is not this run's, or is damaged."""
    path = folder / INDEX_FILE
    with (
        suppress(DamagedRunError),
        reading(path, "it"),
        path.open("rb", buffering=0) as file,
        h5py.File(file, "r") as index,
    ):
        if Description.from_json(index.attrs["description"], path).id == description.id:
            return [name.decode() for name in index["shards"][()]]
    return None


def survey(
    folder: Path, description: Description, rank: int | None = None
) -> tuple[list[Shard], dict[str, str]]:
    """The shards of every rank or of one, and what is wrong by file name, even beside a writer."""
    known: dict[str, Shard] = {}
    earlier: Collection[str] = ()
    for _ in range(_ATTEMPTS):
        names, listed = set(list_folder(folder)), set(indexed_shards(folder, description) or ())
        for name in ledgers_among(names) if rank is None else [ledger_name(rank)]:
            known |= (ledger := read_ledger(folder / name, description))
            listed |= ledger.keys()
        # A shard that is merged during one listing may be in neither of its forms there.
        names.update(list_folder(folder))
        spans = [span for span in spans_of(names | listed) if rank in (None, span.rank)]
        shards, damage = [], {}
        # The newest first, since they are the next to be merged.
        for name in (span.name for span in [*spans, *_gaps(spans, listed)][::-1]):
            try:
                if name not in known or name not in names:
                    known[name] = Shard.read(folder / name, description)
                shards.append(known[name])
            except DamagedRunError as error:
                damage[name] = str(error)
        if all(name in earlier for name in damage):
            return sorted(shards, key=lambda shard: shard.span), dict(sorted(damage.items()))
        earlier = damage
    raise LenstapError(f"{folder} changes too fast to be read; try again")


def _gaps(spans: list[Span], listed: Iterable[str]) -> Iterator[Span]:
    """Numbers that a later shard shows to be lost. Gaps within a ledger have been accepted."""
    reached = {span.rank: span.last for span in spans_of(listed)}
    for rank, first, last in spans:
        lost = range(reached.get(rank, -1) + 1, first)
        if len(lost) >= _GAP_NAMED_IN_FULL:
            yield Span(rank, lost[0], lost[-1])
        else:
            yield from (Span(rank, number, number) for number in lost)
        reached[rank] = max(last, reached.get(rank, -1))
