"""How far apart the tokens with different values of a tag lie."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch

from lenstap.core.errors import InputError, require_count
from lenstap.instrument.model.running import cpu_by_default
from lenstap.instrument.observer import Source
from lenstap.probes.baseline import Baseline, fingerprint_of
from lenstap.probes.formulas import adjusted_separation, anisotropy_adjusted, unit
from lenstap.probes.probe import Probe
from lenstap.probes.sampling import merge_sample, new_sample, offer, sampled, token_keys
from lenstap.probes.separations import EXACT_SIZE, Gap, cosine_gap, distance_gap
from lenstap.probes.significance import separation_with_interval
from lenstap.probes.splitting import Grouped
from lenstap.probes.stacking import Place, Places, in_order
from lenstap.probes.tokens import Tokens
from lenstap.probes.totals import Totals


class _Sense(Probe, stackable=True):
    """One sense's sums of unit vectors, and a sample of its vectors."""

    def __init__(self, size: int, baseline: Baseline | None, seed: int) -> None:
        self._size, self._baseline, self._seed = size, baseline, seed
        super().__init__(exact_size=size, baseline=fingerprint_of(baseline), seed=seed)

    @property
    def takes_sites(self) -> bool:  # type: ignore[override]
        return self._baseline is None

    def start(self, source: Source) -> None:
        if self._baseline:
            self._baseline.require_covers(source)
        super().start(source)

    def observe(self, state: Places, tokens: Tokens) -> None:
        weight = tokens.directed.double()[..., None, :]
        sums = {"n": weight.sum((-2, -1)), "unit_sum": (weight @ tokens.unit)[..., 0, :]}
        if self._baseline:
            z_units = unit(self._baseline.z_scored(state, tokens.vectors))
            sums["z_sum"] = (weight @ z_units)[..., 0, :]
        held = self._held(state, tokens.device)
        totals = self._totals[state] = held or new_sample("sample", 1, self._size, tokens.hidden)
        totals |= {name: totals.get(name, 0) + new for name, new in sums.items()}
        key = token_keys(tokens, self._seed)
        offer(totals, "sample", torch.zeros_like(key), key, tokens)

    def combine(self, mine: Totals, theirs: Totals) -> Totals:
        merge_sample(mine, theirs, "sample", mine["sample_keys"].new_zeros(1))
        return mine | {n: mine[n] + theirs[n] for n in mine if not n.startswith("sample")}


class Separation(Grouped):
    """Cosine, Euclidean and unit-Euclidean separation between the values of a tag.

        separation = lt.Separation(by="sense")
        with lt.watch(model, separation, token_ids=[light]) as watch:
            watch.tag(sense=senses)
            model(**batch)

    Cosine is always exact. Distances are exact up to `exact_size` tokens of each value, and then
    come from a seeded sample, with a standard error. A `baseline` from `lt.Moments` adds the
    metrics `cosine_adjusted` and `cosine_z_scored`.
    """

    def __init__(
        self,
        *,
        by: str,
        baseline: Baseline | None = None,
        exact_size: int = EXACT_SIZE,
        seed: int = 0,
    ) -> None:
        require_count("exact_size", exact_size, least=3)
        require_count("seed", seed, least=0)
        self._baseline, self._seed = baseline, int(seed) % 2**32
        super().__init__(_Sense(int(exact_size), baseline, self._seed), by=by)
        self.columns, self.key_columns = ("metric", *Gap._fields), ("metric",)

    @property
    def headline(self) -> str:
        return "separation"

    @cpu_by_default()
    def compute(self) -> pd.DataFrame:
        return self._table(
            (state, {"metric": metric} | gap._asdict())
            for state, senses in self._senses().items()
            for metric, gap in self._gaps(state, senses)
        )

    @cpu_by_default()
    def with_interval(self, *, metric: str = "cosine", **options: Any) -> pd.DataFrame:
        """Interval and corrected p, taking each sampled token as a context of its own."""
        by_state = {s: [sampled(t, "sample") for t in each] for s, each in self._senses().items()}
        sizes = {tuple(map(len, samples)) for samples in by_state.values()}
        if len(sizes) != 1:
            raise InputError(
                "an interval needs tagged tokens, and the same ones at every state; "
                "those with NaN or infinity at a state are missing from it"
            )
        senses = [sense for sense, size in enumerate(sizes.pop()) for _ in range(size)]
        vectors = [torch.cat(samples) for samples in by_state.values()]
        # Zeros widen the narrower sites, and change no cosine or distance.
        width = max(each.shape[1] for each in vectors)
        padded = [torch.nn.functional.pad(each, (0, width - each.shape[1])) for each in vectors]
        options = {"metric": metric, "seed": self._seed, **options}
        found = separation_with_interval(torch.stack(padded), senses, **options)
        rows = found.drop(columns="state").to_dict("records")
        table = self._table(zip(by_state, rows, strict=True), *rows[0])
        table["exact"] &= all(int(t["n"]) <= len(t["sample"]) - 1 for t in self._all_totals())
        return table

    def _all_totals(self) -> Iterator[Totals]:
        return (totals for part in self.parts.values() for totals in part.totals().values())

    def _senses(self) -> dict[Place, list[Totals]]:
        self._warn_if_untagged()
        senses: dict[Place, list[Totals]] = {}
        for value in self.sorted_keys():
            for state, totals in self.parts[value].totals().items():
                if totals["n"]:
                    senses.setdefault(state, []).append(totals)
        return {place: senses[place] for place in in_order(senses)}

    def _gaps(self, state: Place, senses: list[Totals]) -> Iterator[tuple[str, Gap]]:
        def stacked(name: str) -> torch.Tensor:
            return torch.stack([totals[name] for totals in senses])

        n, samples = stacked("n"), [sampled(totals, "sample") for totals in senses]
        yield "cosine", (cosine := cosine_gap(stacked("unit_sum"), n))
        yield "euclidean", distance_gap(samples, n.long().tolist())
        yield "unit_euclidean", distance_gap(list(map(unit, samples)), n.long().tolist())
        if self._baseline:
            anisotropy, raw = self._baseline.anisotropy_at(state), n.new_tensor(cosine[:3])
            within, between = anisotropy_adjusted(raw[:2], anisotropy).tolist()
            separation = float(adjusted_separation(raw[2], anisotropy))
            yield "cosine_adjusted", Gap(within, between, separation)
            yield "cosine_z_scored", cosine_gap(stacked("z_sum"), n)
