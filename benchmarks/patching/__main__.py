"""python -m benchmarks.patching [PART ...] [--device cuda] [--random-weights]"""

import argparse
import tempfile
import warnings

import torch

from benchmarks.patching import causal, grids, memory
from benchmarks.patching.setting import Setting
from benchmarks.timing import hardware

PARTS = {
    "residual": grids.residual,
    "heads": grids.heads,
    "qkv": grids.qkv,
    "first-token": grids.first_token,
    "causal": causal.report,
    "memory": memory.report,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--layers", type=int, default=12, help="with --random-weights")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cells", type=int, default=8, help="of each grid, for the peers")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", "Intervals from only")
    print(hardware(given.device))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        name = Setting.save_random(folder, given.layers) if given.random_weights else None
        setting = Setting(name or "openai-community/gpt2", given.device, given.repeats, given.cells)
        for part in given.parts or PARTS:
            print(f"\n## {part}\n", flush=True)
            PARTS[part](setting)


if __name__ == "__main__":
    main()
