"""A hundred SIGKILLs at random moments: `python -m tests.instrument.store.many_kills`."""

import tempfile
from pathlib import Path

import torch

from tests.instrument.store.runs import kill_while_capturing

KILLS, TAIL_BYTES = 100, 400_000

if __name__ == "__main__":
    torch.set_num_threads(1)
    outcomes = []
    for seed in range(KILLS):
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(kill_while_capturing(Path(folder), seed, tail_bytes=TAIL_BYTES))
    lost, mid_write = zip(*outcomes, strict=True)
    print(f"All {KILLS} runs opened with every sealed row right, and resumed.")
    print(f"{sum(mid_write)} kills came while a shard was being written.")
    print(f"The most lost was {max(lost):,} bytes of states, with a tail of {TAIL_BYTES:,}.")
