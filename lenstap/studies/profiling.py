"""Profile a few steps on random tokens, for a model that has no loop of its own."""

from dataclasses import asdict, replace

import torch
from tqdm.auto import trange

from lenstap.core.result import digest
from lenstap.instrument.memory.failure import is_out_of_memory
from lenstap.instrument.memory.profile import Memory, MemoryResult
from lenstap.instrument.memory.workload import Workload
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.watch.watch import watch


def profile_steps(
    model: torch.nn.Module,
    work: Workload,
    *,
    steps: int,
    sublayers: bool,
    seed: int,
    progress: bool,
) -> MemoryResult:
    """Trains the model, so give it one that is thrown away. Running out of memory is a result."""
    anatomy = Anatomy.of(work.with_adapters(model))
    optimizer = work.prepare(anatomy)
    memory = Memory(optimizer, sublayers=sublayers)
    torch.manual_seed(seed)
    tokens = torch.randint(anatomy.vocab_size, (work.batch, work.length)).to(anatomy.device)
    try:
        with watch(anatomy, memory):
            for _ in trange(steps, desc="profile", unit="step", disable=None if progress else True):
                work.step(anatomy, optimizer, tokens)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or memory.failure is None:
            raise
    result = memory.result()
    settings = asdict(work) | {"seed": seed, "input_hash": digest([asdict(work), seed])}
    return replace(result, manifest=result.manifest | settings)
