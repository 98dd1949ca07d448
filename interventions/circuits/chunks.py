"""The clean and corrupt runs of as many pairs as the memory budget holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from lenstap.core.devices import to_device
from lenstap.core.errors import InputError
from lenstap.instrument.hooks.reading import read_sites
from lenstap.instrument.model.running import run_trunk
from lenstap.instrument.text.batching import collate
from lenstap.instrument.text.prompts import Prompt
from lenstap.interventions.circuits.wiring import EMBEDDING, Where, Wiring, receiving_sites
from lenstap.interventions.engine.answers import has_classes, has_sigmoid
from lenstap.interventions.engine.edits import Outputs, Recording
from lenstap.interventions.engine.engine import Engine
from lenstap.interventions.engine.execution import Execution
from lenstap.interventions.engine.metrics import Divergence, Readout
from lenstap.interventions.engine.task import Task


def wiring_for(task: Task, how: Execution) -> Wiring:
    """The model's wiring, once the pairs are known to suit edges. Call it inside `evaluating`."""
    for number, pair in enumerate(task.prompts, 1):
        clean, corrupt = pair
        if len(clean) != len(corrupt):
            raise InputError(
                f"the prompts of pair {number} have {len(clean)} and {len(corrupt)} tokens; an "
                "edge is patched at every position, so they must be equally long"
            )
    if task.clean == task.corrupt:
        raise InputError("every corrupt prompt equals its clean one, so no edge can differ")
    return Wiring(task.engine(how, receiving_sites(task.anatomy)), task.clean[0])


def split(
    wiring: Wiring, task: Task, pairs: Sequence[int], vectors: int, *, recorded: int = 0
) -> list[list[int]]:
    """Groups of pairs that fit the budget.

    Beside the wiring's sites, each token holds `recorded` vectors of d_model, and each token
    that is run again holds `vectors` more.
    """
    tokens, rerun = dict.fromkeys(pairs, 0), dict.fromkeys(pairs, 0)
    for run in task.runs_of(pairs):
        tokens[task.pair[run]] += len(task.clean[run])
        rerun[task.pair[run]] += max(len(_differing(wiring, task, run)), task.tail)
    if wiring.engine.name == "replay":
        vectors = math.ceil(vectors * min(1, max(rerun.values()) / min(tokens.values())))
    # Among pairs of one length, those that part at the same token need the least padding.
    pairs = sorted(pairs, key=rerun.__getitem__)
    lengths = [tokens[pair] for pair in pairs]
    chunks = wiring.engine.chunks(lengths, 2 * len(wiring.sites) + recorded + vectors)
    return [[pairs[at] for at in chunk] for chunk in chunks]


@dataclass(frozen=True, eq=False)
class PairRuns:
    pairs: list[int]
    #: [runs], the place in `pairs` of each run's pair.
    pair: Tensor
    clean: Recording
    corrupt: Recording
    #: The tokens from each run's first difference on. Before it, no sender differs.
    live: Where
    #: [runs], the position from which a rerun computes.
    start: Tensor
    readout: Readout
    task: Task

    @classmethod
    def of(
        cls,
        wiring: Wiring,
        task: Task,
        pairs: list[int],
        *,
        patched: str | None = None,
        clean_writes: bool = True,
        further: Sequence[str] = (),
    ) -> "PairRuns":
        """`patched` is "clean" or "corrupt", where the engine is to replay that side.

        Without `clean_writes`, the clean side holds only what a rerun of it needs. `further`
        sites are recorded beside the wiring's.
        """
        runs, engine = task.runs_of(pairs), wiring.engine
        differing = [_differing(wiring, task, run) for run in runs]
        prompts = [task.clean[run] for run in runs]

        def recorded(side: str, prompts: list[Prompt]) -> Recording:
            receiving = wiring.receiving if side == patched else []
            return engine.record(prompts, [*wiring.sites, *receiving, *further])

        corrupt = recorded("corrupt", [task.corrupt[run] for run in runs])
        start = engine.starts(corrupt, torch.tensor([span.start for span in differing]))
        if patched != "corrupt" and (clean_writes or not start.any()):
            corrupt.cache.clear()
        if clean_writes:
            clean = recorded("clean", prompts)
        elif start.any():
            clean = _on_shared_prefix(engine, prompts, corrupt, start)
        else:
            clean = engine.record(prompts, [EMBEDDING])
        if patched == "corrupt":
            clean.cache.clear()
        live = [(place, position) for place, span in enumerate(differing) for position in span]
        prompt, position = torch.tensor(live, dtype=torch.long).reshape(-1, 2).T
        pair = torch.tensor([pairs.index(task.pair[run]) for run in runs])
        readout = task.readout(runs, clean.outputs)
        return cls(pairs, pair, clean, corrupt, (prompt, position), start, readout, task)

    def live_on(self, device: torch.device) -> Where:
        return to_device(self.live[0], device), to_device(self.live[1], device)

    def slots_on(self, device: torch.device) -> Where:
        """The live tokens, as the hooks of a rerun find them."""
        run, position = self.live
        return to_device(run, device), to_device(position - self.start[run], device)

    def metric(self, outputs: Outputs) -> Tensor:
        """[runs], of one output for each run."""
        return self.readout(outputs, torch.arange(len(self.pair)))

    def divergence(self, outputs: Outputs) -> Tensor:
        """[runs]: KL(clean ‖ outputs), summed over the tokens that are read."""
        logits, task = outputs.logits(), self.task
        if has_classes(task.anatomy) and task.anatomy.model.config.problem_type == "regression":
            # A score is taken for the mean of a normal distribution.
            return (logits - self.clean.outputs.logits()).square().sum(-1) / 2
        each = self._from_clean(logits, torch.arange(len(self.pair))).view(len(self.pair), -1)
        asked = torch.tensor([len(task.prompts[pair][0]) for pair in self.pairs])[self.pair]
        is_read = torch.arange(task.tail).flip(0) <= (self.clean.lengths - asked)[:, None]
        return (each * to_device(is_read, each.device)).sum(1)

    @cached_property
    def _from_clean(self) -> Divergence:
        return Divergence(self.clean.outputs.logits(), sigmoid=has_sigmoid(self.task.anatomy))

    def by_pair(self, values: Tensor) -> Tensor:
        """[runs, ...] summed to [pairs, ...], in float64 on the CPU."""
        total = torch.zeros(len(self.pairs), *values.shape[1:], dtype=torch.float64)
        return total.index_add_(0, self.pair, values.cpu().double())

    def ends(self) -> Tensor:
        """[pairs, 2]: the metric on the clean and the corrupt prompt."""
        both = [self.metric(side.outputs) for side in (self.clean, self.corrupt)]
        return self.by_pair(torch.stack(both, dim=1))


def _on_shared_prefix(
    engine: Engine, prompts: list[Prompt], other: Recording, start: Tensor
) -> Recording:
    """A recording of the embeddings, which takes keys and values before `start` from `other`."""
    anatomy = engine.anatomy
    forward = partial(run_trunk, anatomy, **collate(anatomy, prompts))
    embedded = read_sites(anatomy, EMBEDDING, forward, stop_early=True)
    baseline = Recording(prompts, embedded, other.outputs, other.cache)
    return replace(baseline, outputs=engine.rerun(baseline, start, []))


def _differing(wiring: Wiring, task: Task, run: int) -> range:
    """The positions at which the clean and the corrupt run can have different states."""
    return range(task.agreed(run) if wiring.engine.is_causal else 0, len(task.clean[run]))
